"""The ready-made transforms compute in numpy, so that a reader needs no torch. Given tensors, they return tensors."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.values import is_torch_tensor, without_torch

Array = NDArray[Any]


def is_array(value: object) -> bool:
    """Whether a value is a tensor, or a numpy array of numbers."""
    return value.dtype.kind in "biufc" if isinstance(value, np.ndarray) else is_torch_tensor(value)


def array_at(batch: Mapping[str, Any], name: str) -> Array | None:
    """A batch's array or tensor as numpy, or None if it has none of this name."""
    return without_torch(batch[name]) if is_array(batch.get(name)) else None


def like(given: Any, made: Mapping[str, Any]) -> dict[str, Any]:
    """The values that were made, with their arrays as tensors on the device of `given` if that is a tensor."""
    if not is_torch_tensor(given):
        return dict(made)
    torch = sys.modules["torch"]
    return {
        name: torch.from_numpy(value).to(given.device) if isinstance(value, np.ndarray) else value
        for name, value in made.items()
    }
