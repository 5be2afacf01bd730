"""Refusing a buffer that holds too few of the large blocks that row groups make when they stay in place."""

from __future__ import annotations

import math

from streamshard.errors import SettingsError
from streamshard.order.geometry import FEWEST_BLOCKS
from streamshard.order.population import Population

_MIB = 1 << 20
_LARGEST_USUAL_BLOCK = 1.25 * _MIB  # A writer's own blocks are smaller, unless they hold a single sample.


def check_buffer(population: Population, buffer_size: int, drawn_bytes: float = math.inf) -> None:
    """Raises `SettingsError` if the buffer holds too few of the large blocks of a dataset in place to shuffle.

    A buffer that holds the whole dataset, or all the `drawn_bytes` of an epoch, always will do.
    """
    large = [
        index
        for index, portion in zip(population.indexes, population.portions, strict=True)
        if index.in_place and portion.size and index.block_bytes > _LARGEST_USUAL_BLOCK
        if index.samples >= 2 * (len(index.first_samples) - 1)
    ]
    needs = [(min(FEWEST_BLOCKS * one.block_bytes, one.raw_bytes, drawn_bytes), one.block_bytes) for one in large]
    needed, block_bytes = max(needs, default=(0, 0))
    if buffer_size < needed:
        raise SettingsError(
            f"The data stays in place in row groups of about {block_bytes / _MIB:,.1f} MiB, and a buffer of "
            f"{buffer_size / _MIB:,.0f} MiB holds too few of them to shuffle well. Pass "
            f'buffer_size="{math.ceil(needed / _MIB)}MiB", or convert the data without --in-place.'
        )
