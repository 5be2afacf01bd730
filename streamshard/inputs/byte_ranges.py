"""Ranges of a buffer as an Arrow array of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of


def between(data: Any, bounds: NDArray[Any], is_null: NDArray[np.bool_] | None = None) -> pa.Array:
    """The bytes between each bound and the next, without a copy and without importing pandas."""
    valid = None if is_null is None else pa.py_buffer(np.packbits(~is_null, bitorder="little"))
    offsets = pa.py_buffer(bounds.astype(np.int32))
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [valid, offsets, pa.py_buffer(data)])


def whole(data: bytes) -> pa.Array:
    """An array of this one value."""
    return between(data, np.array([0, len(data)]))


def of_values(values: Sequence[bytes | memoryview | None], data: memoryview | None = None) -> pa.Array:
    """An array of these values. They are not copied if `data` already has them end to end."""
    bounds = offsets_of(np.array([len(value or b"") for value in values]))
    is_null = np.array([value is None for value in values], bool)
    return between(b"".join(filter(None, values)) if data is None else data, bounds, is_null)


def picked(data: Any, starts: Ints, stops: Ints) -> pa.Array:
    """A copy of the bytes from each start to its stop. The ranges are in rising order."""
    if not len(starts):
        return pa.array([], pa.binary())
    with_gaps = between(data, np.column_stack([starts, stops]).ravel())
    return with_gaps.take(np.arange(0, len(with_gaps), 2))
