"""Ranges over kept-alive HTTP connections, read on the caller's thread and straight into their buffer.

Every system call gives up the GIL, and must then take it back from the training loop. Without TLS, a range takes two or
three calls here. This is no HTTP client: it accepts only the plain answer to a range, and declines any other.

No library does the job for less. In the s3 benchmark, s3fs takes several times the CPU, and obstore about as much as
this. obstore would also need s3fs's options, and botocore's choice of endpoint and proxy, translated into its own.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import os
import random
import re
import selectors
import socket
import ssl
import struct
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import pyarrow as pa

from streamshard.storage.attempts import STEP, Declined, Steps
from streamshard.storage.refusals import BUSY, Refusal
from streamshard.storage.responses import PROGRESS_BYTES, Fetched

LARGEST_RANGE = 64 << 20  # The buffer is made before the answer shows whether the file has so many bytes.
_LONGEST_HEAD = 16 << 10
_ADDRESS_SECONDS = 60
_SLOW_CONNECT = 0.4  # Seconds. A try that is dropped sooner says nothing about the address.
_HEAD_END = re.compile(rb"\r\n\r\n")
_STATUS = re.compile(r"HTTP/1\.[01] (\d{3})\b")
_HEADER = re.compile(r"\r\n([^:\r]+):[ \t]*([^\r]*)")
_NEEDED_HEADER = re.compile(
    r"\r\n(content-range|content-length|etag|connection|transfer-encoding):[ \t]*([^\r]*)", re.I
)
_SENT = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_NOTHING_YET = (TimeoutError, BlockingIOError)
_chance = random.SystemRandom()  # Leaves the trainer's random state alone.


class Route(NamedTuple):
    """How a server is reached. The times are in seconds."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    connect_timeout: float
    read_timeout: float
    idle_timeout: float


