"""The samples of one epoch, in the runs from which a tape is made."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.batches import costs
from streamshard.order.settings import Budget

_PASS_SIZE = 1 << 20


@dataclass(frozen=True, eq=False)
class Index:
    """What order may know about the data."""

    first_samples: Ints  # The id of each block's first sample, and then the number of samples.
    raw_bytes: int
    lengths: Callable[[Ints], Ints]  # Of the samples with these ids.


@dataclass(frozen=True, eq=False)
class Costs:
    """Under one budget: each run's cost, and the range and the sum of all lengths."""

    runs: Ints
    shortest: int
    longest: int
    tokens: int


class Population:
    """Every sample once, with a run for each block."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.counts = np.diff(index.first_samples)
        self.size = int(self.counts.sum())
        self.sample_bytes = index.raw_bytes // max(1, self.size)
        self.block_bytes = index.raw_bytes // max(1, len(self.counts))
        self._costs: dict[Budget, Costs] = {}

    def ids(self, runs: Ints) -> Ints:
        return spans(self.index.first_samples[runs], self.counts[runs])

    def costs(self, budget: Budget) -> Costs:
        """Takes one pass over the lengths."""
        if budget not in self._costs:
            sums, shortest, longest, tokens = [np.zeros(0, np.int64)], [], [], 0
            for runs, lengths in self._pass():
                sums.append(np.add.reduceat(costs(lengths, budget), offsets_of(self.counts[runs])[:-1]))
                shortest.append(int(lengths.min()))
                longest.append(int(lengths.max()))
                tokens += int(lengths.sum())
            self._costs[budget] = Costs(np.concatenate(sums), min(shortest, default=0), max(longest, default=0), tokens)
        return self._costs[budget]

    def _pass(self) -> Iterator[tuple[Ints, Ints]]:
        starts = np.searchsorted(offsets_of(self.counts)[:-1], np.arange(0, self.size, _PASS_SIZE))
        for runs in np.split(np.arange(len(self.counts)), starts[1:]):
            if len(runs):
                yield runs, self.index.lengths(self.ids(runs))
