"""A tape for batches that each hold one group and are all full."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.by_length import stable_order
from streamshard.order.hashing import key_of, permutation
from streamshard.order.settings import Budget, Measure
from streamshard.order.tape import RunningCosts, Tape

_COSTS_EVERY = 4096  # Samples.


class GroupedTape(Tape):
    """The samples of another tape, moved so that each batch's worth is of one group. `dropped` samples come last.

    So a pool of whole batches has whole batches of every group. Each group drops what does not fill a batch, and then
    whole batches are dropped until all ranks have equally many. With a key, those samples are chosen by chance.
    """

    def __init__(self, samples: Tape, budget: Budget, ranks: int, key: int | None) -> None:
        super().__init__(samples.population, samples.size, samples.item_bytes)
        self.thinning = samples.thinning
        self.cluster = samples.cluster
        ids = samples.read(0, samples.size)
        groups = self.population.groups(budget.group_by, ids)
        kept = _in_full_batches(groups, budget.max_rows, ranks, key)
        places = np.flatnonzero(kept)
        batches = places[stable_order(groups[places])].reshape(-1, budget.max_rows)
        # A batch lies where its last sample lay, so neighbours still mostly share a block.
        batches = batches[np.argsort(batches[:, -1])]
        self._ids = np.concatenate([ids[batches.ravel()], ids[~kept]])
        self.dropped = self.size - batches.size

    def read(self, start: int, end: int) -> Ints:
        return self._ids[start:end]

    def find(self, sample: int) -> Ints:
        return np.flatnonzero(self._ids == sample)

    def _add_up_costs(self, measure: Measure) -> RunningCosts:
        positions = np.append(np.arange(0, self.size, _COSTS_EVERY), self.size)
        return RunningCosts(positions, offsets_of(self.population.costs(self._ids, measure))[positions])


def _in_full_batches(groups: Ints, rows: int, ranks: int, key: int | None) -> NDArray[np.bool_]:
    """Marks the samples to keep, so that each group fills whole batches and all ranks get equally many."""

    def order(count: int, purpose: str) -> Ints:
        """Returns a permutation, which without a key is the stored order."""
        return np.arange(count) if key is None else permutation(key_of(key, purpose), count)

    sizes = np.bincount(groups)
    batches = np.repeat(np.arange(len(sizes)), sizes // rows)
    batches = batches[order(len(batches), "batches")][: len(batches) - len(batches) % ranks]
    wanted = np.bincount(batches, minlength=len(sizes)) * rows
    places = order(len(groups), "samples")
    places = places[stable_order(groups[places])]
    kept = np.zeros(len(groups), bool)
    kept[places[spans(offsets_of(sizes)[:-1], wanted)]] = True
    return kept
