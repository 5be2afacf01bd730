"""NumPy's .npy: each row along the first axis is a sample, with the field "data" or those of a structured dtype."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from streamshard.inputs.files import File, opened, seekable
from streamshard.inputs.interface import Chunk, Format, Item, Slice, even_slices
from streamshard.inputs.numpy import arrays as npy_arrays
from streamshard.inputs.numpy.arrays import ArrayHeader
from streamshard.inputs.options import Options

_FIELD = "data"


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a file into ranges of rows. One that is compressed or in Fortran order stays whole."""
    with opened(file) as stream:
        header = npy_arrays.read_header(stream, file, _FIELD)
        size = header.offset + header.rows * header.row_bytes
        if not stream.compression and file.size != size:
            raise header.cut_short() if file.size < size else header.too_long()
        count = 1 if stream.compression or header.by_column else max(1, min(header.rows, -(-size // slice_bytes)))
    return even_slices(file, header.rows, count)


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of a .npy file, with a sample for each row of its array."""
    done = 0
    for header, rows in _rows(slice, options.chunk_bytes):
        arrays = {name: rows[name] for name in rows.dtype.names} if rows.dtype.names else {_FIELD: rows}
        columns = {name: npy_arrays.to_column(array, header) for name, array in arrays.items() if options.wants(name)}
        line_of = functools.partial(operator.add, slice.start + done + 1)
        done += len(rows)
        share = slice.size * done // (slice.stop - slice.start)
        yield Chunk(npy_arrays.to_table(columns, len(rows)), slice.file.name, line_of, "row", list(arrays), share)


def _rows(slice: Slice, chunk_bytes: int) -> Iterator[tuple[ArrayHeader, NDArray[Any]]]:
    """Yields the slice's rows in arrays of about `chunk_bytes`, each with the file's header."""
    with opened(slice.file) as stream:
        header = npy_arrays.read_header(stream, slice.file, _FIELD)
        rows = range(slice.start, slice.stop, npy_arrays.rows_per_chunk(header.row_bytes, chunk_bytes))
        if not header.by_column:
            if slice.start:
                stream.raw.seek(header.offset + slice.start * header.row_bytes)
            yield from ((header, some) for some in npy_arrays.in_order(stream, header, rows))
            # Reading to the end is also what checks a compression's checksum.
            if stream.compression and stream.read(1):
                raise header.too_long()
            return
    with seekable(slice.file, local=True) as raw:
        yield from ((header, some) for some in npy_arrays.across_columns(raw, header, rows, header.offset))


FORMAT = Format("npy", (".npy",), split, read, lambda start: start.startswith(npy_arrays.MARK))
