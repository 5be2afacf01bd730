"""Going on from a cursor in a recipe that may have been edited since."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamshard.errors import CursorMismatchError
from streamshard.format.moments import Floats
from streamshard.format.nested import Ints
from streamshard.loading import replaced_fields
from streamshard.loading.order_arguments import describe_layout
from streamshard.loading.recipe_identity import identity_of, views_of, was_taken_on
from streamshard.loading.recipe_plan import RecipePlan
from streamshard.order.recipes import edits, ending
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.state import Origin, RecipeCursor, SourceState, ended_rounds
from streamshard.order.recipes.timeline import Steering, Timeline
from streamshard.source.overlap import first_blocks
from streamshard.source.source import Source
from streamshard.source.views import narrowing

_log = logging.getLogger("streamshard")
_BY_CHANCE = 4  # Standard deviations by which a round's counts may miss its shares.


def resume(plan: RecipePlan, taken: RecipeCursor) -> tuple[Origin, int]:
    """The origin of the run that goes on from a cursor, and the step of a real rank at which it does."""
    _refuse_other_run(plan, taken)
    if (steering := taken.origin.steering) and not _still_holds(plan, steering):
        _log.warning("The recipe's weights have been edited, so they replace those from set_weights.")
        taken = replace(taken, origin=replace(taken.origin, steering=None))
    listed = [one for one in taken.origin.sources if one.name in plan.names]
    changed = [one for one in listed if one.data != plan.fresh[one.name].data]
    narrowed = [one.name for one in changed if not was_taken_on(plan.sources[one.name], one)]
    grown = [one.name for one in changed if one.name not in narrowed or _as_stored_then(plan, one) is not None]
    found = None if changed else _unedited(plan, taken)
    origin, step = found or _edited(plan, taken, grown, narrowed)
    run = plan.run(origin)
    _replan_ended_rounds(plan, run, step)
    if taken.whole == plan.digest:  # The digest leaves out `max_passes`, which may be new.
        plan.limits.check_each(run)
        plan.limits.check_shared(run)
    else:
        plan.check_limits(run)
        if found:
            _log.warning("The recipe or its layout has changed, but not its batches up to step %s.", f"{step:,}")
        else:
            _refuse_idle_edit(plan, taken, run, step)
            _log.warning("%s", " ".join(_changes(plan, taken, grown, narrowed, run, step)))
    return origin, step


def steer(plan: RecipePlan, taken: RecipeCursor, shares: Floats) -> tuple[Origin, int]:
    """As `resume`, in the same recipe, with these shares for the rest of the phase in which they first apply."""
    origin, step = _edited(plan, taken, grown=[])
    timeline = Timeline(plan.population, plan.phases, plan.recipe.by, origin.history)
    phase = timeline.phase_at(plan.run(origin).resumes_at if origin.interrupted else origin.step)
    weights = tuple((name, share) for name, share in zip(plan.names, shares.tolist(), strict=True) if share)
    round_steps = edits.round_steps_after(taken.origin, origin)
    steering = Steering(phase, plan.written_weights(phase), weights, round_steps)
    return replace(origin, steering=steering), step


def _replan_ended_rounds(plan: RecipePlan, run: RecipeRun, step: int) -> None:
    """Plans the ended rounds whose leftovers are not used up by a step, so that a refusal comes before any batch."""
    if not ended_rounds(run.origin.sources):
        return
    listed = (one for one in plan.cursor(run, step).at_round_start() if one.name in plan.names)
    for ended in ended_rounds(_tidied(plan, one) for one in listed):
        plan.replanned(ended)


def _still_holds(plan: RecipePlan, steering: Steering) -> bool:
    """Whether the recipe says the same of the steered phase's weights as it did then, and still lists its sources."""
    is_listed = steering.phase < len(plan.phases) and all(name in plan.names for name, _ in steering.weights)
    return is_listed and plan.written_weights(steering.phase) == steering.written


def _as_stored_then(plan: RecipePlan, then: SourceState) -> Source | None:
    """The recipe's view of a source's samples at the time of a cursor, if any have been appended since."""
    source = plan.sources[then.name]
    found = views_of(source, then)
    assert found
    return None if found[-1].identity.data == source.identity.data else source.version((then.shards,))


def _refuse_other_run(plan: RecipePlan, taken: RecipeCursor) -> None:
    """Raises if the cursor's seed, packing or data are not those of this recipe."""
    if problem := next(_differences(plan, taken), None):
        raise CursorMismatchError(f"The cursor does not belong to this run: {problem}.")
    replaced_fields.check_legs(plan.source.view, taken.round.legs)


