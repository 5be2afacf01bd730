"""Everything besides the data and the epoch that an order depends on."""

from __future__ import annotations

from dataclasses import dataclass

TAILS = ("even", "drop", "uneven")


@dataclass(frozen=True)
class Settings:
    """What must stay the same for as long as a cursor is used."""

    seed: int = 0
    shuffle: bool = True
    bucket: bool = False
    tail: str = "even"
    pack: int = 0  # The tokens in a packed row, or 0.
    pack_whole: bool = False


@dataclass(frozen=True)
class Budget:
    """The limits on a batch under `max_tokens`; `max_rows` is 0 where there is no limit on rows."""

    max_tokens: int
    max_rows: int


# How a sample's cost is measured: under a budget as its share of a batch, and with None as its length.
Measure = Budget | None


@dataclass(frozen=True)
class Layout:
    """How an epoch is dealt out, which may change at any step.

    `batch_sizes` has an entry for each virtual rank. For it, `max_tokens` and `buffer_size`, 0 means not given.
    """

    world_size: int
    batch_sizes: tuple[int, ...]
    max_tokens: int = 0
    buffer_size: int = 0

    @property
    def virtual_ranks(self) -> int:
        return len(self.batch_sizes)

    @property
    def turns(self) -> int:
        """How many virtual ranks each real rank stands for."""
        return self.virtual_ranks // self.world_size

    @property
    def budget(self) -> Budget | None:
        return Budget(self.max_tokens, min(self.batch_sizes)) if self.max_tokens else None


@dataclass(frozen=True)
class Leg:
    """Some steps of an epoch, taken with one layout."""

    layout: Layout
    steps: int
