"""One stored dataset, opened: its blocks and its index, fetched in ranges and checked."""

from __future__ import annotations

import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError, SettingsError
from streamshard.format import block, conformance, manifest, saved_plan, shard
from streamshard.format.block_samples import BlockSamples
from streamshard.format.indexing import MAX_LENGTH
from streamshard.format.indexing import lengths as lengths_of
from streamshard.format.nested import Ints, Path, find, offsets_of, pick, spans
from streamshard.format.schema import concat
from streamshard.order.by_length import Costs
from streamshard.order.population import Each
from streamshard.order.selection import Index
from streamshard.order.settings import LENGTH, Measure
from streamshard.source.block_reader import BlockReader
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store
from streamshard.storage.threads import concurrently

Fields = Collection[str] | None  # The names of top-level fields, or None for all.
_ALL_SAMPLES = "all samples"  # What a saved plan calls a dataset without a view.
_COLUMN_CHUNK = 1 << 19  # Samples.
_KEPT_LENGTHS = 1 << 24  # A dataset with no more samples than this keeps the lengths that it has read.


def each_of(parts: Sequence[StoredDataset]) -> Each:
    """Returns a `map` for work on these datasets: a concurrent one if any is remote or has `read_threads`."""
    return map if all(part.store.local and not part.store.read_threads for part in parts) else concurrently


