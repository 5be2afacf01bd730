"""A plan: one tape, cut into pools and batches for one layout. Ranks here are virtual ranks."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.geometry import PoolPlace
from streamshard.order.hashing import key_of
from streamshard.order.policies import BatchPolicy
from streamshard.order.tape import Tape


@dataclass(frozen=True, eq=False)
class Pool:
    """A pool cut into batches: that of its i-th step and j-th rank is `ids[starts[i, j] : ends[i, j]]`.

    Ids in no batch are dropped.
    """

    ids: Ints
    places: Ints  # Where each id lies on the tape, counted from the pool's start.
    starts: Ints
    ends: Ints


class Plan:
    """A tape's pools for one layout. It knows its step count at once, and makes any pool without the others.

    Pools are numbered along the tape: by team, then lane, then depth. So a lane's pools are neighbours, and the block
    in which one ends is still in memory when the next begins. Step `s` comes from lane `s % lanes`.
    """

    def __init__(self, tape: Tape, policy: BatchPolicy, key: int) -> None:
        tape = policy.arranged(tape, key_of(key, "arranged"))
        self.tape = tape
        self.policy = policy
        self._key = key
        self.settings = policy.settings
        self.layout = policy.layout
        self.rules = policy.rules
        self.schedule, self.geometry = policy.schedule(tape)
        self.steps = self.schedule.steps
        self._first_ranks = np.arange(self.geometry.teams + 1) * self.layout.virtual_ranks // self.geometry.teams
        self._starts = policy.pool_starts(tape, self.schedule, self.pool_units())

    @property
    def has_filler(self) -> bool:
        """Whether some rank gets a filler batch in the last step."""
        return self.settings.tail == "even" and not self.schedule.ending.all()

    def team_of(self, rank: int) -> int:
        """The team that a virtual rank belongs to."""
        return int(np.searchsorted(self._first_ranks, rank, "right")) - 1

    def ranks_of(self, pool: int) -> range:
        """The virtual ranks that take batches from a pool."""
        team = pool // self.geometry.pools_per_team
        return range(self._first_ranks[team], self._first_ranks[team + 1])

    def steps_of(self, pool: int) -> range:
        """The steps whose batches come from a pool."""
        lanes = self.geometry.lanes
        depth = self.geometry.depth
        lane, level = divmod(pool % (lanes * depth), depth)
        steps = range(lane, self.steps, lanes)
        return steps[len(steps) * level // depth : len(steps) * (level + 1) // depth]

    def pools_from(self, step: int, team: int, lane: int) -> range:
        """The pools of one lane, from the one that holds its first step at or after this one."""
        lanes = self.geometry.lanes
        depth = self.geometry.depth
        done = len(range(lane, step, lanes))
        count = len(range(lane, self.steps, lanes))
        level = ((done + 1) * depth - 1) // count if done < count else depth
        first = (team * lanes + lane) * depth
        return range(first + level, first + depth)

    def start_of(self, pool: int) -> int:
        """A pool's position on the tape. The last pool also holds the samples to be dropped."""
        return self.tape.size if pool == self.geometry.pools else int(self._starts[pool])

    def pool_at(self, position: int) -> int:
        """The pool that holds a position of the tape."""
        return bisect.bisect_right(range(self.geometry.pools), position, key=self.start_of) - 1

    def find(self, sample: int) -> Iterator[tuple[int, int]]:
        """The pool of each batch that has a sample, and the batch's place in that pool's table of steps by ranks."""
        positions = self.tape.find(sample)
        for number in sorted(set(map(self.pool_at, positions.tolist()))):
            pool = self.pool(number)
            before = offsets_of(np.isin(pool.places, positions - self.start_of(number)))
            yield from ((number, batch) for batch in np.flatnonzero(before[pool.ends] > before[pool.starts]).tolist())

    def units_of(self, pool: int) -> Ints:
        """How many of the policy's units each batch of a pool has, as a table of steps by ranks."""
        steps = self.steps_of(pool)
        ranks = self.ranks_of(pool)
        return self.schedule.sizes_at(np.arange(steps.start, steps.stop, steps.step), slice(ranks.start, ranks.stop))

    def pool_units(self) -> Ints:
        """How many units each pool makes. A unit is what the `BatchPolicy` counts in, such as samples or batches."""
        lanes = self.geometry.lanes
        depth = self.geometry.depth
        counts = np.array([len(range(lane, self.steps, lanes)) for lane in range(lanes)])
        steps = np.diff(counts[:, None] * np.arange(depth + 1) // depth).ravel()
        units = np.add.reduceat(self.schedule.sizes, self._first_ranks[:-1])[:, None] * steps
        for step, ending in zip((self.steps - 2, self.steps - 1), self.schedule.ending, strict=True):
            if step >= 0:
                short = np.add.reduceat(self.schedule.sizes - ending, self._first_ranks[:-1])
                units[:, self.pools_from(step, 0, step % lanes)[0]] -= short
        return np.asarray(units.ravel())

    def pool(self, number: int) -> Pool:
        """Reads a pool's ids from the tape, shuffles them, lets the policy cut them, and deals out the batches."""
        ids = self.tape.read(self.start_of(number), self.start_of(number + 1))
        units = self.units_of(number)
        places = np.arange(len(ids))
        if self.policy.shuffles:
            key = key_of(self._key, "samples", number)
            places = self.rules.shuffle_pool(len(ids), self.settings, self.layout, self.geometry, key)

        is_last = number == self.geometry.pools - 1
        kept = len(ids) - self.schedule.dropped if is_last else len(ids)
        places = self.policy.kept_first(places, kept)
        order, bounds = self.policy.cut(self.tape, ids[places[:kept]], int(units.sum()))
        dealing = np.arange(units.size)
        if order is not None:
            places = np.concatenate([places[order], places[kept:]])
            if self.settings.shuffle:
                place = PoolPlace(number, self.steps_of(number), self.ranks_of(number), self.geometry, self.steps)
                dealing = self.rules.deal(place, self.settings, self.layout, self._key)

        ends = np.empty(units.shape, np.int64)
        ends.ravel()[dealing] = np.cumsum(units.ravel()[dealing])
        starts = ends - units
        if bounds is None:
            return Pool(ids[places], places, starts, ends)
        return Pool(ids[places], places, bounds[starts], bounds[ends])
