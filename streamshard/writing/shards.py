"""Tables to blocks, and blocks to stored shards."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.format import block, indexing, shard, summary
from streamshard.format.field_groups import FieldGroup, fields_of, summary_of, with_only
from streamshard.format.manifest import Manifest
from streamshard.format.nested import (
    Ints,
    children_of,
    has_items,
    is_record,
    join_list,
    join_struct,
    null_mask,
    offsets_of,
    row_sizes,
    split_list,
)
from streamshard.format.schema import TypeConflict, canonical, cast, concat, narrow, with_row
from streamshard.inputs.in_place.interface import InPlaceKind, Placed
from streamshard.storage.store import Store
from streamshard.writing import sparse_structs
from streamshard.writing.claims import store_claimed
from streamshard.writing.groups import GroupFile, check_added
from streamshard.writing.in_place import PlacesFile, Staying
from streamshard.writing.media_fields import with_media_fields

BLOCK_SIZE = 256 << 10
SHARD_SIZE = 128 << 20
CHUNK_SIZE = 8 << 20
MAX_SAMPLE_SIZE = 1 << 30
_FEW_SAMPLES = 16  # A block with fewer grows up to four times its size, to keep requests few.
_FEW_IN_PLACE = 32  # The same for a block in place, which is read in two steps and so costs more.


@dataclass(frozen=True)
class Written:
    """A stored shard, and the summary of its samples."""

    shard: shard.Shard
    summary: summary.Summary
    fill: sparse_structs.Fill = field(default_factory=sparse_structs.Fill, compare=False)


class ShardWriter:
    """Stores samples as shards, which belong to no dataset until a manifest names them. `owner` claims them.

    `types` starts as the summary of the samples that the new ones must fit with, and widens as they arrive.
    The floats of the `declared` fields keep their width in batches even if they were parsed from text.
    Each shard gets a file for each of the field `groups`. With `staying`, the first of those is left in place.
    """

    def __init__(
        self,
        store: Store,
        owner: str,
        index: indexing.Indexing,
        types: summary.Summary,
        *,
        length_required: bool,
        block_size: int = BLOCK_SIZE,
        shard_size: int = SHARD_SIZE,
        declared: Sequence[str] = (),
        groups: Sequence[FieldGroup] = (),
        staying: Staying | None = None,
    ) -> None:
        self.types = types
        self._store = store
        self._index = index
        self._length_required = length_required
        self._block_size = block_size
        self._shard_size = shard_size
        self._owner = owner
        self._declared = declared
        self._groups = groups
        self._staying = staying
        self._kind: InPlaceKind | None = None
        self._places: list[NDArray[Any]] = []  # Of the rows that wait.
        self._written: list[Written] = []
        self._waiting: list[pa.Array] = []
        self._waiting_bytes = 0
        self._parsed = True
        self._wide_types = summary.Summary()
        self._start_shard()

    def add(
        self,
        rows: pa.Array,
        parsed: bool = False,
        fill: sparse_structs.Fill | None = None,
        placed: Placed | None = None,
        wide_types: summary.Summary | None = None,
    ) -> None:
        """Adds samples, given as a canonical struct array. After an `InputError`, none of them was taken.

        The fields of `wide_types` get those types in the dataset, although the rows have narrower ones.
        """
        rows = with_media_fields(rows, self._index, self._length_required)
        if len(rows):
            check_added(rows, self._groups)
        try:
            self.types = check(rows, self.types, self._index, self._length_required)
        except TypeConflict:
            # A column may have a conflicting type without holding any value.
            rows = _without_unused_types(rows)
            self.types = check(rows, self.types, self._index, self._length_required)
        if wide_types:
            self._wide_types = wide_types
            self.types = summary.merge(self.types, wide_types)
        self._parsed &= parsed
        self._fill.update(fill)
        self._waiting.append(rows)
        if placed:
            self._kind = placed.kind
            self._places.append(placed.places)
        self._waiting_bytes += rows.nbytes
        if self._waiting_bytes >= 16 * self._block_size:
            self._encode_waiting(last=False)

    def finish(self) -> list[Written]:
        """Stores the samples that still wait, and returns all the shards that were written."""
        self._encode_waiting(last=True)
        self._store_shard()
        return self._written

    def _start_shard(self) -> None:
        """Begins an empty shard."""
        self._blocks: list[block.Block] = []
        self._lengths: list[Ints] = []
        self._columns: list[list[pa.Array]] = []
        self._files = [GroupFile(group) for group in self._groups]
        if self._staying and self._groups:
            self._files[0] = PlacesFile(self._groups[0], self._staying)
        self._summary = summary.Summary()
        self._fill = sparse_structs.Fill()
        self._raw_size = 0

    def _encode_waiting(self, last: bool) -> None:
        """Cuts the waiting samples into blocks, and stores each shard that fills.

        Unless `last`, the samples of the final block wait for more.
        """
        if not any(map(len, self._waiting)):
            return
        rows = concat(self._waiting)
        stored = narrow(rows)
        sizes = row_sizes(stored)
        if self._groups:
            # Added fields have no say in where blocks end, which is part of the fingerprint.
            added = [name for group in self._groups if group.added for name in group.fields]
            sizes -= row_sizes(with_only(stored, added))
            stored = with_only(stored, fields_of(stored.type, self._groups)[0])
        kind = self._kind
        places = np.concatenate(self._places) if kind else np.zeros(0)
        few = _FEW_IN_PLACE if kind else _FEW_SAMPLES
        cuts = kind.cuts(places) if kind and kind.cuts else _block_cuts(sizes, self._block_size, few)
        if not last:
            cuts.pop()  # The last block may still grow.
        self._waiting = [rows[cuts[-1] :]]
        self._places = [places[cuts[-1] :]]
        self._waiting_bytes = 0
        lengths = indexing.lengths(rows, self._index, self._length_required)
        first = 0
        for start, end in itertools.pairwise(cuts):
            self._blocks.append(block.encode(stored[start:end]))
            self._lengths.append(lengths[start:end])
            self._raw_size += self._blocks[-1].raw_size
            for file in self._files:
                if kind and isinstance(file, PlacesFile):
                    size = file.add_places(rows[start:end], kind, places[start:end])
                else:
                    size = file.add(rows[start:end])
                if not file.group.added:
                    self._raw_size += size
            if self._raw_size >= self._shard_size or end == cuts[-1]:
                self._note(rows[first:end])
                first = end
            if self._raw_size >= self._shard_size:
                self._store_shard()

    def _note(self, rows: pa.Array) -> None:
        """Adds these samples to the current shard's summary and index columns."""
        self._summary = summary.merge(self._summary, summary.summarize(rows, self._parsed, self._declared))
        self._columns.append(indexing.columns(rows, self._index))

    def _store_shard(self) -> None:
        """Stores the current shard and its field groups' files, if it has any blocks."""
        if self._blocks:
            self._summary = summary.merge(self._summary, self._wide_types)
            columns = [concat(list(arrays)) for arrays in zip(*self._columns, strict=True)]
            own = summary_of(self._summary, set(fields_of(self._summary.type, self._groups)[0]))
            entry, data = shard.encode(self._blocks, self._lengths, columns, own)
            store_claimed(self._store, self._owner, entry.name, data)
            files = tuple(file.store(self._store, self._owner, self._summary) for file in self._files)
            self._written.append(Written(replace(entry, groups=files), self._summary, self._fill))
            self._start_shard()


