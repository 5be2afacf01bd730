"""The samples from which an epoch is drawn: a portion of each stored dataset, with ids numbered end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.geometry import BOOKKEEPING
from streamshard.order.portions import Portion
from streamshard.order.selection import Index, Selection
from streamshard.order.settings import Budget

Each = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Population:
    """`each` is a `map` for work on several datasets' lengths. Where those come over a network, it is concurrent."""

    def __init__(self, indexes: Sequence[Index], portions: Sequence[Portion] | None = None, each: Each = map) -> None:
        self.each = each
        self.indexes = tuple(indexes)
        self.portions = tuple(portions or (Portion(index.samples, index.samples) for index in indexes))
        pairs = list(zip(self.indexes, self.portions, strict=True))
        self.selections = [Selection(index, portion.ids) for index, portion in pairs]
        self.first_ids = offsets_of(np.array([index.samples for index in indexes]))
        self.size = sum(portion.size for portion in self.portions)
        total = sum(index.raw_bytes * portion.size // max(1, index.samples) for index, portion in pairs)
        self.sample_bytes = total // max(1, self.size)
        blocks = sum(len(index.first_samples) - 1 for index in indexes)
        self.block_bytes = sum(index.raw_bytes + BOOKKEEPING * index.samples for index in indexes) // max(1, blocks)

    def locate(self, ids: Ints) -> tuple[Ints, Ints]:
        """Each sample's dataset, and its position there. An id of -1 stays so."""
        parts = np.maximum(np.searchsorted(self.first_ids, ids, "right") - 1, 0)
        return parts, ids - self.first_ids[parts]

    def lengths(self, ids: Ints) -> Ints:
        if len(self.indexes) == 1:
            return self.indexes[0].lengths(ids)
        parts, local = self.locate(ids)
        lengths = np.zeros(len(ids), np.int64)
        places = [np.flatnonzero(parts == part) for part in np.flatnonzero(np.bincount(parts))]
        for own, found in zip(
            places, self.each(lambda own: self.indexes[parts[own[0]]].lengths(local[own]), places), strict=True
        ):
            lengths[own] = found
        return lengths

    def extremes(self, budget: Budget) -> tuple[int, int]:
        """The shortest and the longest length that any epoch can draw."""
        drawn = (selection for selection, portion in zip(self.selections, self.portions, strict=True) if portion.size)
        known = list(self.each(lambda selection: selection.costs(budget), drawn))
        return min((one.shortest for one in known), default=0), max((one.longest for one in known), default=0)
