"""Reading from a web server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamshard.storage.backends.base import Backend
from streamshard.storage.chained_urls import split_query
from streamshard.storage.responses import Fetched


class Http(Backend):
    shows_progress = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from streamshard.storage.backends.http_files import HttpFiles  # It needs aiohttp, which is optional.

        self._files = HttpFiles(**options)

    def path(self, root: str, name: str) -> str:
        """The URL of the file `name` in the folder `root`, with the folder's query kept at its end."""
        folder, query = split_query(root)
        return f"{folder.rstrip('/')}/{name}{query}" if name else root

    async def fetch(self, path: str, start: int, end: int | None, files: Any) -> Fetched:
        answer: tuple[Fetched, object] = await files.read_range(path, start, end)
        return answer[0]
