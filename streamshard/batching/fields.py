"""How each field of a dataset is delivered. This depends on the whole dataset, never on a batch."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.batching.images import varying_channel_axis
from streamshard.batching.keys import suffixes_of
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import VALUES, Path, find, is_number, is_record, is_tensor, numpy_type, type_at
from streamshard.format.numbers import innermost
from streamshard.format.summary import FieldSummary, Summary, merge, stacks
from streamshard.order.geometry import LARGE_SAMPLE

IGNORED = -100  # The label that torch's losses leave out.
TOKEN_FIELDS = ("tokens", "input_ids")  # The usual names.
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # Ours, and those of Hugging Face's libraries.
_MASKS = (*LOSS_MASKS, "attention_mask")
_LARGE_ARRAY = 64 << 10  # Bytes. Below this, a numpy call for each sample costs more than a second copy.
_MOST_OF_A_SAMPLE = 0.8  # The rest of the block stays in memory too, beside the copies of its other fields.
_WHOLE_IN_FLOAT32 = 2**24  # Past this, float32 lacks some whole numbers.
_LEAST_IN_FLOAT32 = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Field:
    """A field with a `dtype` is delivered as an array, and any other as Python objects."""

    name: str
    path: Path
    type: pa.DataType
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | None, ...] = ()  # None for an axis whose size varies.
    nullable: bool = False
    parsed: bool = False  # Its floats all came from text, and float32 keeps their whole units.
    large: bool = False  # It stays in its blocks: it holds the bytes of large samples, or an array that is most of one.
    narrow: np.dtype[Any] | None = None  # For a top-level field of single numbers, a type that should hold them all.
    mixed_channels: bool = False  # It holds images, and they differ in their channels.
    window_of: Field | None = None  # For a window and its `_valid`, the field as one sample has it...
    offsets: tuple[int, ...] = ()  # ...and where its neighbours lie.

    @property
    def ragged(self) -> bool:
        return None in self.shape

    @property
    def unpadded_dtype(self) -> np.dtype[Any] | None:
        """The type of its own values, before a pad has widened it."""
        return self.dtype

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The endings of the keys that describe its array in a batch."""
        return suffixes_of([size is None for size in self.shape], self.nullable)

    @property
    def bfloat16(self) -> bool:
        if self.window_of:
            return self.name == self.window_of.name and self.window_of.bfloat16
        return is_tensor(self.type) and self.type[1].name == "_bfloat16"


