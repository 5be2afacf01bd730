"""The base of the supplies that edits put in front of a source's passes, and conversions of positions across them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.extents import spread_extents
from streamshard.order.recipes.supply import Span, Supply, samples_and_tokens
from streamshard.order.selection import Extents, Index, Selection


class Front(Supply):
    """A supply that an edit has made: `size` positions of its own, and then the `rest` from position `end` on.

    `start` is the position, on the supply that the edit found, at which the change begins.
    """

    rest: Supply
    start: int
    size: int
    end: int

    def drawn_from_rest(self, position: int) -> int:
        """Returns how far `rest` has been drawn on by a position here, counting all that this front took from it."""
        return self.end + max(0, position - self.size)

    def given_of_sample(self, position: int, sample: int) -> int:
        """Returns what `rest` counts as given of a sample, less what this front still holds of it."""
        outstanding = self._amount(sample, min(position, self.size), self.size)
        return self.rest.given_of_sample(self.drawn_from_rest(position), sample) - outstanding

    def delivered(self, position: int) -> Ints:
        """Returns the samples and tokens that `rest` counts as given, less those that this front still holds."""
        outstanding = samples_and_tokens(self.read(min(position, self.size), self.size))
        return self.rest.delivered(self.drawn_from_rest(position)) - outstanding

    def waiting(self, position: int) -> Ints:
        return self.rest.waiting(self.drawn_from_rest(position))

    def selection_between(self, start: int, end: int) -> Selection:
        low, high = self._beyond(start, end)
        return self.rest.selection_between(self.start if start < self.size else low, high)

    def _beyond(self, start: int, end: int) -> Span:
        """Clips a span to what follows this supply's own positions, and returns it as positions on `rest`."""
        return self.drawn_from_rest(start), self.drawn_from_rest(end)

    def _find_beyond(self, sample: int, start: int, end: int) -> Iterator[Span]:
        """Yields the spans that may hold a sample, among those positions that come from `rest`."""
        shift = self.end - self.size
        yield from ((low - shift, high - shift) for low, high in self.rest.find(sample, *self._beyond(start, end)))


def block_by_block(index: Index, samples: Ints, key: int) -> tuple[Selection, Extents]:
    """Returns these samples as a selection, with an extent for each of its blocks in a shuffled order."""
    selection = Selection(index, np.sort(samples))
    extents = selection.extents(np.arange(len(selection.counts)))
    return selection, extents[spread_extents(key, selection, extents)]


def without_used_fronts(supply: Supply, position: int) -> tuple[Supply, int]:
    """Strips the fronts that are used up by a position. Returns the supply beneath, and the position on it."""
    while isinstance(supply, Front) and position >= supply.size:
        position = supply.drawn_from_rest(position)
        supply = supply.rest
    return supply, position


def passes_begun(supply: Supply, position: int) -> int:
    """Counts the passes that a supply has drawn on by a position, including the one under way."""
    while isinstance(supply, Front):
        position = supply.drawn_from_rest(position)
        supply = supply.rest
    return math.ceil(supply.passes.passes_before(position))


def end_of_passes(supply: Supply, passes: int) -> int:
    """Returns the position at which so many passes are over. They must include all that the fronts drew on."""
    if isinstance(supply, Front):
        return supply.size + end_of_passes(supply.rest, passes) - supply.end
    return supply.passes.position_after(passes)
