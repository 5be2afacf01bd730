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
MAX_KEYS, MAX_CELLS = 10_000, 50_000_000
_MAX_STRUCT_CELLS = 1 << 28  # objects times keys, at one path
_CONTAINERS = frozenset({dict, JsonObject, list})


def objects_in(samples: Iterable[Any], types: declared.Types) -> Iterator[tuple[Path, list[dict[str, Any]]]]:
    """Each path in the samples, and the dicts found there. Fields with a declared type are not looked into."""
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
    found = [(path, len(objects), set().union(*objects)) for path, objects in objects_in(samples, types)]
    new = {(*path, key) for path, _, keys in found for key in keys} - paths
    for row, sample in enumerate(samples) if len(paths) + len(new) > MAX_KEYS else ():
        for field, value in sample.items():
            paths |= paths_in([{field: value}], types)
            if len(paths) > MAX_KEYS:
                reason = (
                    f"{json.dumps(field)} brings the count of different keys past {MAX_KEYS:,}, and each key is a "
                    f"field. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
                )
                raise InputError(reason, field=field, row=row)
    for path, count, keys in found:
        if path and count * len(keys) > _MAX_STRUCT_CELLS:
            field = ".".join(map(str, path))
            reason = (
                f"{json.dumps(field)} holds {count:,} objects with {len(keys):,} different keys, and each object would "
                f"get them all. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
            )
            raise InputError(reason, field=path[0], row=next(row for row, one in enumerate(samples) if path[0] in one))
    paths |= new
