"""From a cursor to the origin of an edited run, in which each source goes on with what it has not yet given."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from streamshard.order.cursor import Cursor
from streamshard.order.hashing import key_of
from streamshard.order.id_set import Bools
from streamshard.order.recipes.appended import Appended
from streamshard.order.recipes.front import passes_begun, without_used_fronts
from streamshard.order.recipes.leftover import Leftover
from streamshard.order.recipes.narrowed import Narrowed
from streamshard.order.recipes.pool_leftover import PoolLeftover, decode_marks, mixed_part
from streamshard.order.recipes.slots import Round, Slots, slots_of
from streamshard.order.recipes.state import (
    EndedRound,
    Insertion,
    Marks,
    OpenDecks,
    Origin,
    RecipeCursor,
    Repacking,
    SourceState,
)
from streamshard.order.recipes.supply import NO_PRIOR, Passes, Prior, Supply
from streamshard.order.recipes.timeline import PhasePlan
from streamshard.order.recipes.whole import Repacked, WholePasses, stretches_of
from streamshard.order.selection import Selection, Tail
from streamshard.order.settings import Leg, Settings, narrowed_after

_CALLS_A_ROUND = 8
_SHORTEST_ROUND = 16  # Steps, while the cursor has room.
_FEW_ROUNDS = 32
Versions = Callable[[int], Selection]  # Gives a source's samples when it had so many shards.
Replan = Callable[[EndedRound], Mapping[str, Bools]]  # Marks what an ended round had delivered of each source.
Layers = list[tuple[object, Supply]]  # A supply from its passes outwards, each layer with the facts that decide it.


def after_narrowing(round: Round, names: Sequence[str]) -> Round:
    """Records in the round under way that these sources have narrower views. Only a round of pools changes."""
    own = [name for name in names if name in dict(round.counts) and not round.has_slots]
    return replace(round, legs=narrowed_after(round.legs, len(own)), narrowed=(*round.narrowed, *own))


def origin_at(taken: RecipeCursor, phase: PhasePlan, keep_layout: bool) -> tuple[Origin, int]:
    """Turns a cursor into the origin of an edited run, and returns it with the real rank's step there.

    What a round of slots has not delivered becomes each source's leftover. A round of pools is kept, to be finished
    first. This needs no source's data, so it also holds for those that the edit drops.
    """
    round = taken.round
    step, microsteps = taken.step
    slots = Slots(round, taken.seed) if round.has_slots and round.has_begun else None
    sources = []
    for one in taken.at_round_start():
        if slots and one.name in slots.counts:
            given = one.given + slots.taken(one.name) * round.width
            one = replace(one, leftovers=(*one.leftovers, (round, one.offset, 0)), offset=0, given=given)
        sources.append(one)
    layout = phase.layout
    origin = replace(taken.origin, sources=tuple(sources))
    if round.has_slots or not round.has_begun:
        microsteps = 0 if phase.pooled else microsteps * layout.microsteps // round.legs[-1].layout.microsteps
        return replace(origin, step=step, microsteps=microsteps), step * layout.microsteps + microsteps
    round = _with_next_leg(round, phase, keep_layout)
    origin = replace(origin, step=round.first_step, microsteps=0, interrupted=round)
    return origin, round.leg_step * layout.microsteps + round.legs[-1].steps


def _with_next_leg(round: Round, phase: PhasePlan, keep_layout: bool) -> Round:
    """Returns an interrupted round of pools with the leg in which it goes on after an edit.

    That leg has the phase's layout if it suits the round, and otherwise the round's own on the new ranks.
    """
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
    leg_step = round.leg_step
    if not steps:  # A new leg begins, at the next whole step.
        leg_step += -(-last.steps // last.layout.microsteps)
    return replace(round, legs=(*position.legs, Leg(layout, steps)), leg_step=leg_step)


def round_steps_after(before: Origin, now: Origin) -> int:
    """Chooses the length of the first round after `set_weights`, from the steps since the last edit.

    Each call inside a round adds a leftover to those that the round has drawn on, and they all stay until the last is
    used up. A longer round mixes more blocks, but a resume must shuffle all its leftovers again.
    """
    if before.steering and before.step == now.step:
        return before.steering.round_steps
    unfinished = {round for source in now.sources for round, _, _ in source.slotted_leftovers}
    shortest = _SHORTEST_ROUND if len(unfinished) < _FEW_ROUNDS else 1
    return max(shortest, min(_CALLS_A_ROUND * (now.step - before.step), 2**31))


def supply_of(
    state: SourceState, views: Sequence[Versions], settings: Settings, built: Layers, replan: Replan
) -> Supply:
    """Builds a source's supply from its state: its passes, behind all that edits have put in front of them.

    `views` has the samples of each of its `wider` states, and then its own. `built` has the layers from the last call,
    and is brought up to date. Those that an edit has not changed are used again, with all that they have shuffled.
    """
    last = built.copy()
    layers: Layers = []

    def add(facts: object, make: Callable[..., Supply], *arguments: object) -> Supply:
        """Adds the layer that follows from these facts and from the layers beneath it."""
        number = len(layers)
        if number >= len(last) or last[number][0] != facts:
            last[number:] = [(facts, make(*arguments))]
        layers.append(last[number])
        return last[number][1]

    wider = None
    for then, version in zip((*state.wider, state), views, strict=True):
        facts = then.data, then.shards, then.earlier, then.width, then.appended, then.prior, wider
        supply = add(facts, _beneath_fronts, then, version, settings, wider)
        for front in _fronts_of(then):
            if isinstance(front, Insertion):
                supply = add(front, _with_insertion, supply, front, then.name, version, settings)
            elif isinstance(front, Repacking):
                supply = add((front.start, front.width), Repacked, supply, front.start, front.width)
            elif isinstance(front, Marks):
                supply = add(front, _with_pool_leftover, supply, front, then.name, replan)
            else:
                supply = add(front, _with_leftover, supply, front, then.name, settings.seed)
        wider = supply, then
    built[:] = layers
    return supply


def _fronts_of(state: SourceState) -> Iterator[Insertion | Repacking | OpenDecks | Marks]:
    """Yields a source's insertions, repackings and leftovers in the order in which they were put on its passes."""
    for leftovers in range(len(state.leftovers) + 1):
        for repackings in range(len(state.repackings) + 1):
            for insertion in state.insertions:
                if insertion.leftovers == leftovers and insertion.repackings == repackings:
                    yield insertion
            if repackings < len(state.repackings) and state.repackings[repackings].leftovers == leftovers:
                yield state.repackings[repackings]
        if leftovers < len(state.leftovers):
            yield state.leftovers[leftovers]


