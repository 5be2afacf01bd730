"""Fields that have a row's neighbours along a new axis. A window is gathered only when its batch is made."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty, taken
from streamshard.batching.columns import Dense, LargeArrays, Objects
from streamshard.batching.fields import Field, batch_dtype
from streamshard.format.nested import Ints, distinct
from streamshard.format.values import as_bfloat16

_ROWS_AT_ONCE = 1 << 15


@dataclass(frozen=True, eq=False)
class Windows(Objects):
    """A window for each sample, over the stored rows in the column `array`.

    Attributes:
        offsets: Where a window's rows lie, counted from its sample.
        centres: For each sample, its id, and the first and the last id of its episode.
        ids: The rising ids of the stored rows.
        places: Where each of those is in the column.
    """

    offsets: Ints
    centres: Ints
    ids: Ints
    places: Ints

    def take(self, rows: Ints) -> Windows:
        needed = distinct(self.neighbours(rows))
        column = None if self.array is None else self.array.take(self.places[needed])
        return replace(
            self, array=column, centres=self.centres[rows], ids=self.ids[needed], places=np.arange(len(needed))
        )

    def neighbours(self, rows: Ints) -> Ints:
        """For each of these samples and each offset, a position in `ids`. Past an edge, it is that of the edge."""
        own, first, last = self.centres[rows].T[:, :, None]
        wanted = np.clip(own + self.offsets, first, last)
        if self.offsets.max() - self.offsets.min() + 1 > len(np.unique(self.offsets)):
            return np.asarray(np.searchsorted(self.ids, wanted))
        # A window without gaps lies together in `ids` too, so one search finds all of it.
        return np.asarray(np.searchsorted(self.ids, wanted[:, :1]) + wanted - wanted[:, :1])

    def values(self, field: Field, rows: Ints) -> list[Any]:
        """Each of these samples' windows: an array with a new first axis, or a list if the field is not numeric."""
        assert field.window_of is not None
        if field.dtype is None:
            flat = self.array.values(field.window_of, self._located(rows).ravel())
            return [flat[start : start + len(self.offsets)] for start in range(0, len(flat), len(self.offsets))]
        windows = list(self._gathered(self._located(rows), field.dtype))
        return list(map(as_bfloat16, windows)) if field.bfloat16 else windows

    def batches(self, field: Field, rows: Ints, bounds: Ints) -> Iterator[NDArray[Any]]:
        """An array for each batch of these samples. The index work is done for several batches at a time."""
        assert field.dtype is not None
        dtype = batch_dtype(field.dtype, field.parsed, 0)
        together = max(1, _ROWS_AT_ONCE // (int(np.diff(bounds).max()) * len(self.offsets)))
        for first in range(0, len(bounds) - 1, together):
            ends = bounds[first : first + together + 1]
            located = self._located(rows[ends[0] : ends[-1]])
            for start, end in itertools.pairwise((ends - ends[0]).tolist()):
                yield self._gathered(located[start:end], dtype)

    def _located(self, rows: Ints) -> NDArray[Any]:
        """What `_gathered` makes these samples' windows from: the places of their rows in the column."""
        return self.places[self.neighbours(rows)]

    def _gathered(self, places: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The column's rows at these places, as one array of this type."""
        stored = self.array.array
        if isinstance(self.array, LargeArrays):
            batch = empty((*places.shape, *stored[0].shape), dtype)
            for place, view in np.ndenumerate(stored[places]):
                batch[place] = view
            return batch
        return taken(stored, places, dtype)

    def validity(self) -> Validity:
        """The column that says which rows of these windows are real."""
        present = self.array.valid if isinstance(self.array, Dense) else None
        column = None if present is None else Dense(present, None)
        return Validity(column, self.offsets, self.centres, self.ids, self.places)


class Validity(Windows):
    """Whether each row of a window lies in its episode. If numbers may be null, `array` says which are not."""

    def _located(self, rows: Ints) -> NDArray[Any]:
        """For each of these samples and each offset, whether that row lies in the episode and is not null."""
        own, first, last = self.centres[rows].T[:, :, None]
        inside = (self.offsets >= first - own) & (self.offsets <= last - own)
        return np.asarray(inside if self.array is None else inside & self.array.array[super()._located(rows)])

    def _gathered(self, places: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """A copy of the flags that `_located` gave, which are already the result."""
        return places.copy()
