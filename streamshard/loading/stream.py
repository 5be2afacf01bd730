"""An epoch as a stream of steps, loaded ahead of need on threads.

Each lane has one load in use and one on its way. A load is a whole pool, but where samples average 16 KiB or more, an
iteration begins with smaller loads, so that its first batch comes soon.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from streamshard.batching.columns import Samples
from streamshard.batching.gathers import Picks
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.options import BatchOptions
from streamshard.errors import CorruptDataError
from streamshard.format.nested import Ints, offsets_of
from streamshard.order.epoch import Epoch, Lane
from streamshard.order.extents import spread
from streamshard.order.geometry import LARGE_SAMPLE
from streamshard.order.rank_batches import RankBatches
from streamshard.order.recipes.run import RecipeRun
from streamshard.source.catalog import Catalog
from streamshard.source.fetch import Held, load
from streamshard.source.shelf import Shelf
from streamshard.source.source import Source
from streamshard.storage.threads import Executor

T = TypeVar("T")
_Served = tuple[Iterator[T], int, tuple[int, int]]  # The items of one load, their count, and its tokens.
Course = Epoch | RecipeRun  # Says which samples each step has.
_LOADING_THREADS = 2
_LARGER_THAN_A_BATCH = 8 << 20
_SEARCHED = 256  # Samples to try, in search of one to stand in for a batch that is all damaged.
_FEW_TO_A_BLOCK = 2
_LOAD_BYTES = 16 << 20
_WHOLE_POOL_BYTES = 512 << 20
_SHELVED_LOADS = 8  # Of a round whose blocks are on a shelf.


@dataclass(eq=False)
class Tally:
    """The tokens in the loaded steps that have come into use, without and with their padding."""

    real: int = 0
    padded: int = 0

    def add(self, real: int, padded: int) -> None:
        self.real += real
        self.padded += padded

    def take(self) -> tuple[int, int]:
        """Returns the counts, and starts again from 0."""
        counts = self.real, self.padded
        self.real = self.padded = 0
        return counts


class Stream(Generic[T]):
    """An item for each of a rank's steps, which `serve` makes from `LoadedSteps`.

    Loading starts at once. Each lane then has one load in use and one on its way, until none is `loading`.
    """

    def __init__(
        self,
        source: Source,
        epoch: Course,
        rank: int,
        steps: range,
        options: BatchOptions,
        serve: Callable[[LoadedSteps], Iterator[T]],
        tally: Tally,
        shelf: Shelf | None = None,
    ) -> None:
        # glibc gives freed memory back to the kernel, for the next batch to fault in again, until it has seen a larger
        # block freed. This one is never touched.
        np.empty(_LARGER_THAN_A_BATCH, np.uint8)
        self._loaders = Executor(_LOADING_THREADS, "lane")
        self._loaders.close_at_exit()
        self.left = len(steps)

        def load_next(loads: Iterator[LoadedSteps]) -> _Served[T] | None:
            if (loaded := next(loads, None)) is None:
                return None
            return serve(loaded), len(loaded.steps), loaded.tokens(source.length_field)

        order = epoch.lanes(steps, rank)
        lanes = {}
        for lane in dict.fromkeys(order):
            load_lane = functools.partial(load_next, _loads(source, epoch, rank, steps, lane, options, shelf))
            lanes[lane] = _LoadingLane(functools.partial(self._loaders.submit, load_lane), tally)
        self._lanes = [lanes[lane] for lane in order]  # That of each step, again and again.
        self._next_lane = 0

    @property
    def loading(self) -> bool:
        """Whether some of the steps are not in memory yet."""
        return any(lane.loading for lane in self._lanes)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if not self.left:
            raise StopIteration
        item = self._lanes[self._next_lane].take()
        self._next_lane = (self._next_lane + 1) % len(self._lanes)
        self.left -= 1
        return item

    def wait(self, seconds: float) -> bool:
        """Whether the next step is in memory within this time, or has failed to load."""
        return self._lanes[self._next_lane].wait(seconds)

    def wait_idle(self, seconds: float) -> bool:
        """Whether the loads that are on their way arrive within this time."""
        return self._loaders.wait_idle(seconds)

    def close(self) -> None:
        """Ends its threads, and frees its loaded steps."""
        self._loaders.close()
        self._lanes = []
        self.left = 0


class _LoadingLane(Generic[T]):
    """A lane's items, from the steps in memory, while its next steps load."""

    def __init__(self, load_next: Callable[[], futures.Future[_Served[T] | None]], tally: Tally) -> None:
        self._load_next = load_next
        self._tally = tally
        self._coming = [load_next()]
        self._items: Iterator[T] = iter(())
        self._left = 0

    @property
    def loading(self) -> bool:
        return not all(one.done() and one.exception() is None and one.result() is None for one in self._coming)

    def wait(self, seconds: float) -> bool:
        """Whether the lane's next item is in memory within this time, or has failed to load."""
        return bool(self._left or futures.wait(self._coming, seconds).done)

    def take(self) -> T:
        """The next item. If it is the first of a load, this waits for that load and starts the one after it."""
        if not self._left:
            # Were a failed future still here, its traceback would form a cycle that keeps the iteration's memory.
            served = self._coming.pop().result()
            assert served, "A lane has fewer steps than were planned."
            self._coming.append(self._load_next())
            self._items, self._left, tokens = served
            self._tally.add(*tokens)
        item = next(self._items)
        self._left -= 1
        if not self._left:  # The loop may next wait for another lane's steps, so these are freed now.
            self._items = iter(())
        return item


