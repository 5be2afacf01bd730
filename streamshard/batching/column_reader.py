"""Reading the usual fields of a block, numbers and lists of numbers without nulls, straight from its buffers.

This gives what `read_column` does in a fifth of the time, which counts because that time holds the GIL.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamshard.batching.columns import Column, Dense, Ragged, read_column
from streamshard.batching.fields import Field
from streamshard.format.schema import numpy_type


class _Place(NamedTuple):
    """A field's first buffer among the block's, which says which values are null, and the type of its numbers."""

    buffer: int
    dtype: np.dtype[Any]


class ColumnReader:
    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._known: list[tuple[pa.DataType, list[_Place | None]]] = []

    def __call__(self, rows: pa.Array) -> list[Column]:
        """`rows` is a block as it was decoded: checked, and not sliced."""
        kind, buffers, count = rows.type, rows.buffers(), len(rows)
        places = next((places for known, places in self._known if known.equals(kind)), None)
        if places is None:
            places = [_place(kind, field) for field in self._fields]
            self._known = [(kind, places), *self._known[:7]]
        return [
            (place and _read(buffers, place, count, field)) or read_column(rows, field)
            for field, place in zip(self._fields, places, strict=True)
        ]


def _place(block: pa.DataType, field: Field) -> _Place | None:
    position = block.get_field_index(field.path[0])
    if field.dtype is None or field.nullable or len(field.path) > 1 or len(field.shape) > 1 or position < 0:
        return None
    kind = block[position].type
    items = kind.value_type if field.shape and pa.types.is_list(kind) else None if field.shape else kind
    if items is None or not (pa.types.is_integer(items) or pa.types.is_floating(items)):
        return None
    return _Place(1 + sum(_buffers_of(block[earlier].type) for earlier in range(position)), numpy_type(items))


def _buffers_of(kind: pa.DataType) -> int:
    return int(kind.num_buffers) + sum(_buffers_of(kind.field(child).type) for child in range(kind.num_fields))


def _read(buffers: list[Any], place: _Place, count: int, field: Field) -> Column | None:
    first, dtype = place
    if buffers[first] is not None:
        return None
    if not field.shape:
        return Dense(np.frombuffer(buffers[first + 1], dtype, count).copy(), None)
    offsets = np.frombuffer(buffers[first + 1], np.int32, count + 1).astype(np.int64)
    if buffers[first + 2] is not None or offsets[0] or not offsets[-1]:
        return None
    flat, sizes = np.frombuffer(buffers[first + 3], dtype, offsets[-1]), offsets[1:] - offsets[:-1]
    if (size := field.shape[0]) is None:
        return Ragged(flat, offsets, sizes[:, None], None)
    return None if np.count_nonzero(sizes - size) else Dense(flat.reshape(count, size), None)
