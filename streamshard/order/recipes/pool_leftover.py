"""What a round of pools had not delivered when an append ended it, which comes before the rest of each supply."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.hashing import key_of
from streamshard.order.id_set import Bools
from streamshard.order.packing import Pieces
from streamshard.order.recipes.front import Front, block_by_block, without_used_fronts
from streamshard.order.recipes.state import Marks
from streamshard.order.recipes.supply import Span, Supply
from streamshard.order.selection import Extents, Selection

MAX_MARKS = 1 << 22  # The bits that a cursor may hold for one leftover.
_READ_AT_ONCE = 1 << 20


class PoolLeftover(Front):
    """The positions among the `marks` that were not delivered, and then the supply after the last that was.

    The supply is not packed, so a position is a sample. `read_marks` may have to plan a whole round, so it is called
    only when one of the undelivered positions is wanted.
    """

    def __init__(self, rest: Supply, marks: Marks, read_marks: Callable[[], Bools]) -> None:
        self.packed = False
        self.passes = rest.passes
        self.rest, self.start = without_used_fronts(rest, marks.start)
        self.marks = marks._replace(start=self.start)
        self._read_marks = functools.cache(read_marks)
        # In Python 3.11 all instances share the lock of a `cached_property`, and these two may wait for each other.
        self._samples = functools.cache(self._read_samples)
        self._deck_bounds = functools.cache(self._find_deck_bounds)
        self.size = marks.undelivered
        self.end = self.start + marks.length
        self.appended_end = self._moved(self.rest.appended_end)

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions: first the undelivered ones, and then those of `rest`."""
        samples = self._samples_between(start, end)
        own = Pieces(samples, 0 * samples, np.ones_like(samples), 0 * samples)
        return Pieces.joined([own, self.rest.read(*self._beyond(start, end))])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        for low, high in itertools.pairwise(self._deck_bounds() if start < self.size else ()):
            samples = self._samples_between(max(start, low), min(end, high))
            if len(samples):
                yield block_by_block(self.selection_between(0, self.size).index, samples, key_of(self.start, low))
        yield from self.rest.extents(*self._beyond(start, end))

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.size:
            return next(end for end in self._deck_bounds() if end > position) - position
        return self.rest.rows_in_deck(self.drawn_from_rest(position), width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        for position in (start + np.flatnonzero(self._samples_between(start, end) == sample)).tolist():
            yield position, position + 1
        yield from self._find_beyond(sample, start, end)

    def delivered(self, position: int) -> Ints:
        return self.rest.delivered(self.drawn_from_rest(position)) - self._outstanding(position)

    def waiting(self, position: int) -> Ints:
        return super().waiting(position) + self._outstanding(position)

    def _samples_between(self, start: int, end: int) -> Ints:
        """Returns the undelivered samples between two positions."""
        return self._samples()[start:end] if start < min(end, self.size) else np.zeros(0, np.int64)

    def _read_samples(self) -> Ints:
        """Reads the undelivered samples, in the order of `rest`."""
        is_undelivered = ~self._read_marks()
        return samples_of(self.rest, self.start, self.end)[is_undelivered]

    def _find_deck_bounds(self) -> list[int]:
        """Returns the positions at which the decks of `rest` begin and end, so that its passes stay apart."""
        decks = self.rest.decks(self.start, 0, self.end - self.start, 1)
        return [0, *(self._moved(self.start + end) for _, end in decks)]

    def _outstanding(self, position: int) -> Ints:
        """Counts the undelivered samples that lie at or after a position, and their tokens."""
        if position >= self.size:
            return np.zeros(2, np.int64)
        lengths = self.passes.selection.index.lengths(self._samples()[position:])
        return np.array([len(lengths), lengths.sum()], np.int64)

    def _moved(self, position: int) -> int:
        """Returns the position here by which all has come that lay before a position on `rest`."""
        if position <= self.start:
            return 0
        if position >= self.end:
            return self.size + position - self.end
        return int(np.count_nonzero(~self._read_marks()[: position - self.start]))


def samples_of(supply: Supply, start: int, end: int) -> Ints:
    """Reads the samples between two positions a part at a time, since pieces take several times their memory."""
    samples = np.empty(end - start, np.int64)
    for first in range(0, end - start, _READ_AT_ONCE):
        part = samples[first : first + _READ_AT_ONCE]
        part[:] = supply.read(start + first, start + first + len(part)).samples
    return samples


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


def mixed_part(marks: Bools) -> slice:
    """Returns the span from the first mark that is not set to the last that is. It is empty if those set come first."""
    count = int(np.count_nonzero(marks))
    if marks[:count].all():
        return slice(count, count)
    return slice(int(marks.argmin()), len(marks) - int(marks[::-1].argmax()))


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
