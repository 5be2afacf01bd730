"""Making a table of Python values, and finding the few records that stand in the way."""

from __future__ import annotations

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


def objects_in(samples: Iterable[Any], types: declared.Types) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    """The dicts at each path in some samples, less those in a field with a declared type, whose keys are no fields."""
    level: dict[Path, list[Any]] = {(): list(samples)}
    for _ in range(MAX_DEPTH + 1):
        deeper: dict[Path, list[Any]] = {}
        for path, values in level.items():
            for items in [value for value in values if type(value) is list]:
                if not _CONTAINERS.isdisjoint(map(type, items)):
                    deeper.setdefault(path, []).extend(items)
            if objects := [value for value in values if issubclass(type(value), dict)]:
                yield path, objects
            inside = defaultdict(list)
            for key, item in [pair for one in objects for pair in one.items() if type(pair[1]) in _CONTAINERS]:
                inside[key].append(item)
            for key, items in inside.items():
                if ".".join(map(str, (*path, key))) not in types:
                    deeper.setdefault((*path, key), []).extend(items)
        if not (level := deeper):
            return


def paths_in(samples: Iterable[Any], types: declared.Types) -> set[Path]:
    """The path of each key that would become a field."""
    return {(*path, key) for path, objects in objects_in(samples, types) for key in set().union(*objects)}


def count_keys(samples: Sequence[Mapping[str, Any]], types: declared.Types, paths: set[Path]) -> None:
    """Adds the samples' keys to `paths`. Raises `InputError`, with the row, if that makes too many."""
    new = paths_in(samples, types) - paths
    for row, sample in enumerate(samples) if len(paths) + len(new) > MAX_KEYS else ():
        for field, value in sample.items():
            paths |= paths_in([{field: value}], types)
            if len(paths) > MAX_KEYS:
                reason = (
                    f"{json.dumps(field)} brings the count of different keys past {MAX_KEYS:,}, and each key is a "
                    f"field. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
                )
                raise InputError(reason, field=field, row=row)
    paths |= new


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
