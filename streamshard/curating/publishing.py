"""Putting a stored group in the manifest, whatever other writers have done meanwhile."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from streamshard.curating import names
from streamshard.errors import StorageError
from streamshard.format import manifest, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest, read_manifest
from streamshard.storage import conditional
from streamshard.storage.store import Store
from streamshard.writing.groups import with_group
from streamshard.writing.shards import Written


def publish(store: Store, base: Manifest, index: tuple[str, ...], written: Sequence[Written]) -> FieldGroup:
    """Adds the group whose files were made for the shards of `base`. Other adds may have come between."""
    about = functools.reduce(summary.merge, (one.summary for one in written))
    group, files = FieldGroup(tuple(about.schema.names), index, added=True), [one.shard.name for one in written]

    def attempt(unsure: bool) -> bytes | None:
        current = read_manifest(store)
        if group in current.groups and _files_of(current, current.groups.index(group) + 1)[: len(files)] == files:
            return None  # An earlier try went through.
        if any(_files_of(current, number) != _files_of(base, number) for number in range(len(base.groups) + 1)):
            raise StorageError(
                f"Another writer appended to the dataset at {store.url} or replaced it during this add, so nothing was "
                "added. Run the add again, for the samples that are there now."
            )
        if group.fields:
            names.check_new(current, group.fields)
        names.check_beside(current, about)
        names.check_index(current, about.type, index)
        if twice := set(index) & set(current.index_fields):
            raise StorageError(
                f'Another writer has just indexed "{min(twice)}", so nothing was added. Run the add again.'
            )
        stored = store.listing()
        if lost := [one.shard.name for one in written if stored.get(one.shard.name) != one.shard.size]:
            raise StorageError(
                f"{store.url_of(lost[0])} was removed or changed after it was written, so nothing was added. Was "
                "`streamshard clean --unfinished` running? Run the add again."
            )
        return manifest.encode(with_group(current, group, [(one.shard, one.summary) for one in written]))

    conditional.update(store, manifest.NAME, attempt)
    return group


def _files_of(dataset: Manifest, group: int) -> list[str]:
    return [one.files[group].name for one in dataset.shards if group < len(one.files)]
