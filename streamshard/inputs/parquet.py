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
from streamshard.inputs import arrow_tables
from streamshard.inputs.files import File, opened, seekable
from streamshard.inputs.parts import Chunk, Format, Options, Part, Request

# A row group's recorded size is that of its encoded values, which for repeated ones is far below their size in memory.
_MAX_CHUNK_ROWS = 16_384
_READ_BYTES = 1 << 20
_ALL_GROUPS = -1


def split(file: File, part_bytes: int, options: Options) -> list[Part]:
    """Runs of whole row groups. A file inside a compression is one part, so that it is not unpacked for each."""
    with opened(file) as stream, arrow_tables.damage(file, "Parquet"):
        if stream.compression:
            return [Part(file, 0, _ALL_GROUPS, file.size)]
        parquet = _parquet(stream.raw)
        sizes = [parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups)]
    total = max(sum(sizes), 1)
    parts, start, before, through = [], 0, 0, 0
    for group, size in enumerate(sizes, 1):
        through += size
        if through - before >= part_bytes or group == len(sizes):
            parts.append(Part(file, start, group, file.size * through // total - file.size * before // total))
            start, before = group, through
    return parts


def read(part: Part, request: Request) -> Iterator[Chunk]:
    with seekable(part.file) as raw, arrow_tables.damage(part.file, "Parquet"):
        parquet = _parquet(raw)
        if part.stop == _ALL_GROUPS:
            part = replace(part, stop=parquet.num_row_groups)
        fields = parquet.schema_arrow.names
        wanted = arrow_tables.wanted(fields, part.file, request)
        groups = [parquet.metadata.row_group(group) for group in range(part.stop)]
        first = sum(group.num_rows for group in groups[: part.start])
        rows = sum(group.num_rows for group in groups[part.start :])
        if rows == 0:
            return
        _check_int96(part, raw, parquet, wanted)
        size = sum(group.total_byte_size for group in groups[part.start :])
        batch_rows = min(max(request.chunk_bytes * rows // max(size, 1), 1), _MAX_CHUNK_ROWS)
        done = 0
        for batch in parquet.iter_batches(
            batch_rows, range(part.start, part.stop), None if wanted == fields else wanted, use_threads=False
        ):
            # Nothing else checks that a string column holds UTF-8.
            batch.validate(full=True)
            line_of = functools.partial(operator.add, first + done + 1)
            done += batch.num_rows
            table = arrow_tables.with_arrays(pa.Table.from_batches([batch]).select(wanted))
            yield Chunk(table, part.file.name, line_of, "row", fields, part.size * done // rows)
        if done != rows:
            reason = f"its footer promises {rows} rows where there are {done}. Fetch or write the file again."
            raise InputError(reason, file=part.file.name)


def _check_int96(part: Part, raw: Any, parquet: Any, wanted: list[str]) -> None:
    """Arrow reads Spark's and Hive's INT96 times as nanoseconds, and wraps around those that do not fit."""
    for column in parquet.schema:
        owners = [field for field in wanted if f"{column.path}.".startswith(f"{field}.")]
        if column.physical_type != "INT96" or not owners:
            continue
        coarse = _parquet(raw, int96_unit="ms")
        for batch in coarse.iter_batches(row_groups=range(part.start, part.stop), columns=[column.path]):
            if any(_beyond_nanoseconds(array) for array in batch.columns):
                reason = (
                    f'"{column.path}" holds an INT96 time outside the years 1677 to 2262. Write the file with '
                    "timestamps in microseconds, or leave the field out with --drop."
                )
                raise InputError(reason, file=part.file.name, field=owners[0])


def _beyond_nanoseconds(array: pa.Array) -> bool:
    if pa.types.is_struct(array.type):
        return any(_beyond_nanoseconds(child) for child in array.flatten())
    if pa.types.is_nested(array.type):
        return _beyond_nanoseconds(array.values)
    if array.type != pa.timestamp("ms"):
        return False
    return bool((pc.max(pc.abs(array.cast(pa.int64()))).as_py() or 0) >= 2**63 // 10**6)


def _parquet(raw: Any, int96_unit: str = "ns") -> Any:
    return pq.ParquetFile(
        arrow_tables.Bounded(raw),
        buffer_size=_READ_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


FORMAT = Format("parquet", (".parquet", ".pq", ".parq"), split, read, lambda start: start.startswith(b"PAR1"))
