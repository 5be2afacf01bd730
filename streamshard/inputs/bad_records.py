"""Making a table of many records at once, while finding and rejecting the few that cannot be stored."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import summary
from streamshard.format.nested import batch_of, is_record, rows_of
from streamshard.format.schema import TypeConflict, concat
from streamshard.format.values import from_samples
from streamshard.inputs import declared
from streamshard.inputs.interface import Request
from streamshard.inputs.unreadable import raising_faults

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


def advice(error: InputError, objects: bool = False) -> str:
    """What to tell the user if the error is a conflict of types. `objects` means JSON or Python samples."""
    if not isinstance(error, TypeConflict):
        return ""
    # A table's text is not taken for JSON unless it is JSON already.
    nested = objects and any(pa.types.is_list(kind) or is_record(kind) for kind in error.types)
    kind = "bytes" if pa.binary() in error.types else "json" if nested else "string"
    return f"Fix the record, or pass --type {shlex.quote(f'{error.field}={kind}')} or --on-error skip."


def to_table(samples: Sequence[Mapping[str, Any]], request: Request, reject: Reject) -> tuple[pa.Table, list[int]]:
    """`decoded_table` for samples that are Python values."""

    def decode(start: int, stop: int) -> pa.Table:
        with raising_faults():
            return from_samples(declared.on_values(samples[start:stop], request.options.types))

    return decoded_table(len(samples), decode, request, reject)


def decoded_table(
    count: int, decode: Callable[[int, int], pa.Table], request: Request, reject: Reject
) -> tuple[pa.Table, list[int]]:
    """A table of `count` records in their declared types, and the numbers of the records that are in it.

    A record is rejected if `decode(start, stop)` fails on it, or if its types conflict with the earlier samples'.
    """
    types, pieces = request.known(), []

    def attempt(start: int, stop: int) -> None:
        nonlocal types
        rows = rows_of(declared.on_table(decode(start, stop), request.options.types))
        types = summary.merge(types, summary.summarize_types(rows))
        pieces.append(rows)

    kept = sift(count, attempt, reject)
    return pa.Table.from_batches([batch_of(concat(pieces))]) if pieces else pa.table({}), kept
