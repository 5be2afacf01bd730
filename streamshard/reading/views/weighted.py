"""`Source.weighted`: each sample in proportion to its weight."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike

from streamshard.arguments import whole_number
from streamshard.reading.views.view import Draw, Portions, Rule, View, as_weights

MAX_SIZE = 2**38


class Weighted(Rule):
    def __init__(self, weights: ArrayLike, size: int | None, samples: int) -> None:
        self._weights = as_weights(weights, samples, "samples")
        self._size = None if size is None else whole_number(size, "size", most=MAX_SIZE)

    def apply(self, view: View, draw: Draw) -> Portions:
        return view.parents[0].reweighted(self._weights, self._size or len(self._weights))

    def before_append(self, parents: Sequence[View]) -> Rule:
        return Weighted(self._weights[: parents[0].size], self._size, parents[0].size)
