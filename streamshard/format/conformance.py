"""Whether a block is what the manifest and the index say. A checksum shows only that it is what its writer wrote."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from streamshard.errors import CorruptDataError, InputError
from streamshard.format import indexing
from streamshard.format.block_schema import NUMBERS, OTHER
from streamshard.format.nested import (
    VALUES,
    Ints,
    children_of,
    find,
    has_items,
    is_number,
    is_tensor,
    item_type,
    numpy_type,
    offsets_of,
    pick,
    split_list,
    type_at,
)
from streamshard.format.numbers import Numbers
from streamshard.format.schema import MAX_DEPTH, widen_times

MAX_AXES = 64  # numpy's limit.
_OTHER_TYPES = "the block's types are not those that the manifest gives"
_OTHER_LEAVES = (types.is_null, types.is_string, types.is_binary, types.is_decimal, types.is_temporal)
_COMPONENT_TYPES = {"_bfloat16": pa.uint16(), "_complex64": pa.float32(), "_complex128": pa.float64()}


def is_storable(kind: pa.DataType) -> bool:
    """Whether the format has this type."""
    try:
        return _is_storable(kind, 0)
    except UnicodeDecodeError:
        return False


def _is_storable(kind: pa.DataType, depth: int) -> bool:
    if depth > MAX_DEPTH + 2:
        return False
    if has_items(kind):
        return _is_storable(item_type(kind), depth + types.is_list(kind))
    if types.is_struct(kind):
        distinct = len({field.name for field in kind}) == kind.num_fields
        is_complete = not is_tensor(kind) or _is_valid_tensor(kind)
        return distinct and is_complete and all(_is_storable(field.type, depth + 1) for field in kind)
    return is_number(kind) or any(test(kind) for test in _OTHER_LEAVES)


def _is_valid_tensor(kind: pa.DataType) -> bool:
    """Whether a tensor's struct has a list of integers as its shape, and a flat list of fitting values."""
    shape, values = kind
    if not (types.is_list(shape.type) and types.is_integer(shape.type.value_type) and types.is_list(values.type)):
        return False
    items = values.type.value_type
    return not types.is_nested(items) if values.name == VALUES else _stands_for(items, _COMPONENT_TYPES[values.name])


def _stands_for(own: pa.DataType, logical: pa.DataType) -> bool:
    """Whether a block may store values of the dataset's `logical` type in its `own`, which may be narrower."""
    if own == logical or types.is_null(own):
        return True
    if is_tensor(logical) and types.is_list(own):
        return logical[1].name == VALUES and _stands_for(own, logical[1].type)
    if types.is_struct(own) and types.is_struct(logical) and is_tensor(own) == is_tensor(logical):
        known = {field.name: field.type for field in logical}
        return all(field.name in known and _stands_for(field.type, known[field.name]) for field in own)
    if has_items(own) and own.id == logical.id:
        return _stands_for(item_type(own), item_type(logical))
    if types.is_integer(own) and (types.is_floating(logical) or types.is_decimal(logical)):
        return True
    if types.is_decimal(own) and types.is_decimal(logical):
        return bool(own.scale <= logical.scale and own.precision - own.scale <= logical.precision - logical.scale)
    if types.is_temporal(own):
        return bool(widen_times(own, logical) == logical)
    alike = any(test(own) and test(logical) for test in (types.is_integer, types.is_floating))
    return alike and np.can_cast(numpy_type(own), numpy_type(logical))


@functools.cache
def codes_for(dtype: np.dtype[Any]) -> NDArray[np.bool_]:
    """For each code of a `BlockSchema`, whether it can stand for numbers of this type."""
    allowed = np.zeros(OTHER + 1, bool)
    logical = pa.from_numpy_dtype(dtype)
    allowed[: len(NUMBERS)] = [_stands_for(pa.from_numpy_dtype(own), logical) for own in NUMBERS]
    return allowed


