"""A numeric Arrow array of any rank, seen as flat numpy values and a shape for each sample."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.format.nested import Ints, is_number, is_tensor, numbers_of, split_list
from streamshard.format.values import tensor_items


@dataclass(frozen=True)
class Numbers:
    """The samples that are not null. Nested lists that are all empty have no axes past the empty one."""

    flat: NDArray[Any]
    shapes: Ints  # [samples that are not null, axes]
    valid: NDArray[np.bool_] | None


def innermost(kind: pa.DataType) -> pa.DataType:
    """The type of the values inside a tensor or inside nested lists. Any other type is returned as it is."""
    if is_tensor(kind):
        return kind[1].type.value_type
    return innermost(kind.value_type) if pa.types.is_list(kind) and not is_tensor(kind.value_type) else kind


def as_numbers(array: pa.Array) -> Numbers | None:
    """The array as flat numbers and shapes, or None if it has null items, mixed ranks or uneven inner lists."""
    valid = None
    if array.null_count:
        valid = numbers_of(array.is_valid())
        array = array.drop_null()
    if not len(array):
        return Numbers(np.zeros(0, bool), np.zeros((0, 0), np.int64), valid)
    if is_tensor(array.type):
        ranks, sizes = split_list(array.field(0))
        if ranks.min() != ranks.max():
            return None
        shapes = numbers_of(sizes).astype(np.int64).reshape(len(array), int(ranks[0]))
        return Numbers(tensor_items(split_list(array.field(1))[1], array.type[1].name), shapes, valid)
    count = len(array)
    axes = list[Ints]()
    while pa.types.is_list(array.type) and len(array):
        lengths, array = split_list(array)
        if array.null_count or (axes and lengths.min() != lengths.max()):
            return None
        axes.append(np.full(count, lengths[0]) if axes else lengths)
    flat = numbers_of(array) if is_number(array.type) else np.zeros(0, bool)
    shapes = axes[0][:, None] if len(axes) == 1 else np.array(axes, np.int64).reshape(len(axes), count).T
    return Numbers(flat, shapes, valid)
