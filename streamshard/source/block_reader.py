"""Fetching a dataset's blocks from the groups that hold some fields, and putting their samples side by side."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Collection

import numpy as np

from streamshard.errors import CorruptDataError
from streamshard.format import block, conformance, field_groups
from streamshard.format.block_samples import BlockSamples
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Ints, offsets_of
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store

_WAITING_BYTES = 16 << 20  # Of blocks that are decoded, and wait for their samples' fields in a larger group.


class BlockReader:
    """Groups are numbered from the first, which is 0. If `lenient`, it passes over samples with a damaged block."""

    def __init__(self, store: Store, contents: Manifest, lenient: bool) -> None:
        self._store, self._manifest, self._lenient = store, contents, lenient
        self._fields = field_groups.fields_of(contents.summary.type, contents.groups)
        self._types = [
            conformance.Types(field_groups.summary_of(contents.summary, set(own)).type) for own in self._fields
        ]
        self._offsets = functools.cache(lambda group: offsets_of(contents.blocks_of(group)["size"]))

    def __reduce__(self) -> tuple[object, ...]:
        return BlockReader, (self._store, self._manifest, self._lenient)

    def groups_with(self, fields: Collection[str] | None) -> list[int]:
        """The groups that hold any of these top-level fields, or with None any field at all."""
        held = (own if fields is None else not set(fields).isdisjoint(own) for own in self._fields)
        return [group for group, holds in enumerate(held) if holds] or [0]

    def addresses(self, numbers: Ints, group: int) -> list[Range]:
        contents, offsets = self._manifest, self._offsets(group)
        shards = np.searchsorted(contents.first_blocks, numbers, "right") - 1
        starts, ends = (offsets[numbers + n] - offsets[contents.first_blocks[shards]] for n in (0, 1))
        names = (contents.shards[number].files[group].name for number in shards.tolist())
        return list(map(Range, names, starts.tolist(), ends.tolist()))

    def read(self, numbers: Ints, chosen: list[int], use: Callable[[int, BlockSamples], None]) -> None:
        """`use(number, samples)` for each of these blocks, with the fields of the `chosen` groups."""
        records = [self._manifest.blocks_of(group)[numbers] for group in chosen]
        order = _fetching_order(np.array([one["raw_size"] for one in records], np.int64))
        addresses, listed = [self.addresses(numbers, group) for group in chosen], [one.tolist() for one in records]
        waiting: dict[int, dict[int, block.OpenBlock]] = {}
        types, skipped, lock = [self._types[group] for group in chosen], set[int](), threading.Lock()

        def decode(position: int, frame: memoryview) -> None:
            which, place = order[position]
            count, _, raw_size, checksum, _ = listed[which][place]
            opened = [block.OpenBlock(frame, raw_size, checksum, count)]
            types[which].check_names(opened[0].schema.positions)
            if len(chosen) > 1:
                with lock:
                    pieces = waiting.setdefault(place, {})
                    pieces[which] = opened[0]
                    if len(pieces) < len(chosen):
                        return
                opened = [pieces[n] for n in range(len(chosen))]
            try:
                use(numbers.item(place), BlockSamples(opened, types))
            except MemoryError:
                raise block.too_large(raw_size) from None
            waiting.pop(place, None)  # Not sooner, since a block that `use` refuses is fetched again.

        def skip(position: int, error: CorruptDataError) -> None:
            with lock:
                if (place := order[position][1]) in skipped:
                    return
                skipped.add(place)
            first, end = self._manifest.first_samples[numbers[place] :][:2]
            self._store.count("damaged_blocks")
            warnings.warn(f"Skipping samples {first:,} to {end - 1:,}, which are damaged: {error}", stacklevel=1)

        ranges = [addresses[which][place] for which, place in order]
        read_ranges(self._store, ranges, decode, damaged=skip if self._lenient else None)


def _fetching_order(sizes: Ints) -> list[tuple[int, int]]:
    """Each (group, block) of this table of sizes. A run of blocks goes a group at a time, the smallest group first.

    So neighbours in a file share a request, and few bytes wait for the rest of their samples.
    """
    by_size = np.argsort(sizes.sum(1), kind="stable").tolist()
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes[by_size[:-1]].sum(0)) // _WAITING_BYTES)) + 1
    runs = np.split(np.arange(sizes.shape[1]), cuts)
    return [(group, place) for run in runs for group in by_size for place in run.tolist()]
