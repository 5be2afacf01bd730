"""A position in a run, and the text that stands for it."""

from __future__ import annotations

import base64
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from streamshard._proto import cursor_pb2 as pb
from streamshard.errors import CursorMismatchError
from streamshard.format.checksums import with_checksum
from streamshard.order.recipes.state import Origin
from streamshard.order.recipes.timeline import Steering
from streamshard.order.settings import NEWEST_ORDER, NEWEST_REVISION, STEP_LENGTHS, Layout, Leg, Limit, Settings

RECIPE_PREFIX = "ssr1."
NEW_RECIPE_PREFIX = "ssr2."  # For a cursor with fields that the second release would pass over, so that it refuses it.
RECIPE_PREFIXES = (RECIPE_PREFIX, NEW_RECIPE_PREFIX)
MAX_RANKS = 1 << 20
MAX_LEGS = 256
MAX_TEXT = 1 << 16
_PREFIX = "ss1."
_NEW_MARK = 100  # Added to the order's version where the second release would give other batches, so that it refuses.


class KnownView(NamedTuple):
    """A view's digest, the samples that it has `left_out` if a cursor has room, and its `counts` in each dataset."""

    digest: bytes
    left_out: bytes = b""
    counts: tuple[int, ...] = ()


@dataclass(frozen=True)
class Position:
    """A step of an epoch. `legs` are its earlier steps that were taken with other layouts.

    `shards` is set while an epoch that began before an append is being finished: each dataset's shard count then.
    The rest is what a cursor has brought along: its `settings`, the numbers of the datasets in which its view
    truncates the `first_length_only`, and in a recipe its `origin`, which is the last edit. In a run whose
    view has ever been narrowed, `wider` are the views that this epoch had before, from the widest on.
    """

    epoch: int = 0
    step: int = 0
    legs: tuple[Leg, ...] = ()
    shards: tuple[int, ...] | None = None
    settings: Settings | None = None
    first_length_only: tuple[int, ...] = ()
    origin: Origin | None = None
    wider: tuple[KnownView, ...] | None = None

    @property
    def steering(self) -> Steering | None:
        """The weights that the training loop has set in a recipe, if any."""
        return self.origin.steering if self.origin else None

    def at(self, step: int) -> Position:
        """Returns the position at another step of the same epoch. Going back undoes the legs from that step on."""
        legs = []
        left = step
        for leg in self.legs:
            if left > 0:
                legs.append(replace(leg, steps=min(leg.steps, left)))
            left -= leg.steps
        return replace(self, step=step, legs=tuple(legs), wider=self.wider if legs else self.wider and ())

    def at_epoch(self, epoch: int) -> Position:
        """Returns the position at the start of another epoch of the same run, with no legs."""
        return replace(self, epoch=epoch, step=0, legs=(), shards=None, wider=self.wider and ())

    def all_legs(self, layout: Layout) -> tuple[Leg, ...]:
        """Returns the earlier legs, and one more for any steps that were taken since with this layout."""
        steps = self.step - sum(leg.steps for leg in self.legs)
        return (*self.legs, Leg(layout, steps)) if steps else self.legs


@dataclass(frozen=True)
class Cursor:
    """A position in an epoch, with digests of the `data` and the `view`, and the shard count of each dataset.

    Once a run has been narrowed, `views` are those of this epoch, from the widest to its own. Until then it
    `has_first_view` there, if the digest alone would not do. `replacements` count each dataset's replaced fields.
    """

    data: bytes
    shards: tuple[int, ...]
    view: bytes
    settings: Settings
    epoch: int
    legs: tuple[Leg, ...]
    views: tuple[KnownView, ...] = ()
    has_first_view: bool = False
    replacements: tuple[int, ...] = ()

    @property
    def step(self) -> int:
        return sum(leg.steps for leg in self.legs)

    def position_in(self, layout: Layout) -> Position:
        """Returns where a run with this layout goes on: in the last leg if its plan still holds, or in a new one."""
        if self.legs and not self.legs[-1].narrowings:
            *earlier, last = self.legs
            plan_steps, microsteps = divmod(last.steps, last.layout.microsteps)
            if last.layout == layout:
                return Position(self.epoch, self.step, tuple(earlier))
            if not microsteps and replace(last.layout, world_size=layout.world_size) == layout:
                step = self.step - last.steps + plan_steps * layout.microsteps
                return Position(self.epoch, step, tuple(earlier))
        return Position(self.epoch, self.step, self.legs)


