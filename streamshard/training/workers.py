"""Sending steps to worker processes for their transforms, and bringing the batches back."""

from __future__ import annotations

import functools
import gc
import operator
import os
import signal
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from streamshard import frameworks
from streamshard.batching.window import Window
from streamshard.errors import StreamshardError
from streamshard.loading.background import Background, made_ahead
from streamshard.readers.memory_file import MemoryFile
from streamshard.readers.parcels import Parcel, Unpacked, pack
from streamshard.seeding import seeded
from streamshard.storage.retry import check_cancelled
from streamshard.training.batch_maker import BatchMaker
from streamshard.training.orphans import follow_parent
from streamshard.training.skipping import Reported

Task = tuple[Window, int]  # One step, with the key that seeds its transforms.
_RECEIVED_AHEAD = 4
_STOP_SECONDS = 5


class Workers:
    """A stock DataLoader whose sampler hands out samples, not indices.

    The main process reads each block once, however many workers there are, and a worker needs no position, storage
    connection or buffer of its own.
    """

    def __init__(self, maker: BatchMaker, collate: Callable[[Any], Any] | None, options: Mapping[str, Any]) -> None:
        self._arguments, self._feed, self._job = (maker, collate, options), _Feed(), _Job(maker, collate)
        self._receiver: Background | None = None  # That of the latest pass.
        self._kept: Iterator[Parcel] | None = None  # torch's iterator, if its workers are persistent.
        self._stop_kept: weakref.finalize[..., Workers]
        self._persistent = bool(options.get("persistent_workers"))
        self._loader = self._new_loader()

    def _new_loader(self) -> DataLoader[Any]:
        _, _, options = self._arguments
        options = {**options, "worker_init_fn": functools.partial(_start_worker, options.get("worker_init_fn"))}
        return DataLoader(self._job, batch_size=None, sampler=self._feed, collate_fn=_unchanged, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has none of the processes, nor the pass under way."""
        return Workers, self._arguments

    def run(self, tasks: Iterator[Task], count: int) -> Generator[Any, None, None]:
        """The batches of `count` tasks."""
        if self._kept is not None and self._receiver:
            self._receiver.close()
            # A worker that was killed may have held a lock of the queues, so none of the others is of any use.
            if not frameworks.workers_are_alive(self._kept):
                self._stop_kept()
                self._loader, self._kept = self._new_loader(), None
        errors: list[StreamshardError] = []
        if self._kept is None:
            self._job.files = _Exchange(self._loader.num_workers)
        files = self._job.files
        self._feed.tasks = feed = _until_error(map(files.for_worker, tasks), errors)
        parcels = iter(self._loader)
        if self._persistent and self._kept is None:
            # Were the iterator collected in a cycle, its queues would close first, and each worker take 5 s to stop.
            self._kept, self._stop_kept = parcels, weakref.finalize(self, _stop, parcels, files)
            self._stop_kept.atexit = False
        batches = _opened(parcels, errors)
        # A worker that is killed halfway through a message leaves its reader waiting for good, hence a daemon.
        self._receiver = receiver = Background(1, linger=1, daemon=True)
        try:
            if self._loader.num_workers:
                frameworks.tune_receiving(parcels, check_cancelled)
                batches = made_ahead(batches, count, receiver, _RECEIVED_AHEAD)
            for batch in batches:
                yield batch
                if self._persistent and receiver is not self._receiver:
                    raise StreamshardError(
                        "Another pass over this Loader has begun, and has taken over its persistent workers. "
                        "Make a second Loader for it, or leave out persistent_workers."
                    )
        finally:
            self._feed.tasks = iter(())
            receiver.cancel()
            if receiver.comes_to_rest(_STOP_SECONDS):
                feed.close()  # torch's iterator holds it, and through it the Loader.
            if self._loader.num_workers and not (self._persistent or receiver.exited):
                _stop(parcels, files)


def _stop(parcels: Iterator[Parcel], files: _Exchange) -> None:
    frameworks.stop_workers(parcels)
    files.close()


def _opened(parcels: Iterator[Parcel], errors: list[StreamshardError]) -> Iterator[Any]:
    yield from map(operator.methodcaller("open"), parcels)
    if errors:
        raise errors.pop()  # Its traceback holds the list, so leaving it there would form a cycle.


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    # Ctrl-C is for the main process, which stops its workers in order. One that left alone would strand its queues.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # A collection would write to, and so copy, the pages of every object that the fork shares.
    follow_parent()
    if users_own:
        users_own(worker)


def _until_error(tasks: Iterator[Parcel], errors: list[StreamshardError]) -> Generator[Parcel, None, None]:
    """Tasks are drawn ahead of the training loop, which must still get every batch before the one that failed."""
    ours = StreamshardError  # A pass that is open at exit is closed when this module's names are gone.
    try:
        yield from tasks
    except ours as error:
        errors.append(error)


class _Feed:
    """The DataLoader's sampler, which gives the tasks of the pass that is beginning."""

    tasks: Iterator[Parcel] = iter(())

    def __iter__(self) -> Iterator[Parcel]:
        return self.tasks


class _Exchange:
    """The shared memory of one set of workers: a file for each to write, and a last one for the main process."""

    def __init__(self, workers: int) -> None:
        self._workers, self._process = workers, os.getpid()
        self._files = {writer: MemoryFile.create() for writer in range(workers + 1) if workers}

    def for_worker(self, task: Task) -> Parcel:
        return pack(task, self._files.get(self._workers)) if self._workers else Unpacked(task)

    def for_loop(self, batch: Any) -> Parcel:
        worker = get_worker_info()
        return pack(batch, self._files[worker.id]) if self._workers and worker else Unpacked(batch)

    def close(self) -> None:
        """Frees the memory, although a batch that is kept, or a process that was forked since, holds a file open."""
        files, self._files = self._files, {}
        for file in filter(None, files.values()) if self._process == os.getpid() else ():
            file.trim()


@dataclass
class _Job(Dataset[Parcel]):
    """The DataLoader's dataset, which takes a task for an index and makes its batch."""

    maker: BatchMaker
    collate: Callable[[Any], Any] | None
    files: _Exchange = field(init=False)  # Those of the workers that were started last.

    def __getitem__(self, task: Parcel) -> Parcel:
        step, key = task.open()
        made = self.maker(step, key)
        if self.collate:
            batch, report = made if type(made) is Reported else (made, None)
            with seeded(key ^ (2**64 - 1)):
                batch = self.maker.apply([self.collate], batch)
            made = Reported(batch, report) if report else batch
        return self.files.for_loop(made)


def _unchanged(parcel: Any) -> Any:
    return parcel
