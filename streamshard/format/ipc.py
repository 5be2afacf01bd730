"""The header of a block's Arrow IPC stream, read and checked before anything else touches the stream.

Arrow would inflate compressed buffers, and accepts buffers that overlap and any number of values that take no bytes.
Its Python interface shows none of this, so the few flatbuffer fields are read here.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from streamshard.format.nested import Ints

_RECORD_BATCH = 3
_FREE_VALUES = 1 << 24  # Nulls and empty dicts inside lists are stored in no bytes, but are read into objects.
_END = b"\xff\xff\xff\xff\0\0\0\0"
_U16, _U32, _I32, _U64 = (struct.Struct(form).unpack_from for form in ("<H", "<I", "<i", "<Q"))
_HUGE = np.uint64(1 << 36)


class Header(NamedTuple):
    """Where the parts of a stream lie. Arrow numbers the nodes and the buffers field by field, depth first."""

    start: int  # Of the batch. The schema comes before it.
    rows: int
    values: Ints  # For each node.
    nulls: Ints  # For each node.
    places: Ints  # For each buffer, in the stream.
    sizes: Ints  # For each buffer.


def read_header(raw: bytes | memoryview, rows: int) -> Header:
    """Parses a stream's header. Raises `ValueError` unless it has one batch, in proportion to its size and `rows`."""
    try:
        start = 16 + _U32(raw, 4)[0]
        _, kind, header, size, notes = _fields(raw, _follow(raw, start), 5)
        if notes or not kind or not header or raw[kind] != _RECORD_BATCH:
            raise ValueError("it is not a plain record batch")
        body = start + _U32(raw, start - 4)[0]
        end = body + (_U64(raw, size)[0] if size else 0)
        if raw[:4] != _END[:4] or raw[start - 8 : start - 4] != _END[:4] or raw[end : end + 9] not in (_END, b""):
            raise ValueError("it is not one record batch")
        length, nodes, buffers, compression = _fields(raw, _follow(raw, header), 4)
        if compression:
            raise ValueError("its buffers are compressed a second time")
        (values, nulls) = _pairs(raw, nodes)
        (offsets, sizes) = _pairs(raw, buffers)
        places = offsets + body
        if np.add.reduce(sizes) > len(raw):
            raise ValueError("its buffers overlap")
        if end > len(raw) or np.count_nonzero(places + sizes > end):
            raise IndexError
        if values.dot(values > rows) > _FREE_VALUES + 64 * len(raw):
            raise ValueError("its lists hold too many nulls or empty dicts")
        return Header(start - 8, _U64(raw, length)[0] if length else 0, values, nulls, places, sizes)
    except (struct.error, IndexError):
        raise ValueError("its header points outside it") from None


def _follow(raw: bytes | memoryview, place: int) -> int:
    """The place that the relative offset stored at this place points to."""
    return place + int(_U32(raw, place)[0])


def _fields(raw: bytes | memoryview, table: int, count: int) -> list[int]:
    """Where each of a table's first fields is, or 0 if it is absent."""
    if (layout := table - _I32(raw, table)[0]) < 0:
        raise IndexError
    known = min(count, max(0, _U16(raw, layout)[0] - 3) // 2)
    return [one and table + one for one in struct.unpack_from(f"<{known}H", raw, layout + 4)] + [0] * (count - known)


def _pairs(raw: bytes | memoryview, field: int) -> Ints:
    """A vector of pairs as two rows. Numbers that are negative or huge become 2^36, so that no sum wraps around."""
    vector = field and _follow(raw, field)
    count = field and _U32(raw, vector)[0]
    if vector + 4 + 16 * count > len(raw):
        raise IndexError
    pairs: Ints = np.minimum(np.ndarray((count, 2), "<u8", raw, vector + 4), _HUGE).view(np.int64)
    return pairs.T
