"""Making a table of many rows at once, while finding the few that cannot be stored."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import summary
from streamshard.format.nested import batch_of, is_record, rows_of
from streamshard.format.schema import TypeConflict, concat
from streamshard.format.summary import Summary
from streamshard.format.values import from_samples
from streamshard.inputs import declared
from streamshard.inputs.unreadable import raising_faults

Failures = Iterator[tuple[int, InputError]]  # Rows by their numbers, each with what is wrong with it.


def sift(count: int, attempt: Callable[[int, int], None]) -> Failures:
    """Offers `count` rows to `attempt(start, stop)` in order, and yields each row that fails alone.

    An attempt takes all its rows or raises `InputError`. The spans double after each success, so the work stays in
    proportion to the rows however many are bad.
    """
    start = 0
    width = count
    while start < count:
        stop = min(start + width, count)
        try:
            attempt(start, stop)
        except InputError as error:
            width = 1
            if stop - start == 1:
                error.row = start
                yield start, error
                start = stop
            elif error.row and error.row < stop - start:
                width = error.row  # The rows before the one at fault are likely to be good.
        else:
            start = stop
            width *= 2


class TableBuilder:
    """Builds a table in the declared types, of the rows that decode and that fit the types of the `earlier` rows."""

    def __init__(self, earlier: Summary, declared_types: declared.Types) -> None:
        self.kept: list[int] = []  # The numbers of the rows that are in the table.
        self._types = earlier
        self._declared = declared_types
        self._arrays: list[pa.Array] = []

    def add(self, count: int, decode: Callable[[int, int], pa.Table]) -> Failures:
        """Adds the `count` rows that `decode(start, stop)` gives, and yields those that are left out."""

        def attempt(start: int, stop: int) -> None:
            rows = rows_of(declared.on_table(decode(start, stop), self._declared))
            self._types = summary.merge(self._types, summary.summarize_types(rows))
            self._arrays.append(rows)
            self.kept += range(start, stop)

        return sift(count, attempt)

    def add_values(self, samples: Sequence[Mapping[str, Any]]) -> Failures:
        """Adds samples that are Python values, and yields those that are left out."""

        def decode(start: int, stop: int) -> pa.Table:
            with raising_faults():
                return from_samples(declared.on_values(samples[start:stop], self._declared))

        return self.add(len(samples), decode)

    def table(self) -> pa.Table:
        """The table of all the rows that were accepted."""
        return pa.Table.from_batches([batch_of(concat(self._arrays))]) if self._arrays else pa.table({})


def advice(error: InputError, objects: bool = False) -> str:
    """What to tell the user if the error is a conflict of types. `objects` means JSON or Python samples."""
    if not isinstance(error, TypeConflict):
        return ""
    if pa.binary() in error.types:
        kind = "bytes"
    elif objects and any(pa.types.is_list(one) or is_record(one) for one in error.types):
        kind = "json"  # A table's text is not taken for JSON unless it is JSON already.
    else:
        kind = "string"
    return f"Fix the record, or pass --type {shlex.quote(f'{error.field}={kind}')} or --on-error skip."
