"""Taking the range that was asked for out of an HTTP response, whatever the server really sent."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from streamshard.storage import attempts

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


class Receiver:
    """Is given the parts of a response's body in order, and keeps no more than was asked for."""

    def __init__(self, content_range: str | None, etag: str | None, start: int, end: int | None) -> None:
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", content_range or "")
        self._position, self._size = (int(sent[1]), int(sent[2]) if sent[2] != "*" else None) if sent else (0, None)
        if self._position > start:
            raise ConnectionError(f"the server sent bytes from {self._position} in place of {start}")
        self._start, self._end, self._etag, self._range_ignored = start, end, etag or "", end is not None and not sent
        self._parts, self._noted = list[bytes](), self._position

    def add(self, part: bytes) -> bool:
        """Takes the next part of the body, and returns whether more is needed."""
        start, end, position = self._start, self._end, self._position
        if position + len(part) > start:
            self._parts.append(part[max(0, start - position) : None if end is None else end - position])
        self._position += len(part)
        if self._position - self._noted >= PROGRESS_BYTES:
            self._noted = self._position
            attempts.note_progress()
        return bool(part) and (end is None or self._position <= end)

    def result(self) -> Fetched:
        if self._size is not None and self._position < min(self._size, self._end or self._size):
            raise ConnectionError("the response was cut short")
        return Fetched(b"".join(self._parts), self._size, self._etag, self._range_ignored)

    async def read_from(self, read: Callable[[int], Awaitable[bytes]]) -> Fetched:
        while self.add(await read(_READ_BYTES)):
            pass
        return self.result()
