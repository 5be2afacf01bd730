"""From a cursor to the origin of an edited run, in which each source goes on with what it has not yet given."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from streamshard.order.cursor import Cursor
from streamshard.order.hashing import key_of
from streamshard.order.recipes.slots import Round, Slots, slots_of
from streamshard.order.recipes.state import Origin, RecipeCursor, SourceState
from streamshard.order.recipes.supply import Leftover, Passes, Supply, reached, unwrapped
from streamshard.order.recipes.timeline import PhasePlan
from streamshard.order.recipes.whole import Repacked, WholePasses
from streamshard.order.selection import Selection
from streamshard.order.settings import Leg, Settings

_CALLS_A_ROUND = 3
_SHORTEST_ROUND = 16  # Steps, while the cursor has room.
_FEW_ROUNDS = 32


def origin_at(taken: RecipeCursor, phase: PhasePlan, keep_layout: bool) -> tuple[Origin, int]:
    """The origin of a run that goes on from the cursor in this phase, and the step of a real rank at which it does.

    This needs no source's data, so it also holds for those that the edit drops.
    """
    round = taken.round
    (step, microsteps) = taken.step
    begun = any(leg.steps for leg in taken.round.legs)
    slots = Slots(round, taken.seed) if round.hold and begun else None
    sources = []
    for one, advanced in zip(taken.origin.sources, taken.advanced, strict=True):
        one = replace(one, offset=one.offset + advanced, given=one.given + advanced)
        if slots and one.name in slots.counts:
            given = one.given + slots.taken(one.name) * round.width
            one = replace(one, leftovers=(*one.leftovers, (round, one.offset, 0)), offset=0, given=given)
        sources.append(one)
    layout = phase.layout
    origin = replace(taken.origin, sources=tuple(sources))
    if round.hold or not begun:
        microsteps = 0 if phase.pooled else microsteps * layout.microsteps // round.legs[-1].layout.microsteps
        return replace(origin, step=step, microsteps=microsteps), step * layout.microsteps + microsteps
    round = _with_next_leg(round, phase, keep_layout)
    origin = replace(origin, step=round.first_step, microsteps=0, interrupted=round)
    return origin, round.leg_step * layout.microsteps + round.legs[-1].steps


def _with_next_leg(round: Round, phase: PhasePlan, keep_layout: bool) -> Round:
    """A round of pools goes on with the phase's layout if it can, and otherwise with its own on the new ranks."""
    legs = tuple(leg for leg in round.legs if leg.steps)
    layout = phase.layout
    last = round.legs[-1]
    if keep_layout or not phase.pooled or phase.settings.bucket != round.bucket:
        alike = layout.virtual_ranks == last.layout.virtual_ranks
        sizes = last.layout.batch_sizes if alike else (min(last.layout.batch_sizes),) * layout.virtual_ranks
        layout = replace(last.layout, world_size=layout.world_size, batch_sizes=sizes)
    if not last.steps:
        return replace(round, legs=(*legs, Leg(layout, 0)))
    position = Cursor(b"", (), b"", Settings(), 0, legs).position_in(layout)
    steps = position.step - sum(leg.steps for leg in position.legs)
    leg_step = round.leg_step + (0 if steps else -(-last.steps // last.layout.microsteps))
    return replace(round, legs=(*position.legs, Leg(layout, steps)), leg_step=leg_step)


def round_steps_after(before: Origin, now: Origin, virtual_ranks: int) -> int:
    """The steps of the first round once weights are set, which follow from the time since the last edit.

    Each call inside a round adds a leftover to those that the round has drawn on, and they all stay until the last is
    used up. A round that lasts only a few calls keeps them few. Several ranks would divide each leftover anew, and
    fetch one another's blocks, so their round aims to end at the next call.
    """
    if before.steering and before.step == now.step:
        return before.steering.round_steps
    unfinished = {round for source in now.sources for round, _, _ in source.leftovers}
    shortest = _SHORTEST_ROUND if len(unfinished) < _FEW_ROUNDS else 1
    calls = _CALLS_A_ROUND if virtual_ranks == 1 else 1
    return max(shortest, min(calls * (now.step - before.step), 2**31))


def supply_of(
    state: SourceState, latest: Selection, earlier: Sequence[tuple[Selection, int]], settings: Settings
) -> Supply:
    key = key_of(settings.seed, "source", state.name)
    supply: Supply
    if state.width:
        supply = WholePasses(latest, earlier, key, state.width)
    else:
        supply = Passes(latest, earlier, key, bool(settings.pack))
    for depth in range(len(state.leftovers) + 1):
        for beneath, start, width in state.repackings:
            if beneath == depth:
                supply = Repacked(supply, start, width)
        for round, start, skipped in state.leftovers[depth : depth + 1]:
            supply = Leftover(supply, start, skipped, slots_of(round, settings.seed), state.name)
    return supply


def tidied(state: SourceState, supply: Supply) -> SourceState:
    """The same state without the leftovers, the decks of them and the repackings that have been delivered."""
    supply, offset = unwrapped(supply, state.offset)
    layers: list[Leftover | Repacked] = []
    while isinstance(supply, Leftover | Repacked):
        layers.append(supply)
        supply = supply.rest if isinstance(supply, Leftover) else supply.before
    leftovers: list[tuple[Round, int, int]] = []
    repackings = []
    for layer in reversed(layers):
        if isinstance(layer, Leftover):
            leftovers.append((layer.slots.round, layer.start, layer.skipped))
        else:
            repackings.append((len(leftovers), layer.start, layer.width))
    return replace(state, leftovers=tuple(leftovers), repackings=tuple(repackings), offset=offset, width=supply.width)


def grown(state: SourceState, supply: Supply, promised: int, now: SourceState) -> SourceState:
    """The state once samples have been appended. They join after the last pass that has begun or is `promised`."""
    position = reached(supply, state.offset + promised)
    passes = math.ceil(supply.passes.number_at(position)) - sum(passes for _, passes in state.earlier)
    earlier = (*state.earlier, (state.shards, passes)) if passes > 0 else state.earlier
    room = state.room * now.tokens // max(1, state.tokens)
    return replace(
        state, data=now.data, shards=now.shards, samples=now.samples, tokens=now.tokens, earlier=earlier, room=room
    )
