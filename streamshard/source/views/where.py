"""`Source.where`: a filter on the index."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import SettingsError
from streamshard.format.nested import find, type_at
from streamshard.format.schema import cast, describe, widen
from streamshard.order.id_set import Bools
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.comparing import MEMBERSHIP, OPERATORS, Comparison, plain
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import View


class Where(Filter):
    """The filter that compares an index field with a value, or with a list of values."""

    def __init__(self, field: str, operator: str, value: Any) -> None:
        if operator not in OPERATORS:
            raise SettingsError(f"where has no operator {operator!r:.80}. Use {', '.join(OPERATORS)}.")
        value = plain(value)
        several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        if several != (operator in MEMBERSHIP):
            wanted = "one value" if several else "a list of values"
            raise SettingsError(f"where({field!r}, {operator!r}, ...) takes {wanted}, not {_brief(value)}.")
        self._field = field
        self.reads = [field]
        self._operator = operator
        self._values = list(map(plain, value)) if several else [value]
        self._comparison = Comparison(operator, self._values)
        self.empty = f"No sample has {field} {operator} {_brief(value)}, so the view would be empty."

    def describe(self, view: View) -> str:
        values = sorted(map(repr, self._values))  # A set of texts has another order in each process.
        return f"where exactly {self._operator} {values} {[part.column_digest(self._field) for part in view.parts]}"

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        for column in _in_one_type(view.parts[part], self._field):
            if self._values == [None] and self._operator in ("==", "!="):
                yield np.asarray(column.is_null() if self._operator == "==" else column.is_valid(), bool)
            elif column.null_count:  # A null passes no comparison.
                passes = np.array(column.is_valid(), bool)
                passes[np.flatnonzero(passes)] = self._test(column.drop_null())
                yield passes
            else:
                yield self._test(column)

    def _test(self, column: pa.Array) -> Bools:
        """Applies the comparison to a column without nulls, and returns a bool for each value."""
        try:
            return self._comparison(column)
        except (pa.ArrowException, TypeError, OverflowError):
            reason = f"holds {describe(column.type)}, which cannot be compared with {_brief(self._values[0])}"
            raise SettingsError(f"The field {self._field!r} {reason}.") from None


def _in_one_type(part: StoredDataset, field: str) -> Iterator[pa.Array]:
    """Yields an index column in chunks of one type. If only some shards have wide floats, all are widened."""
    fields = part.manifest.summary.type
    path = find(fields, field)
    widest = type_at(fields, path) if path else pa.null()
    kind = None
    for column in part.column_in_chunks(field):
        if pa.types.is_floating(widest) and column.type != widest:
            # The summary's type may be too wide, since a version from before an append has today's summary.
            kind = kind or functools.reduce(widen, (one.type for one in part.column_in_chunks(field)))
            column = cast(column, kind)
        yield column


def _brief(value: Any) -> str:
    """Returns a short `repr` for a message, at a cost that does not grow with the value's size."""
    shortened = reprlib.Repr()
    shortened.maxstring = 80
    shortened.maxother = 80
    return shortened.repr(value)
