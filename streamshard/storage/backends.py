"""fsspec's file systems, made to read exact ranges, to show their progress and to leave waiting to the retry policy."""

from __future__ import annotations

import asyncio
import functools
import os
import threading
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import BaseCache
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from fsspec.utils import tokenize

from streamshard.storage import attempts, chains, local
from streamshard.storage.answers import Refusal
from streamshard.storage.pieces import PROGRESS_BYTES, Piece, Receiver, range_headers
from streamshard.storage.s3_reads import S3Reads, explaining_head

_CONNECTIONS = 256  # Two loaders of 32 ranges, each with a second request, for a few datasets.
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")  # Variables of the environment that a connection depends on.


class Backend:
    """Any file system. `fetch(path, start, end, files)` is a method or a coroutine."""

    local = False
    direct = False  # Whether a request runs on its caller's thread, where it can be neither timed nor sent twice.
    renewable = False  # Whether connecting again can find other credentials.
    atomic = False  # Whether two writes of the same bytes can safely overlap.
    shows_progress = False  # Whether a long listing can be told from one that has stalled.

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._files = fsspec.core.url_to_fs(url, **options)[0]
        self.local = isinstance(self._files, LocalFileSystem)
        self.direct = self.local or url.startswith("memory:")

    def files(self) -> Any:
        return self._files

    def renew(self, stale: Any) -> None:
        pass

    def root(self, url: str) -> str:
        return str(self._files._strip_protocol(url))

    def path(self, root: str, name: str) -> str:
        return f"{root}/{name}" if name and root else name or root

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Any:
        if end is None:
            return Piece(bytes(files.cat_file(path)))
        if self.local:
            return Piece(local.read_range(path, start, end))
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
        return Piece(data[start:end], range_ignored=True) if len(data) > end - start else Piece(data)


class _Chain(Backend):
    """It is opened with the first request, since opening an archive reads it, and that may need retries too."""

    direct = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        for protocol in {chains.protocol_of(link) for link in chains.links(url)} & {"http", "https"}:
            given = options.get(protocol, {})
            options[protocol] = {
                **given,
                "client_kwargs": {"trust_env": _behind_proxy(), **given.get("client_kwargs", {})},
            }
        self._open = functools.cache(lambda: fsspec.core.url_to_fs(url, **options)[0])

    def files(self) -> Any:
        return self._open()

    def root(self, url: str) -> str:
        outer = chains.links(url)[0]
        protocol = chains.protocol_of(outer)
        return str(fsspec.get_filesystem_class(protocol)._strip_protocol(outer)) if protocol else ""


class _Http(Backend):
    shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._files = fsspec.filesystem("http", **{"get_client": _http_client, **options, "skip_instance_cache": True})

    def path(self, root: str, name: str) -> str:
        folder, mark, query = root.partition("?")
        return f"{folder.rstrip('/')}/{name}{mark}{query}" if name else root

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Piece:
        headers = {**files.kwargs.get("headers", {}), **range_headers(start, end)}
        session = await files.set_session()
        async with session.get(files.encode_url(path), **{**files.kwargs, "headers": headers}) as response:
            response.raise_for_status()
            about = response.headers
            return await Receiver(about.get("Content-Range"), about.get("ETag"), start, end).read_from(
                response.content.read
            )


class _S3(Backend):
    atomic = shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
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
        async with files.streamshard_reads.get(files, path, range_headers(start, end).get("Range")) as body:
            return await Receiver(body.content_range, body.etag, start, end).read_from(body.read)

    def _make(self) -> Any:
        files = fsspec.filesystem("s3", **{**self._options, "skip_instance_cache": True})
        files.retries, files.read_timeout = 1, 60
        once = {"retries": {"total_max_attempts": 1}}
        files.config_kwargs = {"max_pool_connections": _CONNECTIONS, **files.config_kwargs, **once}
        files.streamshard_reads = S3Reads()  # Its signatures go when these credentials do.
        files._call_s3 = functools.partial(_watched, explaining_head, files._call_s3)
        files.call_s3 = functools.partial(fsspec.asyn.sync, files.loop, files._call_s3)
        return files


class _Gcs(Backend):
    """gcsfs has no switch for its retries and drops a refusal's headers, so its HTTP session is listened to."""

    shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import aiohttp

        super().__init__(url, {**options, "skip_instance_cache": True})
        files, listener = self._files, aiohttp.TraceConfig()
        listener.on_request_end.append(self._answered)
        listener.on_request_exception.append(self._failed)
        listeners = [*files.session_kwargs.get("trace_configs", ()), listener]
        files.session_kwargs = {"trust_env": _behind_proxy(), **files.session_kwargs, "trace_configs": listeners}
        files._call = functools.partial(_watched, files._call)

    @staticmethod
    async def _answered(session: Any, context: Any, request: Any) -> None:
        response = request.response
        try:
            if response.status in (401, 407):
                raise Refusal(response.status, response.headers)
            if wait := attempts.note_answer(response.status, response.headers):
                await response.read()  # Frees the connection.
                await asyncio.sleep(wait)
        except BaseException:
            response.close()
            raise

    @staticmethod
    async def _failed(session: Any, context: Any, request: Any) -> None:
        attempt, error = attempts.current.get(), request.exception
        if attempt and not attempt.answered and isinstance(error, Exception):
            raise ConnectionError(str(error) or type(error).__name__) from error


