"""The tape: an epoch's samples in one long row, in which neighbours mostly share a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.batches import costs
from streamshard.order.geometry import BOOKKEEPING
from streamshard.order.population import Population
from streamshard.order.runs import lay_out
from streamshard.order.settings import Measure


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
        self.item_bytes = population.sample_bytes + BOOKKEEPING
        self._marks: dict[Measure, Marks] = {}

    @abstractmethod
    def read(self, start: int, end: int) -> Ints:
        """The ids between two positions."""

    def _make_marks(self, measure: Measure) -> Marks:
        raise NotImplementedError("Only a tape of samples has costs.")

    def marks(self, measure: Measure) -> Marks:
        if measure not in self._marks:
            self._marks[measure] = self._make_marks(measure)
        return self._marks[measure]

    def lengths(self, ids: Ints) -> Ints:
        return self.population.lengths(ids)

    def position_at(self, cost: int, measure: Measure) -> int:
        """The first position with at least this cost before it."""
        marks = self.marks(measure)
        mark = int(np.searchsorted(marks.costs, cost, "right")) - 1
        start = int(marks.positions[mark])
        if marks.costs[mark] == cost:
            return start
        inside = costs(self.lengths(self.read(start, int(marks.positions[mark + 1]))), measure)
        return start + int(np.searchsorted(offsets_of(inside), cost - marks.costs[mark]))


class RunTape(Tape):
    """A whole epoch, drawn by `key`."""

    def __init__(self, population: Population, key: int, shuffle: bool) -> None:
        super().__init__(population, population.size)
        self._key = key
        self._members, self._runs = lay_out(population, key, shuffle)
        self._starts = offsets_of(self._runs["count"])

    def read(self, start: int, end: int) -> Ints:
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        runs = self._runs[first : np.searchsorted(self._starts, end)]
        parts = np.repeat(runs["part"], runs["count"])
        ids = np.empty(len(parts), np.int64)
        for part in np.unique(runs["part"]).tolist():
            own = self._members[part].ids(runs[runs["part"] == part], self._key)
            ids[parts == part] = own + self.population.first_ids[part]
        return ids[start - self._starts[first] : end - self._starts[first]]

    def _make_marks(self, measure: Measure) -> Marks:
        if len(self._members) == 1:
            return Marks(self._starts, offsets_of(self._members[0].costs_of(self._runs, self._key, measure)))
        sums = np.zeros(len(self._runs), np.int64)

        def measure_part(part: int) -> None:
            own = self._runs["part"] == part
            sums[own] = self._members[part].costs_of(self._runs[own], self._key, measure)

        list(self.population.each(measure_part, range(len(self._members))))
        return Marks(self._starts, offsets_of(sums))
