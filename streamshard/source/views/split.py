"""`Source.split`: two sides, by a hash of each sample's or block's position, which an append does not change."""

from __future__ import annotations

import numbers

import numpy as np

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.order.hashing import hashes, key_of
from streamshard.source.views.view import Draw, Portions, Rule, View


class Split(Rule):
    """One side: the fraction if `held_out`, and otherwise the rest."""

    _limit: np.uint64
    _seed: int
    _by: str
    _held_out: bool

    def __init__(self, fraction: float, seed: int, by: str, held_out: bool) -> None:
        if not isinstance(fraction, numbers.Real) or not 0 < float(fraction) < 1:
            raise SettingsError(f"split takes a fraction between 0 and 1, not {fraction!r}.")
        if by not in ("sample", "block"):
            raise SettingsError(f'split takes by="sample" or by="block", not {by!r}.')
        self._limit = np.uint64(int(float(fraction) * 2**64))
        self._seed, self._by, self._held_out = whole_number(seed, "seed", -(2**63), 2**64 - 1), by, held_out
        advice = 'Use by="sample".' if by == "block" else "Use another fraction or seed."
        self.empty = f"There are too few {by}s to split off {fraction}: one side would be empty. {advice}"

    def apply(self, view: View, draw: Draw) -> Portions:
        # With the same hash, a second split of the rest would find nothing below its limit.
        key, portions = key_of("split", self._seed, _splits_in(view)), []
        for part, portion in zip(view.parts, view.inherited(draw), strict=True):
            units = portion.candidates
            if self._by == "block":
                units = np.searchsorted(part.manifest.first_samples, units, "right") - 1
            portions.append(portion.keeping((hashes(key, units) < self._limit) == self._held_out))
        return portions


def _splits_in(view: View) -> int:
    return isinstance(view.rule, Split) + max(map(_splits_in, view.parents), default=0)
