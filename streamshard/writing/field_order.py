"""The order of the keys that a transform passes on from JSON, which is part of a dataset's fingerprint.

With `{**sample, "added": 1}`, a key that only later records have comes before "added", as it does if all have it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamshard.format.nested import Path
from streamshard.format.schema import MAX_DEPTH
from streamshard.format.snapshot import snapshot
from streamshard.inputs.declared import Types
from streamshard.inputs.key_paths import objects_in, paths_in
from streamshard.inputs.unreadable import Needed

Transformed = list[tuple[int, Mapping[str, Any]]]  # Transformed samples, each with the row that it came from.

_AT_ONCE = 256  # records
_HELD_BYTES = 64 << 20


def in_file_order(batches: Iterator[Transformed], records: Sequence[Any], types: Types) -> Iterator[Transformed]:
    """The same samples, but the first object at each path has None for the keys that only later ones pass on."""
    in_file = set[Path]()
    last_new = 0
    for start in range(0, len(records), _AT_ONCE):
        if new := paths_in(records[start : start + _AT_ONCE], types) - in_file:
            in_file |= new
            last_new = start + _AT_ONCE - 1
    held = []
    size = 0
    for some in filter(None, batches):
        held.append(some)
        if some[-1][0] >= last_new or (size := size + _size(some)) > _HELD_BYTES:
            break
    orders = {
        path: order
        for path, objects in objects_in((sample for some in held for _, sample in some), types)
        if len(order := _order(objects, path, in_file)) > len(objects[0])
    }
    while held:
        yield [(row, _padded(sample, (), orders)) for row, sample in held.pop(0)]
    yield from batches


def _size(some: Transformed) -> int:
    """The samples' bytes, guessed from the first, since a transform may turn a file's name into its content."""
    try:
        return len(some) * snapshot(some[0][1])[1]
    except Needed:
        return sys.maxsize


def _order(objects: Sequence[dict[str, Any]], path: Path, in_file: set[Path]) -> list[str]:
    """The first object's keys, and each later key of the file before the added key that follows it."""
    first = objects[0]
    placed = set(objects[0])
    before: dict[str | None, list[str]] = {key: [] for key in (*first, None)}
    for one in objects:
        if not one.keys() <= placed:
            late: list[str] = []
            for key in one:
                if (*path, key) in in_file:
                    if key not in placed:
                        late.append(key)
                elif key in first:
                    before[key] += late
                    late = []
            before[None] += late
            placed.update(one)
    return [name for key in first for name in (*before[key], key)] + before[None]


def _padded(value: Any, path: Path, orders: dict[Path, list[str]], depth: int = 0) -> Any:
    """A copy in which the first object at each path has the keys of its order, which is then used up."""
    if not orders or depth > MAX_DEPTH:
        return value
    if type(value) is list:
        return [_padded(item, path, orders, depth + 1) for item in value]
    if not issubclass(type(value), dict):
        return value
    empty = dict.fromkeys(orders.pop(path, ()))
    return empty | {key: _padded(item, (*path, key), orders, depth + 1) for key, item in value.items()}
