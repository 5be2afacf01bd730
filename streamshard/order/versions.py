"""The rules in which versions of the order may differ. Everything else in this folder is common to all of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.geometry import BOOKKEEPING, Geometry, choose_geometry
from streamshard.order.hashing import key_of, permutation
from streamshard.order.population import Population
from streamshard.order.runs import lay_out
from streamshard.order.settings import Layout, Settings
from streamshard.order.tape import RunTape, Tape

if TYPE_CHECKING:
    from streamshard.order.plan import Plan

STRETCH_SAMPLES = 4096  # Enough to find a sample for nearly every gap in a row, and few beside a pool.
STRETCH_ROWS = 64  # The fewest in a stretch.


class OrderRules:
    """Order 1. Stored cursors depend on every one of these rules, so none of them may ever change."""

    def tape(self, population: Population, settings: Settings, layout: Layout, key: int) -> Tape:
        """Draws an epoch's samples and lays them in a row. `layout` is the one with which the epoch began."""
        selections, runs = lay_out(population, key, settings.shuffle)
        return RunTape(population, selections, runs, key, population.sample_bytes + BOOKKEEPING)

    def stretches(self, samples: Tape, rows: int) -> int:
        """Into how many stretches a tape is cut, to be packed into this many rows."""
        return max(1, min(samples.size // STRETCH_SAMPLES, rows // STRETCH_ROWS))

    def whole_stretches(self, samples: Tape) -> Ints:
        """The positions at which a tape is cut into stretches under `pack_whole`."""
        count = max(1, samples.size // STRETCH_SAMPLES)
        return np.arange(count + 1) * samples.size // count

    def geometry(self, tape: Tape, settings: Settings, layout: Layout, steps: int, spare: int) -> Geometry:
        """The pools for about this many steps, if each pool needs `spare` batches beyond what its samples fill."""
        sizes = {"total_bytes": tape.size * tape.item_bytes, "block_bytes": tape.population.block_bytes}
        return choose_geometry(settings, layout, **sizes, steps=steps, fewest_steps=max(1, spare))

    def shuffle_pool(self, plan: Plan, size: int, key: int) -> Ints:
        """The order of a pool's items, before any sorting by length."""
        return permutation(key, size)

    def deal(self, plan: Plan, pool: int, key: int) -> Ints:
        """Which step and rank gets each of a pool's sorted batches, as positions in a table of steps by ranks."""
        steps, ranks = len(plan.steps_of(pool)), len(plan.ranks_of(pool))
        # The key leaves out the team, so that in a step all ranks hold the same quantile of length.
        order = permutation(key_of(key, "steps", pool % plan.geometry.pools_per_team), steps)
        return np.asarray((order[:, None] * ranks + np.arange(ranks)).ravel())

    def leftover(self, ids: Ints, places: Ints) -> Ints:
        """The order of a pool's unseen items on the next leg's tape. `places` are their positions on this one."""
        return np.sort(ids)

    def leftover_bytes(self, plan: Plan, size: int, in_their_pools: int) -> int:
        """The memory to reckon for each of `size` unseen items, whose pools held so many items in all."""
        return plan.tape.item_bytes
