"""S3 and its like, through s3fs, read with little CPU.

botocore builds and signs one request for a folder. Its ranges are then read with that request: on plain connections
where the client's settings allow it, and otherwise through the client's own.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

import fsspec

from streamshard.storage import attempts
from streamshard.storage.attempts import InlineAttempt, Steps
from streamshard.storage.backends import private_names
from streamshard.storage.backends.base import Backend
from streamshard.storage.backends.connections import LARGEST_RANGE, Connections, Route
from streamshard.storage.backends.s3_signatures import PLAIN_NAME, SignedRequest
from streamshard.storage.refusals import BUSY, Refusal, refusal_in
from streamshard.storage.responses import Fetched, Receiver, range_headers
from streamshard.storage.web_pages import WebPage, is_html

_CONNECTIONS = 256  # Two loaders of 32 ranges, each with a second request, for a few datasets.
_KEPT = 4096
_IDLE_SECONDS = 12  # S3 closes a connection after 20.


class _Body(NamedTuple):
    read: Callable[[int], Awaitable[bytes]]
    headers: Mapping[str, str]


@dataclass
class _Sending:
    range: str | None
    request: Any = None  # The last that botocore has sent, after any redirect.


_sending: contextvars.ContextVar[_Sending | None] = contextvars.ContextVar("sending", default=None)


class S3(Backend):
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

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Fetched:
        async with files.streamshard_reads.get(files, path, range_headers(start, end).get("Range")) as body:
            return await Receiver(path, body.headers, start, end).read_from(body.read)

    def fetch_inline(self, path: str, start: int, end: int) -> InlineAttempt | None:
        files = self._files
        steps = files.streamshard_reads.get_inline(path, start, end)
        return InlineAttempt(steps, files) if steps else None

    def _make(self) -> Any:
        files = fsspec.filesystem("s3", **{**self._options, "skip_instance_cache": True})
        files.retries, files.read_timeout = 1, 60
        once = {"retries": {"total_max_attempts": 1}}
        files.config_kwargs = {"max_pool_connections": _CONNECTIONS, **files.config_kwargs, **once}
        files.streamshard_reads = _SignedReads()  # Its signatures go when these credentials do.
        private_names.wrap_s3_calls(files, functools.partial(attempts.watched, _refusing_pages))
        return files


class _SignedReads:
    """Keeps a signed request for each folder, or else file, of one s3fs object. Only its event loop adds to them."""

    def __init__(self) -> None:
        self._signed: dict[str, tuple[SignedRequest, Connections | None]] = {}
        self._connections: dict[Route, Connections] = {}

    def get_inline(self, path: str, start: int, end: int) -> Steps[Fetched] | None:
        signed, connections = self._find(path, SignedRequest.serves)
        if not (signed and connections and connections.usable and 0 < end - start <= LARGEST_RANGE):
            return None
        return connections.read(signed.head(path.rpartition("/")[2]), start, end, signed.expire)

    @contextlib.asynccontextmanager
    async def get(self, files: Any, path: str, wanted: str | None) -> AsyncIterator[_Body]:
        """Requests a file, with `wanted` as the Range header. s3fs's `cat_file` would hide the answer's headers."""
        bucket, key, version = files.split_path(path)
        client = await files.get_s3(bucket)
        if wanted and (raw := await self._resend(client, path, wanted)):
            with contextlib.closing(raw):
                yield _Body(raw.content.read, raw.headers)
            return
        sending, made = _Sending(wanted), time.monotonic()
        _sending.set(sending)
        client.meta.events.register("before-send.s3.GetObject", _add_range, unique_id="streamshard-range")
        more = {**files.req_kw, **({"VersionId": version} if version else {})}
        response = await private_names.call_s3(files, "get_object", Bucket=bucket, Key=key, **more)
        with contextlib.closing(response["Body"]) as body:
            if sending.request and not self._find(path)[0]:
                await self._keep(client, path, sending.request, made)
            yield _Body(body.read, response["ResponseMetadata"]["HTTPHeaders"])

    def _find(
        self, path: str, will_do: Callable[[SignedRequest], bool] = lambda signed: signed.fresh
    ) -> tuple[SignedRequest | None, Connections | None]:
        folder, _, name = path.rpartition("/")
        for place in (f"{folder}/", path) if PLAIN_NAME.fullmatch(name) else (path,):
            if (found := self._signed.get(place)) and will_do(found[0]):
                return found
        return None, None

    async def _keep(self, client: Any, path: str, request: Any, made: float) -> None:
        folder, _, name = path.rpartition("/")
        secret = route = connections = None
        with contextlib.suppress(AttributeError, KeyError):  # Where a private name has moved, reading is only slower.
            secret = await private_names.secret_key(client) if "Authorization" in request.headers else None
            route = _route(client, urlsplit(request.url))
        signed = SignedRequest(request, name, secret, made)
        if route:
            connections = self._connections.get(route) or self._connections.setdefault(route, Connections(route))
            await connections.look_up()
        self._signed[f"{folder}/" if signed.neighbours else path] = signed, connections
        if len(self._signed) > _KEPT:
            del self._signed[next(iter(self._signed))]

    async def _resend(self, client: Any, path: str, wanted: str) -> Any:
        """Sends a signed request again, or gives None if it must be signed, redirected or explained anew."""
        if (signed := self._find(path)[0]) is None:
            return None
        request = copy.copy(signed.request)
        request.url, headers = signed.url_and_headers(path.rpartition("/")[2])
        request.headers = {**headers, "Range": wanted}
        response = await private_names.send_signed(client, request)
        if response.status_code in (200, 206):
            return response.raw
        response.raw.close()
        if response.status_code in BUSY:
            raise Refusal(response.status_code, response.headers)
        signed.expire()
        return None


def _route(client: Any, url: SplitResult) -> Route | None:
    """How the client reaches the URL's server, or None if a plain connection would not do just the same."""
    config = client.meta.config
    connector = dict(getattr(config, "connector_args", None) or {})
    idle = connector.pop("keepalive_timeout", None) or _IDLE_SECONDS
    if connector or "@" in url.netloc or not private_names.connects_directly(client, url.geturl()):
        return None
    tls = private_names.tls_context(client) if url.scheme == "https" else None
    if url.scheme != "http" and not tls:
        return None
    port = url.port or (443 if tls else 80)
    return Route(
        url.hostname or "", port, tls, config.connect_timeout or math.inf, config.read_timeout or math.inf, idle
    )