def differences(taken: Settings, now: Settings) -> list[str]:
    """Describes each setting that differs between a cursor and a run, for an error message."""
    pairs = ((field.name, getattr(taken, field.name), getattr(now, field.name)) for field in fields(Settings))
    return [f"{name} was {old!r} and is now {new!r}" for name, old, new in pairs if old != new]


def encode(cursor: Cursor) -> str:
    """The text of a cursor."""
    settings = dict(vars(cursor.settings))
    order = settings.pop("order")
    legs = map(encode_leg, cursor.legs)
    message = pb.Cursor(
        order_version=order + _NEW_MARK * _is_new(cursor),
        data=cursor.data,
        shards=cursor.shards,
        view=cursor.view,
        epoch=cursor.epoch,
        legs=legs,
        views=(pb.KnownView(**one._asdict()) for one in cursor.views),
        has_first_view=cursor.has_first_view,
        replacements=cursor.replacements if any(cursor.replacements) else (),
        **settings,
    )
    return as_text(_PREFIX, message.SerializeToString())


def _is_new(cursor: Cursor) -> bool:
    """Whether the batches that follow may depend on a field that the second release would pass over."""
    settings = cursor.settings
    drops_short_groups = settings.revision > 0 and settings.tail == "drop"
    return len(cursor.views) > 1 or bool(settings.whole_parts) or drops_short_groups


def encode_leg(leg: Leg) -> pb.Leg:
    """A leg as a message, with its batch sizes as pairs of a size and how many consecutive ranks have it."""
    pairs = ((size, len(list(same))) for size, same in itertools.groupby(leg.layout.batch_sizes))
    limits = (pb.Limit(**limit._asdict()) for limit in leg.layout.limits)
    lists: dict[str, Any] = {"batch_sizes": itertools.chain.from_iterable(pairs), "limits": limits}
    return pb.Leg(**vars(leg.layout) | lists, steps=leg.steps, narrowings=leg.narrowings)


def can_be_loaded(cursor: Cursor) -> bool:
    """Whether the cursor is within the limits on its size."""
    try:
        decode(encode(cursor))
    except (CursorMismatchError, ValueError):
        return False
    return True


def as_text(prefix: str, body: bytes) -> str:
    """Encodes a cursor's bytes as the prefix, and then the bytes and their checksum in URL-safe Base64."""
    return prefix + base64.urlsafe_b64encode(with_checksum(body)).decode().rstrip("=")


