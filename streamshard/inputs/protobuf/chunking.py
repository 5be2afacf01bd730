"""From serialized messages to chunks, for the formats whose records are protobuf."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import summary
from streamshard.format.schema import concat
from streamshard.inputs import bad_records, declared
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
        line_of = functools.partial(_line, before, kept)
        yield Chunk(table, part.file.name, line_of, "record", fields, min(stream.raw.tell(), part.size))
        before += len(batch)


def _line(before: int, kept: Sequence[int], row: int) -> int:
    return before + kept[row] + 1


def _table(
    batch: list[bytes], decode: Decode, file: str, before: int, request: Request
) -> tuple[pa.Table, list[int], list[str]]:
    types, pieces, fields = request.known(), [], dict[str, None]()

    def attempt(start: int, stop: int) -> None:
        nonlocal types
        rows, names = decode(batch[start:stop])
        if request.options.types and rows.type.num_fields:
            rows = declared.on_table(_as_table(rows), request.options.types).to_batches()[0].to_struct_array()
        types = summary.merge(types, summary.summarize_types(rows))
        pieces.append(rows)
        fields.update(dict.fromkeys(names))

    def reject(row: int, error: InputError) -> None:
        request.reject(error.at(file, before + row + 1, "record", bad_records.advice(error)), bytes(batch[row]))

    try:
        kept = bad_records.sift(len(batch), attempt, reject)
    except TooWide as error:
        reason = f'"{error}" brings the count of fields past {MAX_COLUMNS:,}. Leave some out with --keep or --drop.'
        raise InputError(reason, file=file, field=str(error)) from None
    return _as_table(concat(pieces)) if pieces else pa.table({}), kept, list(fields)


def _as_table(rows: pa.Array) -> pa.Table:
    return pa.Table.from_batches([pa.RecordBatch.from_struct_array(rows)])


def matching(messages: Iterator[bytes], kind: Any, file: str) -> Iterator[bytes]:
    """The messages, and an error if they hold only fields that the schema lacks: each would read as all defaults."""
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
