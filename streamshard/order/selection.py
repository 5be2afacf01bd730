"""What the order may know about a stored dataset, and some of its samples, arranged by the block that holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.by_length import costs
from streamshard.order.hashing import hashes
from streamshard.order.settings import Measure

_MEASURED_AT_ONCE = 1 << 20
_GOLDEN = 40_503  # 0.618 of 2^16: the stride whose multiples spread most evenly.

# A run is `count` of the samples that a selection has in one block, from `start` on. They are in stored order or, if
# `scattered`, in one that roams over the block. `part` says which selection of a tape is meant.
RUN = np.dtype([("part", "i4"), ("block", "i4"), ("start", "i4"), ("count", "i4"), ("scattered", "?")])
Runs = np.ndarray[tuple[int], np.dtype[np.void]]


@dataclass(frozen=True, eq=False)
class Costs:
    """The total cost of the samples in each block, and the range of their lengths."""

    sums: Ints
    shortest: int
    longest: int


@dataclass(frozen=True, eq=False)
class Index:
    """A stored dataset, as far as its order depends on it."""

    first_samples: Ints  # The id of each block's first sample, and then the number of samples.
    raw_bytes: int
    lengths: Callable[[Ints], Ints]  # Gives the lengths of the samples with these ids.
    stored_costs: Callable[[Measure], Costs | None] | None = None  # Gives costs that are known without the lengths.

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])


class Selection:
    """The samples with these rising ids, which may repeat, or else all. It numbers only the blocks that hold any."""

    def __init__(self, index: Index, ids: Ints | None = None) -> None:
        self.index, self._ids = index, ids
        self._starts = index.first_samples
        if ids is not None:
            self._starts = np.unique(np.searchsorted(ids, index.first_samples))
        self.counts = np.diff(self._starts).astype(np.int32)  # The selected samples in each block.
        self._costs: dict[Measure, Costs] = {}

    def stored_blocks(self) -> Ints:
        """The number that each of its blocks has in the stored dataset."""
        if self._ids is None:
            return np.arange(len(self.counts))
        return np.searchsorted(self.index.first_samples, self._ids[self._starts[:-1]], "right") - 1

    def runs(self, blocks: Ints) -> Runs:
        """Each of these blocks as one run."""
        runs = np.zeros(len(blocks), RUN)
        runs["block"], runs["count"] = blocks, self.counts[blocks]
        return runs

    def ids(self, runs: Runs, key: int) -> Ints:
        """The samples of these runs, end to end. The key decides where scattered runs begin to roam."""
        blocks, counts = runs["block"], runs["count"]
        places = spans(runs["start"], counts)
        if (scattered := runs["scattered"]).any():
            sizes = self.counts[blocks].astype(np.int64)
            strides = np.where(scattered, sizes * _GOLDEN >> 16, 1)
            while (shared := np.gcd(strides, sizes) > 1).any():
                strides += shared
            shifts = (hashes(key, blocks) >> np.uint64(1)).astype(np.int64) % sizes * scattered
            places = (places * np.repeat(strides, counts) + np.repeat(shifts, counts)) % np.repeat(sizes, counts)
        places += np.repeat(self._starts[blocks], counts)
        return places if self._ids is None else self._ids[places]

    def costs(self, measure: Measure) -> Costs:
        """The cost of each block. This takes one pass over the lengths, unless the dataset has stored the result."""
        if measure not in self._costs:
            stored = self.index.stored_costs(measure) if self._ids is None and self.index.stored_costs else None
            self._costs[measure] = stored or self._measure(self.runs(np.arange(len(self.counts))), 0, measure)
        return self._costs[measure]

    def costs_of(self, runs: Runs, key: int, measure: Measure) -> Ints:
        """The cost of each run. Lengths are read for those that are only part of a block."""
        partial = runs["count"] < self.counts[runs["block"]]
        sums = np.zeros(len(runs), np.int64) if partial.all() else self.costs(measure).sums[runs["block"]]
        sums[partial] = self._measure(runs[partial], key, measure).sums
        return sums

    def _measure(self, runs: Runs, key: int, measure: Measure) -> Costs:
        sums, shortest, longest = [np.zeros(0, np.int64)], [], []
        for some in _a_few_at_a_time(runs):
            lengths = self.index.lengths(self.ids(some, key))
            sums.append(np.add.reduceat(costs(lengths, measure), offsets_of(some["count"])[:-1]))
            shortest.append(int(lengths.min()))
            longest.append(int(lengths.max()))
        return Costs(np.concatenate(sums), min(shortest, default=0), max(longest, default=0))


def _a_few_at_a_time(runs: Runs) -> Iterator[Runs]:
    offsets = offsets_of(runs["count"])
    limits = np.arange(_MEASURED_AT_ONCE, offsets[-1], _MEASURED_AT_ONCE)
    return filter(len, np.split(runs, np.searchsorted(offsets[:-1], limits)))
