"""Checking every byte of a dataset."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

from streamshard.batching.columns import read_column
from streamshard.batching.fields import describe_fields
from streamshard.errors import CorruptDataError, InputError, NotFoundError
from streamshard.format import block, conformance, field_groups, indexing, places, shard
from streamshard.format.indexing import Indexing
from streamshard.format.manifest import Manifest
from streamshard.format.nested import offsets_of, pick
from streamshard.format.schema import cast, concat
from streamshard.format.summary import Summary
from streamshard.source.input_reader import BlockInPlace, InputReader
from streamshard.storage.store import Store

T = TypeVar("T")
_READ_BYTES = 8 << 20


@dataclass(frozen=True)
class Damage:
    """A damaged place in a shard, and the `samples` that cannot be read for it. Damage to an index costs none."""

    shard: str
    offset: int
    reason: str
    samples: range = range(0)
    is_input: bool = False  # Whether the `shard` is an input file, of a dataset in place.

    def __str__(self) -> str:
        lost = f", samples {self.samples[0]} to {self.samples[-1]}" if self.samples else ""
        return f"{self.shard} at byte {self.offset}{lost}: {self.reason}"


def find_damage(store: Store, contents: Manifest, progress: Callable[[int], None] = lambda _: None) -> Iterator[Damage]:
    """Checks every shard, a few MiB at a time. `progress` gets the size of each file that is done."""
    fields = field_groups.fields_of(contents.summary.type, contents.groups)
    summaries = [field_groups.summary_of(contents.summary, set(own)) for own in fields]
    indexes = [contents.indexing, *(Indexing(fields=group.index) for group in contents.groups)]
    for entry, first_block in zip(contents.shards, contents.first_blocks.tolist(), strict=False):
        first = int(contents.first_samples[first_block])
        files = [
            _FileCheck(store, contents, first, file, summary, index)
            for file, summary, index in zip(entry.files, summaries, indexes, strict=True)
        ]
        for number in range(len(entry.blocks)):
            pieces = [file.read_block(number) for file in files]
            # An index may be of a field that another field group holds.
            rows = None if any(piece is None for piece in pieces) else field_groups.side_by_side(pieces)
            for file in files:
                file.check_index(number, rows)
        for file in files:
            yield from file.finish()
            progress(file.entry.size)


def lost_samples(damages: Iterable[Damage]) -> int:
    """How many samples cannot be read. One that is damaged in several field groups counts once."""
    lost = 0
    counted_to = 0
    for samples in sorted((damage.samples for damage in damages), key=lambda samples: samples.start):
        lost += len(range(max(samples.start, counted_to), samples.stop))
        counted_to = max(counted_to, samples.stop)
    return lost


class _ShardFile:
    """Reads a shard in large requests, so that most small reads come from memory."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store = store
        self._name = name
        self._size = size
        self._start = 0
        self._buffer: bytes | memoryview = b""

    def read(self, start: int, end: int, again: bool = False) -> memoryview:
        """A range of the file, from the buffer if it is there. With `again`, it is fetched anew."""
        if end > self._size:
            raise CorruptDataError(f"the file ends at byte {self._size}, before this range does")
        if again:
            return memoryview(self._store.read_range(self._name, start, end, again=True))
        if start < self._start or end > self._start + len(self._buffer):
            self._start = start
            self._buffer = b""  # Frees the old bytes before the new ones arrive.
            self._buffer = self._store.read_range(self._name, start, min(max(end, start + _READ_BYTES), self._size))
        return memoryview(self._buffer)[start - self._start : end - self._start]


