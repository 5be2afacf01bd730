"""NumPy's .npy: each row along the first axis is a sample, with the field "data" or those of a structured dtype."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from streamshard.inputs.files import File, opened, seekable
from streamshard.inputs.interface import Chunk, Format, Options, Part, Request, even_parts
from streamshard.inputs.numpy import arrays as npy_arrays
from streamshard.inputs.numpy.arrays import ArrayHeader

_FIELD = "data"


def split(file: File, part_bytes: int, options: Options) -> list[Part]:
    """Cuts a file into ranges of rows. One that is compressed or in Fortran order stays whole."""
    with opened(file) as stream:
        header = npy_arrays.read_header(stream, file, _FIELD)
        size = header.offset + header.rows * header.row_bytes
        if not stream.compression and file.size != size:
            raise header.cut_short() if file.size < size else header.too_long()
        count = 1 if stream.compression or header.by_column else max(1, min(header.rows, -(-size // part_bytes)))
    return even_parts(file, header.rows, count)


def read(part: Part, request: Request) -> Iterator[Chunk]:
    done = 0
    for header, rows in _rows(part, request.chunk_bytes):
        arrays = {name: rows[name] for name in rows.dtype.names} if rows.dtype.names else {_FIELD: rows}
        columns = {name: npy_arrays.to_column(array, header) for name, array in arrays.items() if request.wants(name)}
        line_of = functools.partial(operator.add, part.start + done + 1)
        done += len(rows)
        share = part.size * done // (part.stop - part.start)
        yield Chunk(npy_arrays.to_table(columns, len(rows)), part.file.name, line_of, "row", list(arrays), share)


def _rows(part: Part, chunk_bytes: int) -> Iterator[tuple[ArrayHeader, NDArray[Any]]]:
    with opened(part.file) as stream:
        header = npy_arrays.read_header(stream, part.file, _FIELD)
        rows = range(part.start, part.stop, npy_arrays.rows_per_chunk(header.row_bytes, chunk_bytes))
        if not header.by_column:
            if part.start:
                stream.raw.seek(header.offset + part.start * header.row_bytes)
            yield from ((header, some) for some in npy_arrays.in_order(stream, header, rows))
            # Reading to the end is also what checks a compression's checksum.
            if stream.compression and stream.read(1):
                raise header.too_long()
            return
    with seekable(part.file, local=True) as raw:
        yield from ((header, some) for some in npy_arrays.across_columns(raw, header, rows, header.offset))


FORMAT = Format("npy", (".npy",), split, read, lambda start: start.startswith(npy_arrays.MARK))
