"""Planning the epochs of a source, and turning positions in them into cursors and back."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from streamshard.batching.options import BatchOptions
from streamshard.batching.packed import packing_of
from streamshard.batching.window import Window
from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints
from streamshard.loading.order_arguments import layout_arguments
from streamshard.loading.stream import Stream, Tally
from streamshard.order import cursor
from streamshard.order.cursor import Cursor, Position
from streamshard.order.epoch import Epoch
from streamshard.order.population import Population
from streamshard.order.settings import LENGTH, Layout, Leg, Settings
from streamshard.source.source import Identity, Source

Serve = Callable[[Window], Iterator[Any]]  # Makes a stream's items from a window of steps.


class Planner:
    """A source with its settings and layout. It holds no position: every question comes with one."""

    def __init__(self, source: Source, settings: Settings, layout: Layout) -> None:
        self.source, self.settings, self.layout = (
            source,
            replace(settings, order=settings.order or source.order),
            layout,
        )
        self._order_is_open = not settings.order  # Whether a cursor may bring another.
        self._seeks_blindly = self._order_is_open and source.order > 1
        self._versions: dict[tuple[int, ...], Source] = {}
        self._epochs: dict[tuple[Position, Layout], Epoch] = {}
        if settings.bucket or settings.pack:
            source.require_one_length("Packing" if settings.pack else "Bucketing")
        self.packing = None
        if settings.pack:
            self.packing = packing_of(settings.pack, source.fields, source.summary, source.length_field)
        self._refuse_long_samples(source.population())
        if not self._can_go_on(source.identity, ()):
            raise SettingsError(
                f"A cursor for these settings would exceed its limit of {cursor.MAX_TEXT:,} characters. Use fewer "
                "sources, or fewer different values in batch_size, and a buffer_size that a machine can have."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": {}}

    def start(self) -> Position:
        """Where a new run begins."""
        return Position()

    def after_epoch(self, position: Position) -> Position:
        """Where a run goes on once it has finished the epoch of this position."""
        return position.at_epoch(position.epoch + 1)

    def settings_at(self, position: Position) -> Settings:
        return replace(self.settings, order=position.order or self.settings.order)

    def check_seek(self, position: Position) -> None:
        """Warns once if a step is sought that may have been counted in an older order."""
        if self._seeks_blindly and position.step and not position.order:
            self._seeks_blindly = False
            warnings.warn(
                f"This dataset has order {self.settings.order} by default, and a step number does not say in which "
                f"order it was counted. Give the Dataset order={self.settings.order}, or order=1 if the run began on "
                "an earlier conversion. A cursor from state_dict() needs neither.",
                stacklevel=4,
            )

    def length(self, position: Position, rank: int) -> int:
        """A rank's steps in the whole epoch of this position."""
        return self.epoch(position).length(rank)

    def stream(
        self, position: Position, rank: int, stride: int, options: BatchOptions, serve: Serve, tally: Tally
    ) -> Stream[Any]:
        """Starts to load every `stride`th of a rank's steps, from this position to the end of its epoch."""
        epoch = self.epoch(position)
        steps = range(position.step, epoch.length(rank), stride)
        return Stream(self.source_at(position), epoch, rank, steps, options, serve, tally)

    def seeds(self, position: Position, rank: int, stride: int = 1) -> Iterator[int]:
        """The seed for the transforms of each step that `stream` loads."""
        return map(self.epoch(position).key_at, itertools.count(position.step, stride), itertools.repeat(rank))

    def warn_about_workers(self, position: Position, workers: int) -> None:
        """Warns if this many workers, which take a rank's steps in turn, would read the same blocks."""
        geometry = self.epoch(position).plan.geometry
        if geometry.lanes % workers and geometry.lanes * geometry.depth > 1:
            warnings.warn(
                f"{workers} workers do not divide this rank's {geometry.lanes} lanes, so several read the same blocks. "
                f"Use a count that divides {geometry.lanes}, or streamshard.Loader, which reads once with any count.",
                stacklevel=4,
            )

    def describe(self, position: Position) -> dict[str, str]:
        """In words, each thing that all ranks of a run must agree on."""

        def spelt(layout: Layout) -> str:
            return ", ".join(f"{name}={value}" for name, value in layout_arguments(layout, self.source).items())

        identity, settings = self.source.identity, dict(vars(self.settings_at(position)))
        earlier = [f"{leg.steps} steps with {spelt(leg.layout)}" for leg in position.legs if leg.layout != self.layout]
        place = ", after ".join([f"epoch {position.epoch}, step {position.step}", *earlier])
        if (data := self.source_at(position).identity.data) != identity.data:
            place += f", in the data before an append ({data.hex()})"
        return {
            "data": f"fingerprint {identity.data.hex()}",
            "view": identity.view.hex() or "none",
            "seed": str(settings.pop("seed")),
            "settings": ", ".join(f"{name}={value!r}" for name, value in settings.items()),
            "layout": spelt(self.layout),
            "position": place,
        }

    def source_at(self, position: Position) -> Source:
        return self.source if position.shards is None else self._versions[position.shards]

    def epoch(self, position: Position, layout: Layout | None = None) -> Epoch:
        settings = self.settings_at(position)
        key = replace(position, step=0, order=settings.order), layout or self.layout
        if key not in self._epochs:
            population = self.source_at(position).population(self.settings.seed, position.epoch)
            self._refuse_long_samples(population)
            epoch = Epoch(population, settings, position.epoch, key[1], position.legs)
            self._epochs = {**dict(list(self._epochs.items())[-1:]), key: epoch}
        return self._epochs[key]

    def ids(self, position: Position, step: int, rank: int) -> Ints:
        """One batch's ids. A step of an earlier leg has the ranks of that leg."""
        legs = position.at(step + 1).legs
        earlier = step < sum(leg.steps for leg in position.legs)
        epoch = self.epoch(replace(position, legs=legs[:-1]), legs[-1].layout) if earlier else self.epoch(position)
        if not 0 <= rank < epoch.layout.world_size:
            raise SettingsError(f"There is no rank {rank}: step {step} has {epoch.layout.world_size} ranks.")
        if not 0 <= step < epoch.length(rank):
            raise SettingsError(f"There is no step {step}: the epoch has {epoch.length(rank):,} steps.")
        return epoch.population.locate(epoch.ids(step, rank))[1]

    def state_at(self, position: Position) -> dict[str, str]:
        source = self.source_at(position)
        legs = position.all_legs(self.layout)
        settings = self.settings_at(position)
        return {"cursor": cursor.encode(Cursor(*source.identity_in(settings.order), settings, position.epoch, legs))}

    def position_of(self, state: Mapping[str, Any]) -> Position:
        if not isinstance(state, Mapping) or not isinstance(text := state.get("cursor"), str):
            raise CursorMismatchError('A state must be the dict that state_dict() returned: {"cursor": "<text>"}.')
        taken = cursor.decode(text)
        # The same samples may lie in another number of shards.
        current = taken.data == self.source.identity.data or not self.source.has_version(taken.shards)
        source = self.source if current else self._version(taken)
        order = taken.settings.order
        problems = cursor.differences(taken.settings, replace(self.settings, order=order))
        if order != self.settings.order and not self._order_is_open:
            asked = "order=1" if self.settings.order == 1 else "order=2, or a setting or view that only order 2 has"
            problems.append(f"its order is {order}, but this Dataset has {asked}")
        if taken.data != source.identity.data:
            problems.append(
                f"it was taken on other data (fingerprint {taken.data.hex()}, now {source.identity.data.hex()})"
            )
        elif taken.view != source.identity_in(order).view:
            problems.append("it was taken with another view of the data")
        if problems:
            raise CursorMismatchError(f"The cursor does not belong to this run: {'; '.join(problems)}.")
        # An epoch that had not begun before an append has the new samples.
        position = replace(
            taken.position_in(self.layout), shards=None if current or not taken.legs else taken.shards, order=order
        )
        if not self._can_go_on(source.identity, position.legs):
            last = taken.legs[-1].layout
            raise CursorMismatchError(
                f"This epoch has had {len(taken.legs)} layouts, and a cursor cannot hold another. Finish it with the "
                f"last one, which has world_size={last.world_size} and the batch and buffer sizes that "
                "`streamshard cursor` shows. The next epoch is free to change again."
            )
        if taken.legs:
            epoch = self.epoch(position)
            if position.step > (steps := epoch.first_step + epoch.plan.steps * self.layout.turns):
                raise CursorMismatchError(f"The cursor is damaged: it is at step {position.step:,} of {steps:,}.")
        return position

    def _can_go_on(self, identity: Identity, legs: tuple[Leg, ...]) -> bool:
        """Whether every cursor that this layout writes after these legs can be loaded."""
        return cursor.can_be_loaded(Cursor(*identity, self.settings, 2**32, (*legs, Leg(self.layout, 2**61))))

    def _refuse_long_samples(self, population: Population) -> None:
        if not ((budget := self.layout.budget) and (found := population.oversized(budget))):
            return
        (name, most, multiple), size = found
        padded, largest = " with its padding" * (multiple > 1), most - most % multiple
        if name == LENGTH:
            raise SettingsError(
                f"The longest sample has length {size:,}{padded}, more than max_tokens={most:,}. Raise max_tokens, or "
                f'leave such samples out with source.where("_length", "<=", {largest}), or cut them with '
                f"source.truncate({largest})."
            )
        raise SettingsError(
            f"A sample has {size:,} in {name!r}{padded}, more than its budget of {most:,}. Raise that budget, or "
            f'leave such samples out with source.where("{name}", "<=", {largest}).'
        )

    def _version(self, taken: Cursor) -> Source:
        """The source as it was before an append. The digest of the cursor's view shows how its weights were meant."""
        shards, view, order = taken.shards, taken.view, taken.settings.order
        if shards not in self._versions or self._versions[shards].identity_in(order).view != view:
            try:
                source = self.source.version(shards, by_sample=True)
                if source.identity_in(order).view != view:
                    source = self.source.version(shards, by_sample=False)
            except SettingsError as error:
                reason = "The cursor is from before an append, and this view does not apply to the samples of then."
                raise CursorMismatchError(f"{reason} {error}") from None
            if source.identity_in(order).view != view:
                return source
            self._versions[shards] = source
        return self._versions[shards]
