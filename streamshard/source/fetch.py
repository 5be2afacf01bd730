"""Fetching and decoding the blocks that hold some samples, and keeping only those samples."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection, Sequence

import numpy as np

from streamshard.batching.collector import Collector
from streamshard.batching.column_reader import ColumnReader
from streamshard.batching.columns import Column, InBlocks, Samples
from streamshard.batching.fields import Field
from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.source.catalog import Catalog

Held = dict[int, list[Column]]  # Decoded blocks, by number.
_CLOSE = 8  # Ids are close if their range is at most this many times their count.


def load(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int]
) -> tuple[Samples, Ints]:
    """The samples with these ids, and the row of each id among them, which is negative if it was skipped as damaged.

    Blocks in `held` are not fetched again. It is updated in place, to hold only the blocks that `keep` names.
    """
    wanted, rows = _unique(ids)
    first_samples = catalog.first_samples
    numbers, starts = catalog.blocks_and_starts(wanted)
    counts = np.diff(starts, append=len(wanted))
    collectors: list[Collector] = []
    lock = threading.Lock()
    arrived: list[int] = []
    reader = ColumnReader(fields)
    partial = (counts < first_samples[numbers + 1] - first_samples[numbers]).tolist()
    places = dict(zip(numbers.tolist(), itertools.count()))

    def collect(number: int, columns: list[Column], was_held: bool) -> None:
        place = places[number]
        if partial[place]:
            chosen = wanted[starts[place] : starts[place] + counts[place]] - first_samples[number]
            columns = [column.take(chosen) for column in columns]
            if not was_held:  # The buffer has no room for the samples that a view leaves out.
                columns = [column.detached() if isinstance(column, InBlocks) else column for column in columns]
        with lock:
            if not arrived:
                collectors.extend(Collector(len(wanted)) for _ in columns)
            arrived.append(place)
            for collector, column in zip(collectors, columns, strict=True):
                collector.add(column)

    def decode(number: int, block: BlockSamples) -> None:
        columns = reader(block)
        if number in keep:
            held[number] = columns
        collect(number, columns, was_held=number in keep)

    missing = np.array([number for number in numbers.tolist() if number not in held], np.int64)
    for number in held.keys() & numbers.tolist():
        collect(number, held[number], was_held=True)
    for number in [number for number in held if number not in keep]:
        del held[number]
    catalog.blocks(missing, decode, {field.path[0] for field in fields})
    # The blocks lie in the columns in the order in which they arrived.
    new_starts = np.full_like(starts, -len(wanted))
    new_starts[arrived] = offsets_of(counts[arrived])[:-1]
    return Samples(fields, [one.column() for one in collectors], reader.places), spans(new_starts, counts)[rows]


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
