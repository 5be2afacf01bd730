"""What a round of pools had not delivered when an append ended it, which comes before the rest of each supply."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.hashing import key_of
from streamshard.order.id_set import Bools
from streamshard.order.packing import Pieces
from streamshard.order.recipes.front import Front, block_by_block, without_used_fronts
from streamshard.order.recipes.state import Marks
from streamshard.order.recipes.supply import Span, Supply
from streamshard.order.selection import Extents, Selection

MAX_MARKS = 1 << 22  # The samples of the largest round that an append ends.


class PoolLeftover(Front):
    """The positions among the `marks` that were not delivered, and then the supply after the last that was.

    The supply is not packed, so a position is a sample.
    """

    def __init__(self, rest: Supply, marks: Marks) -> None:
        self.packed = False
        self.passes = rest.passes
        self.rest, self.start = without_used_fronts(rest, marks.start)
        self.marks = marks._replace(start=self.start)
        delivered = decode_marks(marks.encoded)
        self._positions = self.start + np.flatnonzero(~delivered)  # On `rest`.
        self.size = len(self._positions)
        self.end = self.start + len(delivered)
        self.appended_end = self._moved(self.rest.appended_end)

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions: first the undelivered ones, and then those of `rest`."""
        own = self._pieces[start:end] if start < self.size else Pieces.none()
        return Pieces.joined([own, self.rest.read(*self._beyond(start, end))])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        for low, high in itertools.pairwise(self._deck_bounds if start < self.size else ()):
            samples = self._pieces.samples[max(start, low) : min(end, high)]
            if len(samples):
                yield block_by_block(self.selection_between(0, self.size).index, samples, key_of(self.start, low))
        yield from self.rest.extents(*self._beyond(start, end))

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.size:
            return next(end for end in self._deck_bounds if end > position) - position
        return self.rest.rows_in_deck(self.drawn_from_rest(position), width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        for position in (start + np.flatnonzero(self._pieces.samples[start:end] == sample)).tolist():
            yield position, position + 1
        yield from self._find_beyond(sample, start, end)

    def delivered(self, position: int) -> Ints:
        return self.rest.delivered(self.drawn_from_rest(position)) - self._outstanding(position)

    def waiting(self, position: int) -> Ints:
        return super().waiting(position) + self._outstanding(position)

    @functools.cached_property
    def _pieces(self) -> Pieces:
        """The undelivered samples, in the order of `rest`."""
        return self.rest.read(self.start, self.end)[self._positions - self.start]

    @functools.cached_property
    def _deck_bounds(self) -> list[int]:
        """The positions at which the decks of `rest` begin and end, so that its passes stay apart."""
        decks = self.rest.decks(self.start, 0, self.end - self.start, 1)
        return [0, *(self._moved(self.start + end) for _, end in decks)]

    def _outstanding(self, position: int) -> Ints:
        """Counts the undelivered samples that lie at or after a position, and their tokens."""
        if position >= self.size:
            return np.zeros(2, np.int64)
        lengths = self.passes.selection.index.lengths(self._pieces.samples[position:])
        return np.array([len(lengths), lengths.sum()], np.int64)

    def _moved(self, position: int) -> int:
        """Returns the position here by which all has come that lay before a position on `rest`."""
        return int(np.searchsorted(self._positions, position)) + max(0, position - self.end)


def marks_of(samples: Ints, undelivered: Ints) -> Bools:
    """Marks which of a round's `samples` it has delivered. Of a sample's several copies, those are the first."""
    order = np.argsort(samples, kind="stable")
    rising = samples[order]
    later_copies = np.searchsorted(rising, rising, "right") - np.arange(len(rising)) - 1
    undelivered = np.sort(undelivered)
    copies_to_come = np.searchsorted(undelivered, rising, "right") - np.searchsorted(undelivered, rising)
    marks = np.empty(len(samples), bool)
    marks[order] = later_copies >= copies_to_come
    return marks


def encode_marks(marks: Bools) -> bytes:
    """Packs the marks into bits, and compresses those."""
    return zlib.compress(np.packbits(marks).tobytes())


def decode_marks(encoded: bytes) -> Bools:
    """Returns the marks up to the last that is set. Raises `ValueError` if they are damaged."""
    try:
        packed = zlib.decompressobj().decompress(encoded, MAX_MARKS // 8)
    except zlib.error as error:
        raise ValueError(error) from None
    marks = np.unpackbits(np.frombuffer(packed, np.uint8)).view(bool)
    return marks[: np.flatnonzero(marks).max(initial=-1) + 1]
