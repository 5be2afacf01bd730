"""The rules in which versions of the order may differ. Everything else in this folder is common to all of them.

Stored cursors depend on every rule here, so none may change. A new version is a new subclass.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.draws import CLUSTERS, draw_tape
from streamshard.order.extents import lay_out, spread
from streamshard.order.geometry import BOOKKEEPING, GOOD_BATCHES, Geometry, Needs, PoolPlace, choose_geometry
from streamshard.order.hashing import hashes, key_of, permutation
from streamshard.order.large_blocks import check_buffer
from streamshard.order.population import Population
from streamshard.order.settings import Layout, Settings
from streamshard.order.tape import ExtentTape, Tape

_STRETCH_SAMPLES = 4096  # Enough to find a sample for nearly every gap in a row, and few beside a pool.
_STRETCH_ROWS = 64  # The fewest in a stretch.
_FEWEST_LONG_ROWS = 16
_STRETCH_TOKENS = 2 << 20
_STRETCH_BYTES = 4 << 20
_BATCHES_A_SPARE = 32
_MOST_BLOCKS_FOR_A_BATCH = 512
_MANY_ROWS = 64
_FEWEST_STRIPS = 64
_EIGHTHS = np.array([0, 4, 2, 6, 1, 5, 3, 7])  # Any 2 neighbours are from both halves, and any 4 from all quarters.


class OrderRules:
    """Order 2, which every new run has. It mixes well and keeps within its buffer on any shape of data."""

    shuffles_rows = True  # Whether a packed stretch's rows are shuffled before pools are cut.

    def tape(self, population: Population, settings: Settings, layout: Layout, key: int) -> Tape:
        """Draws an epoch's samples and lays them out as a tape. `layout` is the one with which the epoch began."""
        return draw_tape(population, settings, layout, key)

    def stretches(self, samples: Tape, rows: int) -> int:
        """Into how many stretches a tape is cut, to be packed into this many rows."""
        by_size = min(_small_stretches(samples), rows // _FEWEST_LONG_ROWS)
        return max(_usual_stretches(samples, rows), by_size)

    def whole_stretches(self, samples: Tape) -> Ints:
        """The positions at which a tape is cut into stretches under `pack_whole`."""
        count = max(1, samples.size // _STRETCH_SAMPLES, _small_stretches(samples))
        tokens = samples.running_costs(None)
        tokens_before = np.arange(1, count) * (int(tokens.costs[-1]) // count)
        inner = tokens.positions[np.searchsorted(tokens.costs, tokens_before)]
        return np.array([0, *np.unique(inner[(inner > 0) & (inner < samples.size)]), samples.size])

    def geometry(self, tape: Tape, settings: Settings, layout: Layout, steps: int, spare: int) -> Geometry:
        """Chooses the teams, lanes and pools for about this many steps. Each pool needs `spare` extra batches."""
        # A late leg's samples are spread thinly over their blocks. Its pools are sized by the blocks, and make do with
        # fewer batches, so that its first batch comes as soon as an early one.
        total = int(tape.planned_size * tape.item_bytes * tape.thinning)
        needs = self.needs(tape, settings, layout, spare)
        block_bytes = tape.population.block_bytes
        geometry = choose_geometry(settings, layout, needs, total_bytes=total, block_bytes=block_bytes, steps=steps)
        if settings.shuffle:
            check_buffer(tape.population, geometry.buffer_size, total)
        return replace(geometry, in_strips=_strip_blocks(tape) > 1)

    def needs(self, tape: Tape, settings: Settings, layout: Layout, spare: int) -> Needs:
        """The batches and blocks that a good pool of this tape has."""
        batches = int(max(GOOD_BATCHES * settings.bucket, _BATCHES_A_SPARE * spare) / max(1, tape.thinning))
        rows = 0 if settings.bucket or layout.budget or settings.pack else max(layout.batch_sizes)
        own_blocks = max(min(2 * rows, _MOST_BLOCKS_FOR_A_BATCH), 2 * CLUSTERS * tape.cluster) * settings.shuffle
        if (strip := _strip_blocks(tape)) > 1:  # A strip mixes no better than one block.
            own_blocks = strip * max(own_blocks, _FEWEST_STRIPS * settings.shuffle)
        return Needs(max(1, spare), batches, CLUSTERS * tape.cluster, own_blocks)

    def shuffle_pool(self, size: int, settings: Settings, layout: Layout, geometry: Geometry, key: int) -> Ints:
        """Returns the shuffled order of a pool's items, before any sorting by length."""
        rows = max(layout.batch_sizes)
        few_rows = rows < _MANY_ROWS and not geometry.in_strips
        if geometry.pools == 1 or settings.bucket or layout.budget or settings.pack or few_rows:
            return permutation(key, size)
        # Each batch takes its samples from all over the pool, and so from as many blocks as it can.
        return spread(key, size, strata=rows)

    def deal(self, pool: PoolPlace, settings: Settings, layout: Layout, key: int) -> Ints:
        """Which step and rank gets each of a pool's sorted batches, as positions in a table of steps by ranks.

        Every 2, 4 or 8 consecutive steps span the quantiles of length evenly, for those who accumulate gradients.
        """
        steps = np.array(pool.steps, np.int64)
        shifted = steps
        if pool.geometry.lanes > 1:
            # A lane has every few steps. Without this shift, its pool would be asked for only some of the quantiles.
            shifted = steps + steps // (8 * max(1, pool.plan_steps // pool.geometry.pools_per_team // GOOD_BATCHES))
        eighths = _EIGHTHS[shifted % 8] ^ key % 8
        by_step = eighths << 29 | (hashes(key_of(key, "steps"), steps) >> np.uint64(35)).astype(np.int64)
        mixed = (layout.step_lengths or layout.default_step_lengths(settings.bucket)) == "mixed"
        by_rank = mixed * (np.array(pool.ranks) << 32) // layout.virtual_ranks
        quantiles = (by_step[:, None] + by_rank) % 2**32
        return np.argsort(quantiles.ravel(), kind="stable")

    def unseen_order(self, ids: Ints, places: Ints) -> Ints:
        """The order of a pool's unseen items on the next leg's tape. `places` are their positions on this one."""
        return np.asarray(ids[np.argsort(places)])


class Order1(OrderRules):
    """Where the first release's order differs. It is here so that its stored cursors go on exactly."""

    shuffles_rows = False

    def tape(self, population: Population, settings: Settings, layout: Layout, key: int) -> Tape:
        selections, extents = lay_out(population, key, settings.shuffle)
        return ExtentTape(population, selections, extents, key, population.sample_bytes + BOOKKEEPING)

    def stretches(self, samples: Tape, rows: int) -> int:
        return _usual_stretches(samples, rows)

    def whole_stretches(self, samples: Tape) -> Ints:
        count = max(1, samples.size // _STRETCH_SAMPLES)
        return np.arange(count + 1) * samples.size // count

    def geometry(self, tape: Tape, settings: Settings, layout: Layout, steps: int, spare: int) -> Geometry:
        total = tape.size * tape.item_bytes
        needs = Needs(max(1, spare), GOOD_BATCHES * settings.bucket)
        block_bytes = tape.population.block_bytes
        return choose_geometry(settings, layout, needs, total_bytes=total, block_bytes=block_bytes, steps=steps)

    def shuffle_pool(self, size: int, settings: Settings, layout: Layout, geometry: Geometry, key: int) -> Ints:
        return permutation(key, size)

    def deal(self, pool: PoolPlace, settings: Settings, layout: Layout, key: int) -> Ints:
        """Shuffles a pool's steps, and gives the ranks of each step neighbouring batches."""
        # The key leaves out the team, so that in a step all ranks hold the same quantile of length.
        order = permutation(key_of(key, "steps", pool.number % pool.geometry.pools_per_team), len(pool.steps))
        ranks = len(pool.ranks)
        return np.asarray((order[:, None] * ranks + np.arange(ranks)).ravel())

    def unseen_order(self, ids: Ints, places: Ints) -> Ints:
        return np.sort(ids)


def _strip_blocks(tape: Tape) -> int:
    """The most adjacent blocks that stay together on a tape."""
    return max(index.strip_blocks for index in tape.population.indexes)


def _usual_stretches(samples: Tape, rows: int) -> int:
    """Counts the stretches of a tape if each has enough samples and rows to pack well."""
    return max(1, min(samples.size // _STRETCH_SAMPLES, rows // _STRETCH_ROWS))


def _small_stretches(samples: Tape) -> int:
    """How many stretches it takes for each to be small beside a pool, however long its samples are."""
    tokens = int(samples.running_costs(None).costs[-1])
    return max(tokens // _STRETCH_TOKENS, samples.size * samples.population.sample_bytes // _STRETCH_BYTES)


RULES = {1: Order1(), 2: OrderRules()}
