"""Writing a dataset to one Parquet or JSON Lines file."""

from __future__ import annotations

import bz2
import contextlib
import dataclasses
import gzip
import json
import lzma
import posixpath
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from streamshard.errors import SettingsError
from streamshard.format import portable
from streamshard.format.nested import Path, is_tensor, split_list
from streamshard.inspection import sample_reading
from streamshard.inspection.as_json import as_json
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.new_file import new_file
from streamshard.storage.redaction import shown
from streamshard.storage.store import Store

_Range = tuple[Sequence[int], Sequence[int]]  # The smallest and the largest size on each axis. None: several ranks.
_ROW_GROUP_BYTES = 32 << 20
_FORMATS = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0)),
    **dict.fromkeys(
        (".zst", ".zstd"), lambda file: zstandard.ZstdCompressor(write_checksum=True).stream_writer(file, closefd=False)
    ),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb"),  # noqa: SIM115
}


def export(
    stored: StoredDataset,
    url: str,
    format: str | None,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    progress: Callable[[int], None],
) -> int:
    """Writes the dataset to a file, and returns its size. `progress` gets the number of samples in each block."""
    format, compression = _choose(url, format)

    def blocks() -> Iterator[pa.Array]:
        for rows in sample_reading.read_blocks(stored):
            yield rows
            progress(len(rows))

    with new_file(Store(url, storage_options), overwrite) as file:
        if format == "parquet":
            _write_parquet(stored, blocks(), file)
        else:
            with _COMPRESSIONS.get(compression, contextlib.nullcontext)(file) as stream:
                for rows in blocks():
                    stream.write("".join(f"{as_json(sample)}\n" for sample in sample_reading.as_dicts(rows)).encode())
        return file.tell()


def _choose(url: str, format: str | None) -> tuple[str, str]:
    """The file's format, and the suffix of its compression if it has one."""
    if url == "-":
        raise SettingsError("export writes a file. To print JSON Lines, use streamshard cat.")
    path = url.partition("?")[0] if "://" in url else url
    stem, suffix = posixpath.splitext(path.lower())
    compression = suffix if suffix in _COMPRESSIONS else ""
    format = format or _FORMATS.get(posixpath.splitext(stem)[1] if compression else suffix)
    if format is None or format not in _FORMATS.values():
        raise SettingsError(f"The name {shown(url)} gives no format. End it in .parquet or .jsonl, or pass --format.")
    if compression and format == "parquet":
        raise SettingsError(f"Parquet is compressed inside. Leave {compression} off the name {shown(url)}.")
    return format, compression


def _write_parquet(stored: StoredDataset, blocks: Iterable[pa.Array], file: IO[bytes]) -> None:
    """Writes the blocks as one Parquet file, whose metadata has the classes, the tokenizer and the indexing."""
    contents = stored.manifest
    forms = _forms(stored)
    if contents.samples and not contents.summary.type.num_fields:
        raise SettingsError("The samples have no fields, and Parquet has no rows without columns. Export JSON Lines.")
    about = {
        "classes": contents.classes,
        "tokenizer": contents.tokenizer and dataclasses.asdict(contents.tokenizer),
        **dataclasses.asdict(contents.indexing),
        "fields": contents.index_fields,
    }
    schema = portable.to_portable(pa.nulls(0, contents.summary.type), forms).schema
    for field in schema:
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
        except (pa.ArrowException, OSError):
            raise SettingsError(
                f'Parquet cannot hold "{field.name}", of type {field.type}. Export JSON Lines.'
            ) from None
    schema = schema.with_metadata({portable.NOTE: json.dumps(about)})
    with pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
        held, size = [], 0
        for rows in blocks:
            held.append(portable.to_portable(rows, forms))
            size += held[-1].get_total_buffer_size()
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held, schema))
                held, size = [], 0
        if held:
            writer.write_table(pa.Table.from_batches(held, schema))


def _forms(stored: StoredDataset) -> dict[Path, portable.PortableForm]:
    """The portable form in Parquet of each field that needs one, such as nested lists for a tensor.

    A Parquet column has one depth, so each tensor's rank must be known before the first row.
    """
    summary = stored.manifest.summary
    kinds = {path: array.type for path, array in portable.special(pa.nulls(0, summary.type)) if path}
    ranges: dict[Path, _Range | None] = {
        path: None if known.irregular else (known.smallest, known.largest)
        for path, known in summary.fields.items()
        if path in kinds
    }
    # The manifest has no shapes for the tensors inside lists.
    if unknown := {path for path, kind in kinds.items() if is_tensor(kind)} - ranges.keys():
        for rows in sample_reading.read_blocks(stored):
            for path, array in portable.special(rows):
                if path in unknown and len(present := array.drop_null()):
                    found = _range_of(present)
                    ranges[path] = _widest(ranges.get(path, found), found)
    shapes = {path: _as_lists(sizes) for path, sizes in ranges.items()}
    for path, kind in kinds.items():
        if is_tensor(kind) and shapes.setdefault(path, (None,)) is None:
            what = "several ranks" if ranges[path] is None else "unlike sizes inside an empty axis"
            warnings.warn(f'"{".".join(path)}" has arrays of {what}, so each is a shape and flat values.', stacklevel=1)
    return {path: portable.form_of(kind, shapes.get(path)) for path, kind in kinds.items()}


def _range_of(tensors: pa.Array) -> _Range | None:
    """The smallest and the largest size of each axis of these tensors, or None if their ranks differ."""
    ranks, sizes = split_list(tensors.field(0))
    if np.ptp(ranks):
        return None
    shapes = sizes.to_numpy().reshape(len(tensors), ranks[0])
    return shapes.min(0).tolist(), shapes.max(0).tolist()


def _widest(first: _Range | None, second: _Range | None) -> _Range | None:
    """The range of shapes that covers both, or None if either is None or their ranks differ."""
    if first is None or second is None or len(first[0]) != len(second[0]):
        return None
    return list(map(min, first[0], second[0])), list(map(max, first[1], second[1]))


def _as_lists(sizes: _Range | None) -> portable.Shape | None:
    """The size of each level of nested lists, with None where it varies. None if such lists would lose a shape."""
    if sizes is None:
        return None
    smallest, largest = sizes
    shape = tuple(low if low == high else None for low, high in zip(smallest, largest, strict=True))
    # An empty list does not show the sizes inside it.
    return None if 0 in smallest and None in shape[smallest.index(0) + 1 :] else shape
