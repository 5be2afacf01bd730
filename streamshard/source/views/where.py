"""`Source.where`: a filter on the index."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.schema import describe
from streamshard.order.id_set import Bools
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import View

_COMPARISONS = {
    "==": "equal",
    "!=": "not_equal",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
}
_MEMBERSHIP = ("in", "not in")


class Where(Filter):
    def __init__(self, field: str, operator: str, value: Any) -> None:
        if operator not in (*_COMPARISONS, *_MEMBERSHIP):
            raise SettingsError(f"where has no operator {operator!r}. Use {', '.join([*_COMPARISONS, *_MEMBERSHIP])}.")
        value = _plain(value)
        several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        if several != (operator in _MEMBERSHIP):
            wanted = "one value" if several else "a list of values"
            raise SettingsError(f"where({field!r}, {operator!r}, ...) takes {wanted}, not {value!r}.")
        self._field, self._operator = field, operator
        self._values = list(map(_plain, value)) if several else [value]
        self.empty = f"No sample has {field} {operator} {value!r:.200}, so the view would be empty."

    def describe(self, view: View) -> str:
        return f"where {self._operator} {self._values!r} {[part.column_digest(self._field) for part in view.parts]}"

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        for column in view.parts[part].column_in_parts(self._field):
            nulls = np.asarray(column.is_null(), bool)
            if self._values == [None] and self._operator in ("==", "!="):
                yield nulls if self._operator == "==" else ~nulls
            else:
                # A null passes no comparison.
                passes = np.zeros(len(column), bool)
                passes[~nulls] = self._test(column.drop_null())
                yield passes

    def _test(self, column: pa.Array) -> NDArray[np.bool_]:
        if not len(column) or not self._values:
            return np.full(len(column), self._operator == "not in")
        try:
            column, values = _comparable(column, self._values)
            if self._operator in _MEMBERSHIP:
                found = np.asarray(pc.is_in(column, values), bool)
                return found if self._operator == "in" else ~found
            return np.asarray(pc.call_function(_COMPARISONS[self._operator], [column, values[0]]), bool)
        except (pa.ArrowException, TypeError, OverflowError):
            reason = f"holds {describe(column.type)}, which cannot be compared with {self._values[0]!r}"
            raise SettingsError(f"The field {self._field!r} {reason}.") from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _comparable(column: pa.Array, values: list[Any]) -> tuple[pa.Array, pa.Array]:
    """Both in one type. Text never equals a number, and a float32 0.1 equals 0.1."""
    kind = column.type
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if None in values or (numeric and not all(isinstance(value, int | float) for value in values)):
        raise TypeError
    if not numeric:
        return column, pa.array(values) if pa.types.is_decimal(kind) else pa.array(values, kind)
    if pa.types.is_floating(kind):
        with np.errstate(over="ignore"):
            return column.cast(pa.float64()), pa.array(np.array(values, f"f{kind.byte_width}").astype(np.float64))
    if any(isinstance(value, float) for value in values):
        return column.cast(pa.float64(), safe=False), pa.array(list(map(float, values)))
    wide = pa.decimal128(38) if kind == pa.uint64() or max(map(abs, values)) >= 2**63 else pa.int64()
    return (column.cast(pa.int8()) if kind == pa.bool_() else column).cast(wide), pa.array(map(int, values), wide)
