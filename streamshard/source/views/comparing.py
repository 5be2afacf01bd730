"""Comparing a column with the values that a user gives, exactly, whatever their types and units."""

from __future__ import annotations

import datetime
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.order.id_set import Bools

_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
MEMBERSHIP = ("in", "not in")
OPERATORS = (*_COMPARISONS, *MEMBERSHIP)
_BEYOND = 2**64  # No column holds an integer as far from 0.
_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def plain(value: Any) -> Any:
    """Converts a numpy, pandas or torch value to Python's own types. A time that is too fine for them stays numpy's."""
    if isinstance(value, datetime.datetime | datetime.timedelta) and hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        if value.ndim:
            return list(map(plain, np.asarray(value)))
        if isinstance(value.item(), int):  # That is a bare count of its unit.
            return np.asarray(value)[()]
    return value.tolist() if hasattr(value, "tolist") else value


class Comparison:
    """An operator with its `plain` values, which are one unless it tests for membership."""

    def __init__(self, operator: str, values: Sequence[Any]) -> None:
        self._operator = operator
        self._values = values
        self._in_type: dict[pa.DataType, pa.Array] = {}

    def __call__(self, column: pa.Array) -> Bools:
        """Tests each value of a column without nulls. Raises `TypeError` or Arrow's error if the types do not fit."""
        if not len(column) or not self._values:
            return np.full(len(column), self._operator == "not in")
        if column.type not in self._in_type:
            self._in_type[column.type] = self._values_for(column.type)
        values = self._in_type[column.type]
        if pa.types.is_temporal(column.type):
            column = _ticks(column)
        elif pa.types.is_boolean(column.type):
            column = column.cast(pa.int8())
        if not pa.types.is_decimal(column.type):
            column = column.cast(values.type)
        if self._operator in MEMBERSHIP:
            found = np.asarray(pc.is_in(column, values), bool)
            return found if self._operator == "in" else ~found
        return np.asarray(pc.call_function(_COMPARISONS[self._operator], [column, values[0]]), bool)

    def _values_for(self, kind: pa.DataType) -> pa.Array:
        """The values in the type in which a column is compared. Text never equals a number, nor a number a time."""
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
        for value in self._values:
            if value is None or (is_number and not isinstance(value, int | float)):
                raise TypeError
        if pa.types.is_temporal(kind):
            return self._integers([_in_ticks_of(kind, value) for value in self._values], pa.int64())
        if pa.types.is_floating(kind):
            with np.errstate(over="ignore"):
                rounded = np.array(self._values, f"f{kind.byte_width}")  # So a float32 0.1 equals 0.1.
            return pa.array(rounded.astype(np.float64))
        if is_number:
            return self._integers(self._values, kind)
        return pa.array(self._values) if pa.types.is_decimal(kind) else pa.array(self._values, kind)

    def _integers(self, numbers: Sequence[float | Fraction], kind: pa.DataType) -> pa.Array:
        """Integers that stand in for these numbers, in a type that holds both them and a column of this `kind`."""
        integers = list(map(self._integer, numbers))
        needs_more_bits = kind == pa.uint64() or max(map(abs, integers)) >= 2**63
        return pa.array(integers, pa.decimal128(38) if needs_more_bits else pa.int64())

    def _integer(self, number: float | Fraction) -> int:
        """An integer with which every stored integer compares as it does with this number."""
        if isinstance(number, float) and math.isnan(number):
            return -_BEYOND if self._operator in ("<", "<=") else _BEYOND
        number = min(max(number, -_BEYOND), _BEYOND)
        if self._operator in ("<", ">="):
            return math.ceil(number)
        if self._operator in ("<=", ">"):
            return math.floor(number)
        return int(number) if number == int(number) else _BEYOND


def _in_ticks_of(kind: pa.DataType, value: Any) -> Fraction:
    """A date, time or duration as a count of a type's unit. Raises `TypeError` if it is another sort of thing."""
    own = pa.array([value])
    sort, unit = _sort_and_unit(kind)
    own_sort, own_unit = _sort_and_unit(own.type)
    if own_sort != sort and (sort, own_sort) != ("date", "timestamp"):  # A stored date counts as its midnight.
        raise TypeError
    nanoseconds = _ticks(own)[0].as_py() * _NANOSECONDS[own_unit]
    return Fraction(nanoseconds, _NANOSECONDS[unit])


def _sort_and_unit(kind: pa.DataType) -> tuple[str, str]:
    """What a temporal type measures, and in what. Raises `TypeError` for any other type."""
    if pa.types.is_date(kind):
        return "date", "day" if pa.types.is_date32(kind) else "ms"
    if pa.types.is_timestamp(kind):
        return "timestamp", kind.unit
    if pa.types.is_time(kind):
        return "time", kind.unit
    if pa.types.is_duration(kind):
        return "duration", kind.unit
    raise TypeError


def _ticks(times: pa.Array) -> pa.Array:
    """The integers that a temporal array stores, which count its unit."""
    return times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
