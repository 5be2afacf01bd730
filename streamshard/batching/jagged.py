"""Jagged arrays: a batch's samples end to end along the first axis, and offsets that say where each starts."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty
from streamshard.batching.columns import Batch, Column, Dense, ListedArrays, Ragged
from streamshard.batching.fields import Field, batch_dtype
from streamshard.batching.gathers import Arrays, Picks, gather
from streamshard.batching.keys import LENGTHS, OFFSETS, describing_keys
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of, spans, take

_TAKEN_AT_ONCE = 1 << 18  # Bytes, few enough to stay in the processor's cache until they are in their batches.


def gather_jagged(column: Column, field: Field, pad: float, picks: Picks) -> dict[str, Iterator[Any]]:
    """The keys that a jagged field has in a batch, each with its value in every batch of the picks."""
    assert field.dtype is not None
    valid = None
    if isinstance(column, Dense | Ragged | ListedArrays) and column.valid is not None:
        valid = column.valid[picks.rows]
    present = np.ones(len(picks.rows), bool) if valid is None else valid
    inner: Any = field.shape[1:]
    if isinstance(column, Ragged):
        ends = offsets_of(column.shapes[picks.rows, 0])
        values = _joined(column, picks, ends[picks.offsets], inner, batch_dtype(field.dtype, field.parsed, pad))
    elif isinstance(column, ListedArrays):
        ends = offsets_of(column.shapes(field, picks.rows)[:, 0] * present)
        values = map(functools.partial(column.joined, field), picks.split(picks.rows))
    else:
        ends = offsets_of(present) * (field.shape[0] or 0)
        without_nulls = Picks(picks.rows[present], offsets_of(present)[picks.offsets])
        stacked = gather(column, field, pad, without_nulls, 1)[field.name]
        shapes = ((total, *inner) for total in np.diff(ends[picks.offsets]).tolist())
        values = map(np.ndarray.reshape, stacked, shapes)
    keys = {field.name: values, field.name + OFFSETS: _offsets(ends, picks)}
    described = describing_keys(field.name, field.suffixes, None, valid)
    return keys | {key: picks.split(flags) for key, flags in described.items()}


def _offsets(ends: Ints, picks: Picks) -> Arrays:
    """Each batch's offsets, given the running total of the lengths of all picks."""
    firsts = picks.offsets[:-1]
    counts = np.diff(picks.offsets) + 1
    places = Picks(spans(firsts, counts), offsets_of(counts))
    return places.split(ends[places.rows] - np.repeat(ends[firsts], counts))


def _joined(column: Ragged, picks: Picks, bounds: Ints, inner: Sequence[int], dtype: np.dtype[Any]) -> Arrays:
    """Each batch's samples end to end. `bounds` is the running total of the batches' lengths."""
    samples = column.as_bytes()
    narrow = column.flat.dtype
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


def jagged_rows(batch: Batch, name: str, rows: Sequence[int]) -> Batch:
    """The values and offsets of only these rows of a batch."""
    offsets = np.asarray(batch[name + OFFSETS])
    lengths = np.diff(offsets)[rows]
    return {name: batch[name][spans(offsets[rows], lengths)], name + OFFSETS: offsets_of(lengths)}


def is_jagged(batch: Mapping[str, Any], name: str) -> bool:
    """Whether a batch has this array with its offsets, and not beside a stored field that is only called so."""
    values = batch.get(name)
    offsets = batch.get(f"{name}{OFFSETS}")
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


def check_jagged_arrays(name: str, arrays: Sequence[NDArray[Any] | None]) -> None:
    """Refuses one batch's samples if they cannot lie end to end."""
    shapes = [array.shape for array in arrays if array is not None and len(array)]
    if other := next((shape for shape in shapes if shape[1:] != shapes[0][1:]), None):
        raise _further_axes_vary(name, f"one sample is {list(shapes[0])} and another {list(other)}")


def not_arrays(name: str) -> SettingsError:
    """The error for a field that is to be jagged, but does not hold an array of numbers in each sample."""
    return SettingsError(
        f'pad={{"{name}": None}} lays arrays of numbers end to end, and "{name}" does not hold one in each sample. '
        "Leave it out of pad, or make it an array in a sample_transform. With decode, it may also hold sound, a "
        "video or a list of images."
    )


def _further_axes_vary(name: str, found: str) -> SettingsError:
    """The error for a jagged field whose samples differ past their first axis."""
    return SettingsError(
        f'pad={{"{name}": None}} joins samples along their first axis, so no other may vary, but {found}. Put the axis '
        "that varies first in a sample_transform, as with edges.T, or give a number to pad with."
    )
