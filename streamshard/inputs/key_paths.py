"""Finding the keys in samples made of dicts, each of which becomes a field, and refusing too many of them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from streamshard.errors import InputError
from streamshard.format.nested import Path
from streamshard.format.schema import MAX_DEPTH
from streamshard.format.values import JsonObject
from streamshard.inputs import declared

# Each key is a column with a cell for every line, so keys that are really data (ids, words) take quadratic memory.
MAX_KEYS = 10_000
MAX_CELLS = 50_000_000
_MAX_STRUCT_CELLS = 1 << 28  # objects times keys, at one path
_CONTAINERS = frozenset({dict, JsonObject, list})


def objects_in(samples: Iterable[Any], types: declared.Types) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    """Each path in the samples, and the dicts found there. Fields with a declared type are not looked into."""
    level: dict[Path, list[Any]] = {(): list(samples)}
    for _ in range(MAX_DEPTH + 1):
        deeper: dict[Path, list[Any]] = {}
        for path, values in level.items():
            lists = [value for value in values if type(value) is list]
            for items in lists:
                if not _CONTAINERS.isdisjoint(map(type, items)):
                    deeper.setdefault(path, []).extend(items)
            if objects := [value for value in values if issubclass(type(value), dict)]:
                yield path, objects
            for key, items in _containers_by_key(objects).items():
                if ".".join(map(str, (*path, key))) not in types:
                    deeper.setdefault((*path, key), []).extend(items)
        if not deeper:
            return
        level = deeper


def _containers_by_key(objects: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """Collects the dicts and lists that these dicts hold, under their keys."""
    found = defaultdict(list)
    for one in objects:
        for key, item in one.items():
            if type(item) in _CONTAINERS:
                found[key].append(item)
    return found


def paths_in(samples: Iterable[Any], types: declared.Types) -> set[Path]:
    """The path of each key that would become a field."""
    return {(*path, key) for path, objects in objects_in(samples, types) for key in set().union(*objects)}


def count_keys(samples: Sequence[Mapping[str, Any]], types: declared.Types, paths: set[Path]) -> None:
    """Adds the samples' keys to `paths`. Raises `InputError`, with the row, if that makes too many."""
    found = [(path, len(objects), set().union(*objects)) for path, objects in objects_in(samples, types)]
    new = {(*path, key) for path, _, keys in found for key in keys} - paths
    if len(paths) + len(new) > MAX_KEYS:
        _refuse_field_past_limit(samples, types, paths)
    for path, count, keys in found:
        if path and count * len(keys) > _MAX_STRUCT_CELLS:
            field = ".".join(map(str, path))
            reason = (
                f"{json.dumps(field)} holds {count:,} objects with {len(keys):,} different keys, and each object would "
                f"get them all. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
            )
            first_row = next(row for row, sample in enumerate(samples) if path[0] in sample)
            raise InputError(reason, field=path[0], row=first_row)
    paths |= new


def _refuse_field_past_limit(samples: Sequence[Mapping[str, Any]], types: declared.Types, paths: set[Path]) -> None:
    """Adds keys to `paths` a field at a time, and raises `InputError` for the one that passes `MAX_KEYS`."""
    for row, sample in enumerate(samples):
        for field, value in sample.items():
            paths |= paths_in([{field: value}], types)
            if len(paths) > MAX_KEYS:
                reason = (
                    f"{json.dumps(field)} brings the count of different keys past {MAX_KEYS:,}, and each key is a "
                    f"field. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
                )
                raise InputError(reason, field=field, row=row)
