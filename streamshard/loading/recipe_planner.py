"""Planning a recipe's run, and turning positions in it into cursors and back."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.loading.order_arguments import OrderArguments, describe_layout
from streamshard.loading.planner import Planner, cursor_text
from streamshard.loading.recipe_identity import views_of
from streamshard.loading.recipe_plan import RecipePlan
from streamshard.loading.recipe_resuming import resume, steer
from streamshard.order import cursor
from streamshard.order.cursor import Position
from streamshard.order.geometry import SMALLEST_DEFAULT_BUFFER
from streamshard.order.large_blocks import check_buffer
from streamshard.order.recipes import cursor as recipe_cursor
from streamshard.order.recipes.run import RecipeRun
from streamshard.order.recipes.state import Origin, SourceState
from streamshard.order.recipes.timeline import Steering
from streamshard.order.settings import Measure
from streamshard.source.mixing import weights_by_name
from streamshard.source.recipe import Recipe
from streamshard.source.shelf import Shelf, Shelves
from streamshard.source.source import Source

_SHELVED_BUFFERS = 1.5  # With two loads of an eighth of a round each, this is less than two whole rounds.
_MOST_EDGE_BYTES = 8 << 20  # A shelf also has room for two blocks of each source, where a round's rows end.


class RecipePlanner(Planner):
    """The whole run is one epoch, at whose end a position stays."""

    has_epochs = False

    def __init__(self, recipe: Recipe, source: Source, arguments: OrderArguments) -> None:
        plan = RecipePlan(recipe, source, arguments)
        self.recipe = recipe
        self.names = plan.names
        self.phases = plan.phases
        super().__init__(
            source, plan.phases[0].settings, plan.phases[0].layout, plan.pack_whole, arguments.collated_rows
        )
        self._arguments = arguments
        self._plans: dict[tuple[int, ...], RecipePlan] = {(): plan}
        self._beginning = plan.with_new_sources(Origin())
        plan.check_limits(plan.run(self._beginning), provisional=True)
        self._checked: Origin | None = None
        if self.settings.shuffle:
            check_buffer(source.population(), self.layout.buffer_size or SMALLEST_DEFAULT_BUFFER)

    def measures(self) -> set[Measure]:
        return {None, *(phase.layout.budget for phase in self.phases)}

    def source_at(self, position: Position) -> Source:
        return self._plan_at(position).source

    def epoch(self, position: Position) -> RecipeRun:
        run = self._run(position)
        self._plan_at(position).refuse_wrong_batches(run)
        if not run.origin.step and run.origin is not self._checked:
            self._plan_at(position).limits.check_each(run)
            self._checked = run.origin
        return run

    def check_seek(self, position: Position) -> None:
        if position.step < (first := self._run(position).first_step):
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
        parts, ids = run.population.locate(run.ids(step, rank))
        return parts.tolist(), ids.tolist()

    def part_of(self, source: str | int | None) -> int:
        in_range = isinstance(source, int | np.integer) and 0 <= source < len(self.names)
        return super().part_of(self.recipe.names[source] if in_range else source)  # type: ignore[index]

    def steps_of(self, position: Position, part: int, sample: int) -> list[tuple[int, int]]:
        return self.epoch(position).steps_of(part, sample)

    def came_before_edit(self, position: Position, part: int, sample: int) -> bool:
        """Whether any of a sample was delivered before the run's last edit, of which `steps_of` knows nothing."""
        return self._run(position).came_before_origin(part, sample)

    def consumed(self, position: Position) -> dict[str, dict[str, float]]:
        """What each source has given up to a position."""
        report = self._run(position).consumed(position.step)
        return {name: report[name] for name in self.recipe.names} | report

    def with_weights(self, position: Position, weights: Mapping[str, float]) -> tuple[Position, int]:
        """The same position in a run that has these weights until the end of the phase, and their first step."""
        plan = self._plan_at(position)
        given = weights_by_name(weights, self.names)
        taken = plan.cursor(self._run(position), position.step)
        origin, step = steer(plan, taken, given / np.cumsum(given)[-1])
        steered = replace(position, step=step, origin=origin)
        run = self.epoch(steered)
        plan.check_limits(run)
        return steered, min(max(step, run.resumes_at * run.microsteps), run.length(0))

    def shelf(self, position: Position, lanes: int, shelves: Shelves) -> Shelf:
        population = self._plan_at(position).population
        key = position.first_length_only
        shelf = shelves.get(key) if position.steering else None
        shelves[key] = shelf = shelf or Shelf(population, loads=2 * lanes)
        if position.steering:
            buffers = _SHELVED_BUFFERS * (self.layout.buffer_size or SMALLEST_DEFAULT_BUFFER)
            blocks = min(2 * len(self.names) * population.block_bytes, _MOST_EDGE_BYTES)
            shelf.keep_blocks(lanes * (int(buffers) + blocks))
        return shelf

    def describe(self, position: Position) -> dict[str, str]:
        state = hashlib.sha256(self.state_at(position)["cursor"].encode()).hexdigest()[:8]
        return {
            "data": f"fingerprint {self.source.identity.data.hex()}",
            "seed": str(self.settings.seed),
            "layout": describe_layout(self.layout, self.source),
            "recipe": self._plan_at(position).digest.hex(),
            "weights": _as_set(position.steering),
            "position": f"step {position.step}, state {state}",
        }

    def state_at(self, position: Position) -> dict[str, str]:
        return {"cursor": recipe_cursor.encode(self._plan_at(position).cursor(self._run(position), position.step))}

    def position_of(self, state: Mapping[str, Any]) -> Position:
        if not (text := cursor_text(state)).startswith(cursor.RECIPE_PREFIXES):
            cursor.decode(text)
            raise CursorMismatchError("The cursor was taken on a dataset's epochs, and this run is a recipe.")
        taken = recipe_cursor.decode(text)
        parts = tuple(self.names.index(one.name) for one in taken.origin.sources if self._cut_first_length(one))
        origin, step = resume(self._plan_at(Position(first_length_only=parts)), taken)
        return Position(step=step, origin=origin, first_length_only=parts)

    def _cut_first_length(self, then: SourceState) -> bool:
        """Whether a cursor knows one of the recipe's sources as truncating no length but its first."""
        if (source := self.recipe.sources.get(then.name)) is None:
            return False
        other = source.cutting_first_length()
        return other is not source and views_of(other, then) is not None

    def _plan_at(self, position: Position) -> RecipePlan:
        """The recipe's plan for the way in which this position's sources are truncated. It is made once."""
        parts = position.first_length_only
        if parts not in self._plans:
            self._plans[parts] = RecipePlan(self.recipe, self.source, self._arguments, parts)
        return self._plans[parts]

    def _run(self, position: Position) -> RecipeRun:
        """The run that a position lies in, which begins at the recipe's last edit."""
        return self._plan_at(position).run(position.origin or self._beginning)


def _as_set(steering: Steering | None) -> str:
    """The weights from `set_weights` as text, or "the recipe's" if there are none."""
    if steering is None:
        return "the recipe's"
    return "set to " + ", ".join(f"{name} {share:.4%}" for name, share in steering.weights)
