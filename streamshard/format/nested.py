"""Taking nested Arrow arrays apart and putting them together again."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

Path = tuple[str, ...]
Ints = NDArray[np.int64]

# An array of any rank is a struct of its shape and its flat values. The second name says how to read the values.
SHAPE = "_shape"
VALUES = "_values"
TENSOR_VALUES = (VALUES, "_bfloat16", "_complex64", "_complex128")


def is_tensor(kind: pa.DataType) -> bool:
    """Whether this is the struct of a shape and flat values in which an array is stored, and not Arrow's own tensor."""
    return bool(
        pa.types.is_struct(kind) and kind.num_fields == 2 and kind[0].name == SHAPE and kind[1].name in TENSOR_VALUES
    )


def is_record(kind: pa.DataType) -> bool:
    """Whether values of this type are dicts."""
    return bool(pa.types.is_struct(kind)) and not is_tensor(kind)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def has_items(kind: pa.DataType) -> bool:
    """Whether this is a list or a map."""
    return bool(pa.types.is_list(kind) or pa.types.is_map(kind))


def item_type(kind: pa.DataType) -> pa.DataType:
    """The type of a list's items, or the key-value struct of a map's."""
    if pa.types.is_map(kind):
        return pa.struct([("key", kind.key_type), ("value", kind.item_type)])
    return kind.value_type


def null_mask(array: pa.Array) -> pa.Array | None:
    """An array that is true for each null, or None if there are none."""
    return array.is_null() if array.null_count else None


def bounds_of(array: pa.Array) -> NDArray[np.int32]:
    """Arrow's own offsets of some lists, text or bytes: where each value starts, and then where the last one ends."""
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def split_list(array: pa.Array) -> tuple[Ints, pa.Array]:
    """Each list's length, 0 where it is null, and the items of all of them. A map's items are key-value structs."""
    if pa.types.is_map(array.type):
        # Not `view`, which gives the wrong length to a field of the null type inside the values.
        kind = pa.list_(array.values.type)
        buffers = array.buffers()[:2]
        lengths, items = split_list(pa.Array.from_buffers(kind, len(array), buffers, -1, array.offset, [array.values]))
        return lengths, pa.StructArray.from_arrays(items.flatten(), ["key", "value"])
    if not len(array):
        return np.zeros(0, np.int64), array.flatten()
    if array.null_count or not pa.types.is_list(array.type):
        lengths = np.zeros(len(array), np.int64)
        lengths[numbers_of(array.is_valid())] = numbers_of(array.value_lengths().drop_null())
        return lengths, array.flatten()
    offsets = bounds_of(array)
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64), array.values[int(offsets[0]) : int(offsets[-1])]


def split_bytes(array: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """The bytes of all the values end to end, and the bounds of each among those."""
    bounds = bounds_of(array).astype(np.int64)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def join_list(lengths: Ints, items: pa.Array, mask: pa.Array | None = None, *, as_map: bool = False) -> pa.Array:
    """Cuts `items` into lists of these lengths, null where `mask` is true. It undoes `split_list`."""
    offsets = array_of(offsets_of(lengths)).cast(pa.int32())
    if as_map:
        return pa.MapArray.from_arrays(offsets, items.field(0), items.field(1), mask=mask)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def join_struct(children: Mapping[str, pa.Array], size: int, mask: pa.Array | None = None) -> pa.Array:
    """A struct array of `size` rows with these fields, which may be none. It is null where `mask` is true."""
    if children:
        return pa.StructArray.from_arrays(list(children.values()), list(children), mask=mask)
    if mask is None:
        return pa.Array.from_buffers(pa.struct([]), size, [None])
    return pa.array([None if null else {} for null in mask.to_pylist()], pa.struct([]))


def batch_of(rows: pa.Array) -> pa.RecordBatch:
    """A struct's fields as columns. pyarrow 18 leaves them too long if `rows` is the start of a longer array."""
    return pa.RecordBatch.from_struct_array(rows).slice(0, len(rows))


def rows_of(table: pa.Table) -> pa.Array:
    """A table that is not empty, as one struct array."""
    return table.combine_chunks().to_batches()[0].to_struct_array()


def children_of(array: pa.Array) -> dict[str, pa.Array]:
    """A struct's fields, null wherever the struct is."""
    return {field.name: child for field, child in zip(array.type, array.flatten(), strict=True)}


def array_of(numbers: NDArray[Any], is_valid: NDArray[np.bool_] | None = None) -> pa.Array:
    """Numbers or booleans of one axis as an Arrow array. `pa.array` would first import pandas, which is slow."""
    if numbers.dtype == bool:
        return array_of(numbers.view(np.uint8), is_valid).cast(pa.bool_())
    valid = None if is_valid is None else array_of(is_valid).buffers()[1]
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [valid, buffer])


