"""The text that stands for a position in a recipe."""

from __future__ import annotations

import bisect
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from streamshard._proto import cursor_pb2 as pb
from streamshard.order import cursor
from streamshard.order.recipes.pool_leftover import decode_marks
from streamshard.order.recipes.slots import Round
from streamshard.order.recipes.state import (
    MAX_LEFTOVERS,
    EndedRound,
    Insertion,
    Marks,
    OpenDecks,
    Origin,
    RecipeCursor,
    Repacking,
    SourceState,
    ended_rounds,
)
from streamshard.order.recipes.supply import Prior
from streamshard.order.recipes.timeline import Steering

_MAX_BYTES = 1 << 24
_MAX_SLOTS = 1 << 31
_MAX_POSITION = 1 << 61  # So that a few of them add up within 64 bits.
_MAX_CELLS = 1 << 28  # A round's steps times its sources.


def encode(state: RecipeCursor) -> str:
    """The text of a recipe's cursor. A round that several leftovers share is stored once."""
    origin = state.origin
    names = [source.name for source in origin.sources]
    rounds = {state.round: 0}
    message = pb.RecipeCursor(
        seed=state.seed,
        packed=state.packed,
        step=origin.step,
        turns=origin.microsteps,
        so_far=state.so_far,
        whole=state.whole,
        weights=state.weights,
        revision=origin.revision,
        history=_flattened(origin.history),
    )
    ended = ended_rounds(origin.sources)
    for source, advanced in zip(origin.sources, state.advanced, strict=True):
        message.sources.append(_encode_source(source, advanced, rounds, ended, names))
    for each in ended:
        sources = [_encode_source(source, 0, rounds, ended, names) for source in each.sources]
        message.ended.add(round=rounds.setdefault(each.round, len(rounds)), sources=sources, checksum=each.checksum)
    for one in rounds:
        counts = dict(one.counts)
        fields = dict(vars(one))
        fields["counts"] = [counts.get(name, 0) for name in names]
        fields["legs"] = [cursor.encode_leg(leg) for leg in one.legs]
        message.rounds.add(**fields)
    if steering := origin.steering:
        weights = dict(steering.weights)
        message.steering.phase = steering.phase
        message.steering.written = steering.written
        message.steering.weights.extend(weights.get(name, 0) for name in names)
        message.steering.round_steps = steering.round_steps
    has_new_state = any(any(one.appended) or one.prior or one.width or one.marks for one in origin.sources)
    is_new = steering or has_new_state or any(one.dithered for one in rounds)
    prefix = cursor.NEW_RECIPE_PREFIX if is_new else cursor.RECIPE_PREFIX
    return cursor.as_text(prefix, zlib.compress(message.SerializeToString(), 1))


def _encode_source(
    source: SourceState, advanced: int, rounds: dict[Round, int], ended: list[EndedRound], names: list[str]
) -> pb.SourceState:
    """Converts a source's state to a message, and gives each new round of its leftovers a number in `rounds`."""
    leftovers = []
    for round, start, skipped in source.slotted_leftovers:
        number = rounds.setdefault(round, len(rounds))
        leftovers.append((number, start, skipped))
    converted: dict[str, Any] = {
        "leftovers": _flattened(leftovers),
        "earlier": _flattened(source.earlier),
        "repackings": _flattened(source.repackings),
        "insertions": _flattened(source.insertions),
        "appended": source.appended if any(source.appended) else (),
        "removed": source.removed if any(source.removed) else (),
        "prior": source.prior or (),
        "shares_with": [bisect.bisect_left(names, name) for name in source.shares_with],
        "apart_from": [bisect.bisect_left(names, name) for name in source.apart_from],
        "marks": [_encode_marks(one, beneath, ended) for beneath, one in source.marks.items()],
        "wider": [_encode_source(one, 0, rounds, ended, names) for one in source.wider],
    }
    return pb.SourceState(**vars(source) | converted, advanced=advanced)


def _encode_marks(marks: Marks, beneath: int, ended: list[EndedRound]) -> pb.Marks:
    """Converts marks to a message, which has either their bits or the number of their round among the `ended`."""
    message = pb.Marks(beneath=beneath, step=marks.step, start=marks.start)
    if isinstance(marks.bits, bytes):
        message.encoded = marks.bits
    else:
        message.ended = ended.index(marks.bits)
        message.length = marks.length
        message.undelivered = marks.undelivered
    return message


def _flattened(tuples: Iterable[tuple[int, ...]]) -> list[int]:
    """Lays tuples of numbers end to end, which is how a message stores them."""
    return [number for one in tuples for number in one]


def _in_tuples(numbers: Sequence[int], size: int) -> tuple[Any, ...]:
    """Undoes `_flattened` for tuples of this size. Raises `ValueError` if the last is incomplete."""
    columns = [numbers[first::size] for first in range(size)]
    return tuple(zip(*columns, strict=True))