def _differences(plan: RecipePlan, taken: RecipeCursor) -> Iterator[str]:
    """Yields, in words, each thing that keeps this recipe from going on from the cursor."""
    settings = plan.phases[0].settings
    if taken.seed != settings.seed:
        yield f"seed was {taken.seed} and is now {settings.seed}"
    if taken.packed != bool(settings.pack):
        yield "only one of the two is packed"
    for then in taken.origin.sources:
        if then.name not in plan.names:
            continue
        if not views_of(plan.sources[then.name], then):
            yield _other_source(plan.sources[then.name], then)
        if plan.pack_whole not in (None, bool(then.width)):
            yield f"pack_whole was {bool(then.width)} for {then.name!r}. Leave it out to go on as before"


def _other_source(source: Source, then: SourceState) -> str:
    """Says that a source is not the one that a cursor knows under its name, and what to do."""
    problem = f"it was taken with other data, or another view of it, under the name {then.name!r}"
    if not then.first_block or then.first_block in first_blocks(source):
        problem += (
            f"{replaced_fields.likely_cause(source.view, [then.replacements])}. {narrowing.ADVICE}. In YAML, add ids "
            "at the end of the last file, or keep the files as they were and list another: "
            "exclude: [first.txt, second.txt]"
        )
    return (
        f"{problem}. Only data that shares no sample with it may take a name of its own, since a new name starts from "
        "the beginning"
    )


def _unedited(plan: RecipePlan, taken: RecipeCursor) -> tuple[Origin, int] | None:
    """The cursor's own origin and step, if this recipe gives the same batches up to the end of the round under way."""
    round = taken.round
    (step, microsteps) = taken.step
    layout = plan.phases[0].layout
    if not taken.so_far or (
        (microsteps or taken.origin.microsteps) and round.legs[-1].layout.microsteps != layout.microsteps
    ):
        return None
    advanced = dict(zip((one.name for one in taken.origin.sources), taken.advanced, strict=True))
    origin = replace(plan.with_new_sources(taken.origin), known=(round.first_step, advanced))
    run = plan.run(origin)
    end = round.first_step + round.steps
    is_same = run.steps >= end and run.digest_up_to(end) == taken.so_far
    return (origin, step * layout.microsteps + microsteps) if is_same else None


def _edited(
    plan: RecipePlan, taken: RecipeCursor, grown: list[str], narrowed: Sequence[str] = ()
) -> tuple[Origin, int]:
    """The origin and step of a new run that goes on from a cursor, given the sources appended to or narrowed."""
    in_round = dict(taken.round.counts).keys()
    if grown and in_round <= set(plan.names) and ending.holds_repeats(taken, grown, plan.supply):
        states = [_tidied(plan, one) for one in taken.at_round_start() if one.name in in_round]
        taken = ending.with_round_ended(taken, plan.ended_round(taken.round, states))
    known_narrowings = len(taken.round.narrowed)
    taken = replace(taken, round=edits.after_narrowing(taken.round, narrowed))
    timeline = Timeline(plan.population, plan.phases, plan.recipe.by, taken.origin.history)
    phase = plan.phases[timeline.phase_at(taken.step[0])]
    origin, step = edits.origin_at(taken, phase, keep_layout=taken.whole == plan.digest)
    if step > (steps := timeline.bounds[-1] * phase.layout.microsteps):
        raise CursorMismatchError(f"The cursor is at step {step:,}, and the recipe ends at {steps:,}. Add a phase.")
    interrupted = dict(origin.interrupted.counts) if origin.interrupted else {}
    if missing := [name for name in interrupted if name not in plan.names]:
        end = (taken.round.first_step + taken.round.steps) * phase.layout.microsteps
        raise CursorMismatchError(
            f"The cursor is inside a round that ends at about step {end:,} and mixes in "
            f"{', '.join(missing)}. Keep such a source listed until then, with no weight."
        )
    sources = []
    for one in origin.sources:
        if one.name in plan.names:
            one = _tidied(plan, one)
            if one.name in narrowed:
                one = _narrowed(plan, one, interrupted.get(one.name, 0))
            if one.name in grown:
                now = plan.fresh[one.name]
                widest = max(phase.settings.pack for phase in plan.phases)
                one = edits.with_wider_rows(one, plan.supply(one), plan.versions(one.name)(now.shards), widest)
                one = edits.with_appended_samples(one, plan.supply(one), interrupted.get(one.name, 0), now)
        sources.append(one)
    origin = plan.with_new_sources(replace(origin, sources=_with_records(plan, sources)))
    if narrowings := len(taken.round.narrowed) - known_narrowings:
        origin = _with_removed(origin, plan.run(origin).removed_from_round(narrowings))
    return origin, step


def _narrowed(plan: RecipePlan, then: SourceState, promised: int) -> SourceState:
    """A source's state in the recipe's narrower view, without any samples that have been appended since."""
    source = _as_stored_then(plan, then) or plan.sources[then.name]
    data, shards = identity_of(source)
    state = edits.with_narrower_view(then, plan.supply(then), promised, data, source.population().selections[0])
    state = plan.limits.after_narrowing(replace(state, shards=shards, left_out=b""), then, source)
    return _tidied(plan, state)


