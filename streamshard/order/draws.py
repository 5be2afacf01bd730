"""Drawing an epoch under order 2, whose tape stays even however much samples differ in size or in their draws.

A block that is drawn several times becomes as many extents, so its copies spread over the epoch. A mix interleaves its
datasets' extents at a steady pace, and by tokens it draws until each share is reached, which fixes `len()`. If bucketed
data is stored by length, blocks of like length travel in clusters, so that a batch draws on several.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.by_length import BATCH_COST, costs, wide_classes
from streamshard.order.extents import (
    at_most,
    interleave,
    partial_pass,
    shifted_strips,
    spread,
    spread_extents,
    weighted_draws,
)
from streamshard.order.footprint import drawn_bytes, is_stored_by_length
from streamshard.order.geometry import BOOKKEEPING, SMALLEST_DEFAULT_BUFFER
from streamshard.order.hashing import key_of, permutation
from streamshard.order.population import Population
from streamshard.order.portions import Portion
from streamshard.order.selection import Extents, Selection
from streamshard.order.settings import Layout, Measure, Settings
from streamshard.order.tape import ExtentTape

CLUSTERS = 16  # In a pool of data that is stored by length.
_CLUSTER_BLOCKS = 24
_LARGEST_EXTENT = 8  # Times the samples of a usual extent. Cutting extents to this reads at most an eighth more.
_MOST_EXTENTS = 1 << 19  # Beyond this many, the neighbouring blocks of a repeated dataset count as one...
_JOINED_BYTES = 4 << 20  # ...of up to this size.


@dataclass(frozen=True)
class _Rules:
    """How one part is drawn. An extent has at most `largest` samples, and a cluster has `cluster` blocks."""

    key: int
    shuffle: bool
    largest: int
    cluster: int


def draw_tape(population: Population, settings: Settings, layout: Layout, key: int) -> ExtentTape:
    """Draws each dataset's samples as extents, and interleaves those into one tape."""
    pairs = list(zip(population.selections, population.portions, strict=True))
    total = sum(population.each(lambda pair: drawn_bytes(*pair), pairs))
    item_bytes = total // max(1, population.size) + BOOKKEEPING
    # One block of tiny samples among blocks of huge ones would fill pools by itself. To packing they weigh the same.
    block_bytes = max((one.index.block_bytes for one, portion in pairs if portion.size), default=0)
    largest = _LARGEST_EXTENT * max(1, block_bytes // item_bytes) if settings.shuffle and not settings.pack else 2**31
    pool_blocks = (layout.buffer_size or SMALLEST_DEFAULT_BUFFER) // max(1, block_bytes)
    cluster = min(_CLUSTER_BLOCKS, pool_blocks // CLUSTERS) * (settings.bucket and settings.shuffle)
    measure = layout.budget

    def draw(part: int) -> tuple[Selection, Extents, int, int, int]:
        """Draws one part. Returns its selection, extents, cluster size, quota, and cost beyond the quota."""
        selection, portion = pairs[part]
        may_cluster = cluster > 1 and portion.shares is None and selection.index.strip_blocks == 1
        clustered = cluster if may_cluster and is_stored_by_length(selection) else 0
        rules = _Rules(key_of(key, part), settings.shuffle, largest, clustered)
        quota = _quota(selection, portion, settings, measure)
        cost = 0
        is_whole = len(pairs) == 1 and portion.shares is None and portion.size and portion.size % portion.count == 0
        if quota is None and is_whole and settings.shuffle and selection.index.strip_blocks > 1:
            extents = shifted_strips(rules.key, selection, portion.size // portion.count)
        elif quota is None:
            selection, extents = _draw(selection, portion, rules)
        else:
            selection, extents, cost = _draw_up_to(quota, measure, selection, portion, rules, key)
        extents["part"] = part
        return selection, extents, clustered, quota or 0, cost - (quota or 0)

    selections, by_part, clusters, quotas, excess = zip(*population.each(draw, range(len(pairs))), strict=True)
    extents = by_part[0] if len(pairs) == 1 else interleave(list(by_part), settings.shuffle)
    tape = ExtentTape(population, selections, extents, key, item_bytes)
    tape.planned_size = population.size
    tape.cluster = max(clusters)
    if measure and any(quotas):
        # A dataset with no quota costs the same in every epoch.
        # One with a quota below the cost of a batch may exceed it, since it still gives a sample.
        small = sum(BATCH_COST for quota in quotas if 0 < quota < BATCH_COST)
        tape.planned_cost = int(tape.running_costs(measure).costs[-1]) - sum(excess) + small
    else:
        tape.shorten_last_samples([0 if settings.packs_whole(part) else tokens for part, tokens in enumerate(excess)])
    return tape


def _draw(selection: Selection, portion: Portion, rules: _Rules) -> tuple[Selection, Extents]:
    """Draws a portion's samples for one epoch. Returns them as extents, with the selection that those refer to."""
    if portion.shares is not None:
        selection = Selection(selection.index, portion.draw_in_chunks(rules.key))
        return selection, weighted_draws(selection, rules.key, rules.shuffle, rules.largest)
    passes, rest = divmod(portion.size, max(1, portion.count))
    together = min(passes * len(selection.counts) // _MOST_EXTENTS + 1, _JOINED_BYTES // selection.index.block_bytes)
    if selection.index.strip_blocks > 1:
        together = 1
    if passes > _LARGEST_EXTENT and together > 1:
        selection = selection.joined(together)
    extents = selection.extents(np.arange(len(selection.counts)))
    if rules.cluster:
        return selection, _in_clusters(selection, passes, rest, rules)
    if passes <= _LARGEST_EXTENT or together <= 1:
        extents = at_most(extents, rules.largest)
    if rules.shuffle:
        order = spread_extents(rules.key, selection, extents, passes)
    else:
        order = np.tile(np.arange(len(extents)), passes)
    if not rest:
        return selection, extents.take(order)
    last_order = spread_extents(key_of(rules.key, "rest"), selection, extents)
    last = partial_pass(extents, last_order, rest, rules.key, rules.shuffle)
    return selection, np.concatenate([extents.take(order), last])


def _in_clusters(selection: Selection, passes: int, rest: int, rules: _Rules) -> Extents:
    """Draws so many passes and `rest` more samples, with blocks of like length in clusters.

    This is for data that is stored by length, so that a bucketed batch draws on several blocks.
    """
    extents = selection.extents(np.arange(len(selection.counts)))
    by_pass = []
    classes = wide_classes(selection.mean_lengths())
    count = len(extents)
    bounds = np.linspace(0, count, -(-count // rules.cluster) + 1).astype(np.int64)
    for number in range(passes + bool(rest)):
        key = key_of(rules.key, number)
        shuffled = permutation(key, count)
        clusters = spread(key, len(bounds) - 1, strata=CLUSTERS)
        by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
        order = by_class[spans(bounds[clusters], np.diff(bounds)[clusters])]
        by_pass.append(extents[order] if number < passes else partial_pass(extents, order, rest, key, True))
    return np.concatenate([extents[:0], *by_pass])


def _quota(selection: Selection, portion: Portion, settings: Settings, measure: Measure) -> int | None:
    """Returns the cost that a portion of a mix by tokens has in every epoch, or None if its size is fixed instead."""
    if (
        portion.tokens is None
        or not (portion.size or (settings.pack and portion.count))
        or not (settings.pack or (measure and measure.bounds_lengths))
    ):
        return None
    if measure is None:
        return portion.tokens
    if portion.shares is None:
        whole = portion.size % portion.count == 0
        return None if whole else int(selection.costs(measure).sums.sum()) * portion.size // portion.count
    expected = costs(selection.index.sizes(portion.candidates, measure), measure) * portion.expected
    return round(float(np.cumsum(expected)[-1]))


def _draw_up_to(
    quota: int, measure: Measure, selection: Selection, portion: Portion, rules: _Rules, key: int
) -> tuple[Selection, Extents, int]:
    """Draws samples until they cost the quota. Returns the selection, the extents and their exact cost.

    Tokens end with the sample that reaches the quota, since it can be cut. Any other cost ends before that one.
    """
    more = 0
    while True:
        drawn, extents = _draw(selection, portion.resized(portion.size + more), rules)
        # Interleaving scatters the extents that it cuts, which would change the samples that were counted in the last.
        extents["scattered"] |= rules.shuffle
        totals = offsets_of(drawn.costs_of(extents, key, measure))
        if totals[-1] >= quota:
            break
        more = 2 * more + 1 + portion.size * (quota - int(totals[-1])) // quota
    # Samples without tokens stay, so that a whole pass is whole.
    extents = extents[: len(extents) if totals[-1] == quota else np.searchsorted(totals, quota)].copy()
    if totals[len(extents)] == quota:
        return drawn, extents, quota
    inside: Ints = totals[len(extents) - 1] + offsets_of(
        costs(drawn.index.sizes(drawn.ids(extents[-1:], key), measure), measure)
    )
    kept = int(np.searchsorted(inside, quota) if measure is None else np.searchsorted(inside, quota, "right") - 1)
    extents["count"][-1] = kept = max(kept, int(len(extents) == 1))
    return drawn, extents[extents["count"] > 0], int(inside[kept])
