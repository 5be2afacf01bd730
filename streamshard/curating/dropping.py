"""`drop_fields`: taking added fields out of a dataset, which is also the first half of replacing them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from streamshard.curating.group_files import check_unchanged, exact_fields, roots_of, store_file, stored_blocks
from streamshard.curating.names import check_added, index_on, types_without
from streamshard.errors import SettingsError, StorageError
from streamshard.format import field_groups
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest, no_dataset, read_manifest
from streamshard.format.shard import Shard
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.store import Url
from streamshard.writing import claims
from streamshard.writing.arguments import field_names, store_at
from streamshard.writing.publish import commit


def drop_fields(url: Url, names: str | Sequence[str], *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Removes fields that `add_fields` has added, with their index.

    A job that has the dataset open keeps them, since their files stay until `streamshard clean`.

    Args:
        url: The dataset.
        names: One added top-level field, or a list of them.
        storage_options: Options for the file system, such as {"endpoint_url": ...}.

    Example:
        ss.drop_fields("data/train", ["score", "embedding"])
    """
    fields = field_names(names, "names")
    if not fields:
        raise SettingsError("There is nothing to drop. Name at least one added field.")
    store = store_at(url, "url", storage_options)
    base = read_manifest(store)
    check_added(base, fields, "drop")
    with claims.temporary_owner(store) as owner:
        removal = removal_of(StoredDataset(store, base), fields, owner)

        def change(current: Manifest | None, is_retry: bool) -> Manifest | None:
            if current is None:
                raise no_dataset(store)
            if is_retry and not roots_of(current, fields):
                return None  # An earlier try went through.
            check_unchanged(store, base, current, "drop", "dropped")
            return replace(removal.applied_to(current), replaced=(*current.replaced, *index_on(current, fields)))

        commit(store, removal.files, change)


@dataclass(frozen=True)
class Removal:
    """The `fields` that go, and by its number what is left of each field group that had them, with its new files."""

    fields: Collection[str]
    remains: Mapping[int, tuple[FieldGroup, Sequence[Shard]]]

    @property
    def files(self) -> list[Shard]:
        """The new files of all the field groups that keep some of their fields."""
        return [file for _, files in self.remains.values() for file in files]

    def applied_to(self, dataset: Manifest) -> Manifest:
        """The dataset without the fields."""
        groups = []
        files_by_group = []
        for number, group in enumerate(dataset.groups):
            files: Sequence[Shard] = [one.groups[number] for one in dataset.shards]
            if number in self.remains:
                group, files = self.remains[number]
            elif indexed := set(group.index) & set(index_on(dataset, self.fields)):
                raise StorageError(
                    f'Another writer has just indexed "{min(indexed)}", so nothing was changed. Try again.'
                )
            if group.fields or group.index:
                groups.append(group)
                files_by_group.append(files)
        shards = (
            replace(one, groups=tuple(files[number] for files in files_by_group))
            for number, one in enumerate(dataset.shards)
        )
        return replace(types_without(dataset, self.fields), groups=tuple(groups), shards=tuple(shards))


def removal_of(stored: StoredDataset, fields: Collection[str], owner: str) -> Removal:
    """Stores anew whatever shares a file with these fields, so that no file of the dataset holds them any more."""
    dataset = stored.manifest
    indexed = index_on(dataset, fields)
    exact = exact_fields(dataset.summary)
    remains = {}
    for number, group in enumerate(dataset.groups):
        left = replace(
            group,
            fields=tuple(name for name in group.fields if name not in fields),
            index=tuple(name for name in group.index if name not in indexed),
        )
        if left == group:
            continue
        files = []
        if left.fields or left.index:
            for shard in range(len(dataset.shards)):
                before = stored_blocks(stored, shard, left.fields)
                blocks = (field_groups.with_only(rows, left.fields) for rows in before)
                files.append(store_file(stored, shard, owner, left, blocks, exact).shard)
        remains[number] = left, files
    return Removal(fields, remains)
