"""Making a table of Python values, and finding the few records that stand in the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import summary
from streamshard.format.schema import TypeConflict, concat
from streamshard.format.values import from_samples
from streamshard.inputs import declared
from streamshard.inputs.parts import Request

Reject = Callable[[int, InputError], None]  # Raises, or else the row is left out.


def sift(count: int, attempt: Callable[[int, int], None], reject: Reject) -> list[int]:
    """Offers `count` rows to `attempt(start, stop)` in order, and returns those that it took.

    An attempt takes all its rows or raises `InputError`. A row is rejected only when it fails alone. The stretches
    double after each success, so the work stays in proportion to the rows however many are bad.
    """
    kept: list[int] = []
    start, width = 0, count
    while start < count:
        stop = min(start + width, count)
        try:
            attempt(start, stop)
        except InputError as error:
            if stop - start == 1:
                error.row = start
                reject(start, error)
                start = stop
            width = error.row if error.row and error.row < stop - start and stop > start else 1
        else:
            kept += range(start, stop)
            start, width = stop, 2 * width
    return kept


def advice(error: InputError) -> str:
    """What settles an error about a record's types."""
    return f"Fix the record, or pass --type {error.field}=TYPE or --on-error skip." * isinstance(error, TypeConflict)


def to_table(samples: Sequence[Mapping[str, Any]], request: Request, reject: Reject) -> tuple[pa.Table, list[int]]:
    """The samples in their declared types, less those that do not fit the earlier ones, and the rows that are left."""
    types, pieces = request.known(), []

    def attempt(start: int, stop: int) -> None:
        nonlocal types
        table = from_samples(declared.on_values(samples[start:stop], request.options.types))
        rows = declared.on_table(table, request.options.types).to_batches()[0].to_struct_array()
        types = summary.merge(types, summary.summarize_types(rows))
        pieces.append(rows)

    kept = sift(len(samples), attempt, reject)
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(concat(pieces))]) if pieces else pa.table({}), kept
