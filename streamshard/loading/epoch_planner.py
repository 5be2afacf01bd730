"""Planning the epochs of a source, and turning positions in them into cursors and back."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.frameworks import WORKERS_KEEP_THEIR_LAYOUT
from streamshard.loading import replaced_fields
from streamshard.loading.budgets import advice_on_fill, refuse_bucketing_without_lengths, refuse_long_samples
from streamshard.loading.order_arguments import describe_layout
from streamshard.loading.pack_whole import is_packed_whole, refuse_long_chats, refuse_rowless_samples
from streamshard.loading.planner import Planner, cursor_text
from streamshard.order import cursor
from streamshard.order.cursor import Cursor, KnownView, Position
from streamshard.order.epoch import Epoch
from streamshard.order.population import Population
from streamshard.order.settings import NEWEST_ORDER, Layout, Leg, Settings, narrowed_after
from streamshard.source.source import Identity, Source
from streamshard.source.views import narrowing
from streamshard.source.views.view import Draw, View

_VIEW_BYTES = 12  # In a cursor, the digest of a view is this long. That of a sampler's batches follows it.
_SAVE_AGAIN = (
    "Before you change a list or a mix's source, load a cursor of release 0.2.0 or earlier into its own view and save "
    "it again"
)


class EpochPlanner(Planner):
    """Goes through a source epoch after epoch."""

    has_epochs = True

    def __init__(self, source: Source, settings: Settings, layout: Layout, collated_rows: bool = False) -> None:
        super().__init__(source, _with_defaults(settings, source), layout, settings.pack_whole, collated_rows)
        self._asked_order = settings.order
        self._versions: dict[tuple[tuple[int, ...] | None, tuple[int, ...]], Source] = {(None, ()): source}
        self._epochs: dict[tuple[Position, Leg], Epoch] = {}
        self._records: dict[tuple[Source, tuple[KnownView, ...] | None], bytes] = {}
        refuse_long_samples(source.population(), self.layout)
        if not self._can_go_on(source.identity, Position()):
            raise SettingsError(
                f"A cursor for these settings would exceed its limit of {cursor.MAX_TEXT:,} characters. Use fewer "
                "sources, or fewer different values in batch_size, and a buffer_size that a machine can have."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": {}}

    def settings_at(self, position: Position) -> Settings:
        """The settings of the cursor that a position came from, or else those of a new run."""
        return position.settings or self.settings

    def advice(self) -> Iterator[str]:
        yield from super().advice()
        if not (budget := self.layout.budget) or budget.max_rows or budget.limits:
            return
        if self.source.length_field is None:
            return
        yield from advice_on_fill(self.epoch(self.start()).plan, self.layout)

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
        identity = self.source.identity
        settings = dict(vars(self.settings_at(position)))
        earlier = [
            f"{leg.steps} steps with {describe_layout(leg.layout, self.source)}"
            for leg in position.legs
            if leg.layout != self.layout or leg.narrowings
        ]
        place = ", after ".join([f"epoch {position.epoch}, step {position.step}", *earlier])
        if (data := self.source_at(position).identity.data) != identity.data:
            place += f", in the data before an append ({data.hex()})"
        return {
            "data": f"fingerprint {identity.data.hex()}",
            "view": (identity.view + self._batches_digest(position)).hex() or "none",
            "seed": str(settings.pop("seed")),
            "settings": ", ".join(f"{name}={value!r}" for name, value in settings.items()),
            "layout": describe_layout(self.layout, self.source),
            "position": place,
        }

    def _batches_digest(self, position: Position) -> bytes:
        """The digest of the batches that a sampler has drawn for this epoch, or nothing without such a sampler."""
        if not self.source.view.has_batches:
            return b""
        if position.step:
            population = self.epoch(position).population
        else:  # This draw is not kept, since the sampler may yet learn something before the epoch begins.
            draw = Draw(self.settings_at(position).seed, position.epoch)
            population = self.source_at(position).view.population_now(draw)
        assert population.batches
        return population.batches.digest

    def source_at(self, position: Position) -> Source:
        return self._versions[position.shards, position.first_length_only]

    def epoch(self, position: Position, last: Leg | None = None) -> Epoch:
        """The plan of a position's epoch. With `last`, it is as it was when that leg followed the position's legs."""
        settings = self.settings_at(position)
        last = replace(last or Leg(self.layout, 0), steps=0)
        key = replace(position, step=0, settings=settings), last
        if key not in self._epochs:
            source = self.source_at(position)
            populations = self._populations(position)
            population = populations[0]
            refuse_long_samples(population, self.layout)
            for part, portion in enumerate(population.portions if self.collated_rows else ()):
                if portion.size:
                    refuse_rowless_samples(source.view.parts[part], population.selections[part], settings.pack)
            if settings.revision:
                refuse_bucketing_without_lengths(source, settings, self.layout)
                for part, portion in enumerate(population.portions):
                    if portion.size and settings.packs_whole(part):
                        refuse_long_chats(source.view.parts[part], population.selections[part], settings.pack)
            earlier = [populations[leg.narrowings] for leg in position.legs]
            epoch = Epoch(
                populations[last.narrowings], settings, position.epoch, last.layout, position.legs, earlier=earlier
            )
            self._epochs = {**dict(list(self._epochs.items())[-1:]), key: epoch}
        return self._epochs[key]

    def _populations(self, position: Position) -> list[Population]:
        """The population of a position's epoch in this run's view, and then in each wider one that it had before."""
        settings = self.settings_at(position)
        view = self.source_at(position).view
        wider = _found_beneath(view, position.wider or (), settings.order)
        return [one.population_now(Draw(settings.seed, position.epoch)) for one in [view, *reversed(wider)]]

    def epoch_at(self, position: Position, step: int) -> Epoch:
        """The epoch as it was planned in the leg that the step belongs to."""
        if step >= sum(leg.steps for leg in position.legs):
            return self.epoch(position)
        *earlier, own = position.at(step + 1).legs
        return self.epoch(replace(position, legs=tuple(earlier)), own)

    def ids(self, position: Position, step: int, rank: int) -> tuple[list[int], list[int]]:
        """The stored dataset and id of each sample in one batch. A step of an earlier leg has that leg's ranks."""
        epoch = self.epoch_at(position, step)
        if not 0 <= rank < epoch.layout.world_size:
            raise SettingsError(f"There is no rank {rank}: step {step} has {epoch.layout.world_size} ranks.")
        if not 0 <= step < epoch.length(rank):
            raise SettingsError(f"There is no step {step}: the epoch has {epoch.length(rank):,} steps.")
        parts, ids = epoch.locate(epoch.ids(step, rank))
        return parts.tolist(), ids.tolist()

    def steps_of(self, position: Position, part: int, sample: int) -> list[tuple[int, int]]:
        found = list[tuple[int, int]]()
        end = 0
        for number, leg in enumerate([*position.legs, Leg(self.layout, 2**62)]):
            epoch = self.epoch(replace(position, legs=position.legs[:number]), leg)
            end = end + leg.steps
            if sample < epoch.population.indexes[part].samples:
                found += (one for one in epoch.steps_of(sample + int(epoch.population.first_ids[part])) if one[0] < end)
        return sorted(found)

    def state_at(self, position: Position) -> dict[str, str]:
        source = self.source_at(position)
        legs = position.all_legs(self.layout)
        settings = self.settings_at(position)
        data, shards, _ = source.identity
        view = source.view.digest_in(settings.order) + self._batches_digest(position)
        views = self._views_at(position)
        has_first_view = bool(views) and position.wider is None
        replacements = replaced_fields.counts_in(source.view)
        taken = Cursor(data, shards, view, settings, position.epoch, legs, views, has_first_view, replacements)
        return {"cursor": cursor.encode(taken)}

    def _views_at(self, position: Position) -> tuple[KnownView, ...]:
        """The views that a position's cursor lists: the wider ones that its epoch has had, and then this run's."""
        source = self.source_at(position)
        is_first = position.wider is None
        if is_first and not narrowing.can_be_remade(source.view):
            return ()
        wider = position.wider or ()
        key = source, position.wider
        if key not in self._records:
            earlier = [one.left_out for one in wider]
            room = narrowing.FIRST_ROOM if is_first else narrowing.ROOM - sum(map(len, earlier))
            self._records[key] = narrowing.record_of(source.view, earlier, room, lists_only=is_first)
        digest = source.view.digest_in(self.settings_at(position).order)
        return (*wider, KnownView(digest, self._records[key], narrowing.counts_of(source.view)))

    def position_of(self, state: Mapping[str, Any]) -> Position:
        taken = cursor.decode(cursor_text(state))
        batches_digest = taken.view[_VIEW_BYTES:]
        taken = replace(taken, view=taken.view[:_VIEW_BYTES])
        shards = self._shards_before_append(taken)
        first_length_only, source = self._view_of(taken, shards)
        order = taken.settings.order
        problems = cursor.differences(taken.settings, self._settings_after(taken.settings))
        if self._asked_order not in (0, order):
            asked = "order=1" if self._asked_order == 1 else "order=2, or a setting or view that only order 2 has"
            problems.append(f"its order is {order}, but this Dataset has {asked}")
        if taken.data != source.identity.data:
            problems.append(
                f"it was taken on other data (fingerprint {taken.data.hex()}, now {source.identity.data.hex()})"
            )
        elif not _goes_on(taken, source):
            cause = replaced_fields.likely_cause(source.view, taken.replacements)
            advice = narrowing.ADVICE if taken.views else f"{narrowing.ADVICE}. {_SAVE_AGAIN}"
            problems.append(f"it was taken with another view of the data{cause}. {advice}")
        if taken.data == source.identity.data:
            replaced_fields.check_legs(source.view, taken.legs)
        if problems:
            raise CursorMismatchError(f"The cursor does not belong to this run: {'; '.join(problems)}.")
        wider = taken.views[:-1] if taken.views and not taken.has_first_view else None
        if taken.view != source.view.digest_in(order):
            wider = _views_of(taken) if taken.legs else ()
            taken = replace(taken, legs=narrowed_after(taken.legs))
        # An epoch that had not begun before an append has the new samples.
        position = replace(
            taken.position_in(self.layout),
            shards=shards if taken.legs else None,
            settings=taken.settings,
            first_length_only=first_length_only,
            wider=wider,
        )
        self._versions[shards, first_length_only] = source
        if batches_digest != self._batches_digest(position.at(0)):
            raise CursorMismatchError(
                f"The cursor does not belong to this run: the sampler now draws other batches in epoch {taken.epoch}. "
                "Give it the state that it had then, or load no cursor and begin an epoch with set_epoch."
            )
        if not self._can_go_on(source.identity, position):
            last = taken.legs[-1].layout
            raise CursorMismatchError(
                f"This epoch has had {len(taken.legs)} layouts or views, and a cursor cannot hold another. Finish it "
                f"with the last one, which has world_size={last.world_size} and the batch and "
                "buffer sizes that `streamshard cursor` shows. The next epoch is free to change again."
            )
        if taken.legs:
            epoch = self.epoch(position)
            if position.step > (steps := epoch.first_step + epoch.plan.steps * self.layout.microsteps):
                raise CursorMismatchError(f"The cursor is damaged: it is at step {position.step:,} of {steps:,}.")
        return position

    def worker_position_of(self, state: Mapping[str, Any]) -> Position:
        """Each worker stands at a step of its own. So all keep the samples of then, even the one still at step 0."""
        taken = cursor.decode(cursor_text(state))
        position = replace(self.position_of(state), shards=self._shards_before_append(taken))
        if taken.view[:_VIEW_BYTES] != self.source_at(position).view.digest_in(taken.settings.order):
            raise CursorMismatchError(WORKERS_KEEP_THEIR_LAYOUT)
        return position

    def _shards_before_append(self, taken: Cursor) -> tuple[int, ...] | None:
        """A cursor's shard counts, if samples have been appended since."""
        # The same samples may lie in another number of shards.
        current = taken.data == self.source.identity.data or not self.source.has_version(taken.shards)
        return None if current else taken.shards

    def _can_go_on(self, identity: Identity, position: Position) -> bool:
        """Whether every cursor that this layout writes after the position's legs can be loaded."""
        legs = (*position.legs, Leg(self.layout, 2**61))
        return cursor.can_be_loaded(Cursor(*identity, self.settings, 2**32, legs, self._views_at(position)))

    def _settings_after(self, taken: Settings) -> Settings:
        """This run's settings, with the cursor's in place of the defaults."""
        settings = replace(self.settings, order=taken.order, revision=taken.revision, whole_parts=taken.whole_parts)
        if self.pack_whole is None:
            return replace(settings, pack_whole=taken.pack_whole)
        return replace(settings, whole_parts=())

    def _view_of(self, taken: Cursor, shards: tuple[int, ...] | None) -> tuple[tuple[int, ...], Source]:
        """The `first_length_only` of a position and its source, which has the cursor's view if any does."""
        source = self._version(taken, shards, ())
        if _goes_on(taken, source):
            return (), source
        every = tuple(range(len(self.source.view.parts)))
        if (None, every) not in self._versions:
            self._versions[None, every] = self.source.cutting_first_length()
        return every, self._version(taken, shards, every)

    def _version(self, taken: Cursor, shards: tuple[int, ...] | None, first_length_only: tuple[int, ...]) -> Source:
        """The source as it was before an append. The digest of the cursor's view shows how its weights were meant."""
        known = self._versions.get((shards, first_length_only))
        if known is not None and _goes_on(taken, known):
            return known
        now = self._versions[None, first_length_only]
        if shards is None:
            return now
        try:
            source = now.version(shards, match_by_id=True)
            return source if _goes_on(taken, source) else now.version(shards, match_by_id=False)
        except SettingsError as error:
            reason = "The cursor is from before an append, and this view does not apply to the samples of then."
            raise CursorMismatchError(f"{reason} {error}") from None


