"""A tape that is made from another, a chunk at a time, so that neither is ever in memory as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.population import Population
from streamshard.order.settings import Measure
from streamshard.order.tape import RunningCosts, Tape


class ConvertedTape(Tape):
    """The items that `convert` makes of each `chunk_items` of the tape that is `left`. It caches `kept_chunks`."""

    def __init__(
        self,
        left: Tape,
        population: Population,
        item_bytes: int,
        convert: Callable[[Ints], Ints],
        chunk_items: int,
        kept_chunks: int,
    ) -> None:
        self._left = left
        self._chunk = functools.lru_cache(kept_chunks)(lambda number: convert(chunk_of(left, number, chunk_items)))
        self._numbers = range(-(-left.size // chunk_items))
        self._starts = offsets_of(np.array([len(self._chunk(number)) for number in self._numbers], np.int64))
        super().__init__(population, int(self._starts[-1]), item_bytes)

    def read(self, start: int, end: int) -> Ints:
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        chunks = map(self._chunk, range(first, np.searchsorted(self._starts, end)))
        ids = np.concatenate([np.zeros(0, np.int64), *chunks])
        return ids[start - self._starts[first] : end - self._starts[first]]

    def clear_cache(self) -> None:
        """Frees the cached chunks, once a later tape has its own."""
        self._chunk.cache_clear()

    def _positions_of(self, items: Ints, numbers: Iterable[int]) -> Ints:
        """Returns the positions at which any of these items lie in the chunks with these numbers."""
        found = (np.flatnonzero(np.isin(self._chunk(number), items)) + self._starts[number] for number in numbers)
        return np.concatenate([np.zeros(0, np.int64), *found])

    def _add_up_costs(self, measure: Measure) -> RunningCosts:
        filled = np.flatnonzero(np.diff(self._starts)).tolist()
        sums = [self.population.costs(self._chunk(number), measure).sum() for number in filled]
        return RunningCosts(np.unique(self._starts), offsets_of(np.array(sums, np.int64)))


def chunk_of(tape: Tape, number: int, chunk_items: int) -> Ints:
    """Reads one chunk of a tape. The last may be short."""
    return tape.read(number * chunk_items, min((number + 1) * chunk_items, tape.size))
