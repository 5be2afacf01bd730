"""Where a recipe's run stands."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from streamshard.order.id_set import Bools
from streamshard.order.recipes.slots import Round
from streamshard.order.recipes.supply import NO_PRIOR, Prior
from streamshard.order.recipes.timeline import History, Steering
from streamshard.order.settings import NEWEST_REVISION

MAX_LEFTOVERS = 128  # Of one source at a time. A cursor holds no more ended rounds either.
# An interrupted round of slots, a position on the supply beneath, and the number of the round's slot that lay there.
# Cursors hold a digest of its `repr`, so it must stay a plain tuple.
OpenDecks = tuple[Round, int, int]


class Repacking(NamedTuple):
    """Where a supply that is packed whole changes the `width` of its rows: at `start`, above so many leftovers."""

    leftovers: int
    start: int
    width: int


class Insertion(NamedTuple):
    """Where the samples of an append go into a supply: at `start`, above so many leftovers and repackings."""

    leftovers: int
    repackings: int
    start: int
    shards_before: int
    shards_after: int


@dataclass(frozen=True, eq=False)
class EndedRound:
    """A round of pools that an append ended, with its `sources` at its start, so that it can be planned again.

    That tells which of each source's positions it had `delivered`. A cursor holds only their `checksum`.
    """

    round: Round
    sources: tuple[SourceState, ...]
    checksum: int
    delivered: dict[str, Bools] = field(default_factory=dict, repr=False)


class Marks(NamedTuple):
    """Which of `length` positions from `start` on a round of pools had delivered, when an append ended it at a `step`.

    The first is one of the `undelivered`, and the last is not. `bits` has a bit for each, or else the round itself.
    """

    step: int
    start: int
    length: int
    undelivered: int
    bits: bytes | EndedRound


@dataclass(frozen=True)
class SourceState:
    """One source at the last edit, whether or not the recipe still has it.

    Its supply is its passes, wrapped in each of the `leftovers`, `repackings` and `insertions`. `offset` is how far
    that supply is used up, and `given` is all that the source has given in the run. Both count tokens when packing, and
    otherwise samples.

    A source that is packed whole has a `width`, and the `room` of one pass in such rows. Cursors hold a digest of the
    `repr`, which therefore leaves out all from `width` on.

    A source whose view has been narrowed has a `prior`. Until the pass then under way is over, it also has its states
    in the `wider` views, from the widest on, each with what was `promised` to a round of pools. That lies in front of
    its passes, beneath all else. `removed` are the samples and tokens that such rounds have left out.
    """

    name: str
    data: bytes  # A digest of the samples and the view.
    shards: int
    samples: int  # In one pass.
    tokens: int
    earlier: tuple[tuple[int, int], ...] = ()  # For each version before an append: its shards, and its passes.
    leftovers: tuple[OpenDecks | Marks, ...] = ()
    offset: int = 0
    given: int = 0
    width: int = field(default=0, repr=False)
    room: int = field(default=0, repr=False)
    repackings: tuple[Repacking, ...] = field(default=(), repr=False)
    insertions: tuple[Insertion, ...] = field(default=(), repr=False)
    appended: tuple[int, int] = field(default=(0, 0), repr=False)  # The samples and tokens of all insertions so far.
    first_block: bytes = field(default=b"", repr=False)  # A digest that tells the stored dataset, whatever the view.
    shares_with: tuple[str, ...] = field(default=(), repr=False)  # Sources that have, or may have, some of its samples.
    prior: Prior | None = field(default=None, repr=False)
    wider: tuple[SourceState, ...] = field(default=(), repr=False)
    promised: int = field(default=0, repr=False)
    passed_filters: tuple[int, ...] = field(default=(), repr=False)  # Those that all its wider views' samples pass.
    apart_from: tuple[str, ...] = field(default=(), repr=False)  # Sources proved to have no sample of those views.
    removed: tuple[int, int] = field(default=(0, 0), repr=False)
    left_out: bytes = field(default=b"", repr=False)  # As in a `KnownView`.
    replacements: int = field(default=0, repr=False)  # How often its dataset's index fields have been replaced.

    @property
    def slotted_leftovers(self) -> list[OpenDecks]:
        """Those of the `leftovers` that rounds of slots have left."""
        return [one for one in self.leftovers if not isinstance(one, Marks)]

    @property
    def marks(self) -> dict[int, Marks]:
        """The other `leftovers`, by the number of all that lie beneath each."""
        return {beneath: one for beneath, one in enumerate(self.leftovers) if isinstance(one, Marks)}

    @property
    def passes_in_wider_views(self) -> int:
        """The passes that it began before it was last narrowed."""
        return (self.prior or NO_PRIOR).passes

    def advanced_by(self, amount: int) -> SourceState:
        """Returns the state once the source has given so many more positions of its supply."""
        return replace(self, offset=self.offset + amount, given=self.given + amount)

    def estimate(self, amount: int, packed: bool) -> dict[str, float]:
        """Estimates the samples, tokens and passes in an `amount` that it has given, without opening its data."""
        prior = self.prior or NO_PRIOR
        in_one_pass = self.room or (self.tokens if packed else self.samples)
        passes = (amount - prior.amount) / max(1, in_one_pass)
        return {
            "samples": max(0, prior.samples + round(passes * self.samples) - self.removed[0]),
            "tokens": max(0, prior.tokens + round(passes * self.tokens) - self.removed[1]),
            "passes": max(0.0, prior.passes + passes),
        }


def marks_in(states: Iterable[SourceState]) -> Iterator[Marks]:
    """Yields the marks of these states and of their wider ones."""
    for state in states:
        for one in (*state.wider, state):
            yield from one.marks.values()


def ended_rounds(states: Iterable[SourceState]) -> list[EndedRound]:
    """Returns the ended rounds that these states rest on, each after those that its own sources rest on."""
    found: dict[EndedRound, None] = {}

    def add(own: Iterable[SourceState]) -> None:
        for marks in marks_in(own):
            if isinstance(marks.bits, EndedRound) and marks.bits not in found:
                add(marks.bits.sources)
                found[marks.bits] = None

    add(states)
    return list(found)


@dataclass(frozen=True, eq=False)
class Origin:
    """A run's start or its last edit, from which all its later steps follow.

    Each real rank had taken `microsteps` of the step's batches. If a round of pools was `interrupted`, that ends first.
    `known` is the start of a later round and how far each source has advanced by then, so none before is planned.
    `steering` has any weights that the training loop has set.
    """

    step: int = 0
    microsteps: int = 0
    sources: tuple[SourceState, ...] = ()
    history: History = ()
    interrupted: Round | None = None
    known: tuple[int, dict[str, int]] | None = None
    revision: int = NEWEST_REVISION
    steering: Steering | None = None


@dataclass(frozen=True)
class RecipeCursor:
    """A position in a recipe. At the start of this `round`, each source had `advanced` so far beyond the origin."""

    seed: int
    packed: bool
    origin: Origin
    round: Round
    advanced: tuple[int, ...]
    so_far: bytes  # A digest of what has decided the steps from the origin to the end of this round.
    whole: bytes  # A digest of the whole recipe.
    weights: bytes = b""  # A digest of the phases' lengths and weights alone.

    def at_round_start(self) -> list[SourceState]:
        """Returns each source's state at the start of the round."""
        sources = zip(self.origin.sources, self.advanced, strict=True)
        return [source.advanced_by(amount) for source, amount in sources]

    @property
    def step(self) -> tuple[int, int]:
        """The step, and how many microsteps of it each real rank has taken."""
        steps, microsteps = divmod(self.round.legs[-1].steps, self.round.legs[-1].layout.microsteps)
        return self.round.leg_step + steps, microsteps
