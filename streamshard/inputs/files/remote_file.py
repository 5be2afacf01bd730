"""A remote input as a file that can seek, with each read under the retry policy."""

from __future__ import annotations

import io
from typing import Any

from streamshard.errors import CorruptDataError, InputError
from streamshard.storage.remote import Remote

_FETCHES = 6


def changed_meanwhile(name: str) -> InputError:
    """The error for an input, remote or not, that is no longer as it was found."""
    return InputError("it changed while it was being converted. Run the command again.", file=name)


class RemoteFile(io.RawIOBase):
    """Reads ranges of a remote file, and fails if it no longer has the `size` and `version` it was found with."""

    def __init__(self, remote: Remote, name: str, size: int, version: str) -> None:
        self._remote, self.name, self.size, self._version = remote, name, size, version
        self._position = 0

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
        for _ in range(_FETCHES):
            try:
                piece = self._remote.fetch("", start, end)
            except CorruptDataError:
                break
            has_etags = piece.etag.startswith('"') and self._version.startswith('"')
            if piece.size not in (None, self.size) or (has_etags and piece.etag != self._version):
                break
            if len(piece.data) == end - start:
                return bytes(piece.data)
        raise changed_meanwhile(self.name)
