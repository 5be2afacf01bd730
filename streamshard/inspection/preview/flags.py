"""The flags of `plan` and `find` that decide an order, as one value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from streamshard.loading.order_arguments import OrderArguments


@dataclass(frozen=True, kw_only=True)
class OrderFlags:
    """Some of a Dataset's `OrderArguments`. One that is None is left to a cursor, a guess or its default."""

    world_size: int | None = None
    virtual_ranks: int | None = None
    batch_size: int | Sequence[int] | None = None
    max_tokens: int | Mapping[str, int] | None = None
    pad_to_multiple_of: int | None = None
    buffer_size: int | str | None = None
    group_by: str | None = None
    step_lengths: str | None = None
    seed: int | None = None
    shuffle: bool | None = None
    tail: str | None = None
    bucket: bool | None = None
    pack: int | None = None
    pack_whole: bool | None = None
    order: int | None = None

    @property
    def has_budget(self) -> bool:
        return self.max_tokens is not None

    @property
    def has_budgets_by_name(self) -> bool:
        return isinstance(self.max_tokens, Mapping)

    @property
    def has_batch_size(self) -> bool:
        """Whether the size of a batch is set, in rows or in tokens."""
        return self.batch_size is not None or self.has_budget

    def as_dict(self) -> dict[str, Any]:
        """The flags that are set, by name, as reports print them."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def overridden_by(self, other: OrderFlags) -> OrderFlags:
        """These flags, with each that `other` sets in the place of their own."""
        return replace(self, **other.as_dict())

    def with_defaults(self) -> OrderArguments:
        """A Dataset's arguments: these flags, and the default of each that is not set."""
        return OrderArguments(**self.as_dict())
