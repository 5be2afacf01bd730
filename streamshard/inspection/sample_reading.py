"""A stored dataset's samples as Arrow arrays of its whole schema, for the tools that show and export them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.nested import Ints, take
from streamshard.format.portable import without_bfloat16
from streamshard.format.schema import cast
from streamshard.format.values import to_values
from streamshard.source.stored_dataset import Fields, StoredDataset

_READ_BYTES = 4 << 20


def few_at_a_time(numbers: Ints, sizes: NDArray[Any], about: int) -> list[Ints]:
    """Cuts the numbers of some blocks or shards, which have these sizes, into arrays of `about` one size in all."""
    return np.split(numbers, np.flatnonzero(np.diff(np.cumsum(sizes) // about)) + 1)


def read_blocks(stored: StoredDataset, numbers: Ints | None = None, fields: Fields = None) -> Iterator[pa.Array]:
    """Each of these blocks, or of all, in order. Only a few MiB of them are held at once.

    The fields of a group that has none of `fields` are not fetched, and are null.
    """
    contents = stored.manifest
    numbers = np.arange(len(contents.blocks)) if numbers is None else numbers
    for some in few_at_a_time(numbers, contents.all_raw_sizes[numbers], _READ_BYTES):
        yield from (cast(rows, contents.summary.type) for rows in stored.arrays(some, fields))


def read_first(stored: StoredDataset, count: int | None, fields: Fields = None) -> Iterator[pa.Array]:
    """The first `count` samples, or all, as one array for each block."""
    firsts = stored.manifest.first_samples[:-1]
    count = stored.manifest.samples if count is None else min(count, stored.manifest.samples)
    numbers = np.flatnonzero(firsts < count)
    for number, rows in zip(numbers, read_blocks(stored, numbers, fields), strict=True):
        yield rows[: count - int(firsts[number])]


def read_ids(stored: StoredDataset, ids: Ints, fields: Fields = None) -> Iterator[pa.Array]:
    """Reads the samples with these ids, in the order given."""
    contents = stored.manifest
    step = max(1, _READ_BYTES * contents.samples // max(1, int(contents.all_raw_sizes.sum())))
    for start in range(0, len(ids), step):
        wanted, order = np.unique(ids[start : start + step], return_inverse=True)
        numbers, starts = np.unique(np.searchsorted(contents.first_samples, wanted, "right") - 1, return_index=True)
        blocks = zip(numbers, np.split(wanted, starts[1:]), read_blocks(stored, numbers, fields), strict=True)
        picked = [take(rows, some - contents.first_samples[number]) for number, some, rows in blocks]
        yield take(pa.concat_arrays(picked), order)


def as_dicts(rows: pa.Array) -> list[dict[str, Any]]:
    """A struct array's samples as dicts of Python values."""
    return to_values(without_bfloat16(rows))
