"""Finding the samples in a protobuf file without holding the file, and telling one message from a stream of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from streamshard.errors import InputError
from streamshard.inputs.files import File, OpenFile, opened
from streamshard.inputs.protobuf import wire
from streamshard.inputs.protobuf.chunking import MAX_RECORD_BYTES
from streamshard.inputs.protobuf.columns import mismatch, wire_types
from streamshard.inputs.protobuf.schema import fields_by_number

SINGLE, DELIMITED = "protobuf", "protobuf-delimited"
_FIRST_BYTES, _MOST_BYTES = 4096, 1 << 20
_CONFIRMING = 64  # Fields that one reading must last after the other has failed.


class WireReader:
    """Reads varints and values from a file in order. Its reads start small, which keeps recognising a file cheap."""

    def __init__(self, read: Callable[[int], bytes], size: int | None) -> None:
        self._read, self._size = read, size
        self._data = b""
        self._at = 0
        self._before = 0
        self._step = _FIRST_BYTES
        self.matched = False  # whether a field that the schema has was met

    @property
    def position(self) -> int:
        return self._before + self._at

    def _fill(self, size: int) -> bool:
        """Reads ahead until `size` bytes are at hand, and returns whether the file had that many."""
        pieces, have = [self._data[self._at :]], len(self._data) - self._at
        while have < size and (piece := self._read(self._step)):
            pieces.append(piece)
            have += len(piece)
            self._step = min(4 * self._step, _MOST_BYTES)
        self._before = self.position
        self._data = b"".join(pieces)
        self._at = 0
        return have >= size

    def ended(self) -> bool:
        """Whether the whole file has been read."""
        return self._at == len(self._data) and not self._fill(1)

    def varint(self) -> int:
        """Reads the next varint."""
        if self._at + 10 > len(self._data):
            self._fill(10)
        value, self._at = wire.varint(self._data, self._at, len(self._data))
        return value

    def size(self) -> int:
        """Reads the length of the next value, and raises if the file is too short for it."""
        size = self.varint()
        if self._size is not None and self._before + self._at + size > self._size:
            raise _cut_short()
        return size

    def take(self, size: int) -> bytes:
        """Reads the next `size` bytes."""
        if size > MAX_RECORD_BYTES:
            raise _too_large()
        if self._at + size > len(self._data) and not self._fill(size):
            raise _cut_short()
        self._at += size
        return self._data[self._at - size : self._at]

    def rest(self) -> bytes:
        """Reads all that is left of the file, as one message."""
        if (self._size or 0) > MAX_RECORD_BYTES or self._fill(MAX_RECORD_BYTES + 1):
            raise _too_large()
        return self.take(len(self._data))

    def skip(self, tag: int, depth: int = 0) -> None:
        """Skips the value that follows this tag."""
        wire.check_tag(tag)
        if tag & 7 == wire.VARINT:
            self.varint()
        elif tag & 7 == wire.GROUP:
            if depth >= wire.MAX_GROUPS:
                raise wire.damaged(f"groups are nested more than {wire.MAX_GROUPS} deep")
            while (inner := self.varint()) != tag + 1:
                self.skip(inner, depth + 1)
        else:
            fixed_size = 4 if tag & 7 == wire.FIXED32 else 8
            size = self.size() if tag & 7 == wire.SIZED else fixed_size
            while size:
                size -= len(self.take(min(size, _MOST_BYTES)))


def _cut_short() -> InputError:
    """The error for a file that ends inside a value."""
    return InputError("it is cut short, or a length in it is wrong.")


def _too_large() -> InputError:
    """The error for a message beyond the limit of a sample's size."""
    return InputError(
        f"a sample is larger than {MAX_RECORD_BYTES >> 20} MiB. If it holds many, name their field with --records."
    )


def reader_of(file: File, stream: OpenFile) -> WireReader:
    """A `WireReader` for an open file, which knows its size unless it is compressed."""
    return WireReader(stream.read, None if stream.compression else file.size)


def samples(reader: WireReader, kind: Any, path: Sequence[Any], delimited: bool) -> Iterator[bytes]:
    """Each sample's bytes. `path` has the fields that lead from a message of type `kind` to its samples."""
    if not delimited:
        yield from _items(reader, None, kind, path) if path else [reader.rest()]
    while not reader.ended():
        size = reader.size()
        if path:
            yield from _items(reader, reader.position + size, kind, path)
        else:
            yield reader.take(size)


def _items(reader: WireReader, stop: int | None, kind: Any, path: Sequence[Any]) -> Iterator[bytes]:
    """Yields the bytes of each message that `path` leads to, reading up to `stop` or the file's end."""
    wanted, inner = path[0].number << 3 | wire.SIZED, path[1:]
    while not reader.ended() if stop is None else reader.position < stop:
        tag = reader.varint()
        if tag != wanted:
            _pass_field(reader, tag, kind)
            continue
        reader.matched, size = True, reader.size()
        if inner:
            yield from _items(reader, reader.position + size, path[0].message_type, inner)
        else:
            yield reader.take(size)
    _check_end(reader, stop)


def _pass_field(reader: WireReader, tag: int, kind: Any) -> None:
    """Skips a field that holds no samples, after checking its wire type against the schema."""
    wire.check_tag(tag)
    if field := fields_by_number(kind).get(tag >> 3):
        if tag & 7 not in wire_types(field):
            raise mismatch(field, tag & 7, (field.name,))
        reader.matched = True
    reader.skip(tag)


def _check_end(reader: WireReader, stop: int | None) -> None:
    """Raises unless the reader stands exactly at the end of its message."""
    if stop is not None and reader.position != stop:
        raise wire.damaged("a field runs past the end of its message")


def _steps(reader: WireReader, kind: Any, delimited: bool) -> Iterator[bool]:
    """Reads the file under one framing, and yields after each outermost field and each message."""
    while not reader.ended():
        stop = reader.size() + reader.position if delimited else None
        while not reader.ended() if stop is None else reader.position < stop:
            _pass_field(reader, reader.varint(), kind)
            yield True
        _check_end(reader, stop)
        yield True


def framings(file: File, kind: Any) -> tuple[set[str], dict[str, InputError]]:
    """The framings that the file may have, and why it cannot have the others.

    Both are tried side by side, and the wrong one nearly always fails within a few fields.
    """
    with ExitStack() as stack:
        readers = {name: reader_of(file, stack.enter_context(opened(file))) for name in (SINGLE, DELIMITED)}
        going = {name: _steps(reader, kind, name == DELIMITED) for name, reader in readers.items()}
        failed: dict[str, InputError] = {}
        while going:
            last_round = bool(failed)
            for name, steps in list(going.items()):
                try:
                    if sum(itertools.islice(steps, _CONFIRMING)) < _CONFIRMING or last_round:
                        del going[name]
                except InputError as error:
                    if error.file:
                        raise
                    failed[name] = error
                    del going[name]
    possible = readers.keys() - failed.keys()
    return {name for name in possible if readers[name].matched} or possible, failed
