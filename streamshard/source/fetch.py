"""Fetching and decoding the blocks that hold some samples, and keeping only those samples."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from streamshard.batching.collector import Collector
from streamshard.batching.column_reader import ColumnReader
from streamshard.batching.columns import Column, Samples
from streamshard.batching.fields import Field
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.source.catalog import Catalog

Held = dict[int, list[Column]]  # Decoded blocks, by number.


def load(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int]
) -> tuple[Samples, Ints]:
    """The samples with these ids, and the row of each id among them, which is negative if it was skipped as damaged.

    Blocks in `held` are not fetched again. It is updated in place, to hold only the blocks that `keep` names.
    """
    wanted, rows = np.unique(ids, return_inverse=True)
    first_samples = catalog.first_samples
    blocks = catalog.blocks_of(wanted)
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    counts = np.diff(starts, append=len(wanted))
    numbers, local = blocks[starts], wanted - first_samples[blocks]
    collectors, lock = [Collector(len(wanted)) for _ in fields], threading.Lock()
    arrived: list[int] = []
    read_columns, partial = (
        ColumnReader(fields),
        (counts < first_samples[numbers + 1] - first_samples[numbers]).tolist(),
    )
    places = dict(zip(numbers.tolist(), itertools.count()))

    def collect(number: int, columns: list[Column]) -> None:
        if partial[place := places[number]]:
            chosen = local[starts[place] : starts[place] + counts[place]]
            columns = [column.take(chosen) for column in columns]
        with lock:
            arrived.append(place)
            for collector, column in zip(collectors, columns, strict=True):
                collector.add(column)

    def decode(number: int, block: pa.Array) -> None:
        columns = read_columns(block)
        if number in keep:
            held[number] = columns
        collect(number, columns)

    missing = np.array([number for number in numbers.tolist() if number not in held], np.int64)
    for number in held.keys() & numbers.tolist():
        collect(number, held[number])
    for number in [number for number in held if number not in keep]:
        del held[number]
    catalog.blocks(missing, decode, {field.path[0] for field in fields})
    # The blocks lie in the columns in the order in which they arrived.
    new_starts = np.full_like(starts, -len(wanted))
    new_starts[arrived] = offsets_of(counts[arrived])[:-1]
    columns = [collector.column() for collector in collectors if arrived]
    return Samples(fields, columns), spans(new_starts, counts)[rows]
