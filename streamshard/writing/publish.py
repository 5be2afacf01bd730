"""Turning stored shards into a dataset, by writing the manifest last."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from streamshard.errors import ExistsError, SettingsError
from streamshard.format import manifest, summary
from streamshard.storage.store import Store
from streamshard.writing.shards import Written

MODES = ("create", "overwrite", "append")


def starting_point(store: Store, mode: str) -> manifest.Manifest | None:
    """The dataset to append to, if any. Refuses at once what `publish` would refuse after all the work."""
    if mode not in MODES:
        raise SettingsError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    if mode == "overwrite" or not store.exists(manifest.NAME):
        return None
    if mode == "create":
        raise _in_the_way(store)
    return manifest.decode(store.read(manifest.NAME), store.url_of(manifest.NAME))


def extend(base: manifest.Manifest, written: Sequence[Written]) -> manifest.Manifest:
    """The dataset with more shards at its end."""
    return replace(
        base,
        summary=functools.reduce(summary.merge, (one.summary for one in written), base.summary),
        shards=(*base.shards, *(one.shard for one in written)),
        ancestors=(*base.ancestors, len(base.shards)) if base.shards and written else base.ancestors,
    )


def publish(store: Store, dataset: manifest.Manifest, *, replacing: bool) -> None:
    try:
        store.write(manifest.NAME, manifest.encode(dataset), replace=replacing)
    except ExistsError:
        raise _in_the_way(store) from None


def _in_the_way(store: Store) -> ExistsError:
    return ExistsError(
        f"{store.url} already holds a dataset. Pass --overwrite to replace it or --append to add to it "
        '(in a Writer, mode="overwrite" or mode="append").'
    )
