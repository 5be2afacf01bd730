"""Jagged arrays: a batch's samples end to end along the first axis, and offsets that say where each starts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty
from streamshard.batching.columns import Batch, Column, Dense, Ragged
from streamshard.batching.fields import Field, batch_dtype
from streamshard.batching.gathers import Arrays, Picks, gather
from streamshard.batching.keys import LENGTHS, OFFSETS, VALID
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of, spans, take

_TAKEN_AT_ONCE = 1 << 18  # Bytes, few enough to stay in the processor's cache until they are in their batches.


def gather_jagged(column: Column, field: Field, pad: float, picks: Picks) -> dict[str, Iterator[Any]]:
    """The keys that a jagged field has in a batch, each with its value in every batch of the picks."""
    assert field.dtype is not None
    valid = column.valid[picks.rows] if isinstance(column, Dense | Ragged) and column.valid is not None else None
    inner: Any = field.shape[1:]
    if isinstance(column, Ragged):
        ends = offsets_of(column.shapes[picks.rows, 0])
        values = _joined(column, picks, ends[picks.offsets], inner, batch_dtype(field.dtype, field.parsed, pad))
    else:
        present = np.ones(len(picks.rows), bool) if valid is None else valid
        ends = offsets_of(present) * (field.shape[0] or 0)
        without_nulls = Picks(picks.rows[present], offsets_of(present)[picks.offsets])
        stacked = gather(column, field, pad, without_nulls, 1)[field.name]
        shapes = ((total, *inner) for total in np.diff(ends[picks.offsets]).tolist())
        values = map(np.ndarray.reshape, stacked, shapes)
    keys = {field.name: values, field.name + OFFSETS: _offsets(ends, picks)}
    return keys if valid is None else keys | {field.name + VALID: picks.split(valid)}


def _offsets(ends: Ints, picks: Picks) -> Arrays:
    """Each batch's offsets, given the running total of the lengths of all picks."""
    firsts, counts = picks.offsets[:-1], np.diff(picks.offsets) + 1
    places = Picks(spans(firsts, counts), offsets_of(counts))
    return places.split(ends[places.rows] - np.repeat(ends[firsts], counts))


def _joined(column: Ragged, picks: Picks, bounds: Ints, inner: Sequence[int], dtype: np.dtype[Any]) -> Arrays:
    """Each batch's samples end to end. `bounds` is the running total of the batches' lengths."""
    samples, narrow = column.as_bytes(), column.flat.dtype
    groups = bounds[:-1] * (math.prod(inner) * narrow.itemsize) // _TAKEN_AT_ONCE
    firsts = np.unique(groups, return_index=True)[1].tolist()
    for first, last in itertools.pairwise([*firsts, len(groups)]):
        taken = take(samples, picks.rows[picks.offsets[first] : picks.offsets[last]])
        own = (bounds[first : last + 1] - bounds[first]).tolist()
        values = np.ndarray((own[-1], *inner), narrow, taken.buffers()[2])
        for start, end in itertools.pairwise(own):
            batch = empty((end - start, *inner), dtype)
            batch[...] = values[start:end]
            yield batch


def join_arrays(name: str, given: Sequence[NDArray[Any] | None], dtype: np.dtype[Any], shape: Sequence[int]) -> Batch:
    """The values and offsets of these samples. Where all are None, their further axes are those of `shape`."""
    present = [array for array in given if array is not None]
    filled = [array for array in present if len(array)] or present[:1] or [np.zeros((0, *shape[1:]))]
    if other := next((array.shape for array in filled if array.shape[1:] != filled[0].shape[1:]), None):
        raise _further_axes_vary(name, f"one sample is {list(filled[0].shape)} and another {list(other)}")
    lengths = np.array([0 if array is None else len(array) for array in given])
    return {name: np.concatenate(filled, dtype=dtype, casting="unsafe"), name + OFFSETS: offsets_of(lengths)}


def jagged_rows(batch: Batch, name: str, rows: Sequence[int]) -> Batch:
    """The values and offsets of only these rows of a batch."""
    offsets = np.asarray(batch[name + OFFSETS])
    lengths = np.diff(offsets)[rows]
    return {name: batch[name][spans(offsets[rows], lengths)], name + OFFSETS: offsets_of(lengths)}


def is_jagged(batch: Mapping[str, Any], name: str) -> bool:
    """Whether a batch has this array with its offsets, and not beside a stored field that is only called so."""
    values, offsets = batch.get(name), batch.get(f"{name}{OFFSETS}")
    if getattr(offsets, "ndim", 0) != 1 or not getattr(values, "ndim", 0) or f"{name}{LENGTHS}" in batch:
        return False
    assert values is not None and offsets is not None
    return bool(len(offsets) > 1 and offsets[0] == 0 and offsets[-1] == len(values))


def check_jagged(field: Field) -> None:
    """Refuses a stored field whose samples cannot lie end to end."""
    if field.dtype is None or not field.shape:
        raise not_arrays(field.name)
    if None in field.shape[1:]:
        shape = ", ".join("any" if size is None else str(size) for size in field.shape)
        raise _further_axes_vary(field.name, f"its samples are [{shape}]")


def not_arrays(name: str) -> SettingsError:
    return SettingsError(
        f'pad={{"{name}": None}} lays arrays of numbers end to end, and "{name}" does not hold one in each sample. '
        "Leave it out of pad, or make it an array in a sample_transform. With decode, it may also hold sound, a "
        "video or a list of images."
    )


def _further_axes_vary(name: str, found: str) -> SettingsError:
    return SettingsError(
        f'pad={{"{name}": None}} joins samples along their first axis, so no other may vary, but {found}. Put the axis '
        "that varies first in a sample_transform, as with edges.T, or give a number to pad with."
    )
