"""The keys of a batch that are no fields: its samples' ids, and those that say what in an array is not padding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

ID_KEYS = ("_id", "_source")
LENGTHS = "_lengths"  # Each sample's size along its first axis.
SHAPES = "_shapes"  # Each sample's size along all its axes.
VALID = "_valid"  # Whether each sample has a value, and not a null.
OFFSETS = "_offsets"  # In place of the sizes, where each sample of a jagged array starts, and the last ends.
SUFFIXES = (LENGTHS, SHAPES, VALID)


def suffixes_of(varies: Sequence[bool], nullable: bool) -> tuple[str, ...]:
    """The endings of an array's keys, given which axes of its samples vary and whether any may be null."""
    needed = {LENGTHS: any(varies), SHAPES: any(varies[1:]), VALID: nullable}
    return tuple(suffix for suffix in SUFFIXES if needed[suffix])


def describing_keys(
    name: str, suffixes: Collection[str], shapes: NDArray[Any] | None, valid: NDArray[Any] | None
) -> dict[str, NDArray[Any]]:
    """The keys with these endings. `shapes` and `valid` have a row for each sample, or are None if not needed."""
    keys = {}
    if shapes is not None and LENGTHS in suffixes:
        keys[name + LENGTHS] = shapes[:, 0].copy()
    if shapes is not None and SHAPES in suffixes:
        keys[name + SHAPES] = shapes
    if valid is not None and VALID in suffixes:
        keys[name + VALID] = valid
    return keys


def without_ids(keys: Mapping[str, Any], but: Collection[str] = ()) -> dict[str, Any]:
    """A batch or a step's marks without the `ID_KEYS`, except for those named."""
    return {name: value for name, value in keys.items() if name in but or name not in ID_KEYS}


def is_describing(key: str, names: Collection[str]) -> bool:
    """Whether a key describes the array under one of these names."""
    return key.endswith(SUFFIXES) and key.rpartition("_")[0] in names
