"""Mean, spread and range for each feature of a numeric field, in a form that merges."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FEATURES = 16_384
Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Stats:
    """Statistics of a field's finite values. Each array has one entry for each feature.

    The features are the trailing axes that have one size throughout the dataset, up to 16,384 values: 153 for vectors
    of 153, 80 for spectrograms of [frames, 80], and a single one for scalars and for tokens.
    """

    count: Floats
    mean: Floats
    squares: Floats
    min: Floats
    max: Floats

    @property
    def std(self) -> Floats:
        """The population standard deviation, exactly 0 for a constant feature."""
        return np.where(self.max > self.min, np.sqrt(self.squares / np.maximum(self.count, 1)), 0.0)

    @property
    def arrays(self) -> tuple[Floats, ...]:
        return self.count, self.mean, self.squares, self.min, self.max


def features_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The trailing axes of a fixed shape whose entries each get their own statistics."""
    while math.prod(shape) > MAX_FEATURES:
        shape = shape[1:]
    return shape


def of_nothing(features: tuple[int, ...]) -> Stats:
    """The statistics of no values, for features of this shape."""
    return _singles(np.full(features, np.nan))


def repeated(stats: Stats, times: float) -> Stats:
    """The statistics of the same values, each taken this many times."""
    return replace(stats, count=np.asarray(stats.count * times), squares=np.asarray(stats.squares * times))


def measure(flat: NDArray[Any], features: tuple[int, ...]) -> Stats | None:
    """The statistics of flat values whose trailing axes are `features`, or None if empty or complex."""
    if not flat.size or flat.dtype.kind == "c":
        return None
    features = features_of(features)
    rows = flat.reshape(-1, *features)
    step = max(1, (1 << 17) // math.prod(features))  # Pieces that stay in the processor's cache.
    chunks = [_measure_rows(rows[start : start + step]) for start in range(0, len(rows), step)]
    return _pool(chunks, features)


def _measure_rows(rows: NDArray[Any]) -> Stats:
    """The statistics over the first axis, without the values that are not finite."""
    low, high = rows.min(0).astype(np.float64), rows.max(0).astype(np.float64)
    values = rows.astype(np.float64)
    with np.errstate(all="ignore"):
        if not np.isfinite(high - low).all():
            return _pool([_singles(values)], rows.shape[1:])
        mean = values.mean(0)
        values -= mean
        return Stats(np.full(mean.shape, float(len(rows))), mean, np.square(values, out=values).sum(0), low, high)


def _singles(values: Floats) -> Stats:
    """Statistics in which each value is a feature by itself, with a count of 0 if it is not finite."""
    finite = np.isfinite(values)
    means, lows, highs = (np.where(finite, values, other) for other in (0, np.inf, -np.inf))
    return Stats(np.asarray(finite, np.float64), means, np.zeros_like(values), lows, highs)


def merge(first: Stats | None, second: Stats | None) -> Stats | None:
    """The statistics of both sets of values, for the trailing axes that they share."""
    if first is None or second is None:
        return first or second
    features = first.mean.shape
    while features and second.mean.shape[-len(features) :] != features:
        features = features[1:]
    return _pool([first, second], features)


def pooled(stats: Stats, features: tuple[int, ...] = ()) -> Stats:
    """The statistics for only these trailing axes, or by default of all features taken together."""
    return _pool([stats], features)


def _pool(chunks: list[Stats], features: tuple[int, ...]) -> Stats:
    """Combines statistics into one, over all chunks and over all axes before the trailing `features`."""
    count, mean, squares, low, high = (
        np.concatenate([array.reshape(-1, *features) for array in arrays])
        for arrays in zip(*(chunk.arrays for chunk in chunks), strict=True)
    )
    with np.errstate(all="ignore"):
        total = count.sum(0)
        centre = (mean * (count / np.maximum(total, 1))).sum(0)
        spread = (squares + count * (mean - centre) ** 2).sum(0)
    return Stats(*map(np.asarray, (total, centre, spread, low.min(0), high.max(0))))
