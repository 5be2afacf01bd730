"""Python values to Arrow and back.

pyarrow's own inference turns `True` into 1.0 beside a float and text into bytes beside bytes. Here each Python type
is converted apart, and the results meet under the rules of `schema.widen`.
"""

from __future__ import annotations

import datetime
import decimal
import functools
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import (
    SHAPE,
    VALUES,
    Path,
    batch_of,
    children_of,
    has_items,
    is_number,
    is_tensor,
    join_list,
    join_struct,
    numbers_of,
    offsets_of,
    split_list,
)
from streamshard.format.schema import BIG_INTEGER, MAX_DEPTH, cast, field_error, too_deep, widen, with_row
from streamshard.format.timestamps import is_dated, to_dates

_INFERRED = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
_PLAIN = (pa.int64(), pa.float64(), pa.bool_())


class JsonObject(dict[str, Any]):
    """A JSON object with the keys that were written. An absent key reads as None, as it does once it is stored."""

    def __missing__(self, key: str) -> None:
        return None

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __or__(self, other: Any) -> JsonObject:  # type: ignore[override]
        return JsonObject({**self, **other})

    def pop(self, key: str, default: Any = None) -> Any:
        return super().pop(key, default)

    def copy(self) -> JsonObject:
        return JsonObject(self)


class Pairs(list[Any]):
    """A map's keys and values as a list of tuples, which is stored as a map again."""

    key_type: pa.DataType = pa.string()  # An empty map has no key to tell it by.

    @classmethod
    def of(cls, pairs: Iterable[Any], key_type: pa.DataType) -> Pairs:
        made = cls(pairs)
        made.key_type = key_type
        return made


def is_torch_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def without_torch(value: Any) -> Any:
    """A tensor as a numpy array, in float32 if it is bfloat16, and any other value as it is."""
    if not is_torch_tensor(value):
        return value
    return (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy(force=True)


def from_samples(samples: Sequence[Mapping[str, Any]]) -> pa.Table:
    """A table of the samples. An `InputError` has the field and the row at fault."""

    def convert(count: int) -> pa.Array:
        return _from_mappings(samples[:count], (), 0)

    for row, sample in enumerate(samples):
        if type(sample) is not dict and not isinstance(sample, Mapping):
            raise InputError(f"a sample must be a dict of fields, not {type(sample).__name__}.", row=row)
    try:
        rows = convert(len(samples))
    except InputError as error:
        raise with_row(error, len(samples), convert) from None
    return pa.Table.from_batches([batch_of(rows)])


def from_values(values: Sequence[Any], path: Path, depth: int = 1) -> pa.Array:
    """One field's Python values as an Arrow array of a type that holds them all. Errors name the `path`."""
    if depth > MAX_DEPTH:
        raise too_deep(path)
    classes = set(map(type, values))
    if classes <= {type(None)}:
        return pa.nulls(len(values))
    if len(classes) == 1 and classes <= {bool, int, float, str, bytes, list, dict, JsonObject}:
        return _from_alike(values, path, depth)
    alike: dict[object, list[int]] = {}
    for position, value in enumerate(values):
        alike.setdefault(_likeness(value), []).append(position)
    arrays = [_from_alike([values[i] for i in positions], path, depth) for positions in alike.values()]
    if len(arrays) == 1:
        return arrays[0]
    kind = functools.reduce(lambda old, new: widen(old, new, path), (one.type for one in arrays))
    order = np.argsort(np.concatenate(list(alike.values())))
    return pa.concat_arrays([cast(one, kind, path) for one in arrays]).take(order)


def _likeness(value: Any) -> object:
    """A key that is equal for values that can be converted to Arrow together."""
    if hasattr(value, "dtype"):
        return type(value), value.dtype, getattr(value, "ndim", 0) == 1
    return dict if type(value) is JsonObject else type(value), getattr(value, "tzinfo", None) is None


def _from_alike(values: Sequence[Any], path: Path, depth: int) -> pa.Array:
    """An Arrow array of values that all have one `_likeness`."""
    first = values[0]
    if first is None:
        return pa.nulls(len(values))
    if isinstance(first, np.ndarray | complex | np.complexfloating) or is_torch_tensor(first):
        return _from_arrays(values, path, depth)
    if isinstance(first, Mapping):
        return _from_mappings(values, path, depth)
    if isinstance(first, Pairs):
        return _from_pairs(values, path, depth)
    if isinstance(first, list | tuple | range):
        items = from_values(list(itertools.chain.from_iterable(values)), path, depth + 1)
        return join_list(np.fromiter(map(len, values), np.int64, len(values)), items)
    try:
        return _from_scalars(values, path)
    except UnicodeEncodeError:
        raise field_error(path, "holds half of a surrogate pair, which is not valid Unicode.") from None
    except (pa.ArrowException, OverflowError) as error:
        raise field_error(path, f"cannot be stored: {error}.") from None


def _from_scalars(values: Sequence[Any], path: Path) -> pa.Array:
    first = values[0]
    if isinstance(first, str):
        return pa.array(values, pa.string())
    if isinstance(first, bytes | bytearray | memoryview):
        return pa.array(values, pa.binary())
    if isinstance(first, np.generic):
        return pa.array(np.array(values))
    if isinstance(first, bool | float):
        return pa.array(values, pa.bool_() if isinstance(first, bool) else pa.float64())
    if isinstance(first, int):
        try:
            return pa.array(values, pa.int64())
        except (OverflowError, pa.ArrowInvalid):
            if max(map(abs, values)) >= 10**38:
                raise field_error(path, "holds an integer of more than 38 digits. Store it as text.") from None
            return pa.array(map(decimal.Decimal, values), BIG_INTEGER)
    if isinstance(first, _INFERRED):
        return pa.array(values, pa.timestamp("us", "UTC") if getattr(first, "tzinfo", None) else None)
    raise field_error(path, f"is a {type(first).__name__}, which cannot be stored. Turn it into an array or bytes.")


def _from_mappings(values: Sequence[Mapping[str, Any]], path: Path, depth: int) -> pa.Array:
    """Dicts as a struct array with every key that any of them has."""
    children = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(values)):
        if not isinstance(name, str) or name.encode(errors="ignore").decode() != name:
            raise field_error((*path, ascii(name)), "is a key that is not valid text. Field names must be strings.")
        children[name] = from_values([value.get(name) for value in values], (*path, name), depth + 1)
    return join_struct(children, len(values))


