"""A file in memory, through which one process hands large buffers to others.

It has no name and lies on no mount. So the size of /dev/shm does not limit it, and it ends with the last process that
has it open, however that process ends.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any, NamedTuple

from streamshard.readers.loans import Loan, on_loan

_ALIGNMENT = 64  # Of each buffer, as torch aligns its own.
_BUSY, _ZEROS = b"\1", bytes(_ALIGNMENT)
_CLOSE_ON_EXEC = 1
_MOST_PIECES = 1024  # That one system call writes.
_open_files: weakref.WeakValueDictionary[int, MemoryFile] = weakref.WeakValueDictionary()


class Slot(NamedTuple):
    """A part of a file that holds one message: a byte that says whether it is in use, and then the buffers."""

    start: int
    end: int


class MemoryFile:
    """Shared memory that one thread of one process writes. Workers inherit it, or get it pickled when spawned."""

    def __init__(self, descriptor: int, key: int) -> None:
        self.key, self._descriptor = key, descriptor
        self._memory: mmap.mmap | None = None
        self._size = 0
        self._written: list[Slot] = []  # Those that may still be in use, in order.
        _open_files[key] = self
        weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def create() -> MemoryFile | None:
        """A new file, if the system has such files."""
        # Many builds of Python lack os.memfd_create, because they were compiled against an older C library.
        create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
        descriptor = create(b"streamshard", _CLOSE_ON_EXEC) if create else -1
        return MemoryFile(descriptor, int.from_bytes(os.urandom(8), "little")) if descriptor >= 0 else None

    @staticmethod
    def find(key: int) -> MemoryFile:
        return _open_files[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self._descriptor), self.key)

    def write(self, buffers: Sequence[memoryview]) -> tuple[Slot, list[int]]:
        """Copies the buffers into a free slot. Returns it, and where in it each buffer starts."""
        pieces: list[bytes | memoryview] = [_BUSY]
        starts, size = [], len(_BUSY)
        for buffer in buffers:
            padding = -size % _ALIGNMENT
            pieces += _ZEROS[:padding], buffer
            starts.append(size + padding)
            size += padding + len(buffer)
        slot = self._free_slot(size + -size % mmap.PAGESIZE)
        _write_all(self._descriptor, pieces, slot.start)
        bisect.insort(self._written, slot)
        return slot, starts

    def borrow(self, slot: Slot) -> Loan:
        return Loan(self.key, self._mapped(slot.end), *slot)

    def trim(self) -> None:
        """Frees the memory of all slots but those on loan, for which the file stays. Its writer must have stopped."""
        start, size = 0, os.fstat(self._descriptor).st_size
        for end, next_start in [*on_loan(self.key), (size, size)]:
            if end > start:
                with contextlib.suppress(OSError):
                    self._mapped(size).madvise(mmap.MADV_REMOVE, start, end - start)
            start = next_start

    def _free_slot(self, size: int) -> Slot:
        """The first gap that is large enough, so that the same few pages serve again and again."""
        if self._written:
            memory = self._mapped(self._written[-1].end)
            self._written = [slot for slot in self._written if memory[slot.start]]
        start = 0
        for slot in self._written:
            if slot.start - start >= size:
                break
            start = slot.end
        if start + size > self._size:
            # Pages that are never written cost nothing, and each growth makes the readers map the file again.
            os.ftruncate(self._descriptor, 8 * (start + size))
            self._size = 8 * (start + size)
        return Slot(start, start + size)

    def _mapped(self, end: int) -> mmap.mmap:
        memory = self._memory
        if memory is None or len(memory) < end:
            memory = self._memory = mmap.mmap(self._descriptor, 0)
        return memory


def _received(duplicate: Any, key: int) -> MemoryFile:
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return MemoryFile(descriptor, key)


def _write_all(descriptor: int, pieces: list[bytes | memoryview], place: int) -> None:
    """Writes with system calls, which unlike a copy into the mapping free the GIL, and raise if memory is short."""
    for first in range(0, len(pieces), _MOST_PIECES):
        some = pieces[first : first + _MOST_PIECES]
        written = os.pwritev(descriptor, some, place)
        for piece in some:  # A call stops at 2 GiB, and at a signal.
            while written < len(piece):
                written += os.pwrite(descriptor, piece[written:], place + written)
            written, place = written - len(piece), place + len(piece)
