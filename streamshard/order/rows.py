"""A tape of packed rows. To the rest of the order they are samples in fixed batches, so resuming needs nothing new."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of, permutation
from streamshard.order.packing import Pieces, pack
from streamshard.order.settings import Settings
from streamshard.order.tape import Tape

_SAMPLES = 4096  # In a stretch: enough to find a sample for nearly every gap, and few beside a pool.
_FEWEST_ROWS = 64
_COUNTED_AT_ONCE = 256


class RowTape(Tape):
    """The tape of samples is cut into stretches, each packed by itself, and its rows are numbered end to end.

    A stretch holds exactly its rows' worth of tokens, so the row count needs only the blocks' length sums. Under
    `pack_whole` it holds a number of samples instead, and every stretch is packed once to count its rows.
    """

    def __init__(self, samples: Tape, settings: Settings, key: int) -> None:
        self._samples, self._settings, self._key = samples, settings, key
        if settings.pack_whole:
            self._stretches = max(1, samples.size // _SAMPLES)
            every = range(self._stretches)
            groups = (every[start : start + _COUNTED_AT_ONCE] for start in every[::_COUNTED_AT_ONCE])
            counts = [pieces.rows.max(initial=-1) + 1 for group in groups for pieces in self._packed(group)]
            self._first_rows = offsets_of(np.array(counts))
        else:
            rows = -(-int(samples.marks(None).costs[-1]) // settings.pack)
            self._stretches = max(1, min(samples.size // _SAMPLES, rows // _FEWEST_ROWS))
            self._first_rows = np.arange(self._stretches + 1) * rows // self._stretches
        super().__init__(samples.population, int(self._first_rows[-1]))
        self.item_bytes = samples.item_bytes * samples.size // max(1, self.size)

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def pieces(self, rows: Ints) -> Pieces:
        """The pieces of these rows, with the ids of their samples, and with `rows` as positions in the argument."""
        numbers, which = np.unique(np.searchsorted(self._first_rows, rows, "right") - 1, return_inverse=True)
        stretches = list(self._packed(numbers.tolist()))
        counts = np.concatenate([np.bincount(one.rows) for one in stretches])
        places = rows + (offsets_of(np.diff(self._first_rows)[numbers])[:-1] - self._first_rows[numbers])[which]
        found = Pieces.joined(stretches)[spans(offsets_of(counts)[places], counts[places])]
        return Pieces(found.samples, found.starts, found.lengths, np.repeat(np.arange(len(rows)), counts[places]))

    def samples_near(self, row: int) -> Ints:
        """Those of the row's stretch."""
        return self._samples.read(*self._span(int(np.searchsorted(self._first_rows, row, "right")) - 1)[:2])

    def _span(self, number: int) -> tuple[int, int, int, int]:
        """Two positions on the tape of samples, and the stretch's first and last token counted from the first."""
        if self._settings.pack_whole:
            start, end = (place * self._samples.size // self._stretches for place in (number, number + 1))
            return start, end, 0, np.iinfo(np.int64).max
        marks = self._samples.marks(None)
        low, high = np.minimum(self._first_rows[number : number + 2] * self._settings.pack, marks.costs[-1]).tolist()
        first, last = np.searchsorted(marks.costs, low, "right") - 1, np.searchsorted(marks.costs, high)
        before = int(marks.costs[first])
        return int(marks.positions[first]), int(marks.positions[last]), low - before, high - before

    def _packed(self, numbers: Sequence[int]) -> Iterator[Pieces]:
        settings, places = self._settings, [self._span(number) for number in numbers]
        ids = [self._samples.read(start, end) for start, end, _, _ in places]
        # In one call, so that their requests go out together.
        lengths = np.split(self._samples.lengths(np.concatenate(ids)), np.cumsum(list(map(len, ids)))[:-1])
        for number, (_, _, low, high), own, sizes in zip(numbers, places, ids, lengths, strict=True):
            bounds = offsets_of(sizes)
            inside = bounds.clip(low, high)
            order = np.flatnonzero(np.diff(inside))
            if settings.shuffle:
                order = order[permutation(key_of(self._key, number), len(order))]
            vary = settings.shuffle and self._stretches == 1
            pieces = pack(np.diff(inside)[order], settings.pack, settings.pack_whole, vary)
            if not settings.shuffle:
                pieces = _in_stored_order(pieces)
            chosen = order[pieces.samples]
            yield Pieces(own[chosen], pieces.starts + (inside - bounds)[chosen], pieces.lengths, pieces.rows)


def _in_stored_order(pieces: Pieces) -> Pieces:
    """Rows in the order of their earliest samples, and so too the pieces of a row."""
    pieces = pieces[np.lexsort((pieces.starts, pieces.samples))]
    _, earliest, rows = np.unique(pieces.rows, return_index=True, return_inverse=True)
    rows = np.argsort(np.argsort(earliest))[rows]
    return Pieces(pieces.samples, pieces.starts, pieces.lengths, rows)[np.argsort(rows, kind="stable")]
