"""The transform that scales numeric fields by a dataset's statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.batching.jagged import is_jagged
from streamshard.batching.keys import LENGTHS, OFFSETS, SHAPES, VALID
from streamshard.errors import SettingsError
from streamshard.format.moments import Floats, Stats
from streamshard.format.values import is_torch_tensor, without_torch
from streamshard.transforms.arrays import Array, array_at, like
from streamshard.transforms.other_keys import STORED_FIELDS
from streamshard.transforms.tokens import is_packed


def normalize(stats: Mapping[str, Stats], *fields: str) -> Normalize:
    """Gives each feature of these fields zero mean and unit variance, by `source.stats`. A constant feature gives 0.

    It takes a batch or a sample. Floats keep their dtype, integers become float32, and padding and nulls stay put.
    Outside a Dataset, give a single sample with windows as numpy, since its tensors can look like a batch with nulls.

    Args:
        stats: The statistics of the training data, `source.stats`.
        *fields: The names of the fields to change.

    Example:
        ss.Dataset(source, batch_size=256, transform=ss.transforms.normalize(source.stats, "features"))
    """
    # Only the fields that are named are looked up, since a view measures them on demand.
    named = [name for name in fields if isinstance(name, str)]
    if not isinstance(stats, Mapping) or not all(isinstance(stats[name], Stats) for name in named if name in stats):
        raise SettingsError('normalize takes source.stats first, and then the fields: normalize(source.stats, "x").')
    known = ", ".join(map(str, stats)) or "no field"
    if not fields:
        raise SettingsError(f"normalize needs the names of the fields to change. There are statistics for: {known}.")
    scales = {}
    for name in fields:
        if not isinstance(name, str) or name not in stats:
            raise SettingsError(f"normalize has no statistics for {name!r}. There are statistics for: {known}.")
        own = stats[name]
        if not own.count.any():
            raise SettingsError(f"normalize cannot scale {name!r}: it has no value in the samples of these statistics.")
        std = own.std
        scales[name] = np.array(own.mean), np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    return Normalize(scales)


@dataclass(frozen=True, eq=False)
class Normalize:
    """The transform that `normalize` returns."""

    scales: Mapping[str, tuple[Floats, Floats]]  # Each field's mean, and the factor that follows its subtraction.

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {**batch, **{name: self._field(batch, name) for name in self.scales}}

    def _field(self, batch: Mapping[str, Any], name: str) -> Any:
        """One field of a batch or a sample, normalized, with its padding and nulls left as they are."""
        if name not in batch:
            advice = f' A nested field needs source.select("{name}", ...).' if "." in name else ""
            raise SettingsError(f'normalize needs the field "{name}", but was given: {", ".join(batch)}.{advice}')
        value = batch[name]
        if value is None:
            return None
        array = _numbers(without_torch(value), name)
        scaled = self._scale(self._by_sample(batch, name, array), name).reshape(array.shape)
        scaled = scaled.astype(array.dtype if array.dtype.kind == "f" else np.float32)
        for real in _real_parts(batch, name, array):
            np.copyto(scaled, array, "unsafe", where=~real.reshape(*real.shape, *[1] * (array.ndim - real.ndim)))
        if not is_torch_tensor(value):
            return scaled if isinstance(value, np.ndarray) else scaled[()]
        tensor = like(value, {name: scaled})[name]
        return tensor.to(value.dtype) if value.is_floating_point() else tensor

    def _by_sample(self, batch: Mapping[str, Any], name: str, array: Array) -> Array:
        """The array, with a row for each sample if it is jagged and the statistics are for whole samples."""
        shape = self.scales[name][0].shape
        if array.size and len(shape) == array.ndim and shape[1:] == array.shape[1:] and is_jagged(batch, name):
            lengths = np.diff(without_torch(batch[name + OFFSETS]))
            return array.reshape(-1, *shape) if np.isin(lengths, (0, shape[0])).all() else array
        return array

    def _scale(self, array: NDArray[Any], name: str) -> Floats:
        """Subtracts the field's mean and multiplies by its factor.

        This is done in float64, since float32 would lose the spread of large values such as timestamps.
        """
        mean, factor = self.scales[name]
        if not array.size:
            return array.astype(np.float64)
        if mean.ndim and array.shape[-mean.ndim :] != mean.shape:
            raise SettingsError(
                f'The statistics of "{name}" are for features of shape {list(mean.shape)}, but its shape here is '
                f"{list(array.shape)}. Normalize before any transform that reshapes it."
            )
        return np.asarray((array - mean) * factor)


def _numbers(value: Any, name: str) -> NDArray[Any]:
    """A field's value as an array. Raises unless it holds real numbers."""
    with contextlib.suppress(ValueError):  # Lists of unequal length.
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    raise SettingsError(f'normalize needs "{name}" as a number or an array, not as this {type(value).__name__}.')


def _is_window(batch: Mapping[str, Any], name: str, invalid_rows: Array) -> bool:
    """Whether a field's `_valid` marks the rows that one sample's window repeats, and not the nulls of a batch.

    The two have the same shapes. Outside a Dataset, only a tensor is a batch, and its nulls all hold one pad.
    """
    if (stored := STORED_FIELDS.get()) is not None:
        return name + VALID in stored
    return not is_torch_tensor(batch[name]) or len(np.unique(invalid_rows)) > 1


def _real_parts(batch: Mapping[str, Any], name: str, value: Array) -> Iterator[Array]:
    """Masks over a batched field's leading axes, false on nulls and on padding."""
    lead = 1  # The axes that count samples.
    if is_packed(batch):
        segments = without_torch(batch["segment_ids"])
        if value.shape[:2] == segments.shape:
            yield segments > 0
            return
        lead = 2
        yield np.arange(value.shape[1]) < segments.max(1, keepdims=True)
    valid, lengths, shapes = (array_at(batch, name + suffix) for suffix in (VALID, LENGTHS, SHAPES))
    if valid is not None and is_jagged(batch, name) and batch[name + OFFSETS].shape[0] - 1 == valid.size:
        return  # A null has no values there.
    has_flags = valid is not None and valid.dtype == bool and valid.shape == value.shape[:lead]
    if valid is not None and has_flags and (lead > 1 or not _is_window(batch, name, value[~valid])):
        yield valid
    if lengths is not None and value.ndim > lead and lengths.shape == value.shape[:lead]:
        for axis, sizes in enumerate([lengths] if shapes is None else np.moveaxis(shapes, -1, 0), 1):
            yield np.arange(value.shape[lead + axis - 1]) < sizes.reshape(*sizes.shape, *[1] * axis)
