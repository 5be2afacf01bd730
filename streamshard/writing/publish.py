"""Turning stored shards into a dataset, by writing the manifest last. Every change to it goes through `commit`."""

from __future__ import annotations

import hashlib
import itertools
import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from streamshard.arguments import one_of
from streamshard.errors import ExistsError, InputError, NotFoundError, StorageError, StreamshardError
from streamshard.format import manifest
from streamshard.format.manifest import Manifest, read_manifest
from streamshard.format.shard import Shard
from streamshard.storage import conditional, input_folders
from streamshard.storage.failures import NoBucketError
from streamshard.storage.store import Store
from streamshard.writing.agreement import added_groups, check_agrees, check_tokens_kept, fuller_record, joined

MODES = ("create", "overwrite", "append")


def commit(
    store: Store,
    new_files: Sequence[Shard],
    change: Callable[[Manifest | None, bool], Manifest | None],
    replace_damaged: bool = False,
) -> None:
    """Replaces the manifest with `change(current, is_retry)`, unless that returns None.

    `change` is called again whenever another writer comes between. On a retry, an earlier try may have gone through.
    `current` is None if there is no manifest or, with `replace_damaged`, a damaged one. Nothing is written unless all
    of the `new_files` are stored.
    """

    def encoded(is_retry: bool) -> bytes | None:
        changed = change(_published(store, replace_damaged), is_retry)
        if changed is None:
            return None
        _check_stored(store, new_files)
        if changed.input_folders:  # One `inputs=` must be able to name them all.
            input_folders.holding_all(store.location, changed.input_folders)
        return manifest.encode(changed)

    conditional.update(store, manifest.NAME, encoded)


def _check_stored(store: Store, files: Sequence[Shard]) -> None:
    """Refuses to publish unless each of these files is in the store with its size."""
    sizes = store.listing() if files else {}
    for file in files:
        if sizes.get(file.name) != file.size:
            raise StorageError(
                f"{store.url_of(file.name)} was removed or changed after it was written, so nothing was published. "
                "Was `streamshard clean --unfinished` running? Write the data again."
            )


def _published(store: Store, replace_damaged: bool) -> Manifest | None:
    """The manifest, if there is one. With `replace_damaged`, a damaged one counts as none."""
    try:
        return read_manifest(store)
    except NoBucketError:
        raise
    except NotFoundError:
        pass
    except StreamshardError as error:
        if not replace_damaged or isinstance(error, StorageError):
            raise
    return None


def has_receipt(store: Store, mode: str, receipt: bytes) -> bool:
    """Whether the publishing that announced this receipt took place."""
    dataset = _published(store, replace_damaged=mode == "overwrite")
    if dataset is None:
        return False
    if mode == "append":
        return receipt in dataset.appends
    # What an overwrite was to replace may begin with the same shards.
    return receipt == (_manifest_digest(dataset) if mode == "overwrite" else _before_appends(dataset))


def _manifest_digest(dataset: Manifest) -> bytes:
    """A 16-byte hash of the whole manifest."""
    return hashlib.sha256(manifest.encode(dataset)).digest()[:16]


def _files_digest(dataset: Manifest, shards: int | None = None) -> bytes:
    """A hash of the files of a dataset's first so many shards, which adding fields does not change."""
    counted = [True, *(not group.added for group in dataset.groups)]
    names = (file.name for one in dataset.shards[:shards] for file in itertools.compress(one.files, counted))
    return hashlib.sha256("".join(names).encode()).digest()[:16]


def _before_appends(dataset: Manifest) -> bytes:
    """A hash of the files that a dataset had before its first append."""
    return _files_digest(dataset, dataset.ancestors[0] if dataset.ancestors else None)


