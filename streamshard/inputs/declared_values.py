"""What one Python value becomes under a declared type."""

from __future__ import annotations

import datetime
import functools
import json
import math
import re
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types as kinds

from streamshard.errors import InputError
from streamshard.format.nested import is_number, numpy_type
from streamshard.format.values import is_torch_tensor

JSON = pa.large_string()  # Stands for JSON text. No stored field has this type, so it is free to mean that.
NAMES = {
    **dict.fromkeys(("string", "str", "text"), pa.string()),
    **dict.fromkeys(("int", "integer"), pa.int64()),
    **dict.fromkeys(("float", "double"), pa.float64()),
    **dict.fromkeys(("bool", "boolean"), pa.bool_()),
    **dict.fromkeys(("bytes", "binary"), pa.binary()),
    **{f"{sign}int{bits}": getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": getattr(pa, f"float{bits}")() for bits in (16, 32, 64)},
    "json": JSON,
}

_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,9})?|nan|inf|infinity)", re.IGNORECASE)
_TRUTHS = {"true": True, "t": True, "yes": True, "1": True, "false": False, "f": False, "no": False, "0": False}
# From these on, a value rounds to infinity.
_OVERFLOWS = {16: 65520.0, 32: 2.0**128 - 2.0**103, 64: math.inf}


class JsonText(str):
    """Text that is JSON already."""

    @classmethod
    def checked(cls, text: str | None, field: str) -> JsonText | None:
        """The text marked as JSON, or None if it is blank. Text that is not JSON is refused."""
        if text is None or not text.strip():
            return None
        try:
            json.loads(text, parse_int=str)
        except (ValueError, RecursionError):
            raise _refusal(text, JSON, field) from None
        return cls(text)


class Spelled(float):
    """A float that remembers how it was written, so that 1.10 declared as a string is "1.10"."""

    text: str


def without_lists(kind: pa.DataType) -> pa.DataType:
    """The type of the innermost items of nested lists, or else the type itself."""
    while kinds.is_list(kind):
        kind = kind.value_type
    return kind


def mark(value: Any, kind: pa.DataType, field: str) -> Any:
    """The value with each string in it marked as JSON text."""
    if isinstance(value, list):
        return [mark(item, kind, field) for item in value]
    return JsonText(value) if isinstance(value, str) else value


def convert(value: Any, kind: pa.DataType, field: str, whole: bool = False) -> Any:
    """The value as the type. Unless `whole`, numeric arrays are left for their column's cast, which keeps shapes."""
    try:
        return _convert(value, kind, whole)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise _refusal(value, kind, field) from None


def _refusal(value: Any, kind: pa.DataType, field: str) -> InputError:
    """The error for a value that cannot have its declared type."""
    shown = "a very long integer" if isinstance(value, int) and abs(value) > 10**100 else reprlib.repr(value)
    reason = (
        f'"{field}" holds {shown}, which cannot be the {_name(kind)} that --type declares. Fix the record, or pass '
        "another type or --on-error skip."
    )
    return InputError(reason, field=field)


def _name(kind: pa.DataType) -> str:
    """A type as `--type` spells it."""
    if kinds.is_list(kind):
        return f"list<{_name(kind.value_type)}>"
    return str(next(name for name, its in NAMES.items() if its == kind))


def _convert(value: Any, kind: pa.DataType, whole: bool) -> Any:
    """A Python value in the declared type. It raises if the value does not fit."""
    if isinstance(value, np.ndarray | np.generic) or is_torch_tensor(value):
        numeric = value.ndim and (is_torch_tensor(value) or value.dtype.kind in "biuf")
        if numeric and not whole and kinds.is_list(kind) and is_number(without_lists(kind)):
            return value
        value = _plain(value)
    if value is None:
        return None
    if kinds.is_string(kind):
        return _text(value)
    if kinds.is_binary(kind):
        return bytes(value) if isinstance(value, bytes | bytearray | memoryview) else _text(value).encode()
    if kind == JSON:
        return value if isinstance(value, JsonText) else JsonText(_json(value))
    if isinstance(value, str):
        value = value.strip()
        if not value:
            return None
    if kinds.is_list(kind):
        items = json.loads(value, parse_float=Decimal) if isinstance(value, str) else value
        if not isinstance(items, list | tuple | range):
            raise TypeError
        return [_convert(item, kind.value_type, whole=True) for item in items]
    if kinds.is_boolean(kind):
        if isinstance(value, str):
            value = _TRUTHS.get(value.lower())
        if value not in (0, 1):
            raise ValueError
        return bool(value)
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = Decimal(value)
    if not isinstance(value, int | float | Decimal):
        raise TypeError
    return _float(value, kind.bit_width) if kinds.is_floating(kind) else _integer(value, kind)


def _plain(value: Any) -> Any:
    """An array or tensor as Python lists, with NumPy's times as text."""
    # numpy gives times in nanoseconds as bare integers.
    return value.astype(str).tolist() if getattr(value.dtype, "kind", "") in ("M", "m") else value.tolist()


def _float(value: int | float | Decimal, bits: int) -> float:
    """The number as a float. Raises `OverflowError` if a float of so many bits cannot hold it."""
    result = float(value)
    if abs(result) >= _OVERFLOWS[bits] and value not in (math.inf, -math.inf):
        raise OverflowError
    return result


def _integer(value: int | float | Decimal, kind: pa.DataType) -> int:
    """The number as an int. Raises `ValueError` unless the type holds it exactly."""
    low, high = _limits(kind)
    # A float this large may have been rounded on its way here.
    if not low <= value <= high or value != int(value) or (isinstance(value, float) and abs(value) >= 2**53):
        raise ValueError
    return int(value)


@functools.cache
def _limits(kind: pa.DataType) -> tuple[int, int]:
    """The smallest and the largest value of an integer type."""
    limits = np.iinfo(numpy_type(kind).name)
    return int(limits.min), int(limits.max)


def _text(value: Any) -> str:
    """Any value as a string: bytes decoded, times in ISO 8601, and others as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return _json(value)


def _json(value: Any) -> str:
    """A value as JSON text, in which floats keep the digits that they were written with."""
    if isinstance(value, Spelled):
        return value.text
    if isinstance(value, Mapping):
        pairs = (f"{_json(_text(key))}: {_json(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, np.ndarray | np.generic) or is_torch_tensor(value):
        return _json(_plain(value))
    if isinstance(value, Decimal):
        return str(value)
    return _encode(value.isoformat() if isinstance(value, datetime.date | datetime.time) else value)


_encode = json.JSONEncoder(ensure_ascii=False).encode
