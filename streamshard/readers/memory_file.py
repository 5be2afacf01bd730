"""A file in memory, through which one process hands large buffers to others.

It has no name and lies on no mount. So the size of /dev/shm does not limit it, and it ends with the last process that
has it open, however that process ends.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import math
import mmap
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing import reduction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.nested import round_up
from streamshard.readers.loans import FREE, WRITTEN, Loan, on_loan

LARGE = 16 << 10  # Bytes. Anything smaller crosses as fast through a pipe.
_ALIGNMENT = 64  # Of each buffer, as torch aligns its own.
_CLOSE_ON_EXEC = 1
_STANDARD_ERROR = 2
_open_files: weakref.WeakValueDictionary[int, MemoryFile] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Region:
    """A part of a file that holds one message: a byte that says whether it is in use, and then the buffers."""

    start: int
    end: int


class MemoryFile:
    """Shared memory that one process writes. Other processes inherit it, or get it pickled when they are spawned."""

    def __init__(self, descriptor: int, key: int, in_use: Iterable[tuple[int, int]] = ()) -> None:
        """`in_use` has the start and the end of each region that an earlier writer left on loan."""
        self.key = key
        self.descriptor = descriptor
        self.on_mapping: Callable[[NDArray[np.uint8]], None] | None = None  # Called with each new mapping.
        self._memory = memoryview(b"")
        self._regions = [Region(*bounds) for bounds in in_use]  # Those that may still be in use, in order.
        self._lock = threading.Lock()
        _open_files[key] = self
        weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def create() -> MemoryFile | None:
        """A new file, if the system has such files."""
        # Many builds of Python lack os.memfd_create, because they were compiled against an older C library.
        create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
        descriptor = create(b"streamshard", _CLOSE_ON_EXEC) if create else -1
        if descriptor < 0:
            return None
        return MemoryFile(past_standard_streams(descriptor), int.from_bytes(os.urandom(8), "little"))

    @staticmethod
    def find(key: int) -> MemoryFile:
        """The file with this key, which must be open in this process."""
        return _open_files[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.descriptor), self.key)

    def reserve(self, size: int) -> Draft:
        """Takes the first gap with room for this many bytes, so that the same few pages serve again and again."""
        size = round_up(_ALIGNMENT + size, mmap.PAGESIZE)
        with self._lock:
            memory = self.mapped(self._regions[-1].end if self._regions else 0)
            self._regions = [region for region in self._regions if memory[region.start] != FREE]
            start = 0
            for region in self._regions:
                if region.start - start >= size:
                    break
                start = region.end
            region = Region(start, start + size)
            if region.end > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 8 * region.end)  # Pages that are never written cost nothing.
            memory = self.mapped(region.end)
            memory[region.start] = WRITTEN
            bisect.insort(self._regions, region, key=operator.attrgetter("start"))
        return Draft(region, memory[region.start : region.end])

    def withdraw(self, region: Region) -> None:
        """Frees a region that nobody has borrowed. Whoever it was meant for must be unable to borrow it any more."""
        with self._lock:
            if region in self._regions and self._memory[region.start] == WRITTEN:
                self._memory[region.start] = FREE

    def borrow(self, start: int, end: int) -> Loan:
        """A loan of the region between these offsets, which has yet to begin."""
        return Loan(self.key, self.mapped(end), start, end)

    def mapped(self, end: int) -> memoryview:
        """The file's bytes, up to `end` at least."""
        memory = self._memory
        if len(memory) < end:
            # Locking pages makes them take memory, so a mapping that may be locked grows more slowly.
            size = min(os.fstat(self.descriptor).st_size, (2 if self.on_mapping else 8) * end)
            mapping = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
            if self.on_mapping:
                self.on_mapping(mapping)
            memory = self._memory = mapping.data
        return memory

    def trim(self) -> None:
        """Frees the memory of all regions but those on loan, for which the file stays. Its writer must have stopped."""
        start = 0
        size = os.fstat(self.descriptor).st_size
        self._memory = memoryview(b"")
        with contextlib.suppress(OSError, ValueError), mmap.mmap(self.descriptor, size) as memory:
            for end, next_start in [*on_loan(self.key), (size, size)]:
                if end > start:
                    memory.madvise(mmap.MADV_REMOVE, start, end - start)
                start = next_start


class Draft:
    """A region that is being filled, with arrays that are made in it and with copies of other buffers."""

    def __init__(self, region: Region, memory: memoryview) -> None:
        self.region = region
        self._memory = memory
        self._used = _ALIGNMENT

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A new array, which lies in the region if it is large and there is room."""
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE or self._used + size > len(self._memory):
            return np.empty(shape, dtype)
        array: NDArray[Any] = np.ndarray(shape, dtype, self._memory, self._used)
        self._used += round_up(size, _ALIGNMENT)
        return array

    def finish(self, buffers: Sequence[memoryview]) -> list[int] | None:
        """Copies in the buffers that lie elsewhere. Returns where each starts, or None if they do not fit."""
        first = _address(self._memory)
        starts = [_address(buffer) - first for buffer in buffers]
        outside = [number for number, start in enumerate(starts) if not 0 <= start < len(self._memory)]
        if self._used + room_for([buffers[number] for number in outside]) > len(self._memory):
            return None
        for number in outside:
            start = self._used
            size = len(buffers[number])
            # numpy lets other threads run while it copies.
            np.frombuffer(self._memory, np.uint8, size, start)[:] = np.frombuffer(buffers[number], np.uint8)
            starts[number] = start
            self._used += round_up(size, _ALIGNMENT)
        self.region.end = self.region.start + round_up(self._used, mmap.PAGESIZE)
        return starts


def room_for(buffers: Iterable[memoryview]) -> int:
    """The bytes that these buffers take in a region."""
    return sum(round_up(len(buffer), _ALIGNMENT) for buffer in buffers)


def past_standard_streams(descriptor: int) -> int:
    """Moves a descriptor that has taken the place of a closed standard stream, which a new process would replace."""
    if descriptor > _STANDARD_ERROR:
        return descriptor
    try:
        return past_standard_streams(os.dup(descriptor))
    finally:
        os.close(descriptor)


def _address(buffer: memoryview) -> int:
    return int(pa.py_buffer(buffer).address)


def _received(duplicate: Any, key: int) -> MemoryFile:
    """Unpickles a file in a spawned process, from a duplicate of its descriptor."""
    descriptor = duplicate.detach()
    os.set_inheritable(descriptor, False)
    return MemoryFile(descriptor, key)
