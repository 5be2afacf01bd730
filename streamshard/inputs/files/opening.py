"""Opening an input file, local or remote, through any compression."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import tempfile
import traceback
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import fsspec
import pyarrow as pa

from streamshard.errors import InputError, StorageError, StreamshardError
from streamshard.inputs.files import signatures
from streamshard.inputs.files.remote_file import RemoteFile, changed_meanwhile, read_ahead
from streamshard.storage.failures import NoBucketError
from streamshard.storage.remote import Remote
from streamshard.storage.threads import concurrently

T = TypeVar("T")
MAX_WHOLE_BYTES = 1 << 30  # of what is held in memory as one sample
_HEAD_BYTES = 4096
_COPY_BYTES = 8 << 20


@dataclass(frozen=True)
class _Compression:
    suffixes: tuple[str, ...]
    magic: bytes
    open: Callable[[Any], Any]


_COMPRESSIONS = {
    "gzip": _Compression((".gz", ".gzip"), rb"\x1f\x8b", gzip.open),
    "bzip2": _Compression((".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": _Compression((".xz",), rb"\xfd7zXZ\x00", lzma.open),
    # Arrow's reader, because zstandard's takes a truncated frame for the end of the file.
    "zstd": _Compression(
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda raw: pa.CompressedInputStream(raw, "zstd"),
    ),
}


@dataclass(frozen=True, slots=True)
class File:
    """One input file. It holds no connection, so it can be sent to another process."""

    name: str  # as messages show it
    url: str = field(repr=False)
    size: int
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    version: str = ""  # its time or ETag, which changes when the file does

    @property
    def suffix(self) -> str:
        """The extension in lower case, less that of a compression: ".jsonl" for "a.JSONL.gz"."""
        own = next((link for link in self.name.split("::") if "://" in link), self.name)  # not that of its archive
        stem, suffix = os.path.splitext(own.lower().split("?")[0])
        if any(suffix in compression.suffixes for compression in _COMPRESSIONS.values()):
            return os.path.splitext(stem)[1]
        return suffix


class OpenFile:
    """An open file: `raw` is the seekable stored bytes, and `read` gives them decompressed."""

    def __init__(self, file: File, raw: Any) -> None:
        self.raw = raw
        self._file = file
        start = raw.read(signatures.START_BYTES)
        raw.seek(0)
        signatures.refuse_unsupported(start, file.name)
        self.compression = next((name for name, kind in _COMPRESSIONS.items() if re.match(kind.magic, start)), None)
        self._content = _COMPRESSIONS[self.compression].open(raw) if self.compression else raw

    def read(self, size: int) -> bytes:
        """Reads up to `size` bytes of the decompressed content. Damaged compression raises `InputError`."""
        try:
            return bytes(self._content.read(size))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # The decompressors raise OSError too, but only the storage's has an error number.
            if self.compression is None or getattr(error, "errno", None) or isinstance(error, StreamshardError):
                raise
            reason = f"the {self.compression} data is damaged or cut short ({error}). Fetch or write the file again."
            raise InputError(reason, file=self._file.name) from error

    def readinto(self, buffer: memoryview) -> int:
        """As `read`, but into the buffer, and returns the count of bytes. A plain file's are not copied on the way."""
        if not self.compression:
            return int(self.raw.readinto(buffer))
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def buffered(self, buffer_bytes: int, position: int = 0) -> io.BufferedReader:
        """The content from `position` on, for a library that makes many small reads.

        In a bucket, each of those would be a request. A compressed file can only be passed through forwards.
        """
        content = _RawContent(self, self._file.size)
        content.seek(position)
        return io.BufferedReader(content, buffer_bytes)


class _RawContent(io.RawIOBase):
    def __init__(self, stream: OpenFile, stored_bytes: int) -> None:
        self._stream = stream
        self._stored_bytes = stored_bytes
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer from the decompressed content, and returns the count of bytes."""
        count = self._stream.readinto(memoryview(buffer)[:_COPY_BYTES])
        self._position += count
        return count

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        """Goes to a position counted from the start, or to the end if that comes first."""
        if not self._stream.compression:
            self._position = min(position, self._stored_bytes)
            self._stream.raw.seek(self._position)
            return self._position
        while self._position < position:
            data = self._stream.read(min(position - self._position, _COPY_BYTES))
            if not data:
                break
            self._position += len(data)
        return self._position


@contextmanager
def opened(file: File, ahead: range = range(0)) -> Iterator[OpenFile]:
    """Opens a file for reading, and turns a failure of its storage into an error that names it.

    The stored bytes in `ahead` will be read in order, and a remote file starts to fetch them while it is opened.
    """
    with reaching(file.name):
        raw = _raw(file)
    try:
        with raw:
            read_ahead(raw, ahead.start, ahead.stop)
            yield OpenFile(file, raw)
    except Exception as error:
        # The caller's own errors pass through here too, and say nothing about the storage.
        if not isinstance(error, OSError) and not _came_through(error, type(raw)):
            raise
        with reaching(file.name):
            raise


def _came_through(error: Exception, kind: type) -> bool:
    """Whether an error passed through a method of this class on its way up."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), kind) for frame, _ in frames)


