"""An epoch as real ranks see it: which batch each gets at each step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import CursorMismatchError
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.batch_tape import BatchTape, Numbered, Unbatched
from streamshard.order.hashing import key_of
from streamshard.order.packing import Pieces
from streamshard.order.plan import Plan
from streamshard.order.population import Population
from streamshard.order.remainder import Remainder
from streamshard.order.rows import RowTape
from streamshard.order.settings import Layout, Leg, Settings
from streamshard.order.tape import RunTape, Tape

_FEW_POOLS = 128  # A change of layout can afford to open this many that are under way.
Lane = tuple[int, int]  # A group of ranks, and one of its lanes.


@dataclass(frozen=True, eq=False)
class Share:
    """Some batches from one pool, in the order of their steps."""

    steps: Ints
    sizes: Ints
    ids: Ints  # Of all the batches, end to end.
    filler: NDArray[np.bool_]
    last_ids: Ints  # The pool's last samples on the tape, whose blocks the lane's next pool may need.
    pieces: Pieces | None = None  # When packing, an id stands for a piece, whose `rows` count within its batch.

    def between(self, first: int, last: int) -> Share:
        """Only the batches from the `first` up to the `last`."""
        span = slice(self.sizes[:first].sum(), self.sizes[:last].sum())
        return self._only(span, self.steps[first:last], self.sizes[first:last])

    def without(self, lost: NDArray[np.bool_], spare: int) -> tuple[Share, NDArray[np.bool_]]:
        """Less some samples, and which places are left. A batch that loses all gets `spare` as filler in its first."""
        firsts = offsets_of(self.sizes)[:-1]
        sizes, kept = np.add.reduceat(~lost, firsts, dtype=np.int64), ~lost
        kept[firsts[sizes == 0]] = True
        share = replace(self, ids=np.where(lost, spare, self.ids), filler=self.filler | lost)
        if pieces := self.pieces:
            share = replace(share, pieces=replace(pieces, starts=pieces.starts * ~lost, lengths=pieces.lengths * ~lost))
        return share._only(kept, self.steps, np.maximum(sizes, 1)), kept

    def _only(self, chosen: slice | NDArray[np.bool_], steps: Ints, sizes: Ints) -> Share:
        return Share(
            steps, sizes, self.ids[chosen], self.filler[chosen], self.last_ids, self.pieces and self.pieces[chosen]
        )


class Epoch:
    """`legs` are the steps already taken with other layouts. The plan covers what they left, from `first_step` on."""

    def __init__(
        self, population: Population, settings: Settings, number: int, layout: Layout, legs: tuple[Leg, ...] = ()
    ) -> None:
        self.layout = layout
        self.first_step = sum(leg.steps for leg in legs)
        key = key_of(settings.seed, number)
        tape: Tape = RunTape(population, key_of(key, "tape"), settings.shuffle)
        self.whole_tape = tape
        self.rows = RowTape(tape, settings, key_of(key, "rows")) if settings.pack else None
        tape = self.rows or tape
        for budget in filter(None, (leg.layout.budget for leg in legs)):
            if population.extremes(budget)[1] > budget.max_tokens:
                raise CursorMismatchError("The cursor is damaged: its max_tokens is less than the longest sample.")
        self._batches: BatchTape | None = None
        self.plan = self._plan(tape, settings, legs[0].layout if legs else layout, key)
        for leg, later in zip(legs, [*(leg.layout for leg in legs[1:]), layout], strict=False):
            plan, key = self.plan, key_of(key, "leg")
            if leg.steps > plan.steps * leg.layout.turns:
                raise CursorMismatchError("The cursor is damaged: it has taken more steps than its epoch has.")
            huge = plan.geometry.groups * plan.geometry.lanes > _FEW_POOLS
            if huge and plan.budget and plan.budget == later.budget and not plan.schedule.dropped:
                self._batches = BatchTape(plan)
                plan = Numbered(self._batches)
            self.plan = self._plan(Remainder(plan, leg.steps), settings, later, key)
        self._key = key

    def _plan(self, tape: Tape, settings: Settings, layout: Layout, key: int) -> Plan:
        if self._batches and self._batches.plan.budget == layout.budget:
            singly = replace(layout, batch_sizes=(1,) * layout.virtual_ranks, max_tokens=0)
            return Plan(tape, replace(settings, bucket=False), singly, key)
        if self._batches:
            tape, self._batches = Unbatched(tape, self._batches), None
        return Plan(tape, settings, layout, key)

    def length(self, rank: int) -> int:
        turns = self.layout.turns
        steps = self.plan.steps * turns
        if steps and self.plan.settings.tail == "uneven":
            steps -= int((self.plan.schedule.ending[1, rank * turns : (rank + 1) * turns] == 0).sum())
        return self.first_step + steps

    def place(self, step: int, rank: int) -> tuple[int, int]:
        """The plan's step and the virtual rank."""
        plan_step, turn = divmod(step - self.first_step, self.layout.turns)
        return plan_step, rank * self.layout.turns + turn

    def key_at(self, step: int, rank: int) -> int:
        """Seeds the transforms of one batch, alike at every world size that has the same virtual ranks."""
        return key_of(self._key, "batch", *self.place(step, rank))

    def lanes(self, steps: range, rank: int) -> list[Lane]:
        """The lane of each of the first steps. The steps after them repeat this list."""
        lanes = self.plan.geometry.lanes
        places = (self.place(step, rank) for step in steps[: lanes * self.layout.turns])
        return [(self.plan.group_of(virtual), plan_step % lanes) for plan_step, virtual in places]

    def shares(self, steps: range, rank: int, lane: Lane) -> Iterator[Share]:
        """A rank's batches at those of the steps that come from one lane."""
        plan, turns = self.plan, self.layout.turns
        for number in plan.pools_from(self.place(steps.start, rank)[0], *lane):
            plan_steps, ranks = np.array(plan.steps_of(number), np.int64), np.array(plan.ranks_of(number))
            real = self.first_step + plan_steps[:, None] * turns + ranks % turns
            wanted = (ranks // turns == rank) & (real >= steps.start) & (real < steps.stop)
            wanted &= (real - steps.start) % steps.step == 0
            if not wanted.any():
                continue
            pool = plan.pool(number)
            real, sizes = real[wanted], (pool.ends - pool.starts)[wanted]
            ids = pool.ids[spans(pool.starts[wanted], sizes)]
            # Filler comes only in the last step, and there after all real batches.
            filler = np.repeat(sizes == 0, np.maximum(sizes, 1))
            if filler.any():
                ids = np.concatenate([ids, np.repeat(plan.tape.read(0, 1), filler.sum())])
            end = max(1, plan.start_of(number + 1))
            share = Share(real, np.maximum(sizes, 1), ids, filler, plan.tape.read(end - 1, end))
            if self._batches:
                share = _in_samples(share, self._batches)
            yield _in_pieces(share, self.rows) if self.rows else share

    def share_at(self, step: int, rank: int) -> Share:
        steps = range(step, step + 1)
        return next(self.shares(steps, rank, self.lanes(steps, rank)[0]))

    def ids(self, step: int, rank: int) -> Ints:
        """One batch, with -1 for filler."""
        share = self.share_at(step, rank)
        return np.where(share.filler, -1, share.ids)


def _in_samples(share: Share, tape: BatchTape) -> Share:
    """From a share whose ids are those of whole batches."""
    sizes, ids = tape.samples(share.ids)
    kept = np.where(share.filler, 1, sizes)
    ids = ids[spans(offsets_of(sizes)[:-1], kept)]
    return Share(share.steps, kept, ids, np.repeat(share.filler, kept), ids[-1:])


def _in_pieces(share: Share, tape: RowTape) -> Share:
    """From a share whose ids are those of packed rows."""
    pieces, first_rows = tape.pieces(share.ids), offsets_of(share.sizes)
    sizes, filler = np.diff(np.searchsorted(pieces.rows, first_rows)), share.filler[pieces.rows]
    pieces = replace(pieces, rows=pieces.rows - np.repeat(first_rows[:-1], sizes))
    return Share(share.steps, sizes, pieces.samples, filler, tape.samples_near(int(share.last_ids[0])), pieces)
