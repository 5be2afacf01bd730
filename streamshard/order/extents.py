"""Drawing an epoch's samples, and laying them out as a sequence of extents, each from one block.

Under `windows`, adjacent blocks stay together in strips, so that few of a sample's neighbours lie outside its pool.
Whole passes over one dataset shift their strips so that only one end needs more blocks, which halves the strips.
"""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, distinct, offsets_of, spans
from streamshard.order.hashing import key_of, permutations
from streamshard.order.population import Population
from streamshard.order.selection import EXTENT, Extents, Selection

_STRATA = 128
_FEWEST_BLOCKS = 256  # A partial pass comes from at least this many of a dataset's blocks, to resemble the whole.
_MIX_EXTENTS = 1 << 14


def lay_out(population: Population, key: int, shuffle: bool) -> tuple[list[Selection], Extents]:
    """Draws an epoch as order 1 does. Returns each part's selection, and the extents of all parts interleaved."""
    selections = list(population.selections)
    extents_by_part = []
    for part, portion in enumerate(population.portions):
        part_key = key_of(key, part)
        if portion.shares is None:
            extents = _equal_draws(selections[part], portion.size, part_key, shuffle)
        else:
            selections[part] = Selection(selections[part].index, portion.draw(part_key))
            extents = weighted_draws(selections[part], part_key, shuffle)
        extents["part"] = part
        extents_by_part.append(extents)
    return selections, extents_by_part[0] if len(extents_by_part) == 1 else interleave(extents_by_part, shuffle)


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


def spread_extents(key: int, selection: Selection, extents: Extents, times: int = 1) -> Ints:
    """A `spread` order for extents in stored order. Under windows, a strip of adjacent blocks stays together."""
    index = selection.index
    if index.strip_blocks == 1 or not len(extents):
        return spread(key, len(extents), times=times)
    blocks = np.arange(len(index.first_samples) - 1)[selection.stored_blocks()][extents["block"]]
    # The extents of one block go to different strips, so that they still spread over the epoch.
    copies = np.arange(len(blocks)) - np.searchsorted(blocks, blocks)
    strips = blocks // index.strip_blocks * (copies.max() + 1) + copies
    by_strip = np.argsort(strips, kind="stable")
    _, firsts, counts = np.unique(strips[by_strip], return_index=True, return_counts=True)
    order = spread(key, len(firsts), times=times)
    return by_strip[spans(firsts[order], counts[order])]


def shifted_strips(key: int, selection: Selection, times: int) -> Extents:
    """Shuffles `times` passes over windows, in strips that begin inside a block and so can be half as long.

    None of these extents may be scattered later, since the rest of its block would no longer be its complement.
    """
    index = selection.index
    blocks = np.arange(0, len(index.first_samples) - 1, index.shifted_strip_blocks).astype(np.int64)
    first_ids = index.first_samples[blocks[1:]] - index.reach[0]
    starts = distinct([0], selection.before(first_ids[first_ids < index.samples]))
    starts = starts[starts < selection.counts.sum()]
    extents = _cut(selection.extents(np.arange(len(selection.counts))), starts, scatter=False)
    firsts = np.searchsorted(offsets_of(extents["count"]), starts)
    order = spread(key, len(firsts), times=times)
    return extents[spans(firsts[order], np.diff(firsts, append=len(extents))[order])]


def _equal_draws(selection: Selection, size: int, key: int, shuffle: bool) -> Extents:
    """Draws `size` samples as whole passes over the selection, and then a partial one."""
    blocks = len(selection.counts)
    passes, rest = divmod(size, max(1, int(selection.counts.sum())))
    extents_by_pass = [
        selection.extents(spread(key_of(key, n), blocks) if shuffle else np.arange(blocks)) for n in range(passes)
    ]
    if rest:
        every = selection.extents(np.arange(blocks))
        extents_by_pass.append(partial_pass(every, spread(key_of(key, passes), blocks), rest, key, shuffle))
    return extents_by_pass[0] if len(extents_by_pass) == 1 else np.concatenate([np.zeros(0, EXTENT), *extents_by_pass])


def partial_pass(extents: Extents, order: Ints, size: int, key: int, shuffle: bool) -> Extents:
    """Takes `size` samples from the first extents in this order, so that the other blocks need not be read."""
    order = order[: max(_FEWEST_BLOCKS, int(np.searchsorted(offsets_of(extents["count"][order]), size)))]
    extents = extents[order if shuffle else np.sort(order)]
    offsets = offsets_of(extents["count"])
    surplus = np.diff((offsets * (offsets[-1] - size) + key % int(offsets[-1])) // offsets[-1])
    extents["count"] -= surplus
    extents["scattered"] |= surplus > 0
    return extents[extents["count"] > 0]


def at_most(extents: Extents, largest: int) -> Extents:
    """Cuts each extent of more than `largest` samples into equal smaller ones."""
    if extents["count"].max(initial=0) <= largest:
        return extents
    return _split(extents, -(-extents["count"].astype(np.int64) // largest))


def _split(extents: Extents, counts: Ints) -> Extents:
    """Cuts each extent into so many equal ones."""
    within = spans(np.zeros(len(counts), np.int64), counts) * np.repeat(extents["count"], counts)
    return _cut(
        extents, np.repeat(offsets_of(extents["count"])[:-1], counts) + within // np.repeat(counts, counts), True
    )


def weighted_draws(selection: Selection, key: int, shuffle: bool, largest: int = 2**31) -> Extents:
    """Lays out a selection whose ids repeat, with as many extents for a block as it is drawn times over.

    So a block's copies spread over the epoch.
    """
    extents = selection.extents(np.arange(len(selection.counts)))
    if not shuffle:
        return extents
    stored = np.diff(selection.index.first_samples)[selection.stored_blocks()]
    extents = at_most(_split(extents, np.maximum((selection.counts + stored // 2) // stored, 1)), largest)
    return extents[spread_extents(key, selection, extents)]


def interleave(extents_by_part: list[Extents], shuffle: bool) -> Extents:
    """Merges the datasets' extents so that each advances at a steady pace. A block's extents stay close."""
    cut = []
    places = []
    wanted = max(_STRATA, _MIX_EXTENTS // len(extents_by_part))
    for extents in extents_by_part:
        size = int(extents["count"].sum())
        if 0 < len(extents) < wanted:
            extents = _cut(extents, np.arange(wanted) * size // wanted, shuffle)
        cut.append(extents)
        places.append((offsets_of(extents["count"])[:-1] + extents["count"] / 2) / max(1, size))
    return np.concatenate(cut)[np.argsort(np.concatenate(places), kind="stable")]


def _cut(extents: Extents, positions: Ints, scatter: bool) -> Extents:
    """Cuts the extents at these positions. With `scatter`, those that were cut become scattered."""
    offsets = offsets_of(extents["count"])
    starts = distinct(offsets[:-1], positions)
    whole = np.searchsorted(offsets, starts, "right") - 1
    cut = extents[whole]
    cut["start"] += starts - offsets[whole]
    cut["count"] = np.diff(starts, append=offsets[-1])
    cut["scattered"] |= scatter & (cut["count"] < extents["count"][whole])
    return cut
