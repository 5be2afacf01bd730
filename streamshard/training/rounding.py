"""Which axes of the arrays that a `sample_transform` returns `pad_to_multiple_of` rounds up.

Nothing says which of them vary. The answer comes from one batch alone, so that it is the same after any resume.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.columns import Ragged
from streamshard.batching.fields import Field
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.format.nested import Ints

Given = Sequence[NDArray[Any] | None]  # A field's array in each sample of a batch.


def multiples_of(arrays: Mapping[str, Given], step: LoadedSteps) -> dict[str, Ints]:
    """For each field that is rounded up, the multiple for each of its axes."""
    stored = {field.name: field for field in step.samples.fields}
    pairs = zip(stored, step.samples.columns, strict=True)
    before = {name: column.shapes[step.picks.rows] for name, column in pairs if isinstance(column, Ragged)}
    after = {name: shapes for name, given in arrays.items() if (shapes := _shapes(given)).size}
    known = {name: stored[name] for name, own in after.items() if name in stored and _keeps_form(stored[name], own)}
    padded = {name: _still_varying(field, before.get(name), after[name]) for name, field in known.items()}
    lengths = [own[:, 0] for own in (*before.values(), *(after[name] for name in padded if padded[name][0]))]
    multiples = {}
    for name, shapes in after.items():
        given = shapes[:, 0] >= 0
        own = shapes[given]
        rounded = (own != own[0]).any(0) | padded.get(name, False)
        # An image's side may equal a length by chance, so arrays of three axes are not matched.
        if name not in known and shapes.shape[1] < 3:
            for one in lengths:
                rounded |= (own == one[given, None]).all(0)
        if rounded.any():
            multiples[name] = np.where(rounded, step.options.multiple, 1)
    return multiples


def _shapes(given: Given) -> Ints:
    """The arrays' shapes as [samples, axes], with -1 for a sample that is None."""
    axes = next((array.ndim for array in given if array is not None), 0)
    return np.array([(-1,) * axes if array is None else array.shape for array in given], np.int64)


def _keeps_form(field: Field, shapes: Ints) -> bool:
    """Whether arrays have the number of axes of a stored field, and if that has one shape, its shape."""
    return len(field.shape) == shapes.shape[1] and (field.ragged or field.shape == tuple(shapes.max(0)))


def _still_varying(field: Field, before: Ints | None, after: Ints) -> NDArray[np.bool_]:
    """The axes that vary in a stored field, unless it has several such and was resized, as images are."""
    varying = np.array([size is None for size in field.shape])
    given = after[:, 0] >= 0
    resized = before is not None and None in field.shape[1:] and (before != after)[given][:, varying].any()
    return np.asarray(varying & (not resized))
