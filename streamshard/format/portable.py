"""Stored values in types that any Parquet reader takes, and back.

Arrays become nested lists, and objects without fields empty maps. A column's metadata says where, so that converting
the file again restores them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamshard.errors import CorruptDataError
from streamshard.format.nested import (
    SHAPE,
    TENSOR_VALUES,
    VALUES,
    Path,
    children_of,
    has_items,
    is_number,
    is_record,
    is_tensor,
    join_list,
    join_struct,
    null_mask,
    split_list,
)
from streamshard.format.values import tensor_items

NOTE = b"streamshard"
_EMPTY = "empty"
_BFLOAT16 = "_bfloat16"
_COMPLEX = {"_complex64": pa.float32(), "_complex128": pa.float64()}
Shape = tuple[int | None, ...]  # None for an axis whose size varies.


@dataclass(frozen=True)
class PortableForm:
    """What stands at a path. `kind` is the name of a tensor's values, and one without a `shape` has no one rank."""

    kind: str
    shape: Shape | None = None


def special(array: pa.Array, path: Path = ()) -> Iterator[tuple[Path, pa.Array]]:
    """The tensors, and the objects without fields. Lists add nothing to a path."""
    if _is_special(array.type):
        yield path, array
    elif has_items(array.type):
        yield from special(split_list(array)[1], path)
    elif is_record(array.type):
        for name, child in children_of(array).items():
            yield from special(child, (*path, name))


def form_of(kind: pa.DataType, shape: Shape | None) -> PortableForm:
    """How a tensor of this type and shape, or an object without fields, is written to Parquet."""
    return PortableForm(kind[1].name, shape) if is_tensor(kind) else PortableForm(_EMPTY)


def without_bfloat16(array: pa.Array) -> pa.Array:
    """Turns bfloat16 into float32, which holds every such value and needs no torch."""

    def change(inner: pa.Array, path: Path) -> pa.Array | None:
        """A tensor array with float32 in place of bfloat16, or None for what is no tensor."""
        if not is_tensor(inner.type):
            return None
        children = {SHAPE: inner.flatten()[0], VALUES: _values(inner)}
        return join_struct(children, len(inner), null_mask(inner)) if inner.type[1].name == _BFLOAT16 else inner

    return _rebuilt(array, (), change)


def to_portable(rows: pa.Array, forms: Mapping[Path, PortableForm]) -> pa.RecordBatch:
    """The samples in types that Parquet takes, with a note in each column's metadata of the `forms` in it."""

    def change(array: pa.Array, path: Path) -> pa.Array | None:
        """The array in its portable form, or None if it needs none."""
        if path not in forms or not _is_special(array.type):
            return None
        if (form := forms[path]).kind == _EMPTY:
            entries = pa.array([], pa.struct([("key", pa.string()), ("value", pa.string())]))
            return join_list(np.zeros(len(array), np.int64), entries, null_mask(array), as_map=True)
        if form.shape is None:
            return join_struct({"shape": array.flatten()[0], "values": _values(array)}, len(array), null_mask(array))
        return _as_lists(array, len(form.shape), path)

    fields = []
    columns = []
    for name, child in children_of(rows).items():
        notes = [[path[1:], form.kind, form.shape] for path, form in forms.items() if path[0] == name]
        columns.append(_rebuilt(child, (name,), change) if notes else child)
        fields.append(pa.field(name, columns[-1].type, metadata={NOTE: json.dumps(notes)} if notes else None))
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


def from_portable(column: pa.Array, note: bytes) -> pa.Array:
    """Restores the tensors and empty objects that a column's note names. Values that no longer fit it stay."""
    try:
        forms = {
            tuple(path): PortableForm(kind, None if shape is None else tuple(size and int(size) for size in shape))
            for path, kind, shape in json.loads(note)
        }
    except (ValueError, TypeError):
        return column

    def change(array: pa.Array, path: Path) -> pa.Array | None:
        """The array in its stored form, or None if the note names none here or the values do not fit it."""
        if (form := forms.get(path)) is None:
            return None
        if form.kind == _EMPTY:
            empty = pa.types.is_map(array.type) and not len(split_list(array)[1])
            return join_struct({}, len(array), null_mask(array)) if empty else None
        if form.kind not in TENSOR_VALUES:
            return None
        return _from_shape_and_values(array, form) if form.shape is None else _from_lists(array, form.kind, form.shape)

    return _rebuilt(column, (), change)


