"""A digest of options and transforms that is the same in the next process, and changes when they do."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import pickle
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

_LIBRARIES = ("site-packages", "dist-packages", "/lib/python", "<frozen")


def digest(*values: Any) -> str:
    total = hashlib.sha256()
    for piece in _describe(values, {}):
        total.update(len(piece).to_bytes(8, "little") + piece)
    return total.hexdigest()[:32]


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    yield type(value).__qualname__.encode()
    if value is None or isinstance(value, str | int | float | pa.DataType):
        yield ascii(value).encode()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, set | frozenset):
        yield from sorted(digest(item).encode() for item in value)
    elif isinstance(value, tuple) or id(value) not in seen:
        seen[id(value)] = value  # Kept alive, so that no other object gets its id.
        parts = _parts(value)
        yield _pickled(value) if parts is None else str(len(parts)).encode()
        for part in parts or ():
            yield from _describe(part, seen)


def _parts(value: Any) -> list[Any] | None:
    """The user's own code counts by what it does and the values that it refers to, and a library's by its name."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        if _in_library(value):
            return [value.__module__, value.__qualname__, _cells(value)]
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _cells(value), named]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        methods = (one for kind in value.__mro__ for one in vars(kind).values() if isinstance(one, types.FunctionType))
        return [value.__qualname__, *(method for method in methods if not _in_library(method))]
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("streamshard."):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    if hasattr(value, "__dict__") and len(_parts(type(value)) or ()) > 1:
        return [type(value), vars(value)]
    return None


def _in_library(function: types.FunctionType) -> bool:
    return any(mark in function.__code__.co_filename for mark in _LIBRARIES)


def _cells(function: types.FunctionType) -> list[Any]:
    empty = types.CellType()
    return [cell.cell_contents for cell in function.__closure__ or () if cell != empty]


def _names(code: types.CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for one in code.co_consts if isinstance(one, types.CodeType) for name in _names(one)),
    ]


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, 4)
    except Exception:
        # Nothing shows that it is the same as last time, so the work is done again.
        return uuid.uuid4().bytes
