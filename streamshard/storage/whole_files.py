"""Temporary copies of whole files, for a server that answers a request for a range with all of the file."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO

_FILES = 64
MAX_COPIED_BYTES = 4 << 30
_DOWNLOADS = 4  # Each holds its file in memory.


class Copies:
    """Keeps the files that were used last. The copies have no names, so they never outlive the process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._kept: dict[str, tuple[IO[bytes], int]] = {}
        self._lock = threading.Lock()
        self._downloading = [threading.Lock() for _ in range(_DOWNLOADS)]
        weakref.finalize(self, _close, self._kept)

    def read(self, name: str, start: int, end: int, download: Callable[[], bytes]) -> bytes:
        """Reads a range from the file's copy. If there is none, `download` gives the whole file, which is kept."""
        if (data := self._range(name, start, end)) is not None:
            return data
        with self._downloading[hash(name) % _DOWNLOADS]:
            if (data := self._range(name, start, end)) is not None:
                return data
            whole = download()
            self.keep(name, whole)
            return whole[start:end]

    def holds(self, name: str) -> bool:
        return name in self._kept

    def forget(self, name: str) -> None:
        with self._lock:
            if name in self._kept:
                self._kept.pop(name)[0].close()

    def _range(self, name: str, start: int, end: int) -> bytes | None:
        """A range of the file's copy, which then counts as used last, or None if there is no copy."""
        with self._lock:
            if name not in self._kept:
                return None
            file, size = self._kept[name] = self._kept.pop(name)
            file.seek(start)
            return file.read(min(end, size) - start) if start < size else b""

    def keep(self, name: str, data: bytes) -> None:
        """Stores a copy of a file if the disk has room, and drops the longest unused ones past the limits."""
        try:
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if file.write(data) != len(data):
                return file.close()
        except OSError:  # Without room, reading is only slower.
            return None
        with self._lock:
            self._kept[name] = file, len(data)
            while len(self._kept) > _FILES or sum(size for _, size in self._kept.values()) > MAX_COPIED_BYTES:
                self._kept.pop(next(iter(self._kept)))[0].close()


def _close(kept: dict[str, tuple[IO[bytes], int]]) -> None:
    for file, _ in kept.values():
        file.close()
