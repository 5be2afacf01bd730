"""Holding a recipe's run to `max_passes`, which counts the passes of sources that share samples together."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from streamshard.errors import SettingsError
from streamshard.loading.recipe_identity import views_of, was_taken_on
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.state import SourceState
from streamshard.source.overlap import first_blocks, overlaps
from streamshard.source.recipe import Recipe
from streamshard.source.source import Source
from streamshard.source.views import narrowing
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import Draw, Rule, View


class Sharing(NamedTuple):
    """Sources that count together. Those that have `removed` the common sample count only until their narrowing."""

    names: tuple[str, ...]
    removed: frozenset[str] = frozenset()


class PassLimits:
    """The limits of a recipe over these `sources`. Their samples are compared only if there is a limit."""

    def __init__(self, recipe: Recipe, sources: Mapping[str, Source]) -> None:
        self._recipe = recipe
        self._sources = sources
        self._overlaps: dict[frozenset[tuple[str, tuple[int, ...]]], set[frozenset[tuple[str, bool]]]] = {}

    def after_narrowing(self, state: SourceState, then: SourceState, source: Source) -> SourceState:
        """The state of a narrowed source, with what is needed to count its passes so far against other sources."""
        views = views_of(source, then)
        assert views
        wider = views[-1]
        is_first = not then.passes_in_wider_views
        _, passed = narrowing.widened(source.view, range(sys.maxsize) if is_first else then.passed_filters, wider.view)
        apart = set(self._sources if is_first else then.apart_from) & self._sources.keys()
        apart.discard(then.name)
        for names in overlaps({**self._sources, then.name: wider}):
            if then.name in names:
                apart -= names
        return replace(state, passed_filters=passed, apart_from=tuple(sorted(apart)))

    def _sharing(self, states: Mapping[str, SourceState]) -> Iterator[Sharing]:
        """Each combination of listed sources with a common sample, which some may only have had before a narrowing."""
        if not self._recipe.max_passes or len(self._sources) < 2:
            return
        for some in self._overlaps_of(states):
            holders = {name for name, is_wider in some if not is_wider}
            earlier = {name for name, _ in some} - holders
            removed = {name for name in earlier if holders.isdisjoint(states[name].apart_from)}
            if len(names := holders | removed) > 1:
                yield Sharing(tuple(sorted(names)), frozenset(removed))

    def _overlaps_of(self, states: Mapping[str, SourceState]) -> set[frozenset[tuple[str, bool]]]:
        """The overlaps of the sources and of views around what the narrowed ones had before, which are marked true."""
        narrowed = [states[name] for name in self._sources if states[name].passes_in_wider_views]
        key = frozenset((one.name, one.passed_filters) for one in narrowed)
        if key not in self._overlaps:
            views = {(name, False): source for name, source in self._sources.items()}
            for name, filters in key:
                source = self._sources[name]
                wider, _ = narrowing.widened(source.view, filters)
                views[name, True] = source._with(wider)
            self._overlaps[key] = overlaps(views)
        return self._overlaps[key]

    def noted(self, states: Mapping[str, SourceState], new: Collection[str]) -> dict[str, SourceState]:
        """The states with what is needed to count a source's passes once the recipe no longer has it."""
        noted = dict(states)
        dropped = [one for one in states.values() if one.name not in self._sources]
        groups = [set(one.names) for one in self._sharing(states)]
        for name, source in self._sources.items():
            sharing = set(states[name].shares_with)
            if self._recipe.max_passes:
                sharing -= self._sources.keys()
                sharing.update(*(names - {name} for names in groups if name in names))
            if name in new:
                sharing.update(one.name for one in dropped if _may_share(source, one))
            first_block = next(first_blocks(source))
            noted[name] = replace(states[name], first_block=first_block, shares_with=tuple(sorted(sharing)))
        return noted

    def check_each(self, run: RecipeRun, provisional: bool = False) -> None:
        """Refuses a run in which one source exceeds its limit.

        A `provisional` run may yet load a cursor that has had the samples which its filters leave out, so those count.
        """
        for name, most in self._recipe.max_passes.items():
            part = run.names.index(name)
            limit = run.supplies[part].passes.in_amounts.position_after(most)
            if provisional:
                *_, widest = narrowing.beneath(self._sources[name].view)
                whole = widest.population(Draw()).selections[0]
                if widest is not self._sources[name].view:
                    limit = math.ceil(most * (whole.costs(None).sums if run.timeline.packed else whole.counts).sum())
            amounts = run.amounts(part)
            if amounts[0] > limit and _gives_in_interrupted_round(run, name):
                with self._recipe.at("max_passes"):
                    raise SettingsError(
                        f"The source {name!r} would exceed max_passes={most:g} in the round under way, which ends at "
                        f"step {run.resumes_at * run.microsteps:,} whatever the edit. Raise max_passes until then."
                    )
            for period, before, after in zip(run.periods, amounts, amounts[1:], strict=False):
                if after > max(before, limit):
                    step = period.start + max(0, limit - before) * (period.end - period.start) // (after - before)
                    with self._recipe.at("max_passes"):
                        raise SettingsError(
                            f"The source {name!r} would exceed max_passes={most:g} at step {step * run.microsteps:,} "
                            f"of {run.length(0):,}. Lower its weight, shorten the run, or raise max_passes."
                        )

    def check_shared(self, run: RecipeRun) -> None:
        """Refuses a run in which several sources could together give one sample too often."""
        states = {one.name: one for one in run.origin.sources}
        groups = list(self._groups(states))
        whole = {name: _passes_of(run, states[name]) for name in {name for one in groups for name in one.names}}
        for names, removed in groups:
            passes = {
                name: (states[name].passes_in_wider_views,) * 2 if name in removed else whole[name] for name in names
            }
            most = min(self._recipe.max_passes.get(name, math.inf) for name in names)
            ends = [passes[name][1] for name in names if passes[name][1]]
            # Each source has an order of its own, so even parts of two passes may have the same sample.
            total = sum(map(math.ceil, ends)) if len(ends) > 1 else sum(ends)
            goes_on = any(passes[name][0] < passes[name][1] for name in names)
            if total > most and (goes_on or any(_gives_in_interrupted_round(run, one) for one in set(names) - removed)):
                with self._recipe.at("max_passes"):
                    raise SettingsError(self._too_often(names, removed, total, most))

    def _groups(self, states: Mapping[str, SourceState]) -> Iterator[Sharing]:
        """Names that count together: of listed sources with a common sample, and the dropped ones that may have it."""
        if not self._recipe.max_passes:
            return
        dropped = states.keys() - self._sources.keys()
        for listed, removed in [*sorted(self._sharing(states)), *(Sharing((name,)) for name in self._sources)]:
            names = dropped & set[str]().union(*(states[name].shares_with for name in listed))
            names.update(name for name in dropped if not set(listed).isdisjoint(states[name].shares_with))
            if len(listed) + len(names) > 1:
                yield Sharing((*listed, *sorted(names)), removed)

    def _too_often(self, names: Collection[str], removed: Collection[str], total: float, most: float) -> str:
        """The error's text for sources that exceed `max_passes` when they are counted together."""
        listing = f"{', '.join(map(repr, names)):.500}"
        count = f"Counted together, they could give a sample {math.ceil(total)} times, past max_passes={most:g}."
        if dropped := [name for name in names if name not in self._sources]:
            return (
                f"The sources {listing} are of the same stored data, and the run has already taken from "
                f"{dropped[0]!r}. {count} Go on under that name, or raise max_passes. If their samples differ, list "
                f"{dropped[0]!r} again with no weight, so that they can be compared."
            )
        if removed:
            return (
                f"The sources {listing} share samples, which {min(removed)!r} may have given before it was narrowed. "
                f"{count} Leave those out of the others too, or raise max_passes."
            )
        return (
            f"The sources {listing} share samples. {count} Make them disjoint with where, split or exclude, or raise "
            "max_passes."
        )


