"""S3 and its like. s3fs makes every kind of request, and `s3_presigned.py` the first try at a range."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import fsspec
import fsspec.asyn

from streamshard.storage import attempts
from streamshard.storage.backends.base import Backend
from streamshard.storage.refusals import refusal_in
from streamshard.storage.responses import Fetched, Receiver, range_headers
from streamshard.storage.web_pages import WebPage, is_html

T = TypeVar("T")
_CONNECTIONS = 256  # Two loaders of 32 ranges, each with a second request, for a few datasets.


class S3(Backend):
    atomic = shows_progress = serves_ranges = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._connected = False
        self._reset()
        self.renewable = not (self._files.key or self._files.anon or "aws_access_key_id" in self._files.client_kwargs)

    def files(self) -> Any:
        with self._lock:
            if not self._connected:
                self._files.connect()
                self._connected = True
            return self._files

    def renew(self, stale: Any) -> None:
        """Replaces the `stale` file system, since botocore reads keys from a file or the environment only once."""
        with self._lock:
            if self.renewable and stale is self._files:
                self._reset()

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Fetched:
        """Reads a range with botocore, since s3fs's `cat_file` would hide the answer's headers and its progress."""
        client, parameters = await files.streamshard_presigned.prepare(path)
        if end is not None:
            parameters["Range"] = range_headers(start, end)["Range"]
        response = await client.get_object(**parameters)
        with contextlib.closing(response["Body"]) as body:
            return await Receiver(path, response["ResponseMetadata"]["HTTPHeaders"], start, end).read_from(body.read)

    def fetch_inline(self, path: str, start: int, end: int, patience: float) -> Fetched | None:
        fetched: Fetched | None = self._files.streamshard_presigned.read(path, start, end, patience)
        return fetched

    def list_folder(self, folder: str, most: int | None, deep: bool, files: Any) -> tuple[list[Any], str | None]:
        """Asks for the pages itself, since s3fs always fetches all of them."""
        bucket, _, prefix = folder.partition("/")
        if not most or not bucket:
            return super().list_folder(folder, most, deep, files)
        request = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "" if deep else "/", **files.req_kw}
        entries = []
        while True:
            page = files.call_s3("list_objects_v2", **request)
            for one in page.get("CommonPrefixes", ()):
                entries.append({"name": f"{bucket}/{one['Prefix']}", "type": "directory"})
            for one in page.get("Contents", ()):
                entries.append({**one, "name": f"{bucket}/{one['Key']}", "type": "file", "size": one["Size"]})
            if not page.get("IsTruncated"):
                return entries, None
            if len(entries) >= most:
                return entries, max(entry["name"] for entry in entries)
            request["ContinuationToken"] = page["NextContinuationToken"]

    def call(self, work: Callable[[Any, str], T], path: str, files: Any) -> T:
        """Runs `work` once. If a HEAD gets a 400, which has no body, a GET of the same file raises the reason."""
        try:
            return work(files, path)
        except OSError as error:
            refusal = refusal_in(error)
            if refusal is None or (refusal.operation, refusal.status) != ("HeadObject", 400):
                raise
        try:
            fsspec.asyn.sync(files.loop, self.fetch, path, 0, 1, files)
        except Exception as error:
            refusal = refusal_in(error)
            if refusal is None or refusal.status not in (404, 416):  # A folder and an empty file are no fault.
                raise
        return work(files, path)  # The cause has passed, or is HEAD itself.

    def _reset(self) -> None:
        """Makes a new file system, which finds its credentials when it connects."""
        files = fsspec.filesystem("s3", **{**self._options, "skip_instance_cache": True})

        # These come with s3fs, which is optional.
        from aiobotocore.session import AioSession

        from streamshard.storage.backends.s3_presigned import PresignedReads

        files.retries = 1
        files.read_timeout = 60
        once = {"retries": {"total_max_attempts": 1}}
        files.config_kwargs = {"max_pool_connections": _CONNECTIONS, **files.config_kwargs, **once}
        files.session = files.session or AioSession(**files.kwargs)
        files.session.register("before-call.s3", _before_call, unique_id="streamshard-before-call")
        files.session.register("after-call.s3", _after_call, unique_id="streamshard-after-call")
        files.streamshard_presigned = PresignedReads(files, _CONNECTIONS)  # Its URLs go when these credentials do.
        self._files = files
        self._connected = False


def _before_call(**_: Any) -> None:
    """botocore's hook for the start of a request. It lets the current attempt cancel that request."""
    attempts.note_request()


def _after_call(http_response: Any, model: Any, **_: Any) -> None:
    """Notes progress, and refuses a web page, which botocore would take for an empty listing or a finished write."""
    status = http_response.status_code
    if attempts.current.get() is None or status >= 300:
        return
    headers = http_response.headers
    # A stored page has an ETag, and a body that is read is checked by its receiver.
    is_checked = "etag" in headers or model.name == "GetObject"
    is_empty = status == 204 or headers.get("content-length") == "0"
    if is_html(headers.get("content-type")) and not (is_checked or is_empty):
        raise WebPage
    attempts.note_progress()
