"""Joining one field of many blocks into one column."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.batching.columns import Column, Dense, InBlocks, Objects, Ragged
from streamshard.batching.span_copy import CHUNK
from streamshard.batching.spares import spares
from streamshard.format.nested import offsets_of

_LARGEST_GUESS = 512 << 20  # Bytes. From a block of one huge sample, it would be more than the kernel lends.


class Collector:
    """Copies each block's numbers into place as the block arrives, so that its memory serves the next block.

    Touching fresh memory can cost more than decompressing into it, so a pool is never in memory twice.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._flat: NDArray[Any] | None = None
        self._size = self._added = 0
        self._rest: list[Any] = []  # Each block's objects, or the shapes of its samples.
        self._valid: list[NDArray[np.bool_]] = []

    def add(self, column: Column) -> None:
        """Appends one block's column."""
        self._kind = type(column)
        if isinstance(column, Objects):
            self._rest.append(column.array)
            return
        if column.valid is not None:
            self._valid.append(column.valid)
        if isinstance(column, Dense):
            self._added += len(column.array)
            self._shape = column.array.shape[1:]
            self._append(column.array.ravel(), column.array.size // len(column.array) * self._rows)
        else:
            self._rest.append(column.shapes)
            # Pages that are never written cost nothing, so the guess is generous.
            guess = 2 * len(column.flat) * self._rows // len(column.shapes)
            self._append(column.flat, min(guess, _LARGEST_GUESS // column.flat.itemsize))

    def column(self) -> Column:
        """All that was added, as one column."""
        if issubclass(self._kind, InBlocks):
            return self._kind(np.concatenate(self._rest))
        if self._flat is None:
            return Objects(pa.concat_arrays(self._rest))
        valid = np.concatenate(self._valid) if self._valid else None
        if self._kind is Dense:
            return Dense(self._flat[: self._size].reshape(self._added, *self._shape), valid)
        shapes = np.concatenate(self._rest)
        sizes = shapes.prod(1)
        # With room after the last sample, a slice as wide as the widest sample can start at any of them.
        self._append(np.zeros(max(CHUNK, sizes.max()), bool), 0)
        return Ragged(self._flat[: self._size], offsets_of(sizes), shapes, valid)

    def _append(self, values: NDArray[Any], expected: int) -> None:
        """Copies values to the end of the flat array, which is made for the `expected` count and grows if need be."""
        flat = self._flat
        end = self._size + len(values)
        if flat is None:
            flat = spares.empty(max(end, expected), values.dtype)
        elif end > len(flat) or not np.can_cast(values.dtype, flat.dtype):
            room = len(flat) if end <= len(flat) else max(2 * end, expected)
            old = flat
            flat = spares.empty(room, np.promote_types(flat.dtype, values.dtype))
            flat[: self._size] = old[: self._size]
        flat[self._size : end] = values
        self._flat = flat
        self._size = end