class Destination:
    """Where a dataset will appear. Refuses at once what `publish` would refuse after all the work."""

    def __init__(self, store: Store, mode: str) -> None:
        self.store = store
        self.mode = one_of(mode, "mode", MODES)
        if mode == "create" and store.exists(manifest.NAME):
            raise _in_the_way(store)
        found = None if mode == "create" else _published(store, replace_damaged=mode == "overwrite")
        self.existing = found if mode == "append" else None
        self._to_replace = found and _manifest_digest(found)
        self.append_id = uuid.uuid4().bytes

    @property
    def samples(self) -> int:
        """How many samples are already there, which the new ones will follow."""
        return self.existing.samples if self.existing else 0

    def starting_point(self, asked: Manifest) -> Manifest:
        """An empty manifest with the settings and types that new samples must follow."""
        if self.existing is None or not self.existing.shards:
            return asked
        later = {*self.existing.index_fields} - {*self.existing.indexing.fields}
        fields = tuple(name for name in asked.indexing.fields if name not in later)
        asked = replace(asked, indexing=replace(asked.indexing, fields=fields))
        check_agrees(self.existing, asked, f"append to {self.store.url}")
        types = replace(self.existing.summary, samples=0, fields={})
        classes = max(self.existing.classes, asked.classes, key=len)
        tokenizer = fuller_record(self.existing.tokenizer, asked.tokenizer)
        return replace(
            self.existing, summary=types, shards=(), ancestors=(), appends=(), classes=classes, tokenizer=tokenizer
        )

    def publish(self, addition: Manifest, announce: Callable[[bytes, int], None] = lambda *_: None) -> Manifest:
        """Writes and returns the manifest. Before each try, `announce` gets a receipt and the earlier sample count."""
        dataset = addition
        replaced = None

        def change(current: Manifest | None, is_retry: bool) -> Manifest | None:
            nonlocal dataset, replaced
            if current and self._is_in(current, addition, is_retry):
                dataset = current
                return None
            if self.mode == "create" and (current or self.store.exists(manifest.NAME)):
                raise _in_the_way(self.store)
            dataset = self._following(current, addition)
            replaced = current and _manifest_digest(current)
            receipts = {
                "create": _files_digest(dataset),
                "overwrite": _manifest_digest(dataset),
                "append": self.append_id,
            }
            announce(receipts[self.mode], dataset.samples - addition.samples)
            return dataset

        commit(self.store, addition.files, change, replace_damaged=self.mode != "append")
        if self.mode == "overwrite" and replaced not in (None, self._to_replace):
            warnings.warn(f"This overwrite also replaced what another writer put at {self.store.url}.", stacklevel=2)
        return dataset

    def _is_in(self, current: Manifest, addition: Manifest, is_retry: bool) -> bool:
        """Whether an earlier try has published this addition, although others may have appended since."""
        if self.mode == "append":
            return self.append_id in current.appends
        changed = bool(current.appends) and _manifest_digest(current) != self._to_replace
        return is_retry and changed and _before_appends(current) == _files_digest(addition)

    def _following(self, current: Manifest | None, addition: Manifest) -> Manifest:
        """The manifest that results from publishing the addition over the current one."""
        if self.mode != "append":
            return replace(addition, appends=())
        if self.existing and not (current and _grew_from(current, self.existing)):
            raise StorageError(
                f"The dataset at {self.store.url} was replaced or removed during this append, so nothing was added. "
                "To add to what is there now, run the append again."
            )
        if current and self.existing and added_groups(current) != added_groups(self.existing):
            raise StorageError(
                f"Fields were added to or dropped from the dataset at {self.store.url} during this append, so no "
                "samples were added. Run the append again, with samples that have its present fields."
            )
        appends = (*(current.appends if current else ()), self.append_id)
        if current is None or not current.shards:
            return replace(addition, appends=appends)
        action = f"append to {self.store.url}, where another writer has just published,"
        check_agrees(current, addition, action, exactly=bool(addition.shards))
        check_tokens_kept(current, addition, f"append to {self.store.url}")
        ancestors = (*current.ancestors, len(current.shards)) if addition.shards else current.ancestors
        try:
            return replace(joined(current, addition), ancestors=ancestors, appends=appends)
        except InputError as error:
            raise error.at(self.store.url, None, advice="Another writer has just added those.") from None


def _grew_from(current: Manifest, earlier: Manifest) -> bool:
    """Whether `current` begins with all the shards of `earlier`."""
    return _files_digest(current, len(earlier.shards)) == _files_digest(earlier)


def _in_the_way(store: Store) -> ExistsError:
    """The error for a new dataset at a URL that already holds one."""
    if (found := _published(store, replace_damaged=True)) and found.limit:
        return ExistsError(
            f"{store.url} holds only a first look, made with --limit {found.limit}. Pass --overwrite to replace it."
        )
    return ExistsError(
        f"{store.url} already holds a dataset. Pass --overwrite to replace it or --append to add to it "
        '(in a Writer, mode="overwrite" or mode="append").'
    )