def _gives_in_interrupted_round(run: RecipeRun, name: str) -> bool:
    """Whether a source has samples in the rest of the round that the run's last edit had to let finish."""
    if not run.interrupted:
        return False
    names = list(dict(run.interrupted.round.counts))
    return name in names and bool(run.interrupted.in_last_leg()[names.index(name), 0])


def _passes_of(run: RecipeRun, state: SourceState) -> tuple[float, float]:
    """A source's passes at the step from which the run's phases apply, and at its end."""
    if state.name not in run.names:
        estimate = state.estimate(state.given, run.timeline.packed)["passes"]
        passes = max(estimate, sum(passes for _, passes in state.earlier))
        return passes, passes
    part = run.names.index(state.name)
    amounts = run.amounts(part)
    passes_before = run.supplies[part].passes.in_amounts.passes_before
    return passes_before(amounts[0]), passes_before(amounts[-1])


def _may_share(source: Source, dropped: SourceState) -> bool:
    """Whether a source may have samples of a dropped one, whose view a cursor knows only by its digest."""
    if any(was_taken_on(source._with(view), dropped) for view in _beneath(source.view)):
        return True
    if dropped.first_block not in first_blocks(source):
        return False
    if dropped.passes_in_wider_views:
        return True
    return not any(was_taken_on(source._with(view), dropped) for view in _other_sides(source.view))


def _beneath(view: View) -> Iterator[View]:
    """A view, and all from which it was made."""
    yield view
    for parent in view.parents:
        yield from _beneath(parent)


def _other_sides(view: View) -> Iterator[View]:
    """The other side of each split in a view, by itself and under the rules that follow."""
    if view.rule is None:
        return
    (parent,) = view.parents
    siblings = view.rule.siblings() if isinstance(view.rule, Filter) else ()
    made: list[tuple[View, Rule]] = [(parent, rule) for rule in siblings]
    for other in _other_sides(parent):
        yield other
        made.append((other, view.rule))
    for beneath, rule in made:
        try:
            yield View([beneath], rule)
        except SettingsError:  # That side has no samples.
            continue
