"""`Source.weighted`: each sample in proportion to its weight."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike

from streamshard.arguments import whole_number
from streamshard.source.views.arguments import MAX_SIZE, as_weights
from streamshard.source.views.view import Draw, Portions, Rule, View


class Weighted(Rule):
    """The rule that draws each position of its parent in proportion to a weight."""

    def __init__(self, weights: ArrayLike, size: int | None, samples: int) -> None:
        self._weights = as_weights(weights, samples, "samples")
        self._size = None if size is None else whole_number(size, "size", most=MAX_SIZE)

    def apply(self, view: View, draw: Draw) -> Portions:
        return view.parents[0].reweighted(self._weights, self._size or len(self._weights))

    def before_append(self, now: Sequence[View], then: Sequence[View], match_by_id: bool) -> Rule:
        """Returns the rule with the weights of only those samples that were there before the append."""
        weights = self._weights[now[0].positions_of(then[0])] if match_by_id else self._weights[: then[0].size]
        return Weighted(weights, self._size, then[0].size)
