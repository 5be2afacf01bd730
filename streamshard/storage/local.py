"""Changing files on a local or mounted disk: writes that survive a power cut and the lock for publishing."""

from __future__ import annotations

import contextlib
import errno
import filecmp
import io
import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Iterator

from streamshard.errors import StorageError
from streamshard.storage import locks

LOCK_WAIT = 300.0
_ENOTSUPP = 524  # Linux's own number for "not supported", which some mounts let out and Python has no name for.
_UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.ENOLCK, _ENOTSUPP}
_ATTEMPTS = 20


def partial_name(name: str) -> str:
    """A hidden, unique name under which a file is written before it is renamed to `name`."""
    return f".{name}.{uuid.uuid4().hex}.partial"


def meant_as(name: str) -> str | None:
    """The name that a half-written file would have got, or None if this is no `partial_name`."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.partial", posixpath.basename(name))
    return match[1] if match else None


def write(path: str, data: bytes) -> None:
    """Makes the file appear whole or not at all."""
    for _ in range(_ATTEMPTS):
        # Another process may remove the folder, while it is empty, or the partial file, while it is not locked.
        with contextlib.suppress(FileNotFoundError):
            return _write(path, data)
    return _write(path, data)


def _write(path: str, data: bytes) -> None:
    """Makes one try at writing a partial file, syncing it and renaming it to `path`.

    An empty file is only a sign to other running processes, so it need not outlast the machine and is not synced.
    """
    folder, name = os.path.split(path)
    _make_folder(folder)
    partial = os.path.join(folder, partial_name(name))
    try:
        with locks.open_lockable(partial, "w") as file:
            locks.acquire(file)  # Tells `is_being_written`.
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]
            if data:
                sync(file.fileno())
        rename(partial, path)  # Windows renames no open file, and some mounts store a file only as it is closed.
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
    if data:
        _sync_folder(folder)


def rename(partial: str, path: str) -> None:
    """Gives a finished file its name in one step. The caller removes `partial`, which may remain."""
    try:
        return _retry_while_open(lambda: os.replace(partial, path))
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EXDEV, errno.EEXIST, errno.EACCES):
            raise
        reason = error.strerror
        if error.errno == errno.EACCES:
            reason = f"{reason}, as when another program has it open"
    # A link is as safe for a new name. Writing in place is not, since a kill would leave half a file under it.
    with contextlib.suppress(OSError):
        return os.link(partial, path)
    if not (os.path.isfile(path) and filecmp.cmp(partial, path, shallow=False)):
        raise StorageError(
            f"Cannot write {path}: the file system refuses to rename a file to it ({reason}), and without a rename a "
            "crash could leave half a file. If the folder is a mounted bucket, give the bucket's own URL, such as "
            "s3://bucket/name. Otherwise write to a local disk, and copy the result here."
        )
    return None


def remove(path: str) -> None:
    """Removes a file. One that is already gone is no error."""
    with contextlib.suppress(FileNotFoundError):
        _retry_while_open(lambda: os.unlink(path))


def _retry_while_open(change: Callable[[], None]) -> None:
    """Calls `change`, and retries for a second if access is denied, as Windows does while a file is open."""
    for _ in range(_ATTEMPTS):
        try:
            return change()
        except PermissionError as error:
            if error.errno != errno.EACCES:
                raise
        time.sleep(0.05)
    return change()


def sync(descriptor: int) -> None:
    """Waits until the file is on the disk, if the mount offers that."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def is_being_written(path: str) -> bool:
    """Whether a partial file's writer is alive. Without locks, one that changed in the last hour counts as alive."""
    # NFS locks only a file that is open for writing.
    with contextlib.suppress(OSError), locks.open_lockable(path, "r+" if os.access(path, os.W_OK) else "r") as file:
        if (free := locks.acquire(file)) is not None:
            return not free
    try:
        return time.time() - os.stat(path).st_mtime < 3600
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked(path: str) -> Iterator[bool]:
    """Holds a lock that the kernel frees when its process dies. Gives False on a file system without locks.

    The lock is on a file, since NFS does not share a folder's lock between machines.
    """
    deadline = time.monotonic() + LOCK_WAIT
    _make_folder(os.path.dirname(path))
    while True:
        with locks.open_lockable(path, "r+", create=True) as file:
            held = locks.acquire(file, deadline - time.monotonic())
            if held is False:
                raise StorageError(f"Another process has held {path} for {LOCK_WAIT:.0f} s. Let it go on, or end it.")
            if held and not locks.is_at(file, path):  # The last holder removed it.
                continue
            try:
                yield bool(held)
            finally:
                _remove_lock(file, path)
            return


def _remove_lock(file: io.FileIO, path: str) -> None:
    """Removes the file while it is locked, so that no later holder loses it."""
    try:
        os.unlink(path)
    except PermissionError:  # Windows removes no open file, which protects a later holder just as well.
        file.close()
        with contextlib.suppress(OSError):
            os.unlink(path)
    except OSError:
        pass


def _make_folder(folder: str) -> None:
    """Creates a folder and its missing parents, so that they survive a power cut."""
    parent = os.path.dirname(folder)
    if folder != parent and not os.path.isdir(folder):  # A drive that does not exist is its own parent.
        _make_folder(parent)
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    """Waits until a folder's new names are on the disk. Windows and some mounts cannot, which is no error."""
    try:
        descriptor = os.open(folder or "/", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES, errno.EBADF, errno.EISDIR, errno.ENOENT):
            raise
