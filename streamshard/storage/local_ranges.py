"""Reading and writing ranges of a file on a local or mounted disk."""

from __future__ import annotations

import os
import threading

_TRUSTED_SIZE = 4 << 20
_TRUSTED_END = 1 << 40


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """`os.pread`, which Windows lacks. There it moves the file's position, so threads must not share the file."""
    if hasattr(os, "pread"):
        return os.pread(descriptor, size, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def write_at(descriptor: int, data: bytes, offset: int) -> int:
    """`os.pwrite`, in the same way as `read_at`."""
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, data, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, data)


def read_range(path: str, start: int, end: int) -> bytes:
    """Reads a range of a file. The result is short where the file ends."""
    descriptor = _open_to_read(path)
    try:
        return _read_range(descriptor, start, end)
    finally:
        os.close(descriptor)


class SharedFile:
    """A file that threads read a known number of ranges from. The first read opens it, and the last closes it."""

    def __init__(self, path: str, reads: int) -> None:
        self._path = path
        self._unread = reads
        self._readers = 0
        self._descriptor: int | None = None
        self._lock = threading.Lock()

    def read_range(self, start: int, end: int) -> bytes:
        if not hasattr(os, "pread"):
            return read_range(self._path, start, end)
        try:
            with self._lock:
                self._unread = self._unread - 1
                self._readers = self._readers + 1
                if self._descriptor is None:
                    self._descriptor = _open_to_read(self._path)
            return _read_range(self._descriptor, start, end)
        finally:
            with self._lock:
                self._readers -= 1
            if self._unread <= 0:
                self.close()

    def close(self) -> None:
        """Gives up the remaining reads. If one is under way, the file is closed when it ends."""
        with self._lock:
            self._unread = 0
            if self._descriptor is not None and not self._readers:
                descriptor = self._descriptor
                self._descriptor = None
                os.close(descriptor)


def _open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))


def _read_range(descriptor: int, start: int, end: int) -> bytes:
    """Reads with few system calls, since after each the thread must wait for the GIL again."""
    # The index may be wrong, and `pread` allocates all that it is asked for.
    if end - start > _TRUSTED_SIZE or end > _TRUSTED_END:
        end = min(end, os.fstat(descriptor).st_size)
    chunks = []
    while start < end and (chunk := read_at(descriptor, end - start, start)):
        chunks.append(chunk)
        start += len(chunk)
    return b"".join(chunks)
