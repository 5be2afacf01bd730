"""The files of one dataset, on any fsspec file system."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from streamshard.errors import CorruptDataError, ExistsError, NotFoundError, StorageError, StreamshardError

Url = str | os.PathLike[str]
COUNTERS = ("requests", "bytes_fetched", "retries", "cache_hits", "cache_misses", "damaged_blocks")


class Entry(NamedTuple):
    size: int
    modified: float  # In seconds since 1970, or 0 where the storage does not say.


class Store:
    """Reads and writes whole files and ranges. It pickles, and makes its file system anew in each process."""

    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None = None) -> None:
        self._given = self.url = os.fspath(url).rstrip("/") or "/"
        self._options = dict(storage_options or {})
        self.counters = dict.fromkeys(COUNTERS, 0)
        self._opened: tuple[int, Any, str] | None = None
        with self._errors(""):
            files, root = self._open()
        self.local = isinstance(files, LocalFileSystem)
        if self.local:
            self._given = root  # Stays right if the working directory changes.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def count(self, counter: str, amount: int = 1) -> None:
        self.counters[counter] += amount

    def url_of(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url

    def exists(self, name: str) -> bool:
        with self._errors(name):
            files, root = self._open()
            files.invalidate_cache()
            return bool(files.exists(f"{root}/{name}"))

    def read(self, name: str) -> bytes:
        with self._errors(name):
            files, root = self._open()
            return bytes(files.cat_file(f"{root}/{name}"))

    def read_range(self, name: str, start: int, end: int) -> bytes:
        with self._errors(name):
            files, root = self._open()
            if self.local:
                with open(f"{root}/{name}", "rb") as file:
                    file.seek(start)
                    data = file.read(end - start)
            else:
                data = files.cat_file(f"{root}/{name}", start=start, end=end)
        if len(data) != end - start:
            reason = f"expected {end - start} bytes and got {len(data)}; the file is truncated"
            raise CorruptDataError(reason, shard=self.url_of(name), offset=start)
        return data

    def write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        """Makes the file appear whole or not at all."""
        with self._errors(name):
            files, root = self._open()
            if self.local:
                _write_local(*posixpath.split(f"{root}/{name}"), data, replace)
            else:
                files.pipe_file(f"{root}/{name}", data, **({} if replace else {"mode": "create"}))

    def join(self, name: str, pieces: Sequence[str]) -> None:
        """Writes the content of other files, end to end, without holding it all."""
        with self._errors(name):
            files, root = self._open()
            with files.open(f"{root}/{name}", "wb") as file:
                for piece in pieces:
                    file.write(self.read(piece))

    def listing(self, folder: str = "") -> dict[str, Entry]:
        """The files that lie directly in the dataset's folder, or in one inside it, by the names that `read` takes."""
        with contextlib.suppress(NotFoundError), self._errors(folder):
            files, root = self._open()
            files.invalidate_cache()
            found = [one for one in files.ls(posixpath.join(root, folder), detail=True) if one["type"] != "directory"]
            return {posixpath.join(folder, posixpath.basename(one["name"])): _entry(one) for one in found}
        return {}

    def remove(self, names: Sequence[str]) -> None:
        """Files that are already gone are no error. A folder goes with its last file."""
        files, root = self._open()
        for name in names:
            with contextlib.suppress(NotFoundError), self._errors(name):
                files.rm_file(f"{root}/{name}")
        for folder in {posixpath.dirname(name) for name in names} - {""} if self.local else ():
            with contextlib.suppress(OSError):
                os.rmdir(f"{root}/{folder}")

    def _open(self) -> tuple[Any, str]:
        # An s3fs object does not survive a fork.
        if self._opened is None or self._opened[0] != os.getpid():
            files, root = fsspec.core.url_to_fs(self._given, **self._options)
            self._opened = os.getpid(), files, root
        return self._opened[1:]

    @contextlib.contextmanager
    def _errors(self, name: str) -> Iterator[None]:
        url = self.url_of(name)
        try:
            yield
        except StreamshardError:
            raise
        except FileNotFoundError:
            raise NotFoundError(f"{url} does not exist. Check the URL.") from None
        except FileExistsError:
            raise ExistsError(f"{url} already exists.") from None
        except Exception as error:  # Each backend has exceptions of its own.
            if "InvalidRange" in f"{error} {error.__cause__}":
                raise CorruptDataError("the file is truncated", shard=url) from error
            raise StorageError(f"{url}: {error}") from error


def meant_as(name: str) -> str | None:
    """The name that a half-written file would have got."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{32}\.partial", posixpath.basename(name))
    return match[1] if match else None


def _entry(details: Mapping[str, Any]) -> Entry:
    moment = next((details[key] for key in ("mtime", "LastModified", "last_modified", "created") if key in details), 0)
    seconds = moment.timestamp() if hasattr(moment, "timestamp") else moment
    return Entry(int(details["size"] or 0), seconds if isinstance(seconds, int | float) else 0)


def _write_local(folder: str, name: str, data: bytes, replace: bool) -> None:
    os.makedirs(folder, exist_ok=True)
    partial = f"{folder}/.{name}.{uuid.uuid4().hex}.partial"
    try:
        with open(partial, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(partial, f"{folder}/{name}")
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
