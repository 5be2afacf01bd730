"""Checks for the positions and the weights that users give to a Source."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints

MAX_SIZE = 2**38  # The most samples that a weighted view or a mix may draw in an epoch.


def as_positions(given: ArrayLike, count: int, method: str) -> Ints:
    """Checks whole numbers or a mask for `count` samples, and returns positions. Errors name the `method`."""
    try:
        array = np.asarray(given).ravel()
    except (TypeError, ValueError):
        array = np.array([None])
    if array.dtype == bool:
        if len(array) != count:
            raise SettingsError(f"{method} was given a mask of {len(array):,} values for {count:,} samples.")
        return np.flatnonzero(array)
    if (
        array.dtype.kind not in "iuf"
        or (array.dtype.kind != "i" and not (abs(array) < 2**62).all())
        or (array % 1).any()
    ):
        raise SettingsError(f"{method} needs a list of whole numbers, or a bool for each sample, not {given!r:.80}.")
    return array.astype(np.int64)


def as_weights(weights: ArrayLike, count: int, of: str) -> NDArray[np.float64]:
    """Checks a weight for each of `count` things, and scales them by a power of two so that no sum overflows."""
    given: Any = weights.detach().cpu().double() if hasattr(weights, "detach") else weights
    try:
        array = np.array(np.asarray(given), np.float64)
    except (TypeError, ValueError):
        raise SettingsError(f"weights must be numbers, one for each of the {count:,} {of}.") from None
    if array.shape != (count,):
        found = f"{len(array):,} weights" if array.ndim == 1 else f"weights of shape {array.shape}"
        raise SettingsError(f"There are {found} for {count:,} {of}. Give one weight for each.")
    is_bad = ~np.isfinite(array) | (array < 0)
    if is_bad.any():
        first = is_bad.argmax()
        raise SettingsError(f"weights[{first}] is {array[first]}. Weights must be finite and not negative.")
    if not array.any():
        raise SettingsError("All weights are 0, so the view would be empty. Make at least one positive.")
    _, exponent = np.frexp(array.max())
    return np.ldexp(array, -int(exponent), out=array)