def from_text(prefix: str, text: str) -> bytes:
    """Decodes what `as_text` has made, and raises `ValueError` for any other text."""
    if len(text) > MAX_TEXT:
        raise ValueError("it is too long")
    body = base64.urlsafe_b64decode(text.removeprefix(prefix) + "===")[:-4]
    if as_text(prefix, body) != text:
        raise ValueError("it fails its checksum")
    return body


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Turns the errors of reading a cursor into one for the user."""
    try:
        yield
    except (ValueError, DecodeError) as error:
        raise CursorMismatchError(f"The cursor is damaged, or is not a cursor: {error}.") from None


def check_revision(revision: int) -> None:
    """Refuses a cursor of a later release."""
    if revision > NEWEST_REVISION:
        raise CursorMismatchError(f"The cursor follows revision {revision} of the order. Upgrade streamshard.")


def decode(text: str) -> Cursor:
    """Reads the text of a cursor, and raises `CursorMismatchError` if it is damaged or too new."""
    if text.startswith(RECIPE_PREFIXES):
        raise CursorMismatchError("The cursor was taken in a recipe, and this run goes through a dataset's epochs.")
    with decoding():
        message = pb.Cursor.FromString(from_text(_PREFIX, text))
        views = tuple(KnownView(one.digest, one.left_out, tuple(one.counts)) for one in message.views)
        if (order := message.order_version - _NEW_MARK * (message.order_version > _NEW_MARK)) > NEWEST_ORDER:
            raise CursorMismatchError(f"The cursor has order version {order}. Upgrade streamshard.")
        check_revision(message.revision)
        if order < 1 or message.epoch > 2**32:
            raise ValueError("it has an impossible version or epoch")
        if len(message.legs) > MAX_LEGS or sum(sum(leg.batch_sizes[1::2]) for leg in message.legs) > 8 * MAX_RANKS:
            raise ValueError("it has too many changes of layout")
        legs = tuple(map(decode_leg, message.legs))
        if len(views) > MAX_LEGS:
            raise ValueError("it has too many views")
        check_narrowings(legs, len(views[1:]))
        if not message.bucket and any(leg.layout.max_tokens or leg.layout.limits for leg in legs):
            raise ValueError("it has a budget without bucketing")
        if (order == 1 or message.pack) and any(leg.layout.needs_order_2 for leg in legs):
            raise ValueError("it has settings that its order or its packing rules out")
    values = {field.name: getattr(message, field.name) for field in fields(Settings) if field.name != "order"}
    values["whole_parts"] = tuple(message.whole_parts)
    settings = Settings(**values, order=order)
    cursor = Cursor(message.data, tuple(message.shards), message.view, settings, message.epoch, legs, views)
    return replace(cursor, has_first_view=message.has_first_view, replacements=tuple(message.replacements))


def check_narrowings(legs: tuple[Leg, ...], count: int) -> None:
    """Raises `ValueError` unless the legs' views only ever narrow, and do so at most `count` times."""
    since = [count, *(leg.narrowings for leg in legs)]
    if since != sorted(since, reverse=True):
        raise ValueError("a leg has an impossible view")


def decode_leg(message: pb.Leg, of_recipe: bool = False) -> Leg:
    """Reads a stored leg, and raises `ValueError` if it is impossible.

    A recipe's leg may have no steps yet, and batch sizes of 0 for ranks that have taken its one step already.
    """
    sizes = message.batch_sizes[::2]
    counts = message.batch_sizes[1::2]
    limits = tuple(Limit(one.name, one.most, one.multiple) for one in message.limits)
    ranks = sum(counts)
    has_sizes = any(sizes) if of_recipe else all(sizes)
    is_bounded = has_sizes or message.max_tokens or limits
    if not (0 < message.world_size <= ranks <= MAX_RANKS and ranks % message.world_size == 0 and is_bounded):
        raise ValueError("a leg has an impossible layout")
    fewest_steps = 0 if of_recipe else 1
    if not fewest_steps <= message.steps < 2**62 or message.max_tokens >= 2**32 or message.buffer_size >= 2**63:
        raise ValueError("a leg has an impossible number of steps, budget or buffer size")
    limits_are_possible = all(0 < one.multiple <= one.most < 2**32 for one in limits)
    if message.step_lengths not in ("", *STEP_LENGTHS) or not limits_are_possible:
        raise ValueError("a leg has an impossible rule for its batches")
    layout = Layout(
        world_size=message.world_size,
        batch_sizes=tuple(size for size, count in zip(sizes, counts, strict=True) for _ in range(count)),
        max_tokens=message.max_tokens,
        buffer_size=message.buffer_size,
        limits=limits,
        group_by=message.group_by,
        step_lengths=message.step_lengths,
        replacements=message.replacements,
    )
    return Leg(layout, message.steps, message.narrowings)
