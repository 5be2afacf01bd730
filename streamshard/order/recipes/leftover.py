"""The samples that an edit left unseen in a round of slots, which come before the rest of their source's supply."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.hashing import key_of
from streamshard.order.packing import Pieces, clipped
from streamshard.order.recipes.front import Front, block_by_block, without_used_fronts
from streamshard.order.recipes.slots import Slots
from streamshard.order.recipes.supply import Span, Supply
from streamshard.order.selection import Extents, Selection


class Leftover(Front):
    """What an edit left unseen of a source's open decks, and then the rest of the supply from which they came.

    The interrupted round's slot number `skipped` lay at `start` on that supply.
    """

    def __init__(self, rest: Supply, start: int, skipped: int, slots: Slots, name: str) -> None:
        self.packed = rest.packed
        self.passes = rest.passes
        self.slots = slots
        self._name = name
        self.width = rest.width
        width = slots.round.width
        ranges = [np.zeros((0, 5), np.int64)]
        self.start = start
        self.skipped = skipped
        self.end = start
        for first, end in rest.decks(start, skipped, slots.counts[name], width):
            rows = slots.by_rank(name, first, end)
            taken = slots.taken_by_rank(name, first, end)
            if not taken.any() and not slots.taken_by_rank(name, end, slots.counts[name]).any():
                break
            starts = self.end + offsets_of(rows) * width
            ranks = np.flatnonzero(rows > taken)
            self.end = int(starts[-1])
            if len(ranks):
                slot = np.full_like(ranks, first)
                ranges.append(np.stack([starts[ranks], rows[ranks], taken[ranks], ranks, slot], axis=1))
            elif len(ranges) == 1:  # All decks so far were delivered whole, so the leftover begins after them.
                self.start = self.end
                self.skipped = end
        self.rest, start_on_rest = without_used_fronts(rest, self.start)
        shift = start_on_rest - self.start
        self.start += shift
        self.end += shift
        self._ranges = np.concatenate(ranges)  # For each rank's range of each deck: start, rows, taken, rank, slot.
        self._ranges[:, 0] += shift
        self._bounds = offsets_of((self._ranges[:, 1] - self._ranges[:, 2]) * width)
        self.size = int(self._bounds[-1])
        self.appended_end = self._moved(self.rest.appended_end)
        self._unseen = functools.lru_cache(16)(self._find_unseen)

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions: first the unseen ones, and then those of `rest`."""
        first = np.searchsorted(self._bounds, start, "right") - 1
        stop = np.searchsorted(self._bounds[:-1], end)
        found = [self._read_range(number, start, end) for number in range(first, stop)]
        return Pieces.joined([*found, self.rest.read(*self._beyond(start, end))])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        if start < min(end, self.size):
            samples = self.read(start, min(end, self.size)).samples
            yield block_by_block(self.passes.selection.index, samples, self.slots.key)
        yield from self.rest.extents(*self._beyond(start, end))

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.size:
            return -(-(self.size - position) // width)
        return self.rest.rows_in_deck(self.drawn_from_rest(position), width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        """Yields the span of each unseen range that may hold a sample, and then the spans in `rest`."""
        starts = self._ranges[:, 0]
        touched = np.zeros(len(self._ranges), bool)
        for low, high in self.rest.find(sample, self.start, self.end):
            touched |= (starts < high) & (starts + self._ranges[:, 1] * self.slots.round.width > low)
        for number in np.flatnonzero(touched):
            low = max(start, int(self._bounds[number]))
            high = min(end, int(self._bounds[number + 1]))
            if low < high:
                yield low, high
        yield from self._find_beyond(sample, start, end)

    def _moved(self, position: int) -> int:
        """Returns the position here by which all has come that lay before a position on `rest`."""
        unseen = np.clip(position - self._ranges[:, 0], 0, np.diff(self._bounds))
        return int(unseen.sum()) + max(0, position - self.end)

    def _read_range(self, number: int, start: int, end: int) -> Pieces:
        """Returns one range's unseen pieces between two positions, in a time that does not grow with the range."""
        pieces, bounds = self._unseen(number)
        first = max(0, int(np.searchsorted(bounds, start, "right")) - 1)
        last = np.searchsorted(bounds, end)
        return clipped(pieces[first:last], start - int(bounds[first]), end - int(bounds[first]))

    def _find_unseen(self, number: int) -> tuple[Pieces, Ints]:
        """Shuffles one rank's range of a deck again. Returns its unseen pieces, with their bounds as positions."""
        start, count, taken, rank, slot = self._ranges[number].tolist()
        key = key_of(self.slots.key, self._name, slot, rank)
        read, pieces = self.rest.shuffled_rows(start, count, self.slots.round.width, key)
        pieces = pieces[pieces.rows >= taken]
        # One key, by sample and then by start, sorts many times faster than two.
        pieces = pieces[np.argsort(offsets_of(read.lengths + 1)[pieces.samples] + pieces.starts)]
        # Pieces that follow one another in a sample become one again.
        apart = (np.diff(pieces.samples) > 0) | (pieces.starts[1:] != (pieces.starts + pieces.lengths)[:-1])
        firsts = np.flatnonzero(np.append(True, apart))
        whole = read[pieces.samples[firsts]]
        lengths = np.add.reduceat(pieces.lengths, firsts)
        unseen = Pieces(whole.samples, whole.starts + pieces.starts[firsts], lengths, whole.rows)
        return unseen, self._bounds[number] + offsets_of(lengths)
