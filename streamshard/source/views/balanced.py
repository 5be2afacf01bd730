"""`Source.balanced`: equal counts of each class."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import offsets_of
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
        # [classes, portions]: a class's draws are shared among the datasets as its samples were.
        sums = [np.bincount(own, one.expected, count) for own, one in zip(codes, portions, strict=True)]
        weights = np.stack(sums, 1, dtype=np.float64)
        totals = apportion(weights.sum(1) > 0, view.parents[0].size)
        quotas = apportion_within(np.arange(count).repeat(len(portions)), weights.ravel(), totals)
        return [
            weigh(one.samples, one.ids, one.expected, int(own.sum()), classes, own)
            for one, classes, own in zip(portions, codes, quotas.reshape(weights.shape).T, strict=True)
        ]

    def _classes(self, view: View, portions: Portions) -> tuple[list[NDArray[Any]], int]:
        """The class of each portion's candidates, and how many classes there are."""
        pairs = zip(view.columns(self._field), portions, strict=True)
        columns = [column if one.ids is None else column.take(one.candidates) for column, one in pairs]
        try:
            encoded = concat(columns).dictionary_encode("encode")
        except InputError:
            raise SettingsError(f"The sources of this mix hold different types in {self._field!r}.") from None
        codes = np.asarray(encoded.indices).astype(np.min_scalar_type(len(encoded.dictionary)))
        return np.split(codes, offsets_of(np.array(list(map(len, columns))))[1:-1]), len(encoded.dictionary)
