"""How many steps there are, and how much each rank gets in each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints


@dataclass(frozen=True, eq=False)
class Schedule:
    """The size of every batch, in the unit of its policy. Only the last two steps may be short."""

    steps: int
    sizes: Ints  # For each rank, in a full step.
    ending: Ints  # [2, ranks], in the last two steps. A 0 is filler, or no batch at all if the tail is "uneven".
    dropped: int

    def sizes_at(self, steps: Ints, ranks: slice) -> Ints:
        """The size of each batch, as a table of these steps by these ranks."""
        rows = np.vstack([self.sizes[ranks], self.ending[:, ranks]])
        return np.asarray(rows[np.maximum(steps - (self.steps - 3), 0)])


def make_schedule(total: int, sizes: Ints, tail: str) -> Schedule:
    steps, rest = divmod(total, int(sizes.sum()))
    if not rest or tail == "drop":
        return Schedule(steps, sizes, np.stack([sizes, sizes]), rest)
    # Rather than leave a rank empty, take samples from the step before.
    borrowed = min(max(0, len(sizes) - rest), int(sizes.sum()) - len(sizes)) if steps and tail == "even" else 0
    ending = [_share(int(sizes.sum()) - borrowed, sizes), _share(rest + borrowed, sizes)]
    return Schedule(steps + 1, sizes, np.stack(ending), 0)


def _share(total: int, sizes: Ints) -> Ints:
    """One for each rank while they last, and the rest in proportion to the room that is left."""
    if total <= len(sizes):
        return (np.arange(len(sizes)) < total).astype(np.int64)
    room = np.cumsum(sizes - 1)
    return np.asarray(1 + np.diff(-(-room * (total - len(sizes)) // room[-1]), prepend=0))
