"""Datasets for the Trainer's evaluation, made from those that the user gave."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from streamshard.batching.keys import without_ids
from streamshard.batching.loaded_steps import with_batch_types
from streamshard.loading.order_arguments import OrderArguments, layout_arguments, settings_arguments
from streamshard.source.source import Source
from streamshard.training.batch_maker import BatchMaker, Transform, apply, as_tensors
from streamshard.training.dataset import Dataset
from streamshard.transforms import CausalLM, ModelInputs, Preference

ROW_KEYS = "_row_keys"


def fits(source: Source, length: int) -> bool:
    """Whether no stored length of any sample is greater than this."""
    _, layout = OrderArguments(max_tokens=length).resolve(source)
    return not (layout.budget and source.population().oversized(layout.budget))


def makes_model_inputs(dataset: Dataset) -> bool:
    """Whether one of a Dataset's transforms is `causal_lm`, `preference` or `seq2seq`."""
    return any(isinstance(transform, ModelInputs) for transform in dataset.maker.transforms)


def can_be_unpacked(dataset: Dataset) -> bool:
    """Whether the model can take a packed Dataset's samples each in a row of its own."""
    if dataset.planner.collated_rows:  # The collator takes nothing but rows.
        return False
    return makes_model_inputs(dataset) and fits(dataset.source, dataset.planner.settings.pack)


def transform_arguments(dataset: Dataset) -> dict[str, Any]:
    """The arguments with which another Dataset pads and transforms its samples as this one does."""
    given = dataset.batch_arguments
    return {
        "pad": given.pad.values,
        "pad_to_multiple_of": dataset.options.multiple if dataset.options.multiple > 1 else None,
        "sample_transform": given.sample_transforms,
        "decode": given.decoders,
        "collate": given.collate,
        "transform": given.transforms,
        "on_error": "skip" if given.skips_errors else "stop",
    }


def in_stored_order(dataset: Dataset, **arguments: Any) -> Dataset:
    """An unshuffled Dataset of the same samples, with their ids if this one has them, and with these arguments."""
    given = dataset.batch_arguments
    source = dataset.source.skipping_damage() if given.skips_damage else dataset.source
    return Dataset(source, shuffle=False, with_ids=given.with_ids, **arguments)


def collating_arguments(samples: Dataset, collator: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """The arguments of a Dataset that gives a collator what this one yields, a batch of such samples at a time."""
    parsed = [field.name for field in samples.source.fields if field.parsed]
    collate = _CollateAsYielded(parsed, samples.maker, collator)
    return transform_arguments(samples) | {"transform": None, "collate": collate}


@dataclass(frozen=True)
class _CollateAsYielded:
    parsed: Collection[str]
    maker: BatchMaker
    collator: Callable[[list[Any]], Any]

    def __call__(self, samples: list[Any]) -> Any:
        converted = (
            as_tensors(with_batch_types(one, self.parsed)) if isinstance(one, Mapping) else one for one in samples
        )
        return self.collator([self.maker.apply(self.maker.transforms, sample) for sample in converted])


def with_row_keys(dataset: Dataset, last: Transform | None = None, batch_size: int | None = None) -> Dataset:
    """The same samples, all of them, each in its own row if that can be, with `ROW_KEYS` to sort the rows by.

    Args:
        dataset: A batched Dataset.
        last: A transform to run after the Dataset's own.
        batch_size: If given, every process reads all samples in stored order, in batches of this size.
    """
    source = dataset.planner.source
    settings = dataset.planner.settings
    layout = dataset.planner.layout
    order = settings_arguments(settings, source) | layout_arguments(layout, source)
    order |= {"rank": dataset.rank, "tail": "even"}
    if settings.pack and can_be_unpacked(dataset):
        order |= {"max_tokens": settings.pack * min(layout.batch_sizes), "batch_size": None}
        order |= {"pack": None, "pack_whole": None}
    if batch_size:
        kept = {name: value for name, value in order.items() if name in ("seed", "pack", "pack_whole")}
        order = kept | {"shuffle": False, "world_size": 1, "batch_size": batch_size}
    if source.view.has_batches:  # A sampler has made them, so they have no size to set.
        order["batch_size"] = None
    own = (replace(one, varlen=False) if isinstance(one, CausalLM) else one for one in dataset.maker.transforms)
    keyed = _Keyed((*own, last) if last else tuple(own), dataset.batch_arguments.with_ids)
    arguments: dict[str, Any] = order | transform_arguments(dataset) | {"transform": keyed, "with_ids": True}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Advice on the user's settings was given when the user made the Dataset.
        return Dataset(source, **arguments)


@dataclass(frozen=True)
class _Keyed:
    """Runs transforms, and adds each row's source and id. A packed row has those of its first piece."""

    transforms: tuple[Transform, ...]
    with_ids: bool  # Whether the user has asked for ids too.

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        ids = batch["_id"]
        keys = torch.stack([batch.get("_source", torch.zeros_like(ids)), ids], -1)
        if keys.ndim > 2:
            keys = keys[:, 0]
        if any(isinstance(one, Preference) for one in self.transforms):
            keys = keys.repeat(2, 1)
        marks = {"_filler": batch["_filler"]} if "_filler" in batch else {}
        if not self.with_ids:
            batch = without_ids(batch)
        return {**apply(self.transforms, batch), **marks, ROW_KEYS: keys}
