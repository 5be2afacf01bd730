"""Some samples of one stored dataset, grouped by the block that holds them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.batches import costs
from streamshard.order.hashing import hashes
from streamshard.order.settings import Measure

_PASS_SIZE = 1 << 20
_GOLDEN = 40_503  # 0.618 of 2^16: the stride whose multiples spread most evenly.

# `count` of a group's samples from `start` on, in stored order or, if `scattered`, in one that roams over the group.
RUN = np.dtype([("part", "i4"), ("group", "i4"), ("start", "i4"), ("count", "i4"), ("scattered", "?")])
Runs = np.ndarray[tuple[int], np.dtype[np.void]]


@dataclass(frozen=True, eq=False)
class Costs:
    """The cost of each block or group, and the range of the lengths in them."""

    sums: Ints
    shortest: int
    longest: int


@dataclass(frozen=True, eq=False)
class Index:
    """What order may know about a stored dataset."""

    first_samples: Ints  # The id of each block's first sample, and then the number of samples.
    raw_bytes: int
    lengths: Callable[[Ints], Ints]  # Of the samples with these ids.
    stored_costs: Callable[[Measure], Costs | None] | None = None  # Where they are known without the lengths.

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])


class Members:
    """The samples with these rising ids, which may repeat, or else all. Blocks without any make no group."""

    def __init__(self, index: Index, ids: Ints | None = None) -> None:
        self.index, self._ids = index, ids
        self._starts = index.first_samples
        if ids is not None:
            self._starts = np.unique(np.searchsorted(ids, index.first_samples))
        self.counts = np.diff(self._starts).astype(np.int32)
        self._costs: dict[Measure, Costs] = {}

    def block_sizes(self) -> Ints:
        """The samples stored in each group's block."""
        firsts, bounds = self._starts[:-1], self.index.first_samples
        return np.asarray(
            np.diff(bounds)[np.searchsorted(bounds, firsts if self._ids is None else self._ids[firsts], "right") - 1]
        )

    def runs(self, groups: Ints) -> Runs:
        """Each of these groups as one run."""
        runs = np.zeros(len(groups), RUN)
        runs["group"], runs["count"] = groups, self.counts[groups]
        return runs

    def ids(self, runs: Runs, key: int) -> Ints:
        groups, counts = runs["group"], runs["count"]
        places = spans(runs["start"], counts)
        if (scattered := runs["scattered"]).any():
            sizes = self.counts[groups].astype(np.int64)
            strides = np.where(scattered, sizes * _GOLDEN >> 16, 1)
            while (shared := np.gcd(strides, sizes) > 1).any():
                strides += shared
            shifts = (hashes(key, groups) >> np.uint64(1)).astype(np.int64) % sizes * scattered
            places = (places * np.repeat(strides, counts) + np.repeat(shifts, counts)) % np.repeat(sizes, counts)
        places += np.repeat(self._starts[groups], counts)
        return places if self._ids is None else self._ids[places]

    def costs(self, measure: Measure) -> Costs:
        """Takes one pass over the lengths, unless the dataset has stored the result."""
        if measure not in self._costs:
            stored = self.index.stored_costs(measure) if self._ids is None and self.index.stored_costs else None
            self._costs[measure] = stored or self._measure(self.runs(np.arange(len(self.counts))), 0, measure)
        return self._costs[measure]

    def costs_of(self, runs: Runs, key: int, measure: Measure) -> Ints:
        partial = runs["count"] < self.counts[runs["group"]]
        sums = np.zeros(len(runs), np.int64) if partial.all() else self.costs(measure).sums[runs["group"]]
        sums[partial] = self._measure(runs[partial], key, measure).sums
        return sums

    def _measure(self, runs: Runs, key: int, measure: Measure) -> Costs:
        sums, shortest, longest = [np.zeros(0, np.int64)], [], []
        for some in _in_passes(runs):
            lengths = self.index.lengths(self.ids(some, key))
            sums.append(np.add.reduceat(costs(lengths, measure), offsets_of(some["count"])[:-1]))
            shortest.append(int(lengths.min()))
            longest.append(int(lengths.max()))
        return Costs(np.concatenate(sums), min(shortest, default=0), max(longest, default=0))


def _in_passes(runs: Runs) -> Iterator[Runs]:
    offsets = offsets_of(runs["count"])
    return filter(len, np.split(runs, np.searchsorted(offsets[:-1], np.arange(_PASS_SIZE, offsets[-1], _PASS_SIZE))))
