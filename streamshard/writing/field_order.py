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
from streamshard.inputs.records import Keys
from streamshard.inputs.unreadable import Needed

Group = dict[int, Mapping[str, Any]]  # Transformed samples by their rows.

_HELD_BYTES = 64 << 20


def in_file_order(groups: Iterator[Group], records: Sequence[Any], types: Types) -> Iterator[Group]:
    """The same groups, but the first object at each path has None for the file's keys that only later ones pass on."""
    in_file, last_new = Keys(types), 0
    for row, record in enumerate(records):
        known = len(in_file.paths)
        in_file.gather(dict(record))
        last_new = row if len(in_file.paths) > known else last_new
    held, size = [], 0
    for group in filter(None, groups):
        held.append(group)
        if max(group) >= last_new or (size := size + _size(group)) > _HELD_BYTES:
            break
    parents = {path[:-1] for path in in_file.paths if path}
    objects: dict[Path, list[dict[str, Any]]] = {}
    for group in held:
        _collect(list(group.values()), (), parents, objects)
    orders = {path: _order(some, path, in_file.paths) for path, some in objects.items()}
    orders = {path: order for path, order in orders.items() if len(order) > len(objects[path][0])}
    del objects
    while held:
        yield {row: _padded(sample, (), orders) for row, sample in held.pop(0).items()}
    yield from groups


def _size(group: Group) -> int:
    """A guess from the first sample, since a transform may turn a file's name into its content."""
    try:
        return len(group) * snapshot(next(iter(group.values())))[1]
    except Needed:
        return sys.maxsize


def _collect(value: Any, path: Path, wanted: set[Path], found: dict[Path, list[Any]], depth: int = 0) -> None:
    """Gathers the objects at the wanted paths."""
    if path not in wanted or depth > MAX_DEPTH:
        return
    if type(value) is list:
        for item in value:
            _collect(item, path, wanted, found, depth + 1)
    elif issubclass(type(value), dict):
        found.setdefault(path, []).append(value)
        for key, item in value.items():
            _collect(item, (*path, key), wanted, found, depth + 1)


def _order(objects: Sequence[dict[str, Any]], path: Path, in_file: set[Path]) -> list[str]:
    """The first object's keys, and each later key of the file before the added key that follows it."""
    first, placed = objects[0], set(objects[0])
    before: dict[str | None, list[str]] = {key: [] for key in (*first, None)}
    for one in objects:
        if not one.keys() <= placed:
            late: list[str] = []
            for key in one:
                if (*path, key) in in_file:
                    late += [key] * (key not in placed)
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
