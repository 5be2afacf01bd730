"""Which shards unfinished work still needs.

A writer leaves an empty file, its claim, before it stores a shard, and removes it after it has published. So whoever
lists the shards, then the claims, and then reads the manifest, sees why each needed shard is there.
"""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Collection, Iterable, Iterator

from streamshard.errors import NotFoundError, StorageError
from streamshard.format import shard
from streamshard.storage.local import meant_as
from streamshard.storage.store import Store

FOLDER = "unfinished"
WRITER = "writer"  # Starts the name of an owner that has no journal.
_WORK = re.compile(rf"{FOLDER}/((?:{WRITER})?[0-9a-f]{{16,}})[-.](?:.*\.)?(?:pb|jsonl|rows|claim|published|running)")
_CLAIM = re.compile(rf".*\.({shard.NAME.pattern})\.claim")


def new_owner() -> str:
    """A random name under which a writer claims its shards."""
    return f"{WRITER}{uuid.uuid4().hex}"


@contextlib.contextmanager
def temporary_owner(store: Store) -> Iterator[str]:
    """Yields a new name under which to claim shards, for work that cannot resume. They are released at the end."""
    owner = new_owner()
    try:
        yield owner
    finally:
        release(store, {owner})


def store_claimed(store: Store, owner: str, name: str, data: bytes) -> None:
    """Claims a shard and stores it. It is named by its content, so one that is there and whole stays untouched."""
    store.write(f"{FOLDER}/{owner}.{name}.claim", b"")
    with contextlib.suppress(NotFoundError):
        if store.read(name) == data:
            return
    store.write(name, data)


def owner_of(name: str) -> str | None:
    """The task, conversion or writer that a file of unfinished work belongs to; None for any other file."""
    match = _WORK.fullmatch(f"{FOLDER}/{meant}" if name.startswith(FOLDER) and (meant := meant_as(name)) else name)
    return match[1] if match else None


def claimed(names: Iterable[str]) -> set[str]:
    """The names of the shards that the claims among these files stand for."""
    return {match[1] for name in names if (match := _CLAIM.fullmatch(name))}


def release(store: Store, owners: Collection[str]) -> None:
    """Removes these owners' files. A failure here must not hide whether the dataset was published."""
    with contextlib.suppress(StorageError):
        store.remove([name for name in store.listing(FOLDER) if owner_of(name) in owners])
