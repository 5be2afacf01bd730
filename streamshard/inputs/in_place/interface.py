"""What a format implements so that its large fields can stay in its files.

Under `Options.in_place` it gives each chunk a `Placed`, with a place for each row. The `InPlaceKind` turns the places
of a block's rows into spans of files, and at reading turns those spans' bytes back into the same values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.places import InputSpan, Places


@dataclass(frozen=True)
class InPlaceKind:
    """One way in which values lie in files. `kinds.py` lists them."""

    name: str
    # From an array of a block's places and the fields that stay, to spans whose files are URLs, and a layout.
    describe: Callable[[Any, pa.Array], tuple[list[InputSpan], bytes]]
    # From the layout, the spans, their checked bytes and the number of rows, to those fields. A layout may be damaged.
    values: Callable[[bytes, Sequence[InputSpan], Sequence[memoryview], int], pa.Array]
    # Where blocks end, from 0 to the number of these places, if the files decide that.
    cuts: Callable[[Any], list[int]] | None = None
    # A block's places with no more than these fields need, if the fields can be fetched apart. A layout may be damaged.
    select: Callable[[Places, Collection[str]], Places] | None = None


@dataclass(frozen=True)
class Placed:
    """The `values` of a chunk's fields that can stay, as they were read, and the `kind`'s own place for each row.

    The places are a list, or a structured array where rows are so short that an object for each would slow the scan.
    """

    kind: InPlaceKind
    values: pa.Table
    places: Sequence[Any] | NDArray[np.void]

    def take(self, rows: Sequence[int]) -> Placed:
        """The values and the places of these rows only."""
        if isinstance(rows, range):
            return Placed(self.kind, self.values[rows.start : rows.stop], self.places[rows.start : rows.stop])
        values = self.values.take(pa.array(rows, pa.int64())) if self.values.num_columns else self.values
        return Placed(self.kind, values, self.place_array[list(rows)])

    @property
    def place_array(self) -> NDArray[Any]:
        """The places as an array of one axis."""
        return self.places if isinstance(self.places, np.ndarray) else np.fromiter(self.places, object)


class NotInPlace(SettingsError):
    """The inputs can be converted, but not in place."""


def not_in_place(what: str, reason: str, otherwise: str = "") -> NotInPlace:
    """The error for an input that cannot stay in place. `otherwise` is a sentence on how it could after all."""
    advice = "To store a copy, run the same streamshard convert command without --in-place."
    return NotInPlace(" ".join(filter(None, [f"{what} cannot stay in place: {reason}.", otherwise, advice])))
