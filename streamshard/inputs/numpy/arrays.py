"""One array in NumPy's format: its header, its rows a few at a time, and those as an Arrow column."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import SHAPE, VALUES, join_list, join_struct
from streamshard.inputs.files import File, read_up_to, signatures

MARK = b"\x93NUMPY"
MAX_ROW_BYTES = 256 << 20
_MAX_HEADER_BYTES = 1 << 20
_MAX_RANK = 32
_MAX_EMPTY_ROWS = 2**31  # Rows without values take no room, so the file's size does not limit them.
_MAX_CHUNK_ROWS = 1 << 20
_NEAR_BYTES = 16 << 10  # Reading past a gap of this size costs less than seeking over it.
_BLOCK_BYTES = 8 << 20
_DAMAGE = (ValueError, TypeError, SyntaxError, TokenError, LookupError, OverflowError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ArrayHeader:
    """What an array holds, and the `offset` of its values. `by_column` is NumPy's Fortran order."""

    file: File
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_column: bool
    offset: int

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def refusal(self, problem: str) -> InputError:
        """The error for this array, which has this problem."""
        return InputError(f'"{self.name}" {problem}', file=self.file.name, field=self.name)

    def cut_short(self) -> InputError:
        """The error for an array with less data than its shape needs."""
        return self.refusal(f"has less data than its shape {self.shape} needs. Fetch or write the file again.")

    def too_long(self) -> InputError:
        """The error for an array that more data follows."""
        return self.refusal("is followed by more data, perhaps another array. Save each array to a file of its own.")


def read_header(source: Any, file: File, name: str, whole: bool = False) -> ArrayHeader:
    """Reads an array's header, and refuses an array whose rows cannot be samples. A `whole` array is one row."""
    start = read_up_to(source, 8)
    if signatures.is_pickle(start):
        raise signatures.pickle_refusal(file.name)
    try:
        if start[:6] != MARK or start[6:7] not in (b"\1", b"\2", b"\3"):
            raise ValueError("it does not begin as one")
        width = 2 if start[6] == 1 else 4
        size = int.from_bytes(read_up_to(source, width), "little")
        if size > _MAX_HEADER_BYTES:
            raise ValueError("its header is too long")
        shape, by_column, dtype = _parsed(read_up_to(source, size).decode("utf-8" if start[6] == 3 else "latin-1"))
        if len(shape) > _MAX_RANK or dtype.subdtype or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
            raise ValueError("its header is not valid")
    except InputError:
        raise
    except _DAMAGE as error:
        reason = f'"{name}" is damaged or is not a NumPy array ({error!s:.200}). Write it again, or check --format.'
        raise InputError(reason, file=file.name) from None
    shape = (1, *shape) if whole else shape
    header = ArrayHeader(file, name, dtype, shape, by_column and len(shape) > 1, 8 + width + size)
    if dtype.hasobject:
        raise header.refusal(f"is an array of Python objects, which NumPy saves pickled. {signatures.PICKLE_ADVICE}")
    if not shape:
        raise header.refusal("is a single value, with no first axis to count samples along. Leave it out with --drop.")
    if math.prod(max(length, 1) for length in shape[1:]) * dtype.itemsize > MAX_ROW_BYTES:
        raise header.refusal(f"has the shape {shape}, so a sample would exceed {MAX_ROW_BYTES >> 20} MiB. Reshape it.")
    if not dtype.itemsize or (not header.row_bytes and header.rows > _MAX_EMPTY_ROWS):
        raise header.refusal("holds no values. Leave it out with --drop.")
    return header


