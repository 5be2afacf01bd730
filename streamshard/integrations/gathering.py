"""Gathering rows with Accelerate, from ranks that have different numbers of them."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.utils import gather, gather_object, pad_across_processes, recursively_apply

from streamshard.training.dataset import Dataset


def is_first_reader(dataset: Dataset, process: int) -> bool:
    """Whether no lower process gets the same batches, as tensor-parallel peers do. All processes must ask."""
    own = (dataset.rank, dataset.source.identity)
    return bool(gather_object([own]).index(own) == process)


def gather_rows(data: Any, counted: bool = True) -> Any:
    """Each tensor's rows from all processes, in their order, but for the processes that are not `counted`."""

    def gather_tensor(tensor: torch.Tensor) -> Any:
        rows = tensor if tensor.ndim else tensor[None]
        kept = rows.new_full((len(rows),), counted, dtype=torch.uint8)
        all_rows, all_kept = gather(pad_across_processes([rows, kept]))
        return all_rows[all_kept.bool()]

    return recursively_apply(gather_tensor, data, error_on_other_type=True)
