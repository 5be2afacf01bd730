"""What it costs to read a sampler's own batches, which may need the same block again and again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamshard.format.field_groups import APART
from streamshard.order.epoch import Epoch
from streamshard.order.footprint import evenly
from streamshard.source.source import Source

_MEASURED_RANKS = 8


@dataclass(frozen=True)
class SamplerCost:
    """An epoch's steps, and what the busiest of the `measured_ranks` fetches if there is no cache."""

    batches: int
    steps: int
    filler: int
    dropped: int
    buffer_size: int
    loads: int
    bytes_read: int
    dataset_bytes: int
    buffer_to_read_once: int
    measured_ranks: int


def sampler_cost(source: Source, epoch: Epoch) -> SamplerCost:
    """Adds up the blocks of each load, in an epoch of a sampler's batches of one stored dataset."""
    plan, population = epoch.plan, epoch.population
    assert population.batches
    manifest = source.manifest
    groups = range(1 + len(manifest.groups))
    block_bytes = np.array([manifest.blocks_of(group)["size"] for group in groups], np.int64).sum(0)
    if manifest.input_folders:
        block_bytes += manifest.in_place * manifest.blocks_of(APART)["raw_size"]

    def read_by(rank: int) -> int:
        total, held = 0, np.zeros(0, np.int64)
        for batches in epoch.batches(range(epoch.length(rank)), rank, (0, 0)):
            total += int(block_bytes[np.setdiff1d(source.catalog.blocks_of(batches.ids), held)].sum())
            held = source.catalog.blocks_of(batches.last_ids)
        return total

    ranks = evenly(min(_MEASURED_RANKS, epoch.layout.world_size), epoch.layout.world_size).tolist()
    return SamplerCost(
        batches=len(population.batches),
        steps=epoch.length(0),
        filler=int((plan.schedule.ending[1] == 0).sum()) if plan.has_filler else 0,
        dropped=plan.schedule.dropped,
        buffer_size=plan.geometry.buffer_size,
        loads=plan.geometry.depth,
        bytes_read=max(map(read_by, ranks)),
        dataset_bytes=int(block_bytes.sum()),
        buffer_to_read_once=population.memory_of_all(population.batches.ids),
        measured_ranks=len(ranks),
    )
