"""A plan: one tape, cut into pools and batches for one layout. Ranks here are virtual ranks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order import batches
from streamshard.order.batches import BATCH_COST
from streamshard.order.cuts import BudgetCuts
from streamshard.order.geometry import Geometry, choose_geometry
from streamshard.order.hashing import key_of, permutation
from streamshard.order.schedule import make_schedule
from streamshard.order.settings import Budget, Layout, Settings
from streamshard.order.tape import Tape

_COUNTABLE = 1 << 22  # Samples whose batches are quick to count exactly.


@dataclass(frozen=True, eq=False)
class Pool:
    """The batch of its i-th step and j-th rank is `ids[starts[i, j] : ends[i, j]]`. Ids in no batch are dropped."""

    ids: Ints
    starts: Ints
    ends: Ints


class Plan:
    """Knows its step count at once, and makes any pool without making the others.

    Pools are numbered along the tape: by group, then lane, then depth. So a lane's pools are neighbours, and the block
    in which one ends is still in memory when the next begins. Step `s` comes from lane `s % lanes`.
    """

    def __init__(self, tape: Tape, settings: Settings, layout: Layout, key: int) -> None:
        self.tape, self.settings, self.layout, self._key = tape, settings, layout, key
        self.budget = layout.budget
        ranks = layout.virtual_ranks
        if self.budget is None:
            self.schedule = make_schedule(tape.size, np.array(layout.batch_sizes), settings.tail)
            self.geometry = self._geometry(self.schedule.steps, 1)
        else:
            slack = batches.slack(*tape.population.extremes(self.budget), self.budget)
            cost = int(tape.marks(self.budget).costs[-1])
            steps = min(cost // BATCH_COST, tape.size) // ranks
            self.geometry = self._geometry(steps, -(-slack // BATCH_COST))
            needed = self._count_batches(self.budget, cost, slack)
            total = min(-(-needed // ranks) * ranks, tape.size)
            self.schedule = make_schedule(total, np.ones(ranks, np.int64), settings.tail)
        self.steps = self.schedule.steps
        self._first_ranks = np.arange(self.geometry.groups + 1) * ranks // self.geometry.groups
        self._cuts: Ints | BudgetCuts = offsets_of(self.pool_sizes())
        if self.budget is not None:
            usable = tape.size - self.schedule.dropped
            self._cuts = BudgetCuts(tape, self.budget, self.pool_sizes(), slack, usable)

    @property
    def has_filler(self) -> bool:
        return self.settings.tail == "even" and not self.schedule.ending.all()

    def group_of(self, rank: int) -> int:
        return int(np.searchsorted(self._first_ranks, rank, "right")) - 1

    def ranks_of(self, pool: int) -> range:
        group = pool // (self.geometry.lanes * self.geometry.depth)
        return range(self._first_ranks[group], self._first_ranks[group + 1])

    def steps_of(self, pool: int) -> range:
        lanes, depth = self.geometry.lanes, self.geometry.depth
        lane, level = divmod(pool % (lanes * depth), depth)
        steps = range(lane, self.steps, lanes)
        return steps[len(steps) * level // depth : len(steps) * (level + 1) // depth]

    def pools_from(self, step: int, group: int, lane: int) -> range:
        """The pools of one lane, from the one that holds its first step at or after this one."""
        lanes, depth = self.geometry.lanes, self.geometry.depth
        done, count = len(range(lane, step, lanes)), len(range(lane, self.steps, lanes))
        level = ((done + 1) * depth - 1) // count if done < count else depth
        first = (group * lanes + lane) * depth
        return range(first + level, first + depth)

    def start_of(self, pool: int) -> int:
        """A pool's position on the tape. The last pool also holds the samples to be dropped."""
        return self.tape.size if pool == self.geometry.pools else int(self._cuts[pool])

    def sizes_of(self, pool: int) -> Ints:
        """[steps, ranks], as the schedule counts."""
        steps, ranks = self.steps_of(pool), self.ranks_of(pool)
        return self.schedule.sizes_at(np.arange(steps.start, steps.stop, steps.step), slice(ranks.start, ranks.stop))

    def pool(self, number: int) -> Pool:
        ids = self.tape.read(self.start_of(number), self.start_of(number + 1))
        if self.settings.shuffle:
            ids = ids[permutation(key_of(self._key, "samples", number), len(ids))]
        sizes = self.sizes_of(number)
        order = np.arange(len(sizes))
        bounds = None
        if self.settings.bucket:
            kept = len(ids) - (self.schedule.dropped if number == self.geometry.pools - 1 else 0)
            lengths = self.tape.lengths(ids[:kept])
            by_length = batches.longest_first(lengths, self.budget)
            ids = np.concatenate([ids[by_length], ids[kept:]])
            if self.budget:
                bounds = batches.even_cuts(lengths[by_length], self.budget, int(sizes.sum()))
            if self.settings.shuffle:
                # The key leaves out the group, so that in a step all ranks hold the same quantile of length.
                place = number % (self.geometry.lanes * self.geometry.depth)
                order = permutation(key_of(self._key, "steps", place), len(sizes))
        ends = np.empty_like(sizes)
        ends[order] = np.cumsum(sizes[order]).reshape(sizes.shape)
        return Pool(ids, ends - sizes, ends) if bounds is None else Pool(ids, bounds[ends - sizes], bounds[ends])

    def _geometry(self, steps: int, fewest_steps: int) -> Geometry:
        return choose_geometry(
            self.settings,
            self.layout,
            total_bytes=self.tape.size * self.tape.item_bytes,
            block_bytes=self.tape.population.block_bytes,
            steps=steps,
            fewest_steps=fewest_steps,
        )

    def _count_batches(self, budget: Budget, cost: int, slack: int) -> int:
        """Enough batches for every epoch: counted where the pools never change, and otherwise bounded."""
        pools, tape = self.geometry.pools, self.tape
        if pools > 1 and (self.settings.shuffle or tape.size > _COUNTABLE):
            return -(-(cost + pools * slack) // BATCH_COST)
        cuts = [tape.position_at(cost * pool // pools, budget) for pool in range(pools + 1)]
        spans = itertools.pairwise(cuts)
        return pools * max(batches.count_batches(tape.lengths(tape.read(*span)), budget) for span in spans)

    def pool_sizes(self) -> Ints:
        """As the schedule counts."""
        lanes, depth = self.geometry.lanes, self.geometry.depth
        counts = np.array([len(range(lane, self.steps, lanes)) for lane in range(lanes)])
        steps = np.diff(counts[:, None] * np.arange(depth + 1) // depth).ravel()
        sizes = np.add.reduceat(self.schedule.sizes, self._first_ranks[:-1])[:, None] * steps
        for step, ending in zip((self.steps - 2, self.steps - 1), self.schedule.ending, strict=True):
            if step >= 0:
                short = np.add.reduceat(self.schedule.sizes - ending, self._first_ranks[:-1])
                sizes[:, self.pools_from(step, 0, step % lanes)[0]] -= short
        return np.asarray(sizes.ravel())
