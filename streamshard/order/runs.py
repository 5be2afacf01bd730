"""Drawing an epoch's samples, and laying them in a row of runs, each from one block."""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of, permutations
from streamshard.order.members import RUN, Members, Runs
from streamshard.order.population import Population

_STRATA = 128
_FEWEST_BLOCKS = 256  # Part of a dataset comes from at least this many of its blocks, so that it resembles the whole.
_MIX_RUNS = 1 << 14


def lay_out(population: Population, key: int, shuffle: bool) -> tuple[list[Members], Runs]:
    """What each dataset's runs refer to, and the runs of all of them."""
    members, rows = list(population.members), []
    for part, portion in enumerate(population.portions):
        own = key_of(key, part)
        if portion.shares is None:
            runs = _equal_draws(members[part], portion.size, own, shuffle)
        else:
            members[part] = Members(members[part].index, portion.draw(own))
            runs = _weighted_draws(members[part], own, shuffle)
        runs["part"] = part
        rows.append(runs)
    return members, rows[0] if len(rows) == 1 else _interleave(rows, shuffle)


def spread(key: int, count: int) -> Ints:
    """A permutation in which any 128 neighbours come from all over the range.

    The range is cut into 128 strata, and each round takes one number from each. With a plain permutation, a pool of
    128 blocks of data sorted by 100 labels would miss a quarter of the labels.
    """
    strata = max(1, min(count, _STRATA))
    bounds = np.arange(strata + 1) * count // strata
    depth = -(-count // strata)
    picks = permutations(key_of(key, "within"), strata, depth) + bounds[:-1, None]
    picks[picks >= bounds[1:, None]] = -1
    rounds = np.take_along_axis(picks.T, permutations(key_of(key, "across"), depth, strata), axis=1)
    return np.asarray(rounds[rounds >= 0])


def _equal_draws(members: Members, size: int, key: int, shuffle: bool) -> Runs:
    """Whole passes over the members, and then part of one, which leaves out whole blocks so as not to read them."""
    groups = len(members.counts)
    passes, rest = divmod(size, max(1, int(members.counts.sum())))
    rows = [members.runs(spread(key_of(key, n), groups) if shuffle else np.arange(groups)) for n in range(passes)]
    if rest:
        order = spread(key_of(key, passes), groups)
        order = order[: max(_FEWEST_BLOCKS, int(np.searchsorted(offsets_of(members.counts[order]), rest)))]
        runs = members.runs(order if shuffle else np.sort(order))
        before = offsets_of(runs["count"])
        surplus = np.diff((before * (before[-1] - rest) + key % int(before[-1])) // before[-1])
        runs["count"] -= surplus
        runs["scattered"] = surplus > 0
        rows.append(runs[runs["count"] > 0])
    return rows[0] if len(rows) == 1 else np.concatenate([np.zeros(0, RUN), *rows])


def _weighted_draws(members: Members, key: int, shuffle: bool) -> Runs:
    """A block that is drawn several times over becomes as many runs, so that its copies spread over the epoch."""
    runs = members.runs(np.arange(len(members.counts)))
    if not shuffle:
        return runs
    stored = members.block_sizes()
    copies = np.maximum((members.counts + stored // 2) // stored, 1)
    within = spans(np.zeros(len(copies), np.int64), copies) * np.repeat(members.counts, copies)
    runs = _cut(runs, np.repeat(offsets_of(members.counts)[:-1], copies) + within // np.repeat(copies, copies), True)
    return runs[spread(key, len(runs))]


def _interleave(rows: list[Runs], shuffle: bool) -> Runs:
    """Merges the rows so that each advances at its own steady pace. The pieces of a block stay close together."""
    pieces, places = [], []
    wanted = max(_STRATA, _MIX_RUNS // len(rows))
    for runs in rows:
        size = int(runs["count"].sum())
        if 0 < len(runs) < wanted:
            runs = _cut(runs, np.arange(wanted) * size // wanted, shuffle)
        pieces.append(runs)
        places.append((offsets_of(runs["count"])[:-1] + runs["count"] / 2) / max(1, size))
    return np.concatenate(pieces)[np.argsort(np.concatenate(places), kind="stable")]


def _cut(runs: Runs, positions: Ints, scatter: bool) -> Runs:
    """The same samples, with a run also starting at each of these positions."""
    before = offsets_of(runs["count"])
    starts = np.union1d(before[:-1], positions)
    whole = np.searchsorted(before, starts, "right") - 1
    pieces = runs[whole]
    pieces["start"] += starts - before[whole]
    pieces["count"] = np.diff(starts, append=before[-1])
    pieces["scattered"] |= scatter & (pieces["count"] < runs["count"][whole])
    return pieces
