"""Pickling steps or batches for another process, with their large buffers in shared memory and not in the pipe."""

from __future__ import annotations

import contextlib
import copyreg
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.readers.loans import Loan
from streamshard.readers.memory_file import LARGE, Draft, MemoryFile, Region, room_for

Reducers = Mapping[type, Callable[[Any], Any]]
_Spans = list[tuple[int, int]]  # Where each buffer starts and ends in its region.


class Parcel(ABC):
    """A value that has come from another process."""

    @abstractmethod
    def open(self) -> Any: ...


@dataclass(frozen=True)
class _Piped(Parcel):
    """A parcel that travels whole through the pipe."""

    pickled: bytes
    buffers: Sequence[bytearray]

    def open(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


@dataclass(frozen=True)
class _Posted:
    """A parcel in its writer's region. Whoever unpickles it borrows the region."""

    file: int
    region: Region
    spans: _Spans
    pickled: bytes | None  # If it is not the last of the buffers.

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.file, self.region.start, self.region.end, self.spans, self.pickled)


@dataclass(frozen=True)
class _Borrowed(Parcel):
    """A parcel that has arrived in a region. If it is dropped unopened, the region goes back all the same.

    It can be sent on to a worker, which copies it. This process must keep it until then.
    """

    loan: Loan
    memory: memoryview
    spans: _Spans
    pickled: bytes | None

    def open(self) -> Any:
        return _load(self.memory, self.spans, self.pickled, copy=not self.loan.may_be_kept())

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forwarded, (self.loan.file, self.loan.start, self.loan.end, self.spans, self.pickled)


@dataclass(frozen=True)
class _Forwarded(Parcel):
    """A parcel in a region that another process has borrowed."""

    file: int
    start: int
    end: int
    spans: _Spans
    pickled: bytes | None

    def open(self) -> Any:
        memory = MemoryFile.find(self.file).mapped(self.end)[self.start : self.end]
        return _load(memory, self.spans, self.pickled, copy=True)


def _arrive(file: int, start: int, end: int, spans: _Spans, pickled: bytes | None) -> _Borrowed:
    """Unpickles a posted parcel, which borrows its region of the file with this key."""
    loan = MemoryFile.find(file).borrow(start, end)
    return _Borrowed(loan, loan.begin().data, spans, pickled)


def _load(memory: memoryview, spans: _Spans, pickled: bytes | None, copy: bool) -> Any:
    """Unpickles a value whose buffers lie at these spans of the memory, as views or as copies."""
    buffers = [memory[start:end] for start, end in spans]
    data = pickled or buffers.pop()
    return pickle.loads(data, buffers=map(np.array, buffers) if copy else buffers)


@dataclass(frozen=True)
class Packed:
    """A parcel that is ready to be sent, with the sizes of its pickle and of its large buffers."""

    parcel: _Piped | _Posted
    pickle_bytes: int
    buffer_bytes: int

    @property
    def region(self) -> Region | None:
        return self.parcel.region if isinstance(self.parcel, _Posted) else None


def pack(value: Any, file: MemoryFile | None, reducers: Reducers | None = None, draft: Draft | None = None) -> Packed:
    """The value as it is now. Without a file, or if that cannot take it, it goes through the pipe.

    `draft` is a region of the file, in which some of the value's arrays may have been made.
    """
    pickled, buffers = _pickled(value, reducers or {})
    sizes = len(pickled), room_for(buffers)
    in_pipe = len(pickled) < LARGE
    large = buffers if in_pipe else [*buffers, memoryview(pickled)]
    if file and large:
        with contextlib.suppress(OSError):
            region, starts = _write(large, file, draft)
            spans = [(start, start + len(buffer)) for start, buffer in zip(starts, large, strict=True)]
            return Packed(_Posted(file.key, region, spans, pickled if in_pipe else None), *sizes)
    parcel = _Piped(pickled, list(map(bytearray, buffers)))
    if file and draft:
        file.withdraw(draft.region)
    return Packed(parcel, *sizes)


def _write(buffers: Sequence[memoryview], file: MemoryFile, draft: Draft | None) -> tuple[Region, list[int]]:
    """Puts the buffers in the draft, or in a new region if they do not fit. Returns the region and their starts."""
    if draft and (starts := draft.finish(buffers)):
        return draft.region, starts
    larger = file.reserve(room_for(buffers))
    starts = larger.finish(buffers)
    assert starts is not None
    if draft:
        file.withdraw(draft.region)
    return larger.region, starts


def _pickled(value: Any, reducers: Reducers) -> tuple[bytes, list[memoryview]]:
    """The pickle, and the large buffers that it leaves out."""
    pieces: list[bytes] = []
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < LARGE:
            return True
        buffers.append(raw)
        return False

    output: Any = SimpleNamespace(write=pieces.append)
    pickler = pickle.Pickler(output, 5, buffer_callback=stays_inside)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce_array, memoryview: _reduce_view, **reducers}
    pickler.dump(value)
    return b"".join(pieces), buffers


def _reduce_array(array: NDArray[Any]) -> Any:
    """Pickles an array so that it arrives writable, and one of numbers so that unpickling it runs no Python."""
    flags = array.flags
    if not flags.writeable:
        return _reduce_array(array.copy("A"))
    if flags.c_contiguous and array.size and array.dtype.kind in "biufc":
        return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array))  # type: ignore[arg-type]
    return array.__reduce_ex__(5)


def _reduce_view(view: memoryview) -> Any:
    """A view arrives as bytes, so large ones are not copied on this side but into the region."""
    return bytes, (pickle.PickleBuffer(view),)
