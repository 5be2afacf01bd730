"""Removing what no manifest and no unfinished work needs."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from streamshard.errors import NotFoundError
from streamshard.format import manifest, saved_plan, shard
from streamshard.format.manifest import no_dataset, read_manifest
from streamshard.storage import conditional, local
from streamshard.storage.store import Store, Url
from streamshard.writing import claims, skipped

_BETWEEN_LOOKS = 64


@dataclass(frozen=True)
class Cleaning:
    """The size of each file that was removed, and of each that was spared since unfinished work may need it."""

    removed: Mapping[str, int]
    spared: Mapping[str, int]


def clean(
    url: Url, *, dry_run: bool = False, unfinished: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Cleaning:
    """Removes unused shards, outdated costs and half-written files. `unfinished` abandons all unfinished work."""
    store = Store(url, storage_options)
    files = store.listing() | store.listing(claims.FOLDER)
    shards = [name for name in files if shard.NAME.fullmatch(name)]
    work = {name for name in files if claims.owner_of(name) or conditional.LEASE.fullmatch(name)}
    half_written = {
        name for name in files if local.meant_as(name) and (name in work or _has_our_name(local.meant_as(name)))
    }
    published = manifest.NAME in files
    if not (published or shards or work or half_written):
        raise no_dataset(store)
    used = _used(store)
    unused = [name for name in shards if name not in used]
    # Without a manifest, the shards may be those of a copy that is under way, or of a dataset that lost it.
    owners = {claims.owner_of(name) for name in work} if unfinished else set()
    gone = remove_unneeded(store, unused if published or unfinished else [], owners, dry_run)
    rest = {name for name in half_written if not is_being_written(store, name)} | (work if unfinished else set())
    rest |= _outdated_costs(store, files) if published else set()
    if not dry_run:
        with conditional.holding_off_updates(store) if conditional.LOCK in files else contextlib.nullcontext():
            store.remove(sorted(rest))
    removed = {name: files[name] for name in sorted({*gone, *rest})}
    return Cleaning(removed, {name: files[name] for name in sorted({*unused, *work, *half_written} - removed.keys())})


def remove_unneeded(
    store: Store, shards: list[str], abandoned: Collection[str | None], dry_run: bool = False
) -> list[str]:
    """Removes those of these shards that are neither published nor claimed, by an owner that is not `abandoned`."""
    removed = []
    shards = sorted(set(shards) - _used(store))
    # A writer may take up an old shard with the same content, so a long removal keeps looking.
    step = max(_BETWEEN_LOOKS, len(shards)) if dry_run or store.local else _BETWEEN_LOOKS
    for start in range(0, len(shards), step):
        with contextlib.nullcontext() if dry_run else conditional.holding_off_updates(store):
            live = (name for name in store.listing(claims.FOLDER) if claims.owner_of(name) not in abandoned)
            needed = claims.claimed(live) | _used(store)
            some = [name for name in shards[start : start + step] if name not in needed]
            store.remove([] if dry_run else some)
        removed += some
    return removed


def is_being_written(store: Store, name: str) -> bool:
    """Whether a process is still writing this temporary file, which only a local store can tell."""
    return store.local and store.call(name, lambda _, path: local.is_being_written(path))


def _used(store: Store) -> set[str]:
    """The names of the files that the published manifest lists, if there is one."""
    try:
        return {one.name for one in read_manifest(store).files}
    except NotFoundError:
        return set()


def _outdated_costs(store: Store, names: Collection[str]) -> set[str]:
    """Those of these files that are saved plans of another version of the dataset."""
    saved = {name: match["fingerprint"] for name in names if (match := saved_plan.NAME.fullmatch(name))}
    current = read_manifest(store).fingerprint if saved else None
    return {name for name, fingerprint in saved.items() if fingerprint != current}


def is_ours(name: str) -> bool:
    """Whether a file with this path in a dataset's folder may be replaced or removed as one of the dataset's own."""
    return bool(claims.owner_of(name)) or ("/" not in name and _has_our_name(name))


def _has_our_name(name: str | None) -> bool:
    """Whether a file is named like a manifest, shard, saved plan, lease or report of skipped records."""
    name = posixpath.basename(name or "")
    forms = (shard.NAME, saved_plan.NAME, skipped.REPORT, conditional.LEASE)
    return name == manifest.NAME or any(form.fullmatch(name) for form in forms)
