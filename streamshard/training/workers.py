"""Sending steps to worker processes for the user's transforms, and bringing the batches back."""

from __future__ import annotations

import functools
import gc
import os
import signal
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, Dataset, get_worker_info

from streamshard import frameworks
from streamshard.batching.loaded_steps import LoadedSteps, with_own_samples
from streamshard.errors import StreamshardError
from streamshard.orphans import follow_parent
from streamshard.readers.memory_file import MemoryFile
from streamshard.readers.parcels import Parcel, Reducers, pack
from streamshard.training.batch_maker import BatchMaker
from streamshard.training.devices import pinned
from streamshard.training.tensor_pickling import tensor_reducers

_Task = tuple[Any, int]  # A parcel with one step's item, and the key that seeds its transforms.


class Workers:
    """A stock DataLoader whose sampler hands out samples, not indices.

    Each block is read once, however many workers there are, and a worker needs no position, storage connection or
    buffer of its own. It takes a reader's samples straight from that reader's shared memory.
    """

    def __init__(self, maker: BatchMaker, options: Mapping[str, Any]) -> None:
        self._options = options
        self._feed = _Feed()
        self._work = _Work(maker)
        self._lent: deque[Any] = deque()  # The latest iteration's parcels that a worker may have yet to copy.
        self._kept: Iterator[_Result] | None = None  # torch's iterator, if its workers are persistent.
        self._stop_kept: weakref.finalize[..., Workers]
        self._persistent = bool(options.get("persistent_workers"))
        self._loader = self._new_loader()

    def _new_loader(self) -> DataLoader[Any]:
        """A stock DataLoader that gives this object's tasks to its workers. It starts none yet."""
        start_worker = functools.partial(_start_worker, self._options.get("worker_init_fn"))
        options = {**self._options, "worker_init_fn": start_worker}
        return DataLoader(self._work, batch_size=None, sampler=self._feed, collate_fn=_unchanged, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has none of the processes, nor the iteration under way."""
        return Workers, (self._work.maker, self._options)

    def batches(
        self, items: Iterator[Any], keys: Iterator[int], readers_files: Sequence[MemoryFile]
    ) -> Generator[Any, None, None]:
        """The batch for each item. The items are first asked for once the workers have started."""
        # A worker that was killed may have held a lock of the queues, so none of the others is of any use.
        if self._kept is not None and not frameworks.workers_are_alive(self._kept):
            self._replace_kept()
        try:
            yield from self._batches(items, keys, readers_files)
        except (KeyboardInterrupt, SystemExit):  # It may have left a lock held, or half an exchange with the workers.
            self._replace_kept()
            raise

    def _replace_kept(self) -> None:
        """Stops the persistent workers, so that the next iteration starts new ones."""
        if self._kept is not None:
            self._loader = self._new_loader()
            self._kept = None
            self._stop_kept()

    def _batches(
        self, items: Iterator[Any], keys: Iterator[int], readers_files: Sequence[MemoryFile]
    ) -> Generator[Any, None, None]:
        """Runs one iteration on the workers and yields its batches. Then it stops them, unless they are persistent."""
        if self._kept is None:
            self._work.files = _Exchange(self._loader.num_workers, readers_files)
        files = self._work.files
        lent = deque[Any]()
        errors = list[Exception]()
        self._feed.tasks = feed = _tasks(map(files.for_worker, items), keys, lent, errors)
        results = iter(self._loader)  # This waits until persistent workers have done the earlier iteration's tasks.
        self._lent = lent
        if self._kept is None:
            # Were the iterator collected in a cycle, its queues would close first, and each worker take 5 s to stop.
            stop = weakref.finalize(self, _stop, results, files)
            stop.atexit = False  # It does nothing once Python exits, when this module may be gone.
            if self._persistent:
                self._kept = results
                self._stop_kept = stop
        try:
            for batch in map(_Result.open, results):
                lent.popleft()
                yield batch
                if self._persistent and lent is not self._lent:
                    raise StreamshardError(
                        "Another iteration over this Loader has begun, and has taken over its persistent workers. "
                        "Make a second Loader for it, or leave out persistent_workers."
                    )
            if errors:
                raise errors.pop()  # Its traceback holds the list, so leaving it there would form a cycle.
        finally:
            self._feed.tasks = iter(())
            feed.close()  # torch's iterator holds it, and through it the Loader.
            if not self._persistent:
                stop()
                lent.clear()


def _tasks(
    parcels: Iterator[Any], keys: Iterator[int], lent: deque[Any], errors: list[Exception]
) -> Generator[_Task, None, None]:
    """Yields each parcel with its key, and adds it to `lent`. An error ends it and goes into `errors`.

    Tasks are drawn ahead of the training loop, which must still get every batch before the one that failed.
    """
    try:
        for parcel in parcels:
            lent.append(parcel)
            yield parcel, next(keys)
    except Exception as error:
        errors.append(error)


def _stop(results: Iterator[_Result], files: _Exchange) -> None:
    """Stops the workers behind a DataLoader's iterator, and frees their shared memory."""
    frameworks.stop_workers(results)
    files.close()


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    """Makes a new worker ignore Ctrl-C and end with its parent, and then runs the user's `worker_init_fn`."""
    # Ctrl-C is for the main process, which stops its workers in order. One that left alone would strand its queues.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # A collection would write to, and so copy, the pages of every object that the fork shares.
    follow_parent()
    if users_own:
        users_own(worker)


class _Feed:
    """The DataLoader's sampler, which gives the tasks of the iteration that is beginning."""

    tasks: Iterator[_Task] = iter(())

    def __iter__(self) -> Iterator[_Task]:
        return self.tasks


@dataclass(frozen=True)
class _Opened:
    value: Any

    def open(self) -> Any:
        return self.value


@dataclass(frozen=True)
class _Result:
    """A worker's batch, on its way through the DataLoader's queues."""

    parcel: Any

    def open(self) -> Any:
        return self.parcel.open()

    def pin_memory(self) -> _Result:
        """This result, opened and with its tensors pinned. The DataLoader calls it on its pinning thread."""
        return _Result(_Opened(pinned(self.open())))


class _Exchange:
    """The shared memory of one set of workers: a file for each to write, one for this process, and the readers'."""

    def __init__(self, workers: int, readers_files: Sequence[MemoryFile]) -> None:
        self._process = os.getpid()
        self._readers_files = readers_files
        self._own = MemoryFile.create()
        self._workers_files = [MemoryFile.create() for _ in range(workers)]

    @functools.cached_property
    def _reducers(self) -> Reducers:
        return tensor_reducers(all(self._workers_files))

    def for_worker(self, item: Any) -> Any:
        """A reader's parcel as it is, or a parcel of an item that was read on threads."""
        if isinstance(item, Parcel):
            return item
        return pack(with_own_samples([item]) if isinstance(item, LoadedSteps) else [item], self._own).parcel

    def for_loop(self, batch: Any) -> _Result:
        """Packs a batch into this worker's shared memory, for the training process to open."""
        worker = get_worker_info()
        assert worker is not None
        return _Result(pack(batch, self._workers_files[worker.id], self._reducers).parcel)

    def close(self) -> None:
        """Frees the memory, although a batch that is kept, or a process that was forked since, holds a file open."""
        files = [self._own, *self._workers_files] if self._process == os.getpid() else []
        self._own = None
        self._workers_files = []
        self._readers_files = ()
        for file in filter(None, files):
            file.trim()


@dataclass
class _Work(Dataset[_Result]):
    """The DataLoader's dataset, which takes a task for an index and makes its batch."""

    maker: BatchMaker
    files: _Exchange = field(init=False)  # Those of the workers that were started last.

    def __getitem__(self, task: _Task) -> _Result:
        parcel, key = task
        (item,) = parcel.open()
        return self.files.for_loop(self.maker(item, key))


def _unchanged(result: Any) -> Any:
    return result
