"""The tape of a later leg: what a plan had not delivered when the layout changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.plan import Plan
from streamshard.order.rank_batches import RankBatches
from streamshard.order.settings import Measure
from streamshard.order.tape import RunningCosts, Tape


@dataclass(frozen=True)
class _Unseen:
    """`size` items of the old tape from `start` on, or else the unseen items of an old `pool` that was under way."""

    size: int
    start: int = 0
    pool: int | None = None


class Remainder(Tape):
    """Lane after old lane, what is left of its current pool and then the rest of its range of the tape.

    With fixed batches the size of every unseen range follows from the schedule, so an old pool is rebuilt only by the
    ranks that inherit its samples.
    """

    def __init__(self, plan: Plan, steps: int) -> None:
        self._plan = plan
        self._taken = plan.layout.plan_steps_taken(steps, np.arange(plan.layout.virtual_ranks))
        self._unseen: dict[int, Ints] = {}
        self._ranges = [one for one in self._find_ranges(steps // plan.layout.microsteps) if one.size]
        self._starts = offsets_of(np.array([one.size for one in self._ranges], np.int64))
        size = int(self._starts[-1])
        pools = ((one.size, one.pool) for one in self._ranges)
        before = sum(own if pool is None else plan.start_of(pool + 1) - plan.start_of(pool) for own, pool in pools)
        super().__init__(plan.tape.population, size, plan.tape.item_bytes)
        self.thinning = plan.tape.thinning * before / max(1, size)
        self.cluster = plan.tape.cluster

    def read(self, start: int, end: int) -> Ints:
        """Returns the items between two positions, from the old tape or from old pools that are rebuilt."""
        ids = [np.zeros(0, np.int64)]
        for number in range(np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, end)):
            one = self._ranges[number]
            first = int(self._starts[number])
            low, high = max(start - first, 0), min(end - first, one.size)
            if one.pool is None:
                ids.append(self._plan.tape.read(one.start + low, one.start + high))
            else:
                ids.append(self._unseen_of(one.pool)[low:high])
        return np.concatenate(ids)

    def find(self, sample: int) -> Ints:
        old = self._plan.tape.find(sample)
        found = [np.zeros(0, np.int64)]
        pools = set(map(self._plan.pool_at, old.tolist()))
        items = [self._plan.tape.read(position, position + 1)[0] for position in old.tolist()]
        for one, first in zip(self._ranges, self._starts.tolist(), strict=False):
            if one.pool is None:
                found.append(old[(old >= one.start) & (old < one.start + one.size)] - one.start + first)
            elif one.pool in pools:
                found.append(np.flatnonzero(np.isin(self._unseen_of(one.pool), items)) + first)
        return np.concatenate(found)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        return self._plan.tape.in_samples(batches)

    def _find_ranges(self, step: int) -> Iterator[_Unseen]:
        """Yields what each old lane has not delivered by a step: the rest of its pool, and then its later pools."""
        plan = self._plan
        geometry = self._plan.geometry
        for team in range(geometry.teams):
            for lane in range(geometry.lanes):
                pools = plan.pools_from(step, team, lane)
                if not pools:
                    # The samples that the old layout would have dropped are unseen too.
                    if pools.stop == geometry.pools and plan.schedule.dropped:
                        yield _Unseen(plan.schedule.dropped, pool=pools.stop - 1)
                    continue
                current = pools[0]
                seen = self._seen(pools[0])
                if seen.any():
                    size = plan.start_of(current + 1) - plan.start_of(current) - plan.units_of(current)[seen].sum()
                    yield _Unseen(len(self._unseen_of(current)) if plan.layout.budget else int(size), pool=current)
                    current += 1
                yield _Unseen(plan.start_of(pools.stop) - plan.start_of(current), plan.start_of(current))

    def _seen(self, pool: int) -> NDArray[np.bool_]:
        """Which of a pool's batches were delivered, as a table of steps by ranks."""
        steps = self._plan.steps_of(pool)
        ranks = self._plan.ranks_of(pool)
        return np.arange(steps.start, steps.stop, steps.step)[:, None] < self._taken[ranks.start : ranks.stop]

    def _unseen_of(self, number: int) -> Ints:
        """Rebuilds an old pool, and returns the items that it had not delivered."""
        if number not in self._unseen:
            pool = self._plan.pool(number)
            seen = self._seen(number)
            delivered = spans(pool.starts[seen], (pool.ends - pool.starts)[seen])
            unseen = np.delete(pool.ids, delivered), np.delete(pool.places, delivered)
            self._unseen[number] = self._plan.rules.unseen_order(*unseen)
        return self._unseen[number]

    def _add_up_costs(self, measure: Measure) -> RunningCosts:
        """Takes what it can from the old tape's running costs, and reads lengths only for the rest."""
        old = self._plan.tape.running_costs(measure)
        sizes = [np.zeros(0, np.int64)]
        sums = [np.zeros(0, np.int64)]

        def add_by_reading(start: int, end: int) -> None:
            """Adds the cost of the items between two positions, from their lengths."""
            if start < end:
                sizes.append(np.array([end - start]))
                sums.append(self.population.costs(self.read(start, end), measure).sum(keepdims=True))

        for one, first in zip(self._ranges, self._starts.tolist(), strict=False):
            inside = slice(*np.searchsorted(old.positions, [one.start, one.start + one.size + 1]))
            positions = old.positions[inside] - one.start + first
            done = first
            if one.pool is None and len(positions):
                add_by_reading(first, int(positions[0]))
                sizes.append(np.diff(positions))
                sums.append(np.diff(old.costs[inside]))
                done = int(positions[-1])
            add_by_reading(done, first + one.size)
        return RunningCosts(offsets_of(np.concatenate(sizes)), offsets_of(np.concatenate(sums)))
