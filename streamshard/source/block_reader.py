"""Fetching a dataset's blocks from the field groups that are needed, and putting their samples side by side."""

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

_WAITING_BYTES = 16 << 20  # Of blocks that are decoded, and wait for the blocks of a larger field group.


class BlockReader:
    """Reads blocks from field groups, which count from 0. If `lenient`, it skips the samples of a damaged block."""

    def __init__(self, store: Store, contents: Manifest, lenient: bool) -> None:
        self._store = store
        self._manifest = contents
        self._lenient = lenient
        self._fields = field_groups.fields_of(contents.summary.type, contents.groups)
        self._types = [
            conformance.Types(field_groups.summary_of(contents.summary, set(own)).type) for own in self._fields
        ]
        self._offsets = functools.cache(lambda group: offsets_of(contents.blocks_of(group)["size"]))

    def __reduce__(self) -> tuple[object, ...]:
        return BlockReader, (self._store, self._manifest, self._lenient)

    def field_groups_with(self, fields: Collection[str] | None) -> list[int]:
        """The field groups that hold any of these top-level fields, or with None any field at all."""
        held = (own if fields is None else not set(fields).isdisjoint(own) for own in self._fields)
        return [group for group, holds in enumerate(held) if holds] or [0]

    def addresses(self, numbers: Ints, group: int) -> list[Range]:
        """Where these blocks of one field group lie in its files."""
        contents = self._manifest
        offsets = self._offsets(group)
        shards = np.searchsorted(contents.first_blocks, numbers, "right") - 1
        file_starts = offsets[contents.first_blocks[shards]]
        starts = offsets[numbers] - file_starts
        ends = offsets[numbers + 1] - file_starts
        names = (contents.shards[number].files[group].name for number in shards.tolist())
        return list(map(Range, names, starts.tolist(), ends.tolist()))

    def read(self, numbers: Ints, chosen: list[int], use: Callable[[int, BlockSamples], None]) -> None:
        """`use(number, samples)` for each of these blocks, with the fields of the `chosen` field groups."""
        records = [self._manifest.blocks_of(group)[numbers] for group in chosen]
        order = _fetching_order(np.array([one["raw_size"] for one in records], np.int64))
        addresses = [self.addresses(numbers, group) for group in chosen]
        listed = [one.tolist() for one in records]
        waiting: dict[int, dict[int, block.OpenBlock]] = {}
        types = [self._types[group] for group in chosen]
        skipped = set[int]()
        lock = threading.Lock()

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
    """The order in which to fetch each (field group, block) of this table of sizes.

    Some blocks at a time are fetched from one field group after another, the smallest first.
    So neighbours in a file share a request, and few bytes wait for the rest of their samples.
    """
    by_size = np.argsort(sizes.sum(1), kind="stable").tolist()
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes[by_size[:-1]].sum(0)) // _WAITING_BYTES)) + 1
    chunks = np.split(np.arange(sizes.shape[1]), cuts)
    return [(group, place) for chunk in chunks for group in by_size for place in chunk.tolist()]
