"""A Loader's reader processes: starting them, and sharing an iteration's steps among them."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.loading.stream import Stream, Tally
from streamshard.order.cursor import Position
from streamshard.readers.job import Job
from streamshard.readers.memory_file import MemoryFile
from streamshard.readers.messages import IterationRequest
from streamshard.readers.process import ReaderIteration, ReaderProcess
from streamshard.readers.sending import pickled_for_reader
from streamshard.source.shelf import Shelves
from streamshard.storage.threads import cores


class SharedIteration:
    """An iteration whose steps come from one or more readers in turn."""

    def __init__(self, shares: Sequence[ReaderIteration], steps: int) -> None:
        self._shares = shares
        self._steps = steps

    @property
    def loading(self) -> bool:
        """Whether any of the readers has steps that are not in memory yet."""
        return any(share.loading for share in self._shares)

    def __iter__(self) -> Iterator[Any]:
        if len(self._shares) == 1:
            return iter(self._shares[0])
        readers = itertools.cycle([iter(share) for share in self._shares])
        return map(next, itertools.islice(readers, self._steps))

    def close(self) -> None:
        for share in self._shares:
            share.close()


Steps = Stream[Any] | SharedIteration


class ReaderPool:
    """Reads jobs in up to `most` processes, or on threads where there may be none or the job does not suit them.

    Args:
        most: The most processes to start.
        for_workers: Whether the items go on to workers. A reader's are then parcels, which this process leaves closed.
        on_mapping: Called with each new mapping of the shared memory in which the items arrive.
        timeout: The most seconds to wait for a process's next item, or 0 for no limit.
    """

    def __init__(
        self, most: int, for_workers: bool, on_mapping: Callable[[NDArray[np.uint8]], None] | None, timeout: float
    ) -> None:
        self._most = most
        self._for_workers = for_workers
        self._on_mapping = on_mapping
        self._timeout = timeout
        self._owner = os.getpid()
        self._job: Job | None = None
        self._pickled: bytes | None = None
        self._processes: list[ReaderProcess] = []
        self._shelves: Shelves = {}  # For reading on threads. A reader has its own.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has none of the processes."""
        return ReaderPool, (self._most, self._for_workers, self._on_mapping, self._timeout)

    @functools.cached_property
    def files(self) -> list[MemoryFile]:
        """The shared memory for each reader. It outlasts them, since a worker can only get it when it starts."""
        count = min(self._most, cores())
        files = list(filter(None, (MemoryFile.create() for _ in range(count))))
        for file in files:
            file.on_mapping = self._on_mapping
        return files

    @property
    def has_processes(self) -> bool:
        """Whether reading happens in reader processes, and not on this process's threads."""
        return bool(self._processes)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork, which has no share in its parent's readers."""
        return self._owner != os.getpid()

    @property
    def retry_deadline(self) -> float:
        """The fewest seconds after which a reader process gives up on storage that does not answer."""
        stores = self._job.stores if self._job and self._processes else []
        return min((store.remote.deadline for store in stores if not store.local), default=math.inf)

    def is_ready_for(self, job: Job) -> bool:
        """Whether the pool was started for this job, and none of its processes has died."""
        return job == self._job and all(process.is_alive for process in self._processes)

    def restart(self, job: Job) -> None:
        """Replaces the processes with new ones for this job. The first starts now, while the caller plans."""
        self._job = None  # Until all is ready, so that the iteration after a Ctrl-C restarts again.
        for process in self._processes:
            process.stop()
        self._processes.clear()
        self._pickled = pickled_for_reader(job) if self._most else None
        if self._pickled and self.files:
            self._start(1)
        self._job = job

    def clear_shelves(self) -> None:
        """Frees the blocks that reading on threads has kept for a change of weights."""
        self._shelves.clear()

    def open(self, start: Position, tally: Tally) -> Steps:
        """Begins to load the steps from this position to the end of its epoch."""
        job = self._job
        assert job is not None
        if not self._processes:
            return job.stream(start, 1, tally, self._shelves)
        epoch = job.planner.epoch(start)
        steps = range(start.step, epoch.length(job.rank))
        count = _most_sharing(epoch.lanes(steps, job.rank), len(self.files))
        self._start(count)
        state = job.planner.state_at(start)
        shares = []
        for offset in range(count):
            # A lane stays with the reader that has its blocks.
            process = self._processes[(start.step + offset) % count]
            request = IterationRequest(state, offset, count, self._for_workers)
            shares.append(ReaderIteration(process, job, request, len(steps[offset::count]), tally, self._timeout))
        return SharedIteration(shares, len(steps))

    def _start(self, count: int) -> None:
        """Starts readers until there are this many."""
        assert self._pickled is not None
        for file in self.files[len(self._processes) : count]:
            # One at a time, since a reader that Ctrl-C left off the list would later trim its successor's file.
            self._processes.append(ReaderProcess(file, self._pickled))


def _most_sharing(lanes: Sequence[Hashable], most: int) -> int:
    """The most readers that can take steps in turn with no lane in common, and so read no block twice.

    `lanes` has the lane of each of the first steps, which the later ones repeat.
    """
    for count in range(min(most, len(lanes)), 1, -1):
        pairs = {(lane, step % count) for step, lane in enumerate(lanes)}
        if len(lanes) % count == 0 and len(pairs) == len(set(lanes)):
            return count
    return 1
