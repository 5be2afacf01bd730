"""Writing a dataset from Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format import summary
from streamshard.format.indexing import with_scale_assigned
from streamshard.format.manifest import Manifest
from streamshard.format.nested import rows_of
from streamshard.format.snapshot import snapshot
from streamshard.format.values import from_samples
from streamshard.storage.sizes import parse_size
from streamshard.storage.store import Url
from streamshard.writing import claims
from streamshard.writing.arguments import asked_groups, asked_indexing, store_at
from streamshard.writing.audio_length import default_length
from streamshard.writing.groups import check_added
from streamshard.writing.media_fields import with_media_fields
from streamshard.writing.publish import Destination
from streamshard.writing.shards import BLOCK_SIZE, CHUNK_SIZE, SHARD_SIZE, ShardWriter, as_rows, check, with_shards


class Writer:
    """Writes samples to a dataset, which appears when the `with` block ends without an exception.

    Args:
        url: The dataset's folder, as a path or a URL.
        length: The field that gives a sample's length, or a list of them, of which the first is `_length`. By default
            "duration_ms" for audio, else "tokens", else the largest field of varying length.
        index: Small fields that views can use without reading the samples.
        mode: "create" refuses an existing dataset. "overwrite" replaces it, and "append" adds to it.
        length_scale: A factor for a numeric length, such as 1000 for seconds. The product is rounded up.
        storage_options: Options for the file system, such as {"endpoint_url": ...}.
        block_size: The size of a block before compression, in bytes or as text such as "4MiB".
        shard_size: The same for a shard.
        apart: Top-level fields to store in files of their own, which are fetched only if one is selected.

    Example:
        with ss.Writer("data/new", index=["label"]) as writer:
            writer.write({"tokens": [7, 8, 9], "label": 1})
    """

    def __init__(
        self,
        url: Url,
        length: str | Sequence[str] | None = None,
        index: str | Sequence[str] = (),
        mode: str = "create",
        *,
        length_scale: float | None = None,
        storage_options: Mapping[str, Any] | None = None,
        block_size: int | str = BLOCK_SIZE,
        shard_size: int | str = SHARD_SIZE,
        apart: str | Sequence[str] = (),
    ) -> None:
        indexing = asked_indexing(length, length_scale, index)
        asked = Manifest(summary.Summary(), indexing, (), None, groups=asked_groups(apart))
        self._sizes = parse_size(block_size, "block_size"), parse_size(shard_size, "shard_size")
        self._destination = Destination(store_at(url, "url", storage_options), mode)
        self._base = self._destination.starting_point(asked)
        self._length_required = asked.indexing.length is not None
        self._types = self._base.summary
        self._shards: ShardWriter | None = None
        self._samples: list[Any] = []
        self._samples_size = 0
        self._checked: set[object] = set()
        self._count = 0
        self._closed = False
        self._owner = claims.new_owner()

    def __enter__(self) -> Writer:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self.close()
        finally:
            self._end()

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a copy of one sample. One whose types do not fit raises `InputError`, and is left out.

        Args:
            sample: A dict of numbers, bools, text, bytes, None, lists, dicts, numpy arrays or torch tensors.

        Example:
            with ss.Writer("data/vectors") as writer:
                writer.write({"x": np.zeros(8, np.float32), "name": "origin"})
        """
        self._refuse_if_closed()
        copy, size, outline = snapshot(sample)
        if outline not in self._checked:
            indexing = self._base.indexing
            if indexing.further_lengths and indexing.length_scale and not indexing.unscaled:
                indexing = replace(indexing, length_scale=1)  # It may not be settled yet which lengths are scaled.
            try:
                rows = with_media_fields(rows_of(from_samples([copy])), indexing, self._length_required)
                check_added(rows, self._base.groups)
                self._types = check(rows, self._types, indexing, self._length_required)
            except InputError as error:
                raise error.at(None, self._count, "sample") from None
            if len(self._checked) < 10_000:
                self._checked.add(outline)
        self._samples.append(copy)
        self._samples_size += size
        self._count += 1
        if self._samples_size >= CHUNK_SIZE:
            self._flush()

    def write_table(self, table: pa.Table | pa.RecordBatch) -> None:
        """Adds a sample for each row of a table.

        Args:
            table: An Arrow table or record batch.

        Example:
            with ss.Writer("data/table") as writer:
                writer.write_table(pa.table({"x": [0.5, 1.5], "label": [0, 1]}))
        """
        self._refuse_if_closed()
        self._flush()
        first = self._count
        try:
            for rows in as_rows(table):
                self._add(rows)
                self._count += len(rows)
        except InputError as error:
            error.row = self._count - first + (error.row or 0)
            raise error.at(None, first + error.row, "sample") from None

    def close(self) -> None:
        """Publishes the dataset."""
        if self._closed:
            return
        self._flush()
        try:
            written = self._shards.finish() if self._shards else []
            addition = with_shards(self._base, self._types, written)
            self._destination.publish(addition)
        finally:
            self._end()

    def _end(self) -> None:
        """Marks the writer closed, and releases its claims on the shards."""
        if not self._closed and self._shards:
            claims.release(self._destination.store, {self._owner})
        self._closed = True

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise SettingsError('This Writer is closed. To add samples, open another with mode="append".')

    def _flush(self) -> None:
        """Turns the samples that `write` has gathered into Arrow, and adds them."""
        # A failure leaves the samples waiting, so that closing fails too and nothing is published without them.
        if self._samples:
            try:
                self._add(rows_of(from_samples(self._samples)))
            except InputError as error:
                raise error.at(None, self._count - len(self._samples) + (error.row or 0), "sample") from None
            self._samples = []
            self._samples_size = 0

    def _add(self, rows: pa.Array) -> None:
        """Passes samples to the shard writer, which the first of them start, and whose default length they settle."""
        if not len(rows):
            self._types = summary.merge(self._types, summary.summarize_types(rows))
            return
        if self._shards is None:
            if not self._destination.samples:
                indexing = self._base.indexing
                indexing = replace(indexing, length=default_length(rows)) if indexing.length is None else indexing
                self._base = replace(self._base, indexing=with_scale_assigned(indexing, rows.type))
            self._shards = ShardWriter(
                self._destination.store,
                self._owner,
                self._base.indexing,
                self._types,
                length_required=self._length_required,
                block_size=self._sizes[0],
                shard_size=self._sizes[1],
                groups=self._base.groups,
            )
        self._shards.types = self._types
        self._shards.add(rows)
        self._types = self._shards.types
