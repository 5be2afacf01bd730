"""The tape of a leg whose view is narrower than that of the leg before: what is left, less the unwanted samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from streamshard.format.nested import Ints, distinct, offsets_of, spans
from streamshard.order.converted_tape import ConvertedTape, chunk_of
from streamshard.order.id_set import Bools
from streamshard.order.packing import Pieces, clipped, pack
from streamshard.order.population import Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.rows import PackedRows, in_stored_order
from streamshard.order.settings import Settings
from streamshard.order.tape import Tape

_CHUNK_ITEMS = 1 << 14
_KEPT_CHUNKS = 512  # On a longer tape, each narrowing goes through all the earlier ones again.
_STRETCH_PIECES = 4096  # Enough to find a piece for nearly every gap in a row.


class NarrowedTape(ConvertedTape):
    """A tape of what `convert` keeps of another tape's items. It works in chunks, of which it caches 64 MiB."""

    def __init__(self, left: Tape, population: Population, convert: Callable[[Ints], Ints]) -> None:
        super().__init__(left, population, left.item_bytes, convert, _CHUNK_ITEMS, _KEPT_CHUNKS)
        self.thinning = left.thinning * left.size / max(1, self.size)
        self.cluster = left.cluster

    def find(self, sample: int) -> Ints:
        return self._positions_of(np.array([sample]), self._numbers)


class NarrowedRowTape(NarrowedTape):
    """The packed rows that are left, with new ones in place of those that held an unwanted sample."""

    def __init__(self, left: Tape, rows: PackedRows, population: Population, settings: Settings) -> None:
        self.rows = RefilledRows(left, rows, population, settings)
        super().__init__(left, population, self.rows.in_place_of)

    def find(self, sample: int) -> Ints:
        return self._positions_of(self.rows.find(sample), self._numbers)

    def in_samples(self, batches: RankBatches) -> RankBatches:
        return self.rows.in_samples(batches)


class RefilledRows(PackedRows):
    """The `old` rows, and after them new ones, which hold what is still wanted of those that had to be taken apart.

    A row of the tape that is `left` is taken apart if it has an unwanted sample, or room that cut samples could fill.
    Each new row takes the place of the one that had its first piece, so neighbours still mostly share their blocks.
    """

    def __init__(self, left: Tape, old: PackedRows, population: Population, settings: Settings) -> None:
        self.population = population
        self._old = old
        self._settings = settings
        self._whole_parts = np.array([settings.packs_whole(part) for part in range(len(population.indexes))])
        pieces = Pieces.joined([Pieces.none(), *self._taken_apart(left)])
        self._replaced = distinct(pieces.rows)
        pieces = pieces[population.has(pieces.samples)]
        is_whole = self._is_whole(pieces)
        made = [Pieces.none()]
        homes = [np.zeros(0, np.int64)]
        count = 0
        for whole in (True, False):
            for stretch in self._stretches(pieces[is_whole == whole], whole):
                packed = in_stored_order(pack(stretch.lengths, settings.pack, whole))
                own = stretch[packed.samples]
                made.append(Pieces(own.samples, own.starts + packed.starts, packed.lengths, count + packed.rows))
                homes.append(own.rows[np.flatnonzero(np.diff(packed.rows, prepend=-1))])
                count += len(homes[-1])
        self._new = Pieces.joined(made)
        self._bounds = np.searchsorted(self._new.rows, np.arange(count + 1))
        self._by_home = np.argsort(np.concatenate(homes), kind="stable")
        self._homes = np.concatenate(homes)[self._by_home]
        super().__init__(population, old.size + count, old.item_bytes)

    def in_place_of(self, rows: Ints) -> Ints:
        """Maps old row numbers to new ones. A row that was taken apart gives way to any that took its place."""
        is_replaced = np.isin(rows, self._replaced)
        firsts, ends = (np.searchsorted(self._homes, rows[is_replaced], side) for side in ("left", "right"))
        counts = np.ones(len(rows), np.int64)
        counts[is_replaced] = ends - firsts
        found = np.repeat(rows, counts)
        found[np.repeat(is_replaced, counts)] = self._old.size + self._by_home[spans(firsts, ends - firsts)]
        return found

    def find(self, sample: int) -> Ints:
        new = np.unique(self._new.rows[self._new.samples == sample])
        return np.concatenate([self._old.find(sample), self._old.size + new])

    def pieces(self, rows: Ints) -> Pieces:
        places = np.flatnonzero(rows >= self._old.size)
        numbers = rows[places] - self._old.size
        counts = self._bounds[numbers + 1] - self._bounds[numbers]
        found = [replace(self._new[spans(self._bounds[numbers], counts)], rows=np.repeat(places, counts))]
        if len(places := np.flatnonzero(rows < self._old.size)):
            old = self._old.pieces(rows[places])
            found.append(replace(old, rows=places[old.rows]))
        pieces = Pieces.joined(found)
        return pieces[np.argsort(pieces.rows, kind="stable")]

    def samples_near(self, row: int) -> Ints:
        return self._old.samples_near(row) if row < self._old.size else self.pieces(np.array([row])).samples

    def in_doubt(self, population: Population) -> Bools:
        return np.append(self._old.in_doubt(population), np.ones(self.size - self._old.size, bool))

    def _taken_apart(self, left: Tape) -> Iterator[Pieces]:
        """Yields the pieces of each row that must be packed again, in the order of the tape, with its row number."""
        in_doubt = self._old.in_doubt(self.population)
        for number in range(-(-left.size // _CHUNK_ITEMS)):
            rows = chunk_of(left, number, _CHUNK_ITEMS)
            if len(rows := rows[in_doubt[rows]]):
                pieces = self._old.pieces(rows)
                is_short = np.bincount(pieces.rows, pieces.lengths)[pieces.rows] < self._settings.pack
                spoiling = ~self.population.has(pieces.samples) | (is_short & ~self._is_whole(pieces))
                pieces = pieces[np.isin(pieces.rows, pieces.rows[spoiling])]
                yield replace(pieces, rows=rows[pieces.rows])

    def _is_whole(self, pieces: Pieces) -> Bools:
        """Marks the pieces whose datasets are packed whole."""
        return np.asarray(self._whole_parts[self.population.locate(pieces.samples)[0]])

    def _stretches(self, pieces: Pieces, whole: bool) -> Iterator[Pieces]:
        """Cuts pieces into stretches. Unless they are packed whole, all but the last fill a whole number of rows."""
        count = max(1, len(pieces.samples) // _STRETCH_PIECES)
        before = offsets_of(pieces.lengths)
        cuts = before[np.arange(count + 1) * len(pieces.samples) // count]
        if not whole:
            cuts[:-1] -= cuts[:-1] % self._settings.pack
        for low, high in itertools.pairwise(np.unique(cuts).tolist()):
            first = int(np.searchsorted(before, low, "right")) - 1
            inside = pieces[first : np.searchsorted(before, high)]
            yield clipped(inside, low - int(before[first]), high - int(before[first]))
