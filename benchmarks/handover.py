"""How a peer's batch reaches the training loop: as narrow numpy arrays, which cross from a worker fastest."""

from typing import Any

import numpy as np
import torch


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Runs in the main process. Tokens are widened only here, so that a worker sends a quarter of the bytes."""
    if "tokens" in batch:
        batch["tokens"] = batch["tokens"].astype(np.int64)
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    if "tokens" in batch:
        lengths = batch["tokens_lengths"] = [len(row) for row in batch["tokens"]]
        padded = np.zeros((len(samples), max(lengths)), np.uint16)
        for number, row in enumerate(batch["tokens"]):
            padded[number, : len(row)] = row
        batch["tokens"] = padded
    return {name: values if name == "data" else np.asarray(values) for name, values in batch.items()}
