"""Replacing a file on the condition that nobody else has since it was read.

A disk has a lock for this, and S3 has conditional requests. Where neither works, a writer takes a lease by listing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from streamshard.errors import StorageError
from streamshard.storage import local
from streamshard.storage.store import Store

LOCK = ".publishing.lock"
LEASE = re.compile(r"\.[0-9a-f]{32}\.turn")  # Writers of every release must know one another's leases.
LEASE_EXPIRY = 60.0
_MOST_REFUSALS = 6
_MARK = "streamshard"
_REFUSED = {"PreconditionFailed", "ConditionalRequestConflict", "OperationAborted", "NoSuchKey", "404", "409", "412"}
_UNKNOWN = {"NotImplemented", "InvalidArgument", "InvalidRequest", "400", "501"}

# Reads the file and gives its next content. With True, an earlier one may have been written, and changed since.
Change = Callable[[bool], bytes | None]
_jitter = random.SystemRandom()  # Leaves the caller's random state alone, and differs after a fork.


def update(store: Store, name: str, change: Change) -> None:
    """Writes what `change` makes of the file, unless that is None. If another writer comes between, it asks again."""
    if store.call(name, _obeys_conditions, writes=0):
        return _update_on_s3(store, name, change)
    with _exclusive(store) as still_ours:
        if (data := change(False)) is not None:
            still_ours()
            store.write(name, data)
    return None


@contextlib.contextmanager
def holding_off_updates(store: Store) -> Iterator[None]:
    """Keeps every `update` out meanwhile, on a disk. Elsewhere it does nothing, as a kill would leave a lease."""
    with _exclusive(store) if store.local else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _exclusive(store: Store) -> Iterator[Callable[[], None]]:
    """Holds the store's lock, or else a lease, and yields a function that raises if that has been lost."""
    with contextlib.ExitStack() as stack:
        held = store.local and store.call(LOCK, lambda _, path: stack.enter_context(local.locked(path)))
        yield (lambda: None) if held else stack.enter_context(_lease(store))


@contextlib.contextmanager
def _lease(store: Store) -> Iterator[Callable[[], None]]:
    """Holds the sole right to write, and yields a function that raises if that has been lost.

    Of two writers that each leave a note and then list, at least one sees the other's note, and steps back.
    A note expires by the clock of the one who waits, so the machines' clocks need not agree.
    """
    first_seen: dict[str, float] = {}

    def still_ours() -> None:
        """Raises `StorageError` if another writer has removed our note as expired."""
        if not store.exists(mine):
            raise StorageError(f"Publishing to {store.url} took so long that another writer went ahead. Try again.")

    for attempt in itertools.count():
        mine = f".{uuid.uuid4().hex}.turn"
        try:
            store.write(mine, b"")
            others = [name for name in store.listing() if LEASE.fullmatch(name) and name != mine]
            if not others:
                yield still_ours
                return
        finally:
            store.remove([mine])
        now = time.monotonic()
        store.remove([name for name in others if now - first_seen.setdefault(name, now) > LEASE_EXPIRY])
        _pause(attempt)


def _pause(attempt: int) -> None:
    """Sleeps for a random time, whose limit doubles with each attempt up to about two seconds."""
    time.sleep(_jitter.uniform(0, 0.03 * 2 ** min(attempt, 6)))


def _update_on_s3(store: Store, name: str, change: Change) -> None:
    """Does `update` with writes that hold only if the file's ETag is unchanged, and tries until one does."""
    # The HTTP client repeats a request by itself, so any refusal may be caused by our own write.
    mark = uuid.uuid4().hex
    refusals = 0
    last = None
    data = None
    for attempt in itertools.count():
        # The tag first: content that is newer than its tag only costs a round.
        tag, marked = store.call(name, _tag)
        if marked == mark or (attempt and tag and marked is None and store.read(name) == data):
            return
        if (data := change(attempt > 0)) is None:
            return
        refusals = refusals + 1 if attempt and tag == last else 0
        last = tag
        if refusals > _MOST_REFUSALS:
            raise StorageError(f"{store.url_of(name)}: the server refuses a conditional write whose condition holds.")
        # Some servers compare a tag only without its quotes.
        condition = {"IfMatch": tag.strip('"') if refusals % 2 else tag} if tag else {"IfNoneMatch": "*"}
        put = functools.partial(_put, Body=data, Metadata={_MARK: mark}, **condition)
        if store.call(name, put, writes=len(data)):
            return
        _pause(attempt)


def _put(files: Any, path: str, **request: Any) -> bool:
    """Sends one PutObject request to S3, and returns False if its condition was refused."""
    bucket, key, _ = files.split_path(path)
    try:
        files.call_s3("put_object", Bucket=bucket, Key=key, **request)
    except OSError as error:
        if not _codes(error) & _REFUSED or "NoSuchBucket" in _codes(error):
            raise
        return False
    finally:
        files.invalidate_cache(path)
    return True


def _tag(files: Any, path: str) -> tuple[str | None, str | None]:
    """The ETag, and the mark of the update that wrote the file."""
    bucket, key, _ = files.split_path(path)
    try:
        reply = files.call_s3("head_object", Bucket=bucket, Key=key, **files.req_kw)
    except FileNotFoundError:
        return None, None
    return reply["ETag"], {name.lower(): value for name, value in reply.get("Metadata", {}).items()}.get(_MARK)


def _obeys_conditions(files: Any, path: str) -> bool:
    """Whether the server heeds a write's condition. Some silently do not, so one that cannot hold is tried."""
    if not hasattr(files, "call_s3"):
        return False
    folder, _, name = path.rpartition("/")
    trial = f"{folder}/{local.partial_name(name)}"
    try:
        if not _put(files, trial, Body=b"", IfMatch=f'"{"0" * 32}"'):
            return True
    except Exception as error:
        # An old botocore refuses the argument itself.
        if _codes(error) & _UNKNOWN or "Unknown parameter" in str(error):
            return False
        raise
    files.rm_file(trial)
    return False


def _codes(error: BaseException | None) -> set[str]:
    """The server's own code and HTTP status. s3fs turns them into different exceptions from version to version."""
    while error is not None:
        if isinstance(reply := getattr(error, "response", None), dict):
            return {
                str(reply.get("Error", {}).get("Code")),
                str(reply.get("ResponseMetadata", {}).get("HTTPStatusCode")),
            }
        error = error.__cause__ or error.__context__
    return set()
