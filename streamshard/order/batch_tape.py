"""A tape of whole batches, with which a huge run under a token budget changes its layout without opening every pool.

How many samples a pool has left is known only from their lengths, but its batches are known from the schedule. So while
the budget stays the same, the batches stay as they are, and later legs deal them out as if each were one sample.

This is done when more than 128 pools are under way, and may leave filler in the last step.
"""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.converted_tape import ConvertedTape
from streamshard.order.plan import Plan, Pool
from streamshard.order.rank_batches import RankBatches
from streamshard.order.settings import Layout
from streamshard.order.tape import Tape

_EXPANDED_AT_ONCE = 4096  # Batches.


class BatchTape(Tape):
    """A plan's batches, pool by pool, and within a pool by step and rank."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._firsts = offsets_of(plan.pool_units())
        size = int(self._firsts[-1])
        super().__init__(plan.tape.population, size, plan.tape.item_bytes * plan.tape.size // max(1, size))

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def find(self, sample: int) -> Ints:
        """Returns the numbers of the batches that hold a sample."""
        found = []
        for pool, batch in self.plan.find(sample):
            found.append(self._firsts[pool] + self.plan.units_of(pool).ravel()[:batch].sum())
        return np.array(found, np.int64)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        """Turns batches of batch numbers into batches of samples. A filler batch keeps only one sample."""
        sizes, ids = self.samples(batches.ids)
        kept = np.where(batches.filler, 1, sizes)
        ids = ids[spans(offsets_of(sizes)[:-1], kept)]
        return RankBatches(batches.steps, kept, ids, np.repeat(batches.filler, kept), ids[-1:])

    def samples(self, batches: Ints) -> tuple[Ints, Ints]:
        """Returns the size of each of these batches, and their ids end to end."""
        numbers, which = np.unique(np.searchsorted(self._firsts, batches, "right") - 1, return_inverse=True)
        pools = [self.plan.pool(number) for number in numbers.tolist()]
        shifts = offsets_of(np.array([len(pool.ids) for pool in pools]))
        starts = np.concatenate([p.starts[p.ends > p.starts] + shift for p, shift in zip(pools, shifts, strict=False)])
        sizes = np.concatenate([(pool.ends - pool.starts)[pool.ends > pool.starts] for pool in pools])
        places = batches + (offsets_of(np.diff(self._firsts)[numbers])[:-1] - self._firsts[numbers])[which]
        return sizes[places], np.concatenate([pool.ids for pool in pools])[spans(starts[places], sizes[places])]


class Numbered(Plan):
    """The original plan with each batch as one item of a `BatchTape`, so that a `Remainder` can be taken of it."""

    def __init__(self, tape: BatchTape) -> None:
        layout = Layout(tape.plan.layout.world_size, (1,) * tape.plan.layout.virtual_ranks)
        vars(self).update(vars(tape.plan), tape=tape, layout=layout, _starts=offsets_of(tape.plan.pool_units()))

    def pool(self, number: int) -> Pool:
        """Returns a pool whose items are its batches' numbers, in the order in which they were dealt out."""
        sizes = self.units_of(number)
        ends = np.cumsum(sizes).reshape(sizes.shape)
        ids = self.tape.read(self.start_of(number), self.start_of(number + 1))
        return Pool(ids, np.arange(len(ids)), ends - sizes, ends)


class Unbatched(ConvertedTape):
    """The samples of what is left of a `BatchTape`, for a leg with another budget. This opens every pool."""

    def __init__(self, left: Tape, batches: BatchTape) -> None:
        def sorted_samples(numbers: Ints) -> Ints:
            return np.sort(batches.samples(numbers)[1])

        item_bytes = batches.plan.tape.item_bytes
        super().__init__(left, left.population, item_bytes, sorted_samples, _EXPANDED_AT_ONCE, kept_chunks=4)

    def find(self, sample: int) -> Ints:
        numbers = np.unique(self._left.find(sample) // _EXPANDED_AT_ONCE).tolist()
        return self._positions_of(np.array([sample]), numbers)
