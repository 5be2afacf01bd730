"""Logical types: which Arrow types are stored, how two of them widen to one, and casts that lose nothing."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamshard.errors import InputError
from streamshard.format.nested import (
    SHAPE,
    VALUES,
    Path,
    children_of,
    has_items,
    is_record,
    is_tensor,
    item_type,
    join_list,
    join_struct,
    map_leaves,
    null_mask,
    numpy_type,
    split_list,
)

MAX_DEPTH = 48  # Arrow's IPC reader stops at 64 levels.
BIG_INTEGER = pa.decimal128(38, 0)
_UNITS = ("s", "ms", "us", "ns")
_NARROW = (np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32)
_LISTS = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view)
_BYTES = (types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view)


class TypeConflict(InputError):
    """Values that are fine by themselves, but cannot share a field."""

    types: tuple[pa.DataType, ...] = ()  # the two that differ, unless the fault lies in particular values


def field_error(path: Path, problem: str, kind: type[InputError] = InputError) -> InputError:
    """An error of class `kind` whose message is the field's dotted name and then the `problem`."""
    name = ".".join(path)
    return kind(f'"{name}" {problem}', field=name)


def too_deep(path: Path) -> InputError:
    """The error for a field that is nested more than `MAX_DEPTH` levels deep."""
    return field_error(path[:1], f"is nested more than {MAX_DEPTH} levels deep.")


def with_row(error: InputError, rows: int, attempt: Callable[[int], object]) -> InputError:
    """The error of the first row at fault, given that `attempt(n)` tries the first n rows and fails for all of them."""
    errors = {rows: error}

    def fails(count: int) -> bool:
        """Whether the first `count` rows raise an error, which is then kept."""
        try:
            attempt(count)
        except InputError as found:
            errors[count] = found
        return count in errors

    row = bisect.bisect_left(range(1, rows), True, key=fails)
    first = errors.get(row + 1, error)
    first.row = row
    return first


