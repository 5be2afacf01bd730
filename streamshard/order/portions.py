"""What a view takes from one stored dataset. Filters, splits, weights and mixes all come down to this.

Arrays with a value for each sample are gone through a chunk at a time, since they may have a billion.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.moments import Floats
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.by_length import stable_order
from streamshard.order.hashing import hashes, key_of, permutation
from streamshard.order.id_set import AT_ONCE, Bools, Ids, IdSet, as_array

ONCE = 1 << 24  # The share of a sample that is drawn once an epoch. Integers add up alike on every machine.


@dataclass(frozen=True, eq=False)
class Portion:
    """What a view draws from one stored dataset of so many `samples`: `size` draws an epoch from its candidates.

    The candidates are the rising `ids`, or else all samples. Without `shares` they are drawn equally often, to within
    one. The shares of each of the `strata`, such as classes, add up to a whole number of draws, which it gets in every
    epoch.
    """

    samples: int
    size: int
    ids: Ids | None = None
    shares: Ints | None = None
    strata: NDArray[Any] | None = None
    tokens: int | None = None  # Its exact share of a mix by tokens, which `size` only comes near.

    @property
    def count(self) -> int:
        """How many candidates it has."""
        return self.samples if self.ids is None else len(self.ids)

    @property
    def is_filter(self) -> bool:
        """Whether it draws each of its candidates once."""
        return self.shares is None and self.size == self.count

    @property
    def candidates(self) -> Ints:
        """The rising ids of the samples that it may draw."""
        return np.arange(self.samples) if self.ids is None else as_array(self.ids)

    def ids_at(self, places: Ints) -> Ints:
        """The ids of the candidates at these places."""
        return places if self.ids is None else self.ids[places]

    @property
    def expected(self) -> Floats:
        """How often each candidate is drawn, on average."""
        return (
            np.broadcast_to(self.size / max(1, self.count), self.count) if self.shares is None else self.shares / ONCE
        )

    def resized(self, size: int) -> Portion:
        """Returns a portion with the same candidates in the same proportions, and `size` draws an epoch."""
        if size == self.size:
            return self
        if self.shares is None:
            return replace(self, size=size, tokens=None)
        return weigh(self.samples, self.ids, self.expected, size, self.strata)

    @cached_property
    def _id_set(self) -> IdSet | None:
        """The candidates as a set of bits, or None if all samples are candidates."""
        return self.ids if self.ids is None or isinstance(self.ids, IdSet) else IdSet.of_ids(self.ids, self.samples)

    def has(self, ids: Ints) -> Bools:
        """Whether each of these samples is a candidate."""
        return np.ones(len(ids), bool) if self._id_set is None else self._id_set.has(ids)

    def marks(self) -> Iterator[Bools]:
        """Whether each stored sample is a candidate, in chunks."""
        for start in range(0, self.samples, AT_ONCE):
            yield self.marks_between(start, min(start + AT_ONCE, self.samples))

    def marks_between(self, start: int, end: int) -> Bools:
        """Whether each stored sample from `start` up to `end` is a candidate."""
        return np.ones(end - start, bool) if self._id_set is None else self._id_set.marks(start, end)

    def within(self, passing: Iterable[Bools]) -> IdSet:
        """The candidates that pass a test. `passing` has a bool for every stored sample, in chunks of any size."""
        ids = self._id_set

        def kept() -> Iterator[Bools]:
            start = 0
            for chunk in passing:
                yield chunk if ids is None else chunk & ids.marks(start, start + len(chunk))
                start += len(chunk)

        return IdSet.of(kept(), self.samples)

    def keeping(self, ids: IdSet) -> Portion:
        """The portion that has only these of the candidates, each drawn as often as before."""
        if self.shares is None:
            size = (self.size * len(ids) + self.count // 2) // max(1, self.count)
            return Portion(self.samples, size, None if len(ids) == self.samples else ids)
        kept = ids.marks(0, self.samples)[slice(None) if self.ids is None else self.candidates]
        shares = self.shares[kept]
        strata = None if self.strata is None else self.strata[kept]
        return weigh(self.samples, ids, shares / ONCE, (int(shares.sum()) + ONCE // 2) // ONCE, strata)

    def draw(self, key: int) -> Ints:
        """Draws one epoch's rising ids by their shares. Each count is right to within one, and the total exact."""
        assert self.shares is not None
        counts, fractions = np.divmod(self.shares, ONCE)
        order = np.flatnonzero(fractions)
        order = order[permutation(key_of(key, "order"), len(order))]
        if self.strata is not None:
            order = order[stable_order(self.strata[order])]
        counts[order] += np.diff((offsets_of(fractions[order]) + key_of(key, "offset") % ONCE) // ONCE)
        return np.repeat(self.candidates, counts)

    def draw_in_chunks(self, key: int) -> Ints:
        """Draws one epoch's ids as order 2 does: like `draw`, but a chunk at a time, to need little memory."""
        assert self.shares is not None
        drawn = np.empty(self.size, np.min_scalar_type(-self.samples - 1))
        done = 0
        strata = np.broadcast_to(np.uint8(0), self.count) if self.strata is None else self.strata
        owed = (hashes(key, np.arange(int(strata.max(initial=0)) + 1)) % np.uint64(ONCE)).astype(np.int64)
        for chunk in _chunks(self.count):
            order = permutation(key_of(key, chunk.start), len(self.shares[chunk]))
            order = order[stable_order(strata[chunk][order])]
            shares = self.shares[chunk][order]
            own = strata[chunk][order]
            running = offsets_of(shares)
            firsts = np.searchsorted(own, np.arange(len(owed) + 1))
            before = running[:-1] + (owed - running[firsts[:-1]])[own]
            owed = (owed + np.diff(running[firsts])) % ONCE
            counts = np.empty(len(order), np.int64)
            counts[order] = (before + shares) // ONCE - before // ONCE
            ids = np.repeat(self.ids_at(np.arange(chunk.start, chunk.start + len(order))), counts)
            drawn[done : done + len(ids)] = ids
            done = done + len(ids)
        return drawn[:done]


def weigh(
    samples: int,
    ids: Ids | None,
    weights: NDArray[Any],
    size: int,
    strata: NDArray[Any] | None = None,
    quotas: Ints | None = None,
) -> Portion:
    """The portion that draws these candidates in proportion to the weights. `quotas` fixes each stratum's draws."""
    if not size:
        return Portion(samples, 0, np.zeros(0, np.int64))
    if strata is None:
        shares = apportion(weights, size * ONCE)
    else:
        quotas = apportion(np.bincount(strata, weights), size) if quotas is None else quotas
        shares = apportion_within(strata, weights, quotas * ONCE)
    if not shares.all():
        drawn = shares > 0
        marks = drawn
        if ids is not None:
            marks = np.zeros(samples, bool)
            for chunk in _chunks(len(drawn)):
                marks[Portion(samples, 0, ids).ids_at(chunk.start + np.flatnonzero(drawn[chunk]))] = True
        ids = IdSet.of((marks[chunk] for chunk in _chunks(samples)), samples)
        shares = _kept_in_place(shares, drawn)
        strata = None if strata is None else strata[drawn]
    ids = None if len(shares) == samples else ids
    return (
        Portion(samples, size, ids)
        if shares.min() == shares.max() == ONCE
        else Portion(samples, size, ids, shares, strata)
    )


def apportion(weights: NDArray[Any], total: int) -> Ints:
    """Divides a total into whole numbers in proportion to the weights."""
    running = np.cumsum(weights, dtype=np.float64)
    whole = running[-1]
    return _steps_in_place(running, (np.rint(running[chunk] / whole * total) for chunk in _chunks(len(running))))


def apportion_within(strata: NDArray[Any], weights: NDArray[Any], totals: Ints) -> Ints:
    """Divides each stratum's total into whole numbers, in proportion to the weights of its members."""
    sums = np.bincount(strata, weights, len(totals))
    sizes = np.bincount(strata, minlength=len(totals))
    firsts = offsets_of(sizes)
    running = np.empty(len(strata))
    for chunk, places in _sorted_places(strata, firsts):
        # Each stratum weighs 1, or a light one would vanish in the running sum.
        running[places] = weights[chunk] / np.where(sums > 0, sums, 1)[strata[chunk]]
    np.cumsum(running, out=running)
    bounds = np.where(firsts > 0, running[firsts - 1], 0)
    before = offsets_of(totals)
    widths = np.where(sums > 0, np.diff(bounds), 1)

    def rounded(chunk: slice) -> Ints:
        """Returns one chunk of the running totals, scaled to each stratum's total and rounded."""
        own = np.searchsorted(firsts, np.arange(len(running[chunk])) + chunk.start, "right") - 1
        return np.asarray(
            np.rint((running[chunk] - bounds[own]) / widths[own] * totals[own]).astype(np.int64) + before[own]
        )

    by_stratum = _steps_in_place(running, map(rounded, _chunks(len(strata))))
    result = np.empty(len(strata), np.int64)
    for chunk, places in _sorted_places(strata, firsts):
        result[chunk] = by_stratum[places]
    return result


def _chunks(count: int) -> Iterator[slice]:
    """Yields slices that cover `range(count)`, each small enough to work on at once."""
    return (slice(start, start + AT_ONCE) for start in range(0, count, AT_ONCE))


def _steps_in_place(memory: Floats, running: Iterable[NDArray[Any]]) -> Ints:
    """Turns running totals, which come in chunks, into their differences. It overwrites `memory` with them."""
    steps = memory.view(np.int64)
    last = 0
    for chunk, values in zip(_chunks(len(memory)), running, strict=True):
        whole = values.astype(np.int64)
        steps[chunk] = np.diff(whole, prepend=last)
        last = whole[-1]
    return steps


def _kept_in_place(values: Ints, kept: Bools) -> Ints:
    """Returns `values[kept]` without a second array, by moving those values to the front."""
    done = 0
    for chunk in _chunks(len(values)):
        own = values[chunk][kept[chunk]]
        values[done : done + len(own)] = own
        done = done + len(own)
    return values[:done]


def _sorted_places(strata: NDArray[Any], firsts: Ints) -> Iterator[tuple[slice, Ints]]:
    """Yields each chunk, with its samples' places in a stable sort by stratum. `firsts` are where strata start."""
    filled = firsts[:-1].copy()
    for chunk in _chunks(len(strata)):
        counts = np.bincount(strata[chunk], minlength=len(filled))
        places = np.empty(len(strata[chunk]), np.int64)
        places[stable_order(strata[chunk])] = spans(filled, counts)
        filled += counts
        yield chunk, places