class Connections:
    """The connections to one server, for any number of threads."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._addresses: list[tuple[int, Any]] = []
        self._looked_up = -math.inf
        self._idle: collections.deque[tuple[socket.socket, float]] = collections.deque()
        # Given a timeout of its own, the kernel can wait for a whole body. Windows would spoil the socket.
        self._wait_for_all = socket.MSG_WAITALL if os.name == "posix" and not route.tls else 0
        weakref.finalize(self, _close, self._idle)

    @property
    def usable(self) -> bool:
        """False once no address works or the server has answered in an unusual way, until the next `look_up`."""
        return bool(self._addresses)

    async def look_up(self) -> None:
        """Finds the server's addresses ahead of need, since a thread that does so cannot be called off."""
        if not self._addresses or time.monotonic() - self._looked_up > _ADDRESS_SECONDS:
            self._looked_up, (host, port, *_) = time.monotonic(), self._route
            with contextlib.suppress(OSError):
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
                self._addresses = [(family, address) for family, *_, address in found]

    def read(self, request: bytes, start: int, end: int, refused: Callable[[], None]) -> Steps[Fetched]:
        """Sends a request that lacks only its range. `refused` is told if the server finds fault with it."""
        request += b"Range: bytes=%d-%d\r\n\r\n" % (start, end - 1)
        # In Arrow's pool, the memory serves decompressed blocks too, and no thread keeps an arena of its own.
        buffer = memoryview(pa.allocate_buffer(end - start + _LONGEST_HEAD)).cast("B")
        connection, filled = self._take_idle(), 0
        try:
            if connection:
                with contextlib.suppress(ConnectionError, ssl.SSLError):  # The server may have closed it meanwhile.
                    filled = yield from self._ask(connection, request, buffer)
                if not filled:
                    connection.close()
            if not (connection and filled):
                connection = yield from self._connect()
                filled = yield from self._ask(connection, request, buffer)
            while not (head := _HEAD_END.search(buffer, 0, min(filled, _LONGEST_HEAD))):
                if filled >= _LONGEST_HEAD:
                    raise self._unusual()
                filled = yield from self._receive(connection, buffer, filled, filled + 1, 0)
            status, headers = _parse_head(str(buffer[: head.start()], "latin-1"))
            if status in BUSY:
                raise Refusal(status, headers)
            if status >= 400:
                refused()
                raise Declined
            length, size = self._promised(status, headers, start, end)
            last = head.end() + length
            if filled < last:
                filled = yield from self._receive(connection, buffer[:last], filled, last, self._wait_for_all)
            if filled == last and "close" not in headers.get("connection", "").lower():
                self._idle.append((connection, time.monotonic()))
                connection = None
            return Fetched(buffer[head.end() : last], size, headers.get("etag", ""))
        finally:
            if connection:
                connection.close()

    def _promised(self, status: int, headers: dict[str, str], start: int, end: int) -> tuple[int, int]:
        """The bytes of the body and of the whole file, if the body is the range or what the file has of it."""
        sent, length = _SENT.fullmatch(headers.get("content-range", "")), headers.get("content-length", "")
        if status != 206 or not sent or not length.isdecimal() or "transfer-encoding" in headers:
            raise self._unusual()
        first, last, size = map(int, sent.groups())
        if (first, last + 1) != (start, min(end, size)) or int(length) > last + 1 - first:
            raise self._unusual()
        if int(length) < last + 1 - first:
            raise ConnectionError("the response was cut short")
        return int(length), size

    def _unusual(self) -> Declined:
        self._addresses = []
        return Declined()

    def _ask(self, connection: socket.socket, request: bytes, buffer: memoryview) -> Steps[int]:
        connection.sendall(request)  # It fits in the socket's buffer, so this does not wait.
        return self._receive(connection, buffer, 0, 1, 0)

    def _receive(
        self, connection: socket.socket, buffer: memoryview, filled: int, least: int, flags: int
    ) -> Steps[int]:
        """Adds to the `filled` bytes of the buffer until there are at `least` so many, and returns how many."""
        noted = filled
        heard = paused = time.monotonic()
        while True:
            try:
                count = connection.recv_into(buffer[filled:], 0, flags)
            except _NOTHING_YET:
                if time.monotonic() - heard > self._route.read_timeout:
                    raise TimeoutError("the server stopped sending") from None
            else:
                if not count:
                    raise ConnectionError("the response was cut short" if filled else "the server sent no answer")
                if (filled := filled + count) >= least:
                    return filled
                if (heard := time.monotonic()) - paused < STEP / 2:
                    continue
            moved = filled - noted >= PROGRESS_BYTES
            yield moved
            noted, paused = filled if moved else noted, time.monotonic()

    def _take_idle(self) -> socket.socket | None:
        """The connection that was used last. If even that has been idle for too long, all are closed."""
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        if time.monotonic() - since < self._route.idle_timeout:
            return connection
        connection.close()
        _close(self._idle)
        return None

    def _connect(self) -> Steps[socket.socket]:
        """Spreads the connections over the addresses of the preferred family. One that fails is not tried again."""
        if not (addresses := self._addresses):
            raise Declined
        chosen, began = _chance.choice([one for one in addresses if one[0] == addresses[0][0]]), time.monotonic()
        try:
            with contextlib.closing(self._open(*chosen)) as opening:
                while time.monotonic() - began < self._route.connect_timeout:
                    if connection := next(opening):
                        return connection
                    yield False
        except GeneratorExit:
            if time.monotonic() - began > _SLOW_CONNECT:
                self._addresses = [one for one in self._addresses if one != chosen]
            raise
        except OSError:
            pass
        self._addresses = [one for one in self._addresses if one != chosen]
        raise Declined

    def _open(self, family: int, address: Any) -> Generator[socket.socket | None, None, None]:
        """Gives None for each step of waiting, and at last the connection."""
        with contextlib.ExitStack() as unfinished:
            connection = unfinished.enter_context(socket.socket(family))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                connection.connect(address)
            with selectors.DefaultSelector() as selector:
                selector.register(connection, selectors.EVENT_WRITE)
                while not selector.select(STEP):
                    yield None
            if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
            connection.settimeout(None if self._wait_for_all else STEP)
            if self._wait_for_all:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, int(STEP * 1e6)))
            if tls := self._route.tls:
                secure = tls.wrap_socket(connection, server_hostname=self._route.host, do_handshake_on_connect=False)
                connection = unfinished.enter_context(secure)
                while not _shakes_hands(secure):
                    yield None
            unfinished.pop_all()
        yield connection


def _shakes_hands(connection: ssl.SSLSocket) -> bool:
    with contextlib.suppress(TimeoutError):
        connection.do_handshake()
        return True
    return False


def _parse_head(head: str) -> tuple[int, dict[str, str]]:
    """The status, which is 0 if this is not HTTP, and the headers that matter, by their names in lower case."""
    status = int(found[1]) if (found := _STATUS.match(head)) else 0
    return status, {name.lower(): value for name, value in (_NEEDED_HEADER if status == 206 else _HEADER).findall(head)}


def _close(idle: collections.deque[tuple[socket.socket, float]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.popleft()[0].close()
