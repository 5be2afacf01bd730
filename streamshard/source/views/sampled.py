"""`Source.sampled`: as often as a torch Sampler draws each sample, or a batch sampler's own batches."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, offsets_of
from streamshard.order.hashing import key_of
from streamshard.order.own_batches import OwnBatches
from streamshard.seeding import seeded
from streamshard.source.views.view import Batched, Draw, Portions, Rule, View

_PASSES = 20  # A sampler without a length that draws the data this many times over is taken to be endless.


@dataclass(frozen=True, eq=False)
class _Drawn:
    """An epoch's positions, and if they came in batches, where each begins and the last ends."""

    positions: Ints
    offsets: Ints | None

    def is_like(self, other: _Drawn) -> bool:
        """Whether both make the same epoch. Of single positions, only the counts matter."""
        if self.offsets is None or other.offsets is None:
            return np.array_equal(np.bincount(self.positions), np.bincount(other.positions))
        return np.array_equal(self.offsets, other.offsets) and np.array_equal(self.positions, other.positions)


class Sampled(Rule):
    """The rule that asks a sampler for each epoch's positions or batches."""

    per_epoch = True

    def __init__(self, sampler: Iterable[Any]) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator | str | bytes | Mapping):
            raise SettingsError(f"sampled needs a Sampler, which can draw again each epoch, not {sampler!r:.80}.")
        self._name = type(sampler).__name__
        # Listed batches are kept as arrays, which a reader process can take without torch.
        self._sampler = self._as_arrays(list(sampler)) if _lists_batches(sampler) else sampler

    def apply(self, view: View, draw: Draw) -> Portions | Batched:
        """Asks the sampler for an epoch, and returns portions with its counts, and its batches if it has any."""
        parent = view.parents[0]
        drawn = self._draw(parent.size, draw)
        if draw == Draw() and not drawn.is_like(self._draw(parent.size, draw)):
            raise SettingsError(
                f"{self._name} draws differently each time, although it was seeded, so it cannot be "
                "made to repeat on every rank. Let it draw from torch, numpy, random or a generator that it holds."
            )
        counts = np.bincount(drawn.positions, minlength=parent.size)
        portions = parent.reweighted(counts.astype(np.float64), len(drawn.positions))
        if drawn.offsets is None:
            return portions
        ids = np.asarray(parent.ids_at(drawn.positions), np.int64)
        return Batched(portions, OwnBatches(ids, drawn.offsets, may_change=drawn is not self._sampler))

    def _draw(self, samples: int, draw: Draw) -> _Drawn:
        """Returns what the sampler draws in one epoch, and raises if a position is out of range."""
        drawn = self._sampler
        if not isinstance(drawn, _Drawn):
            drawn = self._as_arrays(self._iterate(drawn, samples, draw))
        outside = np.flatnonzero((drawn.positions < 0) | (drawn.positions >= samples))
        if len(outside):
            first = outside[0]
            place = "" if drawn.offsets is None else f" in batch {np.searchsorted(drawn.offsets, first, 'right') - 1}"
            raise SettingsError(
                f"{self._name} drew position {drawn.positions[first]}{place}, but there are {samples:,} samples. "
                "Positions count from 0 in the Source on which sampled is called."
            )
        return drawn

    def _iterate(self, original: Iterable[Any], samples: int, draw: Draw) -> list[Any]:
        """Lists what a seeded copy of the sampler yields in one epoch. Raises if it is empty or never ends."""
        key = key_of("sampler", *draw)
        limit = _PASSES * samples + 1_000_000
        stated = 0
        with seeded(key):
            sampler = _seeded_copy(original, key, draw.epoch)
            with contextlib.suppress(TypeError, NotImplementedError):
                stated = len(sampler)
            items = iter(sampler)
            drawn = list(itertools.islice(items, 1))
            if drawn and _is_batch(drawn[0]):
                drawn, ended = _copied_batches(itertools.chain(drawn, items), stated, limit)
            else:
                drawn += itertools.islice(items, stated + limit)
                ended = len(drawn) < stated + limit
        if not (drawn and ended):
            raise SettingsError(
                f"{self._name} {'never ends' if drawn else 'is empty'}. It must draw one epoch and stop."
            )
        return drawn

    def _as_arrays(self, drawn: list[Any]) -> _Drawn:
        """Checks a list of positions or of batches, and turns it into arrays."""
        kinds = set(map(_is_batch, _one_of_each_type(drawn)))
        if len(kinds) > 1:
            raise SettingsError(f"{self._name} yields both batches and single positions. Put each position in a list.")
        if kinds == {False}:
            return _Drawn(self._as_positions(drawn), None)
        batches = list(map(_as_list, drawn))
        if [] in batches:
            raise SettingsError(f"Batch {batches.index([])} of {self._name} is empty. Leave empty batches out.")
        positions = self._as_positions(list(itertools.chain.from_iterable(batches)))
        return _Drawn(positions, offsets_of(np.array(list(map(len, batches)))))

    def _as_positions(self, drawn: list[Any]) -> Ints:
        """Turns drawn items into an array, and raises unless all are whole numbers."""
        for one in _one_of_each_type(drawn):
            if _is_batch(one) or np.array(one).dtype.kind not in "iu":
                raise SettingsError(f"{self._name} must draw whole numbers, not {one!r:.80}.")
        try:
            return np.array(drawn, np.int64)
        except (OverflowError, TypeError, ValueError) as error:
            raise SettingsError(f"{self._name} must draw whole numbers that are positions: {error}.") from None