class Fields(tuple[Field, ...]):
    """A source's fields. They go with every step that is sent to another process, so each side converts them once."""

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps(tuple(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._pickled,)


@functools.lru_cache(16)
def _unpickled(pickled: bytes) -> Fields:
    return Fields(pickle.loads(pickled))


def joint_summary(summaries: Sequence[Summary], names: Sequence[str] | None) -> Summary:
    """One summary for all the datasets of a mix, which need to agree only in the named fields."""
    if len(summaries) == 1:
        return summaries[0]
    try:
        return functools.reduce(merge, (_only(one, names or ()) for one in summaries))
    except InputError as error:
        raise SettingsError(f"The schemas of the sources in this mix disagree: {error}") from None


def _only(summary: Summary, names: Sequence[str]) -> Summary:
    """The summary with only the named fields, which may be nested."""
    paths = {find(summary.type, name) for name in names}

    def wanted(path: Path) -> bool:
        """Whether a path is that of a named field, lies inside one or leads to one."""
        return any(path[: len(other)] == other[: len(path)] for other in paths if other)

    def pruned(kind: pa.DataType, path: Path) -> pa.DataType:
        """The type at this path without the fields that are not wanted."""
        if pa.types.is_list(kind):
            return pa.list_(pruned(kind.value_type, path))
        if not is_record(kind):
            return kind
        return pa.struct([(f.name, pruned(f.type, (*path, f.name))) for f in kind if wanted((*path, f.name))])

    fields = {path: one for path, one in summary.fields.items() if wanted(path)}
    return replace(summary, type=pruned(summary.type, ()), fields=fields)


def describe_fields(summary: Summary, sample_bytes: int, names: Sequence[str] | None = None) -> tuple[Field, ...]:
    """How each named field, or else every one, is delivered. `sample_bytes` is the size of a usual sample."""
    every = [field.name for field in summary.type]
    wanted = every if names is None else dict.fromkeys(names)
    fields = []
    for name in wanted:
        path = find(summary.type, name) if isinstance(name, str) else None
        if path is None:
            raise SettingsError(f"There is no field {name!r}. The fields are: {', '.join(every)}.")
        field = _describe(name, path, summary)
        fields.append(replace(field, large=_is_large(field, summary, sample_bytes)))
    return Fields(fields)


def _is_large(field: Field, summary: Summary, sample_bytes: int) -> bool:
    """Whether a field stays in its blocks: it is the bytes of large samples, or an array that is most of one."""
    if field.dtype is None or field.ragged or field.nullable or sample_bytes < _LARGE_ARRAY:
        return sample_bytes >= LARGE_SAMPLE and field.type == pa.binary()
    size = math.prod(filter(None, field.shape)) * _narrow(field.dtype, summary.fields[field.path]).itemsize
    return size >= _MOST_OF_A_SAMPLE * sample_bytes


def _describe(name: str, path: Path, summary: Summary) -> Field:
    """How one field is delivered: as an array, with its dtype and shape, or else as Python objects."""
    kind = type_at(summary.type, path)
    known = summary.fields.get(path)
    if known is None or not stacks(kind, known):
        return Field(name, path, kind)
    dtype = numpy_type(innermost(kind))
    if is_tensor(kind) and kind[1].name != VALUES:
        dtype = np.dtype(np.float32 if kind[1].name == "_bfloat16" else kind[1].name[1:])
    shape = tuple(low if low == high else None for low, high in zip(known.smallest, known.largest, strict=True))
    bounds = (known.stats.min.min(), known.stats.max.max()) if known.stats and dtype.itemsize == 8 else (0, 0)
    magnitude = max(-bounds[0], bounds[1])
    fits_float32 = magnitude <= _WHOLE_IN_FLOAT32 and not any(0 < abs(one) < _LEAST_IN_FLOAT32 for one in bounds)
    parsed = dtype == np.float64 and not known.binary_floats and bool(fits_float32)
    if dtype == np.uint64 and is_labels(name) and magnitude < 2**63:
        dtype = np.dtype(np.int64)  # No other type holds both these and the ignored label.
    narrow = _narrow(dtype, known) if len(path) == 1 and is_number(kind) else None
    nullable = known.present < summary.samples
    mixed_channels = dtype.kind != "b" and varying_channel_axis(known.smallest, known.largest) is not None
    return Field(name, path, kind, dtype, shape, nullable, parsed, narrow=narrow, mixed_channels=mixed_channels)


def is_mask(name: object) -> bool:
    """Whether a field of this name says which tokens count, such as "loss_mask" or "attention_mask"."""
    return isinstance(name, str) and name.endswith(_MASKS)


def is_labels(name: object) -> bool:
    """Whether a field of this name holds a model's targets, such as "labels" or "chosen_labels"."""
    return isinstance(name, str) and (name == "labels" or name.endswith(("_labels", ".labels")))


def _narrow(dtype: np.dtype[Any], known: FieldSummary) -> np.dtype[Any]:
    """The smallest integer type that holds the field's known range, or else `dtype` itself."""
    bounds = (known.stats.min.min(), known.stats.max.max()) if known.stats and dtype.kind in "iu" else (math.nan,)
    narrow = np.result_type(*(np.min_scalar_type(int(one)) if abs(one) < 2**32 else dtype for one in bounds))
    return narrow if np.can_cast(narrow, dtype) else dtype


@functools.lru_cache(256)
def batch_dtype(dtype: np.dtype[Any], parsed: bool, pad: float) -> np.dtype[Any]:
    """A field's dtype in a batch. torch can do little with uint16 and uint32, and a pad such as -100 must fit."""
    if dtype.kind in "fc":
        return np.dtype(np.float32) if parsed and dtype == np.float64 else dtype
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    widest = np.iinfo(np.uint64 if dtype == np.uint64 else np.int64)
    if not (widest.min <= pad <= widest.max and float(pad).is_integer()):
        raise SettingsError(f"pad={pad} does not fit a field of {dtype}. Give pad as a dict, with a value by field.")
    return np.dtype(np.int64) if dtype in (np.uint16, np.uint32) or not low <= pad <= high else dtype