def decode(text: str) -> RecipeCursor:
    """Reads the text of a recipe's cursor, and raises `CursorMismatchError` if it is damaged or too new."""
    with cursor.decoding():
        prefix = cursor.NEW_RECIPE_PREFIX if text.startswith(cursor.NEW_RECIPE_PREFIX) else cursor.RECIPE_PREFIX
        try:
            body = zlib.decompressobj().decompress(cursor.from_text(prefix, text), _MAX_BYTES)
        except zlib.error as error:
            raise ValueError(error) from None
        message = pb.RecipeCursor.FromString(body)
        cursor.check_revision(message.revision)
        names = [source.name for source in message.sources]
        if names != sorted(set(names)) or not message.rounds:
            raise ValueError("it has impossible sources")
        if sum(sum(leg.batch_sizes[1::2]) for one in message.rounds for leg in one.legs) > 8 * cursor.MAX_RANKS:
            raise ValueError("it has too many changes of layout")
        rounds = [_decode_round(one, names) for one in message.rounds]
        ended = _decode_ended_rounds(message.ended, rounds, names)
        sources = tuple(_decode_source(source, rounds, ended, names) for source in message.sources)
        history = _in_tuples(message.history, 2)
        if not all(steps and tokens for steps, tokens in history):
            raise ValueError("it has an impossible history")
        if message.packed and any(one.marks for source in sources for one in (source, *source.wider)):
            raise ValueError("it has leftovers of pools with packing")
        if not message.packed and any(source.width for source in sources):
            raise ValueError("it has whole rows without packing")
        steering = _decode_steering(message.steering, names) if message.HasField("steering") else None
    origin = Origin(message.step, message.turns, sources, history, revision=message.revision, steering=steering)
    advanced = tuple(one.advanced for one in message.sources)
    return RecipeCursor(
        seed=message.seed,
        packed=message.packed,
        origin=origin,
        round=rounds[0],
        advanced=advanced,
        so_far=message.so_far,
        whole=message.whole,
        weights=message.weights,
    )


def _decode_steering(message: pb.Steering, names: list[str]) -> Steering:
    """Reads the weights that the training loop had set. Raises `ValueError` unless they add up to 1."""
    if not (all(0 <= one <= 1 for one in message.weights) and math.isclose(sum(message.weights), 1)):
        raise ValueError("it has impossible weights")
    weights = tuple((name, weight) for name, weight in zip(names, message.weights, strict=True) if weight)
    return Steering(message.phase, message.written, weights, message.round_steps)


def _decode_round(message: pb.Round, names: list[str]) -> Round:
    """Reads a stored round, and raises `ValueError` if no run could have made it."""
    counts = tuple((name, count) for name, count in zip(names, message.counts, strict=True) if count)
    legs = tuple(cursor.decode_leg(leg, of_recipe=True) for leg in message.legs)
    rows = sum(count for _, count in counts)
    if not (
        0 < len(legs) <= cursor.MAX_LEGS
        and message.width
        and rows < _MAX_SLOTS
        and message.steps * len(counts) < _MAX_CELLS
    ):
        raise ValueError("it has an impossible round")
    cursor.check_narrowings(legs, len(message.narrowed))
    if not set(message.narrowed) <= dict(counts).keys():
        raise ValueError("it has an impossible round")
    layout = legs[0].layout
    taken = legs[0].steps
    if message.hold and (rows != message.steps * sum(layout.batch_sizes) or taken > message.steps * layout.microsteps):
        raise ValueError("it has an impossible round")
    return Round(
        first_step=message.first_step,
        steps=message.steps,
        counts=counts,
        legs=legs,
        width=message.width,
        hold=message.hold,
        bucket=message.bucket,
        leg_step=message.leg_step,
        dithered=message.dithered,
        narrowed=tuple(message.narrowed),
    )


def _decode_ended_rounds(messages: Sequence[pb.EndedRound], rounds: list[Round], names: list[str]) -> list[EndedRound]:
    """Reads the ended rounds, each of which may rest on earlier ones. Raises `ValueError` if they are impossible."""
    if len(messages) > MAX_LEFTOVERS or any(one.round >= len(rounds) for one in messages):
        raise ValueError("it has impossible leftovers")
    ended: list[EndedRound] = []
    for one in messages:
        round = rounds[one.round]
        if round.has_slots or [source.name for source in one.sources] != list(dict(round.counts)):
            raise ValueError("it has impossible leftovers")
        sources = tuple(_decode_source(source, rounds, ended, names) for source in one.sources)
        ended.append(EndedRound(round, sources, one.checksum))
    return ended


