"""Handing out a conversion's jobs, and putting their segments together in input order."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from streamshard.errors import InputError, SettingsError, StreamshardError
from streamshard.format import summary
from streamshard.format.summary import Summary
from streamshard.inputs.splitting import Task
from streamshard.writing import skipped
from streamshard.writing.attempt import Attempt
from streamshard.writing.journal import Segment
from streamshard.writing.segments import Advanced, ConversionJob, Event, Failed, Finished, Setup, work

_MOST_READERS = 4  # Of one task. Each reads all of it, so more would gain little.
_WORTH_SHARING = 8 << 20
_ENOUGH_TO_JUDGE = 100_000  # Samples. A large input is refused for its special tokens without reading it to the end.


def count_readers(sizes: Sequence[int], workers: int, segment_bytes: int) -> list[int]:
    """How many workers share each of the tasks with these sizes.

    Several share a task that has more than one worker's part of the input. If the last round of tasks leaves workers
    idle, those also share its tasks that are larger than a segment.
    """
    bytes_each = max(sum(sizes) // workers, _WORTH_SHARING)
    readers = [max(round(size / bytes_each), 1) for size in sizes]
    last_round = len(sizes) % workers if len(sizes) > workers else 0
    for number in range(len(sizes) - last_round, len(sizes)):
        if sizes[number] > segment_bytes:
            readers[number] = max(readers[number], workers // last_round)
    return [min(count, _MOST_READERS) for count in readers]


class Assembly:
    """Makes the jobs, takes their events, and collects the finished segments in the order of the input.

    Every job starts from the same types, so its result does not depend on what has finished before it. A segment that
    turns out not to fit the ones before it is done again here, with their types. That finds the line at fault, or under
    `--on-error skip` leaves out the same records that one process would have.
    """

    def __init__(self, setup: Setup, attempt: Attempt, types: Summary) -> None:
        self._setup = setup
        self._attempt = attempt
        self._first_types = types
        self.types = types
        self.segments: list[Segment] = []
        self.reports: list[str] = []
        self.samples = 0
        self._read: dict[int, int] = {}
        self._open: dict[int, ConversionJob] = {}
        self._results: dict[tuple[int, int], Segment | Failed] = {}
        self._next = 0, 0  # The task and the segment that come next in the input.
        self._taken = 0  # Samples before that place.
        self._spelling = 0  # Those of them whose text spells a special token.

    @property
    def read(self) -> int:
        """The bytes of input that all jobs have read so far."""
        return sum(self._read.values())

    def jobs(self, tasks: Iterable[tuple[str, Task]], readers: Sequence[int]) -> Iterator[ConversionJob]:
        """The jobs that are left to do. `readers` says how many workers share each task, or is empty for one each."""
        for number, (name, task) in enumerate(tasks):
            done = self._attempt.add_task(name)
            self._results.update({(number, place): segment for place, segment in done.items()})
            self._open[number] = job = ConversionJob(number, name, task, self._first_types, range(0), frozenset(done))
            if any(segment.last and len(done) == place + 1 for place, segment in done.items()):
                self._read[number] = task.size
                continue
            stride = readers[number] if readers else 1
            for first in range(stride):
                yield replace(job, wanted=range(first, sys.maxsize, stride))

    def take(self, event: Event) -> None:
        """Notes a job's progress, finished segment or failure, and collects the segments that are next in order."""
        if isinstance(event, Advanced):
            self._read[event.task] = max(event.read, self._read.get(event.task, 0))
            self.samples += event.samples
        elif isinstance(event, Finished):
            self._results[event.task, event.number] = event.segment
        else:
            self._results.setdefault((event.task, event.number), event)
        self._advance()

    def finish(self) -> None:
        """Collects the last segments, and raises if any task is unfinished."""
        self._advance()
        if self._open:
            raise StreamshardError("The engine ended before its work did. Run the same command again.")
        self._check_spelling()

    def _check_spelling(self) -> None:
        """Refuses text that mostly spells special tokens, which may be rendered chats or only mention the tokens."""
        tokenizer = self._setup.pipeline.tokens.tokenizer
        if tokenizer and "literal-specials" in tokenizer.undecided and 2 * self._spelling > self._taken:
            raise SettingsError(
                f"In {self._spelling:,} of {self._taken:,} samples, the text in {', '.join(tokenizer.fields)} spells "
                f"special tokens of {tokenizer.record.name}. If they are meant as tokens, as in rendered chats, pass "
                "--no-literal-specials (literal_specials=False). To keep them as text, pass --literal-specials."
            )

    def _advance(self) -> None:
        """Takes the segments that are next in order. So the error that is raised is the first in the input."""
        while self._next in self._results:
            task, number = self._next
            segment, name = self._fitted(self._results.pop(self._next), task, number)
            self.segments.append(segment)
            self._taken += segment.samples
            self._spelling += segment.spelling
            if self._taken >= _ENOUGH_TO_JUDGE:
                self._check_spelling()
            if segment.skipped:
                self.reports.append(skipped.name_of(name, number))
            if segment.last:
                del self._open[task]
                self._next = task + 1, 0
            else:
                self._next = task, number + 1

    def _fitted(self, result: Segment | Failed, task: int, number: int) -> tuple[Segment, str]:
        """The segment and its job's name. It is made again if the types of the segments before it could change it."""
        job = self._open[task]
        if isinstance(result, Segment):
            try:
                self.types = summary.merge(self.types, result.types)
                return result, job.name
            except InputError:
                pass
        elif not isinstance(result.error, InputError) or result.error.field is None or self.types == job.types:
            raise result.error
        else:
            # The job ended here, so its next segment has to be done in the same way.
            later = itertools.count(number + result.stride, result.stride)
            self._results.setdefault((task, next(one for one in later if one not in job.done)), result)
        again = ConversionJob(task, f"{job.name}-again", job.task, self.types, range(number, number + 1))
        *_, outcome = work(self._setup, again)
        if isinstance(outcome, Failed):
            raise outcome.error
        assert isinstance(outcome, Finished)
        self.types = outcome.segment.types
        return outcome.segment, again.name
