"""What a format implements so that its large fields can stay in its files.

Under `Options.in_place` it gives each chunk a `Placed`, with a place for each row. The `InPlaceKind` turns the places
of a block's rows into spans of files, and at reading turns those spans' bytes back into the same values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.format.places import InputSpan, Places


@dataclass(frozen=True)
class InPlaceKind:
    """One way in which values lie in files. `kinds.py` lists them."""

    name: str
    # From an array of a block's places and the fields that stay, to spans whose files are URLs, and a layout.
    describe: Callable[[NDArray[Any], pa.Array], tuple[list[InputSpan], bytes]]
    # From the layout, the spans, their checked bytes and the number of rows, to those fields. A layout may be damaged.
    values: Callable[[bytes, Sequence[InputSpan], Sequence[memoryview], int], pa.Array]
    # Where blocks end, from 0 to the number of these places, if the files decide that.
    cuts: Callable[[NDArray[Any]], list[int]] | None = None
    # A block's places with no more than these fields need, if the fields can be fetched apart. A layout may be damaged.
    select: Callable[[Places, Collection[str]], Places] | None = None


@dataclass(frozen=True)
class Placed:
    """The `values` of a chunk's fields that can stay, as they were read, and the `kind`'s own place for each row."""

    kind: InPlaceKind
    values: pa.Table
    places: NDArray[Any]

    def take(self, rows: Sequence[int]) -> Placed:
        """The values and the places of these rows only."""
        if isinstance(rows, range):
            return Placed(self.kind, self.values[rows.start : rows.stop], self.places[rows.start : rows.stop])
        values = self.values.take(pa.array(rows, pa.int64())) if self.values.num_columns else self.values
        return Placed(self.kind, values, self.places[list(rows)])


def places_in(holder: object, positions: Ints) -> NDArray[np.void]:
    """The places of rows at these positions in one file or row group. An object for each would slow the scan."""
    places = np.empty(len(positions), [("holder", object), ("position", np.int64)])
    places["holder"].fill(holder)
    places["position"] = positions
    return places


def by_holder(places: NDArray[np.void]) -> Iterator[tuple[Any, Ints]]:
    """Yields each holder in turn, with the positions of its rows that are among these places."""
    if not len(places):
        return
    holders = places["holder"]
    starts = np.flatnonzero(holders[1:] != holders[:-1]) + 1
    for own in np.split(places, starts):
        yield own["holder"][0], own["position"]


class NotInPlace(SettingsError):
    """The inputs can be converted, but not in place."""


def not_in_place(what: str, reason: str, otherwise: str = "") -> NotInPlace:
    """The error for an input that cannot stay in place. `otherwise` is a sentence on how it could after all."""
    advice = "To store a copy, run the same streamshard convert command without --in-place."
    return NotInPlace(" ".join(filter(None, [f"{what} cannot stay in place: {reason}.", otherwise, advice])))
