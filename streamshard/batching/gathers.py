"""Gathering a column's values into the arrays of many batches.

Whatever can be done for all the batches at once is, so that a batch costs a few numpy calls and no Python frame.
Numbers stay in their narrow stored type until they are in the batch.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamshard.batching.allocation import empty, taken, widened
from streamshard.batching.columns import Column, Dense, LargeArrays, ListedArrays, Ragged, Samples, stack_arrays
from streamshard.batching.fields import Field, batch_dtype
from streamshard.batching.keys import VALID, describing_keys
from streamshard.batching.options import Padding
from streamshard.batching.span_copy import CHUNK, copied
from streamshard.batching.windows import Windows
from streamshard.format.nested import Ints, round_up, spans

Arrays = Iterator[NDArray[Any]]
_SMALL_BYTES = 64  # A field with no more for each sample is gathered once, and its batches are slices.
_MANY_FIELDS = 4  # In a matrix, for it to be gathered as one.
_TRANSPOSED_AT_ONCE = 512  # Rows of a matrix, few enough to stay in the processor's cache.


@dataclass(frozen=True, eq=False)
class Picks:
    """Batch `i` has the column's rows `rows[offsets[i] : offsets[i + 1]]`."""

    rows: Ints
    offsets: Ints

    @functools.cached_property
    def slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.offsets.tolist())))

    def split(self, values: NDArray[Any]) -> Arrays:
        """Cuts an array with a value for each pick into an array for each batch."""
        return map(values.__getitem__, self.slices)


def gather_matrices(samples: Samples, pad: Padding, picks: Picks) -> dict[tuple[str, ...], Arrays]:
    """What `gather` would give for the fields that lie side by side in a wide matrix, at a few calls for each batch.

    Some keys of a batch come together, as the rows of one array.
    """
    members: dict[int, list[Field]] = {}
    for field, (holder, position) in zip(samples.fields, samples.places, strict=True):
        if position is not None:
            members.setdefault(holder, []).append(field)
    found: dict[tuple[str, ...], Arrays] = {}
    for holder, fields in members.items():
        matrix = samples.holders[holder]
        model = fields[0]
        assert isinstance(matrix, Dense) and model.dtype is not None
        if len(fields) >= _MANY_FIELDS and not (model.nullable and any(pad[field.name] for field in fields)):
            names = tuple(field.name for field in fields)
            found[names] = _by_field(matrix.array, batch_dtype(model.dtype, model.parsed, 0), picks)
            if matrix.valid is not None:
                found[tuple(name + VALID for name in names)] = _by_field(matrix.valid, matrix.valid.dtype, picks)
    return found


def _by_field(matrix: NDArray[Any], dtype: np.dtype[Any], picks: Picks) -> Arrays:
    """For each batch, its samples of the matrix as an array with a row for each field."""

    def transposed(rows: Ints) -> NDArray[Any]:
        fields = empty((matrix.shape[1], len(rows)), dtype)
        for start in range(0, len(rows), _TRANSPOSED_AT_ONCE):
            fields[:, start : start + _TRANSPOSED_AT_ONCE] = matrix.take(rows[start : start + _TRANSPOSED_AT_ONCE], 0).T
        return fields

    return map(transposed, picks.split(picks.rows))


def gather(column: Column, field: Field, pad: float, picks: Picks, multiple: int) -> dict[str, Iterator[Any]]:
    """The keys that one field has in a batch, each with its value in every batch of the picks."""
    if isinstance(column, Windows) and field.dtype is not None:
        return {field.name: column.batches(field, picks.rows, picks.offsets)}
    if isinstance(column, LargeArrays):
        return {field.name: map(functools.partial(column.stacked, field), picks.split(picks.rows))}
    if not isinstance(column, Dense | Ragged | ListedArrays):
        return {field.name: map(functools.partial(column.values, field), picks.split(picks.rows))}
    valid = None if column.valid is None else column.valid[picks.rows]
    if isinstance(column, Dense):
        shapes = None
        arrays = _dense(column, field, pad, picks)
    elif isinstance(column, ListedArrays):
        shapes = column.shapes(field, picks.rows)
        arrays = map(functools.partial(column.stacked, field, pad), picks.split(picks.rows))
    else:
        shapes = column.shapes.take(picks.rows, 0)
        arrays = _ragged(column, field, pad, picks, shapes[:, 0], multiple)
    described = describing_keys(field.name, field.suffixes, shapes, valid)
    return {field.name: arrays} | {key: picks.split(values) for key, values in described.items()}


