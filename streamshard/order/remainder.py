"""The tape of a later leg: what a plan had not delivered when the layout changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.batches import costs
from streamshard.order.plan import Plan
from streamshard.order.settings import Measure
from streamshard.order.tape import Marks, Tape


@dataclass(frozen=True)
class _Piece:
    """A stretch of the old tape from `start` on, or else the unseen samples of an old pool that was under way."""

    size: int
    start: int = 0
    pool: int | None = None


class Remainder(Tape):
    """For each old lane in turn, what is left of its current pool and then the rest of its stretch of tape.

    With fixed batches the size of every piece follows from the schedule, so an old pool is rebuilt only by the ranks
    that inherit its samples.
    """

    def __init__(self, plan: Plan, steps: int) -> None:
        self._plan = plan
        whole, extra = divmod(steps, plan.layout.turns)
        # The steps that each virtual rank has taken.
        self._taken = whole + (np.arange(plan.layout.virtual_ranks) % plan.layout.turns < extra)
        self._unseen: dict[int, Ints] = {}
        self._pieces = [piece for piece in self._find_pieces(whole) if piece.size]
        self._starts = offsets_of(np.array([piece.size for piece in self._pieces], np.int64))
        super().__init__(plan.tape.population, int(self._starts[-1]))
        self.item_bytes = plan.tape.item_bytes

    def read(self, start: int, end: int) -> Ints:
        parts = [np.zeros(0, np.int64)]
        for number in range(np.searchsorted(self._starts, start, "right") - 1, np.searchsorted(self._starts, end)):
            piece, first = self._pieces[number], int(self._starts[number])
            low, high = max(start - first, 0), min(end - first, piece.size)
            if piece.pool is None:
                parts.append(self._plan.tape.read(piece.start + low, piece.start + high))
            else:
                parts.append(self._unseen_of(piece.pool)[low:high])
        return np.concatenate(parts)

    def _find_pieces(self, step: int) -> Iterator[_Piece]:
        plan, geometry = self._plan, self._plan.geometry
        for group in range(geometry.groups):
            for lane in range(geometry.lanes):
                pools = plan.pools_from(step, group, lane)
                if not pools:
                    # The samples that the old layout would have dropped are unseen too.
                    if pools.stop == geometry.pools and plan.schedule.dropped:
                        yield _Piece(plan.schedule.dropped, pool=pools.stop - 1)
                    continue
                current, seen = pools[0], self._seen(pools[0])
                if seen.any():
                    size = plan.start_of(current + 1) - plan.start_of(current) - plan.sizes_of(current)[seen].sum()
                    yield _Piece(len(self._unseen_of(current)) if plan.budget else int(size), pool=current)
                    current += 1
                yield _Piece(plan.start_of(pools.stop) - plan.start_of(current), plan.start_of(current))

    def _seen(self, pool: int) -> np.ndarray[tuple[int, int], np.dtype[np.bool_]]:
        steps, ranks = self._plan.steps_of(pool), self._plan.ranks_of(pool)
        return np.arange(steps.start, steps.stop, steps.step)[:, None] < self._taken[ranks.start : ranks.stop]

    def _unseen_of(self, number: int) -> Ints:
        if number not in self._unseen:
            pool, seen = self._plan.pool(number), self._seen(number)
            delivered = spans(pool.starts[seen], (pool.ends - pool.starts)[seen])
            self._unseen[number] = np.sort(np.delete(pool.ids, delivered))
        return self._unseen[number]

    def _make_marks(self, measure: Measure) -> Marks:
        old = self._plan.tape.marks(measure)
        sizes, sums = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for piece, first in zip(self._pieces, self._starts.tolist(), strict=False):
            ends = [(first, first + piece.size)]
            inside = slice(*np.searchsorted(old.positions, [piece.start, piece.start + piece.size + 1]))
            positions = old.positions[inside] - piece.start + first
            if piece.pool is None and len(positions):
                ends = [(first, int(positions[0])), (int(positions[-1]), first + piece.size)]
            for number, (start, end) in enumerate(ends):
                if number:
                    sizes.append(np.diff(positions))
                    sums.append(np.diff(old.costs[inside]))
                if start < end:
                    sizes.append(np.array([end - start]))
                    sums.append(costs(self.lengths(self.read(start, end)), measure).sum(keepdims=True))
        return Marks(offsets_of(np.concatenate(sizes)), offsets_of(np.concatenate(sums)))