def _parsed(header: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parses an array's header with NumPy.

    NumPy has no public reader for version 3, which is UTF-8. With escapes, any header reads as version 2.
    """
    text = header.encode("latin-1", "backslashreplace")
    source = io.BytesIO(len(text).to_bytes(4, "little") + text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.lib.format.read_array_header_2_0(source, max_header_size=len(text))


def rows_per_chunk(row_bytes: int, chunk_bytes: int) -> int:
    return min(max(chunk_bytes // max(row_bytes, 1), 1), _MAX_CHUNK_ROWS)


def in_order(source: Any, header: ArrayHeader, rows: range) -> Iterator[NDArray[Any]]:
    """Reads the rows of an array in C order, `rows.step` at a time. The source stands at the first of them."""
    for start in rows:
        count = min(rows.step, rows.stop - start)
        yield _values(source, header, count * header.row_bytes).reshape(count, *header.shape[1:])


def across_columns(source: Any, header: ArrayHeader, rows: range, offset: int) -> Iterator[NDArray[Any]]:
    """Reads the rows of an array in Fortran order, where each is spread over all the values from `offset` on."""
    size = header.dtype.itemsize
    columns, stride = header.row_bytes // size, header.rows * size
    if source.seek(0, 2) != offset + columns * stride:
        raise header.cut_short() if source.tell() < offset + columns * stride else header.too_long()
    for start in rows:
        count = min(rows.step, rows.stop - start)
        values = np.empty((columns, count), header.dtype)
        together = max(_BLOCK_BYTES // stride, 1) if stride - count * size <= _NEAR_BYTES else 1
        for first in range(0, columns, together):
            if together == 1:
                source.seek(offset + first * stride + start * size)
                values[first] = _values(source, header, count * size)
            else:
                source.seek(offset + first * stride)
                block = _values(source, header, min(together, columns - first) * stride)
                values[first : first + together] = block.reshape(-1, header.rows)[:, start : start + count]
        yield values.reshape(*header.shape[:0:-1], count).T


def _values(source: Any, header: ArrayHeader, size: int) -> NDArray[Any]:
    """Reads `size` bytes as a flat array of the header's dtype. Raises if the file has fewer."""
    data = read_up_to(source, size)
    if len(data) < size:
        raise header.cut_short()
    return np.frombuffer(data, header.dtype)


def to_column(rows: NDArray[Any], header: ArrayHeader, nested: bool = False) -> pa.Array:
    """The rows as an Arrow column, of the type that a Writer would give them."""
    dtype, count = rows.dtype, len(rows)
    if dtype.kind in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8):
        flat, name = np.require(rows, dtype.newbyteorder("="), ["C", "A"]).ravel(), VALUES
        if dtype.kind == "c":
            flat, name = flat.view(flat.real.dtype), f"_{flat.dtype}"
        if name == VALUES and rows.ndim == 1:
            return pa.array(flat)
        lists = join_list(np.full(count, len(flat) // count), pa.array(flat))
        if name == VALUES and rows.ndim == 2 and not nested:
            return lists
        shapes = pa.array(np.tile(np.array(rows.shape[1:], np.int64), count))
        return join_struct({SHAPE: join_list(np.full(count, rows.ndim - 1), shapes), name: lists}, count)
    column = _others(rows.ravel(), header) if rows.size else pa.nulls(0)
    for axis in range(rows.ndim - 1, 0, -1):
        column = join_list(np.full(math.prod(rows.shape[:axis]), rows.shape[axis]), column)
    return column


def _others(flat: NDArray[Any], header: ArrayHeader) -> pa.Array:
    """The column for values that are not numbers: records, text, bytes and times."""
    dtype = flat.dtype
    if dtype.names:
        return join_struct({name: to_column(flat[name], header, nested=True) for name in dtype.names}, len(flat))
    flat = np.require(flat, dtype.newbyteorder("="), ["C", "A"])
    if dtype.kind == "U":
        points = flat.view(np.uint32)
        if ((points > 0x10FFFF) | (points >> 11 == 0xD800 >> 11)).any():
            raise header.refusal("holds text that is not valid Unicode. Fix it, or leave it out with --drop.")
    # Through Python, because Arrow would end each value at its first zero byte.
    if dtype.kind in "SUV":
        return pa.array(flat.tolist(), pa.string() if dtype.kind == "U" else pa.binary())
    if dtype.kind in "Mm":
        for unit in ["D"] * (dtype.kind == "M") + ["s", "ms", "us", "ns"]:
            if np.can_cast(dtype, f"{dtype.kind}8[{unit}]", "safe"):
                times = flat.astype(f"{dtype.kind}8[{unit}]")
                fits = unit != "D" or (np.isnat(times) | (abs(times.view(np.int64)) < 2**31)).all()
                if fits and np.array_equal(times.astype(flat.dtype).view(np.int64), flat.view(np.int64)):
                    return pa.array(times)
    raise header.refusal(f"is an array of {dtype}, which cannot be stored. Cast it, or leave it out with --drop.")


def to_table(columns: dict[str, pa.Array], rows: int) -> pa.Table:
    """A table of these columns, which has so many rows even without any column."""
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(join_struct(columns, rows))])
