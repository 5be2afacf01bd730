"""What a plan hands to the code that loads: the ids in some of one rank's batches."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.packing import Pieces


@dataclass(frozen=True, eq=False)
class RankBatches:
    """One rank's batches from one pool, in the order of their steps."""

    steps: Ints
    sizes: Ints  # How many of the `ids` each batch has.
    ids: Ints
    filler: NDArray[np.bool_]  # For each id, whether it is there only so that its batch is not empty.
    last_ids: Ints  # The pool's last samples on the tape, whose blocks the lane's next pool may need.
    pieces: Pieces | None = None  # When packing, each id stands for a piece, whose `rows` count within its batch.
    width: int = 0  # The tokens in a packed row, if that is not the same all through the run.
    scattered: bool = False  # Whether the samples may lie in far more blocks than a rank can hold.

    def between(self, first: int, last: int) -> RankBatches:
        """Returns the batches with indices from `first` up to `last`."""
        span = slice(self.sizes[:first].sum(), self.sizes[:last].sum())
        return self._only(span, self.steps[first:last], self.sizes[first:last])

    def without(self, lost: NDArray[np.bool_], spare: int) -> tuple[RankBatches, NDArray[np.bool_]]:
        """Removes the `lost` ids. Returns the batches, and a mask of the ids that are kept.

        A batch that loses all its ids gets the sample `spare` as filler.
        """
        firsts = offsets_of(self.sizes)[:-1]
        sizes = np.add.reduceat(~lost, firsts, dtype=np.int64)
        kept = ~lost
        kept[firsts[sizes == 0]] = True
        marked = replace(self, ids=np.where(lost, spare, self.ids), filler=self.filler | lost)
        if pieces := self.pieces:
            emptied = replace(pieces, starts=pieces.starts * ~lost, lengths=pieces.lengths * ~lost)
            marked = replace(marked, pieces=emptied)
        return marked._only(kept, self.steps, np.maximum(sizes, 1)), kept

    def of_pieces(self, pieces: Pieces, last_ids: Ints) -> RankBatches:
        """Turns batches of packed rows' numbers into batches of samples, given the pieces of those rows."""
        first_rows = offsets_of(self.sizes)
        sizes = np.diff(np.searchsorted(pieces.rows, first_rows))
        filler = self.filler[pieces.rows]
        pieces = replace(pieces, rows=pieces.rows - np.repeat(first_rows[:-1], sizes))
        return RankBatches(self.steps, sizes, pieces.samples, filler, last_ids, pieces)

    def _only(self, chosen: slice | NDArray[np.bool_], steps: Ints, sizes: Ints) -> RankBatches:
        """Returns the `chosen` ids as batches of these sizes at these steps."""
        pieces = self.pieces and self.pieces[chosen]
        return replace(self, steps=steps, sizes=sizes, ids=self.ids[chosen], filler=self.filler[chosen], pieces=pieces)
