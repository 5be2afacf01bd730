"""`Source.balanced`: equal counts of each class."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.format.schema import concat
from streamshard.order.portions import apportion, apportion_within, weigh
from streamshard.source.views.view import Draw, Portions, Rule, View


class Balanced(Rule):
    """The rule that draws each value of an index field equally often."""

    def __init__(self, field: str) -> None:
        self._field = field
        self.reads = [field]

    def apply(self, view: View, draw: Draw) -> Portions:
        """Gives every class an equal share of the epoch, and returns portions that draw those shares."""
        portions = view.inherited(draw)
        codes, count = self._classes(view, portions)
        # A table of classes by portions. A class's draws are shared among the datasets as its samples were.
        sums = [np.bincount(own, one.expected, count) for own, one in zip(codes, portions, strict=True)]
        weights = np.stack(sums, 1, dtype=np.float64)
        draws_of_class = apportion(weights.sum(1) > 0, view.parents[0].size)
        class_of_cell = np.arange(count).repeat(len(portions))
        quotas = apportion_within(class_of_cell, weights.ravel(), draws_of_class).reshape(weights.shape)
        return [
            weigh(one.samples, one.ids, one.expected, int(own.sum()), classes, own)
            for one, classes, own in zip(portions, codes, quotas.T, strict=True)
        ]

    def _classes(self, view: View, portions: Portions) -> tuple[list[NDArray[Any]], int]:
        """The class of each portion's candidates, and how many classes there are."""
        pairs = zip(view.columns(self._field), portions, strict=True)
        columns = [column if one.ids is None else column.take(one.candidates) for column, one in pairs]
        try:
            encoded = concat(columns).dictionary_encode("encode")
        except InputError:
            raise SettingsError(f"The sources of this mix hold different types in {self._field!r}.") from None
        count = len(encoded.dictionary)
        codes = np.asarray(encoded.indices).astype(np.min_scalar_type(count))
        ends = np.cumsum([len(column) for column in columns])
        return np.split(codes, ends[:-1]), count
