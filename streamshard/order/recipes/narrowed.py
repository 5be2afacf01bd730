"""The supply of a source whose view became narrower in mid-run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from streamshard.format.nested import Ints
from streamshard.order.hashing import key_of
from streamshard.order.packing import Pieces, clipped
from streamshard.order.recipes.front import Front, block_by_block, end_of_passes, passes_begun
from streamshard.order.recipes.state import SourceState
from streamshard.order.recipes.supply import PADDING, Passes, Prior, Span, Supply, samples_and_tokens
from streamshard.order.recipes.whole import Repacked, in_rows
from streamshard.order.selection import Extents, Selection

_CHUNK_SAMPLES = 4096
_FEWEST_CHUNK_ROWS = 64
_KEPT_CHUNKS = 256


class Narrowed(Front):
    """A supply after a narrowing: the rest of the pass under way less the removed samples, then narrower passes.

    `selection` has the samples that are kept. `before` is the supply of the wider view, and `then` its state when it
    was narrowed. Positions count all that the source has given. Up to `start` they are those of a round that was under
    way, which leaves out samples by itself.
    """

    def __init__(
        self, before: Supply, then: SourceState, selection: Selection, passes_after: Callable[[Prior], Passes]
    ) -> None:
        self.before = before
        self.selection = selection
        self._wanted = selection.portion
        self.packed = before.packed
        self.width = before.width
        self.shift = then.given - then.offset  # Added to a position on `before`, this gives one here.
        self.start = then.given + then.promised
        self.end = 0
        first = then.offset + then.promised
        passes = passes_begun(before, first)
        self._chunk_spans, last_of_deck = self._cut(first, end_of_passes(before, passes), then)
        self._chunk = functools.lru_cache(_KEPT_CHUNKS)(self._make_chunk)
        chunks = map(self._chunk, range(len(self._chunk_spans)))
        totals = np.cumsum([(0, 0, 0), *((*self._totals_of(one), one.lengths.sum()) for one in chunks)], axis=0)
        self._totals = totals[:, :2]  # The samples and the tokens before each chunk.
        self._bounds = self.start + totals[:, 2]
        self._deck_ends = self._bounds[last_of_deck]
        self.size = int(self._bounds[-1])
        self.appended_end = min(before.appended_end + self.shift, self.start)
        if appended_chunks := sum(start < before.appended_end for start, _ in self._chunk_spans):
            self.appended_end = int(self._bounds[appended_chunks])
        samples, tokens = (delivered_by(before, first, self.start) + self._totals[-1]).tolist()
        prior = Prior(before.passes.prior.passes + passes, samples, tokens, self.size)
        self.passes = passes_after(prior)
        self.rest = self.passes

    def read(self, start: int, end: int) -> Pieces:
        """Returns the pieces between two positions, from up to three ranges that follow each other.

        Those are the wider supply before the narrowing, the wanted rest of its pass, and the narrower passes.
        """
        found = [Pieces.none()]
        if start < self.start:
            found.append(self.before.read(start - self.shift, min(end, self.start) - self.shift))
        for number in self._chunks_between(start, end):
            first = int(self._bounds[number])
            found.append(clipped(self._chunk(number), start - first, end - first))
        return Pieces.joined([*found, self.rest.read(*self._beyond(start, end))])

    def extents(self, start: int, end: int) -> Iterator[tuple[Selection, Extents]]:
        if start < min(end, self.size):
            yield block_by_block(self.selection.index, self.read(start, min(end, self.size)).samples, key_of(start))
        yield from self.rest.extents(*self._beyond(start, end))

    def rows_in_deck(self, position: int, width: int, least: int) -> int:
        if position < self.start:
            return min(self.before.rows_in_deck(position - self.shift, width, least), self.start - position)
        # As in the passes, the row in which a deck's samples end belongs to the next.
        ends = self._deck_ends[self._deck_ends >= position + width]
        if len(ends):
            return (int(ends[0]) - position) // width
        return self.rest.rows_in_deck(position - self.size, width, least)

    def find(self, sample: int, start: int, end: int) -> Iterator[Span]:
        if start < self.start:
            found = self.before.find(sample, start - self.shift, min(end, self.start) - self.shift)
            yield from ((low + self.shift, high + self.shift) for low, high in found)
        for number in self._chunks_between(start, end):
            if sample in self._chunk(number).samples:
                yield max(start, int(self._bounds[number])), min(end, int(self._bounds[number + 1]))
        yield from self._find_beyond(sample, start, end)

    def given_of_sample(self, position: int, sample: int) -> int:
        earlier = self.before.given_of_sample(min(position, self.start) - self.shift, sample)
        return earlier + self._amount(sample, self.start, max(self.start, position))

    def delivered(self, position: int) -> Ints:
        """Returns the samples and tokens given by a position, which leave out those that were removed."""
        if position < self.start:
            return delivered_by(self.before, position - self.shift, position) + self.passes.appended
        if position >= self.size:
            return self.rest.delivered(position - self.size)
        number = int(np.searchsorted(self._bounds, position, "right")) - 1
        begun = clipped(self._chunk(number), 0, position - int(self._bounds[number]))
        before_chunks = self.rest.delivered(0) - self._totals[-1]
        return np.asarray(before_chunks + self._totals[number] + self._totals_of(begun))

    def selection_between(self, start: int, end: int) -> Selection:
        return self.selection if end <= self.size else self.rest.selection_between(*self._beyond(start, end))

    def _chunks_between(self, start: int, end: int) -> range:
        """Returns the numbers of the chunks that overlap a span."""
        first = int(np.searchsorted(self._bounds, max(start, self.start), "right")) - 1
        return range(first, int(np.searchsorted(self._bounds[:-1], end)))

    def _cut(self, start: int, stop: int, then: SourceState) -> tuple[list[Span], list[int]]:
        """Cuts a span of the wider supply into chunks. Returns their spans, and the chunk count at each deck's end."""
        width = self.width or 1
        amount = _CHUNK_SAMPLES * then.tokens // then.samples if self.packed else _CHUNK_SAMPLES
        rows = max(amount // width, _FEWEST_CHUNK_ROWS)
        chunks: list[Span] = []
        ends = []
        for first, last in self.before.decks(start, 0, (stop - start) // width, width):
            count = max(1, (last - first) // rows)
            cuts = [start + (first + (last - first) * n // count) * width for n in range(count + 1)]
            chunks += itertools.pairwise(cuts)
            ends.append(len(chunks))
        return chunks, ends

    def _make_chunk(self, number: int) -> Pieces:
        """Reads one chunk of the wider supply, drops the removed samples, and packs it again if it is packed whole."""
        start, end = self._chunk_spans[number]
        pieces = self.before.read(start, end)
        pieces = pieces[pieces.samples != PADDING]
        pieces = pieces[self._wanted.has(pieces.samples)]
        return in_rows(pieces, self.width, key_of(start)) if self.width and len(pieces.samples) else pieces

    def _totals_of(self, pieces: Pieces) -> Ints:
        """Counts the samples that begin in these pieces, and their tokens, which without packing are looked up."""
        if self.packed or not len(pieces.samples):
            return samples_and_tokens(pieces)
        return np.array([len(pieces.samples), self.selection.index.lengths(pieces.samples).sum()])


def last_narrowing(supply: Supply) -> Narrowed | None:
    """Finds the latest `Narrowed` among the fronts of a supply, if there is one."""
    while isinstance(supply, Front) and not isinstance(supply, Narrowed):
        supply = supply.before if isinstance(supply, Repacked) else supply.rest
    return supply if isinstance(supply, Narrowed) else None


def delivered_by(supply: Supply, position: int, amount: int) -> Ints:
    """Returns the samples and tokens that a source has delivered by a position, without reading its leftovers.

    `amount` is all that it has given: tokens when packing, and otherwise samples. The other of the two is an estimate,
    unless the source is packed whole.
    """
    if supply.width:
        return supply.delivered(position)
    unit = int(supply.packed)  # Which of a pair of samples and tokens the `amount` counts.
    waiting = supply.waiting(position)
    in_order = amount - supply.passes.appended[unit] + int(waiting[unit])
    if narrowed := last_narrowing(supply):
        delivered = narrowed.delivered(in_order) - waiting
    else:
        delivered = supply.passes.delivered(max(0, in_order - supply.passes.prior.amount)) - waiting
    delivered[unit] = amount
    return delivered
