"""From a recipe's phases to periods: ranges of steps with one layout and one share for each source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamshard.format.moments import Floats
from streamshard.format.nested import Ints
from streamshard.order.by_length import BATCH_COST
from streamshard.order.geometry import BOOKKEEPING, GOOD_BATCHES, SMALLEST_DEFAULT_BUFFER
from streamshard.order.hashing import key_of
from streamshard.order.population import Population
from streamshard.order.portions import apportion
from streamshard.order.recipes.slots import share_out
from streamshard.order.recipes.whole import stretches_of
from streamshard.order.settings import Layout, Settings

History = tuple[tuple[int, int], ...]  # The steps taken so far, as pairs of a number of steps and the tokens in each.
_RANK_BLOCKS = 128  # That a rank mixes in a round. With 16, it would fetch half as much again as it uses.
_ROUND_BLOCKS = 1024  # That all ranks together mix in a round of slots, at the least.
_MOST_ROWS = 1 << 30
_MOST_CELLS = 1 << 22  # A round's steps times its sources, of which its slots keep tables.
_RAMP_PERIODS = (8, 64)  # The fewest and the most.
_FEWEST_ROTATIONS = 16  # Of a round's slots, so that every rank gets every source.
_COUNTED_TENTH = 1000  # Rows. A tenth of a phase with so many has its true shares.
_LONG_PASS = 80  # Steps.


@dataclass(frozen=True, eq=False)
class PhasePlan:
    """A phase with every default filled in. It has either `steps` or `tokens`, and its weights add up to 1."""

    steps: int
    tokens: int
    weights: Floats
    ramp: int
    settings: Settings
    layout: Layout

    @property
    def pooled(self) -> bool:
        """Whether its batches are cut from pools that mix the sources. Otherwise each row is a slot of one source."""
        return self.settings.bucket or self.layout.budget is not None


@dataclass(frozen=True)
class Steering:
    """The `weights` that the training loop has set for the rest of one `phase`, by name and without zeros.

    `written` is a digest of the recipe's own weights there. The first round of slots has at most `round_steps`, and
    each later one twice as many as the one before.
    """

    phase: int
    written: bytes
    weights: tuple[tuple[str, float], ...]
    round_steps: int


@dataclass(frozen=True, eq=False)
class Period:
    """Steps from `start` up to `end`, in so many `rounds` of equal length.

    `shares` are in the unit that the weights count. `counts` are each source's rows, which under a budget are only an
    estimate.
    """

    phase: int
    start: int
    end: int
    layout: Layout
    shares: Floats
    counts: Ints
    rounds: int
    steps_per_rotation: int  # How long the same ranks keep the same slots. 0 for rounds of pools.
    dithered: bool

    def round_start(self, number: int) -> int:
        """Returns the first step of the period's round with this number."""
        return self.start + (self.end - self.start) * number // self.rounds

    def round_of(self, step: int) -> int:
        """Returns the number, within the period, of the round that a step lies in."""
        return ((step - self.start + 1) * self.rounds - 1) // (self.end - self.start)


