"""`Source.sampled`: as often as a torch Sampler draws each sample."""

from __future__ import annotations

import contextlib
import copy
import itertools
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.order.hashing import key_of
from streamshard.seeding import seeded
from streamshard.source.views.view import Draw, Portions, Rule, View

_PASSES = 20  # A sampler without a length that draws the data this many times over is taken to be endless.


class Sampled(Rule):
    per_epoch = True

    def __init__(self, sampler: Iterable[Any]) -> None:
        if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator | str | bytes | Mapping):
            raise SettingsError(f"sampled needs a Sampler, which can draw again each epoch, not {sampler!r:.80}.")
        self._sampler = sampler

    def apply(self, view: View, draw: Draw) -> Portions:
        parent = view.parents[0]
        counts = self._counts(parent.size, draw)
        if draw == Draw() and not np.array_equal(counts, self._counts(parent.size, draw)):
            raise SettingsError(
                f"{type(self._sampler).__name__} draws differently each time, although it was seeded, so it cannot be "
                "made to repeat on every rank. Let it draw from torch, numpy, random or a generator that it holds."
            )
        return parent.reweighted(counts.astype(np.float64), int(counts.sum()))

    def _counts(self, samples: int, draw: Draw) -> Ints:
        name = type(self._sampler).__name__
        key = key_of("sampler", *draw)
        limit = _PASSES * samples + 1_000_000
        with seeded(key):
            sampler = _seeded_copy(self._sampler, key, draw.epoch)
            with contextlib.suppress(TypeError, NotImplementedError):
                limit += len(sampler)
            drawn = list(itertools.islice(sampler, limit))
        if not drawn or len(drawn) == limit:
            raise SettingsError(f"{name} {'never ends' if drawn else 'is empty'}. It must draw one epoch and stop.")
        one_of_each_type = dict(zip(map(type, drawn), drawn, strict=True))
        if any(map(_is_batch, one_of_each_type.values())):
            raise SettingsError(
                f"{name} yields batches, which sampled would take apart. Pass a sampler that yields one position at a "
                "time, and make the batches with the Dataset's batch_size, max_tokens, bucket or group_by."
            )
        positions = np.array(drawn)
        if positions.dtype.kind not in "iu":
            raise SettingsError(f"{name} must draw whole numbers, not {drawn[0]!r:.80}.")
        if (outside := (positions < 0) | (positions >= samples)).any():
            raise SettingsError(f"{name} drew position {positions[outside][0]}, but there are {samples:,} samples.")
        return np.bincount(positions.astype(np.int64), minlength=samples)


def _is_batch(drawn: Any) -> bool:
    return isinstance(drawn, Iterable) and not isinstance(drawn, str | bytes) and getattr(drawn, "ndim", 1) > 0


def _seeded_copy(value: Any, key: int, epoch: int, outermost: bool = True) -> Any:
    """A copy whose generators are seeded by the key. Drawing from it leaves the caller's sampler as it was."""
    import torch

    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(key)
    if isinstance(value, np.random.Generator):
        return np.random.Generator(np.random.PCG64(key))
    if isinstance(value, np.random.RandomState) or type(value) is random.Random:
        return type(value)(key >> 32)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.copy() if isinstance(value, np.ndarray) else value.clone()
    if type(value) is dict:
        return {name: _seeded_copy(item, key_of(key, n), epoch, False) for n, (name, item) in enumerate(value.items())}
    if type(value) is list:
        nested = value and isinstance(value[0], list | np.ndarray | torch.utils.data.Sampler)
        return (
            [_seeded_copy(item, key_of(key, n), epoch, False) for n, item in enumerate(value)] if nested else [*value]
        )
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
