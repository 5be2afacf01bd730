"""Writing a dataset from Python."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format import summary
from streamshard.format.indexing import Indexing, default_length
from streamshard.format.manifest import Manifest, Tokenizing
from streamshard.format.schema import MAX_DEPTH, canonical, cast
from streamshard.format.values import from_samples, is_torch_tensor
from streamshard.storage.sizes import parse_size
from streamshard.storage.store import Store, Url
from streamshard.writing.publish import extend, publish, starting_point
from streamshard.writing.shards import BLOCK_SIZE, SHARD_SIZE, ShardWriter, check

_CHUNK_SIZE = 8 << 20


class Writer:
    """Writes samples to a dataset, which appears when the `with` block ends without an exception.

    `length` names the field that gives a sample's length, and `index` the fields that views may use. `mode` is
    "create", "overwrite" or "append". `block_size` and `shard_size` are in bytes before compression.
    """

    def __init__(
        self,
        url: Url,
        length: str | None = None,
        index: str | Sequence[str] = (),
        mode: str = "create",
        *,
        length_scale: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        block_size: int | str = BLOCK_SIZE,
        shard_size: int | str = SHARD_SIZE,
        tokenizer: Tokenizing | None = None,
    ) -> None:
        if length_scale is not None and (length is None or not 0 < length_scale < math.inf):
            raise SettingsError("length_scale must be a positive number, given together with length.")
        self._sizes = parse_size(block_size, "block_size"), parse_size(shard_size, "shard_size")
        self._store = Store(url, storage_options)
        asked = Indexing(length, length_scale, tuple(dict.fromkeys([index] if isinstance(index, str) else index)))
        existing = starting_point(self._store, mode)
        if existing is not None and existing.shards:
            _check_agrees(existing, asked, tokenizer)
            self._base = existing
        else:
            self._base = Manifest(summary.Summary(), asked, (), tokenizer)
        self._replacing = mode == "overwrite" or existing is not None
        self._length_required = length is not None
        self._types = replace(self._base.summary, samples=0, fields={})
        self._shards: ShardWriter | None = None
        self._samples: list[Any] = []
        self._samples_size = 0
        self._checked: set[object] = set()
        self._count = 0
        self._closed = False

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        self._closed = True

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a copy of one sample. A sample whose types do not fit raises `InputError` and is left out."""
        self._refuse_if_closed()
        copy, size, outline = _snapshot(sample, 0)
        if outline not in self._checked:
            try:
                rows = from_samples([copy]).to_batches()[0].to_struct_array()
                self._types = check(rows, self._types, self._base.indexing, self._length_required)
            except InputError as error:
                raise error.at(None, self._count, "sample") from None
            if len(self._checked) < 10_000:
                self._checked.add(outline)
        self._samples.append(copy)
        self._samples_size += size
        self._count += 1
        if self._samples_size >= _CHUNK_SIZE:
            self._flush()

    def write_table(self, table: pa.Table | pa.RecordBatch, parsed: bool = False) -> None:
        """Adds a sample for each row. `parsed` says that the floats came from text, so that they batch as float32."""
        self._refuse_if_closed()
        self._flush()
        first = self._count
        try:
            for rows in _chunks(table):
                self._add(rows, parsed)
                self._count += len(rows)
        except InputError as error:
            error.row = self._count - first + (error.row or 0)
            raise error.at(None, first + error.row, "sample") from None

    def close(self) -> None:
        """Publishes the dataset."""
        if self._closed:
            return
        self._flush()
        self._closed = True
        written = self._shards.finish() if self._shards else []
        dataset = extend(self._base, written)
        dataset = replace(dataset, summary=summary.merge(self._types, dataset.summary))
        publish(self._store, dataset, replacing=self._replacing)

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SettingsError('This Writer is closed. To add samples, open another with mode="append".')

    def _flush(self) -> None:
        # A failure leaves the samples waiting, so that closing fails too and nothing is published without them.
        if self._samples:
            try:
                self._add(from_samples(self._samples).to_batches()[0].to_struct_array(), parsed=False)
            except InputError as error:
                raise error.at(None, self._count - len(self._samples) + (error.row or 0), "sample") from None
            self._samples, self._samples_size = [], 0

    def _add(self, rows: pa.Array, parsed: bool) -> None:
        if not len(rows):
            self._types = summary.merge(self._types, summary.summarize_types(rows))
            return
        if self._shards is None:
            if not self._base.shards and self._base.indexing.length is None:
                self._base = replace(self._base, indexing=replace(self._base.indexing, length=default_length(rows)))
            self._shards = ShardWriter(
                self._store,
                self._base.indexing,
                self._types,
                length_required=self._length_required,
                block_size=self._sizes[0],
                shard_size=self._sizes[1],
            )
        self._shards.types = self._types
        self._shards.add(rows, parsed)
        self._types = self._shards.types


def _check_agrees(existing: Manifest, asked: Indexing, tokenizer: Tokenizing | None) -> None:
    have = existing.indexing
    for name, old, new in (
        ("length", have.length, asked.length),
        ("length_scale", have.length_scale, asked.length_scale),
        ("index", sorted(have.fields), sorted(asked.fields)),
        ("tokenizer", existing.tokenizer, tokenizer),
    ):
        if new and new != old:
            raise SettingsError(f"Cannot append with {name}={new!r}: the dataset was written with {old!r}.")


def _chunks(table: pa.Table | pa.RecordBatch) -> Iterator[pa.Array]:
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if not isinstance(table, pa.Table):
        raise SettingsError(f"write_table takes a pyarrow Table or RecordBatch, not {type(table).__name__}.")
    if not table.num_rows:
        yield canonical(cast(pa.nulls(0), pa.struct(list(table.schema))))
    step = max(1, table.num_rows * _CHUNK_SIZE // max(1, table.nbytes))
    for start in range(0, table.num_rows, step):
        for batch in table.slice(start, min(step, table.num_rows - start)).combine_chunks().to_batches():
            yield canonical(batch.to_struct_array())


def _snapshot(value: Any, depth: int) -> tuple[Any, int, object]:
    """A copy that the caller cannot change, about its size, and an outline that is equal for values of equal types."""
    kind = type(value)
    if kind in (float, bool) or value is None or depth > MAX_DEPTH:
        return value, 16, kind
    if kind is int:
        return value, 16, (kind, value < 0, value.bit_length() > 53)
    if isinstance(value, str | bytes):
        return value, 48 + len(value), kind
    if isinstance(value, np.ndarray):
        return value.copy(), 100 + value.nbytes, (value.dtype, value.ndim)
    if isinstance(value, Mapping):
        copies, sizes, outlines = _snapshots(list(value.values()), depth)
        return dict(zip(value, copies, strict=True)), 100 + sum(sizes), (tuple(value), outlines)
    if isinstance(value, list | tuple):
        if (kinds := frozenset(map(type, value))) <= {int, float, bool}:
            return list(value), 56 + 16 * len(value), kinds
        copies, sizes, outlines = _snapshots(value, depth)
        return list(copies), 56 + sum(sizes), frozenset(outlines)
    if is_torch_tensor(value):
        return value.detach().to("cpu", copy=True), 100 + value.nbytes, (value.dtype, value.ndim)
    if isinstance(value, bytearray | memoryview):
        return _snapshot(bytes(value), depth)
    return value, 32, kind


def _snapshots(values: Sequence[Any], depth: int) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*[_snapshot(value, depth + 1) for value in values], strict=True)) or ((), (), ())
