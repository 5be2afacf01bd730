"""Storing the files of a field group, and putting a new field group in a manifest."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format import block, field_groups, indexing, shard, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest
from streamshard.format.schema import concat, narrow
from streamshard.storage.store import Store
from streamshard.writing.claims import store_claimed

_SUMMARIZED_BYTES = 2 << 20


class GroupFile:
    """A field group's file for one shard, which is put together a block at a time."""

    def __init__(self, group: FieldGroup) -> None:
        self.group = group
        self._blocks: list[block.Block] = []
        self._counts: list[int] = []
        self._columns: list[list[pa.Array]] = []

    def add(self, rows: pa.Array) -> int:
        """Takes one block's samples, which may have other fields too. Returns the block's size before compression."""
        self._columns.append(indexing.values(rows, self.group.index, required=False))
        self._blocks.append(block.encode(narrow(field_groups.with_only(rows, self.group.fields))))
        self._counts.append(len(rows))
        return self._blocks[-1].raw_size

    def store(self, store: Store, owner: str, about: summary.Summary) -> shard.Shard:
        """Stores the file, claimed by `owner`. `about` is a summary of the samples."""
        columns = [concat(list(arrays)) for arrays in zip(*self._columns, strict=True)]
        lengths = [np.ones(count, np.int64) for count in self._counts]
        entry, data = shard.encode(self._blocks, lengths, columns, field_groups.summary_of(about, self.group.fields))
        store_claimed(store, owner, entry.name, data)
        return entry


def lacking(kind: pa.DataType, known: Sequence[FieldGroup]) -> str | None:
    """Why samples of this type cannot be appended, if they lack an added field. A null must be spelt out."""
    for name in (name for group in known if group.added for name in group.fields):
        if kind.get_field_index(name) < 0:
            return (
                f'"{name}" was added to the dataset, so new samples need it too. Give each a value or a null, in the '
                "input or with a sample_transform."
            )
    return None


def check_added(rows: pa.Array, known: Sequence[FieldGroup]) -> None:
    """Raises `InputError` unless the files of the added field groups can be made from these samples."""
    if reason := lacking(rows.type, known):
        raise InputError(reason, row=0)
    indexing.values(rows, [name for group in known for name in group.index], required=False)


def store_group_file(
    store: Store,
    owner: str,
    group: FieldGroup,
    blocks: Iterable[pa.Array],
    parsed: bool = False,
    declared: Sequence[str] = (),
) -> tuple[shard.Shard, summary.Summary]:
    """Stores a field group's file for one shard, and returns its entry and the summary of the group's fields.

    `blocks` has a canonical struct array for each block of the shard, with the group's fields and those of its index.
    `parsed` says that the floats came from text, except in the `declared` fields.
    """
    file = GroupFile(group)
    about = summary.Summary()
    for some in _few_at_a_time(blocks):
        own = concat([field_groups.with_only(rows, group.fields) for rows in some])
        about = summary.merge(about, summary.summarize(own, parsed, declared))
        for rows in some:
            file.add(rows)
    return file.store(store, owner, about), about


def _few_at_a_time(blocks: Iterable[pa.Array]) -> Iterator[list[pa.Array]]:
    """Gathers neighbouring blocks, since summarizing each small one alone would take longer than storing it."""
    some = []
    size = 0
    for rows in blocks:
        some.append(rows)
        size += rows.nbytes
        if size >= _SUMMARIZED_BYTES:
            yield some
            some = []
            size = 0
    if some:
        yield some


def with_group(base: Manifest, group: FieldGroup, files: Sequence[tuple[shard.Shard, summary.Summary]]) -> Manifest:
    """The manifest with one more field group, given what `store_group_file` returned for each of its shards."""
    if len(base.groups) >= field_groups.MOST:
        raise SettingsError(
            f"A dataset has at most {field_groups.MOST:,} groups of fields. Convert it again to join them."
        )
    about = functools.reduce(summary.merge, (about for _, about in files), summary.Summary())
    shards = (replace(one, groups=(*one.groups, file)) for one, (file, _) in zip(base.shards, files, strict=True))
    whole = summary.merge(base.summary, replace(about, samples=0))
    result = replace(base, summary=whole, shards=tuple(shards), groups=(*base.groups, group))
    field_groups.check(result.groups, whole.type, result.shards)
    return result
