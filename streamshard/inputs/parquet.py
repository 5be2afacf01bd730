"""Parquet: each row is a sample, with the file's own types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamshard.errors import InputError
from streamshard.format.nested import row_sizes
from streamshard.format.schema import canonical
from streamshard.inputs import arrow_tables, class_labels
from streamshard.inputs.files import File, opened, seekable, spooled
from streamshard.inputs.in_place import parquet as in_place
from streamshard.inputs.in_place import row_groups
from streamshard.inputs.interface import Chunk, Format, Item, Slice, spans_of
from streamshard.inputs.options import Options

# A row group's recorded size is that of its encoded values, which for repeated ones is far below their size in memory.
_MAX_CHUNK_ROWS = 16_384
_READ_BYTES = 1 << 20
_ALL_GROUPS = -1
_PROBED_ROWS = 64
_WIDEST_NUMBER = 12


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Slices of whole row groups. A file inside a compression is one slice, so that it is not unpacked for each."""
    with opened(file) as stream, arrow_tables.damage(file, "Parquet"):
        if stream.compression:
            with spooled(stream, file) as copy:
                return [Slice(file, 0, _ALL_GROUPS, file.size, class_labels.of_schema(_parquet(copy).schema_arrow))]
        parquet = _parquet(stream.raw)
        labels = class_labels.of_schema(parquet.schema_arrow)
        sizes = [parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups)]
        for group in range(parquet.num_row_groups if options.in_place else 0):
            row_groups.check_size(file, in_place.NOUN, parquet.metadata.row_group(group).num_rows)
    total = max(sum(sizes), 1)
    slices = []
    before = 0
    for groups in spans_of(sizes, slice_bytes):
        through = before + sum(sizes[groups])
        share = file.size * through // total - file.size * before // total
        slices.append(Slice(file, groups.start, groups.stop, share, labels))
        before = through
    return slices


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice's row groups."""
    with seekable(slice.file) as raw, arrow_tables.damage(slice.file, "Parquet"):
        parquet = _parquet(raw)
        if slice.stop == _ALL_GROUPS:
            slice = replace(slice, stop=parquet.num_row_groups)
        fields = parquet.schema_arrow.names
        wanted = arrow_tables.wanted(fields, slice.file, options)
        groups = [parquet.metadata.row_group(group) for group in range(slice.stop)]
        first = sum(group.num_rows for group in groups[: slice.start])
        rows = sum(group.num_rows for group in groups[slice.start :])
        if rows == 0:
            return
        _check_int96(slice, raw, parquet, wanted)
        size = sum(group.total_byte_size for group in groups[slice.start :])
        batch_rows = min(max(options.chunk_bytes * rows // max(size, 1), 1), _MAX_CHUNK_ROWS)
        done = 0
        numbers = range(slice.start, slice.stop)
        scan = row_groups.Scan(in_place.KIND) if options.in_place else None
        if scan:
            batches = scan.batches(in_place.scan(slice.file, raw, numbers, wanted))
            tables: Iterator[pa.Table] = (table for table, _ in arrow_tables.in_chunks(batches, options.chunk_bytes))
        else:
            tables = _tables(raw, parquet, numbers, wanted, batch_rows, options.chunk_bytes)
        for table in tables:
            # Nothing else checks that a string column holds UTF-8.
            table.validate(full=True)
            for some in arrow_tables.as_samples(table.select(wanted), slice, options):
                line_of = functools.partial(operator.add, first + done + 1)
                done += len(some)
                placed = scan.placed(some) if scan else None
                yield Chunk(some, slice.file.name, line_of, "row", fields, slice.size * done // rows, placed=placed)
        if done != rows:
            reason = f"its footer promises {rows} rows where there are {done}. Fetch or write the file again."
            raise InputError(reason, file=slice.file.name)


def _tables(raw: Any, parquet: Any, groups: range, wanted: list[str], rows: int, size: int) -> Iterator[pa.Table]:
    """Tables of so many rows, or of about `size` bytes where repeated values make those rows too many to hold."""
    schema = parquet.schema_arrow
    columns = None if wanted == schema.names else wanted
    # Each row group has dictionaries of its own, and Arrow cannot join those that lie inside a list or a struct.
    apart = any(
        pa.types.is_nested(field.type) and "dictionary<" in str(field.type) for field in schema if field.name in wanted
    )

    def batches(count: int) -> Iterator[pa.RecordBatch]:
        read_together = [[group] for group in groups] if apart else [groups]
        for some in read_together:
            yield from parquet.iter_batches(count, some, columns, use_threads=False)

    largest = _largest_row(raw, parquet, groups, wanted, rows)
    few = max(4 * size // max(largest, 1), 1)
    if largest * rows > arrow_tables.MAX_DECODED_BYTES and _overflows(batches(few), rows):
        return (table for table, _ in arrow_tables.in_chunks(((batch, 0) for batch in batches(few)), size))
    return (pa.Table.from_batches([batch]) for batch in batches(rows))


def _largest_row(raw: Any, parquet: Any, groups: range, wanted: list[str], rows: int) -> int:
    """A generous guess at a row's decoded bytes. It reads a column only if `rows` rows of it could be very large."""
    total = 0
    filled = {group: about for group in groups if (about := parquet.metadata.row_group(group)).num_rows}
    for position, column in enumerate(parquet.schema):
        if not _owners(column, wanted):
            continue
        pieces = {group: about.column(position) for group, about in filled.items()}
        values = max(-(-piece.num_values // filled[group].num_rows) for group, piece in pieces.items())
        width = column.length or _WIDEST_NUMBER
        if column.physical_type == "BYTE_ARRAY":
            width = max(piece.total_uncompressed_size for piece in pieces.values())
            if values * width * rows > arrow_tables.MAX_DECODED_BYTES // 8:
                # The row groups most likely to hold a long value, and to repeat one.
                likely = {
                    max(pieces, key=lambda group: pieces[group].total_uncompressed_size),
                    max(pieces, key=lambda group: pieces[group].num_values),
                }
                width = max(_longest_value(raw, parquet, group, position) for group in likely)
        total += values * width
    return total


def _longest_value(raw: Any, parquet: Any, group: int, position: int) -> int:
    """The bytes of a column's longest value, in the row group's dictionary or else in its first rows."""
    coded = parquet.metadata.row_group(group).column(position).has_dictionary_page
    reader = _parquet(raw, metadata=parquet.metadata, read_dictionary=[position] if coded else None).reader
    array = next(reader.iter_batches(_PROBED_ROWS, [group], [position], use_threads=False)).column(0)
    while array.type.num_fields or isinstance(array, pa.ExtensionArray):
        inner = "storage" if isinstance(array, pa.ExtensionArray) else "values"
        array = array.field(0) if pa.types.is_struct(array.type) else getattr(array, inner)
    return int(row_sizes(canonical(getattr(array, "dictionary", array))).max(initial=0))


def _overflows(batches: Iterator[pa.RecordBatch], rows: int) -> bool:
    """Whether any table of so many rows would be too large, found without holding one."""
    count = size = 0
    for batch in batches:
        count, size = count + len(batch), size + batch.nbytes
        if size > arrow_tables.MAX_DECODED_BYTES:
            return True
        if count >= rows:
            count %= rows
            size = batch.nbytes * count // len(batch)
    return False


def _owners(column: Any, wanted: list[str]) -> list[str]:
    """Those of the wanted top-level fields to which a Parquet column belongs."""
    return [field for field in wanted if f"{column.path}.".startswith(f"{field}.")]


def _check_int96(slice: Slice, raw: Any, parquet: Any, wanted: list[str]) -> None:
    """Refuses INT96 times, as Spark and Hive write them, that Arrow would wrap around as nanoseconds."""
    for column in parquet.schema:
        owners = _owners(column, wanted)
        if column.physical_type != "INT96" or not owners:
            continue
        coarse = _parquet(raw, int96_unit="ms")
        for batch in coarse.iter_batches(row_groups=range(slice.start, slice.stop), columns=[column.path]):
            if any(_beyond_nanoseconds(array) for array in batch.columns):
                reason = (
                    f'"{column.path}" holds an INT96 time outside the years 1677 to 2262. Write the file with '
                    "timestamps in microseconds, or leave the field out with --drop."
                )
                raise InputError(reason, file=slice.file.name, field=owners[0])


def _beyond_nanoseconds(array: pa.Array) -> bool:
    """Whether any time in milliseconds, at any depth, is out of the range of 64-bit nanoseconds."""
    if pa.types.is_struct(array.type):
        return any(_beyond_nanoseconds(child) for child in array.flatten())
    if pa.types.is_nested(array.type):
        return _beyond_nanoseconds(array.values)
    if array.type != pa.timestamp("ms"):
        return False
    return bool((pc.max(pc.abs(array.cast(pa.int64()))).as_py() or 0) >= 2**63 // 10**6)


def _parquet(raw: Any, int96_unit: str = "ns", **options: Any) -> Any:
    """Opens a Parquet file with Arrow, which then checks the pages' checksums."""
    return pq.ParquetFile(
        arrow_tables.Bounded(raw),
        buffer_size=_READ_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
        **options,
    )


FORMAT = Format(
    "parquet", (".parquet", ".pq", ".parq"), split, read, lambda start: start.startswith(b"PAR1"), in_place=True
)
