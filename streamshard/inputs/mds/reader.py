"""Mosaic MDS. A shard is a count, the offsets of its samples, a copy of its columns, and the samples.

A sample is the sizes of its columns of varying size, and then each column's bytes.
"""

from __future__ import annotations

import functools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.nested import Ints, offsets_of, split_bytes
from streamshard.format.summary import Summary
from streamshard.format.values import from_samples
from streamshard.inputs import bad_records, declared
from streamshard.inputs.byte_ranges import between
from streamshard.inputs.files import MAX_WHOLE_BYTES, opened
from streamshard.inputs.interface import BadRow, Chunk, FolderFormat, Item, LazyChunk, Slice
from streamshard.inputs.mds import index as mds_index
from streamshard.inputs.mds.content import Content
from streamshard.inputs.mds.encodings import MessageDecoder, TooManyKeys, decoder_of
from streamshard.inputs.mds.index import INDEX, MdsColumn, MdsShard
from streamshard.inputs.options import Options

_MAX_COLUMNS_BYTES = 16 << 20


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of one MDS shard."""
    shard = slice.detail
    decoders = _decoders(slice, options)
    with opened(slice.file) as stream:
        content = Content(slice.file, shard, stream.raw)
        offsets = _offsets(content, shard)
        start = 0
        while start < shard.samples:
            stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + options.chunk_bytes, "right")) - 1)
            bounds = offsets[start : stop + 1] - offsets[start]
            size = int(bounds[-1])
            if size > MAX_WHOLE_BYTES:
                content.skip(size)
                error = InputError(f"the sample is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces.")
                yield BadRow(error.at(slice.file.name, start + 1, "sample"), None)
                samples = pa.array([], pa.binary())
            else:
                samples = between(content.read(size), bounds)
            # Before the last chunk, so that no finished work comes of a small shard that fails its hash.
            if stop == shard.samples:
                content.finish()
            yield LazyChunk(functools.partial(_decode_samples, samples, slice, range(start, stop), decoders, options))
            start = stop


def _decoders(slice: Slice, options: Options) -> dict[str, MessageDecoder]:
    """The decoder of each of the shard's columns that is to be read."""
    decoders = {}
    for column in slice.detail.columns:
        try:
            if options.wants(column.name):
                decoders[column.name] = decoder_of(column, options.types.get(column.name))
        except InputError as error:
            if column.name not in options.fields.optional:
                raise error.at(slice.file.name, None) from None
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


def _decode_samples(
    samples: pa.Array,
    slice: Slice,
    rows: range,
    decoders: Mapping[str, MessageDecoder],
    options: Options,
    earlier: Summary,
) -> Iterator[BadRow | Chunk]:
    """Makes a chunk of the shard's samples whose numbers are `rows`."""
    shard = slice.detail
    file = slice.file.name

    def decode(start: int, stop: int) -> pa.Table:
        cells = _cells(samples[start:stop], shard.columns)
        columns = {}
        for place, column in enumerate(shard.columns, 1):
            if column.name in decoders:
                own = cells.take(np.arange(place, len(cells), len(shard.columns) + 1))
                columns[column.name] = _decoded(own, column, decoders[column.name], options)
        return pa.table(columns) if columns else pa.table({"": pa.nulls(stop - start)}).select([])

    builder = bad_records.TableBuilder(earlier, options.types)
    try:
        for row, fault in builder.add(len(samples), decode):
            yield BadRow(fault.at(file, rows[row] + 1, "sample", bad_records.advice(fault)), samples[row].as_py())
    except TooManyKeys as error:
        reason = f'"{error}" has too many different keys to make each a field. Pass --type {error}=string.'
        raise InputError(reason, file=file, field=str(error)) from None
    line_of = (np.array(builder.kept, np.int64) + rows.start + 1).item
    fields = [column.name for column in shard.columns]
    yield Chunk(builder.table(), file, line_of, "sample", fields, slice.size * rows.stop // shard.samples)


def _cells(samples: pa.Array, columns: Sequence[MdsColumn]) -> pa.Array:
    """Each sample cut into its sizes and its columns."""
    data, bounds = split_bytes(samples)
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


def _decoded(cells: pa.Array, column: MdsColumn, decoder: MessageDecoder, options: Options) -> pa.Array:
    """One column's cells as an Arrow array. A cell that cannot be decoded raises `InputError`."""
    try:
        values = decoder(cells)
    except TooManyKeys:
        raise TooManyKeys(column.name) from None
    except (ValueError, ArithmeticError, RecursionError, struct.error) as error:
        reason = f'"{column.name}" cannot be read as {column.encoding} ({error!s:.200}).'
        raise InputError(f"{reason} Fix the sample, or pass --on-error skip.", field=column.name) from None
    if not isinstance(values, list):
        return values
    samples = declared.on_values([{column.name: value} for value in values], options.types)
    return from_samples(samples).column(0).combine_chunks()


FORMAT = FolderFormat("mds", mds_index.claims, mds_index.split, read)
