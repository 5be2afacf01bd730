"""The statistics of a view's own samples."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.columns import Column, Dense, Ragged
from streamshard.batching.fields import Field, describe_fields
from streamshard.format import moments
from streamshard.format.moments import Stats
from streamshard.format.nested import Ints, leaves, numbers_of, offsets_of, take
from streamshard.format.numbers import as_numbers
from streamshard.format.summary import Summary, fixed_tail
from streamshard.source.catalog import Catalog
from streamshard.source.fetch import load
from streamshard.source.views.view import View

_BYTES_AT_ONCE = 32 << 20
_BYTES_OF_BOOKKEEPING = 64  # For each sample that is read.


class Statistics(Mapping[str, Stats]):
    """The `Stats` of each numeric field of a view, by dotted name. A field is measured when it is first looked up.

    A whole dataset has them in its manifest, and an index field needs only the index. Any other field takes one scan
    of the view's blocks, which also measures the rest of the `selected` fields.
    """

    def __init__(self, view: View, catalog: Catalog, summary: Summary, selected: Sequence[Field]) -> None:
        self._view = view
        self._catalog = catalog
        self._summary = summary
        self._paths = {".".join(path): path for path, field in summary.fields.items() if field.stats is not None}
        roots = {field.path[0] for field in selected}
        self._selected = [name for name, path in self._paths.items() if path[0] in roots]
        self._measured: list[dict[str, Stats | None]] = [{} for _ in view.parts]

    def __repr__(self) -> str:
        return f"<Statistics of {', '.join(self) or 'no field'}>"

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __getitem__(self, name: str) -> Stats:
        features = self._features(name)
        by_part = (self._of_part(part, name) for part in range(len(self._view.parts)))
        return functools.reduce(moments.merge, by_part) or moments.of_nothing(features)

    def _features(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a field's statistics, which is empty if it has only one mean."""
        field = self._summary.fields[self._paths[name]]
        return moments.features_of(fixed_tail(field.smallest, field.largest))

    def _of_part(self, part: int, name: str) -> Stats | None:
        """Returns a field's statistics in one part: from the manifest, the index or else the samples."""
        stored = self._view.parts[part]
        portion = self._view.portions[part]
        if not portion.size:
            return None
        if self._manifest_suffices(part, name):
            known = stored.summary.fields.get(self._paths[name])
            return moments.repeated(known.stats, portion.size / portion.count) if known and known.stats else None
        measured = self._measured[part]
        if name not in measured:
            if name in stored.manifest.index_fields:
                measured[name] = self._from_index(part, name)
            else:
                names = [one for one in self._selected if not (one in measured or self._manifest_suffices(part, one))]
                measured |= self._from_samples(part, [name, *names])
        return measured[name]

    def _manifest_suffices(self, part: int, name: str) -> bool:
        """Whether the stored statistics hold for a part, because the view draws all its samples unchanged and evenly.

        In a large part, it matters little if some samples are drawn once more than others.
        """
        stored = self._view.parts[part]
        portion = self._view.portions[part]
        path = self._paths[name]
        if stored.changes(path) or any(field.name == name for field in self._catalog.supplied[part]):
            return False
        evenly = portion.ids is None and portion.shares is None
        return evenly and (portion.size % portion.count == 0 or stored.manifest.raw_bytes > 4 * _BYTES_AT_ONCE)

    def _from_index(self, part: int, name: str) -> Stats | None:
        """Measures an index field over the view's samples of one part, without reading any block."""
        column = self._view.parts[part].column(name)
        first = self._view.first_ids[part]
        stats = None
        for ids in self._ids(part, _BYTES_OF_BOOKKEEPING):
            if numbers := as_numbers(take(column, ids - first)):
                stats = moments.merge(stats, moments.measure(numbers.flat, ()))
        return stats

    def _from_samples(self, part: int, names: Sequence[str]) -> dict[str, Stats | None]:
        """Measures these fields by reading the view's samples of one part."""
        contents = self._view.parts[part].manifest
        fields = describe_fields(self._summary, 0, names)
        features = [self._features(field.name) for field in fields]
        found: dict[str, Stats | None] = dict.fromkeys(names)
        for ids in self._ids(part, contents.raw_bytes // contents.samples + _BYTES_OF_BOOKKEEPING):
            samples, positions = load(self._catalog, fields, ids, {}, ())
            for field, shape, column in zip(fields, features, samples.take(positions).columns, strict=True):
                found[field.name] = moments.merge(found[field.name], moments.measure(_values_of(column), shape))
        return found

    def _ids(self, part: int, sample_bytes: int) -> Iterator[Ints]:
        """Yields the ids that the view takes from a part, as many at a time as fit in memory."""
        start, end = offsets_of(np.array([portion.size for portion in self._view.portions]))[part : part + 2]
        step = max(1, _BYTES_AT_ONCE // sample_bytes)
        return (self._view.ids_at(np.arange(first, min(first + step, end))) for first in range(start, end, step))


def _values_of(column: Column) -> NDArray[Any]:
    """The numbers of a column's samples end to end, without its nulls."""
    if isinstance(column, Dense):
        return (column.array if column.valid is None else column.array[column.valid]).ravel()
    if isinstance(column, Ragged):
        return column.flat[: column.offsets[-1]]
    _, numbers = next(leaves(column.array))
    return numbers_of(numbers)
