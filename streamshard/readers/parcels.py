"""Packing a step or a batch for another process, with its large buffers in shared memory and not in the pipe."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.readers.loans import Loan
from streamshard.readers.memory_file import MemoryFile, Slot
from streamshard.training.devices import pinned

_LARGE = 16 << 10  # Bytes. Anything smaller crosses as fast through the pipe.
_LARGE_FOR_TORCH = 1 << 20  # The same, beside the files in which torch shares a tensor.
_WITHOUT_NUMPY_FORM = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # What such a dtype travels as, by its size.
_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


class Parcel:
    """Something on its way through one of a DataLoader's queues."""

    def open(self) -> Any:
        raise NotImplementedError

    def pin_memory(self) -> Parcel:
        """What the DataLoader calls on its pinning thread."""
        return Unpacked(pinned(self.open()))


@dataclass(frozen=True)
class Unpacked(Parcel):
    """A value that is in the process that needs it."""

    value: Any

    def open(self) -> Any:
        return self.value


@dataclass(frozen=True)
class _Piped(Parcel):
    pickled: bytes
    buffers: Sequence[bytearray]

    def open(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)


@dataclass(frozen=True)
class _Shared(Parcel):
    """A parcel that has arrived in a slot. If it is dropped unopened, the slot goes back all the same."""

    loan: Loan
    buffers: Sequence[memoryview]
    pickled: bytes | None  # If it is not the last of the buffers.

    def open(self) -> Any:
        pickled, buffers = (self.pickled, self.buffers) if self.pickled else (self.buffers[-1], self.buffers[:-1])
        if buffers and not self.loan.may_be_kept():
            return pickle.loads(pickled, buffers=[np.array(buffer) for buffer in buffers])
        return pickle.loads(pickled, buffers=buffers)


@dataclass(frozen=True)
class _Posted(Parcel):
    """A parcel that has been written to a slot. It unpickles as `_Shared`."""

    arguments: tuple[Any, ...]

    def __reduce__(self) -> _Reduced:
        return _arrive, self.arguments


def _arrive(file: int, start: int, end: int, starts: list[int], sizes: list[int], pickled: bytes | None) -> _Shared:
    loan = MemoryFile.find(file).borrow(Slot(start, end))
    memory = loan.begin().data
    return _Shared(loan, [memory[first : first + size] for first, size in zip(starts, sizes, strict=True)], pickled)


def pack(value: Any, file: MemoryFile | None) -> Parcel:
    """The value as it is now. Without a file, or if that cannot take it, it goes through the pipe."""
    pickled, buffers = _pickled(value, file is not None)
    large = [*buffers, memoryview(pickled)] if len(pickled) >= _LARGE else buffers
    if file and large:
        with contextlib.suppress(OSError):
            slot, starts = file.write(large)
            return _Posted((file.key, *slot, starts, list(map(len, large)), pickled if large is buffers else None))
    return _Piped(pickled, list(map(bytearray, buffers)))


def _pickled(value: Any, shared: bool) -> tuple[bytes, list[memoryview]]:
    """The pickle, and the large buffers that it leaves out if there is a `shared` file for them."""
    pieces: list[bytes] = []
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(raw := buffer.raw()) < _LARGE:
            return True
        buffers.append(raw)
        return False

    output: Any = SimpleNamespace(write=pieces.append)
    pickler = ForkingPickler(output, 5, True, stays_inside if shared else None)
    reducers: Any = pickler.dispatch_table
    reducers[np.ndarray] = _reduce_array
    reducers[torch.Tensor] = functools.partial(_reduce_tensor, reducers[torch.Tensor], shared)
    if shared:
        reducers[torch.UntypedStorage] = functools.partial(_reduce_storage, reducers[torch.UntypedStorage])
    pickler.dump(value)
    return b"".join(pieces), buffers


def _reduce_array(array: NDArray[Any]) -> Any:
    """Pickles an array so that it arrives writable, even if it is read-only here."""
    return (array if array.flags.writeable else array.copy("A")).__reduce_ex__(5)


def _reduce_tensor(torchs_own: Callable[[Any], _Reduced], shared: bool, tensor: torch.Tensor) -> _Reduced:
    """An ordinary tensor travels as a numpy array, and keeps the order of its axes in memory."""
    ordinary = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not ordinary or tensor.requires_grad or not (shared or tensor.nbytes < _LARGE_FOR_TORCH):
        return torchs_own(tensor)
    if tensor.is_contiguous():
        try:
            return _from_array, (tensor.numpy(force=True), None)
        except TypeError:
            if (stand_in := _WITHOUT_NUMPY_FORM.get(tensor.element_size())) is None:
                return torchs_own(tensor)
            return _from_array, (tensor.resolve_conj().resolve_neg().view(stand_in).numpy(), tensor.dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span > tensor.numel():  # It is a slice, and the gaps stay behind.
        return _reduce_tensor(torchs_own, shared, tensor.clone())
    return _strided, (tensor.as_strided((span,), (1,)), tuple(tensor.shape), tensor.stride())


def _reduce_storage(torchs_own: Callable[[Any], _Reduced], storage: torch.UntypedStorage) -> _Reduced:
    """torch takes every other kind of tensor apart into storages, which it would share through /dev/shm."""
    if storage.device.type != "cpu":
        return torchs_own(storage)
    return _storage_of, (torch.empty(0, dtype=torch.uint8).set_(storage),)


def _from_array(array: NDArray[Any], dtype: torch.dtype | None) -> torch.Tensor:
    return torch.from_numpy(array) if dtype is None else torch.from_numpy(array).view(dtype)


def _strided(values: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    return values.as_strided(shape, strides)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()