def _dense(column: Dense, field: Field, pad: float, picks: Picks) -> Arrays:
    """The batches of a field that has one shape, with `pad` for a null."""
    assert field.dtype is not None
    array = column.array
    valid = column.valid
    dtype = batch_dtype(field.dtype, field.parsed, pad if field.nullable else 0)

    def batch_of(rows: Ints) -> NDArray[Any]:
        values = taken(array, rows, dtype)
        if valid is not None:
            values[~valid[rows]] = pad
        return values

    if array[:1].size * dtype.itemsize <= _SMALL_BYTES:
        return picks.split(batch_of(picks.rows))
    return map(batch_of, picks.split(picks.rows))


def _ragged(column: Ragged, field: Field, pad: float, picks: Picks, lengths: Ints, multiple: int) -> Arrays:
    """The batches of a field whose shape varies, each padded to its largest. `lengths` are those of the picks."""
    assert field.dtype is not None
    dtype = batch_dtype(field.dtype, field.parsed, pad)
    inner: Any = field.shape[1:]
    if None in inner:
        multiples = np.array([multiple if size is None else 1 for size in field.shape])
        return (stack_arrays(column.arrays(rows), dtype, pad, multiples) for rows in picks.split(picks.rows))
    counts = np.diff(picks.offsets)
    longest = round_up(np.maximum.reduceat(lengths, picks.offsets[:-1]), multiple)
    # From here on, a sample is a span of the column's flat values.
    starts = column.offsets[picks.rows]
    sizes = lengths * math.prod(inner)
    widths = longest * math.prod(inner)
    flat = column.with_room(max(CHUNK, int(widths.max())))
    mostly_padding = 2 * (int(sizes.sum()) + CHUNK * len(sizes)) < int(counts @ widths)
    if pad == 0 and mostly_padding:
        values = _by_chunks(flat, starts, sizes, widths, picks, dtype)
    else:
        values = _by_masking(flat, starts, sizes, widths, picks, dtype, pad)
    shapes = zip(counts.tolist(), longest.tolist(), *map(itertools.repeat, inner), strict=False)
    return map(np.ndarray.reshape, values, shapes)


def _by_chunks(flat: NDArray[Any], starts: Ints, sizes: Ints, widths: Ints, picks: Picks, dtype: Any) -> Arrays:
    """Each batch as flat zeros with its samples copied in, which is quickest if it is mostly padding."""
    # After each row comes a chunk of the zeros at the end of `flat`.
    counts = np.diff(picks.offsets)
    places = spans(np.zeros_like(counts), counts) * np.repeat(widths, counts)
    pairs = ((starts, len(flat) - CHUNK), (sizes, CHUNK), (places, places + sizes))
    sources, lengths, targets = (np.stack(np.broadcast_arrays(*pair), 1).ravel() for pair in pairs)
    yield from copied(flat, sources, lengths, targets, 2 * picks.offsets, counts * widths, dtype, empty)


def _by_masking(
    flat: NDArray[Any], starts: Ints, sizes: Ints, widths: Ints, picks: Picks, dtype: Any, pad: float
) -> Arrays:
    """Takes as much as the widest row from each row's start, and masks what lies past its end."""
    widest = int(widths.max())
    slices = sliding_window_view(flat, widest)
    by_bits = pad == 0 and flat.dtype.kind in "iu"
    # A slice that starts `size` before the middle of this row masks what lies past a sample of that size.
    ends = np.repeat(np.array([-1, 0]).astype(flat.dtype) if by_bits else np.array([False, True]), widest)
    masks = sliding_window_view(ends, widest)
    columns = list(map(slice, widths.tolist()))
    rows = map(slices.__getitem__, zip(picks.split(starts), columns, strict=True))
    pad_masks = map(masks.__getitem__, zip(picks.split(widest - sizes), columns, strict=True))
    widen = functools.partial(widened, dtype=dtype)

    def filled(values: NDArray[Any], past: NDArray[Any]) -> NDArray[Any]:
        """The values, with `pad` written wherever `past` is true."""
        np.copyto(values, dtype.type(pad), where=past)
        return values

    return map(widen, map(operator.iand, rows, pad_masks)) if by_bits else map(filled, map(widen, rows), pad_masks)
