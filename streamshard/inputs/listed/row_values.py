"""The paths in a row's values, which may lie inside records and lists.

Hugging Face keeps an image, a recording or a video as a record with the file's `bytes`, or with only its `path`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import children_of, has_items, is_record, offsets_of, split_list
from streamshard.storage.redaction import SIGNED_URL, without_secrets

Row = Mapping[str, Any]
LINK_FIELDS = frozenset({"bytes", "path"})


def outer_names(name: str) -> list[str]:
    """The fields that a dotted name may start with. The longest comes first, since a field's own name may have dots."""
    return [name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1)]


def is_link(value: Any) -> bool:
    """Whether this is Hugging Face's record for an image, a recording or a video."""
    return isinstance(value, dict) and value.keys() == LINK_FIELDS


def value_at(value: Any, name: str) -> Any:
    """The value at a dotted name, or None.

    A name that leads through lists gives one flat list, unless it picks an item by its number. One that ends in the
    `path` of a Hugging Face record gives that record.
    """
    if isinstance(value, list):
        position, _, rest = name.partition(".")
        if position.isdecimal():
            return value_at(value[int(position)], rest) if int(position) < len(value) else None
        found = [value_at(item, name) for item in value]
        return [one for item in found for one in as_list(item)]
    if not name or (name == "path" and is_link(value)):
        return value
    if not isinstance(value, dict):
        return None
    if name in value:
        return value_at(value[name], "")
    outer = next((outer for outer in outer_names(name) if outer in value), None)
    return None if outer is None else value_at(value[outer], name[len(outer) + 1 :])


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def unsigned(value: Any) -> Any:
    """The value of a field that `--file` does not name. It loses its secrets only if all of it is a signed URL."""
    return without_secrets(value) if type(value) is str and re.match(SIGNED_URL, value) else value


def as_stored(value: Any, contents: Mapping[str, bytes | None]) -> Any:
    """The value with no secrets in its URLs, and with the `contents` of the files that its records link to."""
    if isinstance(value, str):
        return without_secrets(value) if "://" in value else value
    if isinstance(value, list):
        return [as_stored(item, contents) for item in value]
    if not isinstance(value, dict):
        return value
    record = copy.copy(value)
    record.update({key: as_stored(item, contents) for key, item in value.items()})
    if is_link(value) and value["bytes"] is None and isinstance(value["path"], str):
        record["bytes"] = contents.get(value["path"])
    return record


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
            _check_bytes(fields, name)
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


def _check_bytes(fields: dict[str, pa.Array], name: str) -> None:
    """Refuses the first Hugging Face record in a column that has a path but no bytes."""
    row = pc.index(pc.and_(fields["bytes"].is_null(), fields["path"].is_valid()), True).as_py()
    if row >= 0:
        reason = f'"{name}" has the path of a file, but not its bytes. Pass --file {name} to store the file too.'
        raise InputError(reason, field=name, row=row)
