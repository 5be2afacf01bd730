"""The loop that runs jobs and notes their results in the journal, for conversions and for added fields."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from streamshard.errors import StorageError
from streamshard.writing.engines import Engine, Work
from streamshard.writing.journal import Journal, Segment
from streamshard.writing.segments import Event, Failed, Finished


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

    def run(self, work: Work, setup: Any, jobs: Iterator[tuple[str, Any]], take: Callable[[Event], None]) -> None:
        """Runs `work(setup, job)` for each task's name and job, and gives `take` the events. Errors stop it."""
        with contextlib.closing(self._engine(_journalled, (work, setup, self._journal), jobs, self._workers)) as events:
            for event in events:
                take(event)


def _journalled(shared: tuple[Work, Any, Journal | None], named: tuple[str, Any]) -> Iterator[Event]:
    """A job's events. Each worker notes its own results, or all would wait while one process wrote them in turn."""
    work, setup, journal = shared
    name, job = named
    for event in work(setup, job):
        if journal and isinstance(event, Finished):
            try:
                journal.record(name, event.number, event.segment)
            except StorageError as error:
                yield Failed(event.task, event.number, 1, error)
                return
        yield event
