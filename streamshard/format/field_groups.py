"""Field groups: fields that lie in files of their own, whose blocks line up with those of the shards."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from streamshard.format import block, shard
from streamshard.format.nested import children_of, join_struct
from streamshard.format.summary import Summary

MOST = 1024  # Field groups in a dataset.
APART = 1  # The number of the field group that is stored apart or stays in place, if there is one.
_LONGEST_FOLDER = 4096


@dataclass(frozen=True)
class FieldGroup:
    """The top-level `fields` whose values are in its blocks, and the fields, of any file, that its `index` holds.

    One that was `added` after converting is outside the fingerprint, and outside the sizes that decide the order.
    """

    fields: tuple[str, ...] = ()
    index: tuple[str, ...] = ()
    added: bool = False


def fields_of(kind: pa.DataType, groups: Sequence[FieldGroup]) -> list[tuple[str, ...]]:
    """The fields of each field group. The first has all that no other names."""
    elsewhere = {name for group in groups for name in group.fields}
    return [tuple(field.name for field in kind if field.name not in elsewhere), *(group.fields for group in groups)]


def with_only(rows: pa.Array, fields: Collection[str]) -> pa.Array:
    """These samples with only those of their top-level fields that are named."""
    return join_struct({name: child for name, child in children_of(rows).items() if name in fields}, len(rows))


def side_by_side(pieces: Sequence[pa.Array]) -> pa.Array:
    """The same samples' blocks from several field groups, as one."""
    fields = [field for piece in pieces for field in piece.type]
    children = [piece.field(n) for piece in pieces for n in range(piece.type.num_fields)]
    return pa.StructArray.from_arrays(children, fields=fields) if fields else pieces[0]


def summary_of(whole: Summary, fields: Collection[str]) -> Summary:
    """The part of a summary that is about these top-level fields."""
    return replace(
        whole,
        type=pa.struct([field for field in whole.type if field.name in fields]),
        fields={path: one for path, one in whole.fields.items() if path and path[0] in fields},
        long_integers=frozenset(path for path in whole.long_integers if path and path[0] in fields),
    )


def check(groups: Sequence[FieldGroup], kind: pa.DataType, shards: Sequence[shard.Shard]) -> None:
    """Raises `ValueError` unless each field is in one field group, and their files line up with the shards."""
    names = [name for group in groups for name in group.fields]
    if len(groups) > MOST or len(set(names)) < len(names):
        raise ValueError("it has too many field groups, or a field that is in two")
    if shards and not {field.name for field in kind}.issuperset(names):
        raise ValueError("a field group has a field that is not in the schema")
    if any(not group.added and (number or group.index) for number, group in enumerate(groups)):
        raise ValueError("a field group that was not added has an index, or follows another")
    for one in shards:
        if len(one.groups) != len(groups) or one.inputs:
            raise ValueError(f"{one.name} does not have a file for each field group")
        for group, file in zip(groups, one.groups, strict=True):
            shard.check_layout(file)
            counts = file.blocks["count"]
            sizes, raw_sizes = (file.blocks[name].astype(np.int64) for name in ("size", "raw_size"))
            lined_up = np.array_equal(counts, one.blocks["count"]) and np.array_equal(counts, file.blocks["length_sum"])
            if not lined_up or file.length_width or len(file.columns) != len(group.index):
                raise ValueError(f"the field group's file {file.name} does not line up with {one.name}")
            # A block of places may be of any size beside its values.
            if not block.possible_sizes(raw_sizes if file.inputs else sizes, raw_sizes).all():
                raise ValueError("a block's size is out of range")
            if file.inputs and (group.added or "\0" in file.inputs or len(file.inputs) > _LONGEST_FOLDER):
                raise ValueError(f"the fields of {file.name} cannot be in place")