def _beneath_fronts(
    state: SourceState, version: Versions, settings: Settings, wider: tuple[Supply, SourceState] | None
) -> Supply:
    """Builds the lowest layer of one of a source's views. `wider` is the supply and state before it was narrowed."""
    key = _key_of_source(state.name, settings)
    earlier = [(version(shards), passes) for shards, passes in state.earlier]
    packed = bool(settings.pack)

    def passes_after(prior: Prior) -> Passes:
        """Makes the passes that follow what was given before a narrowing, with a shuffle of their own."""
        own_key = key_of(key, "after", prior.passes) if prior.passes else key
        return _passes(version(state.shards), earlier, own_key, packed, state.width, state.appended, prior)

    if wider:
        return Narrowed(*wider, version(wider[1].shards), passes_after)
    return passes_after(state.prior or NO_PRIOR)


def _with_insertion(supply: Supply, insertion: Insertion, name: str, version: Versions, settings: Settings) -> Supply:
    """Puts the samples of an append in front of a source's supply."""
    shards = insertion.shards_before, insertion.shards_after
    key = key_of(_key_of_source(name, settings), *shards)
    new = _passes(_new_samples(version, *shards), (), key, bool(settings.pack), supply.width)
    return Appended(supply, insertion.start, new, version(insertion.shards_after), shards)


def _key_of_source(name: str, settings: Settings) -> int:
    """Returns the key from which all shuffles of one source's passes follow."""
    return key_of(settings.seed, "source", name)


def _with_leftover(supply: Supply, leftover: OpenDecks, name: str, seed: int) -> Supply:
    """Puts what an interrupted round of slots has not delivered in front of a source's supply."""
    round, start, skipped = leftover
    return Leftover(supply, start, skipped, slots_of(round, seed), name)


def _with_pool_leftover(supply: Supply, marks: Marks, name: str, replan: Replan) -> Supply:
    """Puts what an ended round of pools has not delivered in front of a source's supply."""

    def read_marks() -> Bools:
        if isinstance(marks.bits, bytes):
            return decode_marks(marks.bits)
        delivered = replan(marks.bits)[name]
        return delivered[mixed_part(delivered)]

    return PoolLeftover(supply, marks, read_marks)


