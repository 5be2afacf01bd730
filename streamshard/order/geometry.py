"""The shape of a plan: its steps, the size of each batch, its pools, and the ranks that share them.

A last step that would leave a rank empty borrows from the step before, and filler is the last resort. A good pool has
128 blocks, to mix labels, and 256 batches when bucketing, to find like lengths. A lane's pools are neighbours, so a
block that is cut is read once. With little data there are fewer lanes, and then ranks share pools. Without shuffling,
each rank has one contiguous share.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.settings import Layout, Settings

MAX_LANES = 8
SMALLEST_DEFAULT_BUFFER = 256 << 20
LARGEST_DEFAULT_BUFFER = 2 << 30
BOOKKEEPING = 96  # Bytes that a pool needs for each sample besides the sample itself.
GOOD_BLOCKS = 128  # Enough to mix data that is sorted by label.
LARGE_SAMPLE = 16 << 10  # Bytes. Samples of this size stay in their blocks until their batch is made.
FEWEST_BLOCKS = GOOD_BLOCKS // 2  # These will do where blocks are large.
GOOD_BATCHES = 256  # Enough to find samples of like length.


@dataclass(frozen=True, eq=False)
class Schedule:
    """The size of every batch, in the unit of its policy. Only the last two steps may be short."""

    steps: int
    sizes: Ints  # For each rank, in a full step.
    ending: Ints  # [2, ranks], in the last two steps. A 0 is filler, or no batch at all if the tail is "uneven".
    dropped: int

    def sizes_at(self, steps: Ints, ranks: slice) -> Ints:
        """The size of each batch, as a table of these steps by these ranks."""
        table = np.vstack([self.sizes[ranks], self.ending[:, ranks]])
        return np.asarray(table[np.maximum(steps - (self.steps - 3), 0)])


@dataclass(frozen=True)
class Geometry:
    """Ranks form `teams`. The ranks of a team share `lanes` lanes, each of which goes through `depth` pools."""

    teams: int
    lanes: int
    depth: int
    buffer_size: int
    in_strips: bool = False  # Whether a pool consists of strips of adjacent blocks, as under windows.

    @property
    def pools_per_team(self) -> int:
        return self.lanes * self.depth

    @property
    def pools(self) -> int:
        return self.teams * self.pools_per_team


@dataclass(frozen=True)
class PoolPlace:
    """Where a pool lies in a plan of `plan_steps` steps: it has the batches of these `steps` for these `ranks`."""

    number: int
    steps: range
    ranks: range
    geometry: Geometry
    plan_steps: int


@dataclass(frozen=True)
class Needs:
    """What a pool should have besides enough blocks to mix labels, as far as the data and the buffer allow."""

    fewest_steps: int  # To be worth cutting at all.
    batches: int
    blocks: int = 0
    own_blocks: int = 0  # These are not worth sharing a pool between ranks for, which makes each read more.
    lanes: int = MAX_LANES


def make_schedule(total: int, sizes: Ints, tail: str) -> Schedule:
    """Works out the steps and batch sizes for `total` units, if the ranks take these `sizes` in a full step."""
    steps, rest = divmod(total, int(sizes.sum()))
    if not rest or tail == "drop":
        return Schedule(steps, sizes, np.stack([sizes, sizes]), rest)
    # Rather than leave a rank empty, take samples from the step before.
    borrowed = min(max(0, len(sizes) - rest), int(sizes.sum()) - len(sizes)) if steps and tail == "even" else 0
    ending = [_share(int(sizes.sum()) - borrowed, sizes), _share(rest + borrowed, sizes)]
    return Schedule(steps + 1, sizes, np.stack(ending), 0)


def _share(total: int, sizes: Ints) -> Ints:
    """Divides a short step among the ranks: one unit each while they last, then in proportion to their room."""
    if total <= len(sizes):
        return (np.arange(len(sizes)) < total).astype(np.int64)
    room = np.cumsum(sizes - 1)
    return np.asarray(1 + np.diff(-(-room * (total - len(sizes)) // room[-1]), prepend=0))


def choose_geometry(
    settings: Settings, layout: Layout, needs: Needs, *, total_bytes: int, block_bytes: int, steps: int
) -> Geometry:
    """Chooses the teams, lanes and pools that suit the data and fit the buffer. `steps` is at most the real count."""
    ranks = layout.virtual_ranks
    batch_bytes = total_bytes // max(1, steps * ranks)
    # Half as many blocks will do where they are large, and memory is dearer than the last bit of mixing.
    mixing = min(GOOD_BLOCKS * block_bytes, max(FEWEST_BLOCKS * block_bytes, SMALLEST_DEFAULT_BUFFER // MAX_LANES))
    good = max(1, max(mixing, needs.blocks * block_bytes) * settings.shuffle, needs.batches * batch_bytes)
    best = max(good, needs.own_blocks * block_bytes)
    fewest_steps = needs.fewest_steps
    buffer = layout.buffer_size or min(
        max(MAX_LANES // 2 * good, best, SMALLEST_DEFAULT_BUFFER), LARGEST_DEFAULT_BUFFER
    )
    buffer = max(buffer, block_bytes)  # A block is decoded whole, however small the buffer.
    pool = min(buffer, max(good, buffer // MAX_LANES))

    teams = min(max(1, total_bytes // pool), ranks) if settings.shuffle else ranks
    share = total_bytes * -(-ranks // teams) // ranks
    depth = -(-share // (buffer if settings.shuffle else pool))
    depth = max(1, min(depth, steps // fewest_steps))
    lanes = needs.lanes if settings.shuffle else 1
    while lanes > 1 and (4 * share < 3 * best * lanes * depth or steps < lanes * depth * fewest_steps):
        lanes //= 2
    if total_bytes <= pool:
        lanes = 1
    return Geometry(teams, lanes, depth, buffer)
