"""Fields that have a row's neighbours along a new axis. A window is gathered only when its batch is made."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.allocation import empty, widened
from streamshard.batching.columns import Dense, LargeArrays, Objects
from streamshard.batching.fields import Field, batch_dtype
from streamshard.format.nested import Ints
from streamshard.format.values import as_bfloat16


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
        needed = np.unique(self.neighbours(rows))
        column = None if self.array is None else self.array.take(self.places[needed])
        return replace(
            self, array=column, centres=self.centres[rows], ids=self.ids[needed], places=np.arange(len(needed))
        )

    def neighbours(self, rows: Ints) -> Ints:
        """For each of these samples and each offset, a position in `ids`. Past an edge, it is that of the edge."""
        own, first, last = self.centres[rows].T[:, :, None]
        return np.searchsorted(self.ids, np.clip(own + self.offsets, first, last))

    def values(self, field: Field, rows: Ints) -> list[Any]:
        assert field.row is not None
        if field.dtype is None:
            flat = self.array.values(field.row, self.places[self.neighbours(rows)].ravel())
            return [flat[start : start + len(self.offsets)] for start in range(0, len(flat), len(self.offsets))]
        windows = list(self._gathered(rows, field.dtype))
        return list(map(as_bfloat16, windows)) if field.bfloat16 else windows

    def stacked(self, field: Field, rows: Ints) -> NDArray[Any]:
        """These samples as a batch's array."""
        assert field.dtype is not None
        return self._gathered(rows, batch_dtype(field.dtype, field.parsed, 0))

    def _gathered(self, rows: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        places = self.places[self.neighbours(rows)]
        stored = self.array.array
        if isinstance(self.array, LargeArrays):
            batch = empty((*places.shape, *stored[0].shape), dtype)
            for place, view in np.ndenumerate(stored[places]):
                batch[place] = view
            return batch
        if stored.dtype == dtype:
            return np.asarray(stored.take(places, 0, empty((*places.shape, *stored.shape[1:]), dtype), "clip"))
        return widened(stored.take(places, 0), dtype)

    def validity(self) -> Validity:
        """The column that says which rows of these windows are real."""
        present = self.array.valid if isinstance(self.array, Dense) else None
        column = None if present is None else Dense(present, None)
        return Validity(column, self.offsets, self.centres, self.ids, self.places)


class Validity(Windows):
    """Whether each row of a window lies in its episode. If numbers may be null, `array` says which are not."""

    def _gathered(self, rows: Ints, dtype: np.dtype[Any]) -> NDArray[Any]:
        own, first, last = self.centres[rows].T[:, :, None]
        inside = (self.offsets >= first - own) & (self.offsets <= last - own)
        return np.asarray(inside if self.array is None else inside & super()._gathered(rows, dtype))
