"""Packed batches: which fields run along a row, and laying a step's pieces into its rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of
from streamshard.format.summary import FieldSummary, Summary
from streamshard.order.packing import Pieces
from streamshard.reading.columns import Batch, Column, Dense, Ragged
from streamshard.reading.fields import Field, batch_dtype

KEYS = ("position_ids", "segment_ids")


@dataclass(frozen=True)
class Packing:
    """`names` are the fields that are packed: the length field, and then those that are as long."""

    width: int
    names: tuple[str, ...]


def packing_of(width: int, fields: Sequence[Field], summary: Summary, length_field: str | None) -> Packing:
    arrays = {field.name: field for field in fields if field.dtype and field.shape and None not in field.shape[1:]}
    if length_field not in arrays:
        found = "no length field" if length_field is None else f'the length field "{length_field}"'
        raise SettingsError(
            f"pack needs an array of tokens as the length field, and among the selected fields. This dataset has {found}. "
            "Convert with --tokenizer, or with --length FIELD."
        )
    model = summary.fields[arrays[length_field].path]
    alike = (name for name, field in arrays.items() if _as_long(summary.fields[field.path], model, field))
    return Packing(width, tuple(dict.fromkeys([length_field, *alike])))


def _as_long(one: FieldSummary, model: FieldSummary, field: Field) -> bool:
    if (one.present, one.smallest[0], one.largest[0]) != (model.present, model.smallest[0], model.largest[0]):
        return False
    # Statistics count only finite values, so they say nothing certain about floats.
    if not (field.ragged and one.stats and model.stats) or (field.dtype and field.dtype.kind in "fc"):
        return True
    return bool(one.stats.count.max() == model.stats.count.max())


class Rows:
    """Where one step's pieces lie in its batch."""

    def __init__(self, pieces: Pieces, width: int) -> None:
        self.pieces, self._width = pieces, width
        self._count = int(pieces.rows[-1]) + 1
        self._firsts = np.searchsorted(pieces.rows, np.arange(self._count + 1))
        self._places = np.arange(len(pieces.rows)) - self._firsts[pieces.rows]
        used = np.diff(offsets_of(pieces.lengths)[self._firsts])
        self._real = None if used.min() == width else np.arange(width) < used[:, None]

    def along(self, values: NDArray[Any], dtype: np.dtype[Any], pad: float) -> NDArray[Any]:
        """[rows, width, ...], from the pieces' values end to end."""
        shape = (self._count, self._width, *values.shape[1:])
        if self._real is None:
            return values.astype(dtype, copy=not values.flags.owndata).reshape(shape)
        padded = np.full(shape, pad, dtype)
        padded[self._real] = values
        return padded

    def by_piece(self, values: Any, pad: float) -> Any:
        """[rows, most pieces, ...], from a value for each piece."""
        if isinstance(values, list):
            return [values[start:end] for start, end in zip(self._firsts, self._firsts[1:], strict=False)]
        dtype = values.dtype if pad == 0 else batch_dtype(values.dtype, False, pad)
        table = np.full((self._count, self._places.max() + 1, *values.shape[1:]), pad, dtype)
        table[self.pieces.rows, self._places] = values
        return table

    def finish(self, batch: Batch, per_piece: Batch, packing: Packing, pad: Any) -> Batch:
        """Adds the other fields and the marks, which have a value for each piece, and the keys that packing brings."""
        lengths, wide = self.pieces.lengths, np.dtype(np.int64)
        for name, values in per_piece.items():
            if name == "_filler":
                batch[name] = np.full(self._count, values.all())
            else:
                added = name.rpartition("_")[0] in per_piece and name.endswith(("_lengths", "_shapes", "_valid"))
                batch[name] = self.by_piece(values, -1 if name in ("_id", "_source") else 0 if added else pad[name])
        counting = np.arange(self._width, dtype=np.min_scalar_type(self._width))
        batch[f"{packing.names[0]}_lengths"] = self.by_piece(lengths, 0)
        batch["position_ids"] = self.along(_end_to_end(counting, np.zeros_like(lengths), lengths), wide, 0)
        batch["segment_ids"] = self.along(np.repeat(self._places + 1, lengths), wide, 0)
        return batch


def pack_column(column: Column, field: Field, pad: float, rows: Rows, samples: Ints) -> NDArray[Any]:
    """`samples` is the row in the column of each piece's sample."""
    assert isinstance(column, Dense | Ragged) and field.dtype is not None
    inner: Any = field.shape[1:]
    size = math.prod(inner)
    if isinstance(column, Dense):
        flat, firsts = column.array.reshape(-1), samples * column.array[0].size
    else:
        flat, firsts = column.flat, column.offsets[samples]
    values = _end_to_end(flat, firsts + rows.pieces.starts * size, rows.pieces.lengths * size)
    shaped = values.reshape(int(rows.pieces.lengths.sum()), *inner)
    return rows.along(shaped, batch_dtype(field.dtype, field.parsed, pad), pad)


def check_lengths(columns: Mapping[str, Column], names: Sequence[str]) -> None:
    ragged = {name: column.shapes[:, 0] for name in names if isinstance(column := columns[name], Ragged)}
    for name, lengths in ragged.items():
        if not np.array_equal(lengths, ragged[names[0]]):
            reason = f'"{name}" is not as long as "{names[0]}" in every sample, so it cannot be packed.'
            raise SettingsError(f"{reason} Leave it out with select().")


def cut_samples(
    samples: Sequence[Any], lengths: Sequence[int], pieces: Pieces, packing: Packing, stored: Collection[str]
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """For samples that a transform has made: their other fields, and the pieces of those that are packed."""

    def as_long(name: str) -> bool:
        values = (sample.get(name) for sample in samples)
        sizes = [len(value) if isinstance(value, list) or getattr(value, "ndim", 0) else -1 for value in values]
        return sizes == list(lengths)

    names = [name for name in samples[0] if name in packing.names or (name not in stored and as_long(name))]
    if changed := [name for name in names if not as_long(name)]:
        raise SettingsError(f'sample_transform changed the length of "{changed[0]}", but packing was planned with it.')
    cuts = list(map(slice, pieces.starts.tolist(), (pieces.starts + pieces.lengths).tolist()))
    others = [{name: value for name, value in sample.items() if name not in names} for sample in samples]
    return others, {name: [one[name][cut] for one, cut in zip(samples, cuts, strict=True)] for name in names}


def _end_to_end(flat: NDArray[Any], starts: Ints, sizes: Ints) -> NDArray[Any]:
    """Stretches of an array, with one memcpy each."""
    items = pa.Array.from_buffers(pa.uint8(), flat.nbytes, [None, pa.py_buffer(flat.view(np.uint8))])
    buffers = [None, pa.py_buffer(starts * flat.itemsize), pa.py_buffer(sizes * flat.itemsize)]
    views = pa.Array.from_buffers(pa.large_list_view(pa.uint8()), len(starts), buffers, children=[items])
    joined: NDArray[Any] = views.flatten().to_numpy()
    return joined.view(flat.dtype)
