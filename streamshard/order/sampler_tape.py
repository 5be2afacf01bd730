"""A tape of a sampler's own batches, and the pools in which a rank can hold them.

All ranks share one lane that is not shuffled, and a pool is as many steps as fit a rank's buffer.
"""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.geometry import BOOKKEEPING
from streamshard.order.population import Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.settings import Layout
from streamshard.order.tape import Tape


class SamplerTape(Tape):
    """A tape whose items are the numbers of the population's batches, in the sampler's order."""

    def __init__(self, population: Population) -> None:
        assert population.batches
        self._batches = population.batches
        size = len(self._batches)
        super().__init__(population, size, (population.sample_bytes + BOOKKEEPING) * population.size // size)

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def find(self, sample: int) -> Ints:
        return self._batches.holding(sample)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        # Filler is a whole batch too, since a loss may rely on what the sampler puts together.
        sizes, ids = self._batches.samples(batches.ids)
        return RankBatches(batches.steps, sizes, ids, np.repeat(batches.filler, sizes), ids[-1:], scattered=True)


def pools_needed(tape: Tape, layout: Layout, steps: int, buffer: int) -> int:
    """Returns how many pools of equal steps a sampler's batches need, so that each rank's share fits the buffer."""
    batches = tape.population.batches
    assert batches
    numbers = tape.read(0, tape.size)[: steps * layout.virtual_ranks]
    sizes, ids = batches.samples(numbers)
    if tape.population.memory_of_all(ids) <= buffer:
        return 1
    batch_bytes = np.zeros(steps * layout.virtual_ranks, np.int64)
    batch_bytes[: len(numbers)] = np.add.reduceat(tape.population.memory(ids) + BOOKKEEPING, offsets_of(sizes)[:-1])
    running = np.zeros((steps + 1, layout.world_size), np.int64)
    running[1:] = batch_bytes.reshape(steps, layout.world_size, layout.microsteps).sum(2).cumsum(0)
    # Some steps may be much heavier than others, as at the end of a curriculum by length.
    pools = -(-int(running[-1].max()) // buffer)
    while pools < steps and np.diff(running[steps * np.arange(pools + 1) // pools], axis=0).max() > buffer:
        pools += 1 + pools // 16
    return min(pools, steps)
