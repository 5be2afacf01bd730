"""A stored dataset whose long samples are cut as they are read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format import indexing
from streamshard.format.block_samples import BlockSamples
from streamshard.format.cutting import cut
from streamshard.format.nested import Ints, Path, children_of, find
from streamshard.format.summary import FieldSummary
from streamshard.order.selection import Index
from streamshard.order.settings import LENGTH
from streamshard.source.stored_dataset import Fields, StoredDataset


class TruncatedDataset(StoredDataset):
    """Cuts the fields at `paths`, of which the first gives the length, to at most `most`.

    The others were chosen from the summary, which can mislead. So those whose value is true are checked in each block.
    """

    def __init__(self, part: StoredDataset, most: int, paths: Mapping[Path, bool]) -> None:
        super().__init__(part.store, part.manifest, part.lenient)
        self._whole: StoredDataset = part._whole if isinstance(part, TruncatedDataset) else part
        self.truncated_to, self._paths = min(most, part.truncated_to or most), paths
        fields, how = self.summary.fields, self.manifest.indexing
        known = fields.get(next(iter(paths)), FieldSummary()).largest
        self._cuts_nothing = bool(known) and known[0] <= self.truncated_to
        shorter = {path: self._shortened(fields[path]) for path in paths if path in fields and fields[path].largest}
        self.summary = replace(self.summary, fields={**fields, **shorter})
        further = (name for name in how.further_lengths if find(self.summary.type, name) in paths)
        self._cut_lengths = {LENGTH, how.length, *further}
        self._cut_columns: dict[str, NDArray[Any]] = {}

    @property
    def index(self) -> Index:
        whole = self._whole.index
        if self._cuts_nothing:
            return whole
        assert whole.column
        column = functools.partial(self._cut_integers, whole.column)
        return replace(whole, lengths=self.lengths, stored_costs=None, column=column)

    def column(self, name: str, shards: slice = slice(None)) -> pa.Array:
        values = self._whole.column(name, shards)
        is_cut = name in self._cut_lengths and pa.types.is_integer(values.type)
        return pa.array(self._clipped(np.asarray(values))) if is_cut else values

    def lengths(self, ids: Ints) -> Ints:
        return self._clipped(self._whole.lengths(ids))

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        paths = [path for path in self._paths if fields is None or path[0] in fields]
        if self._cuts_nothing or not paths:
            self._whole.blocks(numbers, use, fields)
        else:
            needed = None if fields is None else {*fields, *self.length_fields}
            self._whole.blocks(numbers, lambda number, rows: use(number, self._cut(rows, paths)), needed)

    def _cut(self, samples: BlockSamples, paths: list[Path]) -> BlockSamples:
        how, roots = self.manifest.indexing, {path[0] for path in paths}
        rows = samples.rows({*roots, *self.length_fields})
        lengths = indexing.lengths(rows, how, False)
        for name in [".".join(path) for path in list(self._paths)[1:] if self._paths[path] and path in paths]:
            if not np.array_equal(indexing.lengths(rows, indexing.Indexing(name), False), lengths):
                raise SettingsError(
                    f'"{name}" is not as long as "{how.length}" in every sample of {self.store.url}, so truncate '
                    "cannot cut them together. Leave it out with select() before truncate()."
                )
        if lengths.max() <= self.truncated_to:
            return samples
        for path in paths:
            rows = cut(rows, path, self.truncated_to)
        return replace(samples, changed={name: array for name, array in children_of(rows).items() if name in roots})

    def _cut_integers(self, read: Callable[[str], NDArray[Any]], name: str) -> NDArray[Any]:
        if name in self._cut_lengths and name not in self._cut_columns:
            self._cut_columns[name] = self._clipped(read(name))
        return self._cut_columns[name] if name in self._cut_columns else read(name)

    def _clipped(self, lengths: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.minimum(lengths, min(self.truncated_to, np.iinfo(lengths.dtype).max)))

    def _shortened(self, field: FieldSummary) -> FieldSummary:
        """An axis that varied still counts as varying, so that batches keep their keys."""
        (low, *smallest), (high, *largest), most = field.smallest, field.largest, self.truncated_to
        return replace(field, smallest=(min(low, most - (low < high)), *smallest), largest=(min(high, most), *largest))
