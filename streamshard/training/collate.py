"""Batching what a `sample_transform` returned, by the rules for stored fields."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.reading.columns import Batch, pad_arrays
from streamshard.reading.delivery import Padding
from streamshard.reading.fields import Field, batch_dtype
from streamshard.reading.packed import cut_samples
from streamshard.reading.window import Window


def collate_step(step: Window, transform: Callable[[Any], Any]) -> Batch:
    samples, fields, padding, packing = step.dicts(), step.samples.fields, step.delivery.pad, step.delivery.packing
    tokens = [sample[packing.names[0]] for sample in samples] if packing else []
    samples = list(map(transform, samples))
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise SettingsError(f"sample_transform must return a dict, not {type(sample).__name__}.")
        if sample.keys() != samples[0].keys():
            raise SettingsError(f"sample_transform returned the fields {list(samples[0])} and then {list(sample)}.")
    if packing is None:
        return _collate(samples, fields, padding) | dict(step.marks)
    rows, stored = step.rows(), {field.name: field for field in fields}
    others, pieces = cut_samples(samples, list(map(len, tokens)), rows.pieces, packing, stored)
    keys = {}
    for name, values in pieces.items():
        flat, pad = np.concatenate([_as_numpy(value) for value in values]), padding[name]
        keys[name] = rows.along([flat], batch_dtype(flat.dtype, name in stored and stored[name].parsed, pad), pad)
    rest = _collate(others, fields, padding) | dict(step.marks)
    keys |= rows.finish({name: iter([_as_numpy(value)]) for name, value in rest.items()}, step.delivery)
    batch = {name: next(values) for name, values in keys.items()}
    # numpy has no bfloat16, so these were packed as float32.
    before = rest | {name: values[0] for name, values in pieces.items()}
    narrow = [name for name, value in before.items() if getattr(value, "dtype", None) is torch.bfloat16]
    return batch | {name: torch.from_numpy(batch[name]).bfloat16() for name in narrow}


def _as_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _collate(samples: Sequence[Any], fields: Sequence[Field], pad: Padding) -> Batch:
    stored = {field.name: field for field in fields}
    batch: Batch = {}
    for name in samples[0]:
        batch.update(_collate_field(name, [sample[name] for sample in samples], stored.get(name), pad[name]))
    return batch


def _collate_field(name: str, values: list[Any], stored: Field | None, pad: float) -> Batch:
    present = [value for value in values if value is not None]
    arrays = _as_arrays(present, stored)
    if arrays is None:
        return {name: values}
    # Whether an array's shape varies is known only for a stored field that keeps its shape. Any other gets its
    # lengths, so that the keys do not depend on the batch.
    dense = not arrays[0].ndim or (stored is not None and all(array.shape == stored.shape for array in arrays))
    nullable = len(present) < len(values) or (stored is not None and stored.nullable)
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    found = np.result_type(*dtypes)
    if found.kind == "f" and all(one.kind in "biu" for one in dtypes):
        # numpy joins signed integers and uint64 as floats, which would round a hash.
        if any((array < 0).any() for array in arrays):
            return {name: values}
        found = np.dtype(np.uint64)
    dtype = batch_dtype(found, stored is not None and stored.parsed, pad if nullable or not dense else 0)
    absent = np.full(arrays[0].shape if dense else _null_shape(arrays, stored), pad if nullable else 0, dtype)
    given = iter(arrays)
    arrays = [absent if value is None else next(given) for value in values]
    if len({array.shape for array in arrays}) == 1:
        tensor = torch.from_numpy(np.stack(arrays, dtype=dtype, casting="unsafe"))
    else:
        tensor = torch.from_numpy(pad_arrays(arrays, dtype, pad))
    bfloat16 = getattr(present[0], "dtype", None) is torch.bfloat16 if present else stored and stored.bfloat16
    batch: Batch = {name: tensor.to(torch.bfloat16) if bfloat16 else tensor}
    if not dense:
        batch[f"{name}_lengths"] = np.array([len(array) for array in arrays], np.int64)
    if stored is not None and None in stored.shape[1:] and not dense:
        batch[f"{name}_shapes"] = np.array([array.shape for array in arrays], np.int64)
    if nullable:
        batch[f"{name}_valid"] = np.array([value is not None for value in values])
    return batch


def _null_shape(arrays: Sequence[NDArray[Any]], stored: Field | None) -> tuple[int, ...]:
    """Empty along the first axis, and along any other that varies in the dataset."""
    shape = arrays[0].shape
    known = stored.shape if stored and len(stored.shape) == len(shape) else shape
    return 0, *(0 if fixed is None else size for size, fixed in zip(shape[1:], known[1:], strict=True))


def _as_arrays(values: list[Any], stored: Field | None) -> list[NDArray[Any]] | None:
    """None unless all the values are numeric and of one rank."""
    known = stored.dtype if stored else None
    if not values:
        return [np.zeros([size or 0 for size in stored.shape], known)] if stored and known is not None else None
    arrays = []
    for value in values:
        if isinstance(value, torch.Tensor):
            value = _as_numpy(value)
        elif isinstance(value, list | tuple) and not (stored and known is None and str(stored.type).startswith("list")):
            try:
                value = np.array(value, None if len(value) else known or np.int64)
            except ValueError:
                return None
        elif not isinstance(value, np.ndarray | np.generic | numbers.Number):
            return None
        arrays.append(np.asarray(value))
    alike = all(array.dtype.kind in "biufc" and array.ndim == arrays[0].ndim for array in arrays)
    return arrays if alike else None
