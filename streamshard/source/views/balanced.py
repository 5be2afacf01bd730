"""`Source.balanced`: equal counts of each class."""

from __future__ import annotations

import numpy as np

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import offsets_of
from streamshard.format.schema import concat
from streamshard.order.portions import apportion, apportion_within, weigh
from streamshard.source.views.view import Draw, Portions, Rule, View


class Balanced(Rule):
    def __init__(self, field: str) -> None:
        self._field = field

    def apply(self, view: View, draw: Draw) -> Portions:
        portions = view.inherited(draw)
        columns = [column.take(one.candidates) for column, one in zip(view.columns(self._field), portions, strict=True)]
        try:
            encoded = concat(columns).dictionary_encode()
        except InputError:
            raise SettingsError(f"The sources of this mix hold different types in {self._field!r}.") from None
        count = len(encoded.dictionary)
        codes = np.split(np.asarray(encoded.indices, np.int64), offsets_of(np.array(list(map(len, columns))))[1:-1])
        # [classes, portions]: a class's draws are shared among the datasets as its samples were.
        sums = [np.bincount(own, one.expected, count) for own, one in zip(codes, portions, strict=True)]
        weights = np.stack(sums, 1, dtype=np.float64)
        totals = apportion(weights.sum(1) > 0, view.parents[0].size)
        quotas = apportion_within(np.arange(count).repeat(len(portions)), weights.ravel(), totals)
        return [
            weigh(one.samples, one.candidates, one.expected, int(own.sum()), classes, own)
            for one, classes, own in zip(portions, codes, quotas.reshape(weights.shape).T, strict=True)
        ]
