"""The last stage, which a worker can run: a step's samples to tensors, through the transforms."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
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
from streamshard.training.skipping import Reported, SampleRunner, StepReport
from streamshard.transforms import ModelInputs, Normalize
from streamshard.transforms.other_keys import stored_fields

Transform = Callable[[Any], Any]
Transforms = Transform | Sequence[Transform] | None


def as_chain(transforms: Transforms, name: str) -> tuple[Transform, ...]:
    chain = () if transforms is None else tuple(transforms) if isinstance(transforms, list | tuple) else (transforms,)
    if not all(map(callable, chain)):
        raise SettingsError(f"{name} must be a callable or a list of callables, not {transforms!r}.")
    return chain


@dataclass(frozen=True)
class BatchMaker:
    """Turns loaded steps into what the training loop gets: batches, or single samples if not `batched`.

    `collate` is the user's function, which takes the place of the `collator`. `stored` has the source's fields, and for
    each whether it holds numbers.
    """

    sample_transforms: tuple[Transform, ...]
    transforms: tuple[Transform, ...]
    batched: bool
    bfloat16: tuple[str, ...]
    stored: Mapping[str, bool]
    skips_damage: bool
    runner: SampleRunner
    collate: Transform | None = None
    collator: Collator = field(default_factory=Collator)

    @property
    def has_transforms(self) -> bool:
        return self.takes_samples or bool(self.transforms)

    @property
    def takes_samples(self) -> bool:
        """Whether a function of the user's gets the samples, which must then come a step at a time, with their ids."""
        return bool(self.sample_transforms) or self.collate is not None

    @property
    def needs_seeds(self) -> bool:
        """Whether a transform may draw from the process's random generators. If none does, any thread can run them."""
        return self.takes_samples or not all(isinstance(one, ModelInputs | Normalize) for one in self.transforms)

    def __call__(self, step: Window, key: int) -> Any:
        """One step's batch, as `Reported` if there is something to report."""
        with seeded(key):
            if not self.takes_samples:
                return next(self.batches(step))
            report = StepReport()
            batch = self.apply(self.transforms, self._from_samples(step, report))
        return Reported(batch, report) if report.tried else batch

    def transformed(self, batch: Any, key: int) -> Any:
        with seeded(key):
            return self.apply(self.transforms, batch)

    def apply(self, transforms: Sequence[Transform], batch: Any) -> Any:
        """Runs transforms on one of this source's batches."""
        with stored_fields(self.stored):
            return apply(transforms, batch)

    def batches(self, window: Window) -> Iterator[Any]:
        batches = self.tensors(window)
        return map(functools.partial(self.apply, self.transforms), batches) if self.transforms else batches

    def tensors(self, window: Window) -> Iterator[Any]:
        if not self.batched:
            return (_single(step, step.dicts()[0]) for step in window.steps_sharing_samples())
        batches = window.batches(torch.from_numpy)
        return map(self._with_bfloat16, batches) if self.bfloat16 else batches

    def _from_samples(self, step: Window, report: StepReport) -> Any:
        transform = functools.partial(apply, self.sample_transforms, none_ends=self.runner.spares is not None)
        # Where the plan has filler, every rank refuses at its first step, and not one of them at the epoch's end.
        filler_is_planned = "_filler" in step.marks and not self.skips_damage
        step, samples = self.runner(step, transform, report)
        if self.collate is not None:
            batch = _marked(apply([self.collate], samples), step)
        elif self.batched:
            arrays = self.collator(step, samples)
            return {name: torch.from_numpy(one) if type(one) is np.ndarray else one for name, one in arrays.items()}
        else:
            batch = _single(step, samples[0])
        if not isinstance(batch, Mapping) and (filler_is_planned or np.any(step.marks.get("_filler", False))):
            raise SettingsError(
                "This epoch has filler, a repeated sample that only keeps the ranks in step, and a "
                f"{type(batch).__name__} has no place for the key _filler, so it would be learned or counted twice. "
                "Return a dict from collate or sample_transform. An epoch's own filler also goes with "
                'tail="drop".'
            )
        return batch

    def _with_bfloat16(self, batch: Batch) -> Batch:
        return batch | {name: batch[name].to(torch.bfloat16) for name in self.bfloat16}


def _marked(batch: Any, step: Window) -> Any:
    """What a `collate` returned, with the step's `_id`, `_source` and `_filler` if it is a mapping."""
    if not (step.marks and isinstance(batch, Mapping)):
        return batch
    marked = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    marked.update({name: torch.tensor(values) for name, values in step.marks.items()})
    return marked


def _single(step: Window, sample: Any) -> Any:
    if not isinstance(sample, Mapping):
        return sample
    parsed = {one.name for one in step.samples.fields if one.parsed}
    return with_tensors({**sample, **{name: values.item() for name, values in step.marks.items()}}, parsed)


def with_tensors(given: Mapping[str, Any], parsed: Collection[str]) -> dict[str, Any]:
    """A sample as a Dataset of single samples yields it. `parsed` are the fields whose floats came from text."""
    sample = dict(given)
    for name, value in sample.items():
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            array = np.array(value, batch_dtype(value.dtype, name in parsed, 0))
            sample[name] = torch.from_numpy(array) if isinstance(value, np.ndarray) else array[()]
        elif name in parsed and isinstance(value, float):
            sample[name] = np.float32(value)
    return sample


def apply(chain: Sequence[Transform], value: Any, none_ends: bool = False) -> Any:
    try:
        for transform in chain:
            value = transform(value)
            if none_ends and value is None:
                break
    except StopIteration as error:  # It would pass for the end of the batch or the epoch.
        raise RuntimeError(f"{transform!r} raised StopIteration.") from error
    return value