def as_rows(table: pa.Table | pa.RecordBatch) -> Iterator[pa.Array]:
    """The table as canonical struct arrays of a few MiB."""
    if isinstance(table, pa.RecordBatch):
        table = pa.Table.from_batches([table])
    if not isinstance(table, pa.Table):
        raise SettingsError(f"write_table takes a pyarrow Table or RecordBatch, not {type(table).__name__}.")
    if not table.num_rows:
        yield canonical(cast(pa.nulls(0), pa.struct(list(table.schema))))
    step = max(1, table.num_rows * CHUNK_SIZE // max(1, table.nbytes))
    for start in range(0, table.num_rows, step):
        for batch in table.slice(start, min(step, table.num_rows - start)).combine_chunks().to_batches():
            yield canonical(batch.to_struct_array())


def with_shards(base: Manifest, types: summary.Summary, written: Sequence[Written]) -> Manifest:
    """A manifest of these shards, with the settings of `base`. Warns if their objects became a wide struct."""
    about = functools.reduce(summary.merge, (one.summary for one in written), types)
    for name in (name for group in base.groups for name in group.fields if written):
        if name not in about.schema.names:
            raise InputError(
                f'No sample has the top-level field "{name}". Give apart (--apart) some of: '
                f"{', '.join(about.schema.names)}.",
                field=name,
            )
    sparse_structs.warn(about.type, (one.fill for one in written))
    return replace(base, summary=about, shards=tuple(one.shard for one in written))


def check(rows: pa.Array, types: summary.Summary, index: indexing.Indexing, length_required: bool) -> summary.Summary:
    """`types`, widened to hold these samples. Raises `InputError`, with the row, unless all of them can be stored."""
    try:
        types = summary.merge(types, summary.summarize_types(rows))
    except InputError as error:

        def attempt(count: int) -> summary.Summary:
            return summary.merge(types, summary.summarize_types(_without_unused_types(rows[:count])))

        raise with_row(error, len(rows), attempt) from None
    if len(rows):
        indexing.lengths(rows, index, length_required)
        indexing.columns(rows, index)
    if rows.nbytes > MAX_SAMPLE_SIZE and (large := row_sizes(rows) > MAX_SAMPLE_SIZE).any():
        raise InputError("the sample is larger than 1 GiB. Split it.", row=int(large.argmax()))
    return types


def _without_unused_types(array: pa.Array) -> pa.Array:
    """The array with the null type where it has no value, so that a conflict shows at the row that causes it."""
    if array.null_count == len(array):
        return pa.nulls(len(array))
    if is_record(array.type):
        children = {name: _without_unused_types(child) for name, child in children_of(array).items()}
        return join_struct(children, len(array), null_mask(array))
    if has_items(array.type) and not pa.types.is_map(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, _without_unused_types(items), null_mask(array))
    return array


def _block_cuts(sizes: Ints, block_size: int, few: int) -> list[int]:
    """The first sample of each block, and then the end. A block of samples of these sizes grows to hold a `few`."""
    ends = offsets_of(sizes)
    cuts = [0]
    while (start := cuts[-1]) < len(sizes):
        usual, most = np.searchsorted(ends, ends[start] + np.array([1, 4]) * block_size, "right") - 1
        end = max(usual, min(most, start + few), start + 1)
        cuts.append(int(min(end, start + block.MAX_SAMPLES)))
    return cuts
