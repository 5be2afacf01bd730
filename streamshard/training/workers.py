"""Sending steps to worker processes for their transforms, and bringing the batches back."""

from __future__ import annotations

import contextlib
import functools
import gc
import signal
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from streamshard.batching.window import Window
from streamshard.errors import StreamshardError
from streamshard.loading.background import Background, made_ahead
from streamshard.seeding import seeded
from streamshard.training import frameworks
from streamshard.training.batch_maker import BatchMaker, apply
from streamshard.training.devices import pinned
from streamshard.training.orphans import follow_parent
from streamshard.training.skipping import Reported, StepReport

Task = tuple[Window, int]  # One step, with the key that seeds its transforms.
_SHARED_MEMORY_BYTES = 1 << 20  # A smaller tensor crosses faster through the pipe, as numpy.
_RECEIVED_AHEAD = 4
_STOP_SECONDS = 5


class Workers:
    """A stock DataLoader whose sampler hands out samples, not indices.

    The main process reads each block once, however many workers there are, and a worker needs no position, storage
    connection or buffer of its own.
    """

    def __init__(self, maker: BatchMaker, collate: Callable[[Any], Any] | None, options: Mapping[str, Any]) -> None:
        self._arguments, self._feed = (maker, collate, options), _Feed()
        self._receiver: Background | None = None  # That of the latest pass.
        self._kept: Iterator[_Parcel] | None = None  # torch's iterator, if its workers are persistent.
        self._stop_kept: weakref.finalize[..., Workers]
        self._persistent = bool(options.get("persistent_workers"))
        self._loader = self._new_loader()

    def _new_loader(self) -> DataLoader[Any]:
        maker, collate, options = self._arguments
        options = {**options, "worker_init_fn": functools.partial(_start_worker, options.get("worker_init_fn"))}
        return DataLoader(_Job(maker, collate), batch_size=None, sampler=self._feed, collate_fn=_unchanged, **options)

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
        self._feed.tasks = feed = _until_error(tasks, errors)
        parcels = iter(self._loader)
        if self._persistent and self._kept is None:
            # Were the iterator collected in a cycle, its queues would close first, and each worker take 5 s to stop.
            self._kept, self._stop_kept = parcels, weakref.finalize(self, frameworks.stop_workers, parcels)
            self._stop_kept.atexit = False
        batches = _opened(parcels, errors)
        # A worker that is killed halfway through a message leaves its reader waiting for good, hence a daemon.
        self._receiver = receiver = Background(1, linger=1, daemon=True)
        try:
            if self._loader.num_workers:
                frameworks.tune_receiving(parcels)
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
            if self._loader.num_workers and not self._persistent:
                frameworks.stop_workers(parcels)


def _opened(parcels: Iterator[_Parcel], errors: list[StreamshardError]) -> Iterator[Any]:
    yield from map(_Parcel.open, parcels)
    if errors:
        raise errors[0]


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    # Ctrl-C is for the main process, which stops its workers in order. One that left alone would strand its queues.
    signal.signal(signal.SIGINT, lambda *_: None)
    gc.freeze()  # A collection would write to, and so copy, the pages of every object that the fork shares.
    follow_parent()
    if users_own:
        users_own(worker)


def _until_error(tasks: Iterator[Task], errors: list[StreamshardError]) -> Generator[Task, None, None]:
    """Tasks are drawn ahead of the training loop, which must still get every batch before the one that failed."""
    try:
        yield from tasks
    except StreamshardError as error:
        errors.append(error)


class _Feed:
    """The DataLoader's sampler, which gives the tasks of the pass that is beginning."""

    tasks: Iterator[Task] = iter(())

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


@dataclass(frozen=True)
class _Job(Dataset["_Parcel"]):
    """The DataLoader's dataset, which takes a task for an index and makes its batch."""

    maker: BatchMaker
    collate: Callable[[Any], Any] | None

    def __getitem__(self, task: Task) -> _Parcel:
        made = self.maker(*task)
        batch, report = made if type(made) is Reported else (made, None)
        if self.collate:
            with seeded(task[1] ^ (2**64 - 1)):
                batch = apply([self.collate], batch)
        parcel = _Parcel.wrap(batch) if get_worker_info() else _Parcel(batch)
        return replace(parcel, report=report) if report else parcel


@dataclass(frozen=True)
class _Parcel:
    """A batch in which the tensors named by `as_numpy` travel as arrays."""

    batch: Any
    as_numpy: tuple[Any, ...] = ()
    report: StepReport | None = None

    @staticmethod
    def wrap(batch: Any) -> _Parcel:
        if type(batch) is not dict:
            return _Parcel(batch)
        arrays = {}
        for name, value in batch.items():
            if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes < _SHARED_MEMORY_BYTES:
                with contextlib.suppress(TypeError, RuntimeError):  # Some dtypes, and gradients, have no numpy form.
                    arrays[name] = value.numpy()
        return _Parcel(batch | arrays, tuple(arrays))

    def open(self) -> Any:
        for name in self.as_numpy:
            self.batch[name] = torch.from_numpy(self.batch[name])
        return Reported(self.batch, self.report) if self.report else self.batch

    def pin_memory(self) -> _Parcel:
        return _Parcel(pinned(self.open()))


def _unchanged(parcel: Any) -> Any:
    return parcel
