"""Fetching and decoding the blocks that hold some samples, and keeping only those samples.

The samples are copied into one flat array for each field. Large bytes and large arrays of one shape skip that copy,
unless a view takes only some of their block.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection, Sequence

import numpy as np

from streamshard.batching.collector import Collector
from streamshard.batching.column_reader import ColumnReader
from streamshard.batching.columns import Column, Samples, detached
from streamshard.batching.fields import Field
from streamshard.batching.keys import VALID
from streamshard.batching.windows import Windows
from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.source.catalog import Catalog
from streamshard.source.episodes import centres_of
from streamshard.source.shelf import Lot, Shelf

Held = dict[int, list[Column]]  # Decoded blocks, by number.
_CLOSE = 8  # Ids are close if their range is at most this many times their count.


def load(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int], shelf: Shelf | None = None
) -> tuple[Samples, Ints]:
    """Loads the samples with these ids into columns. Returns those, and the position of each id in them.

    A position is negative if its sample was skipped as damaged. Blocks in `held` are not fetched again, and it is
    updated in place to hold only the blocks that `keep` names. Nor are samples fetched that the `shelf` has, and it is
    offered all that is loaded.
    """
    reading = _load_windows if any(field.window_of for field in fields) else _load_stored
    return reading(catalog, fields, ids, held, keep, shelf)


def _load_windows(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int], shelf: Shelf | None
) -> tuple[Samples, Ints]:
    """Does `load` for fields with windows. A sample counts as damaged if any of its neighbours is."""
    stored = {(field.window_of or field).name: field.window_of or field for field in fields}
    around = catalog.ids_with_neighbours(ids, fields)
    samples, places = _load_stored(catalog, list(stored.values()), around, held, keep, shelf)
    positions = places[np.searchsorted(around, ids)]
    whole = places >= 0
    if not whole.all():
        own, first, last = centres_of(catalog.episode_starts, ids).T
        for offset in {offset for field in fields for offset in field.offsets}:
            positions[~whole[np.searchsorted(around, np.clip(own + offset, first, last))]] = -1
    if not whole.any():
        return samples, positions
    loaded_ids = np.empty(whole.sum(), np.int64)
    loaded_ids[places[whole]] = around[whole]
    centres = centres_of(catalog.episode_starts, loaded_ids)
    holders = list(samples.holders)
    where = dict(zip(stored, samples.places, strict=True))
    for field in fields:
        if field.window_of and field.name in stored:
            holder = where[field.name][0]
            holders[holder] = windows = Windows(holders[holder], np.array(field.offsets), centres, around, places)
            where[field.name + VALID] = len(holders), None
            holders.append(windows.validity())
    return Samples(fields, holders, [where[field.name] for field in fields]), positions


def _load_stored(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int], shelf: Shelf | None
) -> tuple[Samples, Ints]:
    """Does `load` for fields without windows: it gathers each block's wanted samples as the block arrives."""
    wanted, positions = _unique(ids)
    first_samples = catalog.first_samples
    numbers, starts = catalog.blocks_and_starts(wanted)
    counts = np.diff(starts, append=len(wanted))
    collectors: list[Collector] = []
    lock = threading.Lock()
    arrived: list[int] = []
    reader = ColumnReader(fields)
    partial = (counts < first_samples[numbers + 1] - first_samples[numbers]).tolist()
    places = dict(zip(numbers.tolist(), itertools.count()))

    def wanted_at(place: int) -> Ints:
        """Returns the wanted ids in the block at this place among `numbers`."""
        return wanted[starts[place] : starts[place] + counts[place]]

    def collect(number: int, columns: list[Column], was_held: bool) -> None:
        """Takes the wanted samples out of a whole block's columns, and appends them."""
        place = places[number]
        if partial[place]:
            chosen = wanted_at(place) - first_samples[number]
            columns = [column.take(chosen) for column in columns]
            if not was_held:  # The buffer has no room for the samples that a view leaves out.
                columns = list(map(detached, columns))
        append(place, columns)

    def append(place: int, columns: list[Column]) -> None:
        """Adds one block's wanted samples to the columns that are being built."""
        with lock:
            if not arrived:
                collectors.extend(Collector(len(wanted)) for _ in columns)
            arrived.append(place)
            for collector, column in zip(collectors, columns, strict=True):
                collector.add(column)

    def decode(number: int, block: BlockSamples) -> None:
        """Turns a fetched block into columns, collects its samples, and keeps it if it is needed again."""
        columns = reader(block)
        if number in keep:
            held[number] = columns
        collect(number, columns, was_held=number in keep)
        if shelf and shelf.keeps:
            shelf.add_block(number, np.arange(first_samples[number], first_samples[number + 1]), columns)

    missing = []
    for number, place in places.items():
        if number in held:
            collect(number, held[number], was_held=True)
        elif shelf and shelf.keeps and (shelved := shelf.take(number, wanted_at(place))) is not None:
            append(place, shelved)
        else:
            missing.append(number)
    for number in [number for number in held if number not in keep]:
        del held[number]
    catalog.blocks(np.array(missing, np.int64), decode, {field.path[0] for field in fields})
    # The blocks lie in the columns in the order in which they arrived.
    new_starts = np.full_like(starts, -len(wanted))
    new_starts[arrived] = offsets_of(counts[arrived])[:-1]
    columns = [one.column() for one in collectors]
    if shelf and arrived and not shelf.keeps:
        blocks = {numbers.item(place): (wanted_at(place), new_starts.item(place)) for place in arrived}
        shelf.add(Lot(columns, blocks))
    return Samples(fields, columns, reader.places), spans(new_starts, counts)[positions]


def _unique(ids: Ints) -> tuple[Ints, Ints]:
    """The different ids in rising order, and the place of each id among them. Ids that lie close need no sorting."""
    low = int(ids.min())
    span = int(ids.max()) + 1 - low
    if span > _CLOSE * len(ids):
        return np.unique(ids, return_inverse=True)
    present = np.zeros(span, bool)
    shifted = ids - low
    present[shifted] = True
    found = np.flatnonzero(present)
    if len(found) == span:
        return found + low, shifted
    places = np.empty(span, np.int64)
    places[found] = np.arange(len(found))
    return found + low, places[shifted]
