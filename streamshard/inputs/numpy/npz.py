"""NumPy's .npz: each array is a field, and each row along their common first axis is a sample."""

from __future__ import annotations

import functools
import lzma
import operator
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.inputs import arrow_tables
from streamshard.inputs.files import File, seekable, signatures, spooled
from streamshard.inputs.interface import Chunk, Format, Item, Slice
from streamshard.inputs.numpy import arrays as npy_arrays
from streamshard.inputs.numpy.arrays import ArrayHeader
from streamshard.inputs.options import Options

_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError)


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Leaves the file as one slice, since each array's checksum covers all of its rows."""
    return [Slice.whole(file)]


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a .npz file, with a field for each array and a sample for each row."""
    file = slice.file
    with seekable(file) as raw, arrow_tables.damage(file, "npz", _DAMAGE), ExitStack() as stack:
        if signatures.is_pickle(raw.read(512)):
            raise signatures.pickle_refusal(file.name)
        archive = stack.enter_context(zipfile.ZipFile(arrow_tables.Bounded(raw)))
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        fields = [member.filename.removesuffix(".npy") for member in members]
        wanted = arrow_tables.wanted(fields, file, options)
        sources = [stack.enter_context(archive.open(members[fields.index(name)])) for name in wanted]
        headers = [npy_arrays.read_header(source, file, name) for source, name in zip(sources, wanted, strict=True)]
        if fields and not headers:
            raise InputError(f"--keep and --drop leave none of its arrays: {', '.join(fields)}.", file=file.name)
        if len({header.rows for header in headers}) > 1:
            shapes = ", ".join(f"{header.name} {header.shape}" for header in headers)
            reason = f"its arrays differ along the first axis: {shapes}. Choose some that agree with --keep or --drop."
            raise InputError(reason, file=file.name)
        step = npy_arrays.rows_per_chunk(sum(header.row_bytes for header in headers), options.chunk_bytes)
        rows = range(0, headers[0].rows if headers else 0, step)
        readers = [_rows(source, header, rows) for source, header in zip(sources, headers, strict=True)]
        # Being strict runs every reader to its end, where its checksum is checked.
        for start, *arrays in zip(rows, *readers, strict=True):
            columns = {one.name: npy_arrays.to_column(array, one) for one, array in zip(headers, arrays, strict=True)}
            table = npy_arrays.to_table(columns, min(step, rows.stop - start))
            line_of = functools.partial(operator.add, start + 1)
            yield Chunk(table, file.name, line_of, "row", fields, slice.size * (start + len(table)) // rows.stop)


def _rows(source: Any, header: ArrayHeader, rows: range) -> Iterator[NDArray[Any]]:
    """Yields the rows of one array of the archive, `rows.step` at a time."""
    if header.by_column:
        with spooled(source, header.file) as copy:
            yield from npy_arrays.across_columns(copy, header, rows, 0)
    else:
        yield from npy_arrays.in_order(source, header, rows)
        if source.read(1):
            raise header.too_long()


def _recognises(start: bytes) -> bool:
    """Whether a file begins as a zip whose first member is a .npy."""
    name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    return start.startswith(b"PK\x03\x04") and name.endswith(b".npy")


FORMAT = Format("npz", (".npz",), split, read, _recognises)
