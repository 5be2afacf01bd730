"""A remote input as a file that can seek, with each read under the retry policy."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Mapping
from typing import Any

from streamshard.errors import CorruptDataError, InputError
from streamshard.storage.remote import Remote
from streamshard.storage.whole_files import MAX_COPIED_BYTES, Copies

_FETCHES = 6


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


class RemoteFile(io.RawIOBase):
    """Reads ranges of a remote file, and fails if it no longer has the `size` and `version` it was found with."""

    def __init__(self, remote: Remote, name: str, size: int, version: str) -> None:
        self._remote, self.name, self.size, self._version = remote, name, size, version
        self._position = 0
        self._only_whole = False  # Whether the server answers each range with all of the content.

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
        start = self._position
        end = self.size if size is None or size < 0 else min(start + size, self.size)
        data = self._range(start, end) if start < end else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def _range(self, start: int, end: int) -> bytes:
        """A range of the file's bytes, from the server or from a copy if that gives only whole files."""
        copies, name = _copies(os.getpid()), _copy_name(self._remote, self.size, self._version)
        if self._only_whole or copies.holds(name):
            return copies.read(name, start, end, lambda: self._fetch(0, self.size))
        return self._fetch(start, end)

    def _fetch(self, start: int, end: int) -> bytes:
        """Fetches a range, again if the answer is short. Raises if the file has changed since it was found."""
        for _ in range(_FETCHES):
            try:
                piece = self._remote.fetch("", start, end)
            except CorruptDataError:
                break
            has_etags = piece.etag.startswith('"') and self._version.startswith('"')
            if piece.size not in (None, self.size) or (has_etags and piece.etag != self._version):
                break
            self._only_whole = piece.range_ignored and piece.size is None and self.size <= MAX_COPIED_BYTES
            if len(piece.data) == end - start:
                return bytes(piece.data)
        raise changed_meanwhile(self.name)
