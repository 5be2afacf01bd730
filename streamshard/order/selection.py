"""What the order may know about a stored dataset, and some of its samples, arranged by the block that holds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.by_length import Costs, costs
from streamshard.order.hashing import hashes
from streamshard.order.id_set import Ids, IdSet
from streamshard.order.portions import Portion
from streamshard.order.settings import LENGTH, Measure

_MEASURED_AT_ONCE = 1 << 20
_STRIP_PER_EXTRA_BLOCK = 2.5  # So an epoch of windows reads about 1.4 times its blocks.
_GOLDEN = 40_503  # 0.618 of 2^16: the stride whose multiples spread most evenly.

# An extent is `count` of the samples that a selection has in one block, from `start` on. They are in stored order or,
# if `scattered`, in one that roams over the block. `part` says which selection of a tape is meant.
EXTENT = np.dtype([("part", "i4"), ("block", "i4"), ("start", "i4"), ("count", "i4"), ("scattered", "?")])
Extents = np.ndarray[tuple[int], np.dtype[np.void]]


@dataclass(frozen=True, eq=False)
class Index:
    """A stored dataset, as far as its order depends on it."""

    first_samples: Ints  # The id of each block's first sample, and then the number of samples.
    raw_bytes: int
    lengths: Callable[[Ints], Ints]  # Gives the lengths of the samples with these ids.
    stored_costs: Callable[[Measure], Costs | None] | None = None  # Gives costs that are known without the lengths.
    raw_sizes: NDArray[Any] | None = None  # The bytes of each block. Without them, all samples are of one size.
    column: Callable[[str], NDArray[Any]] | None = None  # Gives each sample's value of a further length or integer.
    groups: Callable[[str], tuple[list[Any], NDArray[Any]]] | None = None  # Gives a field's values, and each sample's.
    further_lengths: tuple[str, ...] = ()
    reach: tuple[int, ...] = (0,)  # The rising offsets of the neighbours that are loaded with a sample.
    in_place: bool = False  # Whether its blocks lie in the input files, whose row groups may have decided their size.

    @property
    def shifted_strip_blocks(self) -> float:
        """The blocks in a strip whose first window starts with a block, so that only its end needs further ones."""
        neighbours = self.reach[-1] - self.reach[0]
        return _STRIP_PER_EXTRA_BLOCK * -(-neighbours * (len(self.first_samples) - 1) // max(1, self.samples))

    @property
    def strip_blocks(self) -> int:
        """The blocks in a strip: adjacent ones that stay together on a tape, so that windows need few others."""
        blocks = len(self.first_samples) - 1
        beyond = sum(-(-neighbours * blocks // max(1, self.samples)) for neighbours in (-self.reach[0], self.reach[-1]))
        return max(1, math.ceil(_STRIP_PER_EXTRA_BLOCK * beyond))

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])

    @property
    def block_bytes(self) -> int:
        """The mean size of a block before compression."""
        return max(1, self.raw_bytes // max(1, len(self.first_samples) - 1))

    @cached_property
    def length_sums(self) -> Ints:
        """The total length of each block."""
        return Selection(self).costs(None).sums

    def block_sizes(self) -> NDArray[Any]:
        """The bytes of each block before compression."""
        even = self.raw_sizes is None
        return np.diff(self.first_samples) * self.raw_bytes // self.samples if even else np.asarray(self.raw_sizes)

    def values(self, name: str, ids: Ints) -> Ints:
        """Returns these samples' values of a stored length or of an integer index field."""
        if name == LENGTH:
            return self.lengths(ids)
        assert self.column
        return self.column(name)[ids].astype(np.int64)

    def sizes(self, ids: Ints, measure: Measure) -> Ints:
        """Returns the lengths of these samples that the measure limits, in the form that `by_length` takes."""
        if measure and measure.limits:
            return np.stack([-(-self.values(name, ids) // multiple) * multiple for name, _, multiple in measure.limits])
        return self.lengths(ids) if measure is None or measure.bounds_lengths else np.ones(len(ids), np.int64)


class Selection:
    """Some samples of a stored dataset: those with these rising ids, which may repeat, or else all.

    Its blocks are the stored ones that hold any of them, numbered from 0.
    """

    def __init__(self, index: Index, ids: Ids | None = None) -> None:
        self.index = index
        self._ids = ids
        self._costs: dict[Measure, Costs] = {}
        self.packings: dict[int, Any] = {}  # By width: the rows into which a recipe has packed these samples.
        self._joined_from: tuple[Selection, int] | None = None  # And how many blocks count as one.

    @cached_property
    def _starts(self) -> Ints:
        """How many of its samples lie before each of its blocks."""
        before = self._before_stored_blocks()
        holds_any = before[1:] > before[:-1]
        return before if holds_any.all() else before[np.append(holds_any, True)]

    @cached_property
    def counts(self) -> NDArray[np.int32]:
        """Its samples in each of its blocks."""
        return np.diff(self._starts).astype(np.int32)

    @property
    def portion(self) -> Portion:
        """The portion that draws each of its samples once."""
        return Portion(self.index.samples, int(self._starts[-1]), self._ids)

    def _before_stored_blocks(self) -> Ints:
        """Counts its samples before each block of the stored dataset, and then in all."""
        ids = self._ids
        firsts = self.index.first_samples
        if isinstance(ids, IdSet):
            return ids.block_starts(firsts)
        return firsts if ids is None else np.searchsorted(ids, firsts.astype(ids.dtype))

    def stored_blocks(self) -> Ints | slice:
        """Returns the stored numbers of its blocks, as an index into arrays that have a value for each block."""
        if len(self.counts) == len(self.index.first_samples) - 1:
            return slice(None)
        return np.flatnonzero(np.diff(self._before_stored_blocks()))

    def before(self, samples: Ints) -> Ints:
        """How many of its samples lie before each of these rising ids."""
        return samples if self._ids is None else np.asarray(self._ids.searchsorted(samples))

    def block_of(self, sample: int) -> int:
        """Returns the number of its block that holds a sample. It means nothing if the sample is not selected."""
        place = sample if self._ids is None else self._ids.searchsorted(np.array([sample]))[0]
        return int(np.searchsorted(self._starts, place, "right")) - 1

    def mean_lengths(self) -> Ints:
        """The mean length of the samples that are stored in each of its blocks."""
        means = self.index.length_sums // np.diff(self.index.first_samples)
        return np.asarray(means[self.stored_blocks()])

    def joined(self, together: int) -> Selection:
        """The same samples, with this many neighbouring blocks counted as one."""
        joined = Selection(self.index, self._ids)
        joined._starts = np.append(self._starts[:-1:together], self._starts[-1])
        joined._joined_from = self, together
        return joined

    def extents(self, blocks: Ints) -> Extents:
        """Returns one extent for each of these blocks, with all that block's selected samples."""
        extents = np.zeros(len(blocks), EXTENT)
        extents["block"] = blocks
        extents["count"] = self.counts[blocks]
        return extents

    def ids(self, extents: Extents, key: int) -> Ints:
        """Returns the ids in these extents, end to end. The key shifts the order within scattered extents."""
        blocks = extents["block"]
        counts = extents["count"]
        places = spans(extents["start"], counts)
        if (scattered := extents["scattered"]).any():
            sizes = self.counts[blocks].astype(np.int64)
            strides = np.where(scattered, sizes * _GOLDEN >> 16, 1)
            while (shared := np.gcd(strides, sizes) > 1).any():
                strides += shared
            shifts = (hashes(key, blocks) >> np.uint64(1)).astype(np.int64) % sizes * scattered
            places = (places * np.repeat(strides, counts) + np.repeat(shifts, counts)) % np.repeat(sizes, counts)
        places += np.repeat(self._starts[blocks], counts)
        return places if self._ids is None else self._ids[places].astype(np.int64, copy=False)

    def costs(self, measure: Measure) -> Costs:
        """The cost of each block. This takes one scan of the lengths, unless the dataset has stored the result."""
        if measure not in self._costs:
            found = self._known_costs(measure)
            if found is None:
                found = self._measure(self.extents(np.arange(len(self.counts))), 0, measure)
            self._costs[measure] = found
        return self._costs[measure]

    def _known_costs(self, measure: Measure) -> Costs | None:
        """Returns each block's cost if that is known without reading lengths, and otherwise None."""
        if measure and not measure.bounds_lengths:
            return Costs(self.counts * costs(np.ones(1, np.int64), measure), 1, 1)
        if self._joined_from:
            original, together = self._joined_from
            apart = original.costs(measure)
            return replace(apart, sums=np.add.reduceat(apart.sums, np.arange(0, len(apart.sums), together)))
        if isinstance(self._ids, IdSet):
            return self._ids.stored_costs(measure)
        return self.index.stored_costs(measure) if self._ids is None and self.index.stored_costs else None

    def costs_of(self, extents: Extents, key: int, measure: Measure) -> Ints:
        """The cost of each extent. Lengths are read for those that are less than a whole block."""
        partial = extents["count"] < self.counts[extents["block"]]
        sums = np.zeros(len(extents), np.int64) if partial.all() else self.costs(measure).sums[extents["block"]]
        sums[partial] = self._measure(extents[partial], key, measure).sums
        return sums

    def _measure(self, extents: Extents, key: int, measure: Measure) -> Costs:
        """Reads the lengths in these extents, and returns each extent's cost with the extremes of all sizes."""
        sums = [np.zeros(0, np.int64)]
        shortest = []
        longest = []
        for some in _a_few_at_a_time(extents):
            sizes = self.index.sizes(self.ids(some, key), measure)
            sums.append(np.add.reduceat(costs(sizes, measure), offsets_of(some["count"])[:-1]))
            shortest.append(sizes.min(-1))
            longest.append(sizes.max(-1))
        return Costs(np.concatenate(sums), *extremes(shortest, longest, measure))


class Tail(Selection):
    """The samples of a selection from this id on, which begins a block."""

    def __init__(self, whole: Selection, first_id: int) -> None:
        super().__init__(whole.index, whole._ids)
        self._whole = whole
        self._skipped = int(whole.before(np.array([first_id]))[0])

    def _before_stored_blocks(self) -> Ints:
        return np.maximum(super()._before_stored_blocks(), self._skipped)

    def _known_costs(self, measure: Measure) -> Costs | None:
        """Takes its blocks' costs from the end of the whole selection's."""
        known = self._whole.costs(measure)
        return replace(known, sums=known.sums[len(known.sums) - len(self.counts) :])


def extremes(shortest: list[Any], longest: list[Any], measure: Measure) -> tuple[Any, Any]:
    """Returns the least of the `shortest` and the greatest of the `longest`, for each of the measure's limits."""
    none: list[Any] = [np.zeros(len(measure.limits), np.int64) if measure and measure.limits else 0]
    return np.min(shortest or none, axis=0), np.max(longest or none, axis=0)


def _a_few_at_a_time(extents: Extents) -> Iterator[Extents]:
    """Yields the extents in chunks of about a million samples."""
    offsets = offsets_of(extents["count"])
    limits = np.arange(_MEASURED_AT_ONCE, offsets[-1], _MEASURED_AT_ONCE)
    return filter(len, np.split(extents, np.searchsorted(offsets[:-1], limits)))
