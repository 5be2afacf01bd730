"""Where a batch's large arrays are made. A reader has them made in shared memory, which saves copying them there."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


class _ThreadsAllocator(threading.local):
    def __init__(self) -> None:
        self.empty: Allocator = np.empty


_current = _ThreadsAllocator()


@contextlib.contextmanager
def allocating(allocator: Allocator) -> Iterator[None]:
    """Has this thread's batches made in the allocator's memory meanwhile."""
    before = _current.empty
    _current.empty = allocator
    try:
        yield
    finally:
        _current.empty = before


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array for the batch that is being made. No later batch may use it, as its memory goes with this one."""
    return _current.empty(shape, dtype)


def widened(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A batch's values in the type in which they are delivered."""
    if values.dtype == dtype:
        return values
    wide = _current.empty(values.shape, dtype)
    wide[...] = values
    return wide


def taken(array: NDArray[Any], rows: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """These rows of an array, as a batch's array of this type. `rows` may have several axes."""
    if not array.flags.c_contiguous:  # take would first copy all of it.
        return widened(array[rows], dtype)
    if array.dtype != dtype:
        return widened(array.take(rows, 0), dtype)
    # In its default mode, take would fill a buffer and copy that.
    return array.take(rows, 0, empty((*rows.shape, *array.shape[1:]), dtype), "clip")
