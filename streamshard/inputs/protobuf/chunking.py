"""From serialized messages to chunks, for the formats whose records are protobuf."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.nested import batch_of
from streamshard.format.summary import Summary
from streamshard.inputs import bad_records
from streamshard.inputs.files import OpenFile
from streamshard.inputs.interface import BadRow, Chunk, Item, LazyChunk, Slice
from streamshard.inputs.options import Options
from streamshard.inputs.protobuf import wire
from streamshard.inputs.protobuf.columns import MAX_COLUMNS, TooWide
from streamshard.inputs.protobuf.schema import fields_by_number

MAX_RECORD_BYTES = 256 << 20
CHECK = "Check --proto, --message, --records and --format, or write the file again."
# A message of no bytes still takes a row in every column.
_MAX_RECORDS, _MAX_CELLS = 65_536, 16_000_000

# From messages and the types of earlier rows, to a struct of the wanted fields for each, and the names of all fields.
Decode = Callable[[Sequence[bytes], Summary], tuple[pa.Array, Iterable[str]]]


def batches(messages: Iterable[bytes], size: int, width: int = 1) -> Iterator[list[bytes]]:
    """The messages in lists of about `size` bytes. `width` is how many values each takes in a table."""
    batch = []
    held = 0
    most = min(_MAX_RECORDS, _MAX_CELLS // width)
    for message in messages:
        batch.append(message)
        held += len(message)
        if held >= size or len(batch) >= most:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def chunks(
    messages: Iterable[bytes], decode: Decode, slice: Slice, stream: OpenFile, options: Options, width: int
) -> Iterator[Item]:
    """Gathers serialized messages into lazy chunks of about `options.chunk_bytes`."""
    before = 0
    for batch in batches(messages, options.chunk_bytes, width):
        done = slice.bytes_read(stream)
        yield LazyChunk(functools.partial(_decode_batch, batch, decode, slice.file.name, before, done, options))
        before += len(batch)


def _decode_batch(
    batch: list[bytes], decode: Decode, file: str, before: int, done: int, options: Options, earlier: Summary
) -> Iterator[BadRow | Chunk]:
    """Decodes some messages, and yields the bad rows and then a chunk. `before` counts the earlier messages."""
    fields: dict[str, None] = {}

    def table_of(start: int, stop: int) -> pa.Table:
        rows, names = decode(batch[start:stop], earlier)
        fields.update(dict.fromkeys(names))
        return pa.Table.from_batches([batch_of(rows)])

    builder = bad_records.TableBuilder(earlier, options.types)
    try:
        for row, fault in builder.add(len(batch), table_of):
            yield BadRow(fault.at(file, before + row + 1, "record", bad_records.advice(fault)), bytes(batch[row]))
    except TooWide as error:
        reason = f'"{error}" brings the count of fields past {MAX_COLUMNS:,}. Leave some out with --keep or --drop.'
        raise InputError(reason, file=file, field=str(error)) from None
    line_of = (np.array(builder.kept, np.int64) + before + 1).item
    yield Chunk(builder.table(), file, line_of, "record", list(fields), done)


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
    """The error for a file none of whose fields is in the message type `kind`."""
    return InputError(f"none of its field numbers is in the schema of {kind.full_name}. {CHECK}", file=file)
