"""Walks through the members of a tar with `tarfile`, and refuses one that is damaged or cut short."""

from __future__ import annotations

import functools
import io
import itertools
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from streamshard.errors import InputError
from streamshard.inputs.files import File, OpenFile

BLOCK = tarfile.BLOCKSIZE
BUFFER_BYTES = 256 << 10
_MAX_MEMBER_BYTES = 1 << 60
_MAX_EXTENSION_BYTES = 16 << 20  # of a header with a long name or PAX records, which tarfile reads whole
_EXTENSION_TYPES = (b"x", b"X", b"g", b"L", b"K")
_MAX_PADDING = 2 << 20  # More zeros than any writer adds are room that a download never filled.
_TYPE_AT = 156
_MAGIC = b"ustar"
_MAGIC_AT = 257


class Member(NamedTuple):
    start: int  # where its first header is
    data_start: int  # where its content is
    name: bytes
    size: int
    kind: str | None  # "file", "link" or "sparse file", and None for folders, devices and the like


class _BadHeader(Exception):
    """The header at `offset` is damaged, or the file ends inside it."""

    def __init__(self, offset: int, cut_short: bool = False) -> None:
        self.offset = offset
        self.cut_short = cut_short


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a bad header, which `tarfile` would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        offset = archive.fileobj.tell()
        try:
            return super().fromtarfile(archive)
        except (tarfile.EOFHeaderError, InputError):  # type: ignore[attr-defined]
            raise  # The end marker, or a fault of the compression.
        except (tarfile.HeaderError, ValueError, IndexError, RecursionError) as error:
            bytes_read = archive.fileobj.tell() - offset
            is_tiny_file = offset == 0 and bytes_read > 0  # It is more likely to be no tar at all.
            raise _BadHeader(offset, cut_short=bytes_read < BLOCK and not is_tiny_file) from error

    @classmethod
    def frombuf(cls, block: Any, encoding: str, errors: str) -> Any:
        if block[_TYPE_AT : _TYPE_AT + 1] in _EXTENSION_TYPES:
            return cls._extension_header(block, encoding, errors)
        return super().frombuf(block, encoding, errors)

    @classmethod
    @functools.lru_cache(64)
    def _extension_header(cls, block: bytes, encoding: str, errors: str) -> tarfile.TarInfo:
        """Python's writers put one of a few such headers before every member, so each is parsed only once."""
        return super().frombuf(block, encoding, errors)


class _HeaderSource:
    """The file as `tarfile` gets it. It refuses to read a huge extended header, which would fill the memory."""

    def __init__(self, content: io.BufferedReader) -> None:
        self.seek = content.seek
        self.tell = content.tell
        self._content = content

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_EXTENSION_BYTES:
            raise ValueError("the extended header is too large")
        return self._content.read(size)


class Tar:
    """Reads forward from `position`. Content that is not asked for is passed over, in a plain tar without reading."""

    def __init__(self, file: File, stream: OpenFile, position: int = 0, buffer_bytes: int = BUFFER_BYTES) -> None:
        self.end_markers = 0  # How many have been passed.
        self._file = file
        self._content = stream.buffered(buffer_bytes, position)

    @property
    def position(self) -> int:
        return self._content.tell()

    def members(self) -> Iterator[Member]:
        """Yields each member, whose content `read` then gives. Tars that were joined end to end read as one."""
        try:
            yield from self._up_to_end_marker()
            while self._skip_padding():
                yield from self._up_to_end_marker()
        except _BadHeader as bad:
            raise self._cut_short() if bad.cut_short else self._damaged(bad.offset) from None
        except tarfile.ReadError:
            raise self._cut_short() from None

    def members_near(self, within: int) -> Iterator[Member]:
        """For a start in the middle of a tar: the members after the next header, if that is `within` so many bytes."""
        for _ in range(within // BLOCK):
            block = self._content.read(BLOCK)
            if block.startswith(_MAGIC, _MAGIC_AT) and is_header(block):
                self._content.seek(self.position - BLOCK)
                # The first member may have lost the header that holds its long name.
                yield from itertools.islice(self.members(), 1, None)
                return

    def read(self, size: int) -> bytes:
        content = self._content.read(size)
        if len(content) < size:
            raise self._cut_short()
        return content

    def read_into(self, buffer: memoryview) -> None:
        if self._content.readinto(buffer) < len(buffer):
            raise self._cut_short()

    def _up_to_end_marker(self) -> Iterator[Member]:
        start = self.position
        source: Any = _HeaderSource(self._content)
        archive = tarfile.TarFile(fileobj=source, tarinfo=_StrictTarInfo, encoding="utf-8")
        while info := archive.next():
            if info.size < 0 or not info.offset_data <= archive.offset <= _MAX_MEMBER_BYTES:
                raise _BadHeader(start)
            archive.members.clear()  # type: ignore[attr-defined]  # It would hold every header.
            yield Member(start, info.offset_data, info.name.encode(errors="surrogateescape"), info.size, _kind(info))
            start = archive.offset
        self.end_markers += 1

    def _skip_padding(self) -> bool:
        """Passes the zeros after an end marker, and says whether anything follows them."""
        marker = self.position - BLOCK
        while ahead := self._content.peek():
            rest = ahead.lstrip(b"\0")
            self._content.read(len(ahead) - len(rest))
            if self.position - marker > _MAX_PADDING:
                raise _BadHeader(marker)
            if rest and self.position % BLOCK:
                raise _BadHeader(self.position - self.position % BLOCK)
            if rest:
                return True
        return False

    def _damaged(self, offset: int) -> InputError:
        reason = "the tar header is damaged, or this is not a tar. Fetch or write the file again, or check --format."
        return InputError(reason, file=self._file.name, line=offset, unit="byte")

    def _cut_short(self) -> InputError:
        reason = "the tar is cut short, before its end marker. Fetch or write the file again."
        return InputError(reason, file=self._file.name)


def _kind(info: tarfile.TarInfo) -> str | None:
    if info.issparse():
        return "sparse file"
    if info.islnk() or info.issym():
        return "link"
    return "file" if info.isfile() else None


def is_header(start: bytes) -> bool:
    """Whether these bytes begin with a tar header whose checksum holds."""
    try:
        tarfile.TarInfo.frombuf(start[:BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
