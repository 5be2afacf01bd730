"""Reading from a web server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import fsspec

from streamshard.storage.backends.base import Backend, behind_proxy
from streamshard.storage.responses import Fetched, Receiver, range_headers


class Http(Backend):
    shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._files = fsspec.filesystem("http", **{"get_client": _http_client, **options, "skip_instance_cache": True})

    def path(self, root: str, name: str) -> str:
        folder, mark, query = root.partition("?")
        return f"{folder.rstrip('/')}/{name}{mark}{query}" if name else root

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Fetched:
        headers = {**files.kwargs.get("headers", {}), **range_headers(start, end)}
        session = await files.set_session()
        async with session.get(files.encode_url(path), **{**files.kwargs, "headers": headers}) as response:
            response.raise_for_status()
            about = response.headers
            return await Receiver(about.get("Content-Range"), about.get("ETag"), start, end).read_from(
                response.content.read
            )


async def _http_client(**options: Any) -> Any:
    import aiohttp

    # aiohttp's default ends every transfer after five minutes, however well it is going.
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
    return aiohttp.ClientSession(**{"timeout": timeout, "trust_env": behind_proxy(), **options})
