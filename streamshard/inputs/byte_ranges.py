"""Ranges of a buffer as an Arrow array of bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.format.nested import Ints


def between(data: Any, bounds: Ints) -> pa.Array:
    """The bytes between each bound and the next, without a copy."""
    offsets = pa.py_buffer(bounds.astype(np.int32))
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, offsets, pa.py_buffer(data)])


def picked(data: Any, starts: Ints, stops: Ints) -> pa.Array:
    """A copy of the bytes from each start to its stop. The ranges are in rising order."""
    if not len(starts):
        return pa.array([], pa.binary())
    with_gaps = between(data, np.column_stack([starts, stops]).ravel())
    return with_gaps.take(np.arange(0, len(with_gaps), 2))
