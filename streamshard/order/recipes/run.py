"""A recipe's run from its last edit to its end, as real ranks see it."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.epoch import Lane
from streamshard.order.extents import lay_out
from streamshard.order.hashing import key_of
from streamshard.order.rank_batches import RankBatches
from streamshard.order.recipes.leftover import Leftover
from streamshard.order.recipes.narrowed import delivered_by
from streamshard.order.recipes.rounds import PooledRound, SlottedRound, Sources, counts_for_budget, population_of
from streamshard.order.recipes.slots import Round, Slots, share_out
from streamshard.order.recipes.state import Origin, RecipeCursor, Repacking, SourceState
from streamshard.order.recipes.supply import Supply
from streamshard.order.recipes.timeline import Period, Timeline
from streamshard.order.recipes.whole import Repacked
from streamshard.order.settings import Leg
from streamshard.order.tape import ExtentTape, Tape


class RecipeRun:
    """The batches of a recipe, at any step from its origin on.

    `names` and `supplies` are those of the timeline's sources, and `numbers` are their values of `_source`.

    A step of the recipe has a batch for every virtual rank. Methods that take a rank count a real rank's batches
    instead, of which a step has `microsteps`.
    """

    def __init__(
        self,
        timeline: Timeline,
        names: Sequence[str],
        supplies: Sequence[Supply],
        origin: Origin,
        numbers: Sequence[int],
    ) -> None:
        self.timeline = timeline
        self.names = names
        self.origin = origin
        self._supplies_at_origin = supplies
        self.population = timeline.population
        self.layout = timeline.phases[0].layout
        self.settings = timeline.phases[0].settings
        self._numbers = np.array(numbers)
        self.microsteps = self.layout.microsteps
        self.steps = timeline.bounds[-1]
        whole_steps = origin.interrupted.leg_step if origin.interrupted else origin.step
        self.first_step = whole_steps * self.microsteps + origin.microsteps
        self._states = {source.name: source for source in origin.sources}
        self._population_of = functools.lru_cache(4)(functools.partial(population_of, each=self.population.each))
        offsets = np.array([self._states[name].offset for name in names])
        self._origin_offsets = offsets
        self.interrupted: PooledRound | None = None
        self.resumes_at = origin.step  # The step from which the timeline's phases apply.
        if origin.interrupted:
            self.interrupted = PooledRound(origin.interrupted, self._sources(offsets), self.settings)
            self.resumes_at = self.interrupted.end
            offsets = offsets + self._counts_by_source(origin.interrupted)
        self.has_filler = bool(self.interrupted and self.interrupted.has_filler)
        self.periods = list(timeline.periods(self.resumes_at, 0 if origin.interrupted else origin.microsteps))
        self.offsets = {self.resumes_at: offsets}  # Where the supplies stand at the first steps of some rounds.
        if origin.known:
            known_step, advanced = origin.known
            self.offsets[known_step] = offsets + [advanced.get(name, 0) for name in names]
        self._opened = functools.lru_cache(2)(self._open)
        self._round = functools.lru_cache(4)(self._make_round)
        self._round_end = functools.cache(self._find_round_end)
        self._rows_between = functools.lru_cache(4)(self._count_rows)

    @functools.cached_property
    def repackings(self) -> list[list[tuple[int, int, int]]]:
        """For each source that is packed whole: the step, position and new width of each change of `pack`."""
        found: list[list[tuple[int, int, int]]] = [[] for _ in self.names]
        for part in self.timeline.whole:
            supply = self._supplies_at_origin[part]
            position = int(self._origin_offsets[part])
            last_width = supply.width
            recorded = supply.start if isinstance(supply, Repacked) else 0  # A cursor has the changes up to here.
            for period in self.periods:
                width = self.timeline.phases[period.phase].settings.pack
                if period.counts[part] and width != last_width and position >= recorded:
                    found[part].append((period.start, position, width))
                    last_width = width
                position += int(period.counts[part]) * width
        return found

    @functools.cached_property
    def supplies(self) -> list[Supply]:
        """Each source's supply, with the changes of width that later phases make."""
        supplies = list(self._supplies_at_origin)
        for part, changes in enumerate(self.repackings):
            for _, position, width in changes:
                supplies[part] = Repacked(supplies[part], position, width)
        return supplies

    @functools.cached_property
    def whole_phases(self) -> list[tuple[int, int]]:
        """Pairs of a source that is packed whole, and a phase that has yet to take from it."""
        pairs = ((part, period.phase) for period in self.periods for part in self.timeline.whole if period.counts[part])
        return list(dict.fromkeys(pairs))

    @functools.cached_property
    def samples(self) -> Tape:
        """A tape with each sample of every source once."""
        selections, extents = lay_out(self.population, key=0, shuffle=True)
        return ExtentTape(self.population, selections, extents, key=0, item_bytes=0)

    def locate(self, ids: Ints) -> tuple[Ints, Ints]:
        """Returns the `_source` and the `_id` of each of these samples."""
        parts, ids = self.population.locate(ids)
        return self._numbers[parts], ids

    def marks_filler(self, step: int) -> bool:
        """Whether a real rank's batch says which rows are filler. Only an interrupted round can have any."""
        return self.has_filler and step < self.resumes_at * self.microsteps

    def length(self, rank: int) -> int:
        """Returns the batches that a real rank takes in the whole run, which is the same for every rank."""
        return self.steps * self.microsteps

    def key_at(self, step: int, rank: int) -> int:
        """Returns the seed for one batch's transforms, which is the same wherever the virtual ranks are."""
        return key_of(self.settings.seed, "batch", *self.layout.to_virtual(step, rank))

    def lanes(self, steps: range, rank: int) -> list[Lane]:
        """Returns the lane of each of the first steps. There is one for each of the rank's virtual ranks."""
        return [(0, step % self.microsteps) for step in steps[: self.microsteps]]

    def batches(self, steps: range, rank: int, lane: Lane) -> Iterator[RankBatches]:
        """A rank's batches at those of the steps that come from one lane, a round at a time."""
        first = next(step for step in steps if step % self.microsteps == lane[1])
        steps = range(first, steps.stop, math.lcm(steps.step, self.microsteps))
        while steps:
            round = self._opened(self._round_start(steps.start // self.microsteps))
            inside = range(steps.start, min(steps.stop, round.end * self.microsteps), steps.step)
            yield from round.batches(inside, rank)
            steps = steps[len(inside) :]

    def ids(self, step: int, rank: int) -> Ints:
        """The ids of one batch, with -1 for filler."""
        batch = next(self.batches(range(step, step + 1), rank, (0, step % self.microsteps)))
        return np.where(batch.filler, -1, batch.ids)

    def steps_of(self, part: int, sample: int) -> list[tuple[int, int]]:
        """Returns the step and rank of each batch, from the origin on, that has one source's sample."""
        found = set[tuple[int, int]]()
        step = self.origin.step
        while step < self.steps:
            round = self._round(self._round_start(step))
            start = int(self._offsets_at(step)[part])
            end = start + int(self._counts_by_source(round)[part]) * round.width
            if within := list(self.supplies[part].find(sample, start, end)):
                found.update(self._opened(self._round_start(step)).find(part, sample, within))
            step = self.resumes_at if step < self.resumes_at else round.first_step + round.steps
        return sorted(place for place in found if self.first_step <= place[0] < self.length(0))

    def came_before_origin(self, part: int, sample: int) -> bool:
        """Whether any of a sample was delivered before `first_step`, which may lie inside an interrupted round."""
        if round := self.origin.interrupted:
            for count, leg in enumerate(round.legs[:-1], 1):
                then = replace(round, legs=round.legs[:count], leg_step=0)
                found = PooledRound(then, self._sources(self._origin_offsets), self.settings).find(part, sample, ())
                if any(step < leg.steps for step, _ in found):
                    return True
        return self.supplies[part].given_of_sample(int(self._origin_offsets[part]), sample) > 0

    def amounts(self, part: int) -> list[int]:
        """Returns a source's total at the start of each period and at the end: tokens if packed, or else samples."""
        if part in self.timeline.whole:
            steps = [self.resumes_at, *(period.end for period in self.periods)]
            return [int(self.supplies[part].delivered(int(self._offsets_at(step)[part]))[1]) for step in steps]
        before = self._states[self.names[part]].given + self.offsets[self.resumes_at][part] - self._origin_offsets[part]
        widths = [phase.settings.pack or 1 for phase in self.timeline.phases]
        each = (int(period.counts[part]) * widths[period.phase] for period in self.periods)
        return list(itertools.accumulate(each, initial=int(before)))

    def consumed(self, step: int) -> dict[str, dict[str, float]]:
        """The samples, tokens and passes that each source has given before a real rank's step, dropped ones too."""
        round, advanced = self._progress(step)
        report: dict[str, dict[str, float]] = {}
        if round.has_slots:
            delivered = self._delivered_in_slots(round, advanced)
        else:
            delivered = self._delivered_in_pools(step, round, advanced)
        for name, supply, (samples, tokens) in zip(self.names, self.supplies, delivered.tolist(), strict=True):
            passes = supply.passes.in_amounts.passes_before(tokens if supply.packed else samples)
            removed = self._states[name].removed
            report[name] = {"samples": samples - removed[0], "tokens": tokens - removed[1], "passes": passes}
        for name in sorted(self._states.keys() - report.keys()):
            report[name] = self._states[name].estimate(self._states[name].given, self.timeline.packed)
        return report

    def removed_from_round(self, narrowings: int) -> dict[str, Ints]:
        """Returns the samples and tokens, by source, that the last `narrowings` took from the interrupted round."""
        if not (self.interrupted and narrowings):
            return {}
        round = self.interrupted.round
        legs = (*round.legs[:-1], replace(round.legs[-1], narrowings=narrowings))
        wider = PooledRound(replace(round, legs=legs), self._sources(self._origin_offsets), self.settings)
        return dict(zip(dict(round.counts), wider.in_last_leg() - self.interrupted.in_last_leg(), strict=True))

    def _delivered_in_slots(self, round: Round, advanced: Mapping[str, int]) -> Ints:
        """Returns each source's samples and tokens so far, when the round under way is one of slots."""
        slots = Slots(round, self.settings.seed)
        delivered = []
        for name, supply in zip(self.names, self.supplies, strict=True):
            state = self._states[name]
            taken = slots.taken(name)
            if supply.width and taken:
                delivered.append(Leftover(supply, state.offset + advanced[name], 0, slots, name).delivered(0))
            else:
                delivered.append(self._delivered(name, advanced[name] + taken * round.width))
        return np.array(delivered)

    def _delivered_in_pools(self, step: int, round: Round, advanced: Mapping[str, int]) -> Ints:
        """Returns each source's samples and tokens so far, in a round of pools or at the end of the run."""
        delivered = np.array([self._delivered(name, advanced[name]) for name in self.names])
        if round.has_begun:
            opened = self._opened(self._round_start(step // self.microsteps))
            assert isinstance(opened, PooledRound)
            parts = [self.names.index(name) for name, _ in round.counts]
            at_end = np.array([self._delivered(name, advanced[name] + count) for name, count in round.counts])
            totals = at_end - delivered[parts]
            delivered[parts] += np.maximum(totals - opened.remaining(step, totals), 0)
        return delivered

    def _delivered(self, name: str, advanced: int) -> Ints:
        """Returns a source's samples and tokens so far, once it has `advanced` this far beyond the origin."""
        state = self._states[name]
        supply = self.supplies[self.names.index(name)]
        return delivered_by(supply, state.offset + advanced, state.given + advanced)

    def cursor(self, step: int, whole: bytes) -> RecipeCursor:
        """Returns the cursor before a real rank's step. `whole` is the digest of the recipe."""
        round, advanced = self._progress(step)
        origin = replace(self.origin, history=self.timeline.history(step // self.microsteps), interrupted=None)
        origin = replace(origin, sources=tuple(self._with_repackings(one, round.first_step) for one in origin.sources))
        if self.origin.interrupted and round.first_step >= self.resumes_at:
            # The interrupted round is over, so the run now follows from its end.
            counts = dict(self.origin.interrupted.counts)
            sources = tuple(one.advanced_by(counts.get(one.name, 0)) for one in origin.sources)
            origin = replace(origin, step=self.resumes_at, microsteps=0, sources=sources)
            advanced = {name: amount - counts.get(name, 0) for name, amount in advanced.items()}
        beyond = tuple(advanced.get(source.name, 0) for source in origin.sources)
        so_far = self.digest_up_to(round.first_step + round.steps) if round.first_step >= self.resumes_at else b""
        return RecipeCursor(self.settings.seed, self.timeline.packed, origin, round, beyond, so_far, whole)

    def _with_repackings(self, state: SourceState, step: int) -> SourceState:
        """Adds to a source's state its changes of width up to a step, which an edited recipe may not show."""
        changes = self.repackings[self.names.index(state.name)] if state.width and state.name in self.names else []
        made = [Repacking(len(state.leftovers), position, width) for start, position, width in changes if start <= step]
        return replace(state, repackings=(*state.repackings, *made)) if made else state

    def digest_up_to(self, step: int) -> bytes:
        """Hashes all that decides the batches from the origin up to a round's end, to tell if an edit touches them."""
        facts: list[tuple[object, ...]] = []
        begun = bisect.bisect_left(self.periods, step, key=lambda period: period.start)
        for period in self.periods[:begun]:
            settings = self.timeline.phases[period.phase].settings
            layout = replace(period.layout, world_size=1)
            amounts = period.shares if layout.budget else period.counts
            used = [(self.names[part], amounts[part].item()) for part in np.flatnonzero(amounts).tolist()]
            by = self.timeline.by if layout.budget else ""
            sizes = [settings.pack, settings.bucket, layout.batch_sizes, layout.max_tokens, layout.buffer_size]
            rules = [list(map(tuple, layout.limits)), layout.group_by, layout.step_lengths]
            fact = (period.start, period.end, period.rounds, period.steps_per_rotation, sizes, rules, by, used)
            facts.append((*fact, "dithered") if period.dithered else fact)
        return hashlib.sha256(repr(facts).encode()).digest()[:8]

    def _progress(self, step: int) -> tuple[Round, dict[str, int]]:
        """Returns the round under way at a real rank's step, and how far each source had advanced at its start."""
        start = self._round_start(step // self.microsteps)
        round = self._round(start)
        *earlier, last = round.legs
        round = replace(round, legs=(*earlier, Leg(last.layout, step - round.leg_step * self.microsteps)))
        advanced = self._offsets_at(start) - self._origin_offsets
        return round, dict(zip(self.names, advanced.tolist(), strict=True))

    def _period_at(self, step: int) -> Period:
        """Returns the period that a step lies in."""
        return self.periods[bisect.bisect_right(self.periods, step, key=lambda period: period.start) - 1]

    def _round_start(self, step: int) -> int:
        """The first step of a step's round. The end of the run counts as a round without steps."""
        if step < self.resumes_at:
            return self.origin.step
        if step >= self.steps:
            return step
        period = self._period_at(step)
        start = period.round_start(period.round_of(step))
        if self.origin.known and start < self.origin.known[0] <= step:
            start = self.origin.known[0]
        while self._round_end(start) <= step:
            start = self._round_end(start)
        return start

    def _find_round_end(self, start: int) -> int:
        """Returns the end of the round that starts at this step.

        Pools are shuffled as a whole, so their round ends early if a source's appended samples run out in it. The step
        that has both new samples and repeats is then a round by itself.
        """
        period = self._period_at(start)
        end = period.round_start(period.round_of(start) + 1)
        if period.steps_per_rotation:
            return end
        waiting = np.array([one.appended_end for one in self.supplies]) - self._offsets_at(start)
        while (waiting > 0).any() and end > start + 1:
            rows = self._rows_between(start, end)
            run_out = (waiting > 0) & (waiting < rows)
            if not run_out.any():
                break
            steps_until_out = (end - start) * waiting[run_out] // rows[run_out]
            end = start + max(1, int(steps_until_out.min()))
        return end

    def _make_round(self, start: int) -> Round:
        """Returns the `Round` that starts at this step: its length, its layout and each source's rows."""
        if self.origin.interrupted and start < self.resumes_at:
            return self.origin.interrupted
        if start >= self.steps:
            return Round.empty(start, self.timeline.phases[-1].layout)
        period = self._period_at(start)
        end = self._round_end(start)
        settings = self.timeline.phases[period.phase].settings
        width = settings.pack or 1
        counts = (self._offsets_at(end) - self._offsets_at(start)) // width
        return Round(
            first_step=start,
            steps=end - start,
            counts=tuple((self.names[part], int(counts[part])) for part in np.flatnonzero(counts).tolist()),
            legs=(Leg(period.layout, 0),),
            width=width,
            hold=period.steps_per_rotation,
            bucket=settings.bucket,
            leg_step=start,
            dithered=period.dithered,
        )

    def _open(self, start: int) -> SlottedRound | PooledRound:
        """Returns the object that makes the batches of the round that starts at this step."""
        if self.interrupted and start < self.resumes_at:
            return self.interrupted
        round = self._round(start)
        sources = self._sources(self._offsets_at(start))
        if round.has_slots:
            return SlottedRound(round, sources, self.settings)
        return PooledRound(round, sources, self.settings)

    def _offsets_at(self, target: int) -> Ints:
        """Returns each source's position on its supply at the start of a round, and remembers it.

        Under a budget, that takes planning every round since the last known one.
        """
        if target < self.resumes_at:
            return self._origin_offsets
        step = target if target in self.offsets else max(known for known in list(self.offsets) if known < target)
        while step < target:
            period = self._period_at(step)
            width = self.timeline.phases[period.phase].settings.pack or 1
            end = self._round_end(step) if period.layout.budget else min(target, period.end)
            self.offsets[end] = self.offsets[step] + self._rows_between(step, end) * width
            step = end
        return self.offsets[target]

    def _count_rows(self, start: int, end: int) -> Ints:
        """Returns each source's rows between two steps of a period. Under a budget, those must be one round."""
        period = self._period_at(start)
        if period.layout.budget:
            return self._counts_for_budget(period, self._offsets_at(start), end - start)
        used = np.flatnonzero(period.counts)
        totals = (np.array([start, end]) - period.start) * sum(period.layout.batch_sizes)
        counts = np.zeros_like(period.counts)
        counts[used] = np.diff(share_out(totals, period.counts[used].tolist()), axis=0)[0]
        return counts

    def _counts_for_budget(self, period: Period, offsets: Ints, steps: int) -> Ints:
        """Returns each source's samples in a round of so many steps under the period's budget."""
        settings = self.timeline.phases[period.phase].settings
        means = self.timeline.means if self.timeline.by == "tokens" else None
        amounts = period.counts if means is None else period.counts * means
        per_step = np.cumsum(amounts)[-1] / (period.end - period.start)
        sources = self._sources(offsets)
        return counts_for_budget(sources, settings, period.layout, steps, period.shares, means, per_step * steps)

    def _sources(self, offsets: Ints) -> Sources:
        """Returns the run's sources, standing at these positions on their supplies."""
        return Sources(self.population, self.names, self.supplies, offsets, self._population_of)

    def _counts_by_source(self, round: Round) -> Ints:
        """Returns a round's rows for each of the run's sources, with 0 for those that it leaves out."""
        counts = dict(round.counts)
        return np.array([counts.get(name, 0) for name in self.names])