class Types:
    """Checks blocks against one logical type. Blocks mostly share their own types, so the verdicts are kept."""

    def __init__(self, logical: pa.DataType) -> None:
        self._logical = logical
        self._passed: list[tuple[pa.DataType, bool]] = []
        self._passed_names: Collection[str] = ()

    def check_names(self, names: Collection[str]) -> None:
        """Raises `CorruptDataError` if a block has a top-level field that the logical type lacks."""
        if names is not self._passed_names and any(self._logical.get_field_index(name) < 0 for name in names):
            raise CorruptDataError(_OTHER_TYPES)
        self._passed_names = names

    def check(self, rows: pa.Array) -> None:
        """Raises `CorruptDataError` unless the samples fit the logical type, and their tensors their shapes."""
        own = rows.type
        tensors = next((tensors for kind, tensors in self._passed if kind.equals(own)), None)
        if tensors is None:
            if not is_storable(own) or not _stands_for(own, self._logical):
                raise CorruptDataError(_OTHER_TYPES)
            tensors = _has_tensors(own)
            self._passed = [(own, tensors), *self._passed[:15]]
        if tensors:
            _check_tensors(rows)


def _has_tensors(kind: pa.DataType) -> bool:
    return is_tensor(kind) or any(_has_tensors(kind.field(n).type) for n in range(kind.num_fields))


def _check_tensors(array: pa.Array) -> None:
    """Raises `CorruptDataError` if a tensor at any depth does not have as many values as its shape needs."""
    if is_tensor(array.type):
        shapes, values = (array.drop_null() if array.null_count else array).flatten()
        (ranks, axes) = split_list(shapes)
        (counts, items) = split_list(values)
        if shapes.null_count or axes.null_count or ranks.max(initial=0) > MAX_AXES:
            raise CorruptDataError("an array in the block has no valid shape")
        # Floats cannot wrap around to the right product.
        sizes = np.append(axes.to_numpy().astype(np.float64), 1)
        with np.errstate(all="ignore"):
            products = np.where(ranks, np.multiply.reduceat(sizes, offsets_of(ranks))[:-1], 1)
            spreads = np.multiply.reduceat(np.maximum(sizes, 1), offsets_of(ranks))
        products *= 2 if array.type[1].name.startswith("_complex") else 1
        if sizes.min() < 0 or spreads.max() > indexing.MAX_LENGTH or (products != counts).any() or items.null_count:
            raise CorruptDataError("an array in the block does not have the values that its shape needs")
    elif has_items(array.type):
        _check_tensors(split_list(array)[1])
    elif types.is_struct(array.type):
        for child in children_of(array).values():
            if _has_tensors(child.type):
                _check_tensors(child)


def column_types(logical: pa.DataType, name: str, is_length: bool) -> Types:
    """The types that a column of the index must have."""
    return Types(pa.struct([("value", pa.int64() if is_length else type_at(logical, find(logical, name) or (name,)))]))


def has_shape(numbers: Numbers, shape: tuple[int | None, ...], nullable: bool) -> bool:
    """Whether every sample has this shape, in which None stands for an axis whose size varies."""
    count, rank = numbers.shapes.shape
    if numbers.valid is not None and not nullable:
        return False
    # Lists that are all empty have no axes past the empty one.
    if count and rank != len(shape) and (not 0 < rank < len(shape) or numbers.shapes[:, -1].any()):
        return False
    return all(size is None or (numbers.shapes[:, axis] == size).all() for axis, size in enumerate(shape[:rank]))


def lengths_agree(found: Ints, total: int, listed: NDArray[Any] | None) -> bool:
    """Whether the lengths `found` add up to `total`, and equal those `listed` in the index, if it is given."""
    return bool(found.sum() == total and (listed is None or np.array_equal(found, listed)))


def check_lengths(rows: pa.Array, how: indexing.Indexing, total: int, listed: NDArray[Any] | None) -> None:
    """Raises `CorruptDataError` unless the samples' lengths add up to `total`, and equal any that are `listed`.

    `total` is the block's length sum in the manifest, and `listed` its lengths in the index, if they are at hand.
    """
    try:
        found: Ints = indexing.lengths(rows, how, False)
    except InputError as error:
        raise CorruptDataError(f"the block has no valid lengths ({error.reason})") from None
    if not lengths_agree(found, total, listed):
        field = pick(rows, find(rows.type, how.length or "") or ())
        # Whether arrays without axes counted as numbers depended on the samples that were written with them.
        if not is_tensor(field.type) or len(split_list(field.flatten()[0])[1]):
            raise CorruptDataError("the lengths in the index are not those of the block's samples")
