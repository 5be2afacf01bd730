"""How a peer's batch reaches the training loop: as narrow numpy arrays, which cross from a worker fastest."""

from typing import Any

import numpy as np
import torch


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Runs in the main process. Tokens are widened only here, so that a worker sends a quarter of the bytes."""
    if "tokens" in batch:
        batch["tokens"] = batch["tokens"].astype(np.int64)
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}
