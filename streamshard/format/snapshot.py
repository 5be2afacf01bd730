"""Copying a sample that its caller may go on to change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from streamshard.format.schema import MAX_DEPTH
from streamshard.format.values import Pairs, is_torch_tensor


def snapshot(value: Any, depth: int = 0) -> tuple[Any, int, object]:
    """A copy that the caller cannot change, about its size, and an outline that is equal for values of equal types."""
    kind = type(value)
    if kind in (float, bool) or value is None or depth > MAX_DEPTH:
        return value, 16, kind
    if kind is int:
        return value, 16, (kind, value < 0, value.bit_length() > 53)
    if isinstance(value, str | bytes):
        return value, 48 + len(value), kind
    if isinstance(value, np.ndarray):
        return value.copy(), 100 + value.nbytes, (value.dtype, value.ndim)
    if isinstance(value, Mapping):
        copies, sizes, outlines = _snapshots(list(value.values()), depth)
        return dict(zip(value, copies, strict=True)), 100 + sum(sizes), (tuple(value), outlines)
    if isinstance(value, Pairs):
        copies, sizes, outlines = _snapshots(value, depth)
        return Pairs.of(copies, value.key_type), 56 + sum(sizes), (value.key_type, frozenset(outlines))
    if isinstance(value, list | tuple):
        if (kinds := frozenset(map(type, value))) <= {int, float, bool}:
            return list(value), 56 + 16 * len(value), kinds
        copies, sizes, outlines = _snapshots(value, depth)
        return list(copies), 56 + sum(sizes), frozenset(outlines)
    if is_torch_tensor(value):
        return value.detach().to("cpu", copy=True), 100 + value.nbytes, (value.dtype, value.ndim)
    if isinstance(value, bytearray | memoryview):
        return snapshot(bytes(value), depth)
    return value, 32, kind


def _snapshots(values: Sequence[Any], depth: int) -> tuple[tuple[Any, ...], ...]:
    """The `snapshot` of each of a container's values, as three tuples: the copies, the sizes and the outlines."""
    return tuple(zip(*[snapshot(value, depth + 1) for value in values], strict=True)) or ((), (), ())
