"""A tape of packed rows. To the rest of the order they are samples in fixed batches, so resuming needs nothing new."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of, permutation
from streamshard.order.packing import Pieces, pack
from streamshard.order.rank_batches import RankBatches
from streamshard.order.settings import Settings
from streamshard.order.tape import Tape
from streamshard.order.versions import OrderRules

_COUNTED_AT_ONCE = 256
_KEPT_EDGES = 16


class RowTape(Tape):
    """The tape of samples is cut into stretches, each packed by itself, and its rows are numbered end to end.

    A stretch holds exactly its rows' worth of tokens, so the row count needs only the blocks' length sums. Under
    `pack_whole` it holds a number of samples instead, and every stretch is packed once to count its rows.
    """

    def __init__(self, samples: Tape, settings: Settings, rules: OrderRules, key: int) -> None:
        self._samples, self._settings, self._key = samples, settings, key
        self._shuffles_rows = settings.shuffle and rules.shuffles_rows
        self._edges: dict[int, Pieces] = {}
        if settings.pack_whole:
            self._first_samples = rules.whole_stretches(samples)
            self._stretches = len(self._first_samples) - 1
            every = range(self._stretches)
            few = (every[start : start + _COUNTED_AT_ONCE] for start in every[::_COUNTED_AT_ONCE])
            counts = [pieces.rows.max(initial=-1) + 1 for numbers in few for pieces in self._packed(numbers)]
            self._first_rows = offsets_of(np.array(counts))
        else:
            rows = -(-int(samples.running_costs(None).costs[-1]) // settings.pack)
            self._stretches = rules.stretches(samples, rows)
            self._first_rows = np.arange(self._stretches + 1) * rows // self._stretches
        size = int(self._first_rows[-1])
        super().__init__(samples.population, size, samples.item_bytes * samples.planned_size // max(1, size))

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def find(self, sample: int) -> Ints:
        positions, stretches = self._samples.find(sample), set[int]()
        if self._settings.pack_whole:
            stretches.update((np.searchsorted(self._first_samples, positions, "right") - 1).tolist())
        else:
            tokens = self._samples.running_costs(None)
            nearest, starts = (
                np.searchsorted(tokens.positions, positions, "right"),
                self._first_rows * self._settings.pack,
            )
            firsts, ends = (
                np.searchsorted(starts, tokens.costs[nearest - 1], "right") - 1,
                np.searchsorted(starts, tokens.costs[nearest]),
            )
            stretches.update(*map(range, firsts.tolist(), ends.tolist()))
        found = [np.zeros(0, np.int64)]
        for number in stretches:
            if len(rows := np.arange(*self._first_rows[number : number + 2])):
                pieces = self.pieces(rows)
                found.append(rows[np.unique(pieces.rows[pieces.samples == sample])])
        return np.concatenate(found)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        # The next pool may need any sample of the stretch in which this one ends.
        last = self._span(int(np.searchsorted(self._first_rows, batches.last_ids[0], "right")) - 1)
        return batches.of_pieces(self.pieces(batches.ids), self._samples.read(*last[:2]))

    def pieces(self, rows: Ints) -> Pieces:
        """The pieces of these rows, with the ids of their samples, and with `rows` as positions in the argument."""
        numbers, which = np.unique(np.searchsorted(self._first_rows, rows, "right") - 1, return_inverse=True)
        stretches = self._packed_sharing_edges(numbers.tolist())
        counts = np.concatenate([np.bincount(one.rows) for one in stretches])
        sizes = self._first_rows[numbers + 1] - self._first_rows[numbers]
        places = rows + (offsets_of(sizes)[:-1] - self._first_rows[numbers])[which]
        if self._shuffles_rows:
            # Packing gives the rows of long samples first, and a pool that ends inside a stretch must get both kinds.
            shuffles = zip(numbers.tolist(), sizes.tolist(), offsets_of(sizes).tolist(), strict=False)
            orders = [first + permutation(key_of(self._key, number, "rows"), size) for number, size, first in shuffles]
            places = np.concatenate(orders)[places]
        found = Pieces.joined(stretches)[spans(offsets_of(counts)[places], counts[places])]
        return Pieces(found.samples, found.starts, found.lengths, np.repeat(np.arange(len(rows)), counts[places]))

    def _span(self, number: int) -> tuple[int, int, int, int]:
        """A part of the tape of samples that holds this stretch, and the stretch's range of tokens within that part."""
        if self._settings.pack_whole:
            start, end = self._first_samples[number : number + 2].tolist()
            return start, end, 0, np.iinfo(np.int64).max
        tokens = self._samples.running_costs(None)
        low, high = np.minimum(self._first_rows[number : number + 2] * self._settings.pack, tokens.costs[-1]).tolist()
        first, last = np.searchsorted(tokens.costs, low, "right") - 1, np.searchsorted(tokens.costs, high)
        before = int(tokens.costs[first])
        return int(tokens.positions[first]), int(tokens.positions[last]), low - before, high - before

    def _packed_sharing_edges(self, numbers: list[int]) -> list[Pieces]:
        """A pool mostly shares its first and last stretch with its neighbours, which then need not pack them again."""
        edges = self._edges
        new = [number for number in numbers if number not in edges]
        known = edges | dict(zip(new, self._packed(new) if new else (), strict=True))
        ends = {number: known[number] for number in (min(numbers), max(numbers))}
        self._edges = dict(list((self._edges | ends).items())[-_KEPT_EDGES:])
        return [known[number] for number in numbers]

    def _packed(self, numbers: Sequence[int]) -> Iterator[Pieces]:
        settings, places = self._settings, [self._span(number) for number in numbers]
        ids = [self._samples.read(start, end) for start, end, _, _ in places]
        # In one call, so that their requests go out together.
        lengths = np.split(self._samples.population.lengths(np.concatenate(ids)), np.cumsum(list(map(len, ids)))[:-1])
        for number, (start, end, low, high), own, sizes in zip(numbers, places, ids, lengths, strict=True):
            bounds = offsets_of(sizes - self._samples.cut_off(start, end))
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
