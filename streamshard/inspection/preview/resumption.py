"""Rebuilding the run that wrote a cursor, to tell which samples and blocks come at a step."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints
from streamshard.inspection.preview.flags import OrderFlags
from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.order_arguments import OrderArguments, layout_arguments, settings_arguments
from streamshard.order.cursor import Cursor, Position, encode
from streamshard.order.epoch import Epoch
from streamshard.source.source import Source
from streamshard.source.views import narrowing

_NOT_BEGUN = "The epoch has not begun, so the cursor holds no ranks or batch size. streamshard plan shows what comes."
_IN_PYTHON = "Make the Dataset in Python, load the state, and call dataset.ids(step, rank)."


@dataclass(frozen=True, eq=False)
class Provenance:
    """What a cursor was taken on: "same", "earlier", "view", "mix" or "other". The first two have a `source`."""

    kind: str
    note: str | None = None
    source: Source | None = None


def narrowed_as(cursor: Cursor, source: Source) -> Source:
    """A whole dataset less the samples that a cursor lists as left out, if it lists any."""
    left_out = narrowing.decode_ids(one.left_out for one in cursor.views)
    view = narrowing.without(source.view, left_out) if len(left_out) else None
    return source._with(view) if view else source


def provenance_of(cursor: Cursor, source: Source) -> Provenance:
    """Compares the data that a cursor was taken on with this dataset."""
    url = source.view.parts[0].store.url
    if len(cursor.shards) > 1:
        reason = f"The cursor was taken with a mix of {len(cursor.shards)} datasets, which one URL cannot rebuild."
        return Provenance("mix", f"{reason} {_IN_PYTHON}")
    source = narrowed_as(cursor, source)
    then = source
    if cursor.data != source.identity.data and source.has_version(cursor.shards):
        then = source.version(cursor.shards)
    if cursor.data != then.identity.data:
        prints = f"its fingerprint is {cursor.data.hex()}, and that of {url} is {source.identity.data.hex()}"
        return Provenance("other", f"The cursor was taken on other data: {prints}. Give the URL that the run read.")
    if cursor.view != then.view.digest_in(cursor.settings.order):
        reason = "The cursor was taken with a view of this dataset, such as where or split, and holds only its digest."
        return Provenance("view", f"{reason} {_IN_PYTHON}")
    if then is source:
        return Provenance("same", source=source)
    note = f"The cursor is from before an append, when the dataset had {len(then):,} of its {len(source):,} samples."
    if cursor.legs:
        return Provenance("earlier", f"{note} Its epoch ends on those, and the next has them all.", then)
    return Provenance("earlier", f"{note} Its epoch had not begun, so it has them all.", source)


def cursor_flags(cursor: Cursor, source: Source) -> OrderFlags:
    """The arguments of the run that wrote a cursor. One from the start of an epoch holds no layout."""
    layout = layout_arguments(cursor.legs[-1].layout, source) if cursor.legs else {}
    return OrderFlags(**layout, **settings_arguments(cursor.settings, source))


def planner_of(source: Source, arguments: OrderArguments) -> EpochPlanner:
    """The planner that a Dataset with these arguments would have."""
    return EpochPlanner(source, *arguments.resolve(source))


def top_of(epoch: int, planner: EpochPlanner, cursor: Cursor | None) -> Position:
    """The position at the start of an epoch, in the revision that the cursor's run follows if there is one."""
    if cursor is None:
        return Position(epoch)
    return Position(epoch, settings=replace(planner.settings, revision=cursor.settings.revision))


def open_epoch(
    source: Source, arguments: OrderArguments, epoch: int, cursor: Cursor | None
) -> tuple[EpochPlanner, Position]:
    """A planner with these arguments, and its position: the cursor's if that is in this epoch, or else the start."""
    if cursor:
        provenance = provenance_of(cursor, source)
        if provenance.source is None:
            raise CursorMismatchError(provenance.note)
        source = narrowed_as(cursor, source)
        planner = planner_of(provenance.source if cursor.legs else source, arguments)
        position = planner.position_of({"cursor": encode(cursor)})  # This refuses arguments that contradict it.
        if epoch == cursor.epoch:
            return planner, position
    planner = planner_of(source, arguments)
    return planner, top_of(epoch, planner, cursor)


def batches_at(epoch: Epoch, step: int, ranks: Iterable[int]) -> Iterator[Ints]:
    """Each rank's ids without filler, and none for a rank that has no such step."""
    epoch = copy.copy(epoch)
    epoch.plan = copy.copy(epoch.plan)
    # Neighbouring ranks often share a pool, which would be shuffled again for each.
    vars(epoch.plan)["pool"] = functools.lru_cache(1)(epoch.plan.pool)
    for rank in ranks:
        ids = epoch.ids(step, rank) if step < epoch.length(rank) else np.zeros(0, np.int64)
        yield ids[ids >= 0]


def chosen_ranks(epoch: Epoch, rank: int | None) -> range:
    """The given rank, or else all."""
    if rank is None:
        return range(epoch.layout.world_size)
    if rank >= epoch.layout.world_size:
        raise SettingsError(f"There is no rank {rank}: this step has {epoch.layout.world_size:,}, counted from 0.")
    return range(rank, rank + 1)


def cursor_report(cursor: Cursor, source: Source, rank: int | None, most_ranks: int | None) -> dict[str, Any]:
    """What `streamshard cursor --json` prints: where the run stands, and the blocks of each rank's next batch."""
    provenance = provenance_of(cursor, source)
    report: dict[str, Any] = {
        "epoch": cursor.epoch,
        "step": cursor.step,
        "steps": None,
        "progress": None if cursor.legs else 0.0,
        "order": cursor.settings.order,
        "settings": settings_arguments(cursor.settings, source),
        "legs": [{"steps": leg.steps, **layout_arguments(leg.layout, source)} for leg in cursor.legs],
        "narrowed_at": _narrowed_at(cursor),
        "data": provenance.kind,
        "notes": [],
        "ranks": [],
    }
    if provenance.note and provenance.kind != "other":  # The note on other data is the command's error.
        report["notes"].append(provenance.note)
    if not cursor.legs:
        report["notes"].append(_NOT_BEGUN)
    if provenance.source is None or not cursor.legs:
        return report

    planner, position = open_epoch(source, cursor_flags(cursor, source).with_defaults(), cursor.epoch, cursor)
    epoch = planner.epoch(position)
    report["steps"] = epoch.length(0)
    report["progress"] = cursor.step / epoch.length(0)
    ranks = chosen_ranks(epoch, rank)[:most_ranks]
    for one, ids in zip(ranks, batches_at(epoch, position.step, ranks), strict=True):
        report["ranks"].append({"rank": one, "blocks": _blocks_of(planner.source, ids)})
    return report


def _narrowed_at(cursor: Cursor) -> list[int]:
    """The steps of a cursor's epoch from which it had a narrower view."""
    ends = itertools.accumulate(leg.steps for leg in cursor.legs)
    since = itertools.pairwise([*(leg.narrowings for leg in cursor.legs), 0])
    return [end for end, (before, after) in zip(ends, since, strict=True) if before != after]


def _blocks_of(source: Source, ids: Ints) -> list[dict[str, Any]]:
    """Where these samples lie, in stored order."""
    ranges = source.view.parts[0].addresses(np.unique(source.catalog.blocks_of(ids)))
    return [{"shard": at.name, "offset": at.start, "bytes": at.end - at.start} for at in ranges]