class Timeline:
    """The steps and the periods of a recipe's phases. Its sources are the population's datasets, in order of name.

    `whole` are the numbers of those that are packed whole. A `steering` changes shares, and no phase's length.
    """

    def __init__(
        self,
        population: Population,
        phases: Sequence[PhasePlan],
        by: str,
        history: History,
        whole: Sequence[int] = (),
        steering: Steering | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self._steering = steering
        self._names = names
        self.whole = whole
        self.population = population
        self.phases = phases
        self.by = by
        self.packed = bool(phases[0].settings.pack)
        self.samples = np.array([portion.size for portion in population.portions])
        self.tokens = np.array(list(population.each(lambda one: one.costs(None).sums.sum(), population.selections)))
        self.means = np.maximum(self.tokens, 1) / self.samples
        self._sample_bytes = np.array([one.raw_bytes / one.samples + BOOKKEEPING for one in population.indexes])
        self._block_bytes = np.array([index.block_bytes for index in population.indexes])
        self._history = history
        self.rates = [self._rate(number) for number in range(len(phases))]  # The tokens in a step of each phase.
        self.bounds = [0]  # The first step of each phase, and then the number of steps.
        for phase, rate in zip(phases, self.rates, strict=True):
            self.bounds.append(self.bounds[-1] + phase.steps if phase.steps else self._end(phase.tokens, rate))

    def phase_at(self, step: int) -> int:
        """Returns the number of the phase that a step lies in, or of the last one past the end."""
        return min(int(np.searchsorted(self.bounds, step, "right")), len(self.phases)) - 1

    def history(self, step: int) -> History:
        """Returns the steps before this one, as pairs of a number of steps and the tokens in each."""
        known = sum(steps for steps, _ in self._history)
        later = zip(np.diff(np.clip(self.bounds, known, None)).tolist(), self.rates, strict=True)
        whole_run = [(steps, rate) for steps, rate in [*self._history, *later] if steps]
        spans = []
        left = step
        for rate, same in itertools.groupby(whole_run, lambda span: span[1]):
            if steps := min(left, sum(steps for steps, _ in same)):
                spans.append((steps, rate))
                left -= steps
        return tuple(spans)

    def periods(self, first_step: int, microsteps_taken: int) -> Iterator[Period]:
        """Yields the periods from `first_step` on, of which each real rank has taken `microsteps_taken` batches."""
        for number, phase in enumerate(self.phases):
            start = self.bounds[number]
            due = np.zeros(len(self.samples))
            given = np.zeros(len(self.samples), np.int64)
            round_steps = 0
            if self._steering and self._steering.phase == number:
                weights = dict(self._steering.weights)
                phase = replace(phase, weights=np.array([weights.get(name, 0.0) for name in self._names]), ramp=0)
                round_steps = 0 if phase.pooled else self._steering.round_steps
            cuts = self._cuts(number, phase, first_step, bool(microsteps_taken), round_steps)
            for low, high in itertools.pairwise(cuts):
                shares = phase.weights
                layout = phase.layout
                if low < start + phase.ramp:
                    middle = (low + high) / 2
                    shares = _blended(self.phases[number - 1].weights, shares, (middle - start) / phase.ramp)
                if microsteps_taken and low == first_step:
                    layout = _rest_of_step(layout, microsteps_taken)
                row_shares = self.row_shares(phase, shares)
                rows = round((high - low) * self._rows_per_step(layout, row_shares))
                # Each period makes up for the rounding of those before it.
                due += rows * row_shares
                counts = apportion(np.where(shares > 0, np.maximum(due - given, 1e-9), 0), rows)
                if round_steps and low == cuts[0]:  # The next call may come before any period makes up for this one.
                    counts = _randomly_rounded(rows, row_shares, low)
                given += counts
                rounds = -(-(high - low) // self._round_steps(phase, row_shares))
                steps = (high - low) // rounds
                steps_per_rotation = 0 if phase.pooled else self._steps_per_rotation(phase, row_shares, steps)
                yield Period(number, low, high, layout, shares, counts, rounds, steps_per_rotation, bool(round_steps))

    def _cuts(self, number: int, phase: PhasePlan, first_step: int, in_mid_step: bool, short_round: int) -> list[int]:
        """Returns the steps at which a phase's periods begin and end.

        A first step that is half taken, and each stage of a ramp, is a period. After `set_weights`, the first period
        has `short_round` steps, and later ones double up to a usual round.
        """
        start, end = self.bounds[number : number + 2]
        low = max(start, first_step)
        ramp_end = min(end, start + phase.ramp)
        tenths = {first + (end - first) * n // 10 for first in (start, low) for n in range(10)}
        cuts = {low, ramp_end, end}
        if in_mid_step and low == first_step:
            cuts.add(low + 1)
        if phase.ramp:
            round_steps = self._round_steps(phase, self.row_shares(phase, phase.weights))
            periods = int(np.clip(phase.ramp // round_steps, *_RAMP_PERIODS))
            cuts |= {step for step in tenths if step < ramp_end}
            cuts |= {start + phase.ramp * n // periods for n in range(periods)}
        step = low
        while 0 < short_round < self._round_steps(phase, self.row_shares(phase, phase.weights)):
            step += short_round
            cuts.add(step)
            short_round *= 2
        budget = phase.layout.budget
        if phase.pooled and not (budget and budget.bounds_lengths):
            # A pool is shuffled, so only a whole round is sure to have its shares.
            steps_in_tenth = -(-(end - low) // 10)
            if steps_in_tenth * sum(phase.layout.batch_sizes) >= _COUNTED_TENTH:
                cuts |= tenths
        return sorted(step for step in cuts if low <= step <= end)

    def _end(self, tokens: int, rate: int) -> int:
        """Returns the step at which the next phase has had its tokens, at `rate` a step.

        Steps that were already taken count with the tokens that the history has for them.
        """
        step = self.bounds[-1]
        past = 0
        for steps, past_rate in self._history:
            past += steps
            if past > step:
                taken = (past - step) * past_rate
                if taken >= tokens:
                    return step + -(-tokens // past_rate)
                tokens -= taken
                step = past
        return step + -(-tokens // rate)

    def row_shares(self, phase: PhasePlan, shares: Floats) -> Floats:
        """Turns shares of what the weights count into shares of rows, which are packed tokens or else samples."""
        if self.packed and self.by == "samples":
            shares = shares * self._room_per_sample(phase.settings.pack, shares)
        elif not self.packed and self.by == "tokens":
            shares = shares / self.means
        return shares / _total(shares)

    def _room_per_sample(self, width: int, shares: Floats) -> Floats:
        """Returns the tokens of a packed row that each source's mean sample takes, with any padding."""
        room = self.means.copy()
        for part in self.whole:
            if shares[part]:
                room[part] = stretches_of(self.population.selections[part], width).room / self.samples[part]
        return np.asarray(room)

    def _rows_per_step(self, layout: Layout, row_shares: Floats) -> float:
        """Returns the rows in a step over all ranks. Under a budget it is a mean, from the samples' costs."""
        budget = layout.budget
        if not budget or not budget.bounds_lengths:
            return sum(layout.batch_sizes)
        self.population.extremes(budget)  # Measures all sources at once.
        costs = np.array([one.costs(budget).sums.sum() for one in self.population.selections]) / self.samples
        return layout.virtual_ranks * BATCH_COST / _total(row_shares * costs)

    def _rate(self, number: int) -> int:
        """Returns the tokens in an average step of a phase, allowing for its ramp."""
        phase = self.phases[number]
        rate = self._tokens_per_step(phase, phase.weights)
        if phase.tokens and phase.ramp:
            earlier = self.phases[number - 1].weights
            periods = _RAMP_PERIODS[0]
            along = (_blended(earlier, phase.weights, (n + 0.5) / periods) for n in range(periods))
            in_ramp = _total(np.array([self._tokens_per_step(phase, shares) for shares in along])) / periods
            later = (phase.tokens - phase.ramp * in_ramp) / rate
            rate = phase.tokens / (phase.ramp + later) if later > 0 else in_ramp
        return max(1, round(rate))

    def _tokens_per_step(self, phase: PhasePlan, shares: Floats) -> float:
        """Returns the mean tokens in a step over all ranks, if the sources have these shares."""
        shares = self.row_shares(phase, shares)
        return self._rows_per_step(phase.layout, shares) * (phase.settings.pack or _total(shares * self.means))

    def _row_bytes(self, phase: PhasePlan, row_shares: Floats) -> float:
        """Returns the memory that an average row takes, if the sources have these shares of the rows."""
        return _total(row_shares * self._sample_bytes * (phase.settings.pack / self.means if self.packed else 1))

    def _round_steps(self, phase: PhasePlan, row_shares: Floats) -> int:
        """Chooses the steps of a round: enough for each rank to mix many blocks, as far as its buffer allows."""
        layout = phase.layout
        rows = self._rows_per_step(phase.layout, row_shares)
        step_bytes = rows / layout.virtual_ranks * self._row_bytes(phase, row_shares)
        blocks = _RANK_BLOCKS if phase.pooled else max(_RANK_BLOCKS, _ROUND_BLOCKS // layout.virtual_ranks)
        steps = blocks * _total(row_shares * self._block_bytes) / step_bytes
        if phase.pooled:
            steps = max(steps, GOOD_BATCHES)
        steps = min(steps, (layout.buffer_size or SMALLEST_DEFAULT_BUFFER) / step_bytes, _MOST_ROWS / rows)
        steps = min(steps, _MOST_CELLS // int(np.count_nonzero(row_shares)))
        if phase.pooled:
            # A round is shuffled as a whole, so it must not reach into a third pass of a source.
            passes = self.samples[row_shares > 0] / (rows * row_shares[row_shares > 0])
            steps = min(steps, 0.9 * passes[passes >= _LONG_PASS].min(initial=np.inf))
        return max(1, int(steps))

    def _steps_per_rotation(self, phase: PhasePlan, row_shares: Floats, steps: int) -> int:
        """Chooses how long ranks keep their slots in a round of so many steps: for about a block's worth of rows."""
        block_rows = _total(row_shares * self._block_bytes) / self._row_bytes(phase, row_shares)
        return max(1, min(int(block_rows), steps // _FEWEST_ROTATIONS))


def _blended(earlier: Floats, later: Floats, fraction: float) -> Floats:
    """Returns the weights at this fraction of the way along a ramp."""
    return earlier + (later - earlier) * fraction


def _rest_of_step(layout: Layout, microsteps_taken: int) -> Layout:
    """Returns the layout with a batch size of 0 for each virtual rank that has taken the step already."""
    sizes = [0 if rank % layout.microsteps < microsteps_taken else size for rank, size in enumerate(layout.batch_sizes)]
    return replace(layout, batch_sizes=tuple(sizes))


def _randomly_rounded(rows: int, shares: Floats, step: int) -> Ints:
    """Divides the rows by these shares, rounding each up or down by a chance that the step seeds."""
    used = np.flatnonzero(shares)
    counts = np.zeros(len(shares), np.int64)
    weights = np.ceil(shares[used] * 2**40).astype(np.int64)
    counts[used] = share_out(np.array([rows]), weights.tolist(), key_of(step, "counts"))[0]
    return counts


def _total(values: Floats) -> float:
    """Adds the values from left to right, since numpy's own order of adding may differ between machines."""
    return float(np.cumsum(values)[-1])
