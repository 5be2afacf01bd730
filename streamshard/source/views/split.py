"""`Source.split`: two sides, by a hash of each sample's position, block or value, which an append does not change."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.arguments import is_real, whole_number
from streamshard.errors import SettingsError
from streamshard.order.hashing import hashes, key_of
from streamshard.order.id_set import Bools
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import View

_BY_POSITION = ("sample", "block")
_HASHED_AT_ONCE = 1 << 15  # So few stay in the processor's cache, which is several times as fast.


class Split(Filter):
    """The filter for one side of a split: the fraction if `held_out`, and otherwise the rest."""

    def __init__(self, fraction: float, seed: int, by: str, held_out: bool) -> None:
        if not is_real(fraction) or not 0 < float(fraction) < 1:
            raise SettingsError(f"split takes a fraction between 0 and 1, not {fraction!r}.")
        if not isinstance(by, str):
            raise SettingsError(f'split takes by="sample", by="block" or the name of an index field, not {by!r}.')
        self._limit = np.uint64(int(float(fraction) * 2**64))
        self._seed = whole_number(seed, "seed", -(2**63), 2**64 - 1)
        self._by = by
        self._held_out = held_out
        by_field = by not in _BY_POSITION
        self.reads = [by] if by_field else []
        self.needs_order_2 = by_field
        units = f"values of {by!r}" if by_field else f"{by}s"
        advice = 'Use by="sample".' if by == "block" else "Use another fraction or seed."
        self.empty = f"There are too few {units} to split off {fraction}: one side would be empty. {advice}"

    def describe(self, view: View) -> str:
        values = [] if self._by in _BY_POSITION else [part.column_digest(self._by) for part in view.parts]
        return f"split {int(self._limit)} {self._seed} {self._by!r} {self._held_out} {values}"

    def siblings(self) -> Sequence[Filter]:
        other = copy.copy(self)
        other._held_out = not self._held_out
        return [other]

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        # With the same hash, a second split of the rest would find nothing below its limit.
        key = key_of("split", self._seed, _splits_in(view))
        return ((one < self._limit) == self._held_out for one in self._hashes(view, part, key))

    def _hashes(self, view: View, part: int, key: int) -> Iterator[NDArray[np.uint64]]:
        """Yields a hash for each stored sample of a part, in chunks: of its id, its block or its field's value."""
        manifest = view.parts[part].manifest
        if self._by not in _BY_POSITION:
            try:
                yield from (_hashes_of_values(key, column) for column in view.parts[part].column_in_chunks(self._by))
            except SettingsError as error:
                raise SettingsError(f'split takes by="sample", by="block" or an index field. {error}') from None
            return
        for start in range(0, manifest.samples, _HASHED_AT_ONCE):
            end = min(start + _HASHED_AT_ONCE, manifest.samples)
            if self._by == "sample":
                yield hashes(key, np.arange(start, end))
            else:
                first, last = np.searchsorted(manifest.first_samples, [start, end - 1], "right") - 1
                counts = np.diff(manifest.first_samples[first : last + 2].clip(start, end))
                yield hashes(key, np.arange(first, last + 1)).repeat(counts)


def _hashes_of_values(key: int, column: pa.Array) -> NDArray[np.uint64]:
    """A hash of each value, whatever its width, so that equal values are on the same side in every dataset."""
    if pa.types.is_integer(column.type) and not column.null_count:
        return hashes(key, np.asarray(column))
    encoded = column.dictionary_encode("encode")
    numbers = np.array([_as_number(value) for value in encoded.dictionary.to_pylist()], np.uint64)
    of_distinct = hashes(key, numbers.view(np.int64))
    return np.asarray(of_distinct[np.asarray(encoded.indices)])


def _as_number(value: object) -> int:
    """Returns 64 bits that stand for a value. A whole number has the same as an integer and as a float."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value % 2**64 if isinstance(value, int) else key_of(str(value))


def _splits_in(view: View) -> int:
    """Counts the splits in a view, along its deepest chain of them."""
    return isinstance(view.rule, Split) + max(map(_splits_in, view.parents), default=0)
