"""Copying many spans of one array to their places in batches, with two numpy calls a batch.

A span is copied in chunks of one size, each a single element to numpy. Its last chunk spills over into what follows,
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
    """Each batch as one flat array of zeros, with its spans copied in.

    Args:
        flat: The values to copy from.
        starts: Where each span starts in `flat`.
        sizes: The values in each span.
        places: Where each span goes in its batch. They rise within a batch.
        offsets: Batch `i` has the spans from `offsets[i]` up to `offsets[i + 1]`.
        totals: The values in each batch.
        dtype: The batches' type.
        allocate: Makes a batch's array.
    """
    counts = -(-sizes // CHUNK)  # The chunks of each span.
    before = offsets_of(counts)
    bounds = before[offsets]  # The first chunk of each batch.
    # With these, chunk n of all is copied from its span's start plus n * CHUNK, to its span's place plus the same.
    starts = starts - CHUNK * before[:-1]
    places = places - CHUNK * before[:-1]
    chunks = _as_chunks(flat)
    narrow = flat.dtype
    size = dtype.itemsize
    kind = np.dtype((np.void, CHUNK * size))
    together = max(1, _AT_ONCE * len(totals) // max(1, int(bounds[-1])))  # Batches.
    for low in range(0, len(totals), together):
        own = bounds[low : low + together + 1]
        spans = slice(offsets[low], offsets[low + len(own) - 1])
        running = np.arange(own[0], own[-1]) * CHUNK
        sources = starts[spans].repeat(counts[spans]) + running
        targets = places[spans].repeat(counts[spans]) + running
        ranges = itertools.pairwise((own - own[0]).tolist())
        for (first, end), total in zip(ranges, totals[low : low + together].tolist(), strict=True):
            batch = allocate((total + CHUNK,), dtype)
            batch.view(np.uint8).fill(0)  # Nearly twice as fast as filling wider numbers.
            values = chunks[sources[first:end]].view(narrow).astype(dtype, copy=False).view(kind)
            np.ndarray((total + 1,), kind, batch, 0, (size,))[targets[first:end]] = values
            yield batch[:total]


def _as_chunks(flat: NDArray[Any]) -> NDArray[Any]:
    """Element i is the chunk that starts at value i."""
    return np.ndarray((len(flat) - CHUNK + 1,), np.dtype((np.void, CHUNK * flat.itemsize)), flat, 0, flat.strides)
