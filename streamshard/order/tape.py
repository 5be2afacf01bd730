"""The tape: an epoch's samples in one long row, in which neighbours mostly share a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.batches import costs
from streamshard.order.hashing import key_of, permutations
from streamshard.order.population import Population
from streamshard.order.settings import Budget

_STRATA = 128


@dataclass(frozen=True, eq=False)
class Marks:
    """Positions on a tape, from its start to its end, and the cost of everything before each."""

    positions: Ints
    costs: Ints


class Tape(ABC):
    """Can be read anywhere without reading what comes before."""

    def __init__(self, population: Population, size: int) -> None:
        self.population = population
        self.size = size
        self._marks: dict[Budget, Marks] = {}

    @abstractmethod
    def read(self, start: int, end: int) -> Ints:
        """The ids between two positions."""

    @abstractmethod
    def _make_marks(self, budget: Budget) -> Marks: ...

    def marks(self, budget: Budget) -> Marks:
        if budget not in self._marks:
            self._marks[budget] = self._make_marks(budget)
        return self._marks[budget]

    def lengths(self, ids: Ints) -> Ints:
        return self.population.index.lengths(ids)

    def position_at(self, cost: int, budget: Budget) -> int:
        """The first position with at least this cost before it."""
        marks = self.marks(budget)
        mark = int(np.searchsorted(marks.costs, cost, "right")) - 1
        start = int(marks.positions[mark])
        if marks.costs[mark] == cost:
            return start
        inside = costs(self.lengths(self.read(start, int(marks.positions[mark + 1]))), budget)
        return start + int(np.searchsorted(offsets_of(inside), cost - marks.costs[mark]))


class RunTape(Tape):
    """A whole epoch: the population's runs, shuffled by `key` or in stored order."""

    def __init__(self, population: Population, key: int | None) -> None:
        super().__init__(population, population.size)
        count = len(population.counts)
        self.runs = np.arange(count) if key is None else spread(key, count)
        self.starts = offsets_of(population.counts[self.runs])

    def read(self, start: int, end: int) -> Ints:
        first = int(np.searchsorted(self.starts, start, "right")) - 1
        ids = self.population.ids(self.runs[first : np.searchsorted(self.starts, end)])
        return ids[start - self.starts[first] : end - self.starts[first]]

    def _make_marks(self, budget: Budget) -> Marks:
        return Marks(self.starts, offsets_of(self.population.costs(budget).runs[self.runs]))


def spread(key: int, count: int) -> Ints:
    """A permutation in which any 128 neighbours come from all over the range.

    The range is cut into 128 strata, and each round takes one number from each. With a plain permutation, a pool of
    128 blocks of data sorted by 100 labels would miss a quarter of the labels.
    """
    strata = max(1, min(count, _STRATA))
    bounds = np.arange(strata + 1) * count // strata
    depth = -(-count // strata)
    picks = permutations(key_of(key, "within"), strata, depth) + bounds[:-1, None]
    picks[picks >= bounds[1:, None]] = -1
    rounds = np.take_along_axis(picks.T, permutations(key_of(key, "across"), depth, strata), axis=1)
    return np.asarray(rounds[rounds >= 0])
