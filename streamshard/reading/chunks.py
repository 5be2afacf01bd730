"""Copying many stretches of one array to their places in batches, with two numpy calls a batch.

A stretch is copied in chunks of one size, each a single element to numpy. Its last chunk runs over into what follows,
and since chunks are written in order, the next stretch overwrites that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of, spans

CHUNK = 64  # Values. The source must have this many after the end of any stretch.


def copied(
    flat: NDArray[Any], starts: Ints, sizes: Ints, places: Ints, offsets: Ints, totals: Ints, dtype: np.dtype[Any]
) -> Iterator[NDArray[Any]]:
    """For each batch, `totals` zeros with its stretches, which `offsets` bounds, copied to their rising `places`."""
    counts = -(-sizes // CHUNK)
    within = spans(np.zeros_like(counts), counts) * CHUNK
    sources, targets = np.repeat(starts, counts) + within, np.repeat(places, counts) + within
    chunks, narrow, size = _as_chunks(flat), flat.dtype, dtype.itemsize
    kind = np.dtype((np.void, CHUNK * size))
    for (first, end), total in zip(
        itertools.pairwise(offsets_of(counts)[offsets].tolist()), totals.tolist(), strict=True
    ):
        batch = np.zeros(total + CHUNK, dtype)
        values = chunks[sources[first:end]].view(narrow).astype(dtype, copy=False).view(kind)
        np.ndarray((total + 1,), kind, batch, 0, (size,))[targets[first:end]] = values
        yield batch[:total]


def _as_chunks(flat: NDArray[Any]) -> NDArray[Any]:
    """Element i is the chunk that starts at value i."""
    return np.ndarray((len(flat) - CHUNK + 1,), np.dtype((np.void, CHUNK * flat.itemsize)), flat, 0, flat.strides)
