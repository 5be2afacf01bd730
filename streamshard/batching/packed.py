"""Packed batches: which fields lie along a row, and laying a step's pieces into its rows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty, widened
from streamshard.batching.columns import Column, Dense, LargeArrays, ListedArrays, Ragged
from streamshard.batching.fields import Field, batch_dtype
from streamshard.batching.gathers import Arrays, Picks
from streamshard.batching.keys import LENGTHS, is_describing
from streamshard.batching.options import BatchOptions, Packing, Padding
from streamshard.batching.span_copy import CHUNK, copied
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of
from streamshard.format.summary import FieldSummary, Summary
from streamshard.order.packing import Pieces


def added_keys(packing: Packing) -> tuple[str, ...]:
    """The keys that a packed batch has beside its fields."""
    return packing.names[0] + LENGTHS, "position_ids", "segment_ids"


def packing_of(width: int, fields: Sequence[Field], summary: Summary, length_field: str | None) -> Packing:
    """Chooses the fields that lie along a row: the length field first, then each array that seems as long."""
    if any(field.window_of for field in fields):
        raise SettingsError("pack cannot lay windows into rows. Leave pack out, and use batch_size alone.")
    arrays = {field.name: field for field in fields if field.dtype and field.shape and None not in field.shape[1:]}
    if length_field not in arrays:
        found = "no length field" if length_field is None else f'the length field "{length_field}"'
        raise SettingsError(
            f"pack needs an array of tokens as the length field, and among the selected fields. This dataset has "
            f"{found}. Convert with --tokenizer, or with --length FIELD."
        )
    model = summary.fields[arrays[length_field].path]
    alike = (name for name, field in arrays.items() if as_long(summary.fields[field.path], model, field))
    return Packing(width, tuple(dict.fromkeys([length_field, *alike])))


def as_long(one: FieldSummary, model: FieldSummary, field: Field) -> bool:
    """Whether a field's summary, `one`, suggests that it is as long as the model in every sample."""
    if (one.present, one.smallest[0], one.largest[0]) != (model.present, model.smallest[0], model.largest[0]):
        return False
    # Statistics count only finite values, so they say nothing certain about floats.
    if not (field.ragged and one.stats and model.stats) or (field.dtype and field.dtype.kind in "fc"):
        return True
    return bool(one.stats.count.max() == model.stats.count.max())


