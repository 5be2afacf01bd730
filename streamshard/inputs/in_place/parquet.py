"""Columns that stay in a Parquet file. A block's spans are the footer and some columns of its row groups."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamshard._proto import format_pb2
from streamshard.format.places import InputSpan, crc32c
from streamshard.inputs import arrow_tables
from streamshard.inputs.files import File
from streamshard.inputs.in_place import row_groups
from streamshard.inputs.in_place.interface import InPlaceKind
from streamshard.inputs.in_place.row_groups import RowGroup

NOUN = "row group"
_TAIL_BYTES = 8  # The footer's size, and the mark.


class _Excerpts:
    """A file of which only some pieces are at hand, by their first bytes. So Arrow parses nothing that is unchecked."""

    closed = False

    def __init__(self, size: int, pieces: Mapping[int, memoryview]) -> None:
        self._size = size
        self._pieces = pieces
        self._starts = sorted(pieces)
        self._position = 0

    def read(self, size: int) -> memoryview | bytes:
        """Reads from the piece that holds the current position."""
        found = bisect.bisect_right(self._starts, self._position)
        if not found:
            raise pa.ArrowInvalid("a column lies outside the bytes that were read")
        start = self._starts[found - 1]
        data = self._pieces[start][self._position - start :][:size]
        self._position += size
        # Arrow asks for some bytes past a column of an old writer, and uses none of them.
        return data if len(data) == size else bytes(data).ljust(min(size, len(data) + 1024), b"\0")

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        """Does nothing, since the pieces are only bytes in memory."""


def scan(file: File, raw: Any, numbers: range, wanted: Sequence[str]) -> Iterator[tuple[RowGroup, pa.Table, int]]:
    """Reads each of these row groups once, for both its checksums and its rows."""
    source = arrow_tables.Bounded(raw)

    def read(start: int, size: int) -> tuple[InputSpan, bytes]:
        source.seek(start)
        data = source.read(size)
        if len(data) != size:
            raise pa.ArrowInvalid("a column lies outside the file")
        return InputSpan(file.url, file.size, start, (size,), crc32c(data)), data

    footer_size = int.from_bytes(read(file.size - _TAIL_BYTES, 4)[1], "little") + _TAIL_BYTES
    header, footer = read(file.size - footer_size, footer_size)
    metadata = _metadata(footer)
    leaves = _leaves(_reader(metadata, _Excerpts(file.size, {})), wanted)
    for number in numbers:
        group = metadata.row_group(number)
        if not group.num_rows:
            continue
        stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        row_groups.check_size(file, NOUN, group.num_rows, stored)
        columns: dict[str, Any] = {name: [] for name in wanted}
        pieces = {}
        for leaf, name in leaves.items():
            span, data = read(_start_of(group.column(leaf)), group.column(leaf).total_compressed_size)
            columns[name].append(span)
            pieces[span.start] = memoryview(data)
        table = _table(metadata, _Excerpts(file.size, pieces), number, wanted)
        size = sum(arrow_tables.decoded_size(array) for column in table.columns for array in column.chunks)
        row_groups.check_size(file, NOUN, len(table), size)
        yield RowGroup(file, len(table), size, header, columns, number, footer_size), table, 0


def _start_of(column: Any) -> int:
    """The offset of a column chunk: that of its dictionary, for which some writers give 0 where there is none."""
    return int(min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset))


@functools.lru_cache(16)
def _metadata(footer: bytes) -> Any:
    """The parsed footer of a Parquet file."""
    return pq.read_metadata(pa.BufferReader(footer))


def _reader(metadata: Any, excerpts: _Excerpts) -> Any:
    """Arrow's reader for a Parquet file of which only these excerpts are at hand."""
    return pq.ParquetFile(excerpts, metadata=metadata, pre_buffer=False, page_checksum_verification=True).reader


def _leaves(reader: Any, fields: Collection[str]) -> dict[int, str]:
    """The top-level field of each of Parquet's columns that belongs to one of these."""
    return {leaf: path[0] for leaf, path in enumerate(reader.column_paths) if path[0] in fields}


def _table(metadata: Any, excerpts: _Excerpts, number: int, fields: Collection[str]) -> pa.Table:
    """These fields of row group `number`, read from the excerpts."""
    reader = _reader(metadata, excerpts)
    return reader.read_row_group(number, list(_leaves(reader, fields)), use_threads=False)


def _values(layout: bytes, spans: Sequence[InputSpan], data: Sequence[memoryview], count: int) -> pa.Array:
    """A block's samples, from the footers and column chunks of its row groups."""
    described = format_pb2.TableLayout.FromString(layout)
    tables = []
    for group in described.groups:
        footer, *columns = group.spans
        metadata = _metadata(bytes(data[footer]))
        if group.number >= metadata.num_row_groups:
            raise ValueError("its row group is not in the file")
        excerpts = _Excerpts(spans[footer].file_size, {spans[column].start: data[column] for column in columns})
        tables.append(_table(metadata, excerpts, group.number, described.fields))
    return row_groups.samples_of(described, tables)


KIND = InPlaceKind("parquet", row_groups.describe, _values, row_groups.cuts, row_groups.select)
