"""Turning stored shards into a dataset, by writing the manifest last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from streamshard.errors import ExistsError, NotFoundError, SettingsError
from streamshard.format import manifest, summary
from streamshard.format.indexing import Indexing
from streamshard.format.manifest import Manifest
from streamshard.format.shard import Shard
from streamshard.storage.store import Store

MODES = ("create", "overwrite", "append")


def mode_of(append: bool, overwrite: bool) -> str:
    if append and overwrite:
        raise SettingsError("--append and --overwrite exclude each other. Pass one.")
    return "append" if append else "overwrite" if overwrite else "create"


def asked_indexing(length: str | None, length_scale: float | None, index: str | Sequence[str]) -> Indexing:
    if length_scale is not None and (length is None or not 0 < length_scale < math.inf):
        raise SettingsError("length_scale must be a positive number, given together with length.")
    return Indexing(length, length_scale, tuple(dict.fromkeys([index] if isinstance(index, str) else index)))


def read_manifest(store: Store) -> Manifest:
    try:
        data = store.read(manifest.NAME)
    except NotFoundError:
        advice = "Check the URL; a conversion that has not finished leaves no dataset."
        raise NotFoundError(f"There is no dataset at {store.url}: it has no {manifest.NAME}. {advice}") from None
    return manifest.decode(data, store.url_of(manifest.NAME))


class Destination:
    """Where a dataset will appear. Refuses at once what `publish` would refuse after all the work."""

    def __init__(self, store: Store, mode: str) -> None:
        if mode not in MODES:
            raise SettingsError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
        self.store, self.mode = store, mode
        self.existing: Manifest | None = None
        if mode != "overwrite" and store.exists(manifest.NAME):
            if mode == "create":
                raise _in_the_way(store)
            self.existing = read_manifest(store)

    @property
    def samples(self) -> int:
        """Those that the new ones will follow."""
        return self.existing.samples if self.existing else 0

    def starting_point(self, asked: Manifest) -> Manifest:
        """An empty manifest with the settings and types that new samples must follow."""
        if self.existing is None or not self.existing.shards:
            return asked
        check_agrees(self.existing, asked, f"append to {self.store.url}")
        types = replace(self.existing.summary, samples=0, fields={})
        classes = max(self.existing.classes, asked.classes, key=len)
        return replace(self.existing, summary=types, shards=(), ancestors=(), classes=classes)

    def with_addition(self, addition: Manifest) -> Manifest:
        """The dataset as it will be."""
        if self.existing is None or not self.existing.shards:
            return addition
        before = self.existing
        ancestors = (*before.ancestors, len(before.shards)) if addition.shards else before.ancestors
        return replace(joined(before, addition), ancestors=ancestors)

    def publish(self, addition: Manifest) -> Manifest:
        dataset = self.with_addition(addition)
        replacing = self.mode == "overwrite" or self.existing is not None
        try:
            self.store.write(manifest.NAME, manifest.encode(dataset), replace=replacing)
        except ExistsError:
            raise _in_the_way(self.store) from None
        return dataset


def joined(first: Manifest, second: Manifest) -> Manifest:
    """The samples of one and then the other, whose settings must agree. Raises `InputError` if their types conflict."""
    places = [second.indexing.fields.index(name) for name in first.indexing.fields]
    shards: Sequence[Shard] = [replace(one, columns=tuple(one.columns[n] for n in places)) for one in second.shards]
    return replace(
        first,
        summary=summary.merge(first.summary, second.summary),
        shards=(*first.shards, *shards),
        classes=max(first.classes, second.classes, key=len),
    )


def check_agrees(have: Manifest, asked: Manifest, action: str, exactly: bool = False) -> None:
    """Unless `exactly`, a setting that was left out is taken from the dataset."""
    shared = min(len(have.classes), len(asked.classes))
    for name, old, new in (
        *zip(("length", "length_scale", "index"), _settings(have.indexing), _settings(asked.indexing), strict=True),
        ("tokenizer", have.tokenizer, asked.tokenizer),
        ("classes", have.classes[:shared], asked.classes[:shared]),
    ):
        if (new or exactly) and new != old:
            raise SettingsError(f"Cannot {action} with {name}={new!r:.300}: the dataset was written with {old!r:.300}.")


def _settings(indexing: Indexing) -> tuple[object, ...]:
    return indexing.length, indexing.length_scale, sorted(indexing.fields)


def _in_the_way(store: Store) -> ExistsError:
    return ExistsError(
        f"{store.url} already holds a dataset. Pass --overwrite to replace it or --append to add to it "
        '(in a Writer, mode="overwrite" or mode="append").'
    )