class _FileCheck:
    """Checks one file of a shard, whose samples start at `first`. `summary` has its fields, and `indexed` its index."""

    def __init__(
        self, store: Store, contents: Manifest, first: int, entry: shard.Shard, summary: Summary, indexed: Indexing
    ) -> None:
        self.store = store
        self.contents = contents
        self.first = first
        self.entry = entry
        self.indexed = indexed
        self.types = conformance.Types(summary.type)
        self.arrays = [field for field in describe_fields(summary, 0) if field.dtype is not None]
        self.offsets = offsets_of(entry.blocks["size"]).tolist()
        self.rows = offsets_of(entry.blocks["count"]).tolist()
        self.found: list[Damage] = []
        self.digest = hashlib.sha256()
        self.size = entry.size
        self.missing = False
        self.inputs = InputReader(store, self.types)
        self.whole_inputs: set[tuple[str, int]] = set()
        try:
            if (size := store.size(entry.name)) is not None:
                self.size = size
        except NotFoundError:
            self.missing = True
        self.blocks = _ShardFile(store, entry.name, self.size)
        self.index = _ShardFile(store, entry.name, self.size)
        if self.size != entry.size:
            self._note(min(self.size, entry.size), f"the file has {self.size} bytes, and should have {entry.size}")
        self.columns = [
            self._checked(self.index, at.offset, at.size, functools.partial(self._check_column, *column, at))
            for column, at in zip(indexed.columns, entry.columns, strict=True)
        ]

    def read_block(self, number: int) -> pa.Array | None:
        """A block's samples, unless it is damaged. Blocks must be read in order."""
        record = self.entry.blocks[number].tolist()
        check = functools.partial(self._check_places if self.entry.inputs else self._check_block, record)
        found = self._checked(self.blocks, self.offsets[number], record[1], check, self._samples(number))
        return self._read_in_place(found, self._samples(number)) if isinstance(found, BlockInPlace) else found

    def _read_in_place(self, placed: BlockInPlace, samples: range) -> pa.Array | None:
        """A block's samples from the input files, or None after noting that those are missing or changed."""
        store = self.inputs.store_of(placed.inputs)
        found: dict[int, pa.Array] = {}
        changed: list[Damage] = []

        def note(_: int, error: CorruptDataError) -> None:
            changed.append(Damage(error.shard or store.url, error.offset or 0, error.reason, samples, True))

        for name, size in sorted({(span.file, span.file_size) for span in placed.places.spans} - self.whole_inputs):
            try:
                store.check(name, size)
                self.whole_inputs.add((name, size))
            except NotFoundError:
                note(0, CorruptDataError("the input file is missing", shard=store.url_of(name)))
            except CorruptDataError as error:
                note(0, error)
        if changed:  # The block is lost, but its other files may have changed too.
            others = [span for span in placed.places.spans if (span.file, span.file_size) in self.whole_inputs]
            self.inputs.check(placed.inputs, others, note)
        else:
            self.inputs.read([placed], found.__setitem__, note)
        self.found += changed
        return found.get(0)

    def check_index(self, number: int, rows: pa.Array | None) -> None:
        """Checks what the index says of a block, and compares it with the samples if no field group is damaged."""
        count, *_, checksum, total = self.entry.blocks[number].tolist()
        width = self.entry.length_width
        own = slice(self.rows[number], self.rows[number + 1])
        start = self.entry.lengths_offset + width * own.start + 4 * number
        decode = functools.partial(shard.decode_lengths, width=width, checksum=checksum, total=total)
        lengths = self._checked(self.index, start, width * count + 4, decode) if width else None
        if rows is None:
            return
        try:
            conformance.check_lengths(rows, self.indexed, total, lengths)
            if self.indexed is self.contents.indexing:
                found = indexing.columns(rows, self.indexed)
            else:
                found = indexing.values(rows, self.indexed.fields, False)
            for (name, _), values, column in zip(self.indexed.columns, found, self.columns, strict=True):
                if column is not None and not _same(values, column[own]):
                    raise CorruptDataError(f'the values of "{name}" in the index are not those of the block')
        except (CorruptDataError, InputError) as error:
            self._note(self.offsets[number], error.reason, self._samples(number))

    def _samples(self, number: int) -> range:
        """The ids of the samples in block `number`."""
        return range(self.first + self.rows[number], self.first + self.rows[number + 1])

    def finish(self) -> list[Damage]:
        """Checks the rest of the file, and returns all the damage in it."""
        entry, offsets = self.entry, self.offsets
        self._checked(self.index, offsets[-1], 8, self._check_frame_header)
        self._checked(self.index, entry.index_offset, entry.size - entry.index_offset, self._check_message)
        if self.missing:
            samples = range(self.first, self.first + entry.samples)
            return [Damage(self.store.url_of(entry.name), 0, "the shard is missing", samples)]
        # zstd ignores a few bits of a frame, and only the name covers those.
        if not self.found:
            for start in range(offsets[-1], self.size, _READ_BYTES):
                self.digest.update(self.index.read(start, min(start + _READ_BYTES, self.size)))
            if not self._has_its_name() and not self._has_its_name(again=True):
                self._note(0, "all of it can be read, but the file's SHA-256 is not the one in its name")
        return sorted(self.found, key=lambda damage: damage.offset)

    def _has_its_name(self, again: bool = False) -> bool:
        """Whether the file's SHA-256 gives its name. With `again`, the file is fetched and hashed anew."""
        if again:
            self.digest = hashlib.sha256()
            for start in range(0, self.size, _READ_BYTES):
                self.digest.update(self.blocks.read(start, min(start + _READ_BYTES, self.size), again=True))
        return shard.name_from(self.digest.hexdigest()) == self.entry.name

    def _note(self, offset: int, reason: str, samples: range = range(0)) -> None:
        """Records damage at this offset of the file, which loses these samples."""
        self.found.append(Damage(self.store.url_of(self.entry.name), offset, reason, samples))

    def _checked(
        self, file: _ShardFile, start: int, size: int, check: Callable[[memoryview], T], samples: range = range(0)
    ) -> T | None:
        """Checks a range of the file. One that fails is fetched again, as it may have gone bad on its way."""
        if self.missing:
            return None
        try:
            return self.store.remote.retry_damaged(lambda again: check(file.read(start, start + size, again)))
        except CorruptDataError as error:
            self._note(start, error.reason, samples)
        except NotFoundError:
            self.missing = True
        return None

    def _check_column(self, name: str, is_length: bool, at: shard.ColumnAddress, frame: memoryview) -> pa.Array:
        """Decodes and checks one column of the shard's index, and returns its values."""
        try:
            rows = block.decode(frame, at.raw_size, at.checksum, self.entry.samples)
            conformance.column_types(self.contents.summary.type, name, is_length).check(rows)
        except CorruptDataError as error:
            raise CorruptDataError(f'in the index of "{name}", {error.reason}') from None
        return pick(rows, ("value",))

    def _check_places(self, record: tuple[int, ...], frame: memoryview) -> BlockInPlace:
        """Decodes and checks a block that says where values lie in the input files, and returns those places."""
        count, *_, checksum, _ = record
        found = places.decode(frame, checksum)
        self.digest.update(frame)
        return BlockInPlace(self.entry.inputs, found, count)

    def _check_block(self, record: tuple[int, ...], frame: memoryview) -> pa.Array:
        """Decodes a block, checks its checksum, types and arrays, and returns its samples."""
        count, _, raw_size, checksum, _ = record
        rows = block.decode(frame, raw_size, checksum, count)
        self.types.check(rows)
        try:
            for field in self.arrays:
                read_column(rows, field)
        except InputError as error:
            raise CorruptDataError(error.reason) from None
        except MemoryError:
            raise block.too_large(raw_size) from None
        self.digest.update(frame)
        return rows

    def _check_frame_header(self, data: memoryview) -> None:
        """Checks the header of the skippable zstd frame that holds the shard's index."""
        if data != struct.pack("<II", shard.SKIPPABLE_FRAME, self.entry.size - self.entry.lengths_offset):
            raise CorruptDataError("the header of the index frame is damaged")

    def _check_message(self, data: memoryview) -> None:
        """Checks the shard's own index against its checksum and the manifest."""
        message = data[: -shard.TAIL.size]
        if data[-shard.TAIL.size :] != shard.tail_of(message):
            raise CorruptDataError("the index, or the tail after it, fails its checksum")
        if not shard.is_index_of(message, self.entry):
            raise CorruptDataError("the shard's own index contradicts the manifest")


def _same(first: pa.Array, second: pa.Array) -> bool:
    """Whether two arrays hold equal values in their common type. NaN equals NaN here."""
    kind = concat([first[:0], second[:0]]).type
    first, second = cast(first, kind), cast(second, kind)
    # NaN differs from itself.
    return bool(first.equals(second)) or (
        pa.types.is_floating(kind) and first.to_numpy(False).tobytes() == second.to_numpy(False).tobytes()
    )