class StoredDataset:
    """Reads one dataset's blocks and index, by the manifest that it was opened with, whatever is published later.

    If `lenient`, it skips damaged blocks.
    """

    truncated_to: int | str = 0  # The length of the start that its samples keep, text for any other cuts, or 0.
    cuts_several_lengths = False
    counted = ""  # How its lengths count, if that is not as they are stored.

    def __init__(self, store: Store, contents: manifest.Manifest, lenient: bool = False) -> None:
        self.store = store
        self.manifest = contents
        self.lenient = lenient
        self.summary = contents.summary  # Of the samples as they are delivered.
        width = max([1, *(one.length_width for one in contents.shards)])
        self._lengths = np.zeros(contents.samples if contents.samples <= _KEPT_LENGTHS else 0, f"u{width}")
        self._read = np.zeros(len(contents.blocks), bool)
        self._all_read = self._any_read = False
        self._known_integers: dict[str, NDArray[Any]] = {}
        self._known_groups: dict[str, tuple[list[Any], NDArray[Any]]] = {}
        self._reader = BlockReader(store, contents, lenient)

    def version(self, shards: int) -> StoredDataset:
        """Returns the dataset as it was when it had so many shards, with today's fields."""
        return StoredDataset(self.store, replace(self.manifest, shards=self.manifest.shards[:shards]), self.lenient)

    @property
    def index(self) -> Index:
        """Its block sizes and the readers of its lengths and index fields, which is all that the order needs."""
        return Index(
            first_samples=self.manifest.first_samples,
            raw_bytes=self.manifest.raw_bytes,
            lengths=self.lengths,
            stored_costs=self._stored_costs,
            raw_sizes=self.manifest.raw_sizes,
            column=self._integers,
            groups=self._groups,
            further_lengths=self.manifest.indexing.further_lengths,
            in_place=bool(self.manifest.input_folders),
        )

    def column_in_chunks(self, name: str) -> Iterator[pa.Array]:
        """Yields a `column` a few shards at a time, so that a scan need not hold a value for every sample."""
        starts = self.manifest.first_samples[self.manifest.first_blocks]
        cuts = np.unique([*np.searchsorted(starts, np.arange(0, starts[-1], _COLUMN_CHUNK)), len(starts) - 1]).tolist()
        return (self.column(name, slice(*ends)) for ends in itertools.pairwise(cuts))

    def column_digest(self, name: str) -> str:
        """Returns text that changes whenever an index column's values do, to name saved plans by."""
        places = [place for (known, _), place in self._column_places().items() if known == name]
        checksums = [
            one.files[field_group].columns[n].checksum for one in self.manifest.shards for field_group, n in places
        ]
        digest = hashlib.sha256(np.array(checksums, "<u4").data).hexdigest()
        return f"{name!r} {self.truncated_to} {digest}" + " replaced" * self.manifest.replaced.count(name)

    def column(self, name: str, shards: slice = slice(None)) -> pa.Array:
        """The values of an index field, of "_length" or else of one of several stored lengths, in these shards."""
        contents = self.manifest
        indexing = self.manifest.indexing
        fields = self.manifest.index_fields
        if name == LENGTH or (indexing.further_lengths and name == indexing.length and name not in fields):
            blocks = contents.first_blocks[list(shards.indices(len(contents.shards))[:2])]
            if len(self._lengths):
                return pa.array(self.lengths(np.arange(*contents.first_samples[blocks])))
            return pa.array(self._block_lengths(np.arange(*blocks)).astype(np.int64))
        if name not in (known := [*dict.fromkeys([LENGTH, *indexing.further_lengths, *fields])]):
            if name in contents.replaced and not find(contents.summary.type, name):
                raise SettingsError(f"{name!r} was dropped from {self.store.url}, so no view or cursor can use it.")
            raise SettingsError(
                f"{name!r} is not in the index of {self.store.url}, which has: {', '.join(known)}. To index a field, "
                f"run `streamshard add URL --index {name}`, convert with --index {name}, or give the Writer "
                f"index=[{name!r}]."
            )
        return self._read_column(name, name not in fields, shards)

    def _column_places(self) -> dict[tuple[str, bool], tuple[int, int]]:
        """Maps each index column's name, and whether it is a length, to its field group and its number there."""
        added = ([(name, False) for name in field_group.index] for field_group in self.manifest.groups)
        by_field_group = enumerate([self.manifest.indexing.columns, *added])
        return {
            column: (field_group, number)
            for field_group, columns in by_field_group
            for number, column in enumerate(columns)
        }

    def _integers(self, name: str) -> NDArray[Any]:
        """Every sample's value of a further length or of an integer index field, in as few bytes as hold it."""
        if name not in self._known_integers:
            is_length = name in self.manifest.indexing.further_lengths
            column = self._read_column(name, is_length) if is_length else self.column(name)
            values = np.asarray(column) if pa.types.is_integer(column.type) and not column.null_count else None
            if len(column) and (values is None or not 0 <= values.min() <= values.max() <= MAX_LENGTH):
                raise SettingsError(
                    f"A budget needs whole numbers from 0 to 2^40, and {name!r} in {self.store.url} has others."
                )
            self._known_integers[name] = (
                np.zeros(0, np.uint8) if values is None else values.astype(np.min_scalar_type(values.max(initial=0)))
            )
        return self._known_integers[name]

    def _groups(self, name: str) -> tuple[list[Any], NDArray[Any]]:
        """The different values of an index field, and which of them each sample has."""
        if name not in self._known_groups:
            encoded = self.column(name).dictionary_encode("encode")
            codes = np.asarray(encoded.indices).astype(np.min_scalar_type(len(encoded.dictionary)))
            self._known_groups[name] = encoded.dictionary.to_pylist(), codes
        return self._known_groups[name]

    def _read_column(self, name: str, is_length: bool, which: slice = slice(None)) -> pa.Array:
        """Fetches one index column from these shards, and checks it."""
        contents = self.manifest
        (field_group, number) = self._column_places()[name, is_length]
        shards = [one.files[field_group] for one in contents.shards[which]]
        types = conformance.column_types(contents.summary.type, name, is_length)
        columns = [one.columns[number] for one in shards]
        ranges = [Range(one.name, c.offset, c.offset + c.size) for one, c in zip(shards, columns, strict=True)]

        def decode(position: int, frame: memoryview) -> pa.Array:
            column = columns[position]
            count = shards[position].samples
            rows = block.decode(frame, column.raw_size, column.checksum, count)
            types.check(rows)
            return pick(rows, ("value",))

        return concat(read_ranges(self.store, ranges, decode))

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        """Fetches these rising blocks, and calls `use(number, samples)` for each, on several threads.

        Only the field groups that hold any of the top-level `fields` are fetched.
        """
        chosen = self._reader.field_groups_with(fields)
        has_lengths = self._reader.field_groups_with(self.length_fields)[0] in chosen
        if self.manifest.input_folders and fields is not None:  # A table's other columns are not fetched.
            has_lengths &= set(self.length_fields) <= set(fields)

        def checked(number: int, samples: BlockSamples) -> None:
            """Passes a block on, after checking its lengths against the index if a plan has used those."""
            # Only a run that planned with the lengths can be misled by them, so no other pays for measuring.
            if self._any_read and has_lengths:
                self._check_lengths(number, samples)
            use(number, samples)

        self._reader.read(numbers, fields, checked)

    def changes(self, path: Path) -> bool:
        """Whether the field at this path may be delivered changed, such as truncated. A plain dataset changes none."""
        return False

    def arrays(self, numbers: Ints, fields: Fields = None) -> list[pa.Array]:
        """Fetches these blocks, and returns each as an Arrow struct array in its stored types.

        A block that is skipped as damaged is left out of the list.
        """
        found: dict[int, pa.Array] = {}
        self.blocks(numbers, lambda number, samples: found.__setitem__(number, samples.rows()), fields)
        return [found[number] for number in numbers.tolist() if number in found]

    @functools.cached_property
    def length_fields(self) -> Path:
        """The name of the top-level field that holds the first length, as a tuple that is empty without one."""
        return (find(self.manifest.summary.type, self.manifest.indexing.length or "") or ())[:1]

    def addresses(self, numbers: Ints, fields: Fields = None) -> list[Range]:
        """Returns the file and the byte range of each of these blocks, in each field group that the fields need."""
        return [
            one
            for field_group in self._reader.field_groups_with(fields)
            for one in self._reader.addresses(numbers, field_group)
        ]

    def lengths(self, ids: Ints) -> Ints:
        """Returns these samples' lengths from the index. It fetches only their blocks' lengths, and may keep them."""
        if self._all_read:
            return self._lengths[ids].astype(np.int64)
        first_samples = self.manifest.first_samples
        counts = self.manifest.blocks["count"]
        blocks = np.searchsorted(first_samples, ids, "right") - 1
        numbers = np.unique(blocks)
        if len(self._lengths) < self.manifest.samples:
            shifts = offsets_of(counts[numbers])[:-1] - first_samples[numbers]
            return self._block_lengths(numbers)[ids + shifts[np.searchsorted(numbers, blocks)]].astype(np.int64)
        new = numbers[~self._read[numbers]]
        self._lengths[spans(first_samples[new], counts[new])] = self._block_lengths(new)
        self._read[new] = True
        self._all_read = bool(self._read.all())
        return self._lengths[ids].astype(np.int64)

    def _check_lengths(self, number: int, samples: BlockSamples) -> None:
        """Raises if a block's samples do not have the lengths that the index gave for them."""
        first, end = self.manifest.first_samples[number : number + 2]
        listed = self._lengths[first:end] if self._read[number] else None
        how = self.manifest.indexing
        total = self.manifest.blocks["length_sum"].item(number)
        found = samples.lists(how.length) if how.length in self.length_fields else None
        if not (found and conformance.lengths_agree(found[2], total, listed)):
            conformance.check_lengths(samples.rows(self.length_fields), how, total, listed)

    def plan_name(self, about: str) -> str:
        """The name of the saved plan's file whose content this text describes."""
        return saved_plan.name_of(self.manifest.fingerprint, about)

    def save_costs(self, measure: Measure, costs: Costs, about: str = _ALL_SAMPLES) -> str:
        """Saves the costs of the samples that `about` describes, and returns the file's URL."""
        arrays = [costs.sums, np.atleast_1d(costs.shortest), np.atleast_1d(costs.longest)]
        return saved_plan.write_arrays(self.store, self._costs_name(measure, about), arrays)

    def saved_costs(self, measure: Measure, about: str, blocks: int) -> Costs | None:
        """What `save_costs` saved for a selection with samples in so many blocks, if anything."""
        limits = len(measure.limits) if measure else 0
        sizes = [blocks, max(1, limits), max(1, limits)]
        arrays = saved_plan.read_arrays(self.store, self._costs_name(measure, about), sizes)
        if arrays is None:
            return None
        sums, shortest, longest = (array.astype(np.int64) for array in arrays)
        return Costs(sums, shortest, longest) if limits else Costs(sums, shortest[0], longest[0])

    def _costs_name(self, measure: Measure, about: str) -> str:
        """Returns the name of the file in which the costs of some samples under a measure are saved."""
        if measure is None:
            return self.plan_name(f"{about} lengths {self.truncated_to}")
        limits = [(*limit, self.column_digest(limit.name)) for limit in measure.each_limit]
        return self.plan_name(f"{about} costs {self.truncated_to} {measure.max_rows} {limits}")

    def _stored_costs(self, measure: Measure) -> Costs | None:
        """Returns each block's cost from the manifest or a saved plan, or None if the lengths must be read."""
        if measure is None:
            return Costs(self.manifest.blocks["length_sum"].view(np.int64), 0, MAX_LENGTH)
        if len(self.manifest.shards) < 2 or self._all_read or measure.limits:
            return None
        return self.saved_costs(measure, _ALL_SAMPLES, len(self.manifest.blocks))

    def _block_lengths(self, numbers: Ints) -> NDArray[Any]:
        """Fetches the lengths of all samples in these blocks, and returns them end to end."""
        contents = self.manifest
        self._any_read = True
        shards = contents.shards_of(numbers)
        firsts = contents.first_blocks[shards]
        widths = np.array([contents.shards[number].length_width for number in shards.tolist()], np.int64)
        starts = np.array([contents.shards[number].lengths_offset for number in shards.tolist()], np.int64)
        starts += widths * (contents.first_samples[numbers] - contents.first_samples[firsts]) + 4 * (numbers - firsts)
        records = contents.blocks[numbers]
        stored = np.flatnonzero(widths)
        ends = starts + widths * records["count"] + 4
        names = (contents.shards[number].name for number in shards[stored].tolist())
        ranges = list(map(Range, names, starts[stored].tolist(), ends[stored].tolist()))

        def decode(position: int, data: memoryview) -> NDArray[Any]:
            *_, checksum, total = records[stored[position]].tolist()
            return shard.decode_lengths(data, widths[stored[position]], checksum, total)

        def recover(position: int, error: CorruptDataError) -> NDArray[Any]:
            """Measures a block whose lengths in the index are damaged."""
            return self._lengths_without_index(int(numbers[stored[position]]), error)

        read = iter(read_ranges(self.store, ranges, decode, 4096, recover if self.lenient else None))
        by_block = [next(read) if w else np.ones(n, np.uint8) for w, n in zip(widths, records["count"], strict=True)]
        return np.concatenate([np.zeros(0, np.uint8), *by_block])

    def _lengths_without_index(self, number: int, error: CorruptDataError) -> NDArray[Any]:
        """Measures a block's lengths from its samples, because its index is damaged.

        If the block is damaged too, each sample gets an equal share of its total, so that the ranks still agree.
        """
        warnings.warn(f"Measuring a block's lengths again, since its index is damaged: {error}", stacklevel=1)
        count, *_, total = self.manifest.blocks[number].tolist()
        for rows in self.arrays(np.array([number]), self.length_fields):
            return lengths_of(rows, self.manifest.indexing, False).astype(np.uint64)
        return np.array([total // count + (n < total % count) for n in range(count)], np.uint64)
