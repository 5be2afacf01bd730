"""A view that is planned with the lengths that decoders deliver, such as of cropped audio, and not those stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import Ints, Path
from streamshard.order.selection import Index
from streamshard.order.settings import LENGTH
from streamshard.source.stored_dataset import Fields, StoredDataset
from streamshard.source.views.truncate import measured_again
from streamshard.source.views.view import Draw, Portions, Rule, View


@dataclass(frozen=True)
class Count:
    """Converts a stored length to a delivered one: clipped to `least` and `most`, and rounded up to a `step`."""

    least: int = 0
    most: int | None = None
    step: Fraction = Fraction(1)

    def __call__(self, lengths: NDArray[Any]) -> Ints:
        clipped = np.clip(lengths.astype(np.int64), self.least, self.most)
        steps = -(-clipped * self.step.denominator // self.step.numerator)
        return np.asarray(-(-steps * self.step.numerator // self.step.denominator))


# By the name of a stored length. Where several files share one length, the largest count holds.
Counts = Mapping[str, Sequence[Count]]


class CountedDataset(StoredDataset):
    """Changes only the lengths that plans see. The samples keep their stored fields."""

    def __init__(self, part: StoredDataset, counts: Counts) -> None:
        super().__init__(part.store, part.manifest, part.lenient)
        self._part = part
        self.summary = part.summary
        self.truncated_to = part.truncated_to
        self.cuts_several_lengths = part.cuts_several_lengths
        described = {name: [(one.least, one.most, str(one.step)) for one in counts[name]] for name in sorted(counts)}
        self.counted = f"{part.counted}{described}"  # Cursors and saved plans hold a digest of this text.
        first = counts.get(part.manifest.indexing.length or "")
        self._counts = {**counts, LENGTH: first} if first else counts
        self._counted_columns: dict[str, NDArray[Any]] = {}

    @property
    def index(self) -> Index:
        return replace(self._part.index, lengths=self.lengths, stored_costs=None, column=self._counted_column)

    def lengths(self, ids: Ints) -> Ints:
        return self._count(LENGTH, self._part.lengths(ids))

    def changes(self, path: Path) -> bool:
        return self._part.changes(path)

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        self._part.blocks(numbers, use, fields)

    def _counted_column(self, name: str) -> NDArray[Any]:
        """Returns every sample's value of a further length, as it will be delivered."""
        if name not in self._counted_columns:
            read = self._part.index.column
            assert read
            values = self._count(name, read(name))
            self._counted_columns[name] = values.astype(np.min_scalar_type(values.max(initial=0)), copy=False)
        return self._counted_columns[name]

    def _count(self, name: str, lengths: NDArray[Any]) -> NDArray[Any]:
        """Converts stored lengths of this name to the delivered ones."""
        if name not in self._counts:
            return lengths
        return np.asarray(np.max([count(lengths) for count in self._counts[name]], axis=0))


class Counted(Rule):
    """The rule that keeps every sample, and gives plans the lengths that `counts` make of the stored ones."""

    needs_order_2 = True
    changes_lengths = True

    def __init__(self, counts: Sequence[Counts]) -> None:
        self._counts = counts

    def describe(self, view: View) -> str:
        return f"counted {[part.counted for part in view.parts]}"

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        pairs = zip(inherited, self._counts, strict=True)
        return [CountedDataset(part, counts) if counts else part for part, counts in pairs]

    def apply(self, view: View, draw: Draw) -> Portions:
        return measured_again(view, draw)
