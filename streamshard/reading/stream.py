"""An epoch as a stream of steps, loaded ahead of need on threads."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.errors import CorruptDataError
from streamshard.format.nested import Ints, offsets_of
from streamshard.order.epoch import Epoch, Lane, Share
from streamshard.order.runs import spread
from streamshard.reading.batch import Padding, Step, Window
from streamshard.reading.fields import LARGE_SAMPLE
from streamshard.reading.packed import Packing
from streamshard.reading.samples import Held, Samples, load
from streamshard.reading.source import Source
from streamshard.storage import ranges

_LOADERS = 2
_SEARCHED = 256  # Samples to try, in search of one to stand in for a batch that is all damaged.
_WINDOW_BYTES = 16 << 20
_WHOLE_POOL_BYTES = 512 << 20
_running: weakref.WeakKeyDictionary[threading.Event, int] = weakref.WeakKeyDictionary()  # With each one's process.


def _cancel_all() -> None:
    for cancelled, process in list(_running.items()):
        if process == os.getpid():
            cancelled.set()


# The interpreter waits for a pool's threads before it runs `atexit`. Only this hook comes earlier.
threading._register_atexit(_cancel_all)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Delivery:
    """How batches look, apart from which samples are in them."""

    pad: Padding
    with_ids: bool = False
    packing: Packing | None = None

    def marks(self, source: Source) -> Sequence[str]:
        return ("_id", "_source")[: self.with_ids * (1 + source.is_mix)]


def stream(source: Source, epoch: Epoch, rank: int, steps: range, delivery: Delivery) -> Generator[Step, None, None]:
    """A rank's steps. Each lane has one window in use and one on its way; closing the stream ends its threads."""
    order = epoch.lanes(steps, rank)
    cancelled = threading.Event()
    _running[cancelled] = os.getpid()
    loaders = ThreadPoolExecutor(_LOADERS, "streamshard-lane", ranges.cancelled.set, (cancelled,))
    try:
        lanes = {
            lane: _Ahead(loaders, _windows(source, epoch, rank, steps, lane, delivery)) for lane in dict.fromkeys(order)
        }
        for _, ahead in zip(steps, itertools.cycle([lanes[lane] for lane in order])):
            yield next(ahead.steps, None) or ahead.turn()
    finally:
        cancelled.set()
        # Garbage collection can close a stream from one of its own threads, which cannot wait for itself.
        loaders.shutdown(wait=not threading.current_thread().name.startswith("streamshard"), cancel_futures=True)


class _Ahead:
    def __init__(self, loaders: ThreadPoolExecutor, windows: Iterator[Iterator[Step]]) -> None:
        self._loaders, self._windows = loaders, windows
        self.steps: Iterator[Step] = iter(())
        self._next = self._load()

    def _load(self) -> Future[Iterator[Step]]:
        return self._loaders.submit(lambda: next(self._windows, iter(())))

    def turn(self) -> Step:
        self.steps = self._next.result()
        self._next = self._load()
        return next(self.steps)


def _windows(
    source: Source, epoch: Epoch, rank: int, steps: range, lane: Lane, delivery: Delivery
) -> Iterator[Iterator[Step]]:
    """A lane's windows. A block is held from the first window that uses it to the last."""
    held: Held = {}
    catalog = source.catalog
    for share in epoch.shares(steps, rank, lane):
        cuts = _window_cuts(share, epoch.plan.tape.population.sample_bytes)
        keep_until = dict.fromkeys(np.unique(catalog.blocks_of(share.last_ids)).tolist(), len(share.ids) + 1)
        if len(cuts) > 2:
            keep_until = dict(zip(catalog.blocks_of(share.ids).tolist(), itertools.count(1))) | keep_until
        for (first, last), end in zip(itertools.pairwise(cuts), offsets_of(share.sizes)[cuts[1:]], strict=True):
            keep = {block for block, until in keep_until.items() if until > end}
            yield _load_window(source, epoch, share.between(first, last), delivery, held, keep)


def _load_window(
    source: Source, epoch: Epoch, share: Share, delivery: Delivery, held: Held, keep: set[int]
) -> Iterator[Step]:
    samples, rows = load(source.catalog, source.fields, share.ids, held, keep)
    if (lost := rows < 0).any():
        spare = int(share.ids[rows.argmax()])
        if lost.all():
            spare, samples = _any_whole_sample(source, epoch)
        share, kept = share.without(lost, spare)
        rows = np.where(lost, max(0, rows.max()), rows)[kept]
    marks: dict[str, Any] = {}
    if delivery.with_ids:
        sources, ids = epoch.plan.tape.population.locate(share.ids)
        marks = dict(zip(delivery.marks(source), (np.where(share.filler, -1, ids), sources), strict=False))
    if epoch.plan.has_filler or source.view.parts[0].lenient:
        marks["_filler"] = share.filler
    window = Window(samples, delivery.pad, marks, delivery.packing, share.pieces)
    return _steps(window, rows, share.steps, offsets_of(share.sizes))


def _any_whole_sample(source: Source, epoch: Epoch) -> tuple[int, Samples]:
    tape = epoch.whole_tape
    for position in spread(0, min(tape.size, _SEARCHED)).tolist():
        position = position * tape.size // min(tape.size, _SEARCHED)
        ids = tape.read(position, position + 1)
        samples, rows = load(source.catalog, source.fields, ids, {}, ())
        if rows[0] >= 0:
            return int(ids[0]), samples
    raise CorruptDataError(f"Next to nothing in {source!r} can be read. Run streamshard verify on it.")


def _window_cuts(share: Share, sample_bytes: int) -> list[int]:
    """Small samples load a pool at a time. Large ones load a few batches at a time, the first batch by itself."""
    count = len(share.steps)
    total = sample_bytes * len(share.ids)
    if sample_bytes < LARGE_SAMPLE:
        return [*range(0, count, max(1, count * _WHOLE_POOL_BYTES // max(1, total))), count]
    return [0, *range(1, count, max(1, count * _WINDOW_BYTES // total)), count]


def _steps(window: Window, rows: Ints, numbers: Ints, offsets: Ints) -> Iterator[Step]:
    for number, (start, end) in zip(numbers.tolist(), itertools.pairwise(offsets.tolist()), strict=True):
        span = slice(start, end)
        yield Step(number, window, rows[span], span)
