"""S3 and its like, through s3fs, read with little CPU.

botocore spends milliseconds on building, signing and parsing a request. A signature need not cover the range, so one
signed request for a shard is sent again for its other ranges, through the same client's connections.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import fsspec

from streamshard.storage import attempts
from streamshard.storage.backends import private_names
from streamshard.storage.backends.base import Backend
from streamshard.storage.refusals import BUSY, Refusal, refusal_in
from streamshard.storage.responses import Fetched, Receiver, range_headers

_CONNECTIONS = 256  # Two loaders of 32 ranges, each with a second request, for a few datasets.
_FRESH_SECONDS = 240  # S3 accepts a signature for 15 minutes.
_KEPT = 4096


class _Body(NamedTuple):
    read: Callable[[int], Awaitable[bytes]]
    content_range: str | None
    etag: str | None


@dataclass
class _Signed:
    range: str
    made: float
    request: Any = None


_signing: contextvars.ContextVar[_Signed | None] = contextvars.ContextVar("signing", default=None)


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
            return await Receiver(body.content_range, body.etag, start, end).read_from(body.read)

    def _make(self) -> Any:
        files = fsspec.filesystem("s3", **{**self._options, "skip_instance_cache": True})
        files.retries, files.read_timeout = 1, 60
        once = {"retries": {"total_max_attempts": 1}}
        files.config_kwargs = {"max_pool_connections": _CONNECTIONS, **files.config_kwargs, **once}
        files.streamshard_reads = _SignedReads()  # Its signatures go when these credentials do.
        private_names.wrap_s3_calls(files, functools.partial(attempts.watched, _explaining_head))
        return files


class _SignedReads:
    """Keeps a signed request for each file. It serves one s3fs object, and only on that object's event loop."""

    def __init__(self) -> None:
        self._signed: dict[str, _Signed] = {}

    @contextlib.asynccontextmanager
    async def get(self, files: Any, path: str, wanted: str | None) -> AsyncIterator[_Body]:
        """Requests a file, with `wanted` as the Range header. s3fs's `cat_file` would hide the answer's headers."""
        bucket, key, version = files.split_path(path)
        client = await files.get_s3(bucket)
        if wanted and (raw := await self._resend(client, path, wanted)):
            with contextlib.closing(raw):
                yield _Body(raw.content.read, raw.headers.get("Content-Range"), raw.headers.get("ETag"))
            return
        signed = _Signed(wanted, time.monotonic()) if wanted else None
        _signing.set(signed)
        client.meta.events.register("before-send.s3.GetObject", _add_range, unique_id="streamshard-range")
        more = {**files.req_kw, **({"VersionId": version} if version else {})}
        response = await private_names.call_s3(files, "get_object", Bucket=bucket, Key=key, **more)
        if signed and signed.request:
            self._signed[path] = signed
            if len(self._signed) > _KEPT:
                del self._signed[next(iter(self._signed))]
        with contextlib.closing(response["Body"]) as body:
            yield _Body(body.read, response.get("ContentRange"), response.get("ETag"))

    async def _resend(self, client: Any, path: str, wanted: str) -> Any:
        """Sends the file's signed request again, or gives None if it must be signed, redirected or explained anew."""
        signed = self._signed.get(path)
        if signed is None or time.monotonic() - signed.made > _FRESH_SECONDS:
            return None
        request = copy.copy(signed.request)
        request.headers = {**request.headers, "Range": wanted}
        response = await private_names.send_signed(client, request)
        if response.status_code in (200, 206):
            return response.raw
        response.raw.close()
        if response.status_code in BUSY:
            raise Refusal(response.status_code, response.headers)
        self._signed.pop(path, None)
        return None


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
    if signed := _signing.get():
        request.headers["Range"], signed.request = signed.range, request
