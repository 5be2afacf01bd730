"""The stored datasets behind a source, with their samples and blocks numbered end to end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from streamshard.batching.fields import Field
from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import Ints, offsets_of
from streamshard.format.summary import Summary
from streamshard.source.episodes import Windowing, with_neighbours
from streamshard.source.loss_fields import SuppliedField
from streamshard.source.stored_dataset import Fields, StoredDataset, each_of

Supplied = Sequence[Sequence[SuppliedField]]


class Catalog:
    """The stored datasets of a source, read as one. `supplied` has the fields that a mix adds to each part."""

    def __init__(
        self, parts: Sequence[StoredDataset], supplied: Supplied = (), windows: Sequence[Windowing | None] = ()
    ) -> None:
        self.windows = windows or [None] * len(parts)
        self.parts = tuple(parts)
        self.stores = list(dict.fromkeys(part.store for part in parts))
        self.supplied = supplied or [()] * len(parts)
        manifests = [part.manifest for part in parts]
        self.part_blocks = offsets_of(np.array([len(one.blocks) for one in manifests]))
        self.samples = sum(one.samples for one in manifests)
        self.raw_bytes = sum(one.raw_bytes for one in manifests)
        self.first_samples = manifests[0].first_samples
        if len(parts) > 1:
            self.first_samples = offsets_of(np.concatenate([one.blocks["count"] for one in manifests]))

    def summary_of(self, part: int) -> Summary:
        """The summary of one of the parts, with the fields that are supplied for it."""
        summary = self.parts[part].summary
        for field in self.supplied[part]:
            summary = field.added_to_summary(summary)
        return summary

    @cached_property
    def episode_starts(self) -> Ints:
        """The first id of each episode, and then the number of samples. All the parts must have windows."""
        firsts = self.first_samples[self.part_blocks]
        by_part = (first + one.starts[:-1] for first, one in zip(firsts, self.windows, strict=False) if one)
        return np.concatenate([*by_part, [self.samples]])

    def ids_with_neighbours(self, ids: Ints, fields: Sequence[Field]) -> Ints:
        """Returns the ids that must be loaded for these samples: their own, and those in the fields' windows."""
        offsets = {offset for field in fields for offset in field.offsets}
        return with_neighbours(self.episode_starts, ids, offsets) if offsets else ids

    def blocks_of(self, ids: Ints) -> Ints:
        """The block that holds each of these samples."""
        return np.searchsorted(self.first_samples, ids, "right") - 1

    def blocks_and_starts(self, ids: Ints) -> tuple[Ints, Ints]:
        """For ids in rising order: the blocks that hold them, and where among the ids each block's begin."""
        first, last = self.blocks_of(ids[[0, -1]])
        if last - first > len(ids):
            return np.unique(self.blocks_of(ids), return_index=True)
        bounds = np.searchsorted(ids, self.first_samples[first : last + 2])
        used = np.flatnonzero(np.diff(bounds))
        return first + used, bounds[used]

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        """Fetches these rising blocks with at least these fields, and calls `use(number, samples)` for each."""
        by_part = np.split(numbers, np.searchsorted(numbers, self.part_blocks[1:-1]))

        def read(part: int) -> None:
            """Fetches the wanted blocks of one part, and adds the fields that are supplied for it."""
            first = int(self.part_blocks[part])
            supplied = self.supplied[part]
            needed = fields
            if fields is not None:
                supplied = supplied if any(one.name in fields for one in supplied) else ()
                needed = set(fields).union(*(one.reads for one in supplied))

            def complete(number: int, block: BlockSamples) -> None:
                """Adds the supplied fields to a block, and passes it on under its number among all parts."""
                for field in supplied:
                    block = field.added_to_block(block)
                use(first + number, block)

            self.parts[part].blocks(by_part[part] - first, complete, needed)

        list(each_of(self.parts)(read, [part for part, own in enumerate(by_part) if len(own)]))
