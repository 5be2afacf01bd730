"""What the supplies have in common that an edit puts in front of a source's passes, and positions across them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.extents import spread_extents
from streamshard.order.recipes.supply import Span, Supply, samples_and_tokens
from streamshard.order.selection import Extents, Index, Selection


class Front(Supply):
    """A supply that an edit has made: `size` positions of its own, and then the `rest` from position `end` on."""

    rest: Supply
    start: int
    size: int
    end: int

    def given_of_sample(self, position: int, sample: int) -> int:
        """Returns what `rest` counts as given of a sample, less what this front still holds of it."""
        outstanding = self._amount(sample, min(position, self.size), self.size)
        return self.rest.given_of_sample(self._beyond(position, position)[0], sample) - outstanding

    def delivered(self, position: int) -> Ints:
        """Returns the samples and tokens that `rest` counts as given, less those that this front still holds."""
        outstanding = samples_and_tokens(self.read(min(position, self.size), self.size))
        return self.rest.delivered(self._beyond(position, position)[0]) - outstanding

    def waiting(self, position: int) -> Ints:
        return self.rest.waiting(self._beyond(position, position)[0])

    def selection_between(self, start: int, end: int) -> Selection:
        low, high = self._beyond(start, end)
        return self.rest.selection_between(self.start if start < self.size else low, high)

    def _beyond(self, start: int, end: int) -> Span:
        """Clips a span to what follows this supply's own positions, and returns it as positions on `rest`."""
        return self.end + max(0, start - self.size), self.end + max(0, end - self.size)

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
        position += supply.end - supply.size
        supply = supply.rest
    return supply, position


def position_in_passes(supply: Supply, position: int) -> int:
    """Returns how far a source's passes have been drawn on once its supply is used up to a position."""
    while isinstance(supply, Front):
        position = supply.end + max(0, position - supply.size)
        supply = supply.rest
    return position


def position_in_supply(supply: Supply, position: int) -> int:
    """Converts a position in a source's passes, beyond all that its fronts drew on, to one on the supply."""
    if isinstance(supply, Front):
        return supply.size + position_in_supply(supply.rest, position) - supply.end
    return position
