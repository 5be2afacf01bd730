"""Planning a recipe's run, and going on from a cursor in a recipe that may have been edited since."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.loading.order_arguments import check_order, describe_layout
from streamshard.loading.planner import Planner, cursor_text, refuse_long_samples
from streamshard.order import cursor
from streamshard.order.cursor import Position
from streamshard.order.recipes import edits
from streamshard.order.recipes import state as recipe_cursor
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.state import Origin, RecipeCursor, SourceState
from streamshard.order.recipes.supply import Supply
from streamshard.order.recipes.timeline import PhasePlan, Timeline
from streamshard.order.selection import Selection
from streamshard.order.settings import Measure
from streamshard.source.mixing import weights_by_name
from streamshard.source.recipe import MAX_STEPS, Recipe
from streamshard.source.source import Source

_log = logging.getLogger("streamshard")


class RecipePlanner(Planner):
    """The whole run is one epoch, at whose end a position stays. `arguments` are those of `check_order`."""

    def __init__(self, recipe: Recipe, source: Source, arguments: Mapping[str, Any]) -> None:
        self.recipe, self.names = recipe, sorted(recipe.names)
        self._population = source.population()
        tokens = list(self._population.each(lambda one: int(one.costs(None).sums.sum()), self._population.selections))
        self._fresh = {
            name: SourceState(name, *_identity(recipe.sources[name]), len(recipe.sources[name]), own)
            for name, own in zip(self.names, tokens, strict=True)
        }
        self.phases = list(self._plan_phases(source, dict(arguments)))
        super().__init__(source, self.phases[0].settings, self.phases[0].layout)
        if recipe.by == "tokens" or any(phase.settings.bucket for phase in self.phases):
            source.require_one_length("A recipe by tokens" if recipe.by == "tokens" else "Bucketing")
        phases = [vars(one) | {"weights": one.weights.tolist()} for one in self.phases]
        self._digest = hashlib.sha256(repr((phases, recipe.by, self._fresh)).encode()).digest()[:4]
        self._beginning = Origin(sources=tuple(self._fresh.values()))
        self._runs: dict[Origin, RecipeRun] = {}
        self._check(self.epoch(self.start()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runs": {}}

    def _plan_phases(self, source: Source, arguments: dict[str, Any]) -> Iterator[PhasePlan]:
        sizes = [one.tokens if self.recipe.by == "tokens" else one.samples for one in self._fresh.values()]
        weights, kinds = np.array(sizes, np.float64), set()
        for number, phase in enumerate(self.recipe.phases):
            with self.recipe.at("phases", number):
                arguments |= phase.batching
                settings, layout = check_order(source, **arguments)
                if settings.order == 1 or settings.pack_whole or not settings.shuffle or settings.tail != "even":
                    raise SettingsError("A recipe goes with none of order=1, pack_whole, shuffle=False and tail.")
                kinds.add((bool(settings.pack), all(arguments.get(n) is None for n in ("batch_size", "max_tokens"))))
                if len(kinds) > 1:
                    raise SettingsError("If one phase of a recipe is packed or batched, all must be, from the first.")
                refuse_long_samples(self._population, layout)
                weights = weights if phase.weights is None else weights_by_name(phase.weights, self.names)
                for name, one in self._fresh.items():
                    if not one.tokens and (settings.pack or self.recipe.by == "tokens"):
                        raise SettingsError(f"The source {name!r} is empty: it has no tokens. Leave it out.")
            shares = weights / np.cumsum(weights)[-1]
            yield PhasePlan(
                phase.steps or 0, int(phase.tokens or 0), shares, phase.ramp, replace(settings, order=2), layout
            )

    def measures(self) -> set[Measure]:
        return {None, *(phase.layout.budget for phase in self.phases)}

    def after_epoch(self, position: Position) -> Position:
        return position

    def at_epoch(self, position: Position, epoch: int) -> Position:
        return position

    def restart(self, position: Position) -> Position:
        return position

    def epoch(self, position: Position) -> RecipeRun:
        origin = position.origin or self._beginning
        if origin not in self._runs:
            timeline = Timeline(self._population, self.phases, self.recipe.by, origin.history)
            for number, phase in enumerate(self.phases):
                with self.recipe.at("phases", number):
                    start, end = timeline.bounds[number : number + 2]
                    if end * self.layout.turns > MAX_STEPS or (phase.ramp > end - start and not origin.history):
                        raise SettingsError(
                            f"Its {end - start:,} steps are fewer than its ramp, or end past {MAX_STEPS:,}."
                        )
            states = {one.name: one for one in origin.sources}
            supplies = [self._supply(states[name]) for name in self.names]
            numbers = [self.recipe.names.index(name) for name in self.names]
            self._runs = {
                **dict(list(self._runs.items())[-2:]),
                origin: RecipeRun(timeline, self.names, supplies, origin, numbers),
            }
        return self._runs[origin]

    def check_seek(self, position: Position) -> None:
        if position.step < (first := self.epoch(position).first_step):
            raise SettingsError(
                f"This run was last edited at step {first:,}, and its cursor does not tell what came before. For step "
                f"{position.step:,}, use the recipe, the layout and a cursor of that time."
            )

    def ids(self, position: Position, step: int, rank: int) -> tuple[list[int], list[int]]:
        run = self.epoch(position)
        if rank >= self.layout.world_size or step >= run.length(0):
            raise SettingsError(
                f"There is no step {step} of rank {rank}: the run has {run.length(0):,} steps and "
                f"{self.layout.world_size} ranks."
            )
        self.check_seek(position.at(step))
        parts, ids = self._population.locate(run.ids(step, rank))
        return parts.tolist(), ids.tolist()

    def part_of(self, source: str | int | None) -> int:
        in_range = isinstance(source, int | np.integer) and 0 <= source < len(self.names)
        return super().part_of(self.recipe.names[source] if in_range else source)  # type: ignore[index]

    def steps_of(self, position: Position, part: int, sample: int) -> list[tuple[int, int]]:
        return self.epoch(position).steps_of(part, sample)

    def came_before_edit(self, position: Position, part: int, sample: int) -> bool:
        """Whether any of a sample was delivered before the run's last edit, of which `steps_of` knows nothing."""
        return self.epoch(position).came_before_origin(part, sample)

    def consumed(self, position: Position) -> dict[str, dict[str, float]]:
        run = self.epoch(position)
        given, report = run.given(position.step), {}
        for one in run.origin.sources:
            amount = given[one.name]
            if one.name in self.names:
                passes = run.supplies[self.names.index(one.name)].passes
                counts, times = passes.totals(amount), passes.number_at(amount)
            else:
                times = amount / (one.tokens if self.packing else one.samples)
                counts = round(times * one.samples), round(times * one.tokens)
            report[one.name] = {"samples": counts[0], "tokens": counts[1], "passes": times}
        return {name: report[name] for name in self.recipe.names} | report

    def describe(self, position: Position) -> dict[str, str]:
        state = hashlib.sha256(self.state_at(position)["cursor"].encode()).hexdigest()[:8]
        return {
            "data": f"fingerprint {self.source.identity.data.hex()}",
            "seed": str(self.settings.seed),
            "layout": describe_layout(self.layout, self.source),
            "recipe": self._digest.hex(),
            "position": f"step {position.step}, state {state}",
        }

    def state_at(self, position: Position) -> dict[str, str]:
        return {"cursor": recipe_cursor.encode(self.epoch(position).cursor(position.step, self._digest))}

    def position_of(self, state: Mapping[str, Any]) -> Position:
        if not (text := cursor_text(state)).startswith(cursor.RECIPE_PREFIX):
            cursor.decode(text)
            raise CursorMismatchError("The cursor was taken on a dataset's epochs, and this run is a recipe.")
        taken = recipe_cursor.decode(text)
        if taken.seed != self.settings.seed or taken.packed != bool(self.packing):
            then = f"seed was {taken.seed} and is now {self.settings.seed}"
            problem = then if taken.seed != self.settings.seed else "only one of the two is packed"
            raise CursorMismatchError(f"The cursor does not belong to this run: {problem}.")
        grown = [one.name for one in taken.origin.sources if one.name in self.names and self._has_grown(one)]
        position = None if grown else self._unedited(taken)
        if position is None:
            position = self._edited(taken, grown)
        elif taken.whole != self._digest:
            _log.warning(
                "The recipe or its layout has changed, but not its batches up to step %s.", f"{position.step:,}"
            )
        if taken.whole != self._digest:
            self._check(self.epoch(position))
        return position

    def _unedited(self, taken: RecipeCursor) -> Position | None:
        """The cursor's position, if this recipe gives the same batches up to the end of the round under way."""
        round, (step, turns) = taken.round, taken.step
        if not taken.so_far or ((turns or taken.origin.turns) and round.legs[-1].layout.turns != self.layout.turns):
            return None
        advanced = dict(zip((one.name for one in taken.origin.sources), taken.advanced, strict=True))
        origin = replace(self._with_new_sources(taken.origin), known=(round.first_step, advanced))
        position = Position(step=step * self.layout.turns + turns, origin=origin)
        run, end = self.epoch(position), round.first_step + round.steps
        return position if run.steps >= end and run.digest_up_to(end) == taken.so_far else None

    def _edited(self, taken: RecipeCursor, grown: list[str]) -> Position:
        timeline = Timeline(self._population, self.phases, self.recipe.by, taken.origin.history)
        phase = self.phases[timeline.phase_at(taken.step[0])]
        origin, step = edits.origin_at(taken, phase, keep_layout=taken.whole == self._digest)
        if step > (steps := timeline.bounds[-1] * self.layout.turns):
            raise CursorMismatchError(f"The cursor is at step {step:,}, and the recipe ends at {steps:,}. Add a phase.")
        interrupted = dict(origin.interrupted.counts) if origin.interrupted else {}
        if missing := [name for name in interrupted if name not in self.names]:
            end = (taken.round.first_step + taken.round.steps) * self.layout.turns
            raise CursorMismatchError(
                f"The cursor is inside a round that ends at about step {end:,} and mixes in "
                f"{', '.join(missing)}. Keep such a source listed until then, with no weight."
            )
        sources = []
        for one in origin.sources:
            if one.name in self.names:
                supply = self._supply(one)
                one = edits.tidied(one, supply)
                if one.name in grown:
                    one = edits.grown(one, self._supply(one), interrupted.get(one.name, 0), self._fresh[one.name])
            sources.append(one)
        position = Position(step=step, origin=self._with_new_sources(replace(origin, sources=tuple(sources))))
        if taken.whole != self._digest:
            _log.warning("%s", " ".join(self._changes(taken, grown, position)))
        return position

    def _changes(self, taken: RecipeCursor, grown: list[str], position: Position) -> Iterator[str]:
        run, round, known = self.epoch(position), taken.round, [one.name for one in taken.origin.sources]
        yield f"The recipe goes on from step {position.step:,} with what each source has not yet given."
        lists = {
            "New": set(self.names) - set(known),
            "No longer listed": set(known) - set(self.names),
            "Appended to": grown,
        }
        yield from (f"{label}: {', '.join(sorted(names))}." for label, names in lists.items() if names)
        if run.periods:
            period, phase = run.periods[0], self.phases[run.periods[0].phase]
            then = describe_layout(round.legs[-1].layout, self.source) + f", pack={round.width}" * taken.packed
            now = describe_layout(phase.layout, self.source) + f", pack={phase.settings.pack}" * taken.packed
            yield f"The layout was {then} and is now {now}." if then != now else "The layout is the same."
            shares = _as_shares(dict(zip(self.names, period.counts.tolist(), strict=True)))
            yield f"The shares of rows were {_as_shares(dict(round.counts))} and are now {shares}."
        if run.interrupted:
            yield f"The round under way ends first, so the new recipe applies from step {run.resumes_at * run.turns:,}."

    def _check(self, run: RecipeRun) -> None:
        """Refuses a run that would exceed `max_passes`, or write a cursor that cannot be loaded."""
        start = run.given_at_start()
        for name, most in self.recipe.max_passes.items():
            part = self.names.index(name)
            left = run.supplies[part].passes.position_after(most) - start[name]
            for period in run.periods:
                amount = int(period.counts[part]) * (self.phases[period.phase].settings.pack or 1)
                if amount > max(0, left):
                    step = (period.start + max(0, left) * (period.end - period.start) // amount) * run.turns
                    with self.recipe.at("max_passes"):
                        raise SettingsError(
                            f"The source {name!r} would exceed max_passes={most:g} at step {step:,} of "
                            f"{run.length(0):,}. Lower its weight, shorten the run, or raise max_passes."
                        )
                left -= amount
        now = run.cursor(run.first_step, self._digest)
        deepest = max(len(one.leftovers) for one in now.origin.sources)
        # A later round adds a few bytes for each source.
        too_long = len(recipe_cursor.encode(now)) + 16 * len(self.names) > cursor.MAX_TEXT - 1024
        if too_long or deepest > recipe_cursor.MAX_LEFTOVERS or len(now.round.legs) > cursor.MAX_LEGS:
            raise CursorMismatchError(
                "A cursor cannot hold this many sources and unfinished edits. Go on with the recipe and the layout of "
                "the last run for a while, and then edit again."
            )

    def _with_new_sources(self, origin: Origin) -> Origin:
        states = self._fresh | {one.name: one for one in origin.sources}
        return replace(origin, sources=tuple(states[name] for name in sorted(states)))

    def _has_grown(self, then: SourceState) -> bool:
        """Whether a source has been appended to. Raises if it holds other data."""
        if then.data == self._fresh[then.name].data:
            return False
        source = self.recipe.sources[then.name]
        try:
            if source.has_version((then.shards,)) and _identity(source.version((then.shards,)))[0] == then.data:
                return True
        except SettingsError:  # The view had no samples then.
            pass
        raise CursorMismatchError(
            f"The cursor does not belong to this run: it was taken with other data, or another view of it, under the "
            f"name {then.name!r}. Give the new data a name of its own."
        )

    def _supply(self, one: SourceState) -> Supply:
        def selection(shards: int) -> Selection:
            return self.recipe.sources[one.name].version((shards,)).population().selections[0]

        is_current = one.data == self._fresh[one.name].data
        latest = self._population.selections[self.names.index(one.name)] if is_current else selection(one.shards)
        earlier = [(selection(shards), passes) for shards, passes in one.earlier]
        return edits.supply_of(one, latest, earlier, self.settings)


def _identity(source: Source) -> tuple[bytes, int]:
    data, shards, view = source.identity
    return hashlib.sha256(data + view).digest()[:8], shards[0]


def _as_shares(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count / sum(counts.values()):.1%}" for name, count in counts.items() if count) or "none"
