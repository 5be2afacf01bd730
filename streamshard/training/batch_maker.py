"""The last stage, which a worker can run: a step's samples or arrays to tensors, through the transforms."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import get_worker_info

from streamshard.batching.columns import Batch
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.packed import in_rows
from streamshard.decode.stage import Decoding
from streamshard.errors import SettingsError
from streamshard.loading.skipping import SampleRunner, StepReport, split_report, with_report
from streamshard.order.hashing import key_of
from streamshard.seeding import seeded
from streamshard.training.collate import Collator
from streamshard.transforms import READY_MADE
from streamshard.transforms.other_keys import stored_fields

Transform = Callable[[Any], Any]
Transforms = Transform | Sequence[Transform] | None


def as_chain(transforms: Transforms, name: str) -> tuple[Transform, ...]:
    """The argument of this name, which is one function, a list of them or None, as a tuple."""
    if transforms is None:
        return ()
    chain = tuple(transforms) if isinstance(transforms, list | tuple) else (transforms,)
    if not all(map(callable, chain)):
        raise SettingsError(f"{name} must be a callable or a list of callables, not {transforms!r}.")
    return chain


@dataclass(frozen=True)
class BatchMaker:
    """Turns a reader's items into what the training loop gets: batches, or single samples if not `batched`.

    The stages are the sample transforms, batching, decoding, the transforms and `last`. A reader does those that come
    before any function of the user's.

    Attributes:
        bfloat16: The fields that numpy carries as float32, and that become bfloat16 here.
        stored: The source's fields, and for each whether it holds numbers.
        runner: Runs the sample transforms, and leaves out the samples that fail if the user has asked for that.
        collate: The user's function that takes the place of the `collator`.
        last: A Loader's `collate_fn`.
        decodes_in: The earliest stage that may do the `decoding`.
    """

    sample_transforms: tuple[Transform, ...]
    transforms: tuple[Transform, ...]
    batched: bool
    bfloat16: tuple[str, ...]
    stored: Mapping[str, bool]
    skips_damage: bool
    runner: SampleRunner
    collate: Transform | None = None
    decoding: Decoding | None = None
    last: Transform | None = None
    decodes_in: Literal["reader", "maker", "device"] = "reader"
    collator: Collator = field(default_factory=Collator)

    @property
    def has_transforms(self) -> bool:
        """Whether samples or batches go through any transform, `collate` or decoder."""
        return self.takes_samples or bool(self.transforms or self.decoding)

    @property
    def takes_samples(self) -> bool:
        """Whether a function of the user's gets the samples, which must then come a step at a time, with their ids."""
        return bool(self.sample_transforms) or self.collate is not None or self.decodes_samples

    @property
    def decodes_samples(self) -> bool:
        """Whether files are decoded a sample at a time, since there is no batch of ours to decode."""
        return self.decoding is not None and (self.collate is not None or not self.batched)

    @property
    def leaves_files(self) -> bool:
        """Whether a device decodes later. The batches keep their ids for it, and `after_decoding` does the rest."""
        return self.decodes_in == "device"

    @property
    def runs_users_code(self) -> bool:
        """Whether there is work besides the ready-made transforms and the decoding of whole batches."""
        return self.takes_samples or bool(self.last) or not all(type(one) in READY_MADE for one in self.transforms)

    @property
    def readers_decoding(self) -> Decoding | None:
        """The decoding, if a reader does it. It cannot after a function of the user's, and leaves it to workers."""
        return self.decoding if self.decodes_in == "reader" and not self.takes_samples else None

    @functools.cached_property
    def readers_transforms(self) -> tuple[Transform, ...]:
        """The ready-made transforms that come before any other work. numpy has no bfloat16 to give them."""
        if self.takes_samples or self.bfloat16 or self.decoding is not self.readers_decoding:
            return ()
        return tuple(itertools.takewhile(lambda one: type(one) in READY_MADE, self.transforms))

    def finish(self, items: Iterable[Any], keys: Iterator[int]) -> Iterator[Any]:
        """The batch for each item, with the user's functions seeded by its key."""
        self.collator.begin_iteration()
        has_work = self.runs_users_code or self.bfloat16 or self.decoding
        return map(self, items, keys) if has_work else map(as_tensors, items)

    def __call__(self, item: Any, key: int) -> Any:
        """One step's batch, as `Reported` if there is something to report."""
        item, report = split_report(item)
        with seeded(key):
            batch = self._from_samples(item, key, report) if self.takes_samples else self._from_arrays(item)
            if self.leaves_files:
                return with_report(batch, report)
            if self.decoding and not (self.readers_decoding or self.decodes_samples):
                decoding = self.decoding.with_threads(1) if get_worker_info() else self.decoding
                batch = as_tensors(decoding(batch, key, report))
            batch = self.apply(self.transforms[len(self.readers_transforms) :], batch)
        return with_report(self._last(batch, key), report)

    def after_decoding(self, made: Any, key: int) -> Any:
        """Does the rest of the work on a batch whose files were left, and have been decoded since."""
        batch, report = split_report(made)
        if self.transforms:
            with seeded(key_of(key, "decoded") if self.takes_samples else key):
                batch = self.apply(self.transforms, batch)
        return with_report(self._last(batch, key), report)

    def _last(self, batch: Any, key: int) -> Any:
        """The batch after the Loader's `collate_fn`, if there is one, which gets a seed of its own."""
        if self.last is None:
            return batch
        with seeded(key ^ (2**64 - 1)):
            return self.apply([self.last], batch)

    def apply(self, transforms: Sequence[Transform], batch: Any) -> Any:
        """Runs transforms on one of this source's batches."""
        with stored_fields(self.stored):
            return apply(transforms, batch)

    def _from_arrays(self, arrays: Batch) -> Batch:
        """The tensors of a batch that a reader has made."""
        batch = as_tensors(arrays)
        return batch | {name: batch[name].to(torch.bfloat16) for name in self.bfloat16 if self.batched}

    def _from_samples(self, step: LoadedSteps, key: int, report: StepReport) -> Any:
        """The batch of a step whose samples first go through a function of the user's, or are decoded singly."""
        transform = functools.partial(apply, self.sample_transforms, none_ends=self.runner.spares is not None)
        # Where the plan has filler, every rank refuses at its first step, and not one of them at the epoch's end.
        filler_is_planned = "_filler" in step.marks and not self.skips_damage
        with stored_fields(self.stored):
            step, samples = self.runner(step, transform, report)
        if self.decoding and self.decodes_samples:
            step, samples = self.decoding.of_samples(step, samples, key, report)
        if self.decodes_samples or not self.decoding:  # Otherwise the decoding of the batch still needs the ids.
            step = self.runner.shown(step)
        if self.collate is not None and step.pieces:
            rows, marks = in_rows(samples, step.marks, step.pieces)
            batch = _marked(apply([self.collate], rows), marks)
        elif self.collate is not None:
            batch = _marked(apply([self.collate], samples), step.marks)
        elif self.batched:
            return as_tensors(self.collator(step, samples))
        else:
            batch = as_tensors(step.as_single(samples[0])) if isinstance(samples[0], Mapping) else samples[0]
        if not isinstance(batch, Mapping) and (filler_is_planned or np.any(step.marks.get("_filler", False))):
            raise SettingsError(
                "This epoch has filler, a repeated sample that only keeps the ranks in step, and a "
                f"{type(batch).__name__} has no place for the key _filler, so it would be learned or counted twice. "
                "Return a dict from collate or sample_transform. An epoch's own filler also goes with "
                'tail="drop".'
            )
        return batch


def as_tensors(arrays: Batch) -> Batch:
    """A batch with a tensor in place of each array of numbers. They share their memory."""
    return {
        name: torch.from_numpy(value) if type(value) is np.ndarray and value.dtype.kind in "biufc" else value
        for name, value in arrays.items()
    }


def _marked(batch: Any, marks: Mapping[str, Any]) -> Any:
    """What a `collate` returned, with the step's `_id`, `_source` and `_filler` if it is a mapping."""
    if not (marks and isinstance(batch, Mapping)):
        return batch
    marked = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
    marked.update({name: torch.tensor(values) for name, values in marks.items()})
    return marked


def apply(chain: Sequence[Transform], value: Any, none_ends: bool = False) -> Any:
    """Passes a value through each transform. With `none_ends`, one that returns None is the last."""
    try:
        for transform in chain:
            value = transform(value)
            if none_ends and value is None:
                break
    except StopIteration as error:  # It would pass for the end of the batch or the epoch.
        raise RuntimeError(f"{transform!r} raised StopIteration.") from error
    return value
