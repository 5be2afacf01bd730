"""Hugging Face's images, audio and video: records with a file's `bytes`, or with only its `path`."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import children_of, has_items, is_record, offsets_of, split_list

LINK_FIELDS = frozenset({"bytes", "path"})


def check_linked_files(array: pa.Array, name: str = "") -> None:
    """Raises `InputError` for the first of these canonical rows that has a file's path in place of its bytes."""
    if has_items(array.type) and pa.types.is_nested(array.type.field(0).type):
        counts, items = split_list(array)
        try:
            check_linked_files(items, name)
        except InputError as error:
            error.row = int(offsets_of(counts).searchsorted(error.row or 0, "right")) - 1
            raise
    elif is_record(array.type):
        fields = children_of(array)
        if name and _is_link_type(array.type):
            _check(fields, name)
        for key, child in fields.items():
            check_linked_files(child, f"{name}.{key}" if name else key)


def with_room_for_bytes(kind: pa.DataType) -> pa.DataType:
    """The type, with binary `bytes` in such records. JSON gives them the null type where no row has any."""
    if pa.types.is_list(kind):
        return pa.list_(with_room_for_bytes(kind.value_type))
    if not is_record(kind):
        return kind
    types = {field.name: with_room_for_bytes(field.type) for field in kind}
    return pa.struct(types | {"bytes": pa.binary()} if _is_link_type(kind) else types)


def _is_link_type(kind: pa.DataType) -> bool:
    """Whether a canonical struct is such a record. Where no row has bytes, their type may be null."""
    if {field.name for field in kind} != LINK_FIELDS:
        return False
    return kind["bytes"].type in (pa.binary(), pa.null()) and kind["path"].type == pa.string()


def _check(fields: dict[str, pa.Array], name: str) -> None:
    row = pc.index(pc.and_(fields["bytes"].is_null(), fields["path"].is_valid()), True).as_py()
    if row >= 0:
        reason = f'"{name}" has the path of a file, but not its bytes. Pass --file {name} to store the file too.'
        raise InputError(reason, field=name, row=row)
