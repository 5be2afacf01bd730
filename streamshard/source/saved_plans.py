"""Saving what a filter has found beside its dataset, and reading that in place of the index."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError, StorageError
from streamshard.format import saved_plan
from streamshard.format.nested import Ints, offsets_of
from streamshard.order.by_length import Costs
from streamshard.order.id_set import PAGE, IdSet
from streamshard.order.selection import Selection
from streamshard.order.settings import Measure
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.ranges import Range, read_ranges

_PAGES = 16  # That share a checksum, and are fetched together.
_CHECKED_BYTES = _PAGES * PAGE // 8 + 4
_KEPT_PAGES = 1 << 15  # With no more than this, all are fetched at once and kept.


def write(part: StoredDataset, about: str, arrays: Sequence[NDArray[Any]]) -> str:
    """Stores some arrays under a description of what they are, and returns the file's URL."""
    name = saved_plan.name_of(part.manifest.fingerprint, about)
    part.store.write(name, saved_plan.encode(name, arrays))
    return part.store.url_of(name)


def read(part: StoredDataset, about: str, sizes: Sequence[int]) -> list[NDArray[Any]] | None:
    """The arrays of these sizes that were stored under this description, if there are any."""
    name = saved_plan.name_of(part.manifest.fingerprint, about)
    try:
        arrays = saved_plan.decode(name, part.store.read(name))
    except StorageError:  # Without the right to list, S3 says that access to a missing file is denied.
        return None
    except CorruptDataError:
        arrays = []
    if list(map(len, arrays)) == list(sizes):
        return arrays
    warnings.warn(f"{part.store.url_of(name)} is damaged, and is not used. Save the plan again.", stacklevel=1)
    return None


def save_ids(part: StoredDataset, about: str, ids: IdSet) -> list[str]:
    name, bits = saved_plan.name_of(part.manifest.fingerprint, f"{about} bits"), ids.read(np.arange(len(ids.counts)))
    together = (bits[first : first + _PAGES].tobytes() for first in range(0, len(bits), _PAGES))
    checked = (saved_plan.with_checksum(name, n, some) for n, some in enumerate(together))
    part.store.write(name, b"".join(checked))
    # This file comes last, as it is the one that readers look for.
    return [
        part.store.url_of(name),
        write(part, about, [ids.counts, np.diff(ids.block_starts(part.manifest.first_samples))]),
    ]


def save_costs(part: StoredDataset, about: str, selection: Selection, measures: Iterable[Measure]) -> list[str]:
    urls = []
    for measure in measures:
        costs = selection.costs(measure)
        urls.append(
            write(part, _about_costs(part, about, measure), [costs.sums, *np.atleast_1d(costs.shortest, costs.longest)])
        )
    return urls


def load_ids(part: StoredDataset, about: str, find_again: Callable[[], IdSet]) -> SavedIds | None:
    found = read(part, about, [-(-part.manifest.samples // PAGE), len(part.manifest.blocks)])
    return SavedIds(part, about, find_again, *found) if found else None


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
        self._part, self._about, self._by_block, self._pages = part, about, by_block, len(by_page)
        self._kept: NDArray[np.uint8] | None = None
        self._find_again, self._measured = find_again, (part, about)

    def measured_as(self, part: StoredDataset, about: str) -> SavedIds:
        """The same samples with the lengths of a truncated dataset, whose costs are saved apart."""
        other = copy.copy(self)
        other._measured = part, about
        return other

    def block_starts(self, first_samples: Ints) -> Ints:
        return offsets_of(self._by_block)

    def stored_costs(self, measure: Measure) -> Costs | None:
        limits = len(measure.limits) if measure else 0
        sizes = [int(np.count_nonzero(self._by_block)), max(1, limits), max(1, limits)]
        if not (found := read(self._part, _about_costs(*self._measured, measure), sizes)):
            return None
        sums, shortest, longest = (array.astype(np.int64) for array in found)
        return Costs(sums, shortest, longest) if limits else Costs(sums, shortest[0], longest[0])

    def _read(self, pages: Ints) -> NDArray[np.uint8]:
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
        name = saved_plan.name_of(self._part.manifest.fingerprint, f"{self._about} bits")
        numbers, which = np.unique(pages // _PAGES, return_inverse=True)
        size = self._pages * PAGE // 8 + 4 * -(-self._pages // _PAGES)
        ranges = [Range(name, n * _CHECKED_BYTES, min(size, (n + 1) * _CHECKED_BYTES)) for n in numbers.tolist()]
        found = read_ranges(
            self._part.store, ranges, lambda n, data: bytes(saved_plan.checked(name, int(numbers[n]), data))
        )
        rows = np.frombuffer(b"".join(found), np.uint8).reshape(-1, PAGE // 8)
        return np.asarray(rows[which * _PAGES + pages % _PAGES])


def _about_costs(part: StoredDataset, about: str, measure: Measure) -> str:
    if measure is None:
        return f"{about} lengths {part.truncated_to}"
    limits = [(*limit, part.column_digest(limit.name)) for limit in replace(measure, group_by="").each_limit]
    return f"{about} costs {part.truncated_to} {measure.max_rows} {limits}"