def _views_of(taken: Cursor) -> tuple[KnownView, ...]:
    """The views that a cursor's epoch has had, from the widest to the latest."""
    return taken.views or (KnownView(taken.view),)


def _found_beneath(view: View, known: tuple[KnownView, ...], order: int) -> list[View]:
    """The views that a cursor knows, up to the first that this one does not narrow."""
    found = []
    left_out = narrowing.decode_ids(())
    for digest, record, counts in known:
        left_out = narrowing.decode_ids([record], left_out)
        one = narrowing.find(view, lambda other: other.digest_in(order) == digest, left_out, counts)  # noqa: B023
        if not one:
            break
        found.append(one)
    return found


def _goes_on(taken: Cursor, source: Source) -> bool:
    """Whether a source has the cursor's view or a narrower one, and leads back to each that its epoch has had."""
    return len(_found_beneath(source.view, _views_of(taken), taken.settings.order)) == len(_views_of(taken))


def _with_defaults(settings: Settings, source: Source) -> Settings:
    """The settings of a new run."""
    settings = replace(settings, order=settings.order or NEWEST_ORDER)
    parts = range(len(source.view.parts))
    whole = [settings.pack and is_packed_whole(source, part, settings.pack, settings.pack_whole) for part in parts]
    if all(whole):
        return replace(settings, pack_whole=True)
    return replace(settings, pack_whole=False, whole_parts=tuple(itertools.compress(itertools.count(), whole)))
