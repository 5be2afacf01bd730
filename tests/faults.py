"""A proxy on loopback that puts delay and faults in front of an HTTP server, and counts what passes.

It runs in its own process and needs only the standard library, so benchmarks can use it too:

    with FaultProxy(endpoint) as proxy:      # Send requests to proxy.endpoint.
        proxy.set(delay=0.03)
        proxy.set(kinds=MIXED, rate=0.2)
        proxy.set(kinds=["short"], match="GET .*shard", times=2)
        proxy.set(kinds=["too_many"], headers={"Retry-After": "2"})
        proxy.outage(30)
        proxy.counts()                       # requests, bytes, faults, most_at_once, log
"""

import contextlib
import http.client
import json
import random
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# These are answered without asking the server.
REFUSALS = {
    "throttle": (503, "SlowDown"),
    "too_many": (429, "TooManyRequests"),
    "error": (500, "InternalError"),
    "gateway": (502, None),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "unauthorized": (401, "Invalid Credentials"),
    "bad_request": (400, "InvalidRequest"),
    "bad_hash": (400, "XAmzContentSHA256Mismatch"),
    "no_length": (411, "MissingContentLength"),
    "not_implemented": (501, "NotImplemented"),
    "conflict": (409, "ConditionalRequestConflict"),
    "precondition": (412, "PreconditionFailed"),
}
# "reset" and "stall" never reach the server. With "lost" it does the work, and the answer goes missing.
# The rest spoil a response's body: "short" and "hang" send half and then close or wait, "shrunk" sends half as if it
# were all, "drip" sends ten bytes a second, and "flip" changes a bit.
# "page" is a web page with status 200, as from a login portal. "accepted" is an empty success, and nothing is done.
KINDS = (*REFUSALS, "page", "accepted", "reset", "stall", "lost", "short", "hang", "shrunk", "drip", "flip")
MIXED = (
    "throttle",
    "too_many",
    "error",
    "gateway",
    "reset",
    "stall",
    "lost",
    "short",
    "hang",
    "shrunk",
    "drip",
    "flip",
)
_CONTROL = "/_faults"
_PAGE = b"<html><body><h1>Back in a moment</h1></body></html>"
_OWN_HEADERS = {"connection", "keep-alive", "transfer-encoding", "content-length", "expect"}


@dataclass
class Faults:
    delay: float = 0  # Seconds added to every request.
    kinds: tuple[str, ...] = ()  # A faulty request gets one of these at random.
    rate: float = 1  # The share of matching requests that are faulty.
    match: str = ""  # A regular expression, searched for in "METHOD /path?query range authorization if-match".
    with_header: str = ""  # Only a request with this header is faulty.
    headers: dict[str, str] | None = None  # Sent with each refusal.
    times: int | None = None  # The most faults in all.
    seconds: float | None = None  # How long the faults last.
    ignore_ranges: bool = False
    seed: int = 0


class FaultProxy:
    def __init__(self, upstream):
        command = [sys.executable, "-I", __file__, upstream]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._port = int(self._process.stdout.readline())
        self.endpoint = f"http://127.0.0.1:{self._port}"
        self.upstream = upstream

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()

    def set(self, **faults):
        """Replaces the faults with these fields of `Faults`, and starts the counts again."""
        if unknown := set(Faults(**faults).kinds) - set(KINDS):
            raise ValueError(f"There are no faults called {unknown}")
        self._ask("PUT", json.dumps(faults))

    def outage(self, seconds):
        """Resets every request for this long, from now."""
        self.set(kinds=["reset"], seconds=seconds)

    def counts(self):
        """Since `set`: requests, bytes of response bodies, faults by kind, most_at_once, and a log of the requests."""
        return self._ask("GET", None)

    def _ask(self, method, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)) as connection:
            connection.request(method, _CONTROL, body)
            return json.load(connection.getresponse())


