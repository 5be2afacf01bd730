"""The supply of a source that is packed whole, whose passes are packed into rows beforehand.

Its positions count the room in those rows. What a row has to spare is read as a piece of the sample `PADDING`, so
rounds and leftovers treat this supply like any other.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.by_length import stable_order
from streamshard.order.extents import spread
from streamshard.order.hashing import key_of, permutation
from streamshard.order.packing import Pieces, clipped, pack
from streamshard.order.recipes.front import Front, end_of_passes, passes_begun
from streamshard.order.recipes.supply import (
    NO_PRIOR,
    PADDING,
    SCATTER_KEY,
    Passes,
    Prior,
    Span,
    Supply,
    Version,
    samples_and_tokens,
)
from streamshard.order.selection import Extents, Selection

_STRETCH_SAMPLES = 4096  # Enough to find a sample for nearly every gap...
_STRETCH_ROWS = 64  # ...and for the last row, which is half empty, to matter little.
_MOST_STRETCH_ROWS = 1024  # Long samples make do with fewer, so that a stretch stays a few blocks.
_KEPT_STRETCHES = 64  # Those of a larger source are packed again in each pass.


class Stretches:
    """A source's blocks, gathered into stretches that are each packed by themselves.

    They are the same in every pass. So every pass has as many rows, and a late one is found without packing the others.
    """

    def __init__(self, selection: Selection, width: int) -> None:
        self._selection = selection
        self._width = width
        extents = selection.extents(spread(0, len(selection.counts)))
        tokens = selection.costs(None).sums[extents["block"]]
        self.extents = np.split(extents, _stretch_starts(extents["count"], tokens, width))
        self._kept: dict[int, tuple[Ints, Ints, Pieces]] = {}
        rows = []
        totals = []
        for number in range(len(self.extents)):
            _, lengths, pieces = self._packed(number)
            rows.append(pieces.rows.max(initial=-1) + 1)
            totals.append((np.count_nonzero(lengths), lengths.sum()))
        self.rows = np.array(rows)
        self.totals = np.array(totals)  # The samples and the tokens of each.
        self.room = int(self.rows.sum()) * width

    def shuffled(self, number: int, key: int) -> Pieces:
        """A stretch's padded rows in a new order, in which samples of equal length have changed places."""
        ids, lengths, pieces = self._packed(number)
        order = permutation(key, len(ids))
        others = np.empty_like(ids)
        others[stable_order(lengths)] = ids[order[stable_order(lengths[order])]]
        return _padded(replace(pieces, samples=others[pieces.samples]), self._width, key)

    def _packed(self, number: int) -> tuple[Ints, Ints, Pieces]:
        """Packs one stretch, and returns its ids, their lengths and the pieces of its rows."""
        if number in self._kept:
            return self._kept[number]
        ids = self._selection.ids(self.extents[number], SCATTER_KEY)
        lengths = self._selection.index.lengths(ids)
        packed = ids, lengths, pack(lengths, self._width, whole=True)
        if number < _KEPT_STRETCHES:
            self._kept[number] = packed
        return packed


def stretches_of(selection: Selection, width: int) -> Stretches:
    """Returns a selection packed whole into rows of this width. The selection keeps the result."""
    if width not in selection.packings:
        selection.packings[width] = Stretches(selection, width)
    stretches: Stretches = selection.packings[width]
    return stretches


class WholePasses(Passes):
    """Pass after pass in rows of one width. Each shuffles the stretches, and the samples and rows within each."""

    def __init__(
        self,
        selection: Selection,
        earlier: Sequence[tuple[Selection, int]],
        key: int,
        width: int,
        appended: tuple[int, int] = (0, 0),
        prior: Prior = NO_PRIOR,
    ) -> None:
        self.width = width
        super().__init__(selection, earlier, key, True, appended, prior)
        self.in_amounts = Passes(selection, earlier, key, True, appended, prior).in_amounts
        self._earlier = earlier
        self._order = functools.lru_cache(2)(self._shuffle_stretches)
        self._rows_of = functools.lru_cache(_KEPT_STRETCHES)(self._shuffle_rows)

    def at_width(self, width: int) -> WholePasses:
        """Returns the same passes, packed into rows of another width."""
        return WholePasses(self.selection, self._earlier, self._key, width, self.appended, self.prior)

    def size_of(self, selection: Selection) -> int:
        return stretches_of(selection, self.width).room

    def read(self, start: int, end: int) -> Pieces:
        found = [Pieces.none()]
        for version, number, stretch, first, _ in self._stretches_between(start, end):
            found.append(clipped(self._rows_of(version, number, stretch), start - first, end - first))
        return Pieces.joined(found)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        for version, _, stretch, first, last in self._stretches_between(start, end):
            blocks = stretches_of(version.selection, self.width).extents[stretch]["block"]
            if version.selection.block_of(sample) in blocks:
                yield max(start, first), min(end, last)

    def delivered(self, position: int) -> Ints:
        totals = self.before_passes.copy()
        for version, end in self._versions_before(position):
            stretches = stretches_of(version.selection, self.width)
            passes = (end - version.start) // version.size
            order, bounds = self._order(version, passes)
            done = int(np.searchsorted(bounds, end, "right")) - 1
            totals += passes * stretches.totals.sum(0) + stretches.totals[order[:done]].sum(0)
            totals += samples_and_tokens(self.read(int(bounds[done]), end))
        return totals

    def _stretches_between(self, start: int, end: int) -> Iterator[tuple[Version, int, int, int, int]]:
        """Yields each stretch that overlaps a span: its version, its pass there, its number, start and end."""
        while start < end:
            version = self._version_at(start)
            number = (start - version.start) // version.size
            order, bounds = self._order(version, number)
            place = int(np.searchsorted(bounds, start, "right")) - 1
            start = int(bounds[place + 1])
            yield version, number, int(order[place]), int(bounds[place]), start

    def _shuffle_stretches(self, version: Version, number: int) -> tuple[Ints, Ints]:
        """Returns the order of the stretches in one pass, and their bounds as positions."""
        rows = stretches_of(version.selection, self.width).rows
        order = permutation(key_of(self._key, version.first_pass + number), len(rows))
        return order, version.start + number * version.size + offsets_of(rows[order]) * self.width

    def _shuffle_rows(self, version: Version, number: int, stretch: int) -> Pieces:
        """Returns the rows of one stretch, as they are shuffled in one pass."""
        key = key_of(self._key, version.first_pass + number, stretch)
        return stretches_of(version.selection, self.width).shuffled(stretch, key)


