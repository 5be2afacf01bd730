"""Samples that stay in memory when a recipe's weights are set, so that the new batches need not fetch them again."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from streamshard.batching.columns import Column, detached
from streamshard.batching.spares import spares
from streamshard.format.nested import Ints
from streamshard.order.geometry import BOOKKEEPING
from streamshard.order.population import Population


@dataclass(frozen=True, eq=False)
class Lot:
    """Columns that are freed as one. For each block, `blocks` has its rising ids and the first one's position."""

    columns: Sequence[Column]
    blocks: Mapping[int, tuple[Ints, int]]


class Shelf:
    """A cache of decoded samples by block, from which batches are made again after `set_weights`.

    At first it only refers to a stream's latest `loads`, which are in memory anyway. Once it `keeps` blocks, it gives
    samples from those loads and from each block that is fetched later. Beyond its capacity, what was used longest ago
    goes first.
    """

    def __init__(self, population: Population, loads: int) -> None:
        self.keeps = False
        self._population = population
        self._most_loads = loads
        self._capacity = 0
        self._size = 0
        self._lots: OrderedDict[Lot, int] = OrderedDict()  # With the bytes of each.
        self._lot_of: dict[int, Lot] = {}
        self._lock = threading.Lock()

    def keep_blocks(self, capacity: int) -> None:
        """Starts to cache every fetched block, up to so many bytes."""
        with self._lock:
            self.keeps = True
            self._capacity = capacity

    def before_load(self) -> None:
        """Lets go of the load that the next one replaces."""
        with self._lock:
            while not self.keeps and len(self._lots) >= self._most_loads:
                self._drop_oldest()

    def add_block(self, number: int, ids: Ints, columns: Sequence[Column]) -> None:
        """Keeps those of a block's samples that a batch can need."""
        parts, own = self._population.locate(ids)
        selection = self._population.selections[parts[0]]
        wanted = np.flatnonzero(np.diff(selection.before(np.append(own, own[-1] + 1))))
        has_windows = selection.index.reach != (0,)
        if len(wanted) < len(ids) and not has_windows:
            columns = [detached(column.take(wanted)) for column in columns]
            ids = ids[wanted]
        if len(ids):
            self.add(Lot(columns, {number: (ids, 0)}))

    def take(self, number: int, wanted: Ints) -> list[Column] | None:
        """The columns of the samples with these rising ids in one block, if all of them are here."""
        with self._lock:
            if (lot := self._lot_of.get(number)) is None:
                return None
            self._lots.move_to_end(lot)
        ids, first = lot.blocks[number]
        places = np.searchsorted(ids, wanted).clip(max=len(ids) - 1)
        if not np.array_equal(ids[places], wanted):
            return None
        return [column.take(first + places) for column in lot.columns]

    def add(self, lot: Lot) -> None:
        """Adds a lot, and evicts the least recently used ones if the shelf is over its capacity."""
        size = self._bytes_of(lot)
        with self._lock:
            self._lots[lot] = size
            self._size += size
            self._lot_of.update(dict.fromkeys(lot.blocks, lot))
            while self.keeps and self._size > self._capacity:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        """Evicts the lot that was used longest ago. The caller holds the lock."""
        lot, size = self._lots.popitem(last=False)
        self._size -= size
        for number in lot.blocks:
            if self._lot_of.get(number) is lot:
                del self._lot_of[number]
        if self.keeps and len(lot.blocks) > 1:
            del lot
            spares.release()  # No later load is as large as this one.

    def _bytes_of(self, lot: Lot) -> int:
        """Estimates a lot's memory, from the mean size of a sample in each part."""
        parts, _ = self._population.locate(np.array([ids[0] for ids, _ in lot.blocks.values()]))
        indexes = (self._population.indexes[part] for part in parts.tolist())
        counts = (len(ids) for ids, _ in lot.blocks.values())
        return sum(
            count * (index.raw_bytes // index.samples + BOOKKEEPING)
            for index, count in zip(indexes, counts, strict=True)
        )


Shelves = dict[object, Shelf]  # A Loader's or a reader's, by the form of the source that their samples have.