class _Hub(Backend):
    """Reads a range with one request. The Hub's own files read ahead, list their folder first, and retry unseen."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import get_session

        # With more workers, a listing's pages would arrive on threads that no attempt knows of.
        super().__init__(url, {"max_workers": 1, **options, "skip_instance_cache": True})
        self._lock = threading.Lock()
        self.shows_progress = hasattr(get_session(), "event_hooks")  # Before version 1, the client was requests.

    def files(self) -> Any:
        from huggingface_hub import get_session

        # The library replaces its client after a failure.
        if self.shows_progress and self._answered not in (hooks := get_session().event_hooks["response"]):
            hooks.append(self._answered)
        return self._files

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Piece:
        from huggingface_hub import get_session

        session: Any = get_session()
        url, headers = self._url(path), files._api._build_hf_headers() | range_headers(start, end)
        send = session.stream if self.shows_progress else functools.partial(session.request, stream=True)
        with send("GET", url, headers=headers, timeout=60) as response:
            if response.status_code >= 300:
                raise Refusal(response.status_code, response.headers)
            receiver = Receiver(response.headers.get("Content-Range"), None, start, end)
            for part in response.iter_bytes() if self.shows_progress else response.iter_content(PROGRESS_BYTES):
                if not receiver.add(part):
                    break
        return receiver.piece()

    def _url(self, path: str) -> str:
        from huggingface_hub import hf_hub_url

        try:
            with self._lock:  # Only the first asks the Hub about the repository, which has a lower limit than files.
                file = self._files.resolve_path(path)
        except FileNotFoundError:
            self._files.invalidate_cache()  # It may be there, or open to us, the next time.
            raise
        if not hasattr(file, "repo_id"):  # It is in a bucket.
            return str(self._files.url(path))
        where = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": self._files.endpoint}
        return str(hf_hub_url(file.repo_id, file.path_in_repo, **where))

    @staticmethod
    def _answered(response: Any) -> None:
        attempts.note_answer(response.status_code, response.headers)  # The library does the waiting.


_KINDS = {"s3": _S3, "s3a": _S3, "http": _Http, "https": _Http}
_KINDS_BY_PACKAGE = {"gcsfs": _Gcs, "huggingface_hub": _Hub}
# Those of a parent process stay here unused: they do not work after a fork, and closing them would harm the parent.
_shared: dict[tuple[int, str], Backend] = {}


def connect(url: str, options: Mapping[str, Any]) -> Backend:
    """Datasets and input files with the same options share their connections."""
    if len(chains.links(url)) > 1:
        return _Chain(url, options)
    protocol = chains.protocol_of(url)
    kind = _KINDS.get(protocol) or _KINDS_BY_PACKAGE.get(fsspec.get_filesystem_class(protocol).__module__.split(".")[0])
    if kind is None:
        return Backend(url, options)
    settings = [name for name in os.environ if name.startswith(_SETTINGS) or name.lower().endswith("_proxy")]
    key = os.getpid(), tokenize(kind, options, [(name, os.environ[name]) for name in settings])
    return _shared.get(key) or _shared.setdefault(key, kind(url, options))


def _read_exactly(files: Any, path: str, start: int, end: int) -> bytes:
    """fsspec's own `cat_file` fetches 5 MiB past the end. Not every backend's `open` takes a `cache_type`."""
    with files.open(path, "rb") as file:
        if isinstance(file, AbstractBufferedFile) and file.cache.name not in ("all", "mmap"):
            file.cache = BaseCache(0, file.cache.fetcher, file.size)
        file.seek(start)
        return bytes(file.read(end - start))


def _behind_proxy() -> bool:
    """aiohttp looks at the proxy variables only if told to, and then spends two threads' time on every request."""
    return bool(urllib.request.getproxies().keys() & {"http", "https"})


async def _http_client(**options: Any) -> Any:
    import aiohttp

    # aiohttp's default ends every transfer after five minutes, however well it is going.
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
    return aiohttp.ClientSession(**{"timeout": timeout, "trust_env": _behind_proxy(), **options})


async def _watched(call: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
    """Each page of a listing and each part of an upload is progress, and can be called off."""
    if attempt := attempts.current.get():
        attempt.adopt_task()
    response = await call(*arguments, **options)
    attempts.note_progress()
    return response
