"""fsspec's file systems, with their own retries off, and with reads that notice what the server really sent."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import tokenize

from streamshard.storage import attempts, local
from streamshard.storage.s3_reads import S3Reads

_CONNECTIONS = 256  # Two loaders of 32 ranges, each with a second request, for a few datasets.
_PROGRESS_BYTES = 16 << 10  # A body that comes in less than this is dripping, not moving.
_READ_BYTES = 4 << 20


class Piece(NamedTuple):
    """A range as the server gave it. It is short only where the file seems to end."""

    data: bytes
    size: int | None = None  # Of the whole file.
    etag: str = ""
    range_ignored: bool = False


class Backend:
    """Any file system. `fetch(path, start, end, files)` is a method or a coroutine."""

    renewable = False  # Whether connecting again can find other credentials.
    atomic = False  # Whether two writes of the same bytes can safely overlap.

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._files = fsspec.core.url_to_fs(url, **options)[0]
        self.local = isinstance(self._files, LocalFileSystem)
        # Files inside one archive share its position, so a request must end before the next one starts.
        self.direct = self.local or "::" in url or url.startswith("memory:")

    def files(self) -> Any:
        return self._files

    def renew(self, stale: Any) -> None:
        pass

    def root(self, url: str) -> str:
        return str(self._files._strip_protocol(url.split("::")[0]))

    def path(self, root: str, name: str) -> str:
        return f"{root}/{name}" if name else root

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Any:
        if end is None:
            return Piece(bytes(files.cat_file(path)))
        if not self.local:
            data = files.cat_file(path, start=start, end=end)
            return Piece(data[start:end], range_ignored=True) if len(data) > end - start else Piece(data)
        return Piece(local.read_range(path, start, end))


class _Http(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.local = self.direct = False
        self._files = fsspec.filesystem("http", **{"get_client": _http_client, **options, "skip_instance_cache": True})

    def path(self, root: str, name: str) -> str:
        folder, mark, query = root.partition("?")
        return f"{folder.rstrip('/')}/{name}{mark}{query}" if name else root

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Piece:
        headers = {**files.kwargs.get("headers", {}), "Accept-Encoding": "identity", **_range(start, end)}
        session = await files.set_session()
        async with session.get(files.encode_url(path), **{**files.kwargs, "headers": headers}) as response:
            response.raise_for_status()
            about = response.headers
            return await _receive(response.content.read, about.get("Content-Range"), about.get("ETag"), start, end)


class _S3(Backend):
    atomic = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.local = self.direct = False
        self._options, self._lock = options, threading.Lock()
        self._files, self._connected = self._make(), False
        self.renewable = not (self._files.key or self._files.anon or "aws_access_key_id" in self._files.client_kwargs)

    def files(self) -> Any:
        with self._lock:
            if not self._connected:
                self._files.connect()
                self._connected = True
            return self._files

    def renew(self, stale: Any) -> None:
        """botocore renews a role's credentials by itself, but reads a file or the environment once a session."""
        with self._lock:
            if self.renewable and stale is self._files:
                self._files, self._connected = self._make(), False

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Piece:
        async with files.streamshard_reads.get(files, path, _range(start, end).get("Range")) as body:
            return await _receive(body.read, body.content_range, body.etag, start, end)

    def _make(self) -> Any:
        files = fsspec.filesystem("s3", **{**self._options, "skip_instance_cache": True})
        files.retries, files.read_timeout = 1, 60
        once = {"retries": {"total_max_attempts": 1}}
        files.config_kwargs = {"max_pool_connections": _CONNECTIONS, **files.config_kwargs, **once}
        files.streamshard_reads = S3Reads()  # Its signatures go when these credentials do.
        files._call_s3 = functools.partial(_watched, files._call_s3)
        return files


# Those of a parent process stay here unused: they do not work after a fork, and closing them would harm the parent.
_shared: dict[tuple[int, str], Backend] = {}


def connect(url: str, options: Mapping[str, Any]) -> Backend:
    """Makes no request. Datasets and input files with the same options share their connections."""
    kind = None if "::" in url.partition("?")[0] else _KINDS.get(url.partition("://")[0] if "://" in url else "")
    if kind is None:
        return Backend(url, options)
    environment = [(name, os.environ[name]) for name in os.environ if name.startswith("AWS_")]
    key = os.getpid(), tokenize(kind, options, environment)
    return _shared.get(key) or _shared.setdefault(key, kind(url, options))


_KINDS = {"s3": _S3, "s3a": _S3, "http": _Http, "https": _Http}


async def _http_client(**options: Any) -> Any:
    import aiohttp

    # aiohttp's default ends every transfer after five minutes, however well it is going.
    options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=10, sock_read=60))
    return aiohttp.ClientSession(**options)


async def _watched(call: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
    """Each page of a listing and each part of an upload is progress, and can be called off."""
    if attempt := attempts.current.get():
        attempt.adopt_task()
    response = await call(*arguments, **options)
    attempts.note_progress()
    return response


def _range(start: int, end: int | None) -> dict[str, str]:
    return {} if end is None else {"Range": f"bytes={start}-{end - 1}"}


async def _receive(
    read: Callable[[int], Awaitable[bytes]], content_range: str | None, etag: str | None, start: int, end: int | None
) -> Piece:
    """Keeps no more than was asked for, whatever the server sends."""
    sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", content_range or "")
    position, size = (int(sent[1]), int(sent[2]) if sent[2] != "*" else None) if sent else (0, None)
    if position > start:
        raise ConnectionError(f"the server sent bytes from {position} in place of {start}")
    parts, noted = [], position
    while (end is None or position <= end) and (part := await read(_READ_BYTES)):
        if position + len(part) > start:
            parts.append(part[max(0, start - position) : None if end is None else end - position])
        position += len(part)
        if position - noted >= _PROGRESS_BYTES:
            noted = position
            attempts.note_progress()
    if size is not None and position < min(size, end or size):
        raise ConnectionError("the response was cut short")
    return Piece(b"".join(parts), size, etag or "", end is not None and not sent)
