"""Batching by length: length classes, what a sample costs under a budget, and the cuts between batches.

A sample's `sizes` are what a budget bounds. For a budget with `limits` they are an array of limits by samples, and
for any other they are just the lengths.

`len()` must be known before any pool is opened, and be the same in every epoch. So a sample costs `1 / fit` of a batch,
where `fit` samples of its length fill one, and each pool is planned the most batches that its cost can need. The
surplus is a few batches a pool, and one for each group of `group_by`, which is why small pools fill their budget badly.
Length classes are 1.6% to 3.1% wide, so that batches regroup in each epoch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints
from streamshard.order.settings import Budget, Measure

BATCH_COST = 1 << 24  # Costs are fixed-point, because a sum of floats depends on its order.
_CLASS_BITS = 6
_HALVINGS = 12
_WHOLE_BUDGET = 1 << 20  # Sizes under different limits are compared as fractions of this.


@dataclass(frozen=True, eq=False)
class Costs:
    """The total cost of the samples in each block, and the range of their sizes: for several limits, that of each."""

    sums: Ints
    shortest: Any
    longest: Any


def length_classes(lengths: Ints) -> Ints:
    """Buckets lengths into rising classes: one for each length up to 64, and then 1.6% to 3.1% wide."""
    below = np.maximum(lengths - 1, 0)
    shift = np.maximum(np.frexp(below)[1] - _CLASS_BITS, 0).astype(np.int64)
    return np.asarray((shift << (_CLASS_BITS - 1)) + (below >> shift))


def wide_classes(lengths: Ints) -> Ints:
    """Buckets lengths into rising classes, each as wide as keeps a batch's padding under 2%."""
    bounds = [0]
    longest = lengths.max(initial=0)
    while bounds[-1] <= longest:
        bounds.append(bounds[-1] + 1 + bounds[-1] * 36 // 1000)
    return np.searchsorted(bounds, lengths, "right")


def fits(sizes: Ints, budget: Budget) -> Ints:
    """How many samples of each size fit in a batch. A batch is within its budget if no member's fit is exceeded."""
    if budget.limits:
        most = (_limits(budget) // np.maximum(sizes, 1)).min(0)
    else:
        most = budget.max_tokens // np.maximum(sizes, 1) if budget.max_tokens else np.full(len(sizes), budget.max_rows)
    return np.asarray(np.clip(most, 1, budget.max_rows or None))


def costs(sizes: Ints, measure: Measure) -> Ints:
    """Returns each sample's share of a batch under a budget, out of `BATCH_COST`, or without one its length."""
    return sizes if measure is None else -(-BATCH_COST // fits(sizes, measure))


def slack(shortest: int | Ints, longest: int | Ints, budget: Budget, groups: int = 1) -> int:
    """Returns the spare cost that a pool needs so that `greedy_cuts` is sure to fit samples of such sizes.

    A full batch falls short of `BATCH_COST` only by holding samples shorter than its longest, and over a sorted group
    those shortfalls add up to at most ln(largest fit / smallest fit). One more batch covers the group's last, partial
    one, and a last one the sample that crosses the pool's end.
    """
    most, fewest = map(int, fits(np.stack([shortest, longest], -1), budget))
    doublings = (-(-most // fewest) - 1).bit_length()
    return BATCH_COST + groups * (BATCH_COST + doublings * (BATCH_COST * 7 // 10))


def stable_order(*keys: NDArray[Any]) -> Ints:
    """The order that sorts by the first key, then by the next, and keeps ties as they are."""
    # numpy sorts 16 bits by radix, which is several times as fast.
    narrow = [key.astype(np.int16) if not len(key) or abs(key).max() < 2**15 else key for key in keys]
    return np.argsort(narrow[0], kind="stable") if len(keys) == 1 else np.lexsort(narrow[::-1])


def longest_first(sizes: Ints, budget: Budget | None) -> Ints:
    """Returns the stable order that puts the longest class first. A budget splits a class where `fits` changes."""
    if budget and len(budget.limits) > 1:
        # Within a class, those that fill the same limit come together, by how far they fill the next.
        filled = sizes * _WHOLE_BUDGET // _limits(budget)
        *_, second, most = np.sort(filled, axis=0)
        return stable_order(fits(sizes, budget) - length_classes(most), filled.argmax(0), -length_classes(second))
    keys = -length_classes(sizes.reshape(-1))
    return stable_order(keys + fits(sizes, budget) if budget else keys)


def in_slabs(lengths: Ints, others: Ints, batches: int) -> Ints:
    """Returns an order that buckets by two lengths: into slabs by `lengths`, and within each by the `others`.

    The slabs are sorted alternately up and down, so that a batch across two of them stays alike.
    """
    slabs = np.empty(len(lengths), np.int64)
    slabs[longest_first(lengths, None)] = np.arange(len(lengths)) * math.isqrt(batches) // max(1, len(lengths))
    return stable_order(slabs, length_classes(others) * (slabs % 2 * 2 - 1))


def greedy_cuts(sorted_sizes: Ints, budget: Budget, room: Ints | None = None) -> Ints:
    """The bounds of the fewest batches that hold samples in `longest_first` order.

    `room` is a further limit on the batch that starts at each sample, such as the rest of its group.
    """
    return _cuts(_within(fits(sorted_sizes, budget), room), sorted_sizes.shape[-1])


def even_cuts(sorted_sizes: Ints, budget: Budget, batches: int, room: Ints | None = None) -> Ints:
    """The bounds of exactly this many batches, which is at least the fewest, with about equal work in each.

    The budget is lowered as far as that count allows. Halving a few batches instead would leave their ranks waiting.
    """
    fit = _within(fits(sorted_sizes, budget), room)
    cuts = _cuts(fit, len(fit))
    low = 0
    high = budget.max_tokens
    if budget.limits:
        sorted_sizes = (sorted_sizes * _WHOLE_BUDGET // _limits(budget)).max(0)
        high = _WHOLE_BUDGET
    for _ in range(_HALVINGS if high else 0):
        middle = (low + high + 1) // 2
        tried = _cuts(np.minimum(fit, fits(sorted_sizes, Budget(middle, 0))), batches)
        if tried[-1] < len(fit):
            low = middle
        else:
            cuts = tried
            high = middle
    return split_until(cuts, batches)


def split_until(cuts: Ints, batches: int) -> Ints:
    """Halves the batches with the most rows until there are exactly this many."""
    if not len(cuts) - 1 <= batches <= cuts[-1]:
        raise AssertionError(f"{cuts[-1]} samples in {len(cuts) - 1} batches cannot make {batches}")
    while missing := batches - (len(cuts) - 1):
        rows = np.diff(cuts)
        largest = np.argsort(-rows, kind="stable")[: min(missing, int((rows > 1).sum()))]
        cuts = np.sort(np.concatenate([cuts, cuts[largest] + rows[largest] // 2]))
    return cuts


def _limits(budget: Budget) -> Ints:
    """Returns the ceiling of each of a budget's limits, as a column."""
    return np.array([[limit.most] for limit in budget.limits])


def _within(fit: Ints, room: Ints | None) -> Ints:
    """Caps how many samples fit in each batch by the `room`, if there is any."""
    return fit if room is None else np.minimum(fit, room)


def _cuts(fit: Ints, most: int) -> Ints:
    """Returns the bounds of up to `most` batches, each taking as many samples as `fit` says at its first."""
    cuts = [0]
    end = 0
    count = len(fit)
    while end < count and len(cuts) <= most:
        cuts.append(end := end + fit.item(end))
    return np.minimum(cuts, count)