def _passes(
    latest: Selection,
    earlier: Sequence[tuple[Selection, int]],
    key: int,
    packed: bool,
    width: int,
    appended: tuple[int, int] = (0, 0),
    prior: Prior = NO_PRIOR,
) -> Passes:
    """Makes a source's passes, which are packed whole if there is a `width`."""
    if width:
        return WholePasses(latest, earlier, key, width, appended, prior)
    return Passes(latest, earlier, key, packed, appended, prior)


def _new_samples(version: Versions, shards_before: int, shards_after: int) -> Selection:
    """Selects the samples that an append added, given the shard counts before and after it."""
    return Tail(version(shards_after), version(shards_before).index.samples)


def without_delivered(state: SourceState, supply: Supply) -> SourceState:
    """Returns the state less the leftovers, insertions and repackings that are used up, to keep cursors small."""
    supply, offset = without_used_fronts(supply, state.offset)
    layers: list[Leftover | PoolLeftover | Appended | Repacked] = []
    while isinstance(supply, Leftover | PoolLeftover | Appended | Repacked):
        layers.append(supply)
        supply = supply.before if isinstance(supply, Repacked) else supply.rest
    leftovers: list[OpenDecks | Marks] = []
    repackings: list[Repacking] = []
    insertions = []
    for layer in reversed(layers):
        if isinstance(layer, Leftover):
            leftovers.append((layer.slots.round, layer.start, layer.skipped))
        elif isinstance(layer, PoolLeftover):
            leftovers.append(layer.marks)
        elif isinstance(layer, Appended):
            insertions.append(Insertion(len(leftovers), len(repackings), layer.start, *layer.shards))
        else:
            repackings.append(Repacking(len(leftovers), layer.start, layer.width))
    state = replace(state, leftovers=tuple(leftovers), repackings=tuple(repackings), insertions=tuple(insertions))
    prior = supply.passes.prior if state.prior else None
    wider = state.wider if isinstance(supply, Narrowed) else ()
    return replace(state, offset=offset, width=supply.width, prior=prior, wider=wider)


def with_narrower_view(state: SourceState, supply: Supply, promised: int, data: bytes, now: Selection) -> SourceState:
    """Returns a source's state once its view keeps only the samples in `now`. `data` is that view's digest.

    `promised` are the samples that an interrupted round of pools still takes from the wider view. The state's `prior`
    is not known before the new supply is, from which `without_delivered` takes it.
    """
    return replace(
        state,
        data=data,
        samples=int(now.counts.sum()),
        tokens=int(now.costs(None).sums.sum()),
        earlier=(),
        leftovers=(),
        offset=state.given,
        width=supply.width,
        room=stretches_of(now, supply.width).room if supply.width else 0,
        repackings=(),
        insertions=(),
        appended=(0, 0),
        prior=NO_PRIOR,
        wider=(*state.wider, replace(state, wider=(), promised=promised, shares_with=())),
    )


def with_wider_rows(state: SourceState, supply: Supply, now: Selection, widest: int) -> SourceState:
    """Returns the state repacked into the `widest` rows, if a sample of `now` would not fit whole in its own."""
    if not 0 < supply.width < min(widest, now.costs(None).longest):
        return state
    repacking = Repacking(len(state.leftovers), state.offset, widest)
    return replace(state, repackings=(*state.repackings, repacking))


def with_appended_samples(state: SourceState, supply: Supply, promised: int, now: SourceState) -> SourceState:
    """Returns a source's state once samples have been appended to it. `now` describes the longer source.

    The new samples come once as soon as what is `promised` to an interrupted round has been given, and then in each
    pass that has not begun by then.
    """
    start = state.offset + promised
    over_earlier_versions = sum(passes for _, passes in state.earlier)
    passes = passes_begun(supply, start) - over_earlier_versions
    if passes > 0:
        state = replace(state, earlier=(*state.earlier, (state.shards, passes)))
    new_samples = now.samples - state.samples
    new_tokens = now.tokens - state.tokens
    new_positions = new_tokens if supply.packed else new_samples
    if (state.earlier or supply.passes.prior.passes) and new_positions:
        insertion = Insertion(len(state.leftovers), len(state.repackings), start, state.shards, now.shards)
        appended = state.appended[0] + new_samples, state.appended[1] + new_tokens
        state = replace(state, insertions=(*state.insertions, insertion), appended=appended)
    room = state.room * now.tokens // max(1, state.tokens)
    return replace(state, data=now.data, shards=now.shards, samples=now.samples, tokens=now.tokens, room=room)
