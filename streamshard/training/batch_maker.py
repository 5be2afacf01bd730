"""The last stage, which a worker can run: a step's samples to tensors, through the transforms."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from streamshard.batching.columns import Batch
from streamshard.batching.fields import batch_dtype
from streamshard.batching.window import Window
from streamshard.errors import SettingsError
from streamshard.seeding import seeded
from streamshard.training.collate import Collator
from streamshard.training.transforms import ModelInputs, Normalize

Transform = Callable[[Any], Any]
Transforms = Transform | Sequence[Transform] | None


def as_chain(transforms: Transforms, name: str) -> tuple[Transform, ...]:
    chain = () if transforms is None else tuple(transforms) if isinstance(transforms, list | tuple) else (transforms,)
    if not all(map(callable, chain)):
        raise SettingsError(f"{name} must be a callable or a list of callables, not {transforms!r}.")
    return chain


@dataclass(frozen=True)
class BatchMaker:
    """Turns loaded steps into what the training loop gets: batches, or single samples if not `batched`."""

    sample_transforms: tuple[Transform, ...]
    transforms: tuple[Transform, ...]
    batched: bool
    bfloat16: tuple[str, ...]
    collator: Collator = field(default_factory=Collator)

    @property
    def has_transforms(self) -> bool:
        return bool(self.sample_transforms or self.transforms)

    @property
    def needs_seeds(self) -> bool:
        """Whether a transform may draw from the process's random generators. If none does, any thread can run them."""
        return bool(self.sample_transforms) or not all(
            isinstance(one, ModelInputs | Normalize) for one in self.transforms
        )

    def __call__(self, step: Window, key: int) -> Any:
        with seeded(key):
            return next(self.batches(step))

    def transformed(self, batch: Any, key: int) -> Any:
        with seeded(key):
            return apply(self.transforms, batch)

    def batches(self, window: Window) -> Iterator[Any]:
        batches = self.tensors(window)
        return map(functools.partial(apply, self.transforms), batches) if self.transforms else batches

    def tensors(self, window: Window) -> Iterator[Any]:
        if not self.batched:
            return map(self._single, window.steps_sharing_samples())
        if self.sample_transforms:
            return map(self._collated, window.steps_sharing_samples())
        batches = window.batches(torch.from_numpy)
        return map(self._with_bfloat16, batches) if self.bfloat16 else batches

    def _collated(self, step: Window) -> Batch:
        batch = self.collator(step, functools.partial(apply, self.sample_transforms))
        return {name: torch.from_numpy(value) if type(value) is np.ndarray else value for name, value in batch.items()}

    def _with_bfloat16(self, batch: Batch) -> Batch:
        return batch | {name: batch[name].to(torch.bfloat16) for name in self.bfloat16}

    def _single(self, step: Window) -> Any:
        sample = apply(self.sample_transforms, step.dicts()[0])
        if not isinstance(sample, Mapping):
            return sample
        parsed = {one.name for one in step.samples.fields if one.parsed}
        sample = {**sample, **{name: values.item() for name, values in step.marks.items()}}
        for name, value in sample.items():
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
                array = np.array(value, batch_dtype(value.dtype, name in parsed, 0))
                sample[name] = torch.from_numpy(array) if isinstance(value, np.ndarray) else array[()]
            elif name in parsed and isinstance(value, float):
                sample[name] = np.float32(value)
        return sample


def apply(chain: Sequence[Transform], value: Any) -> Any:
    try:
        for transform in chain:
            value = transform(value)
    except StopIteration as error:  # It would pass for the end of the batch or the epoch.
        raise RuntimeError(f"{transform!r} raised StopIteration.") from error
    return value


def pinned(value: Any) -> Any:
    """A batch of the same form, with its tensors in pinned memory."""
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, list | tuple):
        items = map(pinned, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if not isinstance(value, Mapping):
        return value
    inner = {name: pinned(item) for name, item in value.items()}
    with contextlib.suppress(TypeError):  # A mapping that cannot be rebuilt becomes a dict.
        if not isinstance(value, MutableMapping):
            return type(value)(inner)  # type: ignore[call-arg]
        clone = copy.copy(value)
        clone.update(inner)
        return clone
    return inner
