"""Columns that stay in an Arrow file or stream. A block's spans are whole record batches."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamshard._proto import format_pb2
from streamshard.format.places import InputSpan, crc32c
from streamshard.inputs import arrow_tables
from streamshard.inputs.files import File
from streamshard.inputs.in_place import row_groups
from streamshard.inputs.in_place.interface import InPlaceKind, not_in_place
from streamshard.inputs.in_place.row_groups import RowGroup

_NOUN = "record batch"
_MOST_HELD = 1.1  # Times the bytes of the values.


class Recorder(arrow_tables.Bounded):
    """Keeps the consecutive bytes that were read last, since Arrow does not tell where a message lies."""

    def __init__(self, file: File) -> None:
        super().__init__(None)
        self._file = file
        self._position = self._end = 0
        self._pieces: list[bytes] = []

    def around(self, source: Any) -> Recorder:
        """Reads from this source, which stands at the file's start."""
        self.source = source
        return self

    def read(self, size: int = -1) -> bytes:
        """Reads from the source, and keeps the bytes as long as the reads are consecutive."""
        if size > row_groups.MAX_BYTES and self._position + size <= self._file.size:
            row_groups.check_size(self._file, _NOUN, 0, size)
        if self._position != self._end:
            self._pieces = []
        data = super().read(size)
        self._pieces.append(data)
        self._position = self._end = self._position + len(data)
        return data

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = super().seek(position, whence)
        return self._position

    def last_message(self) -> InputSpan:
        """The last of the messages that were read since the previous call. Dictionaries may have come before it."""
        data = b"".join(self._pieces)
        self._pieces = []
        messages = pa.BufferReader(data)
        start = 0
        while messages.tell() < len(data):
            start = messages.tell()
            with contextlib.suppress(EOFError):  # The end of a stream, which another follows.
                pa.ipc.read_message(messages)
        size = len(data) - start
        return InputSpan(self._file.url, self._file.size, self._end - size, (size,), crc32c(memoryview(data)[start:]))


def scan(
    file: File, recorder: Recorder, batches: Iterator[tuple[pa.RecordBatch, int]]
) -> Iterator[tuple[RowGroup, pa.Table, int]]:
    """The record batches that are read through the recorder, with their places."""
    known, schema = None, b""
    for batch, done in batches:
        span = recorder.last_message()
        if not len(batch):
            continue
        row_groups.check_size(file, _NOUN, len(batch), batch.get_total_buffer_size())
        if known is None or not batch.schema.equals(known, check_metadata=True):
            known, schema = batch.schema, _plain_schema(batch.schema, file)
        columns = {one.name: None if pa.types.is_dictionary(one.type) else () for one in known}
        group = RowGroup(file, len(batch), batch.get_total_buffer_size(), span, columns, schema=schema)
        yield group, pa.Table.from_batches([batch]), done


def _plain_schema(schema: pa.Schema, file: File) -> bytes:
    """A schema with which a batch can be read alone. A dictionary's codes are laid out like plain integers."""
    fields = [one.with_type(one.type.index_type) if pa.types.is_dictionary(one.type) else one for one in schema]
    for one in fields:
        if "dictionary<" in str(getattr(one.type, "storage_type", one.type)):
            raise not_in_place(file.name, f'"{one.name}" has a dictionary inside it, which lies apart from its rows')
    return bytes(pa.schema(fields).serialize())


def _table(schema: bytes, message: memoryview, fields: Collection[str]) -> pa.Table:
    """These fields of one serialized record batch, as a table."""
    try:
        batch = pa.ipc.read_record_batch(pa.py_buffer(message), pa.ipc.read_schema(pa.py_buffer(schema)))
    except EOFError as error:
        raise ValueError(str(error)) from None
    return pa.Table.from_batches([batch.select([name for name in batch.schema.names if name in fields])])


def _values(layout: bytes, spans: Sequence[InputSpan], data: Sequence[memoryview], count: int) -> pa.Array:
    """A block's samples, from the record batches in its spans."""
    described = format_pb2.TableLayout.FromString(layout)
    tables = [_table(described.schemas[one.schema], data[one.spans[0]], described.fields) for one in described.groups]
    rows = row_groups.samples_of(described, tables)
    # A copy lets go of the batches' other columns, for which the buffer has no room.
    return pa.concat_arrays([rows]) if sum(map(len, data)) > _MOST_HELD * rows.nbytes else rows


KIND = InPlaceKind("arrow", row_groups.describe, _values, row_groups.cuts, row_groups.select)
