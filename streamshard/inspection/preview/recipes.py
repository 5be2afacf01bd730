"""What a recipe's run will take from each source, and what its cursor says of the past."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.moments import Floats
from streamshard.inspection.preview.flags import OrderFlags
from streamshard.loading.order_arguments import layout_arguments
from streamshard.loading.recipe_planner import RecipePlanner
from streamshard.order.cursor import Position
from streamshard.order.recipes import cursor as recipe_cursor
from streamshard.order.recipes.front import Front
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.slots import Slots
from streamshard.order.recipes.state import Marks, RecipeCursor
from streamshard.order.recipes.timeline import Timeline
from streamshard.order.recipes.whole import Repacked
from streamshard.source.phase import SIZE_ARGUMENTS
from streamshard.source.recipe import Recipe
from streamshard.source.source import Source


def cursor_flags(taken: RecipeCursor, source: Source | None) -> OrderFlags:
    """The arguments with which the cursor's step was planned, some of which its phase may have set."""
    round = taken.round
    layout = round.legs[-1].layout
    # In a step that an edit has split, some virtual ranks have no rows.
    layout = replace(layout, batch_sizes=tuple(size or max(layout.batch_sizes) for size in layout.batch_sizes))
    flags = OrderFlags(**layout_arguments(layout, source), seed=taken.seed)
    if taken.packed:
        ended = not round.steps and taken.origin.history
        flags = replace(flags, pack=taken.origin.history[-1][1] // sum(layout.batch_sizes) if ended else round.width)
    if round.bucket and not flags.has_budget:
        flags = replace(flags, bucket=True)
    return flags


def resume_recipe(
    recipe: Recipe, taken: RecipeCursor, given: OrderFlags, exact: bool = True
) -> tuple[RecipePlanner, Position, OrderFlags]:
    """Where a run goes on from the cursor, and its arguments: those given, and the rest from the cursor.

    A phase's own batching hides the Dataset's. Without that, the counts are still right, but not the `exact` batches.
    """
    own = cursor_flags(taken, recipe.source)
    saved = {"cursor": recipe_cursor.encode(taken)}
    flags = own.overridden_by(given)
    planner = RecipePlanner(recipe, recipe.source, flags.with_defaults())
    if is_unchanged(planner, taken):
        return planner, planner.position_of(saved), flags
    timeline = Timeline(recipe.source.population(), planner.phases, recipe.by, taken.origin.history)
    begun = recipe.phases[1 : timeline.phase_at(taken.step[0]) + 1]
    hidden = {name for phase in begun for name in phase.batching} - recipe.phases[0].batching.keys()
    # The cursor of a run that has ended does not say whether it was bucketed.
    for guess in (replace(own, bucket=True), replace(own, **dict.fromkeys(hidden))):
        other = guess.overridden_by(given)
        with contextlib.suppress(SettingsError):
            found = planner if other == flags else RecipePlanner(recipe, recipe.source, other.with_defaults())
            if is_unchanged(found, taken):
                return found, found.position_of(saved), other
    if exact and hidden and not given.has_batch_size and given.pack is None:
        names = " and ".join(f"--{name.replace('_', '-')}" for name in sorted(hidden))
        raise SettingsError(f"The cursor holds its phase's batching, and not the Dataset's. Give the run's {names}.")
    return planner, planner.position_of(saved), flags


def is_unchanged(planner: RecipePlanner, taken: RecipeCursor) -> bool:
    """Whether the cursor was taken with this very recipe and layout."""
    return recipe_cursor.decode(planner.state_at(planner.start())["cursor"]).whole == taken.whole


def amounts(run: RecipeRun) -> tuple[Floats, Floats, Floats]:
    """Tables of periods by sources: the samples and the tokens in each, and the passes before each and at the end."""
    timeline = run.timeline
    totals = np.array([run.amounts(part) for part in range(len(run.names))]).T
    each = [one.passes.in_amounts for one in run.supplies]
    passes = [[one.passes_before(int(n)) for one, n in zip(each, row, strict=True)] for row in totals]
    taken = np.diff(totals, axis=0).astype(np.float64)
    if timeline.packed:
        return taken / timeline.means, taken, np.array(passes)
    return taken, taken * timeline.means, np.array(passes)


def phase_reports(recipe: Recipe, run: RecipeRun) -> Iterator[dict[str, Any]]:
    """What each phase takes from each source. Steps are a real rank's, and a phase before the last edit is left out."""
    samples, tokens, passes = amounts(run)
    numbers = np.array([one.phase for one in run.periods])
    for number in np.unique(numbers).tolist():
        own = np.flatnonzero(numbers == number)
        plan = run.timeline.phases[number]
        start = max(run.first_step, run.periods[own[0]].start * run.microsteps)
        end = run.periods[own[-1]].end * run.microsteps
        counted = (tokens if recipe.by == "tokens" else samples)[own].sum(0)
        columns = {
            "share": counted / counted.sum(),
            "samples": samples[own].sum(0).round().astype(np.int64),
            "tokens": tokens[own].sum(0).round().astype(np.int64),
            "passes": passes[own[-1] + 1] - passes[own[0]],
            "passes_so_far": passes[own[-1] + 1],
        }
        by_name = {name: {key: one[n].item() for key, one in columns.items()} for n, name in enumerate(run.names)}
        batching = layout_arguments(plan.layout, recipe.source) | {"pack": plan.settings.pack}
        yield {
            "phase": number,
            "first_step": start,
            "steps": end - start,
            "ramp": plan.ramp * run.microsteps,
            "tokens": int(columns["tokens"].sum()),
            "batching": {name: value for name, value in batching.items() if value and name in SIZE_ARGUMENTS},
            "sources": {name: by_name[name] for name in recipe.names},
        }


def cursor_report(taken: RecipeCursor, recipe: Recipe | None) -> dict[str, Any]:
    """What `streamshard cursor --json` prints: what each source has given, and with a recipe the run's progress."""
    round = taken.round
    origin = taken.origin
    microsteps = round.legs[-1].layout.microsteps
    counts = dict(round.counts)
    slots = Slots(round, taken.seed) if round.has_slots else None
    planned = max(1, round.steps * round.legs[0].layout.virtual_ranks)
    done = min(planned, sum(leg.steps * leg.layout.world_size for leg in round.legs))
    sources: dict[str, dict[str, Any]] = {}
    for one, advanced in zip(origin.sources, taken.advanced, strict=True):
        estimate = counts.get(one.name, 0) * done // planned
        amount = one.given + advanced + (slots.taken(one.name) * round.width if slots else estimate)
        sources[one.name] = one.estimate(amount, taken.packed) | {
            "samples" if taken.packed else "tokens": None,
            "edits": [edit.step if isinstance(edit, Marks) else edit[0].reached for edit in one.leftovers],
            "left_over": None,
            "pass_size": one.samples,
            "narrowed": one.prior is not None,
            "appended": one.appended[0],
        }
    exact = round.has_slots or not any(leg.steps for leg in round.legs)
    if recipe is None and any(one.width for one in origin.sources):
        exact = False
    last_edit = max(origin.step, round.leg_step) if len(round.legs) > 1 else origin.step
    report = {
        "step": round.reached,
        "steps": None,
        "phase": None,
        "last_edit": last_edit * microsteps + origin.microsteps,
        "arguments": cursor_flags(taken, recipe.source if recipe else None).as_dict(),
        "weights": dict(origin.steering.weights) if origin.steering else None,
        "weights_phase": origin.steering.phase if origin.steering else None,
        "exact": exact,
        "unchanged": None,
        "sources": sources,
    }
    if recipe:
        planner, position, _ = resume_recipe(recipe, taken, OrderFlags(), exact=False)
        run = planner.epoch(position)
        unchanged = is_unchanged(planner, taken)
        report["steps"] = run.length(0)
        report["phase"] = run.timeline.phase_at(position.step // microsteps)
        report["unchanged"] = unchanged
        left = dict(_left_over(run, position.step)) if unchanged else {}
        for name, consumed in planner.consumed(position).items():
            sources[name] = sources.get(name, {"edits": []}) | consumed | {"left_over": left.get(name)}
    return report


def _left_over(run: RecipeRun, step: int) -> Iterator[tuple[str, int]]:
    """About how much each source has yet to give of what edits put at the front of its supply."""
    consumed = run.consumed(step)
    listed = (one for one in run.origin.sources if one.name in run.names)
    for one, supply in zip(listed, run.supplies, strict=True):
        at_edit = supply.delivered(one.offset)[1] if supply.width else one.given
        position = one.offset + int(consumed[one.name]["tokens" if supply.packed else "samples"] - at_edit)
        left = 0
        while isinstance(supply, Front):
            if isinstance(supply, Repacked):
                supply = supply.before
                continue
            left += max(0, supply.size - position)
            position = supply.end + max(0, position - supply.size)
            supply = supply.rest
        yield one.name, left
