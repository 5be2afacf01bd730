"""Planning the epochs of a source, and turning positions in them into cursors and back."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from streamshard.batching.options import BatchOptions, Packing
from streamshard.batching.packed import packing_of
from streamshard.batching.window import Window
from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints
from streamshard.loading.stream import Stream, Tally
from streamshard.order import cursor
from streamshard.order.cursor import Cursor, Position
from streamshard.order.epoch import Epoch
from streamshard.order.population import Population
from streamshard.order.settings import Budget, Layout, Leg, Settings
from streamshard.source.source import Identity, Source

Serve = Callable[[Window], Iterator[Any]]  # Makes a stream's items from a window of steps.
_LOW_FILL = 0.8


class Planner:
    """A source with its settings and layout. It holds no position: every question comes with one."""

    def __init__(self, source: Source, settings: Settings, layout: Layout) -> None:
        self.source, self.settings, self.layout = source, settings, layout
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

    def warn_about_waste(self) -> None:
        if self.settings.bucket and self.source.length_field is None and any(f.ragged for f in self.source.fields):
            warnings.warn("Every sample has length 1. Name the length field when writing: --length.", stacklevel=3)
        if self.packing and any(
            one and one.eos is None for one in (p.manifest.tokenizer for p in self.source.view.parts)
        ):
            reason = (
                "The data was tokenized with no end token, so nothing in a packed row's tokens marks a sample's end."
            )
            warnings.warn(f"{reason} Convert with --eos.", stacklevel=3)
        if self.packing and self.settings.pack_whole:
            self._warn_about_cut_samples(self.packing)
        if not (budget := self.layout.budget) or budget.max_rows:
            return
        plan = self.epoch(self.start()).plan
        room = plan.steps * self.layout.virtual_ranks * budget.max_tokens
        if plan.geometry.pools > 1 and (fill := plan.tape.running_costs(None).costs[-1] / room) < _LOW_FILL:
            advice = "A larger buffer_size helps, as does a max_tokens that holds several of the longest samples."
            warnings.warn(f"Batches will fill only {fill:.0%} of max_tokens. {advice}", stacklevel=3)

    def _warn_about_cut_samples(self, packing: Packing) -> None:
        field = next(one for one in self.source.fields if one.name == packing.names[0])
        if self.source.summary.fields[field.path].largest[0] <= packing.width:
            return
        if (longest := self.source.population().extremes(Budget(packing.width, 0))[1]) > packing.width:
            warnings.warn(
                f"pack_whole must cut samples that are longer than a row of {packing.width:,}, and the longest has "
                f"{longest:,} tokens. A piece may then lack its prompt, or have nothing to learn. Raise pack, or leave "
                f'such samples out with source.where("_length", "<=", {packing.width}).',
                stacklevel=4,
            )

    def start(self) -> Position:
        """Where a new run begins."""
        return Position()

    def after_epoch(self, position: Position) -> Position:
        """Where a run goes on once it has finished the epoch of this position."""
        return position.at_epoch(position.epoch + 1)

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
        identity, settings = self.source.identity, dict(vars(self.settings))
        earlier = [
            f"{leg.steps} steps with {_describe(leg.layout)}" for leg in position.legs if leg.layout != self.layout
        ]
        place = ", after ".join([f"epoch {position.epoch}, step {position.step}", *earlier])
        if (data := self.source_at(position).identity.data) != identity.data:
            place += f", in the data before an append ({data.hex()})"
        return {
            "data": f"fingerprint {identity.data.hex()}",
            "view": identity.view.hex() or "none",
            "seed": str(settings.pop("seed")),
            "settings": ", ".join(f"{name}={value!r}" for name, value in settings.items()),
            "layout": _describe(self.layout),
            "position": place,
        }

    def source_at(self, position: Position) -> Source:
        return self.source if position.shards is None else self._versions[position.shards]

    def epoch(self, position: Position, layout: Layout | None = None) -> Epoch:
        key = replace(position, step=0), layout or self.layout
        if key not in self._epochs:
            population = self.source_at(position).population(self.settings.seed, position.epoch)
            self._refuse_long_samples(population)
            epoch = Epoch(population, self.settings, position.epoch, key[1], position.legs)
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
        return {"cursor": cursor.encode(Cursor(*source.identity, self.settings, position.epoch, legs))}

    def position_of(self, state: Mapping[str, Any]) -> Position:
        if not isinstance(state, Mapping) or not isinstance(text := state.get("cursor"), str):
            raise CursorMismatchError('A state must be the dict that state_dict() returned: {"cursor": "<text>"}.')
        taken = cursor.decode(text)
        # The same samples may lie in another number of shards.
        current = taken.data == self.source.identity.data or not self.source.has_version(taken.shards)
        source = self.source if current else self._version(taken.shards, taken.view)
        problems = cursor.differences(taken.settings, self.settings)
        if taken.data != source.identity.data:
            problems.append(
                f"it was taken on other data (fingerprint {taken.data.hex()}, now {source.identity.data.hex()})"
            )
        elif taken.view != source.identity.view:
            problems.append("it was taken with another view of the data")
        if problems:
            raise CursorMismatchError(f"The cursor does not belong to this run: {'; '.join(problems)}.")
        # An epoch that had not begun before an append has the new samples.
        position = replace(taken.position_in(self.layout), shards=None if current or not taken.legs else taken.shards)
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
        if (budget := self.layout.budget) and (longest := population.extremes(budget)[1]) > budget.max_tokens:
            raise SettingsError(
                f"The longest sample has length {longest:,}, more than max_tokens={budget.max_tokens:,}. Raise "
                f'max_tokens, or leave such samples out with source.where("_length", "<=", {budget.max_tokens}).'
            )

    def _version(self, shards: tuple[int, ...], view: bytes) -> Source:
        """The source as it was before an append. The digest of the cursor's view shows how its weights were meant."""
        if shards not in self._versions or self._versions[shards].identity.view != view:
            try:
                source = self.source.version(shards, by_sample=True)
                if source.identity.view != view:
                    source = self.source.version(shards, by_sample=False)
            except SettingsError as error:
                reason = "The cursor is from before an append, and this view does not apply to the samples of then."
                raise CursorMismatchError(f"{reason} {error}") from None
            if source.identity.view != view:
                return source
            self._versions[shards] = source
        return self._versions[shards]


def _describe(layout: Layout) -> str:
    sizes = layout.batch_sizes
    values = {
        "world_size": layout.world_size,
        "virtual_ranks": layout.virtual_ranks if layout.turns > 1 else 0,
        "batch_size": list(sizes) if len(set(sizes)) > 1 else sizes[0],
        "max_tokens": layout.max_tokens,
        "buffer_size": layout.buffer_size,
    }
    return ", ".join(f"{name}={value}" for name, value in values.items() if value)