class Rows:
    """Where the pieces of some steps lie in their batches."""

    def __init__(self, pieces: Pieces, picks: Picks, packing: Packing) -> None:
        self.pieces = pieces
        self._picks = picks
        self._packing = packing
        sizes = np.diff(picks.offsets)
        firsts = picks.offsets[:-1]
        self._counts = pieces.rows[picks.offsets[1:] - 1] + 1
        rows = pieces.rows + np.repeat(offsets_of(self._counts)[:-1], sizes)
        bounds = np.searchsorted(rows, np.arange(rows[-1] + 2))
        before = offsets_of(pieces.lengths)
        self._places = np.arange(len(rows)) - bounds[rows]
        self._most = np.maximum.reduceat(self._places, firsts) + 1
        self._cells = pieces.rows * np.repeat(self._most, sizes) + self._places
        self._starts = before[:-1] - before[bounds[rows]]  # Within the row.
        self._used = np.split(np.diff(before[bounds]), np.cumsum(self._counts)[:-1])
        self._full = (np.diff(before[picks.offsets]) == self._counts * packing.width).tolist()

    def columns(self, columns: Mapping[Field, Column], pad: Padding) -> dict[str, Arrays]:
        """Each packed field's array in every batch. A field that is not as long as the length field is refused."""
        lengths = {field.name: one.shapes[:, 0] for field, one in columns.items() if isinstance(one, Ragged)}
        for name, own in lengths.items():
            if not np.array_equal(own, lengths[self._packing.names[0]]):
                reason = (
                    f'"{name}" is not as long as "{self._packing.names[0]}" in every sample, so it cannot be packed.'
                )
                raise SettingsError(f"{reason} Leave it out with select().")
        return {field.name: self._column(column, field, pad[field.name]) for field, column in columns.items()}

    def _column(self, column: Column, field: Field, pad: float) -> Arrays:
        """One field's array of [rows, width, ...] for each batch, with `pad` after each row's last piece."""
        assert isinstance(column, Dense | LargeArrays | ListedArrays | Ragged) and field.dtype is not None
        if isinstance(column, ListedArrays):  # `cut_samples` has left only each sample's piece.
            joined = map(functools.partial(column.joined, field), self._picks.split(self._picks.rows))
            yield from self._along(joined, field.dtype, pad)
            return
        inner: Any = field.shape[1:]
        size = math.prod(inner)
        width = self._packing.width
        pieces = self.pieces
        picks = self._picks
        if not isinstance(column, Ragged):
            arrays = [column.array] if isinstance(column, Dense) else column.array
            flat = np.concatenate([*arrays, np.zeros(CHUNK, bool)], None)
            firsts = picks.rows * column.array[0].size
        else:
            flat = column.with_room(CHUNK)
            firsts = column.offsets[picks.rows]
        starts = firsts + pieces.starts * size
        places = (pieces.rows * width + self._starts) * size
        totals = self._counts * width * size
        dtype = batch_dtype(field.dtype, field.parsed, pad)
        batches = copied(flat, starts, pieces.lengths * size, places, picks.offsets, totals, flat.dtype)
        for values, used, full in zip(batches, self._used, self._full, strict=True):
            values = widened(values, dtype).reshape(len(used), width, *inner)
            if not full:
                values[np.arange(width) >= used[:, None]] = pad
            yield values

    def _along(self, batches: Iterable[NDArray[Any]], dtype: np.dtype[Any], pad: float) -> Arrays:
        """Lays each batch's pieces, given end to end, into a padded array of [rows, width, ...]."""
        for values, used, full in zip(batches, self._used, self._full, strict=True):
            shape = (len(used), self._packing.width, *values.shape[1:])
            if full:
                yield widened(values, dtype).reshape(shape)
            else:
                padded = empty(shape, dtype)
                np.copyto(padded, pad, "unsafe")
                padded[np.arange(shape[1]) < used[:, None]] = values
                yield padded

    def finish(self, keys: Mapping[str, Iterator[Any]], options: BatchOptions) -> dict[str, Iterator[Any]]:
        """Arranges the keys with a value for each piece by row, and adds lengths, position ids and segment ids."""
        result: dict[str, Iterator[Any]] = {}
        for name, batches in keys.items():
            if name == "_filler":
                result[name] = map(np.full, self._counts.tolist(), map(np.all, batches))
            elif name in options.ids:
                result[name] = self._by_piece(batches, -1)
            else:
                result[name] = self._by_piece(batches, 0 if is_describing(name, keys) else options.pad[name])
        split = self._picks.split
        lengths = self.pieces.lengths
        wide = np.dtype(np.int64)
        result[self._packing.names[0] + LENGTHS] = self._by_piece(split(lengths), 0)
        result["position_ids"] = self._along(self._positions(), wide, 0)
        segments = (self._places + 1).astype(np.min_scalar_type(self._most.max()))
        result["segment_ids"] = self._along(map(np.ndarray.repeat, split(segments), split(lengths)), wide, 0)
        return result

    def _positions(self) -> Arrays:
        """Each token's position in its piece. The narrow type may wrap around, and differences still come out right."""
        kind = np.min_scalar_type(self._packing.width)
        offsets = self._picks.offsets
        counting = np.arange(self._counts.max() * self._packing.width).astype(kind)
        before = offsets_of(self.pieces.lengths)
        starts = (before[:-1] - np.repeat(before[offsets[:-1]], np.diff(offsets))).astype(kind)
        for values in map(np.ndarray.repeat, self._picks.split(starts), self._picks.split(self.pieces.lengths)):
            yield np.subtract(counting[: len(values)], values, values)

    def _by_piece(self, batches: Iterable[Any], pad: float) -> Iterator[Any]:
        """Arranges each batch's value for each piece as [rows, most pieces, ...], or as a list for each row."""
        first = next(rest := iter(batches))
        batches = itertools.chain([first], rest)
        shapes = zip(self._counts.tolist(), self._most.tolist(), strict=True)
        if isinstance(first, list):
            return map(_by_row, batches, self._picks.split(self._cells), shapes)
        if first.ndim > 1:
            return map(_table, batches, self._picks.split(self._cells), shapes, itertools.repeat(pad))
        # Single numbers are small, so the tables of all batches are made as one.
        cells = self._cells_of_all_batches
        tables = _table(np.concatenate(list(batches)), cells.rows, (int(cells.offsets[-1]),), pad)
        return map(np.ndarray.reshape, cells.split(tables), shapes)

    @functools.cached_property
    def _cells_of_all_batches(self) -> Picks:
        """Where each piece and each batch lies, if the batches' tables are laid end to end."""
        ends = offsets_of(self._counts * self._most)
        return Picks(self._cells + np.repeat(ends[:-1], np.diff(self._picks.offsets)), ends)


