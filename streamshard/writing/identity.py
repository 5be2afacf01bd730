"""A digest of a conversion's settings and inputs, which is the same in the next process and changes when they do."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping, Set
from typing import Any

import pyarrow as pa

_Seen = dict[int, tuple[Any, bytes]]


def digest(*values: Any) -> str:
    """32 hex digits for plain values, collections and dataclasses. A field that is not in its repr does not count."""
    return _digest(values, {}).hex()[:32]


def _digest(value: Any, seen: _Seen) -> bytes:
    kind = type(value).__qualname__.encode() + b":"
    if value is None or isinstance(value, str | int | float | pa.DataType):
        return hashlib.sha256(kind + ascii(value).encode()).digest()
    if id(value) not in seen:
        # Many parts share one detail. Keeping the value alive stops another from getting its id.
        seen[id(value)] = value, hashlib.sha256(kind + _content(value, seen)).digest()
    return seen[id(value)][1]


def _content(value: Any, seen: _Seen) -> bytes:
    if isinstance(value, Set):
        return b"".join(sorted(_digest(item, seen) for item in value))
    if isinstance(value, Mapping):
        items = [part for item in value.items() for part in item]
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    else:
        return pickle.dumps(value)
    return b"".join(_digest(item, seen) for item in items)
