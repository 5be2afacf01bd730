"""Making a table of Python values, and finding the few records that stand in the way."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import summary
from streamshard.format.nested import Path
from streamshard.format.schema import MAX_DEPTH, TypeConflict, concat
from streamshard.format.values import JsonObject, from_samples
from streamshard.inputs import declared
from streamshard.inputs.parts import Request
from streamshard.inputs.unreadable import raising_faults

Reject = Callable[[int, InputError], None]  # Raises, or else the row is left out.

# Each key is a column with a cell for every line, so keys that are really data (ids, words) take quadratic memory.
MAX_KEYS = 10_000
_CONTAINERS = frozenset({dict, JsonObject, list})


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
    """What settles an error about a record's types. `objects` says that the samples were JSON or Python values."""
    if not isinstance(error, TypeConflict):
        return ""
    # A table's text is not taken for JSON unless it is JSON already.
    nested = objects and re.search(r"holds? (lists|objects)[,.]", error.reason)
    kind = "bytes" if re.search(r"holds? bytes[,.]", error.reason) else "json" if nested else "string"
    return f"Fix the record, or pass --type {shlex.quote(f'{error.field}={kind}')} or --on-error skip."


class Keys:
    """Counts the different keys of some JSON samples, at every depth."""

    def __init__(self, types: declared.Types) -> None:
        self.paths: set[Path] = set()
        # The keys inside a field that has a declared type do not become fields.
        self._opaque = {tuple(name.split(".")) for name in types} | {(name,) for name in types}

    def add(self, sample: Mapping[str, Any]) -> InputError | None:
        """An error if the sample brings too many."""
        for field, value in sample.items():
            self.gather(value, (field,))
            if len(self.paths) > MAX_KEYS:
                reason = (
                    f"{json.dumps(field)} brings the count of different keys past {MAX_KEYS:,}, and each key is a "
                    f"field. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
                )
                return InputError(reason, field=field)
        return None

    def gather(self, value: Any, path: Path = (), depth: int = 0) -> None:
        """Notes the paths in a value, however many."""
        self.paths.add(path)
        if type(value) not in _CONTAINERS or path in self._opaque or depth > MAX_DEPTH:
            return
        if type(value) is not list:
            for key, item in value.items():
                self.gather(item, (*path, key), depth + 1)
        elif not _CONTAINERS.isdisjoint(map(type, value)):
            for item in value:
                self.gather(item, path, depth + 1)


def to_table(samples: Sequence[Mapping[str, Any]], request: Request, reject: Reject) -> tuple[pa.Table, list[int]]:
    """The samples in their declared types, less those that do not fit the earlier ones, and the rows that are left."""
    types, pieces = request.known(), []

    def attempt(start: int, stop: int) -> None:
        nonlocal types
        with raising_faults():
            table = from_samples(declared.on_values(samples[start:stop], request.options.types))
        rows = declared.on_table(table, request.options.types).to_batches()[0].to_struct_array()
        types = summary.merge(types, summary.summarize_types(rows))
        pieces.append(rows)

    kept = sift(len(samples), attempt, reject)
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(concat(pieces))]) if pieces else pa.table({}), kept
