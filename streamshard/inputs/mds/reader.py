"""Mosaic MDS. A shard is a count, the offsets of its samples, a copy of its columns, and the samples.

A sample is the sizes of its columns of varying size, and then each column's bytes.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.nested import Ints, offsets_of
from streamshard.format.values import from_samples
from streamshard.inputs import bad_records, declared
from streamshard.inputs.byte_ranges import between
from streamshard.inputs.files import MAX_WHOLE_BYTES, opened
from streamshard.inputs.interface import Chunk, FolderFormat, Part, Request
from streamshard.inputs.mds import index as mds_index
from streamshard.inputs.mds.content import Content
from streamshard.inputs.mds.encodings import MessageDecoder, TooManyKeys, decoder_of, flat
from streamshard.inputs.mds.index import INDEX, MdsColumn, MdsShard

_MAX_COLUMNS_BYTES = 16 << 20


def read(part: Part, request: Request) -> Iterator[Chunk]:
    shard, name = part.detail, part.file.name
    fields = [column.name for column in shard.columns]
    decoders = _decoders(part, request)
    with opened(part.file) as stream:
        content = Content(part.file, shard, stream.raw)
        offsets, start = _offsets(content, shard), 0
        while start < shard.samples:
            stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + request.chunk_bytes, "right")) - 1)
            bounds, table, rows = offsets[start : stop + 1] - offsets[start], pa.table({}), list[int]()
            size = int(bounds[-1])
            if request.skipping() or size > MAX_WHOLE_BYTES:
                content.skip(size)
            if size > MAX_WHOLE_BYTES:
                error = InputError(f"the sample is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces.")
                request.reject(error.at(name, start + 1, "sample"), None)
            samples = None if request.skipping() or size > MAX_WHOLE_BYTES else between(content.read(size), bounds)
            # Before the last chunk, so that no finished work comes of a small shard that fails its hash.
            if stop == shard.samples:
                content.finish()
            if samples is not None:
                table, rows = _table(samples, part, start, decoders, request)
            line_of = (np.array(rows, np.int64) + start + 1).tolist().__getitem__
            yield Chunk(table, name, line_of, "sample", fields, part.size * stop // shard.samples)
            start = stop


def _decoders(part: Part, request: Request) -> dict[str, MessageDecoder]:
    decoders = {}
    for column in part.detail.columns:
        try:
            if request.wants(column.name):
                decoders[column.name] = decoder_of(column, request.options.types.get(column.name))
        except InputError as error:
            if column.name not in request.unstored:
                raise error.at(part.file.name, None) from None
            decoders[column.name] = lambda cells: pa.nulls(len(cells))
    return decoders


def _offsets(content: Content, shard: MdsShard) -> Ints:
    """Reads and checks the shard's header, and returns where each sample starts and the last one ends."""
    table_end = 4 * (shard.samples + 2)
    if int.from_bytes(content.read(4), "little") != shard.samples or table_end > shard.size:
        raise content.damaged(f"it does not hold the {shard.samples:,} samples that {INDEX} gives")
    offsets = np.frombuffer(content.read(table_end - 4), "<u4").astype(np.int64)
    between = int(offsets[0]) - table_end
    if not 0 <= between <= _MAX_COLUMNS_BYTES or offsets[-1] != shard.size or (np.diff(offsets) <= 0).any():
        raise content.damaged("its table of offsets is wrong")
    copy = content.read(between)
    try:
        agrees = not copy or mds_index.columns_of(json.loads(copy)) == shard.columns
    except (ValueError, RecursionError):
        agrees = False
    if not agrees:
        raise content.damaged(f"its columns are not those in {INDEX}")
    return offsets


def _table(
    samples: pa.Array, part: Part, first: int, decoders: Mapping[str, MessageDecoder], request: Request
) -> tuple[pa.Table, list[int]]:
    """A table of the samples that can be stored, and their positions in `samples`."""

    def decode(start: int, stop: int) -> pa.Table:
        cells = _cells(samples[start:stop], part.detail.columns)
        columns = {}
        for place, column in enumerate(part.detail.columns, 1):
            if column.name in decoders:
                own = cells.take(np.arange(place, len(cells), len(part.detail.columns) + 1))
                columns[column.name] = _decoded(own, column, decoders[column.name], request)
        return pa.table(columns) if columns else pa.table({"": pa.nulls(stop - start)}).select([])

    def reject(row: int, error: InputError) -> None:
        located = error.at(part.file.name, first + row + 1, "sample", bad_records.advice(error))
        request.reject(located, samples[row].as_py())

    try:
        return bad_records.decoded_table(len(samples), decode, request, reject)
    except TooManyKeys as error:
        reason = f'"{error}" has too many different keys to make each a field. Pass --type {error}=string.'
        raise InputError(reason, file=part.file.name, field=str(error)) from None


def _cells(samples: pa.Array, columns: Sequence[MdsColumn]) -> pa.Array:
    """Each sample cut into its sizes and its columns."""
    data, bounds = flat(samples)
    varying = [place for place, column in enumerate(columns, 1) if column.size is None]
    expected, head = np.diff(bounds), 4 * len(varying)
    # Checked first, so that the tables below are never much larger than the samples.
    bad = expected < head + sum(column.size or 0 for column in columns)
    if not bad.any():
        sizes = np.tile([head, *(column.size or 0 for column in columns)], (len(samples), 1))
        sizes[:, varying] = data[bounds[:-1, None] + np.arange(head)].view("<u4")
        bad = sizes.sum(axis=1) != expected
    if bad.any():
        reason = "the sample is damaged: its columns do not add up to its size. Fetch or write the shard again."
        raise InputError(reason, row=int(bad.argmax()))
    return between(data, offsets_of(sizes.ravel()))


def _decoded(cells: pa.Array, column: MdsColumn, decoder: MessageDecoder, request: Request) -> pa.Array:
    try:
        values = decoder(cells)
    except TooManyKeys:
        raise TooManyKeys(column.name) from None
    except (ValueError, ArithmeticError, RecursionError, struct.error) as error:
        reason = f'"{column.name}" cannot be read as {column.encoding} ({error!s:.200}).'
        raise InputError(f"{reason} Fix the sample, or pass --on-error skip.", field=column.name) from None
    if not isinstance(values, list):
        return values
    samples = declared.on_values([{column.name: value} for value in values], request.options.types)
    return from_samples(samples).column(0).combine_chunks()


FORMAT = FolderFormat("mds", mds_index.claims, mds_index.split, read)
