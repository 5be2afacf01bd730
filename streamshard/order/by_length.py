"""Batching by length: length classes, what a sample costs under a budget, and the cuts between batches."""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.settings import Budget, Measure

BATCH_COST = 1 << 24  # Costs are fixed-point, because a sum of floats depends on its order.
_CLASS_BITS = 6
_HALVINGS = 12


def length_classes(lengths: Ints) -> Ints:
    """Rises with length: exact up to 64, and then in classes 1.6% to 3.1% wide."""
    below = np.maximum(lengths - 1, 0)
    shift = np.maximum(np.frexp(below)[1] - _CLASS_BITS, 0).astype(np.int64)
    return np.asarray((shift << (_CLASS_BITS - 1)) + (below >> shift))


def fits(lengths: Ints, budget: Budget) -> Ints:
    """How many samples of each length fit in a batch."""
    return np.asarray(np.clip(budget.max_tokens // np.maximum(lengths, 1), 1, budget.max_rows or None))


def costs(lengths: Ints, measure: Measure) -> Ints:
    return lengths if measure is None else -(-BATCH_COST // fits(lengths, measure))


def slack(shortest: int, longest: int, budget: Budget) -> int:
    """A cost beyond a pool's share that is enough for `greedy_cuts` on any pool of samples with such lengths.

    A full batch falls short of `BATCH_COST` only by holding samples shorter than its longest, and over a sorted pool
    those shortfalls add up to at most ln(largest fit / smallest fit). One more batch covers the last, partial one, and
    another the sample that crosses the pool's end.
    """
    most, fewest = map(int, fits(np.array([shortest, longest]), budget))
    doublings = (-(-most // fewest) - 1).bit_length()
    return 2 * BATCH_COST + doublings * (BATCH_COST * 7 // 10)


def longest_first(lengths: Ints, budget: Budget | None) -> Ints:
    """A stable order by length class. A budget splits a class wherever the fit changes."""
    keys = -length_classes(lengths)
    if budget:
        keys += fits(lengths, budget)
    small = not len(keys) or keys.max() < 2**15
    return np.argsort(keys.astype(np.int16) if small else keys, kind="stable")


def greedy_cuts(sorted_lengths: Ints, budget: Budget) -> Ints:
    """The bounds of the fewest batches that hold samples in `longest_first` order."""
    return _cuts(fits(sorted_lengths, budget), len(sorted_lengths))


def even_cuts(sorted_lengths: Ints, budget: Budget, batches: int) -> Ints:
    """The bounds of exactly this many batches, which is at least the fewest, with about equal work in each.

    The budget is lowered as far as that count allows. Halving a few batches instead would leave their ranks waiting.
    """
    cuts, fit = greedy_cuts(sorted_lengths, budget), fits(sorted_lengths, budget)
    low, high = 0, budget.max_tokens
    for _ in range(_HALVINGS):
        middle = (low + high + 1) // 2
        tried = _cuts(np.minimum(fit, fits(sorted_lengths, Budget(middle, 0))), batches)
        if tried[-1] < len(fit):
            low = middle
        else:
            cuts, high = tried, middle
    return split_until(cuts, batches)


def _cuts(fit: Ints, most: int) -> Ints:
    cuts, end, count = [0], 0, len(fit)
    while end < count and len(cuts) <= most:
        cuts.append(end := end + fit.item(end))
    return np.minimum(cuts, count)


def count_batches(lengths: Ints, budget: Budget) -> int:
    return len(greedy_cuts(np.sort(lengths)[::-1], budget)) - 1


def split_until(cuts: Ints, batches: int) -> Ints:
    """Halves the batches with the most rows until there are exactly this many."""
    if not len(cuts) - 1 <= batches <= cuts[-1]:
        raise AssertionError(f"{cuts[-1]} samples in {len(cuts) - 1} batches cannot make {batches}")
    while missing := batches - (len(cuts) - 1):
        rows = np.diff(cuts)
        largest = np.argsort(-rows, kind="stable")[: min(missing, int((rows > 1).sum()))]
        cuts = np.sort(np.concatenate([cuts, cuts[largest] + rows[largest] // 2]))
    return cuts
