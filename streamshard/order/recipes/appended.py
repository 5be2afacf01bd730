"""The samples that were appended to a source in mid-run, which come once before the rest of its supply."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.packing import Pieces
from streamshard.order.recipes.front import Front
from streamshard.order.recipes.supply import Passes, Span, Supply
from streamshard.order.selection import Extents, Selection


class Appended(Front):
    """A supply into which the first of the `new` passes is inserted at `start`.

    `version` is the source with the new samples. `shards` are its shard counts before and after the append.
    """

    def __init__(self, rest: Supply, start: int, new: Passes, version: Selection, shards: tuple[int, int]) -> None:
        self.rest = rest
        self.packed = rest.packed
        self.passes = rest.passes
        self.width = rest.width
        self.start = start
        self.end = start
        self.size = start + new.position_after(1)
        self.appended_end = self.size + max(0, rest.appended_end - start)
        self.shards = shards
        self._new = new
        self._version = version

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions, with the appended samples in their place at `start`."""
        if start >= end:  # Nested insertions would each ask twice for nothing.
            return Pieces.none()
        earlier = self.rest.read(*self._before(start, end))
        new = self._new.read(*self._within(start, end))
        later = self.rest.read(*self._beyond(start, end))
        return Pieces.joined([earlier, new, later])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        if start >= end:
            return
        yield from self.rest.extents(*self._before(start, end))
        yield from self._new.extents(*self._within(start, end))
        yield from self.rest.extents(*self._beyond(start, end))

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.size:
            return max(1, (self.size - position) // width)
        return self.rest.rows_in_deck(self.drawn_from_rest(position), width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        if start >= end:
            return
        yield from self.rest.find(sample, *self._before(start, end))
        for low, high in self._new.find(sample, *self._within(start, end)):
            yield self.start + low, self.start + high
        yield from self._find_beyond(sample, start, end)

    def given_of_sample(self, position: int, sample: int) -> int:
        outstanding = self._amount(sample, max(position, self.start), max(position, self.size))
        return self.rest.given_of_sample(self._on_rest(position), sample) - outstanding

    def delivered(self, position: int) -> Ints:
        return self.rest.delivered(self._on_rest(position)) - self._outstanding(position)

    def waiting(self, position: int) -> Ints:
        return self.rest.waiting(self._on_rest(position)) + self._outstanding(position)

    def selection_between(self, start: int, end: int) -> Selection:
        """Returns the longest stored version of the source that a span draws on."""
        low, high = self._within(start, end)
        selection = self.rest.selection_between(self._on_rest(start), self._on_rest(end))
        if low < high and self._version.index.samples > selection.index.samples:
            return self._version
        return selection

    def _outstanding(self, position: int) -> Ints:
        """Counts the appended samples that lie at or after a position, and their tokens."""
        low, high = self._within(position, max(position, self.size))
        return np.asarray(self._new.delivered(high) - self._new.delivered(low))

    def _before(self, start: int, end: int) -> Span:
        """Clips a span to the positions that lie before the appended samples."""
        return min(start, self.start), min(end, self.start)

    def _within(self, start: int, end: int) -> Span:
        """Clips a span to the appended samples, and returns it as positions among those."""
        low = min(max(start, self.start), self.size)
        high = min(max(end, self.start), self.size)
        return low - self.start, high - self.start

    def _on_rest(self, position: int) -> int:
        """Converts a position to one on `rest`, the supply without the appended samples."""
        return min(position, self.start) + max(0, position - self.size)
