"""An epoch as real ranks see it: which batch each gets at each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from streamshard.errors import CursorMismatchError
from streamshard.format.nested import Ints, spans
from streamshard.order.batch_tape import BatchTape, Numbered, Unbatched
from streamshard.order.hashing import key_of
from streamshard.order.narrowed import NarrowedRowTape, NarrowedTape
from streamshard.order.plan import Plan
from streamshard.order.policies import policy_of
from streamshard.order.population import Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.remainder import Remainder
from streamshard.order.rows import PackedRows
from streamshard.order.settings import Layout, Leg, Settings
from streamshard.order.tape import Tape
from streamshard.order.versions import RULES, OrderRules

_FEW_POOLS = 128  # A change of layout can afford to open this many that are under way.
Lane = tuple[int, int]  # A team of ranks, and one of its lanes.


class Epoch:
    """One epoch's batches. After the `legs` taken with other layouts, `plan` covers the rest from `first_step` on.

    `earlier` has the population of each leg, if any was wider than this one. Legs with one view share the same object.
    """

    def __init__(
        self,
        population: Population,
        settings: Settings,
        number: int,
        layout: Layout,
        legs: tuple[Leg, ...] = (),
        rules: OrderRules | None = None,
        earlier: Sequence[Population] = (),
    ) -> None:
        self.population = population
        self.settings = settings
        self.layout = layout
        self.rules = rules or RULES[settings.order]
        self.first_step = sum(leg.steps for leg in legs)
        populations = [*(earlier or [population] * len(legs)), population]
        for leg, own in zip(legs, populations, strict=False):
            if leg.layout.budget and own.oversized(leg.layout.budget):
                raise CursorMismatchError("The cursor is damaged: its max_tokens is less than the longest sample.")
        key = key_of(settings.seed, number)
        layouts = [*(leg.layout for leg in legs), layout]
        self.samples = self.rules.tape(populations[0], settings, layouts[0], key_of(key, "tape"))
        policy = policy_of(populations[0], settings, layouts[0], self.rules)
        self.plan = Plan(policy.items(self.samples, key_of(key, "rows")), policy, key)
        self._kept_batches: BatchTape | None = None
        self._narrowed: NarrowedTape | None = None
        self._rows = self.plan.tape if isinstance(self.plan.tape, PackedRows) else None
        self.plans = [self.plan]  # One for each leg.
        for leg, later, own in zip(legs, layouts[1:], populations[1:], strict=True):
            key = key_of(key, "leg")
            self.plan = self._plan_the_rest(leg.steps, later, own, key)
            self.plans.append(self.plan)
        self._key = key

    def _plan_the_rest(self, steps: int, layout: Layout, population: Population, key: int) -> Plan:
        """Plans what the present plan has left after these steps, for another layout or a narrower view."""
        plan = self.plan
        settings = self.settings
        budget = self.plan.layout.budget
        if steps > plan.steps * plan.layout.microsteps:
            raise CursorMismatchError("The cursor is damaged: it has taken more steps than its epoch has.")
        huge = plan.geometry.teams * plan.geometry.lanes > _FEW_POOLS
        is_narrower = population is not plan.tape.population
        if huge and budget and budget == layout.budget and not plan.schedule.dropped and not is_narrower:
            self._kept_batches = BatchTape(plan)
            plan = Numbered(self._kept_batches)
        tape: Tape = Remainder(plan, steps)
        if self._kept_batches and self._kept_batches.plan.layout.budget == layout.budget and not is_narrower:
            # Each item is a whole batch, so each rank takes one in a step.
            settings = replace(settings, bucket=False)
            layout = Layout(layout.world_size, (1,) * layout.virtual_ranks, buffer_size=layout.buffer_size)
        elif self._kept_batches:
            tape = Unbatched(tape, self._kept_batches)
            self._kept_batches = None
        if is_narrower and self._rows:
            tape = NarrowedRowTape(tape, self._rows, population, settings)
            self._rows = tape.rows
        elif is_narrower:
            tape = NarrowedTape(tape, population, lambda ids: ids[population.has(ids)])
        if isinstance(tape, NarrowedTape):
            if self._narrowed:
                self._narrowed.clear_cache()
            self._narrowed = tape
        return Plan(tape, policy_of(population, settings, layout, self.rules), key)

    @property
    def has_filler(self) -> bool:
        """Whether some rank gets a filler batch in the last step."""
        return self.plan.has_filler

    def marks_filler(self, step: int) -> bool:
        """Whether a step's batch says which rows are filler, as all do in an epoch that has any."""
        return self.has_filler

    def length(self, rank: int) -> int:
        """A rank's steps in the whole epoch, with those of earlier legs."""
        microsteps = self.layout.microsteps
        steps = self.plan.steps * microsteps
        if steps and self.settings.tail == "uneven":
            steps -= int((self.plan.schedule.ending[1, rank * microsteps : (rank + 1) * microsteps] == 0).sum())
        return self.first_step + steps

    def _to_virtual(self, step: int, rank: int) -> tuple[int, int]:
        """The step of the last leg's plan, and the virtual rank, that a real rank's step stands for."""
        return self.layout.to_virtual(step - self.first_step, rank)

    def key_at(self, step: int, rank: int) -> int:
        """Returns the seed for one batch's transforms, which is the same wherever the virtual ranks are."""
        return key_of(self._key, "batch", *self._to_virtual(step, rank))

    def lanes(self, steps: range, rank: int) -> list[Lane]:
        """The lane of each of the first steps. The steps after them repeat this list."""
        lanes = self.plan.geometry.lanes
        places = (self._to_virtual(step, rank) for step in steps[: lanes * self.layout.microsteps])
        return [(self.plan.team_of(virtual), plan_step % lanes) for plan_step, virtual in places]

    def batches(self, steps: range, rank: int, lane: Lane) -> Iterator[RankBatches]:
        """A rank's batches at those of the steps that come from one lane, a pool at a time."""
        plan = self.plan
        first_step, _ = self._to_virtual(steps.start, rank)
        for number in plan.pools_from(first_step, *lane):
            real_steps, real_ranks = self._to_real(number)
            wanted = (real_ranks == rank) & (real_steps >= steps.start) & (real_steps < steps.stop)
            wanted &= (real_steps - steps.start) % steps.step == 0
            if not wanted.any():
                continue
            pool = plan.pool(number)
            sizes = (pool.ends - pool.starts)[wanted]
            ids = pool.ids[spans(pool.starts[wanted], sizes)]
            # Filler comes only in the last step, and there after all real batches.
            filler = np.repeat(sizes == 0, np.maximum(sizes, 1))
            if filler.any():
                ids = np.concatenate([ids, np.repeat(plan.tape.read(0, 1), filler.sum())])
            end = max(1, plan.start_of(number + 1))
            found = RankBatches(real_steps[wanted], np.maximum(sizes, 1), ids, filler, plan.tape.read(end - 1, end))
            yield plan.tape.in_samples(found)

    def _to_real(self, pool: int) -> tuple[Ints, Ints]:
        """The real step of each batch in a pool's table of steps by virtual ranks, and the real rank of each column."""
        plan_steps = np.array(self.plan.steps_of(pool), np.int64)
        virtual_ranks = np.array(self.plan.ranks_of(pool))
        steps, ranks = self.layout.to_real(plan_steps[:, None], virtual_ranks)
        return self.first_step + steps, ranks

    def locate(self, ids: Ints) -> tuple[Ints, Ints]:
        """Returns the `_source` and the `_id` of each of these samples."""
        return self.population.locate(ids)

    def steps_of(self, sample: int) -> Iterator[tuple[int, int]]:
        """The step and the rank of each batch of the last leg that has a sample."""
        for pool, batch in self.plan.find(sample):
            steps, ranks = self._to_real(pool)
            row, column = divmod(batch, len(ranks))
            yield int(steps[row, column]), int(ranks[column])

    def deliveries(self) -> Iterator[tuple[Ints, Ints]]:
        """Yields, pool by pool, the step and the id of each sample of the last leg. Not for a packed epoch."""
        plan = self.plan
        for number in range(plan.geometry.pools):
            pool = plan.pool(number)
            sizes = (pool.ends - pool.starts).ravel()
            real_steps, _ = self._to_real(number)
            steps = np.repeat(real_steps.ravel(), sizes)
            ids = pool.ids[spans(pool.starts.ravel(), sizes)]
            if (whole := self._kept_batches or self.population.batches) and len(ids):
                sizes, ids = whole.samples(ids)
                steps = np.repeat(steps, sizes)
            yield steps, ids

    def ids(self, step: int, rank: int) -> Ints:
        """The ids of one batch, with -1 for filler."""
        steps = range(step, step + 1)
        batch = next(self.batches(steps, rank, self.lanes(steps, rank)[0]))
        return np.where(batch.filler, -1, batch.ids)
