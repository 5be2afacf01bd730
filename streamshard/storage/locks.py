"""Locks on files, which end with their process and which a forked child does not keep."""

from __future__ import annotations

import contextlib
import io
import os
import threading
import time
import weakref
from collections.abc import Iterator

import filelock

_MARKER_EXPIRY = 60.0
_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()
_opening = threading.RLock()


def _close_in_child() -> None:
    """Closes the lockable files in a forked child, which would else keep its parent's locks after its death."""
    _opening.release()
    for file in list(_files):
        with contextlib.suppress(OSError):
            file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_close_in_child)


@contextlib.contextmanager
def open_lockable(path: str, mode: str, create: bool = False) -> Iterator[io.FileIO]:
    """Opens a file for `acquire`, without following a symbolic link. The lock ends with the block."""
    more = getattr(os, "O_NOFOLLOW", 0) | (os.O_CREAT if create else 0)
    with _opening:
        file = io.FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | more, 0o666))
        _files.add(file)
    with file:
        try:
            yield file
        finally:
            # Closing is not enough: a child that is forked just then gets a copy that it does not know of.
            with contextlib.suppress(OSError, ValueError):
                filelock.unlock_descriptor(file.fileno())


def acquire(file: io.FileIO, seconds: float = 0) -> bool | None:
    """Locks the file. Returns whether that succeeded within `seconds`, or None on a file system without locks."""
    deadline = time.monotonic() + seconds
    pause = 0.001 if seconds < 10 else 0.01
    try:
        # `filelock.FileLock` needs a file of its own and took 365 µs against 27, which would double the cost of
        # adding a block to the cache.
        while not filelock.lock_descriptor(file.fileno(), blocking=False):
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
    except OSError:  # Mounts say "no locks" with many numbers, some of which have no name, such as 524.
        return None
    return True


@contextlib.contextmanager
def marker(path: str, seconds: float) -> Iterator[bool]:
    """Stands in for a lock by creating a file, and gives whether that succeeded in time.

    A dead holder's file is taken over at once on its own machine, and elsewhere after a minute. A holder that stalls
    for so long is overtaken too, so this suits only what can be repaired.
    """
    lock = filelock.SoftFileLock(path)
    with contextlib.suppress(FileNotFoundError):
        if time.time() - os.stat(path).st_mtime > _MARKER_EXPIRY:
            lock.break_lock()
    with contextlib.suppress(filelock.Timeout):
        lock.acquire(max(0, seconds), poll_interval=0.005)
    try:
        yield lock.is_locked
    finally:
        lock.release()


def is_at(file: io.FileIO, path: str) -> bool:
    """Whether the open file still has this name. A lock on one that was removed keeps nobody out."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False
