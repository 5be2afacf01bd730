"""The last stage, which a worker can run: a step's samples to tensors, through the transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streamshard.errors import SettingsError
from streamshard.order.seeding import seeded
from streamshard.reading.batch import Step
from streamshard.reading.fields import batch_dtype
from streamshard.training.collate import collate_step

Transform = Callable[[Any], Any]
Transforms = Transform | Sequence[Transform] | None


def as_chain(transforms: Transforms, name: str) -> tuple[Transform, ...]:
    chain = () if transforms is None else tuple(transforms) if isinstance(transforms, list | tuple) else (transforms,)
    if not all(map(callable, chain)):
        raise SettingsError(f"{name} must be a callable or a list of callables, not {transforms!r}.")
    return chain


@dataclass(frozen=True)
class Finish:
    """`batched` is false where a step is one sample."""

    sample_transforms: tuple[Transform, ...]
    transforms: tuple[Transform, ...]
    batched: bool
    bfloat16: tuple[str, ...]

    @property
    def has_transforms(self) -> bool:
        return bool(self.sample_transforms or self.transforms)

    def __call__(self, step: Step, key: int) -> Any:
        with seeded(key):
            return _apply(self.transforms, self.tensors(step))

    def tensors(self, step: Step) -> Any:
        if not self.batched:
            return self._single(step)
        if self.sample_transforms:
            batch = collate_step(step, functools.partial(_apply, self.sample_transforms))
        else:
            batch = step.batch()
            for name in self.bfloat16:
                batch[name] = torch.from_numpy(batch[name]).to(torch.bfloat16)
        for name, value in batch.items():
            if type(value) is np.ndarray:
                batch[name] = torch.from_numpy(value)
        return batch

    def _single(self, step: Step) -> Any:
        sample = _apply(self.sample_transforms, step.dicts()[0])
        if not isinstance(sample, Mapping):
            return sample
        parsed = {field.name for field in step.window.samples.fields if field.parsed}
        sample = {**sample, **{name: values.item() for name, values in step.marks().items()}}
        for name, value in sample.items():
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
                array = np.array(value, batch_dtype(value.dtype, name in parsed, 0))
                sample[name] = torch.from_numpy(array) if isinstance(value, np.ndarray) else array[()]
            elif name in parsed and isinstance(value, float):
                sample[name] = np.float32(value)
        return sample


def _apply(chain: Sequence[Transform], value: Any) -> Any:
    for transform in chain:
        value = transform(value)
    return value
