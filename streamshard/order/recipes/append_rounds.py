"""Ending rounds early after an append, so that shuffling a round puts no repeat before the new samples."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.recipes.slots import share_out
from streamshard.order.recipes.timeline import Period

_MOST_ROUNDS = 8  # Every resume plans these again, which under a budget takes their lengths.
Counts = Callable[[Period, Ints], Ints]  # Gives each source's samples in a period of one round, from these offsets on.


def cut_after_appends(periods: Sequence[Period], offsets: Ints, waiting: Ints, counts_of: Counts) -> list[Period]:
    """Splits the first rounds of pools off their periods, each ending where a source's appended samples do.

    `offsets` are the sources' positions on their supplies, and `waiting` their appended samples that have yet to come.
    """
    ends = offsets + waiting
    done: list[Period] = []
    left = list(periods)
    while left and len(done) < _MOST_ROUNDS:
        takes_new_samples = (left[0].shares[offsets < ends] > 0).any()
        if left[0].steps_per_rotation or not takes_new_samples:
            break
        period = left.pop(0)
        end = _last_end(period, offsets, ends, counts_of)
        done.append(_subperiod(period, period.start, end, rounds=1))
        offsets = offsets + counts_of(done[-1], offsets)
        if end < period.end:
            rounds = -(-period.rounds * (period.end - end) // (period.end - period.start))
            left.insert(0, _subperiod(period, end, period.end, rounds))
    return done + left


def _last_end(period: Period, offsets: Ints, ends: Ints, counts_of: Counts) -> int:
    """Returns the latest step at which a period's first round can end before any source goes past its `ends`."""

    def goes_beyond(end: int) -> bool:
        """Whether a round that ends at this step would take more from a source than its appended samples."""
        reached = offsets + counts_of(_subperiod(period, period.start, end, rounds=1), offsets)
        return bool(((offsets < ends) & (ends < reached)).any())

    latest = period.round_start(1)
    if not goes_beyond(latest):
        return latest
    return period.start + max(1, bisect.bisect_left(range(period.start + 1, latest), True, key=goes_beyond))


def _subperiod(period: Period, start: int, end: int, rounds: int) -> Period:
    """Returns a period for the steps from `start` up to `end`, with their share of each source's rows."""
    used = np.flatnonzero(period.counts)
    totals = [int(period.counts.sum()) * (step - period.start) // (period.end - period.start) for step in (start, end)]
    counts = 0 * period.counts
    counts[used] = np.diff(share_out(np.array(totals), period.counts[used].tolist()), axis=0)[0]
    return replace(period, start=start, end=end, counts=counts, rounds=rounds)
