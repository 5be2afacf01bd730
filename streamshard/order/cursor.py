"""A position in a run, and the text that stands for it."""

from __future__ import annotations

import base64
import itertools
import zlib
from dataclasses import dataclass, fields, replace

from google.protobuf.message import DecodeError

from streamshard._proto import cursor_pb2 as pb
from streamshard.errors import CursorMismatchError
from streamshard.order.settings import Layout, Leg, Settings

ORDER_VERSION = 1
MAX_RANKS = 1 << 20
MAX_LEGS = 256
MAX_TEXT = 1 << 16
_PREFIX = "ss1."


@dataclass(frozen=True)
class Position:
    """A step of an epoch. `legs` are its earlier steps that were taken with other layouts.

    `shards` is set while an epoch that began before an append is being finished: each dataset's shard count then.
    """

    epoch: int = 0
    step: int = 0
    legs: tuple[Leg, ...] = ()
    shards: tuple[int, ...] | None = None

    def at(self, step: int) -> Position:
        """Another step of the same epoch. Going back undoes the legs from that step on."""
        legs, left = [], step
        for leg in self.legs:
            if left > 0:
                legs.append(Leg(leg.layout, min(leg.steps, left)))
            left -= leg.steps
        return replace(self, step=step, legs=tuple(legs))

    def at_epoch(self, epoch: int) -> Position:
        """The top of an epoch of the same run. Whatever does not belong to one epoch alone carries over."""
        return replace(self, epoch=epoch, step=0, legs=(), shards=None)

    def all_legs(self, layout: Layout) -> tuple[Leg, ...]:
        """The earlier legs, and then the steps taken since with this layout, if there are any."""
        steps = self.step - sum(leg.steps for leg in self.legs)
        return (*self.legs, Leg(layout, steps)) if steps else self.legs


@dataclass(frozen=True)
class Cursor:
    data: bytes
    shards: tuple[int, ...]
    view: bytes
    settings: Settings
    epoch: int
    legs: tuple[Leg, ...]

    @property
    def step(self) -> int:
        return sum(leg.steps for leg in self.legs)

    def position_in(self, layout: Layout) -> Position:
        """Where a run with this layout goes on: in the last leg if it can keep its plan, and otherwise in a new one."""
        if self.legs:
            *earlier, last = self.legs
            groups, partial = divmod(last.steps, last.layout.turns)
            if last.layout == layout:
                return Position(self.epoch, self.step, tuple(earlier))
            if not partial and replace(last.layout, world_size=layout.world_size) == layout:
                return Position(self.epoch, self.step - last.steps + groups * layout.turns, tuple(earlier))
        return Position(self.epoch, self.step, self.legs)


def differences(taken: Settings, now: Settings) -> list[str]:
    pairs = ((field.name, getattr(taken, field.name), getattr(now, field.name)) for field in fields(Settings))
    return [f"{name} was {old!r} and is now {new!r}" for name, old, new in pairs if old != new]


def encode(cursor: Cursor) -> str:
    message = pb.Cursor(
        order_version=ORDER_VERSION,
        data=cursor.data,
        shards=cursor.shards,
        view=cursor.view,
        epoch=cursor.epoch,
        **vars(cursor.settings),
    )
    for leg in cursor.legs:
        layout = leg.layout
        runs = ((size, len(list(run))) for size, run in itertools.groupby(layout.batch_sizes))
        message.legs.add(
            world_size=layout.world_size,
            batch_sizes=itertools.chain.from_iterable(runs),
            max_tokens=layout.max_tokens,
            buffer_size=layout.buffer_size,
            steps=leg.steps,
        )
    return _as_text(message.SerializeToString())


def can_be_loaded(cursor: Cursor) -> bool:
    """Whether the cursor is within the limits on its size."""
    try:
        decode(encode(cursor))
    except (CursorMismatchError, ValueError):
        return False
    return True


def _as_text(body: bytes) -> str:
    return _PREFIX + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "little")).decode().rstrip("=")


def decode(text: str) -> Cursor:
    try:
        if len(text) > MAX_TEXT:
            raise ValueError("it is too long")
        body = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "===")[:-4]
        if _as_text(body) != text:
            raise ValueError("it fails its checksum")
        message = pb.Cursor.FromString(body)
        if message.order_version > ORDER_VERSION:
            raise CursorMismatchError(f"The cursor has order version {message.order_version}. Upgrade streamshard.")
        if message.order_version != ORDER_VERSION or message.epoch > 2**32:
            raise ValueError("it has an impossible version or epoch")
        if len(message.legs) > MAX_LEGS or sum(sum(leg.batch_sizes[1::2]) for leg in message.legs) > 8 * MAX_RANKS:
            raise ValueError("it has too many changes of layout")
        legs = tuple(map(_decode_leg, message.legs))
        if not message.bucket and any(leg.layout.budget for leg in legs):
            raise ValueError("it has a budget without bucketing")
    except (ValueError, DecodeError) as error:
        raise CursorMismatchError(f"The cursor is damaged, or is not a cursor: {error}.") from None
    settings = Settings(**{field.name: getattr(message, field.name) for field in fields(Settings)})
    return Cursor(message.data, tuple(message.shards), message.view, settings, message.epoch, legs)


def _decode_leg(message: pb.Leg) -> Leg:
    sizes, counts = message.batch_sizes[::2], message.batch_sizes[1::2]
    ranks, limited = sum(counts), message.max_tokens or all(sizes)
    if not (0 < message.world_size <= ranks <= MAX_RANKS and ranks % message.world_size == 0 and limited):
        raise ValueError("a leg has an impossible layout")
    if not 0 < message.steps < 2**62 or message.max_tokens >= 2**32 or message.buffer_size >= 2**63:
        raise ValueError("a leg has an impossible number of steps, budget or buffer size")
    batch_sizes = tuple(size for size, count in zip(sizes, counts, strict=True) for _ in range(count))
    return Leg(Layout(message.world_size, batch_sizes, message.max_tokens, message.buffer_size), message.steps)