def _decode_source(
    message: pb.SourceState, rounds: list[Round], ended: list[EndedRound], names: list[str]
) -> SourceState:
    """Reads a source's stored state, and raises `ValueError` if no run could have made it."""
    leftovers = _decode_leftovers(message, rounds, ended)
    starts = [one.start if isinstance(one, Marks) else one[1] for one in leftovers]
    if not message.samples or max([message.offset, message.advanced, *starts]) >= _MAX_POSITION:
        raise ValueError("it has an impossible source")
    earlier = _in_tuples(message.earlier, 2)
    repackings = _decode_repackings(message, len(leftovers))
    if max([0, *message.shares_with, *message.apart_from]) >= len(names):
        raise ValueError("it has impossible sources")
    appended_samples, appended_tokens = message.appended or (0, 0)
    removed_samples, removed_tokens = message.removed or (0, 0)
    is_nested = any(one.wider or one.name != message.name for one in message.wider)
    if is_nested or len(message.wider) > cursor.MAX_LEGS or len(message.prior) not in (0, len(Prior._fields)):
        raise ValueError("it has impossible views")
    if max([message.promised, *message.prior, *message.removed]) >= _MAX_POSITION:
        raise ValueError("it has impossible views")
    return SourceState(
        name=message.name,
        data=message.data,
        shards=message.shards,
        samples=message.samples,
        tokens=message.tokens,
        earlier=earlier,
        leftovers=leftovers,
        offset=message.offset,
        given=message.given,
        width=message.width,
        room=message.room,
        repackings=repackings,
        insertions=_decode_insertions(message, len(leftovers), len(repackings)),
        appended=(appended_samples, appended_tokens),
        first_block=message.first_block,
        shares_with=tuple(names[number] for number in message.shares_with),
        prior=Prior(*message.prior) if message.prior else None,
        wider=tuple(_decode_source(one, rounds, ended, names) for one in message.wider),
        promised=message.promised,
        passed_filters=tuple(message.passed_filters),
        apart_from=tuple(names[number] for number in message.apart_from),
        removed=(removed_samples, removed_tokens),
        left_out=message.left_out,
        replacements=message.replacements,
    )


def _decode_leftovers(
    message: pb.SourceState, rounds: list[Round], ended: list[EndedRound]
) -> tuple[OpenDecks | Marks, ...]:
    """Reads a source's leftovers of both kinds, and raises `ValueError` if no run could have made them."""
    numbers, starts, skipped = (message.leftovers[first::3] for first in range(3))
    if len(numbers) + len(message.marks) > MAX_LEFTOVERS or not all(
        n < len(rounds) and rounds[n].has_slots and message.name in dict(rounds[n].counts) for n in numbers
    ):
        raise ValueError("it has impossible leftovers")
    leftovers: list[OpenDecks | Marks] = []
    leftovers += zip((rounds[number] for number in numbers), starts, skipped, strict=True)
    for one in message.marks:
        marks = _decode_marks(one, message.name, ended)
        if one.beneath > len(leftovers) or not 0 < marks.undelivered < marks.length:
            raise ValueError("it has impossible leftovers")
        leftovers.insert(one.beneath, marks)
    return tuple(leftovers)


def _decode_marks(message: pb.Marks, name: str, ended: list[EndedRound]) -> Marks:
    """Reads one source's marks, and raises `ValueError` if they have neither bits nor a round that could hold them."""
    if message.encoded:
        delivered = decode_marks(message.encoded)
        return Marks(message.step, message.start, len(delivered), int((~delivered).sum()), message.encoded)
    if message.ended >= len(ended) or message.length > dict(ended[message.ended].round.counts).get(name, 0):
        raise ValueError("it has impossible leftovers")
    return Marks(message.step, message.start, message.length, message.undelivered, ended[message.ended])


def _decode_repackings(message: pb.SourceState, leftovers: int) -> tuple[Repacking, ...]:
    """Reads where a supply changed the width of its rows, and raises `ValueError` if that is impossible."""
    repackings = tuple(Repacking(*one) for one in _in_tuples(message.repackings, 3))
    possible = all(
        message.width and one.leftovers <= leftovers and one.start < _MAX_POSITION and 0 < one.width < 2**31
        for one in repackings
    )
    if not possible or len(repackings) > MAX_LEFTOVERS:
        raise ValueError("it has impossible changes of width")
    return repackings


def _decode_insertions(message: pb.SourceState, leftovers: int, repackings: int) -> tuple[Insertion, ...]:
    """Reads where appended samples went into a supply, and raises `ValueError` if that is impossible."""
    insertions = tuple(Insertion(*one) for one in _in_tuples(message.insertions, 5))
    possible = all(
        one.leftovers <= leftovers
        and one.repackings <= repackings
        and 0 < one.shards_before < one.shards_after <= message.shards
        for one in insertions
    )
    largest = max([0, *message.insertions, *message.appended])
    if not possible or len(insertions) > MAX_LEFTOVERS or largest >= _MAX_POSITION:
        raise ValueError("it has impossible appends")
    return insertions
