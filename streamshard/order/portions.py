"""What a view takes from one stored dataset. Filters, splits, weights and mixes all come down to this."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.hashing import key_of, permutation

ONCE = 1 << 24  # The share of a sample that is drawn once an epoch. Integers add up alike on every machine.


@dataclass(frozen=True, eq=False)
class Portion:
    """`size` draws an epoch from a dataset of `samples`: from those with the rising `ids`, or else from all.

    Without `shares` they are drawn equally often, to within one. The shares of each of the `strata`, such as classes,
    add up to a whole number of draws, which it gets in every epoch.
    """

    samples: int
    size: int
    ids: Ints | None = None
    shares: Ints | None = None
    strata: Ints | None = None
    tokens: int | None = None  # Its exact share of a mix by tokens, which `size` only comes near.

    @property
    def count(self) -> int:
        return self.samples if self.ids is None else len(self.ids)

    @property
    def candidates(self) -> Ints:
        return np.arange(self.samples) if self.ids is None else self.ids

    @property
    def expected(self) -> NDArray[np.float64]:
        """How often each candidate is drawn, on average."""
        return np.full(self.count, self.size / max(1, self.count)) if self.shares is None else self.shares / ONCE

    def resized(self, size: int) -> Portion:
        if size == self.size:
            return self
        if self.shares is None:
            return replace(self, size=size, tokens=None)
        return weigh(self.samples, self.candidates, self.expected, size, self.strata)

    def keeping(self, kept: NDArray[np.bool_]) -> Portion:
        """Only some of the candidates, each drawn as often as before."""
        ids = np.flatnonzero(kept) if self.ids is None else self.ids[kept]
        if self.shares is None:
            size = (self.size * len(ids) + self.count // 2) // max(1, self.count)
            return Portion(self.samples, size, None if len(ids) == self.samples else ids)
        shares, strata = self.shares[kept], None if self.strata is None else self.strata[kept]
        return weigh(self.samples, ids, shares / ONCE, (int(shares.sum()) + ONCE // 2) // ONCE, strata)

    def draw(self, key: int) -> Ints:
        """One epoch's ids, rising. Systematic rounding keeps each share to within one, and the total exact."""
        assert self.shares is not None
        counts, fractions = np.divmod(self.shares, ONCE)
        order = np.flatnonzero(fractions)
        order = order[permutation(key_of(key, "order"), len(order))]
        if self.strata is not None:
            order = order[_stable_order(self.strata[order])]
        counts[order] += np.diff((offsets_of(fractions[order]) + key_of(key, "offset") % ONCE) // ONCE)
        return np.repeat(self.candidates, counts)


def weigh(
    samples: int,
    ids: Ints,
    weights: NDArray[np.float64],
    size: int,
    strata: Ints | None = None,
    quotas: Ints | None = None,
) -> Portion:
    """The portion that draws in proportion to the weights. `quotas` fixes the draws of each stratum."""
    if not size:
        return Portion(samples, 0, ids[:0])
    if strata is None:
        shares = apportion(weights, size * ONCE)
    else:
        quotas = apportion(np.bincount(strata, weights), size) if quotas is None else quotas
        shares = apportion_within(strata, weights, quotas * ONCE)
    drawn = shares > 0
    chosen = None if drawn.sum() == samples else ids[drawn]
    if (shares[drawn] == ONCE).all():
        return Portion(samples, size, chosen)
    return Portion(samples, size, chosen, shares[drawn], None if strata is None else strata[drawn])


def apportion(weights: NDArray[Any], total: int) -> Ints:
    """Whole numbers in proportion to the weights, with exactly this total."""
    running = np.cumsum(weights, dtype=np.float64)
    return np.asarray(np.diff(np.rint(running / running[-1] * total).astype(np.int64), prepend=0))


def apportion_within(groups: Ints, weights: NDArray[np.float64], totals: Ints) -> Ints:
    """`apportion` for each group, with its own total."""
    order = _stable_order(groups)
    groups = groups[order]
    # Each group weighs 1, or a light one would vanish in the running sum.
    sums = np.bincount(groups, weights[order], len(totals))
    running = np.append(0, np.cumsum(weights[order] / np.where(sums > 0, sums, 1)[groups]))
    bounds = running[offsets_of(np.bincount(groups, minlength=len(totals)))]
    within = (running[1:] - bounds[groups]) / np.where(sums > 0, np.diff(bounds), 1)[groups]
    result = np.empty(len(order), np.int64)
    result[order] = np.diff(np.rint(within * totals[groups]).astype(np.int64) + offsets_of(totals)[groups], prepend=0)
    return result


def _stable_order(codes: Ints) -> Ints:
    return np.argsort(codes.astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")
