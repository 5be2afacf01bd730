"""MDS encodings. A decoder turns a column's cells, an array of bytes, into values, or raises ValueError."""

from __future__ import annotations

import decimal
import itertools
import json
import math
import re
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import SHAPE, VALUES, Ints, join_list, join_struct, offsets_of, split_bytes
from streamshard.format.schema import concat
from streamshard.inputs import byte_ranges
from streamshard.inputs.key_paths import MAX_CELLS, MAX_KEYS
from streamshard.inputs.mds.index import MdsColumn

MessageDecoder = Callable[[pa.Array], "pa.Array | list[Any]"]

# An array's code for its dtype is the width in bits, plus 1 if it is signed or 2 if it is a float.
_DTYPES = {
    bits + extra: f"{kind}{bits}"
    for extra, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}
_BANDS = {"L": 1, "P": 1, "LA": 2, "PA": 2, "RGB": 3, "YCbCr": 3, "HSV": 3, "RGBA": 4, "RGBX": 4, "CMYK": 4}
_WIDE_MODES = {"I": "<i4", "F": "<f4", "I;16": "<u2", "I;16L": "<u2", "I;16B": ">u2"}


class TooManyKeys(Exception):
    """A column of JSON has too many different keys to store. No single sample is at fault."""


def decoder_of(column: MdsColumn, declared: pa.DataType | None) -> MessageDecoder:
    """The function that turns cells of this column's encoding into an Arrow array."""
    encoding = "int64" if column.encoding == "int" else re.sub(r"^jpeg:\d+$", "jpeg", column.encoding)
    if encoding in _DTYPES.values():
        return partial(_numbers, dtype=encoding)
    if encoding == "str" or (declared == pa.string() and (encoding == "json" or encoding.startswith("str_"))):
        return lambda cells: cells.cast(pa.string())
    if encoding in ("bytes", "jpeg", "png"):
        return lambda cells: cells
    if encoding == "json":
        return _json
    if encoding in _ONE_BY_ONE:
        return lambda cells: list(map(_ONE_BY_ONE[encoding], cells.to_pylist()))
    array = re.fullmatch(r"ndarray(?::(\w*)(?::((?: ?[0-9]{1,10},){0,63} ?[0-9]{1,10}))?)?", encoding)
    if array and array[1] in (None, "", *_DTYPES.values()):
        shape = [int(size) for size in array[2].split(",")] if array[2] else None
        return partial(_arrays, dtype=array[1], shape=shape)
    what = "is pickled, and loading a pickle can run any code" if encoding == "pkl" else f"has the unknown {encoding=}"
    advice = f"Pass --drop {column.name}, or write it as json, bytes or ndarray."
    raise InputError(f'the column "{column.name}" {what}. {advice}', field=column.name)


def _require(condition: Any, otherwise: str = "its size does not fit") -> None:
    """Raises `ValueError` with this message unless the condition holds for every cell."""
    if not np.all(condition):
        raise ValueError(otherwise)


def _numbers(cells: pa.Array, dtype: str) -> pa.Array:
    """Decodes cells that each hold one number of this dtype."""
    data, bounds = split_bytes(cells)
    _require(np.diff(bounds) == np.dtype(dtype).itemsize)
    return pa.array(data.view(dtype).copy())


