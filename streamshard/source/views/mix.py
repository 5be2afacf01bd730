"""`streamshard.mix`: several sources, each with its share of an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.order.population import Population
from streamshard.order.portions import Portion, apportion
from streamshard.source.views.arguments import MAX_SIZE, as_weights
from streamshard.source.views.view import Draw, Portions, Rule, View, resized_to


class Mix(Rule):
    """The rule that resizes each source to its weight's share of an epoch, in samples or in tokens."""

    empty = "This size is too small for one sample, so the mix would be empty."

    def __init__(
        self, sources: int, weights: ArrayLike | None, by: str, size: int | None, names: Sequence[str]
    ) -> None:
        self.names = names
        if by not in ("samples", "tokens"):
            raise SettingsError(f'mix takes by="samples" or by="tokens", not {by!r}.')
        self._weights = None if weights is None else as_weights(weights, sources, "sources")
        self._by = by
        self._size = None if size is None else whole_number(size, "size", most=MAX_SIZE if by == "samples" else 2**53)

    def describe(self, view: View) -> str:
        return f"mix {None if self._weights is None else self._weights.tolist()} {self._by} {self._size}"

    def apply(self, view: View, draw: Draw) -> Portions:
        """Resizes each source's portions to its share, and in a mix by tokens notes each one's exact tokens."""
        populations = [parent.population(draw) for parent in view.parents]
        tokens = [tokens_of(one) if self._by == "tokens" else [] for one in populations]
        totals = [sum(own) if own else one.size for own, one in zip(tokens, populations, strict=True)]
        weights = np.array(totals) if self._weights is None else self._weights
        for number, total in enumerate(totals):
            if not total and (weights[number] or not weights.any()):
                label = self.names[number] if self.names else number
                raise SettingsError(f"Source {label} of the mix is empty: it has no {self._by}. Leave it out.")
        shares = apportion(weights, self._size or sum(totals)).tolist()
        portions: list[Portion] = []
        for population, own_tokens, total, share in zip(populations, tokens, totals, shares, strict=True):
            size = (population.size * share + total // 2) // max(1, total)
            resized = resized_to(population.portions, size)
            portions += _with_exact_tokens(resized, own_tokens, share) if own_tokens else resized
        return portions


def _with_exact_tokens(portions: Portions, tokens: list[int], share: int) -> Portions:
    """Divides a source's `share` of tokens among its portions, in proportion to the `tokens` that each has."""
    quotas = apportion(np.array(tokens), share).tolist() if share else [None] * len(portions)
    return [replace(portion, tokens=quota) for portion, quota in zip(portions, quotas, strict=True)]


def tokens_of(population: Population) -> list[int]:
    """The tokens of each portion in an average epoch."""
    tokens = []
    for selection, portion in zip(population.selections, population.portions, strict=True):
        if portion.shares is None:
            in_one_pass = int(selection.costs(None).sums.sum())
            tokens.append(in_one_pass * portion.size // max(1, portion.count))
        else:
            by_sample = selection.index.lengths(portion.candidates) * portion.expected
            tokens.append(round(np.cumsum(by_sample)[-1]))  # A running sum comes out the same on every machine.
    return tokens
