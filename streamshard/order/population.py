"""The samples from which an epoch is drawn: a portion of each stored dataset, with ids numbered end to end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, distinct, offsets_of
from streamshard.order.by_length import costs, stable_order
from streamshard.order.geometry import BOOKKEEPING
from streamshard.order.own_batches import OwnBatches
from streamshard.order.portions import Portion
from streamshard.order.selection import Index, Selection, extremes
from streamshard.order.settings import SOURCE, Budget, Limit, Measure

Each = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Population:
    """Looks up what an epoch's samples are like. `each` is a `map` over datasets, concurrent where they are remote."""

    batches: OwnBatches | None = None  # If a sampler has drawn the epoch's batches too.

    def __init__(self, indexes: Sequence[Index], portions: Sequence[Portion] | None = None, each: Each = map) -> None:
        self.each = each
        self._groups: dict[str, list[tuple[Ints, NDArray[Any]]]] = {}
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
        """Returns the part of each of these samples, and its id within that part. An id of -1 stays so."""
        parts = np.maximum(np.searchsorted(self.first_ids, ids, "right") - 1, 0)
        return parts, ids - self.first_ids[parts]

    def has(self, ids: Ints) -> NDArray[np.bool_]:
        """Whether each of these samples is among those from which an epoch is drawn."""
        return self._look_up(ids, lambda part, own: self.portions[part].has(own).astype(np.int64)) > 0

    def lengths(self, ids: Ints) -> Ints:
        """The length of each of these samples."""
        return self.sizes(ids, None)

    def sizes(self, ids: Ints, measure: Measure) -> Ints:
        """Returns the lengths of these samples that the measure limits, in the form that `by_length` takes."""
        return self._look_up(ids, lambda part, own: self.indexes[part].sizes(own, measure))

    def costs(self, ids: Ints, measure: Measure) -> Ints:
        """What each of these samples costs under the measure."""
        return costs(self.sizes(ids, measure), measure)

    def memory(self, ids: Ints) -> Ints:
        """About how many bytes each of these samples takes: its share of its block by length, times its window."""

        def share(part: int, own: Ints) -> Ints:
            """Estimates the bytes of these samples of one part."""
            index = self.indexes[part]
            blocks = np.searchsorted(index.first_samples, own, "right") - 1
            whole = index.length_sums[blocks] + np.diff(index.first_samples)[blocks]
            shares = len(index.reach) * (index.lengths(own) + 1) / whole
            return np.asarray(index.block_sizes()[blocks] * shares, np.int64)

        return self._look_up(ids, share) if len(ids) else ids

    def memory_of_all(self, ids: Ints) -> int:
        """About how many bytes these samples take together, with each stored sample held once."""
        return min(int(self.memory(distinct(ids)).sum()), sum(index.raw_bytes for index in self.indexes))

    def further_length(self, ids: Ints) -> Ints | None:
        """The longest of each sample's stored lengths besides the first, if every dataset has such."""
        if not all(index.further_lengths for index in self.indexes):
            return None

        def longest(part: int, own: Ints) -> Ints:
            index = self.indexes[part]
            return np.asarray(np.max([index.values(name, own) for name in index.further_lengths], axis=0))

        return self._look_up(ids, longest)

    def extremes(self, budget: Budget) -> tuple[Any, Any]:
        """The least and the greatest sizes that any epoch can draw."""
        drawn = (one for one, portion in zip(self.selections, self.portions, strict=True) if portion.size)
        known = list(self.each(lambda selection: selection.costs(budget), drawn))
        return extremes([one.shortest for one in known], [one.longest for one in known], budget)

    def oversized(self, budget: Budget) -> tuple[Limit, int] | None:
        """Finds a limit that some sample exceeds by itself. Returns it with the greatest size, or else None."""
        longest = np.atleast_1d(self.extremes(budget)[1]).tolist()
        pairs = zip(budget.each_limit, longest, strict=False)
        return next(((limit, size) for limit, size in pairs if size > limit.most), None)

    def groups(self, name: str, ids: Ints) -> Ints:
        """Returns each sample's group under `group_by`: a number for its value of an index field, or its part."""
        if name == SOURCE:
            return self.locate(ids)[0]
        tables = self._group_tables(name)
        return self._look_up(ids, lambda part, own: tables[part][0][tables[part][1][own]])

    def group_count(self, name: str) -> int:
        """Counts the groups that `group_by` makes of the drawn samples, which is 1 without a field."""
        if name in ("", SOURCE):
            return sum(portion.size > 0 for portion in self.portions) if name else 1
        return 1 + max(int(numbers.max(initial=0)) for numbers, _ in self._group_tables(name))

    def _group_tables(self, name: str) -> list[tuple[Ints, NDArray[Any]]]:
        """Returns, for each part, the group of each of its values of a field, and each sample's value as a code."""
        if name not in self._groups:
            common: dict[object, int] = {}
            tables = []
            found = self.each(lambda index: index.groups(name), self.indexes)
            for (values, codes), portion in zip(found, self.portions, strict=True):
                numbers = np.zeros(len(values), np.int64)
                used = np.unique(codes if portion.ids is None else codes[portion.candidates])
                used_codes = used.tolist() if portion.size else []
                for code in used_codes:
                    value = values[code]
                    numbers[code] = common.setdefault(value if value == value else "not a number", len(common))
                tables.append((numbers, codes))
            self._groups[name] = tables
        return self._groups[name]

    def _look_up(self, ids: Ints, read: Callable[[int, Ints], Ints]) -> Ints:
        """Calls `read` for each dataset and its share of the ids, and puts the values in the order of the ids."""
        if len(self.indexes) == 1 or not len(ids):
            return read(0, ids)
        parts, local = self.locate(ids)
        order = stable_order(parts)
        places = filter(len, np.split(order, np.cumsum(np.bincount(parts))))
        found = np.concatenate(list(self.each(lambda own: read(int(parts[own[0]]), local[own]), places)), axis=-1)
        values = np.empty_like(found)
        values[..., order] = found
        return values
