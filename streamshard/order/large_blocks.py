"""Refusing a buffer that holds too few of the large blocks that row groups make when they stay in place."""

from __future__ import annotations

import math

import numpy as np

from streamshard.errors import SettingsError
from streamshard.order.geometry import BOOKKEEPING, FEWEST_BLOCKS
from streamshard.order.population import Population
from streamshard.order.selection import Index

_MIB = 1 << 20
_LARGEST_USUAL_BLOCK = 1.25 * _MIB  # A writer's own blocks are smaller, unless they hold a single sample.


def check_buffer(population: Population, buffer_size: int, drawn_bytes: float = math.inf) -> None:
    """Raises `SettingsError` if the buffer holds too few of the large blocks of a dataset in place to shuffle.

    A buffer that holds the whole dataset, or all the `drawn_bytes` of an epoch, always will do.
    """
    for_each = zip(population.indexes, population.portions, strict=True)
    needs = [_needs(index) for index, portion in for_each if index.in_place and portion.size]
    needed, block_bytes = max(needs, default=(0, 0))
    needed = min(needed, drawn_bytes)
    if buffer_size < needed:
        raise SettingsError(
            f"The data stays in place in row groups that take about {block_bytes / _MIB:,.1f} MiB each, and a buffer "
            f"of {buffer_size / _MIB:,.0f} MiB holds too few of them to shuffle well. Pass "
            f'buffer_size="{math.ceil(needed / _MIB)}MiB", or convert the data without --in-place.'
        )


def _needs(index: Index) -> tuple[float, float]:
    """The buffer that a dataset's blocks need, or 0 if they are not large, and the bytes that one takes in it."""
    counts = np.diff(index.first_samples)
    sizes = index.block_sizes() + BOOKKEEPING * counts
    # The block of an average sample, since many small row groups do nothing to mix the samples of the large ones.
    typical = float(np.average(sizes, weights=counts))
    if typical <= _LARGEST_USUAL_BLOCK or index.samples < 2 * len(counts):
        return 0, typical
    return min(FEWEST_BLOCKS * typical, int(sizes.sum())), typical
