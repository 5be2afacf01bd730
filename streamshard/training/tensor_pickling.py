"""Pickling tensors as numpy arrays, so that they cross in a parcel's shared memory and need no room in /dev/shm."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from numpy.typing import NDArray

from streamshard.readers.parcels import Reducers

_LARGE_FOR_TORCH = 1 << 20  # Bytes. Anything smaller crosses as fast through a pipe as in one of torch's shared files.
_WITHOUT_NUMPY_FORM = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # What such a dtype travels as, by its size.
_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


def tensor_reducers(shared: bool) -> Reducers:
    """How a worker pickles what it has made. `shared` says whether it has a file for the large buffers."""
    reducers: Any = ForkingPickler(io.BytesIO()).dispatch_table
    reducers[torch.Tensor] = functools.partial(_reduce_tensor, reducers[torch.Tensor], shared)
    if shared:
        reducers[torch.UntypedStorage] = functools.partial(_reduce_storage, reducers[torch.UntypedStorage])
    return dict(reducers)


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
    """Pickles a CPU storage as a tensor of bytes.

    torch takes every other kind of tensor apart into storages, which it would share through /dev/shm.
    """
    if storage.device.type != "cpu":
        return torchs_own(storage)
    return _storage_of, (torch.empty(0, dtype=torch.uint8).set_(storage),)


def _from_array(array: NDArray[Any], dtype: torch.dtype | None) -> torch.Tensor:
    """Unpickles a tensor from its array. `dtype` is its true type, if numpy has none for it."""
    return torch.from_numpy(array) if dtype is None else torch.from_numpy(array).view(dtype)


def _strided(values: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    """Unpickles a tensor that is not contiguous from its flat values."""
    return values.as_strided(shape, strides)


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()
