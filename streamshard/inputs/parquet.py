"""Parquet: each row is a sample, with the file's own types."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamshard.errors import InputError
from streamshard.inputs.files import File, opened
from streamshard.inputs.parts import Chunk, Format, Options, Part, Request

# A row group's recorded size is that of its encoded values, which for repeated ones is far below their size in memory.
_MAX_CHUNK_ROWS = 16_384
_READ_BYTES = 1 << 20


def split(file: File, part_bytes: int, options: Options) -> list[Part]:
    """Runs of whole row groups."""
    with _parquet(file) as parquet:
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
    with _parquet(part.file) as parquet:
        fields = parquet.schema_arrow.names
        for field in fields:
            if fields.count(field) > 1 and request.wants(field):
                reason = f'two columns are named "{field}". Rename one, or leave both out with --drop.'
                raise InputError(reason, file=part.file.name, field=field)
        wanted = [field for field in fields if request.wants(field)]
        groups = [parquet.metadata.row_group(group) for group in range(part.stop)]
        first = sum(group.num_rows for group in groups[: part.start])
        rows = sum(group.num_rows for group in groups[part.start :])
        if rows == 0:
            return
        _check_int96(part, parquet, wanted)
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
            table = pa.Table.from_batches([batch]).select(wanted)
            yield Chunk(table, part.file.name, line_of, "row", fields, part.size * done // rows)
        if done != rows:
            reason = f"its footer promises {rows} rows where there are {done}. Fetch or write the file again."
            raise InputError(reason, file=part.file.name)


def _check_int96(part: Part, parquet: Any, wanted: list[str]) -> None:
    """Arrow reads Spark's and Hive's INT96 times as nanoseconds, and wraps around those that do not fit."""
    for column in parquet.schema:
        owners = [field for field in wanted if f"{column.path}.".startswith(f"{field}.")]
        if column.physical_type != "INT96" or not owners:
            continue
        with _parquet(part.file, int96_unit="ms") as coarse:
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


@contextmanager
def _parquet(file: File, int96_unit: str = "ns") -> Iterator[Any]:
    with opened(file) as stream:
        if stream.compression:
            reason = f"Parquet cannot be read from inside {stream.compression}. Decompress the file first."
            raise InputError(reason, file=file.name)
        try:
            yield pq.ParquetFile(
                stream.raw,
                buffer_size=_READ_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports damage as OSError too, but only the storage's has an error number.
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            detail = " ".join(str(error).split()).rstrip(".")
            reason = f"it is damaged or is not Parquet ({detail}). Fetch or write the file again, or check --format."
            raise InputError(reason, file=file.name) from error


FORMAT = Format("parquet", (".parquet", ".pq", ".parq"), split, read, lambda start: start.startswith(b"PAR1"))