def _from_pairs(values: Sequence[Pairs], path: Path, depth: int) -> pa.Array:
    """Lists of keys and values as an Arrow map array."""
    pairs = list(itertools.chain.from_iterable(values))
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 and pair[0] is not None for pair in pairs):
        raise field_error(path, "is a map, so each of its items must be a key that is not None, and a value.")
    keys = from_values([key for key, _ in pairs], path, depth + 1) if pairs else pa.array([], values[0].key_type)
    items = from_values([item for _, item in pairs], path, depth + 1)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    return join_list(lengths, join_struct({"key": keys, "value": items}, len(pairs)), as_map=True)


def _from_arrays(values: Sequence[Any], path: Path, depth: int) -> pa.Array:
    """numpy arrays or torch tensors of one dtype as stored tensors, or as lists if top-level and of one axis."""
    name = VALUES
    if is_torch_tensor(values[0]):
        torch = sys.modules["torch"]
        if values[0].dtype == torch.bfloat16:
            name = "_bfloat16"
            values = [value.detach().view(torch.uint16) for value in values]
        try:
            values = [value.numpy(force=True) for value in values]
        except TypeError as error:
            raise field_error(path, f"cannot be stored: {error}") from None
    arrays = [np.asanyarray(value) for value in values]
    dtype = arrays[0].dtype.newbyteorder("=")
    if dtype.kind in "OSU" or isinstance(arrays[0], np.ma.MaskedArray):
        return from_values([array.tolist() for array in arrays], path, depth)
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise field_error(path, f"is an array of {dtype}, which cannot be stored. Cast it to a numeric type.")
    flat = np.concatenate([np.asarray(array).ravel() for array in arrays], dtype=dtype)
    sizes = np.array([array.size for array in arrays], np.int64)
    if dtype.kind == "c":
        name = f"_{dtype}"
        flat = flat.view(flat.real.dtype)
        sizes = 2 * sizes
    lists = join_list(sizes, pa.array(flat))
    # Nested lists come back as Python lists, so an array in a dict needs its shape to come back as an array.
    if depth == 1 and name == VALUES and arrays[0].ndim == 1:
        return lists
    shapes = pa.array([array.shape for array in arrays], pa.list_(pa.int64()))
    return join_struct({SHAPE: shapes, name: lists}, len(arrays))


