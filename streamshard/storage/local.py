"""Files on a local or mounted disk: ranges, writes that survive a power cut, and locks that end with their process."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import posixpath
import re
import time
import uuid
from collections.abc import Iterator

from streamshard.errors import StorageError

LOCK_WAIT = 300.0
_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL}
_ATTEMPTS = 20
_TRUSTED_SIZE, _TRUSTED_END = 4 << 20, 1 << 40


def partial_name(name: str) -> str:
    return f".{name}.{uuid.uuid4().hex}.partial"


def meant_as(name: str) -> str | None:
    """The name that a half-written file would have got."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.partial", posixpath.basename(name))
    return match[1] if match else None


def read_range(path: str, start: int, end: int) -> bytes:
    """Short where the file ends. It makes few system calls, since after each it must wait for the GIL again."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # The index may be wrong, and `pread` allocates all that it is asked for.
        if end - start > _TRUSTED_SIZE or end > _TRUSTED_END:
            end = min(end, os.fstat(descriptor).st_size)
        pieces = []
        while start < end and (piece := os.pread(descriptor, end - start, start)):
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)
    finally:
        os.close(descriptor)


def write(path: str, data: bytes) -> None:
    """Makes the file appear whole or not at all."""
    for _ in range(_ATTEMPTS):
        # Another process may remove the folder, while it is empty, or the partial file, before it is locked.
        with contextlib.suppress(FileNotFoundError):
            return _write(path, data)
    return _write(path, data)


def _write(path: str, data: bytes) -> None:
    folder, name = posixpath.split(path)
    _make_folder(folder)
    partial = f"{folder}/{partial_name(name)}"
    try:
        with open(partial, "wb") as file:
            _try_lock(file.fileno())  # Tells `is_being_written`.
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    _sync_folder(folder)


def is_being_written(path: str) -> bool:
    """Whether a partial file's writer is alive. Without locks, one that changed in the last hour counts as alive."""
    try:
        with open(path, "rb") as file:
            free = _try_lock(file.fileno(), fcntl.LOCK_SH)
            return time.time() - os.fstat(file.fileno()).st_mtime < 3600 if free is None else not free
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked(path: str) -> Iterator[bool]:
    """Holds a lock that the kernel frees when its process dies. Gives False on a file system without locks.

    The lock is on a file, since NFS does not share a folder's lock between machines.
    """
    deadline = time.monotonic() + LOCK_WAIT
    _make_folder(posixpath.dirname(path))
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            held = _try_lock(descriptor)
            # The last holder removed its file, so a lock on that one keeps nobody out.
            if held is None or (held and _is_at(descriptor, path)):
                try:
                    yield bool(held)
                finally:
                    with contextlib.suppress(OSError):
                        os.unlink(path)
                return
        finally:
            os.close(descriptor)
        if time.monotonic() > deadline:
            raise StorageError(f"Another process has held {path} for {LOCK_WAIT:.0f} s. Let it go on, or end it.")
        time.sleep(0.01)


def _is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return None
        if error.errno not in (errno.EAGAIN, errno.EACCES):
            raise
        return False
    return True


def _make_folder(folder: str) -> None:
    if folder and not os.path.isdir(folder):
        _make_folder(posixpath.dirname(folder))
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        _sync_folder(posixpath.dirname(folder))


def _sync_folder(folder: str) -> None:
    """A new name is on the disk only once its folder is."""
    try:
        descriptor = os.open(folder or "/", os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EACCES, errno.EBADF, errno.ENOENT):
            raise
