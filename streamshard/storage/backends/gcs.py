"""Google Cloud Storage, through gcsfs."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from streamshard.storage import attempts
from streamshard.storage.backends.base import Backend, behind_proxy
from streamshard.storage.refusals import Refusal
from streamshard.storage.responses import Fetched, is_encoded
from streamshard.storage.web_pages import WebPage, check_not_a_page, is_html


class _CompressedRange(Exception):
    """A range of an object that is stored with `Content-Encoding: gzip`. It cannot be unpacked by itself."""


class Gcs(Backend):
    """gcsfs has no switch for its retries and drops a refusal's headers, so its HTTP session is listened to."""

    shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import aiohttp

        super().__init__(url, {**options, "skip_instance_cache": True})
        files = self._files
        listener = aiohttp.TraceConfig()
        listener.on_request_start.append(self._starting)
        listener.on_request_end.append(self._answered)
        listener.on_request_exception.append(self._failed)
        listeners = [*files.session_kwargs.get("trace_configs", ()), listener]
        files.session_kwargs = {"trust_env": behind_proxy(), **files.session_kwargs, "trace_configs": listeners}

    def fetch(self, path: str, start: int, end: int | None, files: Any) -> Any:
        """Reads a range. An object that is stored with gzip encoding is read whole, and then cut."""
        try:
            return super().fetch(path, start, end, files)
        except _CompressedRange:
            return Fetched(files.cat_file(path)[start:end], range_ignored=True)

    @staticmethod
    async def _starting(session: Any, context: Any, request: Any) -> None:
        """aiohttp's hook for the start of a request. It lets the current attempt cancel that request."""
        attempts.note_request()

    @staticmethod
    async def _answered(session: Any, context: Any, request: Any) -> None:
        """aiohttp's hook for a response. It raises refusals and web pages before gcsfs can retry or hide them."""
        response = request.response
        try:
            if response.status in (401, 407):
                raise Refusal(response.status, response.headers)
            if response.status == 206 and is_encoded(response.headers):
                raise _CompressedRange
            if response.status == 200:
                await _check_not_a_page(response)
            if wait := attempts.note_answer(response.status, response.headers):
                await response.read()  # Frees the connection.
                await asyncio.sleep(wait)
        except BaseException:
            response.close()
            raise

    @staticmethod
    async def _failed(session: Any, context: Any, request: Any) -> None:
        """aiohttp's hook for a failed request. Before any answer, it raises `ConnectionError` for our own retry."""
        attempt = attempts.current.get()
        error = request.exception
        is_failure = isinstance(error, Exception) and not isinstance(error, _CompressedRange)
        if attempt and not attempt.answered and is_failure:
            raise ConnectionError(str(error) or type(error).__name__) from error


async def _check_not_a_page(response: Any) -> None:
    """Raises `WebPage` if a successful response is a web page in place of an object or of the API's answer."""
    content_type = response.headers.get("Content-Type")
    if response.url.query.get("alt") == "media":
        check_not_a_page(response.url.path, content_type, await response.read())
    elif is_html(content_type) and await response.read():
        raise WebPage
