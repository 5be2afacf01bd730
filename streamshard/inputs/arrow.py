"""Arrow IPC, as a file (which is Feather v2) or a stream: each row is a sample, with the file's own types."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs import arrow_tables, class_labels
from streamshard.inputs.arrow_tables import Bounded
from streamshard.inputs.files import File, head, opened, seekable
from streamshard.inputs.in_place import arrow as in_place
from streamshard.inputs.in_place import row_groups
from streamshard.inputs.in_place.finding import check_uncompressed
from streamshard.inputs.interface import Chunk, Format, Item, Slice, even_slices
from streamshard.inputs.options import Options

_NAME = "Arrow IPC"
_FILE_MARK = b"ARROW1"
_MESSAGE_MARK = b"\xff\xff\xff\xff"
_ALL_BATCHES = -1
_READ_BYTES = 4 << 20
_SCHEMA_BYTES = 16 << 10
_MAX_BATCH_ROWS = 2**31  # Columns of nulls take no room, so nothing else limits what a damaged count can claim.


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Slices of whole record batches. A stream or a compressed file has no index of them, and is one slice."""
    if options.in_place:
        check_uncompressed(file)
    labels = _labels(file)
    whole = [Slice(file, 0, _ALL_BATCHES, file.size, labels)]
    if file.size <= slice_bytes:
        return whole
    with opened(file) as stream, arrow_tables.damage(file, _NAME):
        if stream.compression or stream.read(len(_FILE_MARK)) != _FILE_MARK:
            return whole
        batches = _indexed(Bounded(stream.raw)).num_record_batches
    return even_slices(file, batches, max(1, min(batches, -(-file.size // slice_bytes))), labels)


def _labels(file: File) -> class_labels.Labels | None:
    """The class names in the schema at the start of the file, if any. Damage is reported later, by `read`."""
    with contextlib.suppress(InputError), opened(file) as stream, arrow_tables.damage(file, _NAME):
        ahead = stream.buffered(_SCHEMA_BYTES)
        if (start := ahead.peek(_SCHEMA_BYTES)).startswith(_FILE_MARK):
            ahead.read(max(start.find(_MESSAGE_MARK), 0))
        return class_labels.of_schema(pa.ipc.open_stream(Bounded(ahead)).schema)
    return None


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of an Arrow file or stream."""
    start = head(slice.file)
    if start.startswith(b"FEA1"):
        reason = "it is in Feather's first version. Write it again with pyarrow.feather.write_feather."
        raise InputError(reason, file=slice.file.name)
    batches_of = _file_batches if start.startswith(_FILE_MARK) else _stream_batches
    scan = row_groups.Scan(in_place.KIND) if options.in_place else None
    if scan:
        recorder = in_place.Recorder(slice.file)
        batches = scan.batches(in_place.scan(slice.file, recorder, batches_of(slice, recorder.around)))
    else:
        batches = batches_of(slice)
    # Counting means reading all that comes before the slice, so it waits until a message needs a row number.
    before = functools.cache(functools.partial(_rows_before, slice))
    rows = 0
    for table, done in arrow_tables.in_chunks(batches, options.chunk_bytes):
        fields = table.column_names
        wanted = table.select(arrow_tables.wanted(fields, slice.file, options))
        for some in arrow_tables.as_samples(wanted, slice, options):
            line_of = functools.partial(_row_number, before, rows)
            placed = scan.placed(some) if scan else None
            yield Chunk(some, slice.file.name, line_of, "row", fields, done, placed=placed)
            rows += len(some)


def _row_number(before: Callable[[], int], first: int, row: int) -> int:
    """A row's number in its file, counted from 1. `before()` counts the rows ahead of the slice."""
    return before() + first + row + 1


def _rows_before(slice: Slice) -> int:
    """How many rows the file has before this slice, found by reading them."""
    return sum(len(batch) for batch, _ in _file_batches(Slice(slice.file, 0, slice.start, 0))) if slice.start else 0


def _indexed(source: Bounded) -> Any:
    """Opens an Arrow file, whose batches can be read by number."""
    return pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))


def _file_batches(slice: Slice, wrap: Callable[[Any], Bounded] = Bounded) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Yields a slice's record batches from an Arrow file with an index, each with the bytes read so far."""
    with seekable(slice.file) as raw, arrow_tables.damage(slice.file, _NAME):
        reader = _indexed(wrap(raw))
        numbers = range(slice.start, reader.num_record_batches if slice.stop == _ALL_BATCHES else slice.stop)
        for count, number in enumerate(numbers, 1):
            yield _checked(reader.get_batch(number)), slice.size * count // len(numbers)


def _stream_batches(slice: Slice, wrap: Callable[[Any], Bounded] = Bounded) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Yields the record batches of an Arrow stream, each with the bytes read so far."""
    with opened(slice.file) as stream, arrow_tables.damage(slice.file, _NAME):
        ahead = stream.buffered(_READ_BYTES)
        source = wrap(ahead)
        # Streams that were joined with `cat` follow one another.
        while True:
            for batch in pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False)):
                yield _checked(batch), slice.bytes_read(stream)
            if source.ran_out:
                detail = "it has no end mark, so it was cut short or its writer was not closed"
                raise arrow_tables.damaged(slice.file, _NAME, detail)
            if not ahead.peek(1):
                return


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """The batch, once validated. Arrow's reader trusts offsets and text, and a wrong offset can crash the process."""
    if len(batch) > _MAX_BATCH_ROWS:
        raise pa.ArrowInvalid(f"a batch claims {len(batch):,} rows")
    batch.validate(full=True)
    _check_names(pa.struct(batch.schema))
    return batch


def _check_names(kind: pa.DataType) -> list[str]:
    """Reads every field name and time zone in a type, which raises if one is not UTF-8."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else getattr(kind, "storage_type", kind)
    fields = [kind.field(position) for position in range(kind.num_fields)]
    return [getattr(kind, "tz", ""), *(name for field in fields for name in (field.name, *_check_names(field.type)))]


def _recognises(start: bytes) -> bool:
    """Whether a file that begins so is an Arrow file or stream, or Feather."""
    return start.startswith((_FILE_MARK, b"FEA1")) or (start.startswith(_MESSAGE_MARK) and start[7:8] == b"\0")


FORMAT = Format("arrow", (".arrow", ".arrows", ".feather", ".ipc"), split, read, _recognises, in_place=True)
