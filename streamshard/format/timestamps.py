"""Timestamps and dates as the objects that pyarrow's `to_pylist` gives, made many at a time and so far faster."""

from __future__ import annotations

import datetime
import functools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.nested import numbers_of

_IN_A_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}
_MOST_DAYS = 100_000  # From 1970. Within them, no unit overflows in any time zone.
_FEWEST = 16  # pyarrow is quicker with fewer.


def is_dated(kind: pa.DataType) -> bool:
    """Whether this is a timestamp or a date in days, which `to_dates` converts."""
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date32(kind))


def to_dates(array: pa.Array) -> list[Any]:
    """Timestamps or dates without nulls as Python's datetime or date objects."""
    kind = array.type
    unit = getattr(array.type, "unit", "D")
    if len(array) < _FEWEST:
        return list(array.to_pylist())
    counts = numbers_of(array.view(pa.int32() if unit == "D" else pa.int64())).astype(np.int64, copy=False)
    if max(-int(counts.min()), int(counts.max())) > _MOST_DAYS * _IN_A_DAY[unit]:
        return list(array.to_pylist())
    if unit == "ns":
        # pyarrow gives nanoseconds as the Timestamps of pandas, if that is installed.
        is_plain = type(_zero(kind)) is datetime.datetime
        return list(array.to_pylist() if is_plain else array.to_pandas().tolist())
    if getattr(kind, "tz", None):
        return _in_zone(counts.view(f"timedelta64[{unit}]"), _zero(kind).tzinfo)
    return list(counts.view(f"datetime64[{unit}]").tolist())


def _in_zone(since_1970: NDArray[Any], zone: datetime.tzinfo) -> list[datetime.datetime]:
    """Durations since the start of 1970 in UTC, as datetimes in this time zone."""
    start = datetime.datetime(1970, 1, 1, tzinfo=zone)
    return list(map(zone.fromutc, map(start.__add__, since_1970.tolist())))


@functools.lru_cache(64)
def _zero(kind: pa.DataType) -> Any:
    """A timestamp of this type, which shows the class and the time zone that pyarrow chooses."""
    return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(bytes(8))])[0].as_py()
