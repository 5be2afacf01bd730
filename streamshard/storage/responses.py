"""Taking the range that was asked for out of an HTTP response, whatever the server really sent."""

from __future__ import annotations

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from streamshard.storage import attempts
from streamshard.storage.web_pages import PAGE_HEAD_BYTES, check_not_a_page

PROGRESS_BYTES = 16 << 10  # A body that comes in less than this is dripping, not moving.
_READ_BYTES = 4 << 20


class Fetched(NamedTuple):
    """A range as the server gave it. It is short only where the file seems to end."""

    data: bytes | memoryview
    size: int | None = None  # Of the whole file.
    etag: str = ""
    range_ignored: bool = False


def range_headers(start: int, end: int | None) -> dict[str, str]:
    """The headers that ask for a range of the stored bytes, or with no `end` for all of them."""
    return {"Accept-Encoding": "identity"} | ({} if end is None else {"Range": f"bytes={start}-{end - 1}"})


def is_encoded(headers: Mapping[str, str]) -> bool:
    """Whether the body is compressed in a way that the HTTP client undoes, as with `Content-Encoding: gzip`."""
    return headers.get("content-encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


class Receiver:
    """Is given the chunks of a response's body in order, and keeps no more than was asked for."""

    def __init__(self, path: str, headers: Mapping[str, str], start: int, end: int | None) -> None:
        """`headers` are looked up by their names in lower case."""
        self._path = path
        self._headers = headers
        self._start = start
        self._end = end
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", ""))
        self._is_whole = not sent
        # S3 itself sends a stored object. Even if that is text or a web page, waiting would not change it.
        self._is_stored = "etag" in headers and "x-amz-request-id" in headers
        self._position = int(sent[1]) if sent else 0
        if self._position > start:
            raise ConnectionError(f"the server sent bytes from {self._position} in place of {start}")
        plain_length = "" if is_encoded(headers) else headers.get("content-length", "")
        size = sent[2] if sent else plain_length
        self._size = int(size) if size.isdecimal() else None
        self._head = b""
        self._chunks: list[bytes] = []
        self._noted = self._position
        self.moved = time.monotonic()  # When the body last made progress.

    def add(self, chunk: bytes) -> bool:
        """Takes the next chunk of the body, and returns whether more is needed."""
        start = self._start
        end = self._end
        position = self._position
        if self._is_whole and not self._is_stored and position < PAGE_HEAD_BYTES:
            self._head += chunk[:PAGE_HEAD_BYTES]
            check_not_a_page(self._path, self._headers.get("content-type"), self._head)
        if position + len(chunk) > start:
            self._chunks.append(chunk[max(0, start - position) : None if end is None else end - position])
        self._position += len(chunk)
        if self._position - self._noted >= PROGRESS_BYTES:
            self._noted = self._position
            self.moved = time.monotonic()
            attempts.note_progress()
        return bool(chunk) and (end is None or self._position <= end)

    def result(self) -> Fetched:
        """The range that has been received. Raises `ConnectionError` if the body ended too early."""
        if self._size is not None and self._position < min(self._size, self._end or self._size):
            raise ConnectionError("the response was cut short")
        range_ignored = self._is_whole and self._end is not None
        return Fetched(b"".join(self._chunks), self._size, self._headers.get("etag", ""), range_ignored)

    async def read_from(self, read: Callable[[int], Awaitable[bytes]]) -> Fetched:
        """Awaits `read(size)` for chunks until the range is complete or the body ends, and returns the range."""
        while self.add(await read(_READ_BYTES)):
            pass
        return self.result()
