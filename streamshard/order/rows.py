"""A tape of packed rows. To the rest of the order they are samples in fixed batches, so resuming needs nothing new.

The tape is cut into stretches of about 4,096 samples that fill a whole number of rows. A stretch is packed best fit,
longest first, and the few samples that find no room are cut to fill the gaps.
"""

from __future__ import annotations

import bisect
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.hashing import key_of, permutation
from streamshard.order.id_set import Bools
from streamshard.order.packing import Pieces, pack
from streamshard.order.population import Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.settings import Settings
from streamshard.order.tape import ExtentTape, Tape
from streamshard.order.versions import OrderRules

_COUNTED_AT_ONCE = 256
_KEPT_EDGES = 16


class PackedRows(Tape):
    """A tape whose items are the numbers of rows."""

    def read(self, start: int, end: int) -> Ints:
        return np.arange(start, end)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        """Turns batches of row numbers into batches of the pieces in those rows."""
        return batches.of_pieces(self.pieces(batches.ids), self.samples_near(int(batches.last_ids[0])))

    @abstractmethod
    def pieces(self, rows: Ints) -> Pieces:
        """The pieces of these rows, with the ids of their samples, and with `rows` as positions in the argument."""

    @abstractmethod
    def samples_near(self, row: int) -> Ints:
        """Returns the samples of a row's stretch, which a pool that ends at this row shares with the next pool."""

    def in_doubt(self, population: Population) -> Bools:
        """Marks the rows that a narrowing must look at: those that may have a removed sample, or room to spare."""
        return np.ones(self.size, bool)


def pack_tape(samples: Tape, settings: Settings, rules: OrderRules, key: int) -> PackedRows:
    """Packs a tape. Datasets that are packed whole and those that are cut each have rows of their own."""
    if not settings.whole_parts:
        return RowTape(samples, settings, rules, key)
    assert isinstance(samples, ExtentTape)
    others = [part for part in range(len(samples.population.indexes)) if not settings.packs_whole(part)]
    whole = RowTape(samples.only(settings.whole_parts), replace(settings, pack_whole=True), rules, key_of(key, "whole"))
    cut = RowTape(samples.only(others), settings, rules, key)
    if whole.size and cut.size:
        return MergedRows(whole, cut)
    return whole if whole.size else cut


