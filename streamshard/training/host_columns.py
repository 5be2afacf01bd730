"""Keeping a model's outputs on the host, a batch at a time."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Column = torch.Tensor | np.ndarray[Any, Any] | list[Any]


def copied(values: Any) -> Column:
    """A copy of one field of a batch, since its owner may fill the same memory again."""
    if isinstance(values, torch.Tensor):
        return values.detach().to("cpu", copy=True)
    if type(values) is np.ndarray:
        return values.copy()
    return [copied(row) if isinstance(row, torch.Tensor) else copy.copy(row) for row in values]


def size_of(column: Column) -> int:
    """An estimate of the bytes that a column takes in memory."""
    if not isinstance(column, list):
        return column.nbytes
    return sum(len(row) if isinstance(row, str | bytes | list) else getattr(row, "nbytes", 8) for row in column)


def joined(columns: Sequence[Any]) -> Column:
    """Several batches of a field as one array if they are alike, and otherwise as a list of rows."""
    first = columns[0]
    kinds = {list if isinstance(one, list) else (one.dtype, *one.shape[1:]) for one in columns}
    if isinstance(first, list) or len(kinds) > 1:
        return [row for column in columns for row in column]
    return torch.cat(list(columns)) if isinstance(first, torch.Tensor) else np.concatenate(columns)
