"""Any of fsspec's file systems, made to read exact ranges."""

from __future__ import annotations

import contextlib
import functools
import threading
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import BaseCache
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from streamshard.storage import attempts, chained_urls, local_ranges
from streamshard.storage.responses import Fetched

T = TypeVar("T")


class Backend:
    """A connection to a file system. A subclass may make `fetch`, which reads a range, a coroutine."""

    local = False
    direct = False  # Whether a request runs on its caller's thread, where it can be neither timed nor sent twice.
    renewable = False  # Whether connecting again can find other credentials.
    atomic = False  # Whether two writes of the same bytes can safely overlap.
    shows_progress = False  # Whether a long listing can be told from one that has stalled.
    serves_ranges = False  # Whether a range of any file can be had without the rest, so that no answer need show it.

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._files, self._root = fsspec.core.url_to_fs(url, **options)
        self.local = isinstance(self._files, LocalFileSystem)
        self.direct = self.local or url.startswith("memory:")

    def files(self) -> Any:
        """The fsspec file system that the next attempt should use."""
        return self._files

    def renew(self, stale: Any) -> None:
        """Connects anew after the file system `stale` was denied access. By default it does nothing."""
        pass

    def root(self, url: str) -> str:
        """The URL as a path of the file system. Datasets that share a backend all name their protocol."""
        return str(fsspec.core.strip_protocol(url) if "://" in url else self._root)

    def path(self, root: str, name: str) -> str:
        """The file system's path of the file `name` in the folder `root`, or with no name of that folder."""
        return f"{root}/{name}" if name and root else name or root

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Any:
        """Makes one attempt at a range, or with no `end` at the whole file, and returns it as `Fetched`."""
        if end is None:
            return Fetched(bytes(files.cat_file(path)))
        if self.local:
            return Fetched(local_ranges.read_range(path, start, end))
        real = files.fs if isinstance(files, DirFileSystem) else files
        if isinstance(real, AbstractArchiveFileSystem | FTPFileSystem):
            # All of its files share one position or one connection, and fsspec hands it to every dataset there.
            with vars(real).setdefault("streamshard_lock", threading.Lock()):
                attempts.note_progress()
                data = _read_exactly(files, path, start, end)
        elif not real.async_impl and type(real).cat_file is AbstractFileSystem.cat_file:
            data = _read_exactly(files, path, start, end)
        else:
            data = files.cat_file(path, start=start, end=end)
        return Fetched(data[start:end], range_ignored=True) if len(data) > end - start else Fetched(data)

    def fetch_inline(self, path: str, start: int, end: int, patience: float) -> Fetched | None:
        """Makes a cheap first try at a range on this thread, or gives None to leave that to the retry policy.

        A try that is worth repeating raises `Refusal` or `ConnectionError`.
        """
        if self.local:
            with contextlib.suppress(OSError):
                return Fetched(local_ranges.read_range(path, start, end))
        return None

    def list_folder(self, folder: str, most: int | None, deep: bool, files: Any) -> tuple[list[Any], str | None]:
        """fsspec's details of a folder's entries, and the path at which the listing stopped, or None if it is whole.

        A backend that lists in order may stop after `most` entries, and with `deep` go into the subfolders too.
        """
        return files.ls(folder, detail=True), None

    def call(self, work: Callable[[Any, str], T], path: str, files: Any) -> T:
        """Makes one attempt at any request other than a read."""
        return work(files, path)


class Chain(Backend):
    """A chained URL. It is opened with the first request, since opening an archive reads it, which may need retries."""

    direct = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        for protocol in {chained_urls.protocol_of(link) for link in chained_urls.links(url)} & {"http", "https"}:
            given = options.get(protocol, {})
            options[protocol] = {
                "encoded": "?" in url,  # It may be signed.
                **given,
                "client_kwargs": {"trust_env": behind_proxy(), **given.get("client_kwargs", {})},
            }
        self._open = functools.cache(lambda: fsspec.core.url_to_fs(url, **options)[0])

    def files(self) -> Any:
        return self._open()

    def root(self, url: str) -> str:
        outer = chained_urls.links(url)[0]
        return super().root(outer) if chained_urls.protocol_of(outer) else ""


def _read_exactly(files: Any, path: str, start: int, end: int) -> bytes:
    """Reads a range without the 5 MiB more that fsspec would fetch. Not every backend's `open` takes a `cache_type`."""
    with files.open(path, "rb") as file:
        if isinstance(file, AbstractBufferedFile) and file.cache.name not in ("all", "mmap"):
            file.cache = BaseCache(0, file.cache.fetcher, file.size)
        file.seek(start)
        return bytes(file.read(end - start))


def behind_proxy() -> bool:
    """Whether a proxy is set. aiohttp looks only if told to, and then spends two threads' time on every request."""
    return bool(urllib.request.getproxies().keys() & {"http", "https"})
