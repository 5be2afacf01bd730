"""What an Arrow IPC stream will cost, found from its headers before Arrow reads it.

Arrow would inflate compressed buffers, and accepts buffers that overlap and any number of values that take no bytes.
Its Python interface shows none of this, so the few flatbuffer fields are read here.
"""

from __future__ import annotations

import struct

_RECORD_BATCH = 3
_FREE_VALUES = 1 << 24  # Nulls and empty dicts inside lists are stored in no bytes, but are read into objects.
_END = b"\xff\xff\xff\xff\0\0\0\0"


def check_stream(raw: bytes | memoryview, rows: int) -> int:
    """Where the batch starts. Raises `ValueError` unless this is a schema and one batch of a size in proportion."""
    try:
        start = 16 + _number("<I", raw, 4)
        _, kind, header, body, notes = _fields(raw, _follow(raw, start), 5)
        if notes or not kind or not header or raw[kind] != _RECORD_BATCH:
            raise ValueError("it is not a plain record batch")
        end = start + _number("<I", raw, start - 4) + (_number("<Q", raw, body) if body else 0)
        if raw[:4] != _END[:4] or raw[start - 8 : start - 4] != _END[:4] or raw[end : end + 9] not in (_END, b""):
            raise ValueError("it is not one record batch")
        _, nodes, buffers, compression = _fields(raw, _follow(raw, header), 4)
        if compression:
            raise ValueError("its buffers are compressed a second time")
        if sum(_pairs(raw, buffers)[1::2]) > len(raw):
            raise ValueError("its buffers overlap")
        if sum(count for count in _pairs(raw, nodes)[::2] if count > rows) > _FREE_VALUES + 64 * len(raw):
            raise ValueError("its lists hold too many nulls or empty dicts")
    except (struct.error, IndexError):
        raise ValueError("its header points outside it") from None
    return start - 8


def _number(form: str, raw: bytes | memoryview, place: int) -> int:
    if place < 0:
        raise IndexError
    return int(struct.unpack_from(form, raw, place)[0])


def _follow(raw: bytes | memoryview, place: int) -> int:
    return place + _number("<I", raw, place)


def _fields(raw: bytes | memoryview, table: int, count: int) -> list[int]:
    """Where each of a table's first fields is, or 0 if it is absent."""
    layout = table - _number("<i", raw, table)
    known = min(count, max(0, _number("<H", raw, layout) - 3) // 2)
    return [one and table + one for one in struct.unpack_from(f"<{known}H", raw, layout + 4)] + [0] * (count - known)


def _pairs(raw: bytes | memoryview, field: int) -> tuple[int, ...]:
    if not field:
        return ()
    vector = _follow(raw, field)
    return struct.unpack_from(f"<{2 * _number('<I', raw, vector)}Q", raw, vector + 4)