class Repacked(Front):
    """A supply whose rows change their width at `start`.

    What was left of the pass under way, and of any leftovers, is packed anew. Whole passes in the new rows follow.
    """

    def __init__(self, before: Supply, start: int, width: int) -> None:
        assert isinstance(before.passes, WholePasses)
        self.before = before
        self.start = start
        self.width = width
        self.packed = True
        self.passes = before.passes.at_width(width)
        self.rest = self.passes
        next_pass = passes_begun(before, start)
        stop = end_of_passes(before, next_pass)
        self.end = self.passes.position_after(next_pass)
        old_width = before.width
        decks = before.decks(start, 0, (stop - start) // old_width, old_width)
        spans = [(start + first * old_width, start + last * old_width) for first, last in decks]
        self._rows, self._deck_ends = self._repack(spans)
        appended_decks = sum(low < before.appended_end for low, _ in spans)
        self.appended_end = self._deck_ends[appended_decks] if appended_decks else before.appended_end
        self._bounds = start + offsets_of(self._rows.lengths)
        self.size = int(self._bounds[-1])

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions: in the old rows, the repacked ones, then the new passes."""
        earlier = self.before.read(min(start, self.start), min(end, self.start))
        first, stop = np.searchsorted(self._bounds[:-1], [start, end])
        later = self.rest.read(*self._beyond(start, end))
        return Pieces.joined([earlier, self._rows[first:stop], later])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        raise AssertionError("Only a supply that is not packed has extents.")

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.start:
            return self.before.rows_in_deck(position, width, least)
        if position < self.size:
            return (next(end for end in self._deck_ends if end > position) - position) // width
        return self.rest.rows_in_deck(self.drawn_from_rest(position), width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        yield from self.before.find(sample, min(start, self.start), min(end, self.start))
        for piece in np.flatnonzero(self._rows.samples == sample).tolist():
            if start <= self._bounds[piece] < end:
                yield int(self._bounds[piece]), int(self._bounds[piece + 1])
        yield from self._find_beyond(sample, start, end)

    def given_of_sample(self, position: int, sample: int) -> int:
        if position < self.start:
            return self.before.given_of_sample(position, sample)
        return super().given_of_sample(position, sample)

    def delivered(self, position: int) -> Ints:
        return self.before.delivered(position) if position < self.start else super().delivered(position)

    def _repack(self, decks: Sequence[Span]) -> tuple[Pieces, list[int]]:
        """Packs these decks of the old rows at the new width. Returns the rows, and the position where each ends."""
        found = [Pieces.none()]
        ends = [self.start]
        for start, end in decks:
            first = (start - self.start) // self.before.width
            left = self.before.read(start, end)
            left = left[left.samples != PADDING]
            cuts = _stretch_starts(np.ones_like(left.lengths), left.lengths, self.width)
            stretches = itertools.pairwise([0, *cuts, len(left.samples)])
            rows = [in_rows(left[low:high], self.width, key_of(first, low)) for low, high in stretches]
            found += rows
            ends.append(ends[-1] + sum(int(one.lengths.sum()) for one in rows))
        return Pieces.joined(found), ends


def _stretch_starts(samples: Ints, tokens: Ints, width: int) -> Ints:
    """Returns the items at which the second and later stretches begin, given each item's samples and tokens."""
    rows = int(tokens.sum()) // width
    count = max(1, min(int(samples.sum()) // _STRETCH_SAMPLES, rows // _STRETCH_ROWS), rows // _MOST_STRETCH_ROWS)
    before = offsets_of(tokens)
    cuts = np.unique(np.searchsorted(before, np.arange(1, count) * (before[-1] // count)))
    return np.asarray(cuts[cuts < len(tokens)])


def in_rows(samples: Pieces, width: int, key: int) -> Pieces:
    """Packs pieces, without cutting them further, into padded and shuffled rows."""
    packed = pack(samples.lengths, width, whole=True)
    own = samples[packed.samples]
    return _padded(replace(packed, samples=own.samples, starts=own.starts + packed.starts), width, key)


def _padded(packed: Pieces, width: int, key: int) -> Pieces:
    """Fills up each row with a piece of `PADDING`, and shuffles the rows."""
    spare = width - np.bincount(packed.rows, packed.lengths).astype(np.int64)
    padding = Pieces(np.full(len(spare), PADDING), 0 * spare, spare, np.arange(len(spare)))
    pieces = Pieces.joined([packed, padding[spare > 0]])
    places = permutation(key_of(key, "rows"), len(spare))[pieces.rows]
    return pieces[stable_order(places)]
