"""Telling which batches are filler, also after a transform has dropped the key that says so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from streamshard.training.loader import Loader


def is_filler(batch: object) -> bool:
    """Whether a batch is marked as being there only so that this rank has a step."""
    return isinstance(batch, Mapping) and "_filler" in batch and bool(torch.as_tensor(batch["_filler"]).all())


def telling_filler(loader: Loader, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Each batch of an iteration that is about to begin, and whether it is filler."""
    dataset = loader.dataset
    start = loader.position()
    length = len(loader)
    planner = dataset.planner
    has_filler = planner.epoch(start).has_filler
    # An epoch has filler only in its last step. A recipe may have it wherever an edit has cut a round short.
    earliest = 0 if dataset.recipe else length - planner.layout.microsteps
    for step, batch in enumerate(batches, start.step):
        planned = has_filler and step >= earliest and max(planner.ids(start, step, dataset.rank)[1]) < 0
        yield batch, planned or is_filler(batch)


def marking_filler(loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
    """The batches of an iteration that is about to begin, with `_filler` in each that is filler."""
    for batch, filler in telling_filler(loader, batches):
        yield {"_filler": torch.ones(1, dtype=torch.bool), **batch} if filler else batch
