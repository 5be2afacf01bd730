"""Loading chosen samples from their blocks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.format.nested import Ints
from streamshard.reading.catalog import Catalog
from streamshard.reading.columns import Column, concat_columns, read_column
from streamshard.reading.fields import Field

Held = dict[int, list[Column]]  # Decoded blocks, by number.


@dataclass(frozen=True, eq=False)
class Samples:
    """Some samples in memory, as a column for each field."""

    fields: Sequence[Field]
    columns: Sequence[Column]

    def take(self, rows: Ints) -> Samples:
        return Samples(self.fields, [column.take(rows) for column in self.columns])

    def dicts(self, rows: Ints) -> list[dict[str, Any]]:
        names = [field.name for field in self.fields]
        values = [column.values(field, rows) for field, column in zip(self.fields, self.columns, strict=True)]
        return [dict(zip(names, row, strict=False)) for row in zip(*values, rows, strict=True)]


def load(
    catalog: Catalog, fields: Sequence[Field], ids: Ints, held: Held, keep: Collection[int]
) -> tuple[Samples, Ints]:
    """The samples with these ids, and the row of each id among them.

    Blocks in `held` are not fetched again. Afterwards it has those of its own and of the new blocks that `keep` names.
    """
    wanted, rows = np.unique(ids, return_inverse=True)
    first_samples = catalog.first_samples
    blocks = catalog.blocks_of(wanted)
    starts = np.flatnonzero(np.diff(blocks, prepend=-1))
    numbers = blocks[starts].tolist()
    local = dict(zip(numbers, np.split(wanted - first_samples[blocks], starts[1:]), strict=True))

    def part(number: int, columns: list[Column]) -> list[Column]:
        whole = len(local[number]) == first_samples[number + 1] - first_samples[number]
        return columns if whole else [column.take(local[number]) for column in columns]

    def decode(number: int, block: pa.Array) -> list[Column]:
        columns = [read_column(block, field) for field in fields]
        if number in keep:
            held[number] = columns
        return part(number, columns)

    parts = {number: part(number, held[number]) for number in numbers if number in held}
    for number in [number for number in held if number not in keep]:
        del held[number]
    missing = [number for number in numbers if number not in parts]
    parts.update(zip(missing, catalog.blocks(np.array(missing, np.int64), decode), strict=True))
    columns = [concat_columns(pieces) for pieces in zip(*(parts[number] for number in numbers), strict=True)]
    return Samples(fields, columns), rows