def _is_special(kind: pa.DataType) -> bool:
    """Whether Parquet lacks this type: it is a tensor, or an object without fields."""
    return is_tensor(kind) or (is_record(kind) and not kind.num_fields)


def _rebuilt(array: pa.Array, path: Path, change: Callable[[pa.Array, Path], pa.Array | None]) -> pa.Array:
    """The array with each part replaced by what `change` returns. Where that is None, it looks further inside."""
    if (changed := change(array, path)) is not None:
        return changed
    if has_items(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, _rebuilt(items, path, change), null_mask(array), as_map=pa.types.is_map(array.type))
    if is_record(array.type):
        children = {name: _rebuilt(child, (*path, name), change) for name, child in children_of(array).items()}
        return join_struct(children, len(array), null_mask(array))
    return array


def _values(tensors: pa.Array) -> pa.Array:
    """Each tensor's flat values as a list, with bfloat16 as float32."""
    lists = tensors.flatten()[1]
    if tensors.type[1].name != _BFLOAT16:
        return lists
    lengths, items = split_list(lists)
    return join_list(lengths, pa.array(tensor_items(items, _BFLOAT16)), null_mask(lists))


def _as_lists(tensors: pa.Array, rank: int, path: Path) -> pa.Array:
    """Tensors of one rank as nested lists. A complex number becomes a list of its two parts."""
    present = tensors.drop_null()
    ranks, sizes = split_list(present.field(0))
    if (ranks != rank).any():
        raise CorruptDataError(f'the values of "{".".join(path)}" do not have the shape that the manifest gives')
    shapes = sizes.to_numpy().reshape(len(present), rank)
    if tensors.type[1].name in _COMPLEX:
        shapes = np.column_stack([shapes, np.full(len(present), 2)])
    lists = split_list(_values(present))[1]
    for axis in reversed(range(shapes.shape[1])):
        lists = join_list(np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)), lists)
    return _with_nulls_of(tensors, lists)


def _with_nulls_of(array: pa.Array, present: pa.Array) -> pa.Array:
    """Spreads the `present` values over the rows of `array`, with a null wherever that has one."""
    if not array.null_count:
        return present
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    return present.take(pa.array(np.cumsum(valid) - 1, mask=~valid))


def _from_lists(lists: pa.Array, kind: str, shape: Shape) -> pa.Array | None:
    """Nested lists as stored tensors, or None if they are uneven or their values do not fit `kind`."""
    axes = (*shape, 2) if kind in _COMPLEX else shape
    items = lists.drop_null()
    shapes = np.zeros((len(items), len(axes)), np.int64)
    for axis, fixed in enumerate(axes):
        if not pa.types.is_list(items.type):
            return None
        lengths, items = split_list(items)
        counts = shapes[:, :axis].prod(1)
        shapes[:, axis] = max(fixed or 0, 0)  # Inside an empty axis, no list shows the size.
        shapes[counts > 0, axis] = lengths[(np.cumsum(counts) - counts)[counts > 0]]
        if items.null_count or not np.array_equal(lengths, np.repeat(shapes[:, axis], counts)):
            return None
    if (shapes[:, len(shape) :] != 2).any() or (values := _stored_items(items, kind)) is None:
        return None
    sizes = join_list(np.full(len(shapes), len(shape)), pa.array(shapes[:, : len(shape)].ravel()))
    return _with_nulls_of(lists, join_struct({SHAPE: sizes, kind: join_list(shapes.prod(1), values)}, len(shapes)))


def _from_shape_and_values(array: pa.Array, form: PortableForm) -> pa.Array | None:
    """Structs of "shape" and "values" as stored tensors, or None if the array has another form."""
    children = children_of(array) if is_record(array.type) else {}
    if list(children) != ["shape", "values"] or not all(pa.types.is_list(child.type) for child in children.values()):
        return None
    lengths, items = split_list(children["values"])
    if (values := _stored_items(items, form.kind)) is None:
        return None
    return join_struct({SHAPE: children["shape"], form.kind: join_list(lengths, values)}, len(array), null_mask(array))


def _stored_items(items: pa.Array, kind: str) -> pa.Array | None:
    """Flat numbers as a tensor of this `kind` stores them, or None if it cannot hold them exactly."""
    if not is_number(items.type) or items.null_count or items.type != _COMPLEX.get(kind, items.type):
        return None
    if kind != _BFLOAT16:
        return items
    if items.type != pa.float32() or ((bits := items.to_numpy().view(np.uint32)) & 0xFFFF).any():
        return None
    return pa.array((bits >> 16).astype(np.uint16))
