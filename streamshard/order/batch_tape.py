"""A tape of whole batches, with which a huge run under a token budget changes its layout without opening every pool.

How many samples a pool has left is known only from their lengths, but its batches are known from the schedule. So while
the budget stays the same, the batches stay as they are, and later legs deal them out as if each were one sample.
"""

from __future__ import annotations

import functools

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.batches import costs
from streamshard.order.plan import Plan, Pool
from streamshard.order.settings import Measure
from streamshard.order.tape import Marks, Tape

_STRETCH = 4096  # Batches.


class BatchTape(Tape):
    """A plan's batches, pool by pool, and within a pool by step and rank."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._firsts = offsets_of(plan.pool_sizes())
        super().__init__(plan.tape.population, int(self._firsts[-1]))
        self.item_bytes = plan.tape.item_bytes * plan.tape.size // max(1, self.size)

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def samples(self, batches: Ints) -> tuple[Ints, Ints]:
        """The size of each of these batches, and their ids end to end."""
        numbers, which = np.unique(np.searchsorted(self._firsts, batches, "right") - 1, return_inverse=True)
        pools = [self.plan.pool(number) for number in numbers.tolist()]
        shifts = offsets_of(np.array([len(pool.ids) for pool in pools]))
        starts = np.concatenate([p.starts[p.ends > p.starts] + shift for p, shift in zip(pools, shifts, strict=False)])
        sizes = np.concatenate([(pool.ends - pool.starts)[pool.ends > pool.starts] for pool in pools])
        places = batches + (offsets_of(np.diff(self._firsts)[numbers])[:-1] - self._firsts[numbers])[which]
        return sizes[places], np.concatenate([pool.ids for pool in pools])[spans(starts[places], sizes[places])]


class Numbered(Plan):
    """The plan of a `BatchTape` as it was first dealt out, so that a `Remainder` can be taken of it."""

    def __init__(self, tape: BatchTape) -> None:
        vars(self).update(vars(tape.plan), tape=tape, budget=None, _cuts=offsets_of(tape.plan.pool_sizes()))

    def pool(self, number: int) -> Pool:
        sizes = self.sizes_of(number)
        ends = np.cumsum(sizes).reshape(sizes.shape)
        return Pool(self.tape.read(self.start_of(number), self.start_of(number + 1)), ends - sizes, ends)


class Unbatched(Tape):
    """The samples of what is left of a `BatchTape`, for a leg with another budget. This opens every pool."""

    def __init__(self, left: Tape, batches: BatchTape) -> None:
        self._left, self._batches = left, batches
        self._stretch = functools.lru_cache(4)(self._expand)
        self._count = -(-left.size // _STRETCH)
        self._starts = offsets_of(np.array([len(self._stretch(number)) for number in range(self._count)]))
        super().__init__(left.population, int(self._starts[-1]))

    def read(self, start: int, end: int) -> Ints:
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        stretches = map(self._stretch, range(first, np.searchsorted(self._starts, end)))
        return np.concatenate([np.zeros(0, np.int64), *stretches])[
            start - self._starts[first] : end - self._starts[first]
        ]

    def _expand(self, number: int) -> Ints:
        numbers = self._left.read(number * _STRETCH, min((number + 1) * _STRETCH, self._left.size))
        return np.sort(self._batches.samples(numbers)[1])

    def _make_marks(self, measure: Measure) -> Marks:
        sums = [costs(self.lengths(self._stretch(number)), measure).sum() for number in range(self._count)]
        return Marks(self._starts, offsets_of(np.array(sums)))