def _raw(file: File) -> Any:
    """Opens a local or remote file's stored bytes, without decompressing them."""

    def plainly(filesystem: Any, path: str) -> Any:
        raw = filesystem.open(path, "rb", cache_type="none")
        # An archive closes once nothing refers to it, so the file keeps it open.
        weakref.finalize(raw, id, filesystem)
        return raw

    if not is_remote(file.url):
        return plainly(*fsspec.core.url_to_fs(file.url))
    remote = Remote(file.url, file.storage_options)
    if remote.backend.direct:
        return remote.call("", plainly)
    return RemoteFile(remote, file.name, file.size, file.version)


@contextmanager
def seekable(file: File, local: bool = False) -> Iterator[Any]:
    """The content as a binary file that can seek. `local` asks for one on this machine, where small reads are cheap."""
    with opened(file) as stream:
        if stream.compression or (local and is_remote(file.url)):
            with spooled(stream, file) as copy:
                yield copy
        else:
            yield stream.raw


@contextmanager
def spooled(source: Any, file: File) -> Iterator[Any]:
    """The rest of what `source` reads, in a temporary file that has no name and so never outlives the process."""
    with tempfile.TemporaryFile() as copy:
        while piece := source.read(_COPY_BYTES):
            try:
                copy.write(piece)
                copy.flush()
            except OSError as error:
                where = tempfile.gettempdir()
                reason = f"{file.name} cannot be unpacked in {where}: {error}. Set TMPDIR to a folder with more room."
                raise StorageError(reason) from error
        copy.seek(0)
        yield copy


def read_up_to(source: Any, size: int) -> bytes:
    """`size` bytes, or all that are left. A size that a damaged file claims takes no more memory than the file has."""
    pieces = []
    while size > 0 and (piece := source.read(min(size, _COPY_BYTES))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def for_each(work: Callable[[File], T], files: Collection[File]) -> list[T]:
    """Like `map`, but remote files are looked at together. The error that is raised is still the first file's."""

    def outcome(file: File) -> T | InputError:
        try:
            return work(file)
        except InputError as error:
            return error

    any_remote = any(is_remote(file.url) for file in files)
    outcomes = concurrently(outcome, files) if any_remote else map(outcome, files)
    results = []
    for result in outcomes:
        if isinstance(result, InputError):
            raise result
        results.append(result)
    return results


def read_whole(files: Sequence[File]) -> list[bytes]:
    """The bytes of each file as they are stored, without decompressing them."""
    # Files inside one archive share its position.
    if len(files) > 1 and is_remote(files[0].url) and "::" not in files[0].url:
        return concurrently(_whole, files)
    return [_whole(file) for file in files]


def _whole(file: File) -> bytes:
    """All of one file's stored bytes. Raises if their count is not the size that it was found with."""
    with reaching(file.name):
        if is_remote(file.url):
            with _raw(file) as raw:
                content = bytes(raw.read())
        else:
            with open(file.url, "rb", buffering=0) as raw:
                content = raw.readall()
    if len(content) != file.size:
        raise changed_meanwhile(file.name)
    return content


def head(file: File) -> bytes:
    """The first few KiB of the content, to recognise it by."""
    with opened(file) as stream:
        start = stream.read(_HEAD_BYTES)
    signatures.refuse_unsupported(start, file.name)  # It may have been inside a compression.
    return start


def options_for(url: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The storage options for one input. A local path gets none, since they are meant for the remote ones."""
    return dict(storage_options or {}) if is_remote(url) else {}


def is_remote(url: str) -> bool:
    """Whether this is a URL of anything but the local disk."""
    return "://" in url and not url.startswith(("file://", "local://"))


@contextmanager
def reaching(name: str) -> Iterator[None]:
    """Turns the exceptions of any fsspec backend into our own, which name the file."""
    try:
        yield
    except NoBucketError:
        raise
    except FileNotFoundError as error:
        raise InputError("no file is there. Check the name, folder or glob.", file=name) from error
    except (StreamshardError, MemoryError, Warning):
        raise
    except Exception as error:
        raise StorageError(f"{name} cannot be read: {error}. Check the address and your access to it.") from error
