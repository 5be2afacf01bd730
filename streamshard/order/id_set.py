"""Some of a stored dataset's samples, as a bit for each. It stands in for the sorted array of their ids.

With a count for each page of 1,024 samples, a rank unpacks only the pages of its own pools.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of
from streamshard.order.by_length import Costs
from streamshard.order.settings import Measure

Bools = NDArray[np.bool_]
PAGE = 1024  # Samples. Only the pages that hold the ids in question are unpacked, or fetched.
AT_ONCE = 256 * PAGE  # Samples that a scan of a whole dataset has in memory.
_UNPACKED_PAGES = 1024
_ONES = np.array([byte.bit_count() for byte in range(256)], np.uint8)


class IdSet:
    """A set of ids, with its `counts` in each page. `read` gives the packed bits of each of some rising pages."""

    def __init__(self, counts: NDArray[Any], read: Callable[[Ints], NDArray[np.uint8]]) -> None:
        self._before = offsets_of(counts)
        self.read = read

    @staticmethod
    def of(marks: Iterable[Bools], samples: int) -> IdSet:
        """Makes the set from a bool for each sample, which come in chunks of any size."""
        pages = -(-samples // PAGE)
        bits = np.zeros((pages, PAGE // 8), np.uint8)
        counts = np.zeros(pages, np.uint16)
        done = 0
        for chunk in marks:
            first, lead = divmod(done, PAGE)
            padding = lead, -(lead + len(chunk)) % PAGE
            packed = np.packbits(np.pad(chunk, padding) if any(padding) else chunk).reshape(-1, PAGE // 8)
            bits[first : first + len(packed)] |= packed
            counts[first : first + len(packed)] += _ONES.take(packed).sum(1, dtype=np.uint16)
            done += len(chunk)
        return IdSet(counts, bits.__getitem__)

    @staticmethod
    def of_ids(ids: Ints, samples: int) -> IdSet:
        """Makes the set from rising ids."""
        starts = np.arange(0, samples, AT_ONCE)
        chunks = zip(starts.tolist(), np.split(ids, np.searchsorted(ids, starts[1:])), strict=False)
        return IdSet.of(
            (np.bincount(own - start, None, min(AT_ONCE, samples - start)) > 0 for start, own in chunks), samples
        )

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, places: Ints) -> Ints:
        """The ids at these places among its own."""
        if len(places) > AT_ONCE and len(self) > AT_ONCE:
            return np.concatenate([self[places[start : start + AT_ONCE]] for start in range(0, len(places), AT_ONCE)])
        homes = np.searchsorted(self._before, places, "right") - 1
        pages = np.unique(homes[np.flatnonzero(np.diff(homes, prepend=-1))])
        if len(pages) > _UNPACKED_PAGES:  # Scattered places, such as a blocklist's, would unpack the whole set.
            ids = np.empty(len(places), np.int64)
            early = homes < pages[len(pages) // 2]
            ids[early] = self[places[early]]
            ids[~early] = self[places[~early]]
            return ids
        shifts = offsets_of(self._before[pages + 1] - self._before[pages])[:-1] - self._before[pages]
        unpacked = np.flatnonzero(np.unpackbits(self.read(pages)).view(bool))
        found = unpacked[places + shifts[np.searchsorted(pages, homes)]]
        return np.asarray(homes * PAGE + found % PAGE)

    @property
    def counts(self) -> Ints:
        """How many of its ids lie in each page."""
        return np.diff(self._before)

    def marks(self, start: int, end: int) -> Bools:
        """Returns a bool for each sample from `start` up to `end`, which says whether it is in the set."""
        bits = np.unpackbits(self.read(np.arange(start // PAGE, -(-end // PAGE))))
        return bits.view(bool)[start % PAGE :][: end - start]

    def has(self, ids: Ints) -> Bools:
        """Whether it has each of these ids, which may be in any order."""
        pages, which = np.unique(ids // PAGE, return_inverse=True)
        if not len(pages):
            return np.zeros(0, bool)
        return np.asarray(self.read(pages)[which, ids % PAGE // 8] >> (7 - ids % 8) & 1, bool)

    def in_chunks(self) -> Iterator[Ints]:
        """Yields all its ids in rising order, a chunk at a time."""
        end = (len(self._before) - 1) * PAGE
        return (
            start + np.flatnonzero(self.marks(start, min(start + AT_ONCE, end))) for start in range(0, end, AT_ONCE)
        )

    def searchsorted(self, rising: Ints) -> Ints:
        """How many of its ids lie below each of these."""
        found = np.full(len(rising), len(self))
        end = (len(self._before) - 1) * PAGE
        bounds = np.searchsorted(rising, np.append(np.arange(0, end, AT_ONCE), end))
        for chunk in np.flatnonzero(np.diff(bounds)).tolist():
            start = chunk * AT_ONCE
            own = slice(bounds[chunk], bounds[chunk + 1])
            ids = start + np.flatnonzero(self.marks(start, min(start + AT_ONCE, end)))
            found[own] = self._before[start // PAGE] + np.searchsorted(ids, rising[own])
        return found

    def block_starts(self, first_samples: Ints) -> Ints:
        """How many of its ids lie before each block of its dataset."""
        return self.searchsorted(first_samples)

    def stored_costs(self, measure: Measure) -> Costs | None:
        """Returns the cost of its samples in each block, if a saved plan has that, and otherwise None."""
        return None


Ids = Ints | IdSet


def in_chunks(ids: Ids) -> Iterator[Ints]:
    """Rising ids, or any other integers, some at a time."""
    return ids.in_chunks() if isinstance(ids, IdSet) else (ids[n : n + AT_ONCE] for n in range(0, len(ids), AT_ONCE))


def as_array(ids: Ids) -> Ints:
    """Returns the ids as one array, which unpacks an `IdSet`."""
    return np.concatenate([np.zeros(0, np.int64), *ids.in_chunks()]) if isinstance(ids, IdSet) else ids
