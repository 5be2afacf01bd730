"""From a cursor back to its run, and from a step to its samples and their bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints
from streamshard.order.cursor import Cursor, Position, encode
from streamshard.order.settings import Layout, Settings
from streamshard.reading.arguments import check_order
from streamshard.reading.run import Run
from streamshard.reading.source import Source
from streamshard.storage.ranges import Range

_IN_PYTHON = "Make the Dataset in Python, load the state, and call dataset.ids(step, rank)."


@dataclass(frozen=True, eq=False)
class Origin:
    """What a cursor was taken on: "same", "earlier", "view", "mix" or "other". The first two have a `source`."""

    kind: str
    note: str | None = None
    source: Source | None = None


def origin_of(cursor: Cursor, source: Source) -> Origin:
    url = source.view.parts[0].store.url
    if len(cursor.shards) > 1:
        reason = f"The cursor was taken with a mix of {len(cursor.shards)} datasets, which one URL cannot rebuild."
        return Origin("mix", f"{reason} {_IN_PYTHON}")
    then = source
    if cursor.data != source.identity.data and source.has_version(cursor.shards):
        then = source.version(cursor.shards)
    if cursor.data != then.identity.data:
        prints = f"its fingerprint is {cursor.data.hex()}, and that of {url} is {source.identity.data.hex()}"
        return Origin("other", f"The cursor was taken on other data: {prints}. Give the URL that the run read.")
    if cursor.view:
        reason = "The cursor was taken with a view of this dataset, such as where or split, and holds only its digest."
        return Origin("view", f"{reason} {_IN_PYTHON}")
    if then is source:
        return Origin("same", source=source)
    note = f"The cursor is from before an append, when the dataset had {len(then):,} of its {len(source):,} samples."
    if cursor.legs:
        return Origin("earlier", f"{note} Its epoch ends on those, and the next has them all.", then)
    return Origin("earlier", f"{note} Its epoch had not begun, so it has them all.", source)


def settings_arguments(settings: Settings) -> dict[str, Any]:
    """As a Dataset takes them."""
    optional = {"bucket": settings.bucket, "pack": settings.pack, "pack_whole": settings.pack_whole}
    always = {"seed": settings.seed, "shuffle": settings.shuffle, "tail": settings.tail}
    return always | {name: value for name, value in optional.items() if value}


def layout_arguments(layout: Layout) -> dict[str, Any]:
    sizes = layout.batch_sizes
    arguments = {
        "world_size": layout.world_size,
        "virtual_ranks": layout.virtual_ranks * (layout.turns > 1),
        "batch_size": list(sizes) if len(set(sizes)) > 1 else sizes[0],
        "max_tokens": layout.max_tokens,
        "buffer_size": layout.buffer_size,
    }
    return {name: value for name, value in arguments.items() if value}


def cursor_arguments(cursor: Cursor) -> dict[str, Any]:
    """With those of its last leg. A cursor at the start of an epoch has none."""
    return (layout_arguments(cursor.legs[-1].layout) if cursor.legs else {}) | settings_arguments(cursor.settings)


def resume(cursor: Cursor, source: Source, arguments: dict[str, Any]) -> tuple[Run, Position]:
    """Where a Dataset with these arguments goes on, once it has loaded the cursor."""
    origin = origin_of(cursor, source)
    if origin.source is None:
        raise CursorMismatchError(origin.note)
    run = Run(origin.source if cursor.legs else source, *check_order(**arguments))
    return run, run.position_of({"cursor": encode(cursor)})


def layout_at(run: Run, position: Position, step: int) -> Layout:
    """That of the leg which the step belongs to."""
    earlier = step < sum(leg.steps for leg in position.legs)
    return position.at(step + 1).legs[-1].layout if earlier else run.layout


def real_ids(run: Run, position: Position, step: int, rank: int) -> Ints:
    """A batch without its filler. It is empty for a rank that an uneven tail leaves out of the last step."""
    try:
        ids = run.ids(position, step, rank)
    except SettingsError:
        if not 0 <= rank < layout_at(run, position, step).world_size or step >= run.epoch(position).length(0):
            raise
        return np.zeros(0, np.int64)
    return ids[ids >= 0]


def next_blocks(run: Run, position: Position, rank: int) -> list[Range]:
    """The blocks that hold a rank's next batch, in stored order."""
    if position.step >= run.epoch(position).length(0):
        return []
    source = run.source_at(position)
    numbers = np.unique(source.catalog.blocks_of(real_ids(run, position, position.step, rank)))
    return source.view.parts[0].addresses(numbers)
