"""Pinning the tensors of a batch of any form, and copying them to a device one step ahead."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.errors import SettingsError

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def check_device(given: Any) -> torch.device:
    """The argument `device` as a torch.device. Raises if it is none, or names a missing GPU."""
    try:
        device = torch.device(given)
    except (TypeError, RuntimeError) as error:
        raise SettingsError(f'device must be a torch.device or a name such as "cuda:0", not {given!r:.80}.') from error
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise SettingsError(f'device is "{device}", but torch finds {count} CUDA devices. Choose another, or "cpu".')
    return device


def can_pin() -> bool:
    """Whether there is a device for which memory can be pinned."""
    return bool(torch.cuda.is_available() or torch.xpu.is_available())


@dataclasses.dataclass(frozen=True)
class PageLock:
    """Page-locks the shared memory in which batches arrive, so that they go to the device with no copy on the host."""

    device: torch.device | None

    def __call__(self, mapping: NDArray[np.uint8]) -> None:
        address = mapping.ctypes.data
        with torch.cuda.device(self.device):
            failure = int(_runtime().cudaHostRegister(address, mapping.nbytes, _FOR_ALL_DEVICES))
            if failure:  # Each batch is then pinned by a copy. CUDA hands the failure to the next kernel, so run one.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=self.device).neg()
                return
        weakref.finalize(mapping, _unlock, address, mapping.base, os.getpid()).atexit = False


def _unlock(address: int, still_mapped: object, owner: int) -> None:
    """Undoes a `PageLock`, but not in a forked child. `still_mapped` keeps the memory alive until then."""
    if os.getpid() == owner:
        _runtime().cudaHostUnregister(address)


def _runtime() -> Any:
    """CUDA's runtime API, which torch gives without types."""
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def pinned(batch: Any) -> Any:
    """A batch of the same form, with its tensors in pinned memory."""
    return _mapped(batch, lambda value: hasattr(value, "pin_memory"), _pin)


def _pin(value: Any) -> Any:
    """A tensor, or an object with `pin_memory`, in pinned memory. One that is on a device stays as it is."""
    if not isinstance(value, torch.Tensor):
        return value.pin_memory()
    if not value.is_cpu or value.is_pinned():
        return value
    expanded = value.layout == torch.strided and 0 in value.stride()  # Such a tensor cannot be pinned as it is.
    return (value.contiguous() if expanded else value).pin_memory()


def on_device(batches: Iterator[Any], device: torch.device, page_locked: bool) -> Generator[Any, None, None]:
    """The batches on the device. Each one's copy is begun before the one before it is given out.

    Batches in a reader's `page_locked` memory are kept until they are copied, or the reader would write over them.
    """
    side = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
    sources: deque[tuple[Any, Any]] = deque()  # Each with the event that follows its copy.

    def begin_copy(batch: Any) -> Any:
        while sources and sources[0][0].query():
            sources.popleft()
        copied = _begin_copy(batch, device, side)
        if page_locked and side is not None:
            sources.append((side.record_event(), batch))
        return copied

    copies = map(begin_copy, batches)
    try:
        coming = [next(copies, copies)]
        while coming[0] is not copies:
            # Before the next copy is queued, or this step would wait for that one too.
            batch = _end_copy(coming.pop(), device, side)
            try:
                coming.append(next(copies, copies))
            except Exception:
                yield batch  # The error belongs to the step after this one.
                raise
            yield batch
    finally:
        if sources:
            sources[-1][0].synchronize()


def _begin_copy(batch: Any, device: torch.device, side: torch.cuda.Stream | None) -> Any:
    """The batch with its tensors on the device. With a `side` stream, the copies may still be under way."""

    def copied(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if side is None or not value.is_cpu or value.layout != torch.strided:
            return value.to(device)
        value = _pin(value)
        with torch.cuda.stream(side):
            return value.to(device, non_blocking=True)

    return _mapped(batch, _moves_itself, copied)


def _end_copy(batch: Any, device: torch.device, side: torch.cuda.Stream | None) -> Any:
    """Has the loop's stream wait for the copy, and moves the objects whose tensors only their own `to` can reach."""
    loops = None if side is None else torch.cuda.current_stream(device)
    if loops is not None and side is not None:
        loops.wait_stream(side)

    def arrived(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            moved = value.to(device)
            return value if moved is None else moved
        if loops is not None and value.layout == torch.strided:
            value.record_stream(loops)  # Or its memory could go to a later copy while the step still reads it.
        return value

    return _mapped(batch, _moves_itself, arrived)


def _moves_itself(value: Any) -> bool:
    """Whether a value has its own `to(device)`, as a tensor has, and is no mapping."""
    return hasattr(type(value), "to") and not isinstance(value, Mapping)


def _mapped(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """A value of the same form, with each leaf inside its lists, tuples, mappings and dataclasses changed."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, list | tuple):
        items = (_mapped(item, is_leaf, change) for item in value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        inner = {name: _mapped(item, is_leaf, change) for name, item in value.items()}
        with contextlib.suppress(TypeError):  # A mapping that cannot be rebuilt becomes a dict.
            if not isinstance(value, MutableMapping):
                return type(value)(inner)  # type: ignore[call-arg]
            clone = copy.copy(value)
            clone.update(inner)
            return clone
        return inner
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value) if hasattr(value, field.name)):
            object.__setattr__(value, name, _mapped(getattr(value, name), is_leaf, change))
    return value