def _one_of_each_type(drawn: list[Any]) -> Iterable[Any]:
    """Returns one item of each Python type in a list, so that checks need not look at all."""
    return dict(zip(map(type, drawn), drawn, strict=True)).values()


def _copied_batches(batches: Iterator[Any], stated: int, limit: int) -> tuple[list[Any], bool]:
    """Copies the batches into new lists, since a sampler may reuse its own. Returns those, and whether they ended.

    The sampler is taken to be endless once the batches beyond its `stated` length hold `limit` positions.
    """
    copies: list[Any] = []
    for batch in batches:
        copies.append(_as_list(batch) if _is_batch(batch) else batch)
        if len(copies) > stated:
            limit -= 1 + (len(copies[-1]) if _is_batch(batch) else 0)
        if limit <= 0:
            return copies, False
    return copies, True


def _as_list(batch: Any) -> list[Any]:
    """Copies a batch, which may be an array or a tensor, into a plain list."""
    return list(batch.tolist() if hasattr(batch, "tolist") else batch)


def _lists_batches(sampler: Any) -> bool:
    """Whether it is a plain list or array of batches, which is the same in every epoch."""
    if type(sampler) in (list, tuple):
        return bool(sampler) and all(map(_is_plain, _one_of_each_type(sampler)))
    return getattr(sampler, "ndim", 0) > 1 and len(sampler) > 0


def _is_plain(batch: Any) -> bool:
    """Whether a batch is a list, tuple, range or array, which gives the same positions each time."""
    return isinstance(batch, list | tuple | range) or getattr(batch, "ndim", 0) > 0


def _is_batch(drawn: Any) -> bool:
    """Whether an item that a sampler drew is a batch, and not a single position."""
    return isinstance(drawn, Iterable) and not isinstance(drawn, str | bytes) and getattr(drawn, "ndim", 1) > 0


def _seeded_copy(value: Any, key: int, epoch: int, outermost: bool = True) -> Any:
    """Copies a sampler, or a value inside one, with its generators seeded by the key and its epoch set.

    Drawing from the copy leaves the caller's sampler as it was.
    """
    import torch

    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(key)
    if isinstance(value, np.random.Generator):
        return np.random.Generator(np.random.PCG64(key))
    if isinstance(value, np.random.RandomState) or type(value) is random.Random:
        return type(value)(key >> 32)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is dict:
        items = enumerate(value.items())
        return {name: _seeded_copy(item, key_of(key, n), epoch, outermost=False) for n, (name, item) in items}
    if type(value) is list:
        is_nested = value and isinstance(value[0], list | np.ndarray | torch.utils.data.Sampler)
        if not is_nested:
            return value.copy()
        return [_seeded_copy(item, key_of(key, n), epoch, outermost=False) for n, item in enumerate(value)]
    if not (outermost or isinstance(value, torch.utils.data.Sampler)) or not hasattr(value, "__dict__"):
        return value
    if {"num_replicas", "world_size", "rank"} & {name.lstrip("_") for name in vars(value)}:
        raise SettingsError(
            f"{type(value).__name__} splits its draws by rank, and streamshard would split them again. "
            "Pass a sampler that draws the whole epoch."
        )
    sampler = copy.copy(value)
    vars(sampler).update(_seeded_copy(vars(value), key, epoch))
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    return sampler
