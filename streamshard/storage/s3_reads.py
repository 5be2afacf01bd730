"""Reading S3 objects with little CPU.

botocore spends milliseconds on building, signing and parsing a request. A signature need not cover the range, so one
signed request for a shard is sent again for its other ranges, through the same client's connections.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from streamshard.storage.answers import BUSY, Refusal, refusal_in

_FRESH_SECONDS = 240  # S3 accepts a signature for 15 minutes.
_KEPT = 4096


class Body(NamedTuple):
    read: Callable[[int], Awaitable[bytes]]
    content_range: str | None
    etag: str | None


@dataclass
class _Signed:
    range: str
    made: float
    request: Any = None


_signing: contextvars.ContextVar[_Signed | None] = contextvars.ContextVar("signing", default=None)


class S3Reads:
    """For one s3fs object, and only on its event loop."""

    def __init__(self) -> None:
        self._signed: dict[str, _Signed] = {}

    @contextlib.asynccontextmanager
    async def get(self, files: Any, path: str, wanted: str | None) -> AsyncIterator[Body]:
        """`wanted` is the Range header. s3fs's `cat_file` would hide the answer's headers."""
        bucket, key, version = files.split_path(path)
        client = await files.get_s3(bucket)
        if wanted and (raw := await self._resend(client, path, wanted)):
            with contextlib.closing(raw):
                yield Body(raw.content.read, raw.headers.get("Content-Range"), raw.headers.get("ETag"))
            return
        signed = _Signed(wanted, time.monotonic()) if wanted else None
        _signing.set(signed)
        client.meta.events.register("before-send.s3.GetObject", _add_range, unique_id="streamshard-range")
        more = {**files.req_kw, **({"VersionId": version} if version else {})}
        response = await files._call_s3("get_object", Bucket=bucket, Key=key, **more)
        if signed and signed.request:
            self._signed[path] = signed
            if len(self._signed) > _KEPT:
                del self._signed[next(iter(self._signed))]
        with contextlib.closing(response["Body"]) as body:
            yield Body(body.read, response.get("ContentRange"), response.get("ETag"))

    async def _resend(self, client: Any, path: str, wanted: str) -> Any:
        """None if a full request is needed: it renews the signature, follows redirects and explains a refusal."""
        signed = self._signed.get(path)
        if signed is None or time.monotonic() - signed.made > _FRESH_SECONDS:
            return None
        request = copy.copy(signed.request)
        request.headers = {**request.headers, "Range": wanted}
        response = await client._endpoint.http_session.send(request)
        if response.status_code in (200, 206):
            return response.raw
        response.raw.close()
        if response.status_code in BUSY:
            raise Refusal(response.status_code, response.headers)
        self._signed.pop(path, None)
        return None


async def explaining_head(call: Callable[..., Awaitable[Any]], method: str, *arguments: Any, **options: Any) -> Any:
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
