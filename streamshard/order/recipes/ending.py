"""Ending a round of pools at once, so that the repeats which it still holds wait for appended samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from streamshard.order.id_set import Bools
from streamshard.order.population import Each
from streamshard.order.recipes.front import passes_begun
from streamshard.order.recipes.pool_leftover import MAX_MARKS, encode_marks, marks_of
from streamshard.order.recipes.rounds import PooledRound, Sources, population_of
from streamshard.order.recipes.slots import Round
from streamshard.order.recipes.state import Marks, RecipeCursor, SourceState
from streamshard.order.recipes.supply import Supply
from streamshard.order.settings import Settings

_ROOM = 16 << 10  # The bytes of a cursor that may hold marks.


def with_round_ended(
    taken: RecipeCursor,
    grown: Collection[str],
    supply_of: Callable[[SourceState], Supply],
    settings: Settings,
    each: Each,
) -> RecipeCursor:
    """Returns the cursor between two rounds, with what its round of pools has not delivered as each source's leftover.

    The cursor stays as it is unless one of the `grown` sources is past its first pass by the end of that round, and
    the marks fit in their room.
    """
    round = taken.round
    counts = dict(round.counts)
    if round.has_slots or not round.has_begun or sum(counts.values()) > MAX_MARKS:
        return taken
    states = {one.name: one for one in taken.at_round_start()}
    supplies = {name: supply_of(states[name]) for name in counts}
    if not any(_repeats_by(supplies[name], states[name].offset + counts[name]) for name in counts if name in grown):
        return taken
    make_population = functools.partial(population_of, each=each)
    population = make_population(tuple(one.passes.selection for one in supplies.values()))
    offsets = np.array([states[name].offset for name in counts])
    sources = Sources(population, list(counts), list(supplies.values()), offsets, make_population)
    for name, undelivered in zip(counts, PooledRound(round, sources, settings).undelivered(), strict=True):
        state = states[name]
        samples = supplies[name].read(state.offset, state.offset + counts[name]).samples
        states[name] = _after(state, marks_of(samples, undelivered), round.reached)
    in_every_view = (one for state in states.values() for one in (state, *state.wider))
    if sum(len(marks.encoded) for one in in_every_view for marks in one.marks.values()) > _ROOM:
        return taken
    step, _ = taken.step
    empty = Round.empty(step, round.legs[-1].layout)
    origin = replace(taken.origin, sources=tuple(states.values()))
    return replace(taken, origin=origin, round=empty, advanced=(0,) * len(states))


def _repeats_by(supply: Supply, position: int) -> bool:
    """Whether a source has drawn on more than its first pass by a position."""
    return supply.passes.prior.passes + passes_begun(supply, position) > 1


def _after(state: SourceState, delivered: Bools, step: int) -> SourceState:
    """Returns a source's state once the marked ones among its next positions have been `delivered`."""
    count = int(delivered.sum())
    if delivered[:count].all():
        return state.advanced_by(count)
    first = int(delivered.argmin())
    marks = Marks(step, state.offset + first, encode_marks(delivered[first:]))
    return replace(state, leftovers=(*state.leftovers, marks), offset=0, given=state.given + count)
