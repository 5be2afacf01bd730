"""Turning stored shards into a dataset, by writing the manifest last."""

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
from streamshard.storage import conditional
from streamshard.storage.failures import NoBucketError
from streamshard.storage.store import Store
from streamshard.writing.agreement import added_groups, check_agrees, check_tokens_kept, fuller_record, joined

MODES = ("create", "overwrite", "append")


def _published(store: Store, whole_only: bool) -> Manifest | None:
    """The manifest, if there is one. With `whole_only` a damaged one counts as none, so that it can be overwritten."""
    try:
        return read_manifest(store)
    except NoBucketError:
        raise
    except NotFoundError:
        pass
    except StreamshardError as error:
        if not whole_only or isinstance(error, StorageError):
            raise
    return None


def has_receipt(store: Store, mode: str, receipt: bytes) -> bool:
    """Whether the publishing that announced this receipt took place."""
    dataset = _published(store, whole_only=mode == "overwrite")
    if dataset is None or mode == "append":
        return dataset is not None and receipt in dataset.appends
    # What an overwrite was to replace may begin with the same shards.
    return receipt == (_whole(dataset) if mode == "overwrite" else _before_appends(dataset))


def _whole(dataset: Manifest) -> bytes:
    return hashlib.sha256(manifest.encode(dataset)).digest()[:16]


def _digest(dataset: Manifest, shards: int | None = None) -> bytes:
    """Tells apart the files of a dataset's first so many shards, whatever fields were added to them."""
    counted = [True, *(not group.added for group in dataset.groups)]
    names = (file.name for one in dataset.shards[:shards] for file in itertools.compress(one.files, counted))
    return hashlib.sha256("".join(names).encode()).digest()[:16]


def _before_appends(dataset: Manifest) -> bytes:
    return _digest(dataset, dataset.ancestors[0] if dataset.ancestors else None)


class Destination:
    """Where a dataset will appear. Refuses at once what `publish` would refuse after all the work."""

    def __init__(self, store: Store, mode: str) -> None:
        self.store, self.mode = store, one_of(mode, "mode", MODES)
        if mode == "create" and store.exists(manifest.NAME):
            raise _in_the_way(store)
        found = None if mode == "create" else _published(store, whole_only=mode == "overwrite")
        self.existing = found if mode == "append" else None
        self._to_replace = found and _whole(found)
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
        dataset, replaced = addition, None

        def attempt(unsure: bool) -> bytes | None:
            nonlocal dataset, replaced
            current = _published(self.store, whole_only=self.mode != "append")
            if current and self._is_in(current, addition, unsure):
                dataset = current
                return None
            if self.mode == "create" and (current or self.store.exists(manifest.NAME)):
                raise _in_the_way(self.store)
            dataset, replaced = self._following(current, addition), current and _whole(current)
            receipts = {"create": _digest(dataset), "overwrite": _whole(dataset), "append": self.append_id}
            announce(receipts[self.mode], dataset.samples - addition.samples)
            self._check_stored(addition.files)
            return manifest.encode(dataset)

        conditional.update(self.store, manifest.NAME, attempt)
        if self.mode == "overwrite" and replaced not in (None, self._to_replace):
            warnings.warn(f"This overwrite also replaced what another writer put at {self.store.url}.", stacklevel=2)
        return dataset

    def _is_in(self, current: Manifest, addition: Manifest, unsure: bool) -> bool:
        """Whether an earlier try went through, although others have appended since."""
        if self.mode == "append":
            return self.append_id in current.appends
        changed = bool(current.appends) and _whole(current) != self._to_replace
        return unsure and changed and _before_appends(current) == _digest(addition)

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
                f"Fields were added to the dataset at {self.store.url} during this append, so no samples were added. "
                "Run the append again, with samples that have those fields."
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

    def _check_stored(self, shards: Sequence[Shard]) -> None:
        stored = self.store.listing() if shards else {}
        for one in shards:
            if stored.get(one.name) != one.size:
                raise StorageError(
                    f"{self.store.url_of(one.name)} was removed or changed after it was written, so nothing was "
                    "published. Was `streamshard clean --unfinished` running? Write the samples again."
                )


def _grew_from(current: Manifest, earlier: Manifest) -> bool:
    return _digest(current, len(earlier.shards)) == _digest(earlier)


def _in_the_way(store: Store) -> ExistsError:
    return ExistsError(
        f"{store.url} already holds a dataset. Pass --overwrite to replace it or --append to add to it "
        '(in a Writer, mode="overwrite" or mode="append").'
    )