def _table(values: NDArray[Any], cells: Ints, shape: tuple[int, ...], pad: float) -> NDArray[Any]:
    """An array of this shape with the values at the flat positions `cells`, and `pad` everywhere else."""
    inner = values.shape[1:]
    dtype = values.dtype if pad == 0 else batch_dtype(values.dtype, False, pad)
    table = np.full((math.prod(shape), *inner), pad, dtype)
    table[cells] = values
    return table.reshape(*shape, *inner)


def _by_row(values: list[Any], cells: Ints, shape: tuple[int, int]) -> list[list[Any]]:
    """The values as a list for each row, given their rising flat positions in a table of this shape."""
    bounds = np.searchsorted(cells, np.arange(shape[0] + 1) * shape[1]).tolist()
    return [values[start:end] for start, end in itertools.pairwise(bounds)]


def in_rows(
    samples: Sequence[Any], marks: Mapping[str, NDArray[Any]], pieces: Pieces
) -> tuple[list[list[Any]], dict[str, NDArray[Any]]]:
    """One step's whole samples as a list for each row, and its marks in the shapes that a packed batch has.

    A row that has lost all its samples is left out.
    """
    _, firsts, counts = np.unique(pieces.rows, return_index=True, return_counts=True)
    shape = len(counts), int(counts.max())
    cells = np.flatnonzero(np.arange(shape[1]) < counts[:, None])
    by_row = {
        name: np.logical_and.reduceat(values, firsts) if name == "_filler" else _table(values, cells, shape, -1)
        for name, values in marks.items()
    }
    return _by_row(list(samples), cells, shape), by_row


def cut_samples(
    samples: Sequence[Any], lengths: Sequence[int], pieces: Pieces, packing: Packing, stored: Collection[str]
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """Splits transformed samples into their fields that are not packed, and each packed field's pieces."""

    def fits(name: str) -> bool:
        """Whether this field has the planned length in every sample."""
        values = (sample.get(name) for sample in samples)
        sizes = [len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else -1 for value in values]
        return sizes == list(lengths)

    names = [name for name in samples[0] if name in packing.names or (name not in stored and fits(name))]
    if changed := [name for name in names if not fits(name)]:
        raise SettingsError(f'sample_transform changed the length of "{changed[0]}", but packing was planned with it.')
    cuts = list(map(slice, pieces.starts.tolist(), (pieces.starts + pieces.lengths).tolist()))
    others = [{name: value for name, value in sample.items() if name not in names} for sample in samples]
    return others, {name: [one[name][cut] for one, cut in zip(samples, cuts, strict=True)] for name in names}
