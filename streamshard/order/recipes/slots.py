"""Which source fills which row of which step in a round. This follows from the counts alone."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of
from streamshard.order.settings import Layout, Leg

# Square roots of primes, in 32 bits. Their multiples spread evenly between 0 and 1, each apart from the others.
_STRIDES = [math.isqrt(prime << 64) for prime in (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)]


def share_out(totals: NDArray[Any], counts: list[int], dither: int | None = None, depth: int = 0) -> Ints:
    """Divides each total in proportion to the counts. Returns whole shares, as a table of totals by counts.

    No share falls as the total rises, and the counts' own total gives the counts. So the differences between rising
    totals spread each count evenly. A share is rounded to the nearest, or with a `dither` so that it is right on
    average over many of those.
    """
    if len(counts) == 1:
        return np.asarray(totals, np.int64)[:, None]
    half = len(counts) // 2
    whole = sum(counts)
    exact = totals.astype(object) if whole >= 2**31 else totals
    rounding = whole // 2
    if dither is not None:
        fraction = dither * _STRIDES[depth % len(_STRIDES)] % 2**32
        rounding = (fraction * whole) >> 32
    left = (exact * sum(counts[:half]) + rounding) // whole
    halves = (
        share_out(left, counts[:half], dither, depth + 1),
        share_out(exact - left, counts[half:], dither, depth + 1),
    )
    return np.hstack(halves)


@dataclass(frozen=True)
class Round:
    """Some steps of a recipe, and what each source gives in them. This is all that a cursor keeps of a round.

    `counts` are rows by source, in order of name and without zeros. `legs` say how far the round has come, and in a
    round of slots there is one. Its layout has a batch size of 0 for a virtual rank that has taken the step already.
    """

    first_step: int
    steps: int
    counts: tuple[tuple[str, int], ...]
    legs: tuple[Leg, ...]
    width: int = 1  # A row's tokens when packing, and otherwise 1 for its one sample.
    hold: int = 0  # The steps per rotation of its slots, or 0 in a round of pools. Stored digests have this name.
    bucket: bool = False
    leg_step: int = 0  # The step at which the last leg began.
    # Of many rounds only the first step may be taken, and rounding to the nearest would never give a rare source a row.
    dithered: bool = False
    narrowed: tuple[str, ...] = ()  # The source of each narrowing since a round of pools began.

    @staticmethod
    def empty(step: int, layout: Layout) -> Round:
        """Makes a round without steps, which stands for a position between two rounds or at the end of the run."""
        return Round(step, 0, (), (Leg(layout, 0),), leg_step=step)

    @property
    def has_begun(self) -> bool:
        """Whether any of its batches has been taken."""
        return any(leg.steps for leg in self.legs)

    @property
    def has_slots(self) -> bool:
        """Whether each row is a slot that one source fills. Otherwise its batches are cut from mixed pools."""
        return self.hold > 0

    @property
    def reached(self) -> int:
        """The step of a real rank to which the round has come."""
        return self.leg_step * self.legs[-1].layout.microsteps + self.legs[-1].steps


class Slots:
    """A slot is one row of one step. A step's slots are sorted by source and dealt out to the virtual ranks.

    A source's slots are numbered through the round. The dealing rotates by a rank only every few steps, so that a
    source with few rows stays with one rank for about a block's worth of them.
    """

    def __init__(self, round: Round, seed: int) -> None:
        self.round = round
        self.key = key_of(seed, "round", round.first_step)
        self.names = [name for name, _ in round.counts]
        self.counts = dict(round.counts)
        self.layout = round.legs[0].layout
        sizes = np.array(self.layout.batch_sizes)
        self._rows = int(sizes.sum())
        round_robin = np.argsort(spans(np.zeros_like(sizes), sizes), kind="stable")
        self._owners = np.repeat(np.arange(len(sizes)), sizes)[round_robin]  # The rank of each place in a step.
        self._shifts = self.key % self._rows + np.arange(round.steps) // round.hold  # The rotation of each step.
        # Loading a cursor asks the same of each unfinished edit several times.
        self.by_rank = functools.lru_cache(256)(self._by_rank)

    @functools.cached_property
    def _before(self) -> Ints:
        """A table by step and source, of the slots that the source has in the round's earlier steps."""
        dither = self.round.first_step if self.round.dithered else None
        return share_out(np.arange(self.round.steps + 1) * self._rows, list(self.counts.values()), dither)

    @functools.cached_property
    def _starts(self) -> Ints:
        """Where each source's slots of each step start among all the round's slots, step after step."""
        return offsets_of(np.diff(self._before, axis=0).ravel())

    def before(self, name: str, step: int) -> int:
        """Returns how many slots a source has before a step, which counts from the round's start."""
        return int(self._before[step, self.names.index(name)])

    def of_rank(self, rank: int) -> tuple[Ints, Ints]:
        """Returns the source of each of a virtual rank's slots and its number there, as tables of steps by rows."""
        owned = np.flatnonzero(self._owners == rank)
        places = np.sort((owned - self._shifts[:, None]) % self._rows, axis=1)
        places += np.arange(self.round.steps)[:, None] * self._rows
        cells = np.searchsorted(self._starts, places, "right") - 1
        sources = cells % len(self.names)
        numbers = self._before.ravel()[cells] + places - self._starts[cells]
        return sources, numbers

    def _by_rank(self, name: str, first: int, end: int) -> Ints:
        """Counts, for each virtual rank, its slots of a source with numbers from `first` up to `end`."""
        if end <= first:
            return np.zeros(self.layout.virtual_ranks, np.int64)
        source = self.names.index(name)
        rows = self._rows
        before = self._before[:, source]
        steps = np.arange(np.searchsorted(before, first, "right") - 1, np.searchsorted(before, end))
        low = np.maximum(before[steps], first)
        high = np.minimum(before[steps + 1], end)
        # In each step these slots take a range of places, which may wrap around. So the places are counted twice over.
        starts = (self._starts[steps * len(self.names) + source] + low - before[steps] + self._shifts[steps]) % rows
        ends = starts + np.maximum(high - low, 0)
        covered = np.cumsum(np.bincount(starts, minlength=2 * rows) - np.bincount(ends, minlength=2 * rows))
        return np.bincount(self._owners, covered[:rows] + covered[rows:], self.layout.virtual_ranks).astype(np.int64)

    def taken_by_rank(self, name: str, first: int, end: int) -> Ints:
        """How many of a source's slots from `first` up to `end` each virtual rank has already delivered."""
        steps, microsteps = divmod(self.round.legs[0].steps, self.layout.microsteps)
        taken = self.by_rank(name, first, min(end, self.before(name, steps)))
        if not microsteps:
            return taken
        ahead = self.layout.plan_steps_taken(self.round.legs[0].steps, np.arange(self.layout.virtual_ranks)) > steps
        return np.where(ahead, self.by_rank(name, first, min(end, self.before(name, steps + 1))), taken)

    def taken(self, name: str) -> int:
        """How many of a source's slots the round's leg has delivered."""
        return int(self.taken_by_rank(name, 0, self.counts[name]).sum()) if name in self.counts else 0


@functools.lru_cache(32)
def slots_of(round: Round, seed: int) -> Slots:
    """Returns a round's `Slots`, which are cached because the leftovers of all its sources need them."""
    return Slots(round, seed)
