"""Everything besides the data and the epoch that an order depends on."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:  # `streamshard --help` imports this module, and should not wait for numpy.
    import numpy as np
    from numpy.typing import NDArray

TAILS = ("even", "drop", "uneven")
STEP_LENGTHS = ("mixed", "alike")
NEWEST_ORDER = 2
# A run keeps the revision with which it began. Under revision 0, `group_by` with tail="drop" has short batches, and
# neither a chat that is longer than a row nor bucketing without a length is refused.
NEWEST_REVISION = 1
LENGTH = "_length"
SOURCE = "_source"
_Numbers = TypeVar("_Numbers", int, "NDArray[np.int64]")


@dataclass(frozen=True)
class Settings:
    """What must stay the same for as long as a cursor is used.

    If only some datasets of a mix are packed whole, `whole_parts` has their numbers in place of `pack_whole`. Recipes'
    cursors hold a digest of the `repr`, which therefore leaves out the last two fields.
    """

    seed: int = 0
    shuffle: bool = True
    bucket: bool = False
    tail: str = "even"
    pack: int = 0  # The tokens in a packed row, or 0.
    pack_whole: bool | None = False
    order: int = 1
    whole_parts: tuple[int, ...] = field(default=(), repr=False)
    revision: int = field(default=NEWEST_REVISION, repr=False)

    def packs_whole(self, part: int) -> bool:
        """Whether the samples of this part are packed without being cut."""
        return bool(self.pack_whole) or part in self.whole_parts


class Limit(NamedTuple):
    """In a batch, the rows times the longest of this length, rounded up to a `multiple`, stay within `most`."""

    name: str
    most: int
    multiple: int = 1


@dataclass(frozen=True)
class Budget:
    """The limits on a batch whose number of rows varies, with 0 for no limit.

    Where `max_tokens` alone, on the length as it is stored, does not say all, `limits` take its place.
    """

    max_tokens: int
    max_rows: int
    limits: tuple[Limit, ...] = ()
    group_by: str = ""

    @property
    def bounds_lengths(self) -> bool:
        """Whether it limits tokens, and not only rows or groups."""
        return bool(self.max_tokens or self.limits)

    @property
    def each_limit(self) -> tuple[Limit, ...]:
        """All its limits on lengths, with a plain `max_tokens` as one of them."""
        if self.limits or not self.max_tokens:
            return self.limits
        return (Limit(LENGTH, self.max_tokens),)


# How a sample's cost is measured: under a budget as its share of a batch, and with None as its length.
Measure = Budget | None


@dataclass(frozen=True)
class Layout:
    """How an epoch is dealt out, which may change at any step.

    `batch_sizes` has an entry for each virtual rank. For it, `max_tokens` and `buffer_size`, 0 means not given.
    `step_lengths` is empty where it is the default. `replacements` counts how often its `index_fields` were replaced.
    """

    world_size: int
    batch_sizes: tuple[int, ...]
    max_tokens: int = 0
    buffer_size: int = 0
    limits: tuple[Limit, ...] = ()
    group_by: str = ""
    step_lengths: str = ""
    replacements: int = field(default=0, repr=False)

    @property
    def index_fields(self) -> list[str]:
        """The names of the columns whose values decide its batches."""
        return [*(limit.name for limit in self.limits), *([self.group_by] if self.group_by else [])]

    @property
    def virtual_ranks(self) -> int:
        return len(self.batch_sizes)

    @property
    def microsteps(self) -> int:
        """How many virtual ranks each real rank stands for."""
        return self.virtual_ranks // self.world_size

    def to_virtual(self, step: int, rank: int) -> tuple[int, int]:
        """The step of the plan, and the virtual rank, that a real rank's step stands for."""
        plan_step, microstep = divmod(step, self.microsteps)
        return plan_step, rank * self.microsteps + microstep

    def to_real(self, plan_step: _Numbers, virtual_rank: _Numbers) -> tuple[_Numbers, _Numbers]:
        """The step and the real rank that take a virtual rank's batch. It undoes `to_virtual`, also for arrays."""
        rank = virtual_rank // self.microsteps
        microstep = virtual_rank % self.microsteps
        return plan_step * self.microsteps + microstep, rank

    def plan_steps_taken(self, steps: int, virtual_rank: _Numbers) -> _Numbers:
        """How many steps of the plan a virtual rank has taken, once the real ranks have taken these."""
        whole, microsteps = divmod(steps, self.microsteps)
        return whole + (virtual_rank % self.microsteps < microsteps)

    @property
    def budget(self) -> Budget | None:
        """The limits on each batch, or None if every batch simply has its `batch_size`."""
        if self.max_tokens or self.limits or self.group_by:
            return Budget(self.max_tokens, min(self.batch_sizes), self.limits, self.group_by)
        return None

    def fill(self, tokens: int, batches: int) -> float | None:
        """The share of these batches' budget that so many tokens use, or None if the stored length has no budget."""
        return tokens / (batches * self.max_tokens) if self.max_tokens else None

    @property
    def needs_order_2(self) -> bool:
        """Whether it has a setting that order 1 lacks."""
        return bool(self.limits or self.group_by or self.step_lengths)

    def default_step_lengths(self, bucket: bool) -> str:
        """Returns "alike" for bucketed batches of fixed size, where ranks would wait for the longest, or "mixed"."""
        return "alike" if bucket and not (self.max_tokens or self.limits) else "mixed"


@dataclass(frozen=True)
class Leg:
    """Some steps of an epoch, taken with one layout and one view, which has had so many `narrowings` since."""

    layout: Layout
    steps: int
    narrowings: int = 0


def narrowed_after(legs: tuple[Leg, ...], times: int = 1) -> tuple[Leg, ...]:
    """Returns the legs with so many more narrowings counted since each."""
    return tuple(replace(leg, narrowings=leg.narrowings + times) for leg in legs)
