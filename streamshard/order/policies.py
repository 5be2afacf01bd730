"""The ways to make batches. Each is a `BatchPolicy`, and `policy_of` chooses one from the settings."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order import by_length
from streamshard.order.by_length import BATCH_COST
from streamshard.order.full_groups import GroupedTape
from streamshard.order.geometry import Geometry, Schedule, make_schedule
from streamshard.order.population import Population
from streamshard.order.rows import pack_tape
from streamshard.order.sampler_tape import SamplerTape, pools_needed
from streamshard.order.settings import Budget, Layout, Settings
from streamshard.order.tape import Tape
from streamshard.order.versions import OrderRules

_COUNTABLE = 1 << 22  # Samples whose batches are quick to count exactly.


@dataclass(frozen=True)
class BatchPolicy(ABC):
    """Says how many batches a tape makes, where its pools end, and how a pool is cut into batches.

    A policy counts in a unit of its choice, such as samples or whole batches, and the schedule deals those out.
    """

    settings: Settings
    layout: Layout
    rules: OrderRules

    @property
    def shuffles(self) -> bool:
        """Whether a pool is shuffled before it is cut."""
        return self.settings.shuffle

    def items(self, samples: Tape, key: int) -> Tape:
        """Returns the tape of the items that batches are made of: samples, packed rows or a sampler's batches."""
        return samples

    def arranged(self, items: Tape, key: int) -> Tape:
        """Returns one leg's items in the order in which they are cut into pools."""
        return items

    def kept_first(self, places: Ints, kept: int) -> Ints:
        """Reorders a shuffled pool's places so that the items to drop come after the first `kept`."""
        return places

    @abstractmethod
    def schedule(self, tape: Tape) -> tuple[Schedule, Geometry]:
        """How many units each rank gets in each step, and how many pools they come from."""

    @abstractmethod
    def pool_starts(self, tape: Tape, schedule: Schedule, units: Ints) -> Ints | BudgetCuts:
        """Where each pool starts on the tape, given the units that it must make."""

    @abstractmethod
    def cut(self, tape: Tape, ids: Ints, units: int) -> tuple[Ints | None, Ints | None]:
        """Cuts a pool into so many units. Returns the order of its items, and where each unit starts in that order.

        The order is None if the items stay as they are, and the starts are None if each item is a unit.
        """

    def _bucketed(self, tape: Tape, ids: Ints, batches: int) -> Ints:
        """The order that brings samples of like length together."""
        lengths = tape.population.lengths(ids)
        further = tape.population.further_length(ids)
        if further is not None:
            return by_length.in_slabs(lengths, further, batches)
        if tape.cluster:
            return by_length.stable_order(-by_length.wide_classes(lengths))
        return by_length.longest_first(lengths, None)