def _arrays(cells: pa.Array, dtype: str | None, shape: list[int] | None) -> pa.Array:
    """Decodes cells that hold NumPy arrays.

    A cell starts with what the encoding leaves open: a byte for the dtype, then one for the rank, and the shape.
    """
    data, bounds = split_bytes(cells)
    at, ends = bounds[:-1], bounds[1:]
    _require(at + (not dtype) + (not shape) <= ends)
    codes = data[at] if not dtype else np.zeros(len(cells), np.uint8)
    at = at + (not dtype)
    ranks = data[at] >> 2 if not shape else np.full(len(cells), len(shape))
    kinds = 256 * codes.astype(np.int64) + ranks
    if (kinds != kinds[0]).any():
        rows_by_kind = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
        alike = [_arrays(cells.take(rows), dtype, shape) for rows in rows_by_kind]
        return concat(alike).take(np.argsort(np.concatenate(rows_by_kind)))
    _require(bool(dtype) or codes[0] in _DTYPES, "its dtype is unknown")
    item, rank = np.dtype(dtype or _DTYPES[int(codes[0])]), int(ranks[0])
    if shape:
        shapes = np.tile(np.array(shape, np.uint64), (len(cells), 1))
    else:
        shapes, at = _shapes(data, at, ends, rank)
    _require(shapes < 2**31)
    with np.errstate(over="ignore", invalid="ignore"):
        _require(shapes.prod(axis=1, dtype=np.float64) * item.itemsize == ends - at)
    items = split_bytes(byte_ranges.picked(data, at, ends))[0].view(item)
    lists = join_list((ends - at) // item.itemsize, pa.array(items))
    if rank == 1:
        return lists
    dimensions = join_list(np.full(len(cells), rank), pa.array(shapes.ravel().astype(np.int64)))
    return join_struct({SHAPE: dimensions, VALUES: lists}, len(cells))


def _shapes(data: NDArray[np.uint8], at: Ints, ends: Ints, rank: int) -> tuple[NDArray[np.uint64], Ints]:
    """The shapes, and where the values start. The low bits of the rank's byte give the width of each dimension."""
    widths = 1 << (data[at] & 3).astype(np.int64)
    _require(at + 1 + rank * widths <= ends)
    shapes = np.zeros((len(at), rank), np.uint64)
    for width in np.unique(widths).tolist():
        rows = widths == width
        shapes[rows] = data[at[rows, None] + 1 + np.arange(rank * width)].view(f"<u{width}")
    return shapes, at + 1 + rank * widths


def _json(cells: pa.Array) -> list[Any]:
    """Decodes cells of JSON into Python values. Raises `TooManyKeys` if they would make too many columns."""
    keys: set[str] = set()

    def note(mapping: dict[str, Any]) -> dict[str, Any]:
        keys.update(mapping)
        return mapping

    values = list(map(json.JSONDecoder(object_hook=note).decode, cells.cast(pa.string()).to_pylist()))
    if len(keys) > MAX_KEYS or len(keys) * len(cells) > MAX_CELLS:
        raise TooManyKeys
    return values


def _decimal(cell: bytes) -> decimal.Decimal:
    """Decodes a cell with a decimal number as text, which must be finite and have at most 76 digits."""
    value = decimal.Decimal(cell.decode())
    _require(value.is_finite() and abs(value.adjusted()) < 76, "a stored decimal is finite, with at most 76 digits")
    return value


def _image(cell: bytes) -> NDArray[Any]:
    """The pixels, as numpy gives those of a Pillow image."""
    width, height, mode_size = struct.unpack_from("<III", cell)
    mode, pixels = cell[12 : 12 + mode_size].decode(), cell[12 + mode_size :]
    if mode == "1":
        rows = np.frombuffer(pixels, np.uint8).reshape(height, math.ceil(width / 8))
        return np.unpackbits(rows, axis=1)[:, :width].astype(bool)
    _require(mode in _BANDS or mode in _WIDE_MODES, f"the image mode {mode[:20]!r} is unknown")
    bands = _BANDS.get(mode, 1)
    shape = (height, width, bands) if bands > 1 else (height, width)
    return np.frombuffer(pixels, _WIDE_MODES.get(mode, "u1")).reshape(shape)


def _items(cell: bytes, at: int = 4) -> list[bytes]:
    """Cuts a list's cell into its items. From `at` there are a count, that many sizes, and the items."""
    (count,) = struct.unpack_from("<I", cell, at)
    bounds = at + 4 + 4 * count + offsets_of(np.frombuffer(cell, "<u4", count, at + 4))
    _require(bounds[-1] == len(cell))
    return [cell[start:end] for start, end in itertools.pairwise(bounds.tolist())]


_ONE_BY_ONE: dict[str, Callable[[bytes], Any]] = {
    "str_int": int,
    "str_float": float,
    "str_decimal": _decimal,
    "pil": _image,
    "list[pil]": lambda cell: list(map(_image, _items(cell))),
    "list[jpeg]": _items,
    "list[png]": _items,
    "jpeg_array": partial(_items, at=0),
    "jpegarray": partial(_items, at=0),
}
