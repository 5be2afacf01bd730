"""`Source.subset` and `Source.exclude`: samples chosen by their positions."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, distinct
from streamshard.order.id_set import AT_ONCE, Bools, IdSet, in_chunks
from streamshard.order.portions import weigh
from streamshard.source.views.arguments import as_positions
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import Draw, Portions, View

_MOST_IN_ORDER = 1 << 24  # An `exclude` remembers the order of so many of its ids.


class Subset(Filter):
    """Keeps or excludes the stored samples that some positions stood for, even in a version before an append."""

    is_list = True

    def __init__(self, parent: View, mask_or_ids: ArrayLike, exclude: bool) -> None:
        name = "exclude" if exclude else "subset"
        self._exclude = exclude
        self.empty = f"{name} leaves no sample, so the view would be empty."
        marks = [np.zeros(part.manifest.samples, bool) for part in parent.parts]
        # Where the parent draws samples, a mark for each cannot say how many of its copies were chosen.
        parent_draws = parent.per_epoch or not all(portion.is_filter for portion in parent.portions)
        counts_copies = parent_draws and not exclude
        all_positions = [np.zeros(0, np.int64)]
        listed = [np.zeros(0, np.uint8)]
        room = _MOST_IN_ORDER if exclude else 0
        for positions in _positions_in_chunks(mask_or_ids, parent.size, name):
            outside = (positions < 0) | (positions >= parent.size)
            if outside.any():
                raise SettingsError(
                    f"{name} was given position {positions[outside][0]}, but there are {parent.size:,} samples."
                )
            if counts_copies:
                all_positions.append(positions)
            parts, ids = parent.locate(positions)
            for part in np.unique(parts).tolist():
                marks[part][ids[parts == part]] = True
            if room > 0:
                end_to_end = parent.first_ids[parts] + ids
                listed.append(end_to_end.astype(np.min_scalar_type(parent.first_ids[-1])))
                room -= len(ids)
        self._listed = np.concatenate(listed)  # The first excluded ids, in the order of the list.
        self._first_ids = parent.first_ids
        self._draws: list[tuple[Ints, Ints]] = []  # For each part: the chosen ids, and the copies of each.
        if counts_copies:
            parts, ids = parent.locate(distinct(*all_positions))
            self._draws = [np.unique(ids[parts == n], return_counts=True) for n in range(len(marks))]
        self._chosen = [
            IdSet.of((own[n : n + AT_ONCE] for n in range(0, len(own), AT_ONCE)), len(own)) for own in marks
        ]

    def apply(self, view: View, draw: Draw) -> Portions:
        """Returns the chosen samples. Where the parent repeats samples, each comes as often as it was chosen."""
        if not self._draws:
            return super().apply(view, draw)
        portions = []
        for part, (ids, counts) in zip(view.parts, self._draws, strict=True):
            stored = ids < part.manifest.samples
            portions.append(weigh(part.manifest.samples, ids[stored], counts[stored], int(counts[stored].sum())))
        return portions

    def excluded_in_order(self, view: View) -> Ints:
        """Returns those of a view's samples that the list excludes, each once and in the list's order."""
        _, firsts = np.unique(self._listed, return_index=True)
        listed = self._listed[np.sort(firsts)].astype(np.int64)
        parts = np.searchsorted(self._first_ids, listed, "right") - 1
        ids = listed - self._first_ids[parts]
        is_there = np.zeros(len(ids), bool)
        for part, portion in enumerate(view.portions):
            own = (parts == part) & (ids < portion.samples)
            is_there[own] = portion.has(ids[own])
        return np.asarray(view.first_ids[parts] + ids)[is_there]

    def describe(self, view: View) -> str | None:
        if self._draws:
            return None
        digests = [hashlib.sha256(one.read(np.arange(len(one.counts))).data).hexdigest() for one in self._chosen]
        return f"subset {self._exclude} {digests}"

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        samples = view.parts[part].manifest.samples
        for start in range(0, samples, AT_ONCE):
            yield self._chosen[part].marks(start, min(start + AT_ONCE, samples)) != self._exclude


def _positions_in_chunks(given: ArrayLike, count: int, name: str) -> Iterator[Ints]:
    """Yields the positions that a mask or a list chooses among `count` samples, a chunk at a time."""
    if isinstance(given, np.ndarray) and given.dtype == bool and given.shape == (count,):
        return (start + np.flatnonzero(given[start : start + AT_ONCE]) for start in range(0, count, AT_ONCE))
    if isinstance(given, set | frozenset):
        given = list(given)
    return in_chunks(as_positions(given, count, name))
