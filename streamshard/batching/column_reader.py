"""Reading the selected fields of a block: numbers, lists of numbers and large bytes directly, the rest through Arrow.

Reading directly is several times faster, which counts because that time holds the GIL.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from streamshard.batching.columns import Blobs, Column, Dense, LargeArrays, Place, Ragged, read_column
from streamshard.batching.fields import Field
from streamshard.batching.scalars import ScalarReader
from streamshard.format.block_samples import BlockSamples
from streamshard.format.block_schema import BYTES, LIST, NUMBERS
from streamshard.format.conformance import codes_for
from streamshard.format.nested import VALUES, is_tensor


class ColumnReader:
    """Turns a block into columns. Single numbers share a matrix, so `places` says where each field is."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._scalars = ScalarReader([field for field in fields if field.narrow is not None])
        self._others = [(field, _may_skip_arrow(field)) for field in fields if field.narrow is None]
        alone = zip(itertools.count(), itertools.repeat(None))
        together = zip(
            (len(self._others) + self._scalars.matrices).tolist(), self._scalars.places.tolist(), strict=True
        )
        self.places: list[Place] = [next(alone if field.narrow is None else together) for field in fields]

    def __call__(self, block: BlockSamples) -> list[Column]:
        """A column for each of the block's fields that is no single number, and then matrices of those that are."""
        found = {field.name: _without_arrow(block, field) if plain else None for field, plain in self._others}
        if left := [field for field, _ in self._others if found[field.name] is None]:
            rows = block.rows(dict.fromkeys(field.path[0] for field in left))
            found |= {field.name: read_column(rows, field) for field in left}
        columns: list[Column] = []
        for field, _ in self._others:
            column = found[field.name]
            assert column is not None
            columns.append(LargeArrays.of(column) if field.large and isinstance(column, Dense) else column)
        if self._scalars:
            columns += self._scalars(block)
        return columns


def _may_skip_arrow(field: Field) -> bool:
    """Whether a field may be read without Arrow: it is top-level, and large bytes or a flat list without nulls."""
    numbers = len(field.shape) == 1 and not (is_tensor(field.type) and field.type[1].name != VALUES)
    return len(field.path) == 1 and (field.large if field.dtype is None else numbers and not field.nullable)


def _without_arrow(block: BlockSamples, field: Field) -> Column | None:
    """A column that points into the block, or None if the block stores the field in another form."""
    if not (found := block.lists(field.path[0])):
        return None
    code, offsets, sizes, flat = found
    if field.dtype is None:
        return Blobs.between(offsets, flat.data) if code == BYTES else None
    if code != LIST or not codes_for(field.dtype)[NUMBERS.index(flat.dtype)]:
        return None
    if (size := field.shape[0]) is None:
        return Ragged(flat, offsets, sizes[:, None], None)
    return None if np.count_nonzero(sizes - size) else Dense(flat.reshape(len(sizes), size), None)
