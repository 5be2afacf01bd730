"""From serialized messages to chunks, for the formats whose records are protobuf."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.nested import batch_of
from streamshard.inputs import bad_records
from streamshard.inputs.files import OpenFile
from streamshard.inputs.interface import Chunk, Part, Request
from streamshard.inputs.protobuf import wire
from streamshard.inputs.protobuf.columns import MAX_COLUMNS, TooWide
from streamshard.inputs.protobuf.schema import fields_by_number

MAX_RECORD_BYTES = 256 << 20
CHECK = "Check --proto, --message, --records and --format, or write the file again."
# A message of no bytes still takes a row in every column.
_MAX_RECORDS, _MAX_CELLS = 65_536, 16_000_000

# From messages to a struct for each with the wanted fields, and the names of all their fields.
Decode = Callable[[Sequence[bytes]], tuple[pa.Array, Iterable[str]]]


def batches(messages: Iterable[bytes], size: int, width: int = 1) -> Iterator[list[bytes]]:
    """The messages in lists of about `size` bytes. `width` is how many values each takes in a table."""
    batch, held, most = [], 0, min(_MAX_RECORDS, _MAX_CELLS // width)
    for message in messages:
        batch.append(message)
        held += len(message)
        if held >= size or len(batch) >= most:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def chunks(
    messages: Iterable[bytes], decode: Decode, part: Part, stream: OpenFile, request: Request, width: int
) -> Iterator[Chunk]:
    before = 0
    for batch in batches(messages, request.chunk_bytes, width):
        table, kept, fields = _table([] if request.skipping() else batch, decode, part.file.name, before, request)
        line_of = (np.array(kept, np.int64) + before + 1).item
        yield Chunk(table, part.file.name, line_of, "record", fields, part.bytes_read(stream))
        before += len(batch)


def _table(
    batch: list[bytes], decode: Decode, file: str, before: int, request: Request
) -> tuple[pa.Table, list[int], list[str]]:
    fields: dict[str, None] = {}

    def table_of(start: int, stop: int) -> pa.Table:
        rows, names = decode(batch[start:stop])
        fields.update(dict.fromkeys(names))
        return pa.Table.from_batches([batch_of(rows)])

    def reject(row: int, error: InputError) -> None:
        request.reject(error.at(file, before + row + 1, "record", bad_records.advice(error)), bytes(batch[row]))

    try:
        table, kept = bad_records.decoded_table(len(batch), table_of, request, reject)
    except TooWide as error:
        reason = f'"{error}" brings the count of fields past {MAX_COLUMNS:,}. Leave some out with --keep or --drop.'
        raise InputError(reason, file=file, field=str(error)) from None
    return table, kept, list(fields)


def matching(messages: Iterator[bytes], kind: Any, file: str) -> Iterator[bytes]:
    """Passes the messages on, and raises at the end if none had a field of the schema: all would read as defaults."""
    known, filled = fields_by_number(kind), False
    for message in messages:
        yield message
        at = 0
        try:
            while at < len(message):
                tag, _, _, at = wire.field_at(message, at, len(message))
                if tag >> 3 in known:
                    break
            else:
                filled |= bool(message)
                continue
        except InputError:
            continue  # It is rejected where it is decoded.
        yield from messages
        return
    if filled:
        raise no_match(file, kind)


def no_match(file: str, kind: Any) -> InputError:
    return InputError(f"none of its field numbers is in the schema of {kind.full_name}. {CHECK}", file=file)
