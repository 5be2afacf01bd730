"""Which names a new field may have, and which fields can be indexed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import pyarrow as pa

from streamshard.batching.fields import describe_fields
from streamshard.errors import InputError, SettingsError
from streamshard.format import field_groups
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Path, find, type_at
from streamshard.format.schema import describe
from streamshard.format.summary import Summary

_OF_BATCHES = ("_id", "_source", "_filler", "_length", "position_ids", "segment_ids")


def path_of(name: str, kind: pa.DataType, purpose: str) -> Path:
    """The path to a field with a dotted name. If there is none, the error says what it was wanted for."""
    if path := find(kind, name):
        return path
    raise SettingsError(f'There is no field "{name}" to {purpose}. The fields are: {", ".join(f.name for f in kind)}.')


def check_added(dataset: Manifest, names: Collection[str], purpose: str) -> None:
    """Refuses to drop or replace anything but a whole added field."""
    for name in names:
        path = path_of(name, dataset.summary.type, purpose)
        if path[0] not in dataset.added_fields:
            raise SettingsError(
                f'Cannot {purpose} "{name}": the dataset already has the field from its conversion, and only added '
                "fields can change. Use another name for new values, and select() to leave a field out."
            )
        if len(path) > 1:
            raise SettingsError(f'Cannot {purpose} "{name}" alone. Name all of "{path[0]}".')


def to_replace(dataset: Manifest, names: Collection[str], replacing: bool) -> list[str]:
    """The added fields whose place these new ones take. Raises unless all the names are then free."""
    taken = [name for name in names if replacing and find(dataset.summary.type, name)]
    check_added(dataset, taken, "replace")
    check_new(types_without(dataset, taken), names)
    return taken


def types_without(dataset: Manifest, names: Collection[str]) -> Manifest:
    """The dataset with a summary that lacks these top-level fields, against which new ones are checked."""
    if not names:
        return dataset
    kept = {name for name in dataset.summary.schema.names if name not in names}
    return replace(dataset, summary=field_groups.summary_of(dataset.summary, kept))


def index_on(dataset: Manifest, names: Collection[str]) -> tuple[str, ...]:
    """The index fields that are, or lie inside, these top-level fields."""
    paths = {name: find(dataset.summary.type, name) for name in dataset.index_fields}
    return tuple(name for name, path in paths.items() if path and path[0] in names)


def new_group(dataset: Manifest, fields: Collection[str], index: Sequence[str]) -> FieldGroup:
    """The field group of these new fields. One that replaces an indexed field is indexed too."""
    return FieldGroup(tuple(fields), (*index, *index_on(dataset, fields)), added=True)


def check_new(dataset: Manifest, names: Collection[str]) -> None:
    """Refuses a name that is taken. A job that batches all fields would otherwise stop at its next start."""
    if not names:
        raise InputError("There is no new field to add. Give at least one.")
    for name in names:
        if find(dataset.summary.type, name):
            other = "pass replace=True (--replace)" if name in dataset.added_fields else "leave it out"
            raise InputError(
                f'The dataset already has the field "{name}". Give the new one another name, or {other}.', field=name
            )
        if name in (*_OF_BATCHES, f"{dataset.indexing.length}_lengths"):
            raise InputError(f'Batches need the key "{name}". Give the new field another name.', field=name)


def check_beside(dataset: Manifest, added: Summary) -> None:
    """Refuses a name such as `x_valid` beside a field `x` with nulls, whichever of the two is new."""
    new = describe_fields(added, 0)
    new_names = {field.name for field in new}
    fields = [*new, *describe_fields(types_without(dataset, added.schema.names).summary, 0)]
    every_name = {field.name for field in fields}
    for field in fields:
        if field.dtype is None:
            continue
        for key in (field.name + suffix for suffix in field.suffixes):
            if key in every_name and (key in new_names or field.name in new_names):
                raise InputError(
                    f'Batches need the key "{key}", which is also a field. Give the new field another name.'
                )


def check_index(dataset: Manifest, added: pa.DataType, index: Sequence[str]) -> None:
    """Refuses to index what is not a single value, in a stored or an added field."""
    every = pa.struct([*types_without(dataset, [field.name for field in added]).summary.type, *added])
    indexing = dataset.indexing
    for name in index:
        if indexing.further_lengths and name in (indexing.length, *indexing.further_lengths):
            raise SettingsError(f'The index already has "{name}", as one of the lengths. Leave it out of index.')
        if pa.types.is_nested(kind := type_at(every, path_of(name, every, "index"))):
            reason = f'The index field "{name}" holds {describe(kind)}. Only numbers and text can be indexed.'
            raise InputError(reason, field=name)