class MergedRows(PackedRows):
    """The rows of two tapes, each advancing at a steady pace."""

    def __init__(self, first: PackedRows, second: PackedRows) -> None:
        self._tapes = first, second
        size = first.size + second.size
        total_bytes = first.size * first.item_bytes + second.size * second.item_bytes
        super().__init__(first.population, size, total_bytes // size)

    def find(self, sample: int) -> Ints:
        def place(side: int, own: int) -> int:
            """Converts a row's number on one of the two tapes to its number on this one."""
            return bisect.bisect_right(range(self.size), own, key=lambda row: self._before(row)[side]) - 1

        found = [place(side, own) for side, tape in enumerate(self._tapes) for own in tape.find(sample).tolist()]
        return np.array(found, np.int64)

    def pieces(self, rows: Ints) -> Pieces:
        """Asks each of the two tapes for its share of these rows, and returns the pieces in the rows' order."""
        exact = rows.astype(object) if self.size >= 2**31 else rows
        found = []
        for tape, before, after in zip(self._tapes, self._before(exact), self._before(exact + 1), strict=True):
            places = np.flatnonzero(after > before)
            if len(places):
                own = tape.pieces(before[places].astype(np.int64))
                found.append(replace(own, rows=places[own.rows]))
        pieces = Pieces.joined(found)
        return pieces[np.argsort(pieces.rows, kind="stable")]

    def samples_near(self, row: int) -> Ints:
        places = zip(self._tapes, self._before(row + 1), strict=True)
        return np.concatenate([tape.samples_near(max(0, count - 1)) for tape, count in places])

    def _before(self, rows: Any) -> tuple[Any, Any]:
        """How many rows of each tape lie before a row, or before each of several."""
        first = (rows * self._tapes[0].size + self.size // 2) // self.size
        return first, rows - first


class RowTape(PackedRows):
    """The tape of samples is cut into stretches, each packed by itself, and its rows are numbered end to end.

    A stretch holds exactly its rows' worth of tokens, so the row count needs only the blocks' length sums. Under
    `pack_whole` it holds a number of samples instead, and every stretch is packed once to count its rows.
    """

    def __init__(self, samples: Tape, settings: Settings, rules: OrderRules, key: int) -> None:
        self._samples = samples
        self._settings = settings
        self._key = key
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

    def find(self, sample: int) -> Ints:
        """Returns the rows that hold some of a sample, by packing the stretches that may have it."""
        positions = self._samples.find(sample)
        stretches = set[int]()
        if self._settings.pack_whole:
            stretches.update((np.searchsorted(self._first_samples, positions, "right") - 1).tolist())
        else:
            tokens = self._samples.running_costs(None)
            nearest = np.searchsorted(tokens.positions, positions, "right")
            starts = self._first_rows * self._settings.pack
            firsts = np.searchsorted(starts, tokens.costs[nearest - 1], "right") - 1
            ends = np.searchsorted(starts, tokens.costs[nearest])
            stretches.update(*map(range, firsts.tolist(), ends.tolist()))
        found = [np.zeros(0, np.int64)]
        for number in stretches:
            if len(rows := np.arange(*self._first_rows[number : number + 2])):
                pieces = self.pieces(rows)
                found.append(rows[np.unique(pieces.rows[pieces.samples == sample])])
        return np.concatenate(found)

    def samples_near(self, row: int) -> Ints:
        start, end, _, _ = self._span(int(np.searchsorted(self._first_rows, row, "right")) - 1)
        return self._samples.read(start, end)

    def in_doubt(self, population: Population) -> Bools:
        places = map(self._span, range(self._stretches - 1))
        lacking = [not population.has(self._samples.read(start, end)).all() for start, end, _, _ in places]
        return np.repeat([*lacking, True], np.diff(self._first_rows))

    def pieces(self, rows: Ints) -> Pieces:
        """Packs the stretches that hold these rows, and returns the rows' pieces."""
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
        """Returns the start and end of the samples that hold a stretch, and its first and end token among theirs."""
        if self._settings.pack_whole:
            start, end = self._first_samples[number : number + 2].tolist()
            return start, end, 0, np.iinfo(np.int64).max
        tokens = self._samples.running_costs(None)
        low, high = np.minimum(self._first_rows[number : number + 2] * self._settings.pack, tokens.costs[-1]).tolist()
        first, last = np.searchsorted(tokens.costs, low, "right") - 1, np.searchsorted(tokens.costs, high)
        before = int(tokens.costs[first])
        return int(tokens.positions[first]), int(tokens.positions[last]), low - before, high - before

    def _packed_sharing_edges(self, numbers: list[int]) -> list[Pieces]:
        """Packs these stretches, and caches the first and the last, which neighbouring pools mostly need too."""
        edges = self._edges
        new = [number for number in numbers if number not in edges]
        known = edges | dict(zip(new, self._packed(new) if new else (), strict=True))
        ends = {number: known[number] for number in (min(numbers), max(numbers))}
        self._edges = dict(list((self._edges | ends).items())[-_KEPT_EDGES:])
        return [known[number] for number in numbers]

    def _packed(self, numbers: Sequence[int]) -> Iterator[Pieces]:
        """Packs each of these stretches, and yields the pieces of its rows."""
        settings = self._settings
        places = [self._span(number) for number in numbers]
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
            pieces = pack(np.diff(inside)[order], settings.pack, bool(settings.pack_whole), vary)
            if not settings.shuffle:
                pieces = in_stored_order(pieces)
            chosen = order[pieces.samples]
            yield Pieces(own[chosen], pieces.starts + (inside - bounds)[chosen], pieces.lengths, pieces.rows)


def in_stored_order(pieces: Pieces) -> Pieces:
    """Sorts the rows by their earliest samples, and the pieces within each row by sample."""
    pieces = pieces[np.lexsort((pieces.starts, pieces.samples))]
    _, earliest, rows = np.unique(pieces.rows, return_index=True, return_inverse=True)
    rows = np.argsort(np.argsort(earliest))[rows]
    return Pieces(pieces.samples, pieces.starts, pieces.lengths, rows)[np.argsort(rows, kind="stable")]
