"""Stored values as JSON."""

from __future__ import annotations

import base64
import datetime
import json
import uuid
from decimal import Decimal
from typing import Any


def as_json(value: Any) -> str:
    """A value as one line of JSON.

    Bytes become base64, times ISO 8601, durations seconds, and decimals exact strings.
    """
    return _ENCODER.encode(value)


def _plain(value: Any) -> Any:
    """A form that JSON can hold, for a value that the json module does not know."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, complex):
        return [value.real, value.imag]
    # numpy's times would otherwise come out as bare integers.
    kind = getattr(value.dtype, "kind", None)
    if kind == "M":
        return value.astype(str).tolist()
    if kind == "m":
        return (value / value.dtype.type(1, "s")).tolist()
    return value.tolist()


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)
