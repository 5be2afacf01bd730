"""The arguments that decide an order, checked and put in the form that `order` takes."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence, Set

from streamshard.arguments import one_of, switch, whole_number
from streamshard.errors import SettingsError
from streamshard.order.cursor import MAX_RANKS
from streamshard.order.settings import TAILS, Layout, Settings
from streamshard.storage.sizes import parse_size


def check_order(
    *,
    world_size: int = 1,
    virtual_ranks: int | None = None,
    batch_size: int | Sequence[int] | None = None,
    max_tokens: int | None = None,
    pack: int | None = None,
    pack_whole: bool = False,
    bucket: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    buffer_size: int | str | None = None,
    tail: str = "even",
) -> tuple[Settings, Layout]:
    tail, bucket, shuffle = one_of(tail, "tail", TAILS), switch(bucket, "bucket"), switch(shuffle, "shuffle")
    pack_whole = switch(pack_whole, "pack_whole")
    if bucket and batch_size is None and max_tokens is None:
        raise SettingsError("bucket=True needs batch_size or max_tokens.")
    if pack is not None and (batch_size is None or bucket or max_tokens is not None):
        raise SettingsError("pack needs batch_size, the rows in a batch, and goes with neither bucket nor max_tokens.")
    if pack_whole and pack is None:
        raise SettingsError("pack_whole=True needs pack, the tokens in a row.")
    width = 0 if pack is None else whole_number(pack, "pack", most=2**31 - 1)
    ranks = world_size = whole_number(world_size, "world_size", most=MAX_RANKS)
    if virtual_ranks is not None:
        ranks = whole_number(virtual_ranks, "virtual_ranks", most=MAX_RANKS)
        if ranks % world_size:
            raise SettingsError(f"virtual_ranks={ranks} must be a multiple of the world size, {world_size}.")
    budget = 0 if max_tokens is None else whole_number(max_tokens, "max_tokens")
    sizes = _batch_sizes(batch_size, ranks, "the world size" if virtual_ranks is None else "virtual_ranks", budget)
    buffer = 0 if buffer_size is None else parse_size(buffer_size, "buffer_size")
    seed = whole_number(seed, "seed", -(2**63), 2**64 - 1) % 2**64
    settings = Settings(seed, shuffle, bucket or bool(budget), tail, width, pack_whole)
    return settings, Layout(world_size, sizes, budget, buffer)


def _batch_sizes(batch_size: int | Sequence[int] | None, ranks: int, counted_by: str, budget: int) -> tuple[int, ...]:
    if batch_size is None:
        return (0 if budget else 1,) * ranks
    if not isinstance(batch_size, Iterable) or isinstance(batch_size, str | bytes | Mapping | Set):
        return (whole_number(batch_size, "batch_size"),) * ranks
    sizes = tuple(whole_number(size, "Each batch_size") for size in batch_size)
    if len(sizes) != ranks:
        raise SettingsError(
            f"batch_size lists {len(sizes)} sizes, but {counted_by} is {ranks}. Give one for each rank."
        )
    if budget and len(set(sizes)) > 1:
        warnings.warn(f"Under max_tokens all ranks have one row limit, the smallest given: {min(sizes)}.", stacklevel=4)
    return sizes
