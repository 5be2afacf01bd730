"""Reading ranges from S3 with little CPU: urllib3 on URLs that botocore presigns.

botocore spends milliseconds on each request, but one presigned URL serves all the ranges of its file. This is only a
range's first try. After any trouble botocore's own client takes over, so no message is made from a presigned request.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import ssl
import time
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import fsspec.asyn
import urllib3
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

from streamshard.storage.refusals import BUSY, Refusal
from streamshard.storage.responses import Fetched, Receiver, range_headers
from streamshard.storage.threads import check_cancelled

_VALID_SECONDS = 1200  # Of a URL. It outlasts its use, in case the clocks differ.
_REUSE_SECONDS = 600  # botocore renews a role's credentials 15 minutes before they expire.
_REST_SECONDS = 60  # After a refusal. A bucket's policy may forbid presigned URLs altogether.
_MOST_URLS = 16_384
_LONGEST_PATIENCE = 2.0  # Seconds. A waiting socket cannot be cancelled, and so slow a server leaves CPU to spare.
_READ_BYTES = 256 << 10

_reading = contextvars.ContextVar("reading", default=False)
for _logger in ("botocore.auth", "urllib3.connection", "urllib3.connectionpool"):  # These would log the signed URL.
    logging.getLogger(_logger).addFilter(lambda record: not _reading.get())


class _Presigned(NamedTuple):
    pool: urllib3.HTTPConnectionPool
    target: str  # The URL's path and query.
    headers: dict[str, str]  # Those that the signature covers, as for requester-pays or SSE-C.


class PresignedReads:
    """The presigned URLs and the connections of one s3fs file system, for any number of threads."""

    def __init__(self, files: Any, max_connections: int) -> None:
        self._files = files
        self._max_connections = max_connections
        self._regions: dict[str, str | None] = {}  # By bucket, once botocore has read from it.
        self._headers: dict[str, str] = {}
        self._urls: dict[str, _Presigned | None] = {}
        self._forget_at = 0.0
        self._rest_until = 0.0

    async def prepare(self, path: str) -> tuple[Any, dict[str, Any]]:
        """The botocore client and the parameters of a GetObject for this file, to be sent or presigned."""
        files = self._files
        bucket, key, version = files.split_path(path)
        client = await files.get_s3(bucket)
        for event, handler in (
            ("before-parameter-build", _note_bucket),
            ("choose-signer", _keep_version_4),
            ("before-sign", self._before_signing),
            ("after-call", self._note_region),
        ):
            client.meta.events.register(f"{event}.s3.GetObject", handler, unique_id=f"streamshard-presigned-{event}")
        known = client.meta.service_model.operation_model("GetObject").input_shape.members
        given = {**files.s3_additional_kwargs, **files.req_kw, "Bucket": bucket, "Key": key, "VersionId": version}
        return client, {name: value for name, value in given.items() if name in known and value is not None}

    def read(self, path: str, start: int, end: int, patience: float) -> Fetched | None:
        """Reads a range on this thread, or gives None if only botocore can read it now.

        Raises:
            Refusal: The server is busy, and may have said how long to wait.
            ConnectionError: Anything else went wrong, such as `patience` seconds without progress.
        """
        if patience > _LONGEST_PATIENCE or time.monotonic() < self._rest_until:
            return None
        token = _reading.set(True)
        try:
            presigned = self._url(path, patience)
            return _get(presigned, path, start, end, patience) if presigned else None
        except CancelledError:
            raise
        except Refusal as refusal:
            if refusal.status in BUSY:
                raise
            self._rest()
        except (urllib3.exceptions.SSLError, urllib3.exceptions.NewConnectionError):
            self._rest()
        except Exception:  # Its words may hold the signed URL. If the cause lasts, botocore meets it too.
            pass
        finally:
            _reading.reset(token)
        raise ConnectionError("no complete answer")

    def _rest(self) -> None:
        """Forgets the presigned URLs, and leaves all reads to botocore for a minute."""
        self._urls = {}
        self._rest_until = time.monotonic() + _REST_SECONDS

    def _url(self, path: str, timeout: float) -> _Presigned | None:
        """A file's presigned URL, made if need be. None before botocore has read the bucket, or if only it can."""
        if time.monotonic() > self._forget_at or len(self._urls) > _MOST_URLS:
            self._urls = {}
            self._forget_at = time.monotonic() + _REUSE_SECONDS
        urls = self._urls
        if path not in urls and self._files.split_path(path)[0] in self._regions:
            urls[path] = fsspec.asyn.sync(self._files.loop, self._presign, path, timeout=timeout)
        return urls.get(path)

    async def _presign(self, path: str) -> _Presigned | None:
        """Presigns a GET of the file. Returns None if only botocore's connections follow the client's settings."""
        client, parameters = await self.prepare(path)
        url = await client.generate_presigned_url("get_object", parameters, _VALID_SECONDS)
        parsed = urllib3.util.parse_url(url)
        config = client.meta.config
        proxies = get_environ_proxies(url) if config.proxies is None else config.proxies
        own_connector = set(config.connector_args or ()) - {"keepalive_timeout"}
        unverified = self._files.client_kwargs.get("verify") is False
        if proxies.get(parsed.scheme) or own_connector or unverified or config.client_cert or parsed.auth:
            return None
        return _Presigned(self._pools.connection_from_url(url), parsed.request_uri, self._headers)

    @functools.cached_property
    def _pools(self) -> urllib3.PoolManager:
        """The connection pools, which trust the certificates that botocore does."""
        bundle = (
            self._files.client_kwargs.get("verify")
            or self._files.session.get_config_variable("ca_bundle")
            or os.environ.get("REQUESTS_CA_BUNDLE", True)
        )
        context = ssl.create_default_context(cafile=get_cert_path(bundle))
        return urllib3.PoolManager(maxsize=self._max_connections, ssl_context=context)

    def _note_region(self, http_response: Any, context: dict[str, Any], **_: Any) -> None:
        """botocore's hook after a GetObject. It records the region in which the bucket has answered."""
        if http_response.status_code < 300:
            self._regions[context["streamshard_bucket"]] = context.get("signing", {}).get("region")

    def _before_signing(self, request: Any, **_: Any) -> None:
        """Has a URL presigned for the bucket's region and not the client's, and keeps the headers to sign."""
        context = request.context
        if context.get("is_presign_request"):
            context.setdefault("signing", {})["region"] = self._regions[context["streamshard_bucket"]]
            self._headers = dict(request.headers)


def _note_bucket(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """botocore's hook before a GetObject. It notes the bucket for later hooks, and keeps the regional host."""
    context["streamshard_bucket"] = params["Bucket"]
    context["use_global_endpoint"] = False  # A presigned URL would name another host than the client's requests do.


def _keep_version_4(signature_version: object, **_: Any) -> str | None:
    """Chooses signature version 4 for presigning. In older regions botocore takes 2, which new buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


def _get(presigned: _Presigned, path: str, start: int, end: int, patience: float) -> Fetched:
    """Reads a range from a presigned URL. Raises `TimeoutError` after `patience` seconds without progress."""
    response = presigned.pool.urlopen(
        "GET",
        presigned.target,
        headers=presigned.headers | range_headers(start, end),
        timeout=patience,
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )
    with response:  # This closes the connection, unless the body was read to its end.
        if response.status >= 300:
            raise Refusal(response.status, response.headers)
        receiver = Receiver(path, response.headers, start, end)
        while receiver.add(response.read1(_READ_BYTES)):
            check_cancelled()
            if time.monotonic() - receiver.moved > patience:
                raise TimeoutError
    return receiver.result()
