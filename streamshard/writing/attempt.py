"""The loop that runs jobs and notes their results in the journal, for conversions and for added fields."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from streamshard.writing.engines import Engine, Work
from streamshard.writing.journal import Journal, Segment
from streamshard.writing.segments import Event, Finished


class Attempt:
    """One try at a list of tasks, which goes on from earlier tries. Without a journal, no work outlasts it."""

    def __init__(self, journal: Journal | None, engine: Engine, workers: int | None) -> None:
        self.task_names: list[str] = []
        self.reused = 0  # The samples that earlier attempts finished.
        self._journal = journal
        self._engine = engine
        self._workers = workers

    def add_task(self, name: str) -> dict[int, Segment]:
        """Gives the task the next number, by which events name it. Returns its segments that are finished already."""
        self.task_names.append(name)
        finished = self._journal.segments(name) if self._journal else {}
        self.reused += sum(segment.samples for segment in finished.values())
        return finished

    def run(self, work: Work, setup: Any, jobs: Iterator[Any], take: Callable[[Event], None]) -> None:
        """Runs `work(setup, job)` for each job, and passes each event to `take`. An exception stops the workers."""
        with contextlib.closing(self._engine(work, setup, jobs, self._workers)) as events:
            for event in events:
                if self._journal and isinstance(event, Finished):
                    self._journal.record(self.task_names[event.task], event.number, event.segment)
                take(event)
