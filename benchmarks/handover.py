"""How a peer's batch reaches the training loop, in the way that crosses from a worker fastest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from benchmarks.photos import decode_photo
from benchmarks.workloads import ARRAYS, Workload


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Runs in the main process. Tokens are widened only here, so that a worker sends a quarter of the bytes."""
    if "tokens" in batch:
        batch["tokens"] = batch["tokens"].astype(np.int64)
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


def collator(workload: Workload) -> Callable[[list[dict[str, Any]]], dict[str, Any]]:
    if workload is ARRAYS:
        return default_collate  # In a worker, it stacks them straight into shared memory.
    return _collate_photos if workload.is_photos else _collate


def padded(rows: list[np.ndarray]) -> dict[str, np.ndarray]:
    lengths = [len(row) for row in rows]
    tokens = np.zeros((len(rows), max(lengths)), np.uint16)
    for number, row in enumerate(rows):
        tokens[number, : len(row)] = row
    return {"tokens": tokens, "tokens_lengths": np.asarray(lengths)}


def stacked(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """For a loader that moves numpy arrays through shared memory by itself."""
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def _collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """Small batches cross fastest as narrow numpy arrays."""
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    if "tokens" in batch:
        batch |= padded(batch["tokens"])
    return {name: values if name == "data" else np.asarray(values) for name, values in batch.items()}


def _collate_photos(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """In a worker, torch stacks the pixels straight into shared memory."""
    return default_collate([decode_photo(sample) for sample in samples])
