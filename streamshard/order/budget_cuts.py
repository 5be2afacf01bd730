"""Where a budget's pools end on the tape."""

from __future__ import annotations

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.by_length import BATCH_COST
from streamshard.order.settings import Budget
from streamshard.order.tape import Tape


class BudgetCuts:
    """Cuts a tape so that every pool makes exactly its planned number of batches.

    A pool must cost little enough to fit in its batches, and have a sample for each of them. Cutting by cost gives the
    first. Where that leaves a pool too few samples, its end moves on until it has one for each batch, which always
    fits, and the next pool shrinks. So a cut is the running maximum of how far the cuts by cost are ahead of one sample
    a batch, held back so that the later pools have samples too.
    """

    def __init__(self, tape: Tape, budget: Budget, batches: Ints, slack: int, usable: int) -> None:
        self._tape, self._budget, self._usable = tape, budget, usable
        self._batches_before = offsets_of(batches)
        known = tape.running_costs(budget)
        room = np.maximum(batches * BATCH_COST - slack, 0)
        shares = offsets_of(room if room.any() else batches).astype(object)
        self._costs = (shares * int(known.costs[-1]) // max(1, shares[-1])).astype(np.int64)
        # The running costs bracket each cut, so nearly every earlier cut is ruled out without reading its lengths.
        self._at_most = known.positions[np.searchsorted(known.costs, self._costs)] - self._batches_before
        earliest = known.positions[np.searchsorted(known.costs, self._costs, "right") - 1]
        self._at_least = np.maximum.accumulate(earliest - self._batches_before)
        self._by_cost: dict[int, int] = {}

    def __getitem__(self, pool: int) -> int:
        """Where this pool starts."""
        lead, limit = int(self._at_least[pool]), self._usable - int(self._batches_before[-1])
        for earlier in np.flatnonzero(self._at_most[: pool + 1] > lead)[::-1].tolist():
            if lead < min(limit, self._at_most[earlier]):
                lead = max(lead, self.by_cost(earlier) - int(self._batches_before[earlier]))
        return int(self._batches_before[pool]) + min(lead, limit)

    def by_cost(self, pool: int) -> int:
        if pool not in self._by_cost:
            self._by_cost[pool] = self._tape.position_at(int(self._costs[pool]), self._budget)
        return self._by_cost[pool]
