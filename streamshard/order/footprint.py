"""What a view's samples are like, judged from the manifest and from the lengths in a few blocks."""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.geometry import LARGE_SAMPLE
from streamshard.order.portions import ONCE, Portion
from streamshard.order.selection import Selection

_SAMPLES_MEASURED = 64
_BLOCKS_MEASURED = 16
_FEW_BLOCKS = 256  # So few share one pool, or nearly.
_FEW_SAMPLES = 32  # With no more in a block, a batch draws on several blocks anyway.


def evenly(chosen: int, among: int) -> Ints:
    """Picks `chosen` evenly spaced numbers from `range(among)`."""
    return (2 * np.arange(chosen) + 1) * among // (2 * chosen)


def drawn_bytes(selection: Selection, portion: Portion) -> int:
    """Estimates the memory that all of an epoch's draws from a portion would take."""
    index = selection.index
    own = _own_bytes(selection, portion)
    if len(index.reach) == 1 or not portion.size:
        return own
    # Windows share their neighbours, so they hold at most their blocks, and the samples beyond the ends of each strip.
    in_blocks = int(index.block_sizes()[selection.stored_blocks()].sum()) * portion.size // portion.count
    beyond = (index.reach[-1] - index.reach[0]) * (len(index.first_samples) - 1)
    in_strips = int(index.shifted_strip_blocks * index.samples)
    return min(own * len(index.reach), max(own, in_blocks) * (in_strips + beyond) // in_strips)


def _own_bytes(selection: Selection, portion: Portion) -> int:
    """Estimates the bytes of an epoch's draws from a portion, without the neighbours in their windows."""
    index = selection.index
    if not portion.size or (portion.ids is None and portion.shares is None):
        return index.raw_bytes * portion.size // max(1, index.samples)
    blocks = selection.stored_blocks()
    sizes = index.block_sizes()[blocks]
    stored = np.diff(index.first_samples)[blocks]
    if portion.shares is None:
        draws = selection.counts * (portion.size / portion.count)
        places = evenly(_SAMPLES_MEASURED, portion.count)
    else:
        draws = np.add.reduceat(portion.shares, offsets_of(selection.counts)[:-1]) / ONCE
        places = _evenly_by_share(portion.shares, offsets_of(selection.counts))
    if index.raw_bytes >= LARGE_SAMPLE * index.samples:
        # Large samples stay in their blocks, so a pool holds all of any block that it draws on.
        visits = portion.size / portion.count if portion.shares is None else np.minimum(draws, 1)
        return int((sizes * np.maximum(visits, draws / stored)).astype(np.int64).sum())
    # A view may favour some blocks, or within its blocks the longer samples.
    ids = portion.ids_at(places)
    homes = np.searchsorted(index.first_samples, ids, "right") - 1
    by_length = index.block_sizes()[homes] * (index.lengths(ids) / np.maximum(index.length_sums[homes], 1))
    by_block = int((sizes * draws / stored).astype(np.int64).sum())
    return max(by_block, int(by_length.astype(np.int64).sum()) * portion.size // _SAMPLES_MEASURED)


def _evenly_by_share(shares: Ints, block_starts: Ints) -> Ints:
    """Picks a few candidates to measure, spaced evenly by how often they are drawn. Returns their places."""
    before = offsets_of(np.add.reduceat(shares, block_starts[:-1]))
    middles = (2 * np.arange(_SAMPLES_MEASURED) + 1) * (before[-1] // (2 * _SAMPLES_MEASURED))
    blocks = np.searchsorted(before, middles, "right") - 1
    each = zip(block_starts[blocks], block_starts[blocks + 1], middles - before[blocks], strict=True)
    return np.array([start + np.searchsorted(np.cumsum(shares[start:end]), rest, "right") for start, end, rest in each])


def is_stored_by_length(selection: Selection) -> bool:
    """Whether lengths differ between blocks but hardly within them, so that bucketing would undo the shuffle."""
    blocks = len(selection.counts)
    if blocks < _FEW_BLOCKS or selection.counts.sum() < _FEW_SAMPLES * blocks:
        return False
    means = np.sort(selection.mean_lengths()[:: blocks // _FEW_BLOCKS])
    if 10 * means[len(means) * 9 // 10] <= 13 * means[len(means) // 10]:
        return False
    extents = selection.extents(evenly(_BLOCKS_MEASURED, blocks))
    lengths = np.split(selection.index.lengths(selection.ids(extents, 0)), np.cumsum(extents["count"])[:-1])
    quartiles = np.array([np.sort(own)[[len(own) // 4, len(own) * 3 // 4]] for own in lengths])
    return bool(2 * (10 * quartiles[:, 1] <= 11 * quartiles[:, 0]).sum() > _BLOCKS_MEASURED)