class _Period:
    """One set of faults, and what has happened under it."""

    def __init__(self, faults):
        self.faults, self.lock, self.at_once = faults, threading.Lock(), 0
        self.counts = {"requests": 0, "bytes": 0, "faults": {}, "most_at_once": 0, "log": []}
        self._random, self._start = random.Random(faults.seed), time.monotonic()

    def admit(self, request, headers):
        """The fault that this request gets, if any."""
        faults, counts = self.faults, self.counts
        with self.lock:
            self.at_once += 1
            counts["requests"] += 1
            counts["most_at_once"] = max(counts["most_at_once"], self.at_once)
            counts["log"].append(request)
            spent = faults.times is not None and sum(counts["faults"].values()) >= faults.times
            over = faults.seconds is not None and time.monotonic() - self._start > faults.seconds
            details = " ".join(headers.get(name, "") for name in ("Authorization", "If-Match"))
            matches = re.search(faults.match, f"{request} {details}")
            if not faults.kinds or spent or over or not matches or (faults.with_header or "Host") not in headers:
                return None
            if self._random.random() >= faults.rate:
                return None
            kind = self._random.choice(faults.kinds)
            counts["faults"][kind] = counts["faults"].get(kind, 0) + 1
            return kind


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_):
        pass

    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == _CONTROL:
            if body:
                self.server.period = _Period(Faults(**json.loads(body)))
            with self.server.period.lock:
                counts = json.dumps(self.server.period.counts).encode()
            self.start(200, [], len(counts))
            self.wfile.write(counts)
            return
        period = self.period = self.server.period
        request = f"{self.command} {self.path} {self.headers.get('Range', '')}".rstrip()
        kind = period.admit(request, self.headers)
        try:
            time.sleep(period.faults.delay)
            self.answer(kind, body)
        finally:
            with period.lock:
                period.at_once -= 1

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def answer(self, kind, body):
        if kind in REFUSALS:
            status, code = REFUSALS[kind]
            text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>" if code else "<html>Bad gateway"
            self.start(status, (self.period.faults.headers or {}).items(), len(text))
            return self.send(b"" if self.command == "HEAD" else text.encode())
        if kind == "accepted":
            return self.start(200, [], 0)
        if kind == "page":
            self.start(200, [("Content-Type", "text/html")], len(_PAGE))
            return self.send(b"" if self.command == "HEAD" else _PAGE)
        if kind in ("reset", "stall"):
            return self.reset() if kind == "reset" else self.stall()
        response, data = self.forward(body)
        if kind == "lost":
            return self.reset()
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in _OWN_HEADERS]
        if kind == "shrunk":
            data = data[: len(data) // 2]
        length = response.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
        self.start(response.status, headers, length)
        if data and kind in ("short", "hang"):
            self.send(data[: len(data) // 2])
            self.close_connection = True
            if kind == "hang":
                self.stall()
        elif kind == "drip":
            for position in range(len(data)):
                self.send(data[position : position + 1])
                time.sleep(0.1)
        elif data and kind == "flip":
            spoiled = bytearray(data)
            spoiled[len(data) // 2] ^= 4
            self.send(spoiled)
        else:
            self.send(data)

    def forward(self, body):
        left_out = _OWN_HEADERS | ({"range"} if self.period.faults.ignore_ranges else set())
        headers = {name: value for name, value in self.headers.items() if name.lower() not in left_out}
        self.upstream.request(self.command, self.path, body or None, headers)
        response = self.upstream.getresponse()
        return response, response.read()

    def start(self, status, headers, length):
        self.send_response_only(status)
        for name, value in [*headers, ("Content-Length", length)]:
            self.send_header(name, value)
        self.end_headers()

    def send(self, data):
        with self.period.lock:
            self.period.counts["bytes"] += len(data)
        self.wfile.write(data)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def stall(self):
        """Until the client gives up."""
        self.rfile.read()
        self.close_connection = True


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


def main(upstream):
    server = _Server(("127.0.0.1", 0), _Handler)
    server.upstream, server.period = urlsplit(upstream).netloc, _Period(Faults())
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # Ends with its parent, however that ends.


if __name__ == "__main__":
    main(sys.argv[1])
