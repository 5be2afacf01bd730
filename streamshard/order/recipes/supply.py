"""A source's supply: its endless sequence of shuffled passes, and the interface of all that edits put in front.

Positions on a supply count tokens when packing, and otherwise samples. A supply is read as pieces, which without
packing all have length 1.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.extents import at_most, spread_extents
from streamshard.order.hashing import hashes, key_of, permutation
from streamshard.order.packing import Pieces, clipped, pack
from streamshard.order.selection import Extents, Selection

SCATTER_KEY = 0  # For the order within a block. It is fixed, since each pass begins a block at a random place.
_SHUFFLED_AT_ONCE = 4096  # Samples. The passes of a smaller source are made several at a time.
_LARGEST_EXTENT = 8  # Times the samples of a usual block.
_MOST_DECKS = 128  # Of a source in a round.
PADDING = -1  # The sample of a piece that only fills up a row of whole samples.
Span = tuple[int, int]


class Prior(NamedTuple):
    """What a source had given before its first whole pass over a narrowed view.

    `amount` is in tokens when packing, and otherwise in samples.
    """

    passes: int = 0
    samples: int = 0
    tokens: int = 0
    amount: int = 0


NO_PRIOR = Prior()


class Supply(ABC):
    """The endless sequence in which one source gives its samples. It can be read at any position."""

    packed: bool
    passes: Passes
    width = 0  # The tokens in a row if the source is packed whole, as `whole.py` describes.
    appended_end = 0  # The position by which all appended samples have come once.

    @abstractmethod
    def read(self, start: int, end: int) -> Pieces:
        """Returns the samples between two positions, as pieces. The first and the last may be cut."""

    @abstractmethod
    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        """Yields the samples between two positions as extents, with their selection. Not for a packed supply."""

    @abstractmethod
    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        """Counts the rows of this width from a position to the end of its deck, where a pass or a leftover ends.

        Passes of fewer than `least` positions are joined into one deck.
        """

    @abstractmethod
    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        """Yields short spans between two positions that may hold a sample. It comes nowhere else between them."""

    @abstractmethod
    def given_of_sample(self, position: int, sample: int) -> int:
        """Returns how much of one sample the run has given by a position: tokens if packed, or else copies."""

    @abstractmethod
    def delivered(self, position: int) -> Ints:
        """Returns the samples and tokens that the source has given in the whole run, by a position."""

    @abstractmethod
    def waiting(self, position: int) -> Ints:
        """Returns the samples and tokens that insertions and leftovers of pools still hold at a position."""

    @abstractmethod
    def selection_between(self, start: int, end: int) -> Selection:
        """Returns the source as it was stored when the newest sample between two positions was added."""

    def _amount(self, sample: int, start: int, end: int) -> int:
        """Counts the positions that one sample takes between two positions."""
        found = (self.read(*span) for span in self.find(sample, start, end))
        return sum(int(pieces.lengths[pieces.samples == sample].sum()) for pieces in found)

    def decks(self, start: int, first: int, rows: int, width: int) -> Iterator[Span]:
        """Yields the first slot and the end of each deck of a source in a round, from slot `first` up to `rows`.

        Slot `first` lies at position `start`. A deck is shuffled as a whole, and ends with a pass, so that no sample
        comes again before all have come. So the row in which appended samples end is a deck by itself.
        """
        round_start = start - first * width
        least = width * max(1, rows // _MOST_DECKS)
        while first < rows:
            position = round_start + first * width
            end = min(rows, first + self.rows_in_deck(position, width, least))
            if position < self.appended_end:
                end = min(end, first + max(1, (self.appended_end - position) // width))
            yield first, end
            first = end

    def shuffled_rows(self, start: int, count: int, width: int, key: int) -> tuple[Pieces, Pieces]:
        """Reads `count` rows' worth from `start` on, and shuffles or packs that into rows.

        Returns what was read, and the pieces of the rows, whose `samples` are indices into what was read.
        """
        read = self.read(start, start + count * width)
        if self.width:
            rows = permutation(key, count)[offsets_of(read.lengths)[:-1] // width]
            order = np.argsort(rows, kind="stable")
            return read, Pieces(order, 0 * order, read.lengths[order], rows[order])
        order = permutation(key, len(read.samples))
        if not self.packed:
            return read, Pieces(order, read.starts, read.lengths, np.arange(count))
        pieces = pack(read.lengths[order], width, whole=False)
        rows = permutation(key_of(key, "rows"), count)[pieces.rows]
        return read, Pieces(order[pieces.samples], pieces.starts, pieces.lengths, rows)[np.argsort(rows, kind="stable")]


@dataclass(frozen=True, eq=False)
class Version:
    """A source as it was stored between two appends. Its passes of `size` positions begin at `start`.

    `first_pass` is the number of passes over earlier versions.
    """

    selection: Selection
    size: int
    start: int
    first_pass: int

    @property
    def passes_per_shuffle(self) -> int:
        """How many passes are shuffled in one call, which is more than one for a small source."""
        return max(1, _SHUFFLED_AT_ONCE // int(self.selection.counts.sum()))


class Passes(Supply):
    """Pass after pass, each shuffled by the key and its number. `earlier` are older versions, with their passes.

    `appended` are the samples and the tokens that appends have put in front of the passes, and so count as given.
    So does what was `prior` to a narrowing. Positions and numbers of passes begin after both.
    """

    def __init__(
        self,
        selection: Selection,
        earlier: Sequence[tuple[Selection, int]],
        key: int,
        packed: bool,
        appended: tuple[int, int] = (0, 0),
        prior: Prior = NO_PRIOR,
    ) -> None:
        self.packed = packed
        self.appended = appended
        self.prior = prior
        self.before_passes = np.add(appended, (prior.samples, prior.tokens))
        self.passes = self
        self._key = key
        self._versions = list[Version]()
        start = 0
        first_pass = 0
        for one, passes in [*earlier, (selection, 0)]:
            size = self.size_of(one)
            self._versions.append(Version(one, size, start, first_pass))
            start += passes * size
            first_pass += passes
        self.selection = selection
        self.in_amounts = PassCounter(self)  # Counts passes in all that the source has given, not in positions.
        self._shuffled = functools.lru_cache(2)(self._shuffle)

    def size_of(self, selection: Selection) -> int:
        """Returns the positions that one pass over a selection takes."""
        return int((selection.costs(None).sums if self.packed else selection.counts).sum())

    def read(self, start: int, end: int) -> Pieces:
        found = [Pieces.none()]
        for selection, extents, bounds, low, high in self._between(start, end):
            ids = selection.ids(extents, SCATTER_KEY)
            lengths = selection.index.lengths(ids) if self.packed else np.ones(len(ids), np.int64)
            found.append(clipped(Pieces(ids, 0 * ids, lengths, 0 * ids), low - int(bounds[0]), high - int(bounds[0])))
        return Pieces.joined(found)

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        for selection, extents, bounds, low, high in self._between(start, end):
            extents = extents.copy()
            inside = bounds.clip(low, high)
            extents["start"] += (inside - bounds)[:-1]
            extents["count"] = np.diff(inside)
            yield selection, extents

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        """Counts the whole rows from a position to the end of its pass, or of several short passes."""
        # The row in which a pass ends belongs to the next deck, so that this one has nothing of the next pass.
        last = position + width - 1
        version = self._version_at(last)
        stride = -(-least // version.size) * version.size
        return (last + stride - (last - version.start) % stride - position) // width

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        for selection, extents, bounds, low, high in self._between(start, end):
            for extent in np.flatnonzero(extents["block"] == selection.block_of(sample)).tolist():
                yield max(low, int(bounds[extent])), min(high, int(bounds[extent + 1]))

    def given_of_sample(self, position: int, sample: int) -> int:
        """Returns how much of a sample the passes have given, and one copy if it may have come before them."""
        amount = self._amount(sample, 0, position)
        is_later = self._versions[0].selection.index.samples <= sample
        came_before = self.prior.passes or (any(self.appended) and is_later)
        if came_before and np.diff(self.selection.before(np.array([sample, sample + 1])))[0]:
            amount += int(self.selection.index.lengths(np.array([sample]))[0]) if self.packed else 1
        return amount

    def waiting(self, position: int) -> Ints:
        return np.zeros(2, np.int64)

    def passes_before(self, position: int) -> float:
        """Returns the passes that lie before a position, with the fraction of the one under way."""
        version = self._version_at(position)
        return version.first_pass + (position - version.start) / version.size

    def selection_between(self, start: int, end: int) -> Selection:
        return self._version_at(max(0, end - 1)).selection

    def position_after(self, passes: float) -> int:
        """Returns the position at which so many passes are over. It undoes `passes_before`."""
        version = next(one for one in reversed(self._versions) if one.first_pass <= max(0, passes))
        return version.start + int(round((passes - version.first_pass) * version.size, 6))

    def delivered(self, position: int) -> Ints:
        """Returns the samples and tokens given by a position. A cut sample counts once its last token has come."""
        samples = tokens = 0
        for version, end in self._versions_before(position):
            passes = (end - version.start) // version.size
            samples += passes * int(version.selection.counts.sum())
            tokens += passes * int(version.selection.costs(None).sums.sum())
            for selection, extents, bounds, _, high in self._between(version.start + passes * version.size, end):
                lengths = selection.index.lengths(selection.ids(extents[-1:], SCATTER_KEY))
                inside = high - int(bounds[-2])
                whole = int(np.searchsorted(np.cumsum(lengths), inside, "right")) if self.packed else inside
                samples += int(extents["count"][:-1].sum()) + whole
                tokens += int(selection.costs_of(extents[:-1], SCATTER_KEY, None).sum() + lengths[:whole].sum())
        return np.add([samples, position if self.packed else tokens], self.before_passes)

    def _versions_before(self, position: int) -> Iterator[tuple[Version, int]]:
        """Yields each version that begins before a position, with where it ends or else that position."""
        ends = [*(version.start for version in self._versions[1:]), position]
        for version, end in zip(self._versions, ends, strict=True):
            if version.start < position:
                yield version, min(end, position)

    def _version_at(self, position: int) -> Version:
        """Returns the version of the source whose passes hold a position."""
        return next(version for version in reversed(self._versions) if version.start <= max(0, position))

    def _between(self, start: int, end: int) -> Iterator[tuple[Selection, Extents, Ints, int, int]]:
        """Yields the extents that overlap a span, one shuffle at a time.

        Each item has their selection, the extents, their bounds as positions, and the start and end of the overlap.
        """
        while start < end:
            version = self._version_at(start)
            number = (start - version.start) // (version.size * version.passes_per_shuffle)
            extents, bounds = self._shuffled(version, number)
            stop = min(end, int(bounds[-1]), *(one.start for one in self._versions if one.start > start))
            first, last = np.searchsorted(bounds, start, "right") - 1, np.searchsorted(bounds, stop)
            yield version.selection, extents[first:last], bounds[first : last + 1], start, stop
            start = stop

    def _shuffle(self, version: Version, number: int) -> tuple[Extents, Ints]:
        """Makes a version's shuffle with this number, which is of one pass or of several small ones.

        Returns the extents in their order, and their bounds as positions on the whole supply.
        """
        selection = version.selection
        key = key_of(self._key, version.first_pass + number * version.passes_per_shuffle)
        extents = selection.extents(np.arange(len(selection.counts)))
        extents["scattered"] = True
        if not self.packed:
            extents = at_most(extents, _LARGEST_EXTENT * int(selection.counts.mean() + 1))
        passes = np.repeat(np.arange(version.passes_per_shuffle), len(extents))
        extents = extents[spread_extents(key, selection, extents, version.passes_per_shuffle)]
        # A round that ends inside a block must not take the same samples of it in every pass.
        rotations = hashes(key, passes * len(selection.counts) + extents["block"]) >> np.uint64(33)
        extents["start"] += rotations.astype(np.int64) % selection.counts[extents["block"]]
        amounts = selection.costs(None).sums[extents["block"]] if self.packed else extents["count"]
        return extents, version.start + number * version.passes_per_shuffle * version.size + offsets_of(amounts)


class PassCounter:
    """Converts between a source's passes and all that it has given: tokens when packing, and otherwise samples.

    Appended samples count towards the first pass, which is the one that gives each sample for the first time. The
    rest of the pass in which a view was narrowed counts back from the next, at the pace of the narrow view.
    """

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._prior = passes.prior.passes
        self._before = int(passes.before_passes[int(passes.packed)])
        # The amount at which the first pass ends, or 0 if a narrowing has ended it.
        self._first = 0 if self._prior else passes.position_after(1) + self._before

    def passes_before(self, amount: int) -> float:
        """Returns the passes that a source has made once it has given this amount."""
        if amount < self._first:
            return amount / self._first
        return max(0.0, self._prior + self._passes.passes_before(amount - self._before))

    def position_after(self, passes: float) -> int:
        """Returns the amount that a source has given after so many passes."""
        if passes < 1 and self._first:
            return int(round(passes * self._first, 6))
        return self._passes.position_after(passes - self._prior) + self._before


def samples_and_tokens(pieces: Pieces) -> Ints:
    """Counts the samples that begin in these pieces, and the pieces' tokens. Padding counts as neither."""
    real = pieces.samples != PADDING
    return np.array([np.count_nonzero(real & (pieces.starts == 0)), pieces.lengths[real].sum()])