def _tidied(plan: RecipePlan, state: SourceState) -> SourceState:
    """A state without what it has used up. It takes over the records of any wider views that it no longer needs."""
    tidy = edits.without_delivered(state, plan.supply(state))
    if tidy.wider or not state.wider:
        return tidy
    return replace(tidy, left_out=narrowing.encode_ids(narrowing.decode_ids([*_records(state), state.left_out])))


def _records(state: SourceState) -> list[bytes]:
    """The encoded ids that each of a source's earlier, wider views left out."""
    return [one.left_out for one in state.wider]


def _with_records(plan: RecipePlan, states: list[SourceState]) -> tuple[SourceState, ...]:
    """The states, in which each narrowed or grown source lists the samples that it leaves out, if there is room."""
    states = [replace(one, left_out=b"") if one.name in plan.names else one for one in states]
    room = narrowing.ROOM - sum(len(each.left_out) for one in states for each in (*one.wider, one))
    for number, one in enumerate(states):
        if (one.prior or any(one.appended)) and one.name in plan.names:
            record = narrowing.record_of(plan.sources[one.name].view, _records(one), room)
            states[number] = replace(one, left_out=record)
            room -= len(record)
    return tuple(states)


def _with_removed(origin: Origin, removed: Mapping[str, Ints]) -> Origin:
    """The origin with these samples and tokens added to what each source counts as removed."""
    sources = []
    for one in origin.sources:
        samples, tokens = np.add(one.removed, removed.get(one.name, 0)).tolist()
        sources.append(replace(one, removed=(samples, tokens)))
    return replace(origin, sources=tuple(sources))


def _refuse_idle_edit(plan: RecipePlan, taken: RecipeCursor, run: RecipeRun, step: int) -> None:
    """Refuses new weights that no step would follow, because the round under way lasts to the end of the run."""
    if not run.interrupted or run.resumes_at < run.steps or taken.weights == plan.weights_digest:
        return
    counts = np.array([dict(taken.round.counts).get(name, 0) for name in plan.names])
    periods = list(run.timeline.periods(step // run.microsteps, 0))
    # Without a digest of the weights, a later phase with other shares is no sign of an edit.
    if not taken.weights:
        periods = periods[:1]
    for period in periods:
        wanted = counts.sum() * run.timeline.row_shares(plan.phases[period.phase], period.shares)
        variance = np.maximum(wanted, counts) * (1 - np.minimum(wanted, counts) / counts.sum())
        chance = _BY_CHANCE * np.sqrt(variance) if plan.recipe.by == "tokens" else 0
        if (abs(wanted - counts) > 1 + chance).any():
            raise CursorMismatchError(
                f"The new weights would never apply. The round under way keeps its own and, with this layout, lasts "
                f"until step {run.resumes_at * run.microsteps:,}, but the recipe ends at step {run.length(0):,}. "
                "Make the recipe longer than that, go on with more ranks or larger batches, or keep the old weights."
            )


def _changes(
    plan: RecipePlan, taken: RecipeCursor, grown: list[str], narrowed: list[str], run: RecipeRun, step: int
) -> Iterator[str]:
    """Yields the sentences that tell the user what an edit has changed, and from which step."""
    round = taken.round
    known = [one.name for one in taken.origin.sources]
    yield f"The recipe goes on from step {step:,} with what each source has not yet given."
    lists = {
        "New": set(plan.names) - set(known),
        "No longer listed": set(known) - set(plan.names),
        "Appended to": grown,
        "Narrowed": narrowed,
    }
    yield from (f"{label}: {', '.join(sorted(names))}." for label, names in lists.items() if names)
    if run.periods:
        period, phase = run.periods[0], plan.phases[run.periods[0].phase]
        then = describe_layout(round.legs[-1].layout, plan.source) + f", pack={round.width}" * taken.packed
        now = describe_layout(phase.layout, plan.source) + f", pack={phase.settings.pack}" * taken.packed
        yield f"The layout was {then} and is now {now}." if then != now else "The layout is the same."
        shares = _as_shares(dict(zip(plan.names, period.counts.tolist(), strict=True)))
        yield f"The shares of rows were {_as_shares(dict(round.counts))} and are now {shares}."
    if run.interrupted and run.periods:
        first_step = run.resumes_at * run.microsteps
        yield f"The round under way ends first, so the new recipe applies from step {first_step:,}."
        if narrowed:
            yield "Removed samples are left out at once."
    elif run.interrupted:
        yield f"The round under way, with {_as_shares(dict(round.counts))} of its rows, lasts to the end of the run."


def _as_shares(counts: Mapping[str, int]) -> str:
    """Row counts as text such as "web 90.0%, code 10.0%"."""
    return ", ".join(f"{name} {count / sum(counts.values()):.1%}" for name, count in counts.items() if count) or "none"
