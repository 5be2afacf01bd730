"""fsspec's file system for web servers, made to send a URL as it was signed and to tell a file's true size."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from streamshard.storage.backends.base import behind_proxy
from streamshard.storage.responses import Fetched, Receiver, is_encoded, range_headers
from streamshard.storage.web_pages import PAGE_HEAD_BYTES

_LEFT_ALONE = "%/:?[]@!$&'()*+,;="
_LONE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")


class HttpFiles(HTTPFileSystem):  # type: ignore[misc]
    cachable = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"get_client": _client, **options})

    def encode_url(self, url: str) -> yarl.URL:
        """The URL as it is sent. One with a query may be signed, so its escapes, such as %2F, stay as they are."""
        usual: yarl.URL = super().encode_url(url)
        given = urlsplit(url)
        if not given.query:
            return usual
        rest = _LONE_PERCENT.sub("%25", quote(f"{given.path}?{given.query}", _LEFT_ALONE))
        return yarl.URL(f"{usual.scheme}://{usual.raw_authority}{rest}", encoded=True)

    async def read_range(self, url: str, start: int, end: int | None) -> tuple[Fetched, Mapping[str, str]]:
        """A range of the content, or with no `end` all of it, and the headers of the answer."""
        response = await self._request(url, range_headers(start, end))
        if response.status == 206 and is_encoded(response.headers):
            # That is a range of the compressed bytes, which cannot be unpacked by itself.
            response.close()
            response = await self._request(url, range_headers(0, None))
        async with response:
            return await Receiver(url, response.headers, start, end).read_from(response.content.read), response.headers

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """A file's size and version, from a GET of its start. HEAD would hide a web page, and may be forbidden."""
        try:
            head, headers = await self.read_range(url, 0, PAGE_HEAD_BYTES)
        except aiohttp.ClientResponseError as error:
            if error.status == 416:
                return {"name": url, "type": "file", "size": 0}
            raise FileNotFoundError(url) from error
        versions = {name: headers.get(name) for name in ("ETag", "Digest", "Last-Modified")}
        return {"name": url, "type": "file", "size": head.size, **versions}

    async def _request(self, url: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        """Sends a GET with these further headers, and returns the open response. An error status raises."""
        session = await self.set_session()
        options = {**self.kwargs, "headers": {**self.kwargs.get("headers", {}), **headers}}
        response: aiohttp.ClientResponse = await session.get(self.encode_url(url), **options)
        response.raise_for_status()
        return response


async def _client(**options: Any) -> aiohttp.ClientSession:
    """An aiohttp session that limits only silence, uses any proxy that is set, and keeps a redirect's escapes."""
    # aiohttp's default ends every transfer after five minutes, however well it is going.
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
    defaults: dict[str, Any] = {"timeout": timeout, "trust_env": behind_proxy(), "requote_redirect_url": False}
    return aiohttp.ClientSession(**defaults | options)