def integers_of(values: Sequence[int | None]) -> pa.Array:
    """Integers or nulls as an Arrow array, without importing pandas."""
    is_valid = np.array([value is not None for value in values], bool)
    return array_of(np.array([value or 0 for value in values], np.int64), is_valid)


def numpy_type(kind: pa.DataType) -> np.dtype[np.generic]:
    """NumPy's type for Arrow's booleans or numbers."""
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.byte_width}")
    letter = "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.byte_width}")


def numbers_of(array: pa.Array) -> NDArray[Any]:
    """Numbers or booleans without nulls as a numpy array, for reading only. `to_numpy` would import pandas."""
    if pa.types.is_boolean(array.type):
        return numbers_of(array.cast(pa.uint8())).view(bool)
    data = memoryview(array.buffers()[1] or b"").toreadonly()
    return np.frombuffer(data, numpy_type(array.type), array.offset + len(array))[array.offset :]


def take(array: pa.Array, rows: Ints) -> pa.Array:
    """The array's values at these positions, without importing pandas."""
    return array.take(array_of(np.asarray(rows, np.int64)))


def distinct(*numbers: ArrayLike) -> Ints:
    """The different integers in these arrays, in rising order. `np.unique` hashes, which is far slower for many."""
    rising = np.sort(np.concatenate(numbers, axis=None))
    is_new = np.ones(len(rising), bool)
    is_new[1:] = rising[1:] != rising[:-1]
    return np.asarray(rising[is_new])


def offsets_of(lengths: NDArray[Any]) -> Ints:
    """The running total, from 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def round_up(sizes: Any, multiple: Any) -> Any:
    """A size, or each of an array of them, rounded up to a multiple."""
    return -(-sizes // multiple) * multiple


def spans(starts: Ints, counts: NDArray[Any]) -> Ints:
    """`range(start, start + count)` for each pair, end to end."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def map_leaves(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The same nesting of lists, maps and structs, with `change` applied to each innermost array."""
    if has_items(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, map_leaves(items, change), null_mask(array), as_map=pa.types.is_map(array.type))
    if pa.types.is_struct(array.type):
        children = {field.name: map_leaves(array.field(i), change) for i, field in enumerate(array.type)}
        return join_struct(children, len(array), null_mask(array))
    return change(array)


def leaves(array: pa.Array, path: Path = ()) -> Iterator[tuple[Path, pa.Array]]:
    """Every innermost array. Lists and tensors add nothing to a path."""
    if is_tensor(array.type):
        yield from leaves(array.flatten()[1], path)
    elif has_items(array.type):
        yield from leaves(split_list(array)[1], path)
    elif pa.types.is_struct(array.type):
        for name, child in children_of(array).items():
            yield from leaves(child, (*path, name))
    else:
        yield path, array


def find(kind: pa.DataType, name: str) -> Path | None:
    """The path that a dotted name means. A field whose own name has dots wins over a nested one."""
    while pa.types.is_list(kind):
        kind = kind.value_type
    if not is_record(kind):
        return None
    if kind.get_field_index(name) >= 0:
        return (name,)
    for field in kind:
        if name.startswith(f"{field.name}.") and (rest := find(field.type, name[len(field.name) + 1 :])):
            return (field.name, *rest)
    return None


def pick(array: pa.Array, path: Path) -> pa.Array:
    """The values at a path, in lists where the path leads through lists, and null where the array lacks it."""
    if not path:
        return array
    if pa.types.is_list(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, pick(items, path), null_mask(array))
    position = array.type.get_field_index(path[0]) if pa.types.is_struct(array.type) else -1
    if position < 0:
        return pa.nulls(len(array))
    return pick(array.flatten()[position] if array.null_count else array.field(position), path[1:])


def type_at(kind: pa.DataType, path: Path) -> pa.DataType:
    """The type of what `pick` gives."""
    if not path:
        return kind
    if pa.types.is_list(kind):
        return pa.list_(type_at(kind.value_type, path))
    position = kind.get_field_index(path[0]) if pa.types.is_struct(kind) else -1
    return pa.null() if position < 0 else type_at(kind[position].type, path[1:])


def row_sizes(array: pa.Array) -> Ints:
    """About how many bytes each row takes."""
    kind = array.type
    if has_items(kind):
        lengths, items = split_list(array)
        if is_number(items.type):
            return np.asarray(4 + lengths * items.type.bit_width // 8)
        return np.asarray(4 + np.diff(offsets_of(row_sizes(items))[offsets_of(lengths)]))
    if pa.types.is_struct(kind):
        return sum((row_sizes(array.field(i)) for i in range(kind.num_fields)), np.zeros(len(array), np.int64))
    if (pa.types.is_string(kind) or pa.types.is_binary(kind)) and len(array):
        return 4 + np.diff(bounds_of(array)).astype(np.int64)
    return np.full(len(array), 0 if pa.types.is_null(kind) or not len(array) else -(-kind.bit_width // 8), np.int64)