def _loads(
    source: Source, epoch: Course, rank: int, steps: range, lane: Lane, options: BatchOptions, shelf: Shelf | None
) -> Iterator[LoadedSteps]:
    """Loads a lane's steps, some at a time. A block is held from the first load that uses it to the last."""
    held: Held = {}
    catalog = source.catalog
    sample_bytes = epoch.population.sample_bytes
    for number, batches in enumerate(epoch.batches(steps, rank, lane)):
        cuts = _load_cuts(batches, catalog, sample_bytes, awaited=number == 0)
        if shelf and shelf.keeps:
            # The shelf has the samples already, and the weights may be set again long before the round's end.
            cuts = sorted({*cuts, *(len(batches.steps) * n // _SHELVED_LOADS for n in range(_SHELVED_LOADS))})
        # For each block, how many of the pool's samples must be loaded before it can go.
        keep_until = {}
        if len(cuts) > 2:
            keep_until = dict(zip(catalog.blocks_of(batches.ids).tolist(), itertools.count(1)))
        for block in np.unique(catalog.blocks_of(batches.last_ids)).tolist():  # The lane's next pool may share these.
            keep_until[block] = len(batches.ids) + 1
        ends = offsets_of(batches.sizes)[cuts[1:]]
        for (first, last), end in zip(itertools.pairwise(cuts), ends, strict=True):
            keep = {block for block, until in keep_until.items() if until > end}
            if shelf:
                shelf.before_load()
            if shelf and shelf.keeps:
                keep.clear()
            fetch = functools.partial(load, catalog, source.fields, held=held, keep=keep, shelf=shelf)
            yield _load_steps(source, epoch, batches.between(first, last), options, fetch)


def _load_steps(
    source: Source,
    epoch: Course,
    batches: RankBatches,
    options: BatchOptions,
    fetch: Callable[[Ints], tuple[Samples, Ints]],
) -> LoadedSteps:
    """Fetches the samples of some batches. Damaged ones are left out, and a batch that loses all gets filler."""
    samples, rows = fetch(batches.ids)
    if (lost := rows < 0).any():
        emptied = np.logical_and.reduceat(lost, offsets_of(batches.sizes)[:-1]).any()
        batches, kept = batches.without(lost, _any_whole_sample(source, epoch) if emptied else -1)
        rows = rows[kept]
        if emptied:
            samples, rows = fetch(batches.ids)
    if batches.width and options.packing:
        options = replace(options, packing=replace(options.packing, width=batches.width))
    marks: dict[str, Any] = {}
    if options.ids:
        sources, ids = epoch.locate(batches.ids)
        marks = dict(zip(options.ids, (np.where(batches.filler, -1, ids), sources), strict=False))
    if epoch.marks_filler(int(batches.steps[0])) or source.view.parts[0].lenient:
        marks["_filler"] = batches.filler
    return LoadedSteps(batches.steps, samples, Picks(rows, offsets_of(batches.sizes)), marks, batches.pieces, options)


def _any_whole_sample(source: Source, epoch: Course) -> int:
    """An undamaged sample to use as filler. It is the same throughout an epoch, wherever that was resumed."""
    tape = epoch.samples
    for position in spread(0, min(tape.size, _SEARCHED)).tolist():
        position = position * tape.size // min(tape.size, _SEARCHED)
        ids = tape.read(position, position + 1)
        _, rows = load(source.catalog, source.fields, ids, {}, ())
        if rows[0] >= 0:
            return int(ids[0])
    raise CorruptDataError(f"Next to nothing in {source!r} can be read. Run streamshard verify on it.")


def _load_cuts(batches: RankBatches, catalog: Catalog, sample_bytes: int, awaited: bool) -> list[int]:
    """Where a pool's batches are cut into loads. The steps of one load are all the time that the next has to arrive.

    A few batches mostly need all of a pool's blocks, so a pool is one load. Only large samples that hardly share
    blocks load a few batches at a time. If the loop has `awaited` a pool of large samples, its loads start small.
    """
    count = len(batches.steps)
    if batches.pieces:  # A long sample has pieces all through the pool, and each load would copy all of it.
        return [0, count]
    if any(catalog.windows):  # Windows overlap, so each load would need most rows of the pool.
        return [0, count]
    if batches.scattered:  # Smaller loads would hold whole blocks for one another.
        return [0, count]
    large = sample_bytes >= LARGE_SAMPLE
    apart = large and len(batches.ids) <= _FEW_TO_A_BLOCK * len(np.unique(catalog.blocks_of(batches.ids)))
    loads = -(-sample_bytes * len(batches.ids) // (_LOAD_BYTES if apart else _WHOLE_POOL_BYTES))
    cuts = set(np.linspace(0, count, min(max(1, loads), count) + 1, dtype=np.int64).tolist())
    if large and awaited:
        cuts |= {1 << power for power in range(max(1, min(cuts - {0}).bit_length() - 1))}
    return sorted(cuts)
