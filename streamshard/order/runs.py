"""Drawing an epoch's samples, and laying them in a row of runs, each from one block."""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of, permutations
from streamshard.order.population import Population
from streamshard.order.selection import RUN, Runs, Selection

_STRATA = 128
_FEWEST_BLOCKS = 256  # Part of a dataset comes from at least this many of its blocks, so that it resembles the whole.
_MIX_RUNS = 1 << 14


def lay_out(population: Population, key: int, shuffle: bool) -> tuple[list[Selection], Runs]:
    """Draws an epoch: the selection of each dataset that its runs refer to, and the runs of all in one row."""
    selections, runs_by_part = list(population.selections), []
    for part, portion in enumerate(population.portions):
        part_key = key_of(key, part)
        if portion.shares is None:
            runs = _equal_draws(selections[part], portion.size, part_key, shuffle)
        else:
            selections[part] = Selection(selections[part].index, portion.draw(part_key))
            runs = weighted_draws(selections[part], part_key, shuffle)
        runs["part"] = part
        runs_by_part.append(runs)
    return selections, runs_by_part[0] if len(runs_by_part) == 1 else interleave(runs_by_part, shuffle)


def spread(key: int, count: int, strata: int = _STRATA, times: int = 1) -> Ints:
    """A permutation in which any `strata` neighbours come from all over the range, or several such end to end.

    The range is cut into strata, and each round takes one number from each. With a plain permutation, a pool of 128
    blocks of data sorted by 100 labels would miss a quarter of the labels.
    """
    strata = max(1, min(count, strata))
    bounds = np.arange(strata + 1) * count // strata
    depth = -(-count // strata)
    picks = permutations(key_of(key, "within"), times * strata, depth).reshape(times, strata, depth) + bounds[:-1, None]
    picks[picks >= bounds[1:, None]] = -1
    rounds = picks.transpose(0, 2, 1).reshape(times * depth, strata)
    rounds = np.take_along_axis(rounds, permutations(key_of(key, "across"), times * depth, strata), axis=1)
    return np.asarray(rounds[rounds >= 0])


def _equal_draws(selection: Selection, size: int, key: int, shuffle: bool) -> Runs:
    """Whole passes over the selection, and then part of one."""
    blocks = len(selection.counts)
    passes, rest = divmod(size, max(1, int(selection.counts.sum())))
    runs_by_pass = [
        selection.runs(spread(key_of(key, n), blocks) if shuffle else np.arange(blocks)) for n in range(passes)
    ]
    if rest:
        every = selection.runs(np.arange(blocks))
        runs_by_pass.append(partial_pass(every, spread(key_of(key, passes), blocks), rest, key, shuffle))
    return runs_by_pass[0] if len(runs_by_pass) == 1 else np.concatenate([np.zeros(0, RUN), *runs_by_pass])


def partial_pass(runs: Runs, order: Ints, size: int, key: int, shuffle: bool) -> Runs:
    """`size` samples from the runs that come first in this order. Whole blocks are left out so as not to read them."""
    order = order[: max(_FEWEST_BLOCKS, int(np.searchsorted(offsets_of(runs["count"][order]), size)))]
    runs = runs[order if shuffle else np.sort(order)]
    offsets = offsets_of(runs["count"])
    surplus = np.diff((offsets * (offsets[-1] - size) + key % int(offsets[-1])) // offsets[-1])
    runs["count"] -= surplus
    runs["scattered"] |= surplus > 0
    return runs[runs["count"] > 0]


def at_most(runs: Runs, largest: int) -> Runs:
    """The same samples, with each run of more than `largest` cut into equal ones."""
    if runs["count"].max(initial=0) <= largest:
        return runs
    return _split(runs, -(-runs["count"].astype(np.int64) // largest))


def _split(runs: Runs, parts: Ints) -> Runs:
    """Cuts each run into so many equal parts."""
    within = spans(np.zeros(len(parts), np.int64), parts) * np.repeat(runs["count"], parts)
    return _cut(runs, np.repeat(offsets_of(runs["count"])[:-1], parts) + within // np.repeat(parts, parts), True)


def weighted_draws(selection: Selection, key: int, shuffle: bool, largest: int = 2**31) -> Runs:
    """A block that is drawn several times over becomes as many runs, so that its copies spread over the epoch."""
    runs = selection.runs(np.arange(len(selection.counts)))
    if not shuffle:
        return runs
    stored = np.diff(selection.index.first_samples)[selection.stored_blocks()]
    runs = at_most(_split(runs, np.maximum((selection.counts + stored // 2) // stored, 1)), largest)
    return runs[spread(key, len(runs))]


def interleave(runs_by_part: list[Runs], shuffle: bool) -> Runs:
    """Merges the datasets' runs so that each advances at a steady pace. A block's pieces stay close together."""
    pieces, places = [], []
    wanted = max(_STRATA, _MIX_RUNS // len(runs_by_part))
    for runs in runs_by_part:
        size = int(runs["count"].sum())
        if 0 < len(runs) < wanted:
            runs = _cut(runs, np.arange(wanted) * size // wanted, shuffle)
        pieces.append(runs)
        places.append((offsets_of(runs["count"])[:-1] + runs["count"] / 2) / max(1, size))
    return np.concatenate(pieces)[np.argsort(np.concatenate(places), kind="stable")]


def _cut(runs: Runs, positions: Ints, scatter: bool) -> Runs:
    """The same samples, with a run also starting at each of these positions."""
    offsets = offsets_of(runs["count"])
    starts = np.union1d(offsets[:-1], positions)
    whole = np.searchsorted(offsets, starts, "right") - 1
    pieces = runs[whole]
    pieces["start"] += starts - offsets[whole]
    pieces["count"] = np.diff(starts, append=offsets[-1])
    pieces["scattered"] |= scatter & (pieces["count"] < runs["count"][whole])
    return pieces
