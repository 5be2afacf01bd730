"""The tape: an epoch's samples in one long sequence, in which neighbours mostly share a block."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.population import Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.selection import Extents, Selection
from streamshard.order.settings import Measure


@dataclass(frozen=True, eq=False)
class RunningCosts:
    """Some positions on a tape, from its start to its end, and the cost of all the samples before each."""

    positions: Ints
    costs: Ints


class Tape(ABC):
    """A sequence of items that can be read anywhere without reading what comes before.

    An item is a sample, or else a packed row or a whole batch. `item_bytes` is the memory that one takes in a pool.
    """

    def __init__(self, population: Population, size: int, item_bytes: int) -> None:
        self.population = population
        self.size = size
        self.item_bytes = item_bytes
        # Where an epoch's draw makes the size or the cost vary, planning uses these, so that `len` does not.
        self.planned_size = size
        self.planned_cost = 0
        self.planned_batches = 0  # How many a budget must make of it, if that is settled beforehand.
        self.thinning = 1.0  # How many times their usual bytes must be fetched for its items.
        self.cluster = 0  # How many blocks of like length lie together, if the data is stored by length.
        self._running_costs: dict[Measure, RunningCosts] = {}

    @abstractmethod
    def read(self, start: int, end: int) -> Ints:
        """The ids of the items between two positions."""

    @abstractmethod
    def find(self, sample: int) -> Ints:
        """The positions of the items that are this sample, or that hold some of it."""

    def in_samples(self, batches: RankBatches) -> RankBatches:
        """Turns batches of this tape's items into batches of samples."""
        return batches

    def running_costs(self, measure: Measure) -> RunningCosts:
        """What the samples cost up to some positions. It is worked out once for each measure."""
        if measure not in self._running_costs:
            self._running_costs[measure] = self._add_up_costs(measure)
        return self._running_costs[measure]

    def _add_up_costs(self, measure: Measure) -> RunningCosts:
        """Works out the `running_costs`, which only a tape of samples can."""
        raise AssertionError("Only a tape of samples has costs.")

    def cut_off(self, start: int, end: int) -> Ints | int:
        """Returns the tokens that each sample between two positions loses, so that a mix by tokens is exact."""
        return 0

    def position_at(self, cost: int, measure: Measure) -> int:
        """The first position with at least this cost before it."""
        known = self.running_costs(measure)
        nearest = int(np.searchsorted(known.costs, cost, "right")) - 1
        start = int(known.positions[nearest])
        if known.costs[nearest] == cost:
            return start
        inside = self.population.costs(self.read(start, int(known.positions[nearest + 1])), measure)
        return start + int(np.searchsorted(offsets_of(inside), cost - known.costs[nearest]))


class ExtentTape(Tape):
    """A tape of samples, made of extents end to end. `parts` has each selection's part, by default its index."""

    def __init__(
        self,
        population: Population,
        selections: Sequence[Selection],
        extents: Extents,
        key: int,
        item_bytes: int,
        parts: Sequence[int] = (),
    ) -> None:
        self._selections = selections
        self._extents = extents
        self._key = key
        self._first_ids = population.first_ids[list(parts or range(len(selections)))]
        self._starts = offsets_of(extents["count"])
        self._shortened: dict[int, int] = {}  # The tokens that the last sample of an extent goes without, by extent.
        super().__init__(population, int(self._starts[-1]), item_bytes)

    def read(self, start: int, end: int) -> Ints:
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        extents = self._extents[first : np.searchsorted(self._starts, end)]
        parts = np.repeat(extents["part"], extents["count"])
        ids = np.empty(len(parts), np.int64)
        for part in np.unique(extents["part"]).tolist():
            own = self._selections[part].ids(extents[extents["part"] == part], self._key)
            ids[parts == part] = own + self._first_ids[part]
        return ids[start - self._starts[first] : end - self._starts[first]]

    def find(self, sample: int) -> Ints:
        found = [np.zeros(0, np.int64)]
        for part, (selection, first) in enumerate(zip(self._selections, self._first_ids.tolist(), strict=True)):
            if 0 <= sample - first < selection.index.samples:
                own = (self._extents["part"] == part) & (self._extents["block"] == selection.block_of(sample - first))
                positions = spans(self._starts[:-1][own], self._extents["count"][own])
                found.append(positions[selection.ids(self._extents[own], self._key) == sample - first])
        return np.concatenate(found)

    def only(self, parts: Sequence[int]) -> ExtentTape:
        """The samples of these selections alone, in the same order."""
        kept = np.isin(self._extents["part"], parts)
        tape = ExtentTape(self.population, self._selections, self._extents[kept], self._key, self.item_bytes)
        tape._first_ids = self._first_ids
        tape._shortened = {
            int(kept[:extent].sum()): tokens for extent, tokens in self._shortened.items() if kept[extent]
        }
        return tape

    def shorten_last_samples(self, tokens: Sequence[int]) -> None:
        """Leaves out so many tokens of each dataset's last sample."""
        for part in np.flatnonzero(tokens).tolist():
            self._shortened[int(np.flatnonzero(self._extents["part"] == part)[-1])] = tokens[part]

    def cut_off(self, start: int, end: int) -> Ints | int:
        tokens = np.zeros(end - start, np.int64)
        for extent, count in self._shortened.items():
            if start < self._starts[extent + 1] <= end:
                tokens[self._starts[extent + 1] - 1 - start] = count
        return tokens

    def _add_up_costs(self, measure: Measure) -> RunningCosts:
        sums = np.zeros(len(self._extents), np.int64)

        def measure_part(part: int) -> None:
            """Fills in the cost of each extent of one selection."""
            own = self._extents["part"] == part if len(self._selections) > 1 else slice(None)
            sums[own] = self._selections[part].costs_of(self._extents[own], self._key, measure)

        list(self.population.each(measure_part, range(len(self._selections))))
        if measure is None:
            sums[list(self._shortened)] -= np.array(list(self._shortened.values()), np.int64)
        return RunningCosts(self._starts, offsets_of(sums))
