"""What a recipe and a Dataset's arguments come to, before any cursor is known."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.loading import replaced_fields
from streamshard.loading.budgets import refuse_bucketing_without_lengths, refuse_long_samples
from streamshard.loading.order_arguments import OrderArguments
from streamshard.loading.pack_whole import is_packed_whole, refuse_long_chats, refuse_rowless_samples
from streamshard.loading.recipe_identity import identity_of, views_of, was_taken_on
from streamshard.loading.recipe_passes import PassLimits
from streamshard.order import cursor
from streamshard.order.id_set import Bools
from streamshard.order.recipes import cursor as recipe_cursor
from streamshard.order.recipes import edits, ending
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.slots import Round
from streamshard.order.recipes.state import MAX_LEFTOVERS, EndedRound, Origin, RecipeCursor, SourceState, ended_rounds
from streamshard.order.recipes.supply import Supply
from streamshard.order.recipes.timeline import PhasePlan, Timeline
from streamshard.order.recipes.whole import stretches_of
from streamshard.order.selection import Selection
from streamshard.source.mixing import weights_by_name
from streamshard.source.phase import MAX_STEPS
from streamshard.source.recipe import Recipe
from streamshard.source.source import Source
from streamshard.source.views import narrowing

_FIRST_RECORDS = 8  # All sources that have not been narrowed share the room of so many.


class RecipePlan:
    """A recipe's phases with every default filled in, and its sources in order of name. It makes a run from an origin.

    `first_length_only` is as in a `Position`.
    """

    def __init__(
        self, recipe: Recipe, source: Source, arguments: OrderArguments, first_length_only: tuple[int, ...] = ()
    ) -> None:
        self.recipe = recipe
        self.names = sorted(recipe.names)
        self.source = source.cutting_first_length(first_length_only)
        self.sources = {
            name: recipe.sources[name].cutting_first_length() if part in first_length_only else recipe.sources[name]
            for part, name in enumerate(self.names)
        }
        self.population = self.source.population()
        self.pack_whole = arguments.pack_whole
        self._refuse_samples = refuse_rowless_samples if arguments.collated_rows else refuse_long_chats
        tokens = self.population.each(lambda one: int(one.costs(None).sums.sum()), self.population.selections)
        self.fresh = {
            name: SourceState(name, *identity_of(one), len(one), own)
            for (name, one), own in zip(self.sources.items(), tokens, strict=True)
        }
        self.phases = list(self._plan_phases(arguments))
        if recipe.by == "tokens" or any(phase.settings.bucket for phase in self.phases):
            source.require_one_length("A recipe by tokens" if recipe.by == "tokens" else "Bucketing")
        phases = [vars(one) | {"weights": one.weights.tolist()} for one in self.phases]
        self.digest = _digest_of((phases, recipe.by, self.fresh))
        self.weights_digest = _digest_of((list(map(self._weights_of, range(len(phases)))), recipe.by))
        self.limits = PassLimits(recipe, self.sources)
        latest = zip(self.names, self.population.selections, strict=True)
        self._versions = {(name, self.fresh[name].shards): selection for name, selection in latest}
        self._runs: dict[Origin, RecipeRun] = {}
        self._layers: dict[str, edits.Layers] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runs": {}, "_layers": {}}

    def _plan_phases(self, arguments: OrderArguments) -> Iterator[PhasePlan]:
        """Yields each phase with its shares, settings and layout. What it leaves out is as in the phase before."""
        sizes = [one.tokens if self.recipe.by == "tokens" else one.samples for one in self.fresh.values()]
        weights = np.array(sizes, np.float64)
        kinds = set()
        for number, phase in enumerate(self.recipe.phases):
            with self.recipe.at("phases", number):
                arguments = arguments.in_phase(phase)
                settings, layout = arguments.resolve(self.source)
                if settings.order == 1 or not settings.shuffle or settings.tail != "even":
                    raise SettingsError("A recipe goes with none of order=1, shuffle=False and tail.")
                kinds.add((bool(settings.pack), arguments.batched))
                if len(kinds) > 1:
                    raise SettingsError("If one phase of a recipe is packed or batched, all must be, from the first.")
                refuse_long_samples(self.population, layout)
                weights = weights if phase.weights is None else weights_by_name(phase.weights, self.names)
                for name, one in self.fresh.items():
                    if not one.tokens and (settings.pack or self.recipe.by == "tokens"):
                        raise SettingsError(f"The source {name!r} is empty: it has no tokens. Leave it out.")
            shares = weights / np.cumsum(weights)[-1]
            # Whether a source is packed whole belongs to its own state.
            settings = replace(settings, order=2, pack_whole=False)
            yield PhasePlan(phase.steps or 0, int(phase.tokens or 0), shares, phase.ramp, settings, layout)

    def _weights_of(self, number: int) -> tuple[Any, ...]:
        """What the user said of a phase's shares and of when they end. The end of the run changes no share."""
        given = self.recipe.phases[number].weights
        phase = self.phases[number]
        shares = [(name, share) for name, share in zip(self.names, phase.weights.tolist(), strict=True) if share]
        length = (phase.steps, phase.tokens) if number + 1 < len(self.phases) else None
        return [name for name, _ in shares] if given is None else shares, phase.ramp, length

    def written_weights(self, number: int) -> bytes:
        """A digest of what the recipe says of one phase's shares."""
        phase = self.phases[number]
        shares = {name: share for name, share in zip(self.names, phase.weights.tolist(), strict=True) if share}
        by_size = all(one.weights is None for one in self.recipe.phases[: number + 1])
        return _digest_of((list(shares) if by_size else shares, phase.ramp, self.recipe.by))

    def with_new_sources(self, origin: Origin) -> Origin:
        """The origin with a state for each source that it does not know yet."""
        states = {one.name: one for one in origin.sources}
        new = {name: self._first_state(part) for part, name in enumerate(self.names) if name not in states}
        states = self.limits.noted(states | new, new)
        for name, record in self._first_records.items():
            (replacements,) = replaced_fields.counts_in(self.sources[name].view)
            left_out = states[name].left_out if states[name].prior else record
            states[name] = replace(states[name], left_out=left_out, replacements=replacements)
        return replace(origin, sources=tuple(states[name] for name in sorted(states)))

    @functools.cached_property
    def _first_records(self) -> dict[str, bytes]:
        """The ids that each source's list leaves out, if they are few, so that the list may grow later."""
        records = {}
        room = _FIRST_RECORDS * narrowing.FIRST_ROOM
        for name, source in self.sources.items():
            records[name] = narrowing.record_of(source.view, (), min(room, narrowing.FIRST_ROOM), lists_only=True)
            room -= len(records[name])
        return records

    def _first_state(self, part: int) -> SourceState:
        """The state of a source that has given nothing yet, with its row width if it is packed whole."""
        state = self.fresh[self.names[part]]
        width = next((phase for phase in self.phases if phase.weights[part]), self.phases[0]).settings.pack
        if not (width and is_packed_whole(self.source, part, width, self.pack_whole)):
            return state
        return replace(state, width=width, room=stretches_of(self.population.selections[part], width).room)

    def run(self, origin: Origin) -> RecipeRun:
        """The run from this origin to the recipe's end. The latest few are cached."""
        if origin not in self._runs:
            states = {one.name: one for one in origin.sources}
            whole = [part for part, name in enumerate(self.names) if states[name].width]
            timeline = Timeline(
                self.population, self.phases, self.recipe.by, origin.history, whole, origin.steering, self.names
            )
            for number, phase in enumerate(self.phases):
                with self.recipe.at("phases", number):
                    start, end = timeline.bounds[number : number + 2]
                    if end * phase.layout.microsteps > MAX_STEPS or (phase.ramp > end - start and not origin.history):
                        raise SettingsError(
                            f"Its {end - start:,} steps are fewer than its ramp, or end past {MAX_STEPS:,}."
                        )
            supplies = [self.supply(states[name]) for name in self.names]
            numbers = [self.recipe.names.index(name) for name in self.names]
            self._runs = {
                **dict(list(self._runs.items())[-2:]),
                origin: RecipeRun(timeline, self.names, supplies, origin, numbers),
            }
        return self._runs[origin]

    def supply(self, state: SourceState) -> Supply:
        """The samples that a source in this state has yet to give, in their order."""
        source = self.sources[state.name]
        built = self._layers.setdefault(state.name, [])
        if not state.wider and was_taken_on(source, state):
            views = [self.versions(state.name)]
        else:
            found = views_of(source, state)
            assert found
            views = [_versions_of(one, then.shards) for one, then in zip(found, (*state.wider, state), strict=True)]
        return edits.supply_of(state, views, self.phases[0].settings, built, self.replanned)

    def ended_round(self, round: Round, states: Sequence[SourceState]) -> EndedRound:
        """Works out what a round of pools has delivered, from the states of its sources at its start."""
        delivered = ending.delivered_in(round, states, self.supply, self.phases[0].settings, self.population.each)
        return EndedRound(round, tuple(states), ending.checksum_of(delivered), delivered)

    def replanned(self, ended: EndedRound) -> dict[str, Bools]:
        """Marks what a cursor's ended round had delivered. Refuses if the recipe no longer has what that takes."""
        if ended.delivered:
            return ended.delivered
        need = f"An append ended a round at step {ended.round.reached:,}, and to tell what it left, the cursor needs"
        for then in ended.sources:
            if then.name not in self.names:
                raise CursorMismatchError(f"{need} the source {then.name!r}. Keep that listed, with no weight.")
            if not views_of(self.sources[then.name], then):
                raise CursorMismatchError(f"{need} the view that {then.name!r} had then. {narrowing.ADVICE}.")
        replaced_fields.check_legs(self.source.view, ended.round.legs)
        for earlier in ended_rounds(ended.sources):  # From the oldest on, as nested calls could overflow the stack.
            self.replanned(earlier)
        again = self.ended_round(ended.round, ended.sources)
        if again.checksum != ended.checksum:
            raise CursorMismatchError(f"{need} to plan it again, but it came out differently. The cursor is damaged.")
        ended.delivered.update(again.delivered)
        return ended.delivered

    def versions(self, name: str) -> edits.Versions:
        """A function that gives a source's samples as they were when it had so many shards."""

        def version(shards: int) -> Selection:
            if (name, shards) not in self._versions:
                self._versions[name, shards] = self.sources[name].version((shards,)).population().selections[0]
            return self._versions[name, shards]

        return version

    def cursor(self, run: RecipeRun, step: int) -> RecipeCursor:
        """The cursor at this step of a run, with the digests of this recipe and of its weights."""
        return replace(run.cursor(step, self.digest), weights=self.weights_digest)

    def refuse_wrong_batches(self, run: RecipeRun) -> None:
        """Refuses a run that would cut a chat or a sample for `collate`, or bucket without lengths."""
        for part, number in run.whole_phases:
            with self.recipe.at("phases", number):
                width = self.phases[number].settings.pack
                self._refuse_samples(self.source.view.parts[part], self.population.selections[part], width)
        if run.origin.revision:
            for phase in self.phases:
                refuse_bucketing_without_lengths(self.source, phase.settings, phase.layout)

    def check_limits(self, run: RecipeRun, provisional: bool = False) -> None:
        """Refuses a run that would exceed `max_passes`, or write a cursor that cannot be loaded.

        A `provisional` run may yet give way to a cursor's, as `PassLimits.check_each` allows for.
        """
        self.limits.check_each(run, provisional)
        self.limits.check_shared(run)
        now = self.cursor(run, run.first_step)
        changes = max(map(len, run.repackings))
        states = now.origin.sources
        deepest = max(max(len(one.leftovers), len(one.insertions), len(one.repackings) + changes) for one in states)
        # A later round adds a few bytes for each source, and for each change of its width.
        later = 16 * (len(self.names) + sum(map(len, run.repackings)))
        too_long = len(recipe_cursor.encode(now)) + later > cursor.MAX_TEXT - 1024
        most_legs = max(len(now.round.legs), *(len(one.wider) for one in states))
        if too_long or max(deepest, len(ended_rounds(states))) > MAX_LEFTOVERS or most_legs > cursor.MAX_LEGS:
            raise CursorMismatchError(
                "A cursor cannot hold this many sources and unfinished edits. Go on with the recipe and the layout of "
                "the last run for a while, and then edit again. If samples have been appended, load an earlier cursor."
            )


def _versions_of(source: Source, shards: int) -> edits.Versions:
    """Gives the samples of a source that a cursor knows with so many shards, as they were then or earlier."""
    return functools.cache(lambda own: (source if own == shards else source.version((own,))).population().selections[0])


def _digest_of(facts: object) -> bytes:
    return hashlib.sha256(repr(facts).encode()).digest()[:4]