def canonical(array: pa.Array, path: Path = (), depth: int = 0) -> pa.Array:
    """The same values with one Arrow type for each kind of value: no large, view, dictionary or extension types."""
    kind = array.type
    if depth > MAX_DEPTH:
        raise too_deep(path)
    if isinstance(kind, pa.FixedShapeTensorType) and len(array) and not array.null_count:
        values = np.ascontiguousarray(array.to_numpy_ndarray())
        shapes = np.tile(values.shape[1:], len(array))
        children = {SHAPE: pa.array(shapes), VALUES: pa.array(values.ravel())}
        lists = {name: join_list(np.full(len(array), len(v) // len(array)), v) for name, v in children.items()}
        return join_struct(lists, len(array))
    if isinstance(kind, pa.BaseExtensionType):
        return canonical(array.storage, path, depth)
    if types.is_dictionary(kind):
        # The values come first, since Arrow cannot pick rows out of views, which Polars writes.
        return canonical(array.dictionary, path, depth).take(array.indices)
    if types.is_run_end_encoded(kind):
        positions = np.searchsorted(array.run_ends.to_numpy(), array.offset + np.arange(len(array)), "right")
        return canonical(array.values, path, depth).take(positions)
    if types.is_map(kind) or any(test(kind) for test in _LISTS):
        lengths, items = split_list(array)
        return join_list(lengths, canonical(items, path, depth + 1), null_mask(array), as_map=types.is_map(kind))
    if types.is_struct(kind):
        children = children_of(array)
        if len(children) < kind.num_fields:
            twice = next(name for name in children if len(kind.get_all_field_indices(name)) > 1)
            raise field_error((*path, twice), "is the name of two fields. Rename one.")
        children = {name: canonical(child, (*path, name), depth + 1) for name, child in children.items()}
        return join_struct(children, len(array), null_mask(array))
    if types.is_large_string(kind) or types.is_string_view(kind):
        return array.cast(pa.string())
    if any(test(kind) for test in _BYTES):
        return array.cast(pa.binary())
    if types.is_union(kind):
        raise field_error(path, "is an Arrow union, which cannot be stored. Cast it to one type, or drop it.")
    return array


def describe(kind: pa.DataType) -> str:
    """A type in the words of an error message."""
    if is_tensor(kind):
        return "arrays" if kind[1].name == VALUES else f"{kind[1].name[1:]} arrays"
    for test, words in (
        (types.is_boolean, "booleans"),
        (types.is_integer, "integers"),
        (BIG_INTEGER.equals, "integers beyond 64 bits"),
        (types.is_floating, "floats"),
        (types.is_string, "text"),
        (types.is_binary, "bytes"),
        (types.is_list, "lists"),
        (types.is_struct, "objects"),
    ):
        if test(kind):
            return words
    return f"{kind} values"


def widen(old: pa.DataType, new: pa.DataType, path: Path = ()) -> pa.DataType:
    """The narrowest type that holds the values of both."""
    if old == new or types.is_null(new):
        return old
    if types.is_null(old):
        return new
    if is_record(old) and is_record(new):
        fields = {field.name: field.type for field in old}
        for field in new:
            fields[field.name] = widen(fields.get(field.name, pa.null()), field.type, (*path, field.name))
        return pa.struct(fields.items())
    if types.is_list(old) and types.is_list(new):
        return pa.list_(widen(old.value_type, new.value_type, path))
    if types.is_map(old) and types.is_map(new):
        return pa.map_(widen(old.key_type, new.key_type, path), widen(old.item_type, new.item_type, path))
    if (first := _tensor_values(old)) and (second := _tensor_values(new)) and first.name == second.name:
        return pa.struct([(SHAPE, pa.list_(pa.int64())), (first.name, widen(first.type, second.type, path))])
    if wider := _widen_numbers(old, new) or widen_times(old, new):
        return wider
    name = ".".join(path)
    conflict = TypeConflict(f'"{name}" holds {describe(new)}, but earlier samples hold {describe(old)}.', field=name)
    conflict.types = old, new
    raise conflict


def _tensor_values(kind: pa.DataType) -> pa.Field | None:
    """The field of a tensor's values, with a flat list counted as a tensor. None for any other type."""
    if is_tensor(kind):
        return kind[1]
    return pa.field(VALUES, kind) if types.is_list(kind) and not types.is_nested(kind.value_type) else None


def _widen_numbers(old: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """The narrowest type that holds two types of numbers, or None if there is none."""
    pair = (old, new)
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in pair):
        dtype = np.promote_types(*(numpy_type(kind) for kind in pair))
        # numpy would put uint64 and a signed type in a float.
        return BIG_INTEGER if dtype.kind == "f" and all(map(types.is_integer, pair)) else pa.from_numpy_dtype(dtype)
    if all(types.is_integer(kind) or types.is_decimal(kind) for kind in pair):
        digits = [(20, 0) if types.is_integer(kind) else (kind.precision - kind.scale, kind.scale) for kind in pair]
        whole, scale = map(max, zip(*digits, strict=True))
        if whole + scale <= 76:
            decimal = pa.decimal128 if whole + scale <= 38 else pa.decimal256
            return decimal(whole + scale, scale)
    return None


def widen_times(old: pa.DataType, new: pa.DataType) -> pa.DataType | None:
    """The finer unit of two timestamps, durations, times of day or dates. Instants in two zones meet in UTC."""
    pair = (old, new)
    if all(map(types.is_date, pair)):
        return old if old == new else pa.date64()
    if not any(all(map(test, pair)) for test in (types.is_timestamp, types.is_duration, types.is_time)):
        return None
    finer = max(pair, key=lambda kind: _UNITS.index(kind.unit))
    if not types.is_timestamp(finer) or old.tz == new.tz:
        return finer
    return pa.timestamp(finer.unit, "UTC") if old.tz and new.tz else None


def units_too_fine(leaf: pa.Array) -> Sequence[str]:
    """The units in which 64 bits cannot hold all of these timestamps or durations."""
    if not (types.is_timestamp(leaf.type) or types.is_duration(leaf.type)):
        return ()
    largest = max(abs(bound.as_py() or 0) for bound in pc.min_max(leaf.view(pa.int64())).values())
    finer = _UNITS[_UNITS.index(leaf.type.unit) + 1 :]
    return [unit for power, unit in enumerate(finer, 1) if largest * 1000**power >= 2**63]


def concat(arrays: Sequence[pa.Array]) -> pa.Array:
    """The arrays end to end, in the narrowest type that holds them all."""
    if len(arrays) == 1:
        return arrays[0]
    kind = functools.reduce(widen, (array.type for array in arrays), pa.null())
    return pa.concat_arrays([cast(array, kind) for array in arrays] or [pa.nulls(0)])


def cast(array: pa.Array, kind: pa.DataType, path: Path = ()) -> pa.Array:
    """The array in a type that `widen` gave for it, with absent fields null."""
    if array.type == kind:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if has_items(kind):
        lengths, items = split_list(array)
        return join_list(lengths, cast(items, item_type(kind), path), null_mask(array), as_map=types.is_map(kind))
    if is_tensor(kind) and types.is_list(array.type):
        shapes = join_list(np.ones(len(array), np.int64), pa.array(split_list(array)[0]))
        array = join_struct({SHAPE: shapes, VALUES: array}, len(array), null_mask(array))
    if types.is_struct(kind):
        have = children_of(array)
        children = {
            field.name: cast(have[field.name], field.type, path if is_tensor(kind) else (*path, field.name))
            if field.name in have
            else pa.nulls(len(array), field.type)
            for field in kind
        }
        return join_struct(children, len(array), null_mask(array))
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        raise (out_of_range(path, kind) if types.is_temporal(kind) else loses_digits(path)) from None


def loses_digits(path: Path) -> InputError:
    """The error for a field that mixes floats with integers too large for a float."""
    return field_error(path, "mixes floats with integers beyond 2^53, which would lose digits as floats.", TypeConflict)


def out_of_range(path: Path, kind: pa.DataType) -> InputError:
    """The error for a field with times that do not fit the finer unit of `kind`."""
    problem = f"mixes {kind} values with times that are too far off for that unit. Write all files in the coarser one."
    return field_error(path, problem, TypeConflict)


def narrow(array: pa.Array) -> pa.Array:
    """Every integer in the smallest type that holds it: small integers decompress several times faster."""
    return map_leaves(array, _narrow_leaf)


def _narrow_leaf(array: pa.Array) -> pa.Array:
    if not types.is_integer(array.type):
        return array
    low, high = (bound.as_py() or 0 for bound in pc.min_max(array).values())
    for dtype in _NARROW:
        limits = np.iinfo(dtype)
        if limits.bits < array.type.bit_width and limits.min <= low and high <= limits.max:
            return array.cast(pa.from_numpy_dtype(dtype), safe=False)
    return array
