"""The stored datasets behind a source, with their samples and blocks numbered end to end."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import Ints, offsets_of
from streamshard.source.stored_dataset import Fields, StoredDataset, each_of


class Catalog:
    def __init__(self, parts: Sequence[StoredDataset]) -> None:
        self.parts = tuple(parts)
        manifests = [part.manifest for part in parts]
        self.part_blocks = offsets_of(np.array([len(one.blocks) for one in manifests]))
        self.samples = sum(one.samples for one in manifests)
        self.raw_bytes = sum(one.raw_bytes for one in manifests)
        self.first_samples = manifests[0].first_samples
        if len(parts) > 1:
            self.first_samples = offsets_of(np.concatenate([one.blocks["count"] for one in manifests]))

    def blocks_of(self, ids: Ints) -> Ints:
        return np.searchsorted(self.first_samples, ids, "right") - 1

    def runs_of(self, ids: Ints) -> tuple[Ints, Ints]:
        """For ids in rising order: the blocks that hold them, and where among the ids each block's begin."""
        first, last = self.blocks_of(ids[[0, -1]])
        if last - first > len(ids):
            return np.unique(self.blocks_of(ids), return_index=True)
        bounds = np.searchsorted(ids, self.first_samples[first : last + 2])
        used = np.flatnonzero(np.diff(bounds))
        return first + used, bounds[used]

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        """`use(number, samples)` for each of these blocks, which are in rising order, with at least these fields."""

        def renumbered(first: int, number: int, rows: BlockSamples) -> None:
            use(first + number, rows)

        pieces = np.split(numbers, np.searchsorted(numbers, self.part_blocks[1:-1]))

        def read(part: int) -> None:
            first = int(self.part_blocks[part])
            self.parts[part].blocks(pieces[part] - first, functools.partial(renumbered, first), fields)

        list(each_of(self.parts)(read, [part for part, piece in enumerate(pieces) if len(piece)]))
