"""A stored dataset whose long samples are cut as they are read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Cuts:
    """The fields to cut: the `lengths`, beginning with the length field, and the arrays `along` any of them.

    Those arrays were chosen from the summary, which can mislead. So the `checked` ones are measured in each block.
    """

    lengths: tuple[Path, ...]
    along: tuple[Path, ...]
    checked: frozenset[Path]

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.lengths, *self.along


class TruncatedDataset(StoredDataset):
    """Cuts some fields of every sample to at most the length `most`."""

    def __init__(self, part: StoredDataset, most: int, cuts: Cuts) -> None:
        super().__init__(part.store, part.manifest, part.lenient)
        self._whole: StoredDataset = part._whole if isinstance(part, TruncatedDataset) else part
        self._cuts = cuts
        self.truncated_to = min(most, part.truncated_to or most)
        self.cuts_several_lengths = len(cuts.lengths) > 1
        fields, how = self.summary.fields, self.manifest.indexing
        shapes = [fields.get(path, FieldSummary()).largest for path in cuts.lengths]
        self._cuts_nothing = all(shape and shape[0] <= self.truncated_to for shape in shapes)
        arrays = [path for path in cuts.paths if path in fields and fields[path].largest]
        shorter = {path: self._shortened(fields[path]) for path in arrays}
        self.summary = replace(self.summary, fields={**fields, **shorter})
        further = (name for name in how.further_lengths if find(self.summary.type, name) in cuts.paths)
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

    def changes(self, path: Path) -> bool:
        return path in self._cuts.paths and not self._cuts_nothing

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        paths = [path for path in self._cuts.paths if fields is None or path[0] in fields]
        if self._cuts_nothing or not paths:
            self._whole.blocks(numbers, use, fields)
        else:
            needed = None if fields is None else {*fields, *(path[0] for path in self._cuts.lengths)}
            self._whole.blocks(numbers, lambda number, rows: use(number, self._cut(rows, paths)), needed)

    def _cut(self, samples: BlockSamples, paths: list[Path]) -> BlockSamples:
        roots = {path[0] for path in paths}
        rows = samples.rows({*roots, *(path[0] for path in self._cuts.lengths)})
        lengths = [_lengths_at(rows, path) for path in self._cuts.lengths]
        for path in filter(self._cuts.checked.__contains__, paths):
            own = _lengths_at(rows, path)
            if not any(np.array_equal(own, one) for one in lengths):
                name, length = ".".join(path), self.manifest.indexing.length
                raise SettingsError(
                    f'"{name}" is not as long as "{length}" in every sample of {self.store.url}, so truncate cannot '
                    f"cut them together. To cut each by itself, convert with --length {length} --length {name}. If "
                    f'the model does not need "{name}", leave it out with select() before truncate().'
                )
        if np.max(lengths) <= self.truncated_to:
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


def _lengths_at(rows: pa.Array, path: Path) -> Ints:
    return indexing.lengths(rows, indexing.Indexing(".".join(path)), False)