def tensor_items(items: pa.Array, name: str) -> NDArray[Any]:
    """A tensor's flat values as numpy, which has no bfloat16 and so gets those as float32."""
    is_plain = is_number(items.type) and not items.null_count
    flat: NDArray[Any] = numbers_of(items) if is_plain else items.to_numpy(zero_copy_only=False)
    if name == "_bfloat16":
        return (flat.astype(np.uint32) << 16).view(np.float32)
    return flat if name == VALUES else flat.view(name[1:])


def as_bfloat16(values: NDArray[Any]) -> Any:
    """A numpy array as a torch tensor of bfloat16."""
    import torch

    return torch.from_numpy(values).to(torch.bfloat16)


def to_values(array: pa.Array) -> list[Any]:
    """Python values: numbers of Python's own widths as Python numbers, and others as numpy, to keep their dtype."""
    kind = array.type
    values: list[Any]
    if is_tensor(kind):
        values = _to_tensors(array)
    elif pa.types.is_struct(kind):
        columns = {name: to_values(child) for name, child in children_of(array).items()}
        rows = zip(*columns.values(), strict=True) if columns else [()] * len(array)
        values = [dict(zip(columns, row, strict=True)) for row in rows]
    elif has_items(kind):
        values = _to_lists(array)
    elif is_number(kind) and kind not in _PLAIN:
        return _with_nulls(numbers_of(_without_nulls(array)), array)
    elif kind == BIG_INTEGER:
        return [None if value is None else int(value) for value in array.to_pylist()]
    else:
        return _to_scalars(array)
    if array.null_count:
        return [value if valid else None for value, valid in zip(values, array.is_valid().to_pylist(), strict=True)]
    return values


def _without_nulls(array: pa.Array) -> pa.Array:
    return array.drop_null() if array.null_count else array


def _with_nulls(values: Iterable[Any], array: pa.Array) -> list[Any]:
    """A value for each of the array's that is present, with None between them for each null."""
    if not array.null_count:
        return list(values)
    present = iter(values)
    return [next(present) if valid else None for valid in array.is_valid().to_pylist()]


def _to_scalars(array: pa.Array) -> list[Any]:
    """Values that are not nested as Python objects. Times that `datetime` cannot hold become numpy's."""
    try:
        if is_dated(array.type):
            return _with_nulls(to_dates(_without_nulls(array)), array)
        return list(array.to_pylist())
    except (ValueError, OverflowError):
        # Python's datetime has no nanoseconds and no year past 9999.
        raw = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32()).to_pylist()
        unit: Any = getattr(array.type, "unit", "D" if array.type.bit_width == 32 else "ms")
        moment: Any = np.datetime64 if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type) else None
        return [None if value is None else (moment or np.timedelta64)(value, unit) for value in raw]


def _to_lists(array: pa.Array) -> list[Any]:
    """Each list as a Python list or, to keep the dtype of its numbers, a numpy array. A map becomes `Pairs`."""
    lengths, items = split_list(array)
    spans = itertools.pairwise(offsets_of(lengths).tolist())
    if is_number(items.type) and items.type not in _PLAIN and not items.null_count:
        numbers = numbers_of(items)
        return [numbers[start:end].copy() for start, end in spans]
    flat = to_values(items)
    if not pa.types.is_map(array.type):
        return [flat[start:end] for start, end in spans]
    pairs = [(entry["key"], entry["value"]) for entry in flat]
    key_type = array.type.key_type
    return [Pairs.of(pairs[start:end], key_type) for start, end in spans]


def _to_tensors(array: pa.Array) -> list[Any]:
    """Stored tensors as numpy arrays, or as torch tensors if they are bfloat16."""
    shapes, lists = array.flatten()
    name = array.type[1].name
    flat = tensor_items(split_list(lists)[1], name)
    values = []
    start = 0
    for shape in shapes.to_pylist():
        end = start if shape is None else start + int(np.prod(shape))
        value = flat[start:end].reshape(-1 if shape is None else shape).copy()
        values.append(as_bfloat16(value) if name == "_bfloat16" else value)
        start = end
    return values
