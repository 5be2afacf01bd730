"""Fetching a dataset's blocks from the field groups that are needed, and putting their samples side by side."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamshard.errors import CorruptDataError
from streamshard.format import block, conformance, field_groups, places
from streamshard.format.block_samples import BlockSamples
from streamshard.format.field_groups import APART
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Ints, offsets_of
from streamshard.source.input_reader import BlockInPlace, Damaged, InputReader, selected
from streamshard.storage.paged_store import PagedStore
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store
from streamshard.storage.threads import run_all

_WAITING_BYTES = 16 << 20  # Of blocks that are decoded, and wait for the blocks of a larger field group.
_SPARE = 50  # Beside values in place, a request for small blocks may fetch one byte in so many that it does not need.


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
        self._offsets = functools.cache(lambda field_group: offsets_of(contents.blocks_of(field_group)["size"]))
        self._inputs = InputReader(store, self._types[APART]) if contents.input_folders else None

    def __reduce__(self) -> tuple[object, ...]:
        return BlockReader, (self._store, self._manifest, self._lenient)

    def field_groups_with(self, fields: Collection[str] | None) -> list[int]:
        """The field groups that hold any of these top-level fields, or with None any field at all."""
        held = (own if fields is None else not set(fields).isdisjoint(own) for own in self._fields)
        return [field_group for field_group, holds in enumerate(held) if holds] or [0]

    def addresses(self, numbers: Ints, field_group: int) -> list[Range]:
        """Where these blocks of one field group lie in its files."""
        contents = self._manifest
        offsets = self._offsets(field_group)
        shards = contents.shards_of(numbers)
        file_starts = offsets[contents.first_blocks[shards]]
        starts = offsets[numbers] - file_starts
        ends = offsets[numbers + 1] - file_starts
        names = (contents.shards[number].files[field_group].name for number in shards.tolist())
        return list(map(Range, names, starts.tolist(), ends.tolist()))

    def read(self, numbers: Ints, fields: Collection[str] | None, use: Callable[[int, BlockSamples], None]) -> None:
        """Fetches these blocks with at least these top-level fields, and calls `use(number, samples)` for each."""
        chosen = self.field_groups_with(fields)
        if self._inputs and APART in chosen:
            in_place = self._manifest.in_place[numbers]
            others = [field_group for field_group in chosen if field_group != APART]
            sizes = np.zeros(in_place.sum(), np.int64)
            for field_group in others:
                sizes += self._manifest.blocks_of(field_group)["raw_size"][numbers[in_place]]
            if len(sizes):
                for some in _few_at_a_time(numbers[in_place], sizes):
                    self._read_in_place(self._inputs, some, fields, others, use)
            numbers = numbers[~in_place]
        self._read_stored(self._store, numbers, chosen, use, self._skipper(numbers))

    @functools.cached_property
    def _spare_bytes(self) -> int:
        """How many unneeded bytes a request for a small block may fetch, so that neighbours share it."""
        contents = self._manifest
        return 0 if self._store.local else contents.bytes_in_place // int(contents.in_place.sum()) // _SPARE

    @functools.cached_property
    def _small_blocks(self) -> Store:
        """The store for the blocks that go with values in place. Each would otherwise cost a request of its own."""
        sizes = {file.name: file.size for file in self._manifest.files}
        return PagedStore(self._store, sizes, self._spare_bytes) if self._spare_bytes else self._store

    def _read_in_place(
        self,
        inputs: InputReader,
        numbers: Ints,
        fields: Collection[str] | None,
        others: list[int],
        use: Callable[[int, BlockSamples], None],
    ) -> None:
        """Fetches the blocks' places together with the `others` of their field groups, and then the values."""
        contents = self._manifest
        records = contents.blocks_of(APART)[numbers]
        shards = contents.shards_of(numbers).tolist()
        store = self._small_blocks
        gap = self._spare_bytes
        skip = self._skipper(numbers)
        stored: dict[int, BlockSamples] = {}
        placed: dict[int, BlockInPlace] = {}

        def note(place: int, frame: memoryview) -> None:
            """Decodes and keeps the places of one block."""
            count, _, _, checksum, _ = records.item(place)
            folder = contents.shards[shards[place]].files[APART].inputs
            placed[place] = BlockInPlace(folder, selected(places.decode(frame, checksum), fields), count)

        fetches: list[Callable[[], object]] = [
            lambda: read_ranges(store, self.addresses(numbers, APART), note, gap, skip)
        ]
        if others:
            fetches.append(lambda: self._read_stored(store, numbers, others, stored.__setitem__, skip, gap))
        run_all(lambda fetch: fetch(), fetches, 1 if self._store.local else len(fetches))  # type: ignore[arg-type]
        whole = [place for place in sorted(placed) if not others or numbers.item(place) in stored]

        def complete(position: int, values: pa.Array) -> None:
            """Joins a block's values in place to its stored fields, and passes it to `use`."""
            number = numbers.item(whole[position])
            use(number, replace(stored.get(number, BlockSamples((), ())), in_place=values))

        damaged = (lambda position, error: skip(whole[position], error)) if skip else None
        inputs.read([placed[place] for place in whole], complete, damaged)

    def _read_stored(
        self,
        store: Store,
        numbers: Ints,
        chosen: list[int],
        use: Callable[[int, BlockSamples], None],
        skip: Damaged | None,
        gap: int = 0,
    ) -> None:
        """Fetches and opens blocks that lie in the shards, and calls `use` once all field groups of one have come."""
        records = [self._manifest.blocks_of(field_group)[numbers] for field_group in chosen]
        order = _fetching_order(np.array([one["raw_size"] for one in records], np.int64))
        addresses = [self.addresses(numbers, field_group) for field_group in chosen]
        listed = [one.tolist() for one in records]
        waiting: dict[int, dict[int, block.OpenBlock]] = {}
        types = [self._types[field_group] for field_group in chosen]
        lock = threading.Lock()

        def decode(position: int, frame: memoryview) -> None:
            """Opens one fetched block, and passes it to `use` if its other field groups are here too."""
            which, place = order[position]
            count, _, raw_size, checksum, _ = listed[which][place]
            opened = [block.OpenBlock(frame, raw_size, checksum, count)]
            types[which].check_names(opened[0].schema.positions)
            if len(chosen) > 1:
                with lock:
                    arrived = waiting.setdefault(place, {})
                    arrived[which] = opened[0]
                    if len(arrived) < len(chosen):
                        return
                opened = [arrived[n] for n in range(len(chosen))]
            try:
                use(numbers.item(place), BlockSamples(opened, types))
            except MemoryError:
                raise block.too_large(raw_size) from None
            waiting.pop(place, None)  # Not sooner, since a block that `use` refuses is fetched again.

        ranges = [addresses[which][place] for which, place in order]
        damaged = (lambda position, error: skip(order[position][1], error)) if skip else None
        read_ranges(store, ranges, decode, gap, damaged)

    def _skipper(self, numbers: Ints) -> Damaged | None:
        """Returns a callback that warns of a damaged block and counts it once, or None if damage is to be raised."""
        skipped = set[int]()
        lock = threading.Lock()

        def skip(place: int, error: CorruptDataError) -> None:
            with lock:
                if place in skipped:
                    return
                skipped.add(place)
            first, end = self._manifest.first_samples[numbers[place] :][:2]
            self._store.count("damaged_blocks")
            warnings.warn(f"Skipping samples {first:,} to {end - 1:,}, which are damaged: {error}", stacklevel=1)

        return skip if self._lenient else None


def _few_at_a_time(items: Ints, waiting: Ints) -> list[Ints]:
    """Splits the items into chunks whose `waiting` bytes add up to about `_WAITING_BYTES`."""
    return np.split(items, np.flatnonzero(np.diff(np.cumsum(waiting) // _WAITING_BYTES)) + 1)


def _fetching_order(sizes: Ints) -> list[tuple[int, int]]:
    """The order in which to fetch each (field group, block) of this table of sizes.

    Some blocks at a time are fetched from one field group after another, the smallest first.
    So neighbours in a file share a request, and few bytes wait for the rest of their samples.
    """
    by_size = np.argsort(sizes.sum(1), kind="stable").tolist()
    chunks = _few_at_a_time(np.arange(sizes.shape[1]), sizes[by_size[:-1]].sum(0))
    return [(field_group, place) for chunk in chunks for field_group in by_size for place in chunk.tolist()]