class FixedBatches(BatchPolicy):
    """`batch_size` samples in each batch, of like length if bucketing. Its unit is a sample."""

    def schedule(self, tape: Tape) -> tuple[Schedule, Geometry]:
        """Deals out the samples in full batches, and leaves the last steps to the `tail` setting."""
        schedule = make_schedule(tape.size, np.array(self.layout.batch_sizes), self.settings.tail)
        return schedule, self.rules.geometry(tape, self.settings, self.layout, schedule.steps, spare=0)

    def pool_starts(self, tape: Tape, schedule: Schedule, units: Ints) -> Ints:
        return offsets_of(units)

    def cut(self, tape: Tape, ids: Ints, units: int) -> tuple[Ints | None, None]:
        """Sorts a pool by length if bucketing. Each sample is a unit, so there are no bounds."""
        if not self.settings.bucket:
            return None, None
        return self._bucketed(tape, ids, units // max(self.layout.batch_sizes)), None


class PackedBatches(FixedBatches):
    """Fixed batches of rows, into which the samples have been packed."""

    def items(self, samples: Tape, key: int) -> Tape:
        return pack_tape(samples, self.settings, self.rules, key)


class SamplerBatches(FixedBatches):
    """A sampler's own batches. Its unit is a whole batch, and all ranks share one lane, so they take them in turn."""

    @property
    def shuffles(self) -> bool:
        return False

    def items(self, samples: Tape, key: int) -> Tape:
        return SamplerTape(samples.population)

    def schedule(self, tape: Tape) -> tuple[Schedule, Geometry]:
        """Deals out the batches, with as many pools in the one lane as each rank's buffer needs."""
        schedule, usual = super().schedule(tape)
        depth = pools_needed(tape, self.layout, schedule.steps, usual.buffer_size)
        return schedule, replace(usual, teams=1, lanes=1, depth=depth)


@dataclass(frozen=True)
class BudgetBatches(BatchPolicy):
    """As many samples of one group as fit in a budget, of like length if bucketing. Its unit is a whole batch."""

    budget: Budget

    def schedule(self, tape: Tape) -> tuple[Schedule, Geometry]:
        """Plans enough batches for the tape's cost in any epoch, rounded up to whole steps."""
        ranks = self.layout.virtual_ranks
        slack = self._slack(tape)
        cost = tape.planned_cost or int(tape.running_costs(self.budget).costs[-1])
        steps = min(cost // BATCH_COST, tape.planned_size) // ranks
        geometry = self.rules.geometry(tape, self.settings, self.layout, steps, spare=-(-slack // BATCH_COST))
        needed = tape.planned_batches or self._count(tape, geometry.pools, cost, slack)
        batches = min(-(-needed // ranks) * ranks, tape.size)
        return make_schedule(batches, np.ones(ranks, np.int64), self.settings.tail), geometry

    def pool_starts(self, tape: Tape, schedule: Schedule, units: Ints) -> Ints | BudgetCuts:
        """Cuts the tape by cost, so that each pool makes exactly its number of batches."""
        return BudgetCuts(tape, self.budget, units, self._slack(tape), tape.size - schedule.dropped)

    def cut(self, tape: Tape, ids: Ints, units: int) -> tuple[Ints, Ints]:
        """Sorts a pool by group and length, and cuts it into exactly `units` batches of about equal work."""
        order, sizes, room = self._sorted(tape, ids)
        bounds = by_length.even_cuts(sizes, self.budget, units, room)
        if not (self.budget.group_by and self.settings.bucket and self.settings.shuffle):
            return order, bounds
        # Steps are dealt out by quantile of length, so the groups' batches are merged by length.
        firsts = order[bounds[:-1]]
        if self.budget.bounds_lengths:
            merged = by_length.longest_first(sizes[..., bounds[:-1]], self.budget)
        else:
            merged = by_length.longest_first(tape.population.lengths(ids[firsts]), None)
        rows = np.diff(bounds)[merged]
        return order[spans(bounds[merged], rows)], offsets_of(rows)

    def _sorted(self, tape: Tape, ids: Ints) -> tuple[Ints, Ints, Ints | None]:
        """The order by group and length, the sizes in that order, and the samples left in each one's group."""
        budget = self.budget
        sizes = tape.population.sizes(ids, self.budget)
        order = np.arange(len(ids))
        room = None
        if budget.bounds_lengths:
            order = by_length.longest_first(sizes, budget)
        elif self.settings.bucket:
            order = self._bucketed(
                tape, ids, len(ids) // budget.max_rows // max(1, tape.population.group_count(budget.group_by))
            )
        if budget.group_by:
            groups = tape.population.groups(budget.group_by, ids)
            order = order[by_length.stable_order(groups[order])]
            room = np.searchsorted(groups[order], groups[order], "right") - np.arange(len(ids))
        return order, sizes[..., order], room

    def _slack(self, tape: Tape) -> int:
        """Returns the spare cost that each pool needs, so that its samples are sure to fit in its batches."""
        population = tape.population
        return by_length.slack(
            *population.extremes(self.budget), self.budget, population.group_count(self.budget.group_by)
        )

    def _count(self, tape: Tape, pools: int, cost: int, slack: int) -> int:
        """Returns a batch count that is enough for every epoch: exact if the pools never change, or else a bound."""
        if tape.planned_cost or (pools > 1 and (self.settings.shuffle or tape.size > _COUNTABLE)):
            return -(-(cost + pools * slack) // BATCH_COST)
        starts = [tape.position_at(cost * pool // pools, self.budget) for pool in range(pools + 1)]
        each = (self._sorted(tape, tape.read(start, end)) for start, end in itertools.pairwise(starts))
        return pools * max(len(by_length.greedy_cuts(sizes, self.budget, room)) - 1 for _, sizes, room in each)


@dataclass(frozen=True)
class FullGroupBatches(BudgetBatches):
    """`batch_size` samples of one group in every batch, with the rest dropped. Its unit is a whole batch."""

    def arranged(self, items: Tape, key: int) -> Tape:
        """Regroups the tape so that each batch's worth is of one group, with the dropped samples last."""
        return GroupedTape(items, self.budget, self.layout.virtual_ranks, key if self.settings.shuffle else None)

    def kept_first(self, places: Ints, kept: int) -> Ints:
        return places[np.argsort(places >= kept, kind="stable")]

    def schedule(self, tape: Tape) -> tuple[Schedule, Geometry]:
        """Deals out the full batches that the regrouped tape holds."""
        assert isinstance(tape, GroupedTape)
        batches = (tape.size - tape.dropped) // self.budget.max_rows
        schedule = make_schedule(batches, np.ones(self.layout.virtual_ranks, np.int64), "drop")
        geometry = self.rules.geometry(tape, self.settings, self.layout, schedule.steps, spare=0)
        return replace(schedule, dropped=tape.dropped), geometry

    def pool_starts(self, tape: Tape, schedule: Schedule, units: Ints) -> Ints:
        return offsets_of(units) * self.budget.max_rows


class BudgetCuts:
    """Cuts a tape so that every pool makes exactly its planned number of batches.

    A pool must cost little enough to fit in its batches, and have a sample for each of them. Cutting by cost gives the
    first. Where that leaves a pool too few samples, its end moves on until it has one for each batch, which always
    fits, and the next pool shrinks. So a cut is the running maximum of how far the cuts by cost are ahead of one sample
    a batch, held back so that the later pools have samples too.
    """

    def __init__(self, tape: Tape, budget: Budget, batches: Ints, slack: int, usable: int) -> None:
        self._tape = tape
        self._budget = budget
        self._usable = usable
        self._batches_before = offsets_of(batches)
        known = tape.running_costs(budget)
        room = np.maximum(batches * BATCH_COST - slack, 0)
        shares = offsets_of(room if room.any() else batches).astype(object)
        self._costs = (shares * int(known.costs[-1]) // max(1, shares[-1])).astype(np.int64)
        # The running costs bracket each cut, so nearly every earlier cut is ruled out without reading its lengths.
        self._at_most = known.positions[np.searchsorted(known.costs, self._costs)] - self._batches_before
        earliest = known.positions[np.searchsorted(known.costs, self._costs, "right") - 1]
        self._at_least = np.maximum.accumulate(earliest - self._batches_before)
        self._by_cost: dict[int, int] = {}

    def __getitem__(self, pool: int) -> int:
        """Where this pool starts."""
        lead = int(self._at_least[pool])
        limit = self._usable - int(self._batches_before[-1])
        for earlier in np.flatnonzero(self._at_most[: pool + 1] > lead)[::-1].tolist():
            if lead < min(limit, self._at_most[earlier]):
                lead = max(lead, self.by_cost(earlier) - int(self._batches_before[earlier]))
        return int(self._batches_before[pool]) + min(lead, limit)

    def by_cost(self, pool: int) -> int:
        """Returns where a pool would start if the tape were cut by cost alone."""
        if pool not in self._by_cost:
            self._by_cost[pool] = self._tape.position_at(int(self._costs[pool]), self._budget)
        return self._by_cost[pool]


def policy_of(population: Population, settings: Settings, layout: Layout, rules: OrderRules) -> BatchPolicy:
    """The way of making batches that the view, the settings and the layout ask for."""
    if population.batches:
        return SamplerBatches(settings, layout, rules)
    if layout.budget and not layout.budget.bounds_lengths and settings.tail == "drop" and settings.revision:
        return FullGroupBatches(settings, layout, rules, layout.budget)
    if layout.budget:
        return BudgetBatches(settings, layout, rules, layout.budget)
    if settings.pack:
        return PackedBatches(settings, layout, rules)
    return FixedBatches(settings, layout, rules)
