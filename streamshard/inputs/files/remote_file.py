"""A remote input as a file that can seek, with each read under the retry policy."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from streamshard.errors import CorruptDataError, InputError
from streamshard.storage.remote import Remote
from streamshard.storage.threads import Executor
from streamshard.storage.whole_files import MAX_COPIED_BYTES, Copies

_PIECE_BYTES = 2 << 20
_PIECES_AHEAD = 8


def changed_meanwhile(name: str) -> InputError:
    """The error for an input, remote or not, that is no longer as it was found."""
    return InputError("it changed while it was being converted. Run the command again.", file=name)


def true_size(
    url: str, options: Mapping[str, Any], details: Mapping[str, Any], version: str, most: int = MAX_COPIED_BYTES
) -> int | None:
    """The size of a file's content. Where fsspec's `details` do not tell it, the file is downloaded to find out.

    That gives None for more than `most` bytes. Google Cloud Storage lists the size of the compressed bytes of an
    object that it serves unpacked.
    """
    if details.get("size") is not None and details.get("contentEncoding") != "gzip":
        return int(details["size"])
    remote = Remote(url, options)
    content = remote.fetch("", 0, most + 1).data
    if len(content) > most:
        return None
    _copies(os.getpid()).keep(_copy_name(remote, len(content), version), bytes(content))
    return len(content)


@functools.cache
def _copies(pid: int) -> Copies:
    """A process's copies of the inputs that can only be read whole, so that each slice does not download its own."""
    return Copies()


def _copy_name(remote: Remote, size: int, version: str) -> str:
    """The key of one version of a remote file among this process's downloaded copies."""
    return f"{remote.url} {size} {version}"


def read_ahead(raw: Any, start: int, stop: int) -> None:
    """Says that these bytes of an open file will be read in order. A local file's system notices that by itself."""
    if isinstance(raw, RemoteFile):
        raw.expect(start, stop)


class RemoteFile(io.RawIOBase):
    """Reads ranges of a remote file, and fails if it no longer has the `size` and `version` it was found with."""

    def __init__(self, remote: Remote, name: str, size: int, version: str) -> None:
        self._remote = remote
        self.name = name
        self.size = size
        self._version = version
        self._position = 0
        # Whether the server answers each range with all of the content, or None until an answer shows it.
        self._only_whole = False if remote.backend.serves_ranges else None
        self._expected = range(0)  # The start of each piece that is to be fetched ahead.
        self._pieces: dict[int, Future[bytes]] = {}
        self._fetcher = Executor(_PIECES_AHEAD, "input")

    def expect(self, start: int, stop: int) -> None:
        """Fetches ahead of the reads between these bytes. It begins at once if the server is known to give ranges."""
        self._expected = range(start, min(stop, self.size), _PIECE_BYTES)
        self._pieces = {}
        if self._is_expected(start):
            self._request_from(start)

    def close(self) -> None:
        self._fetcher.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise ValueError("Seek before start of file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = self.size if size is None or size < 0 else min(self._position + size, self.size)
        return b"".join(self._parts_up_to(end))

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = 0
        for part in self._parts_up_to(min(self._position + len(view), self.size)):
            view[count : count + len(part)] = part
            count += len(part)
        return count

    def _parts_up_to(self, end: int) -> Iterator[bytes | memoryview]:
        """Moves the position to `end`, and yields the bytes on the way."""
        while self._position < end:
            read = self._from_piece if self._is_expected(self._position) else self._range
            part = read(self._position, end)
            self._position += len(part)
            yield part

    def _is_expected(self, position: int) -> bool:
        """Whether this byte comes from a piece that is fetched ahead."""
        return self._expected.start <= position < self._expected.stop and self._only_whole is False

    def _from_piece(self, start: int, end: int) -> memoryview:
        """The bytes of a range up to the end of the piece in which it starts. Requests the next pieces too."""
        self._request_from(start)
        first = min(self._pieces)
        return memoryview(self._pieces[first].result())[start - first : end - first]

    def _request_from(self, start: int) -> None:
        """Requests the piece that has this byte and the next few, unless that is done, and drops all others."""
        number = (start - self._expected.start) // _PIECE_BYTES
        firsts = self._expected[number : number + _PIECES_AHEAD]
        self._pieces = {first: self._pieces.get(first) or self._request(first) for first in firsts}

    def _request(self, first: int) -> Future[bytes]:
        """Starts to fetch the piece that begins at this byte."""
        stop = min(first + _PIECE_BYTES, self._expected.stop)
        return self._fetcher.submit(functools.partial(self._range, first, stop))

    def _range(self, start: int, end: int) -> bytes:
        """A range of the file's bytes, from the server or from a copy if that gives only whole files."""
        copies = _copies(os.getpid())
        name = _copy_name(self._remote, self.size, self._version)
        if self._only_whole or copies.holds(name):
            return copies.read(name, start, end, lambda: self._fetch(0, self.size))
        return self._fetch(start, end)

    def _fetch(self, start: int, end: int) -> bytes:
        """Fetches a range, again if the answer is short. Raises if the file has changed since it was found."""
        try:
            return self._remote.retry_damaged(lambda again: self._fetch_once(start, end))
        except CorruptDataError:
            raise changed_meanwhile(self.name) from None

    def _fetch_once(self, start: int, end: int) -> bytes:
        piece = self._remote.fetch("", start, end)
        has_etags = piece.etag.startswith('"') and self._version.startswith('"')
        if piece.size not in (None, self.size) or (has_etags and piece.etag != self._version):
            raise changed_meanwhile(self.name)
        self._only_whole = piece.range_ignored and piece.size is None and self.size <= MAX_COPIED_BYTES
        if len(piece.data) != end - start:
            raise CorruptDataError("the answer is short")
        return bytes(piece.data)
