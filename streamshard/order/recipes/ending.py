"""Ending a round of pools at once, so that the repeats which it still holds wait for appended samples.

A cursor marks what the round had delivered, with up to a bit for each sample. Where that takes too much room, it holds
the round instead, and the marks are found by planning that again. This needs all of the round's sources.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from streamshard.order.id_set import Bools
from streamshard.order.population import Each
from streamshard.order.recipes.front import passes_begun
from streamshard.order.recipes.pool_leftover import MAX_MARKS, encode_marks, marks_of, mixed_part, samples_of
from streamshard.order.recipes.rounds import PooledRound, Sources, population_of
from streamshard.order.recipes.slots import Round
from streamshard.order.recipes.state import EndedRound, Marks, RecipeCursor, SourceState, marks_in
from streamshard.order.recipes.supply import Supply
from streamshard.order.settings import Settings

_ROOM = 16 << 10  # The bytes of a cursor that may hold marks.
SupplyOf = Callable[[SourceState], Supply]


def holds_repeats(taken: RecipeCursor, names: Collection[str], supply_of: SupplyOf) -> bool:
    """Whether a round of pools is under way, by whose end one of these sources is past its first pass."""
    if taken.round.has_slots or not taken.round.has_begun:
        return False
    counts = dict(taken.round.counts)
    for state in taken.at_round_start():
        if state.name in names and state.name in counts:
            supply = supply_of(state)
            if supply.passes.prior.passes + passes_begun(supply, state.offset + counts[state.name]) > 1:
                return True
    return False


def delivered_in(
    round: Round, states: Sequence[SourceState], supply_of: SupplyOf, settings: Settings, each: Each
) -> dict[str, Bools]:
    """Plans a round of pools from its sources' states at its start. Marks the positions that each has delivered."""
    counts = dict(round.counts)
    supplies = [supply_of(state) for state in states]
    make_population = functools.partial(population_of, each=each)
    population = make_population(tuple(one.passes.selection for one in supplies))
    offsets = np.array([state.offset for state in states])
    sources = Sources(population, list(counts), supplies, offsets, make_population)
    undelivered = PooledRound(round, sources, settings).undelivered()
    return {
        state.name: marks_of(samples_of(supply, state.offset, state.offset + counts[state.name]), own)
        for state, supply, own in zip(states, supplies, undelivered, strict=True)
    }


def checksum_of(delivered: Mapping[str, Bools]) -> int:
    """Returns the CRC-32 of all sources' marks, which tells whether a round has come out the same again."""
    return zlib.crc32(b"".join(np.packbits(marks).tobytes() for marks in delivered.values()))


def with_round_ended(taken: RecipeCursor, ended: EndedRound) -> RecipeCursor:
    """Returns the cursor between two rounds, with what its own has not delivered as each source's leftover."""
    states = taken.at_round_start()
    bits = _bits_that_fit(ended.delivered, states)
    sources = {one.name: one for one in states}
    for name, delivered in ended.delivered.items():
        sources[name] = _after(sources[name], delivered, ended.round.reached, bits[name] if bits else ended)
    step, _ = taken.step
    empty = Round.empty(step, ended.round.legs[-1].layout)
    origin = replace(taken.origin, sources=tuple(sources.values()))
    return replace(taken, origin=origin, round=empty, advanced=(0,) * len(states))


def _bits_that_fit(delivered: Mapping[str, Bools], states: Sequence[SourceState]) -> dict[str, bytes] | None:
    """Encodes each source's marks, unless they have no room beside those that the states hold already."""
    if sum(map(len, delivered.values())) > MAX_MARKS:
        return None
    bits = {name: encode_marks(marks[mixed_part(marks).start :]) for name, marks in delivered.items()}
    held = [marks.bits for marks in marks_in(states) if isinstance(marks.bits, bytes)]
    return bits if sum(map(len, [*held, *bits.values()])) <= _ROOM else None


def _after(state: SourceState, delivered: Bools, step: int, bits: bytes | EndedRound) -> SourceState:
    """Returns a source's state once the marked ones among its next positions have been `delivered`."""
    count = int(np.count_nonzero(delivered))
    mixed = mixed_part(delivered)
    if mixed.start == mixed.stop:
        return state.advanced_by(count)
    marks = Marks(step, state.offset + mixed.start, mixed.stop - mixed.start, mixed.stop - count, bits)
    return replace(state, leftovers=(*state.leftovers, marks), offset=0, given=state.given + count)