async def _refusing_pages(call: Callable[..., Awaitable[Any]], method: str, *arguments: Any, **options: Any) -> Any:
    """botocore would take a web page for an empty listing, a file's details or a write that succeeded."""
    response = await _explaining_head(call, method, *arguments, **options)
    headers = response["ResponseMetadata"]["HTTPHeaders"]
    # A stored page has an ETag, and a body that is read is checked by its receiver.
    is_checked = "etag" in headers or method == "get_object"
    is_empty = response["ResponseMetadata"]["HTTPStatusCode"] == 204 or headers.get("content-length") == "0"
    if is_html(headers.get("content-type")) and not (is_checked or is_empty):
        raise WebPage
    return response


async def _explaining_head(call: Callable[..., Awaitable[Any]], method: str, *arguments: Any, **options: Any) -> Any:
    """S3's answer to HEAD has no body, so a 400 could mean anything. The same request as a GET gives the reason."""
    try:
        return await call(method, *arguments, **options)
    except OSError as error:
        if method != "head_object" or getattr(refusal_in(error), "status", 0) != 400:
            raise
    with contextlib.suppress(FileNotFoundError):
        (await call("get_object", *arguments, **options))["Body"].close()
    return await call(method, *arguments, **options)  # The cause has passed, or is HEAD itself.


def _add_range(request: Any, **_: Any) -> None:
    if sending := _sending.get():
        sending.request = request
        if sending.range:
            request.headers["Range"] = sending.range
