"""Copying many spans of one array to their places in batches, with two numpy calls a batch.

A span is copied in chunks of one size, each a single element to numpy. Its last chunk runs over into what follows,
and since chunks are written in order, the next span overwrites that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import Allocator
from streamshard.format.nested import Ints, offsets_of

CHUNK = 64  # Values. The source must have this many after the end of any span.
_AT_ONCE = 8192  # Chunks whose addresses are worked out together, and stay in the processor's cache.


def copied(
    flat: NDArray[Any],
    starts: Ints,
    sizes: Ints,
    places: Ints,
    offsets: Ints,
    totals: Ints,
    dtype: np.dtype[Any],
    allocate: Allocator = np.empty,
) -> Iterator[NDArray[Any]]:
    """For each batch, `totals` zeros with its spans, which `offsets` bounds, copied to their rising `places`."""
    counts = -(-sizes // CHUNK)
    before = offsets_of(counts)
    bounds, shifts = before[offsets], CHUNK * before[:-1]
    starts, places = starts - shifts, places - shifts
    chunks, narrow, size = _as_chunks(flat), flat.dtype, dtype.itemsize
    kind, step = np.dtype((np.void, CHUNK * size)), max(1, _AT_ONCE * len(totals) // max(1, int(bounds[-1])))
    for group in range(0, len(totals), step):
        own = bounds[group : group + step + 1]
        span, running = slice(offsets[group], offsets[group + len(own) - 1]), np.arange(own[0], own[-1]) * CHUNK
        sources, targets = starts[span].repeat(counts[span]) + running, places[span].repeat(counts[span]) + running
        each = zip(itertools.pairwise((own - own[0]).tolist()), totals[group : group + step].tolist(), strict=True)
        for (first, end), total in each:
            batch = allocate((total + CHUNK,), dtype)
            batch.view(np.uint8).fill(0)  # Nearly twice as fast as filling wider numbers.
            values = chunks[sources[first:end]].view(narrow).astype(dtype, copy=False).view(kind)
            np.ndarray((total + 1,), kind, batch, 0, (size,))[targets[first:end]] = values
            yield batch[:total]


def _as_chunks(flat: NDArray[Any]) -> NDArray[Any]:
    """Element i is the chunk that starts at value i."""
    return np.ndarray((len(flat) - CHUNK + 1,), np.dtype((np.void, CHUNK * flat.itemsize)), flat, 0, flat.strides)
