"""Saving what a filter has found beside its dataset, and reading that in place of the index."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError, StorageError
from streamshard.format import saved_plan
from streamshard.format.nested import Ints, offsets_of
from streamshard.order.by_length import Costs
from streamshard.order.id_set import PAGE, IdSet
from streamshard.order.settings import Measure
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.ranges import Range, read_ranges

_PAGES = 16  # That share a checksum, and are fetched together.
_CHECKED_BYTES = _PAGES * PAGE // 8 + 4
_KEPT_PAGES = 1 << 15  # With no more than this, all are fetched at once and kept.


def save_ids(part: StoredDataset, about: str, ids: IdSet) -> list[str]:
    """Saves a filter's ids under its description, as a file of bits and one of counts. Returns their URLs."""
    name = part.plan_name(f"{about} bits")
    bits = ids.read(np.arange(len(ids.counts)))
    pieces = [
        saved_plan.encode_piece(name, number, bits[first : first + _PAGES].tobytes())
        for number, first in enumerate(range(0, len(bits), _PAGES))
    ]
    part.store.write(name, b"".join(pieces))
    # The counts come last, as theirs is the file that readers look for.
    by_block = np.diff(ids.block_starts(part.manifest.first_samples))
    counts_url = saved_plan.write_arrays(part.store, part.plan_name(about), [ids.counts, by_block])
    return [part.store.url_of(name), counts_url]


def load_ids(part: StoredDataset, about: str, find_again: Callable[[], IdSet]) -> SavedIds | None:
    """Returns the filter's ids that were saved under this description, or None."""
    pages = -(-part.manifest.samples // PAGE)
    counts = saved_plan.read_arrays(part.store, part.plan_name(about), [pages, len(part.manifest.blocks)])
    return SavedIds(part, about, find_again, *counts) if counts else None


def save_digest(part: StoredDataset, about: str, digest: bytes) -> str:
    """Saves the digest by which a cursor knows a view, which would take all its bits to work out. Returns the URL."""
    return saved_plan.write_arrays(part.store, part.plan_name(f"{about} digest"), [np.frombuffer(digest, np.uint8)])


def load_digest(part: StoredDataset, about: str) -> bytes | None:
    """The digest that was saved under this description, if there is one."""
    arrays = saved_plan.read_arrays(part.store, part.plan_name(f"{about} digest"), [12])
    return arrays[0].astype(np.uint8).tobytes() if arrays else None


class SavedIds(IdSet):
    """A filter's ids in a saved plan. It holds only counts, and fetches the pages that a rank's pools need.

    If those turn out to be damaged or gone, `find_again` makes the same set from the index.
    """

    def __init__(
        self,
        part: StoredDataset,
        about: str,
        find_again: Callable[[], IdSet],
        by_page: NDArray[Any],
        by_block: NDArray[Any],
    ) -> None:
        super().__init__(by_page, self._read)
        self._part = part
        self._about = about
        self._by_block = by_block
        self._pages = len(by_page)
        self._find_again = find_again
        self._measured = part, about  # Whose lengths its saved costs count, and their description.
        self._kept: NDArray[np.uint8] | None = None

    def measured_as(self, part: StoredDataset, about: str) -> SavedIds:
        """Returns a copy that looks up its saved costs under a truncated dataset and its description."""
        other = copy.copy(self)
        other._measured = part, about
        return other

    def block_starts(self, first_samples: Ints) -> Ints:
        return offsets_of(self._by_block)

    def stored_costs(self, measure: Measure) -> Costs | None:
        part, about = self._measured
        return part.saved_costs(measure, about, int(np.count_nonzero(self._by_block)))

    def _read(self, pages: Ints) -> NDArray[np.uint8]:
        """Returns the bits of these pages. If the saved plan cannot be read, it warns and uses the index."""
        if self._kept is None:
            try:
                if self._pages > _KEPT_PAGES:
                    return self._fetch(pages)
                self._kept = self._fetch(np.arange(self._pages))
            except (CorruptDataError, StorageError):
                problem = f"A saved plan of {self._part.store.url} is damaged, and is not used, or has been deleted."
                warnings.warn(f"{problem} The index is read instead. Save the plan again.", stacklevel=1)
                self._kept = self._find_again().read(np.arange(self._pages))
        return self._kept[pages]

    def _fetch(self, pages: Ints) -> NDArray[np.uint8]:
        """Fetches the bits of these pages from the saved file, and checks them."""
        name = self._part.plan_name(f"{self._about} bits")
        numbers, which = np.unique(pages // _PAGES, return_inverse=True)
        size = self._pages * PAGE // 8 + 4 * -(-self._pages // _PAGES)
        ranges = [Range(name, n * _CHECKED_BYTES, min(size, (n + 1) * _CHECKED_BYTES)) for n in numbers.tolist()]
        found = read_ranges(
            self._part.store, ranges, lambda n, data: bytes(saved_plan.decode_piece(name, int(numbers[n]), data))
        )
        bits = np.frombuffer(b"".join(found), np.uint8).reshape(-1, PAGE // 8)
        return np.asarray(bits[which * _PAGES + pages % _PAGES])
