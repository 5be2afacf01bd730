"""Ranges from S3 skip botocore and the event loop, and still go where and how the options say."""

import contextlib
import re
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import streamshard as ss
from streamshard.storage import retry
from streamshard.storage.backends.s3_signatures import SignedRequest
from streamshard.storage.store import Store
from tests.certificates import write_certificate
from tests.datasets import long_tailed, write_tokens
from tests.storage.remote import epoch_of

CONTENT = bytes(range(251)) * 1000


class Handler(BaseHTTPRequestHandler):
    """Gives `CONTENT` for any path. The server's `manners` say how it answers its next requests."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        manner = self.server.manners.pop(0) if self.server.manners else ""
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(CONTENT) - 1}")))
        first -= manner == "early"
        body = CONTENT[first : last + 1]
        headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(CONTENT)}", "ETag": '"one"'}
        status = 206
        if manner == "region":
            status, headers, body = 301, {"x-amz-bucket-region": "eu-west-3"}, b""
        if manner == "expired":
            status, headers, body = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        if manner == "chunked":
            headers["Transfer-Encoding"], body = "chunked", b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers["Content-Length"] = len(body)
        if manner == "stall":
            return self.rfile.read()
        time.sleep(0.4 if manner == "slow" else 0)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        answer = f"HTTP/1.1 {status} Fine\r\n{lines}\r\n".encode() + body + b"extra" * (manner == "surplus")
        for part in (answer[:20], answer[20:150], answer[150:]) if manner == "pieces" else (answer,):
            self.wfile.write(part)
            time.sleep(0.08 if manner == "pieces" else 0)
        self.close_connection = manner == "hang up"
        return None


@contextlib.contextmanager
def serving(certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.manners, server.connections = [], [], []
        server.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
            server.context = context
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            for connection in server.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def shared_server():
    with serving() as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.requests.clear()
    shared_server.manners.clear()
    return shared_server


@pytest.fixture
def opened(server, tmp_path):
    """Gives a store in a folder of its own, after the first request, which is botocore's."""

    def open_store(**options):
        store = Store(f"s3://bucket/{tmp_path.name}", {"endpoint_url": server.endpoint, **options})
        assert store.read("manifest.pb") == CONTENT
        return store

    return open_store


@pytest.fixture
def in_background(monkeypatch):
    """Gets an entry for each request that is handed to the event loop."""
    made, real = [], retry.BackgroundAttempt
    monkeypatch.setattr(retry, "BackgroundAttempt", lambda *arguments: made.append(1) or real(*arguments))
    return made


def is_signed_rightly(path, headers, region="us-east-1"):
    signed, signature = re.search(r"SignedHeaders=(\S+), Signature=(\w+)", headers["Authorization"]).groups()
    request = AWSRequest("GET", f"http://{headers['Host']}{path}", {name: headers[name] for name in signed.split(";")})
    request.context["timestamp"] = headers["X-Amz-Date"]
    signer = S3SigV4Auth(Credentials("testing", "testing"), "s3", region)
    return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request) == signature


def test_an_epoch_hands_only_the_manifest_to_the_event_loop(s3, tmp_path, in_background):
    for url, options in [(s3.url, s3.options), (tmp_path, None)]:
        write_tokens(url, long_tailed(400), storage_options=options, block_size="2KiB", shard_size="32KiB")
    in_background.clear()
    source = ss.open(s3.url, storage_options=s3.options)
    assert epoch_of(source) == epoch_of(ss.open(tmp_path))
    counters = source.view.parts[0].store.counters
    assert counters["requests"] > 5
    assert len(in_background) == 1 + counters["retries"]  # A busy machine makes stragglers.
    assert counters["retries"] < counters["requests"] / 2


def test_ranges_share_a_connection_and_one_that_was_closed_costs_no_retry(server, opened, in_background):
    store = opened()
    assert store.read_range("a", 3, 200_000) == CONTENT[3:200_000]
    connections = len(server.connections)
    server.manners += ["pieces", "hang up", "surplus"]
    for start in range(5):
        assert store.read_range(f"file-{start}", start, 900) == CONTENT[start:900]
    assert len(server.connections) == connections + 2
    assert (len(in_background), store.counters["retries"]) == (1, 0)
    assert store.remote.fetch("a", 250_990, 260_000) == (CONTENT[250_990:], len(CONTENT), '"one"', False)


@pytest.mark.parametrize("anon", [False, True])
def test_another_file_gets_botocores_headers_and_a_signature_of_its_own(server, opened, in_background, anon):
    keys = {"anon": True} if anon else {"key": "testing", "secret": "testing", "token": "for  now"}
    encryption = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    store = opened(**keys, requester_pays=True, s3_additional_kwargs=encryption)
    assert store.read_range("shard-1.zst", 5, 9) == CONTENT[5:9]
    (first_path, first), (path, headers) = server.requests
    assert (len(in_background), path) == (1, first_path.replace("manifest.pb", "shard-1.zst"))
    own = {name.lower(): value for name, value in first.items() if name.lower().startswith("x-amz")}
    assert {"x-amz-request-payer", "x-amz-server-side-encryption-customer-key"} <= set(own)
    assert {name: headers[name] for name in own} == own
    assert "Authorization" not in headers if anon else is_signed_rightly(path, headers)


def test_a_redirect_to_another_region_holds_for_the_ranges(server, opened, in_background):
    server.manners.append("region")
    assert opened(key="testing", secret="testing").read_range("a", 5, 9) == CONTENT[5:9]
    assert len(in_background) == 1
    assert is_signed_rightly(*server.requests[-1], region="eu-west-3")


@pytest.mark.parametrize(
    ("options", "name", "sent"),
    [
        ({}, "a b+é", "/a%20b%2B%C3%A9"),
        ({"version_aware": True}, "a?versionId=7", "/a?versionId=7"),
        ({"config_kwargs": {"signature_version": "s3"}}, "a", "/a"),
    ],
)
def test_botocore_signs_for_each_file_where_a_neighbour_cannot(server, opened, in_background, options, name, sent):
    store = opened(**options)
    assert [store.read_range(name, start, 9) for start in (5, 6)] == [CONTENT[5:9], CONTENT[6:9]]
    _, signed, repeated = [(path, headers["Authorization"]) for path, headers in server.requests]
    assert len(in_background) == 2
    assert signed == repeated
    assert signed[0].endswith(sent)


def test_an_old_signature_is_made_anew(opened, in_background, monkeypatch):
    store = opened()
    monkeypatch.setattr(SignedRequest, "fresh", False)
    assert store.read_range("a", 5, 9) == CONTENT[5:9]
    assert len(in_background) == 2


def test_ranges_go_on_while_one_of_them_renews_the_signature(server, opened, in_background, monkeypatch):
    store = opened()
    monkeypatch.setattr(SignedRequest, "fresh", False)
    server.manners.append("slow")
    with ThreadPoolExecutor() as threads:
        renewing = threads.submit(store.read_range, "a", 5, 9)
        while len(server.requests) < 2:
            time.sleep(0.001)
        assert [store.read_range("b", start, 9) for start in (6, 7)] == [CONTENT[6:9], CONTENT[7:9]]
        assert renewing.result() == CONTENT[5:9]
    assert len(in_background) - store.counters["retries"] == 2


def test_a_refused_signature_is_not_sent_again(server, opened):
    store = opened()
    server.manners.append("expired")
    assert store.read_range("a", 5, 9) == CONTENT[5:9]
    first, refused, renewed = [headers["amz-sdk-invocation-id"] for _, headers in server.requests]
    assert first == refused != renewed


def test_a_proxy_is_not_bypassed(server, opened):
    with serving() as proxy:
        store = opened(config_kwargs={"proxies": {"http": proxy.endpoint}})
        assert store.read_range("a", 5, 9) == CONTENT[5:9]
    assert (len(proxy.requests), server.requests) == (2, [])
    url, headers = proxy.requests[1]
    assert is_signed_rightly(url.removeprefix(server.endpoint), headers)


@pytest.mark.parametrize("manner", ["chunked", "early"])
def test_a_server_with_unusual_answers_is_left_to_the_usual_client(server, opened, manner):
    store = opened()
    server.manners += [manner] * 9
    assert [store.read_range("a", start, 9) for start in (5, 6, 7)] == [CONTENT[start:9] for start in (5, 6, 7)]
    assert len(server.requests) == 5


def test_a_slow_answer_still_counts_after_a_second_request_has_been_sent(server, opened):
    store = opened()
    store.remote.deadline = 0.8  # The second request follows after a quarter of it.
    server.manners += ["slow", "stall", "stall", "stall"]
    assert store.read_range("a", 5, 9) == CONTENT[5:9]
    assert store.counters["retries"]


def test_tls_trusts_only_what_the_options_name(tmp_path, in_background):
    trusted, other = write_certificate(tmp_path / "trusted.pem"), write_certificate(tmp_path / "other.pem")
    with serving(trusted) as server:
        store = Store("s3://bucket/data", {"endpoint_url": server.endpoint, "client_kwargs": {"verify": trusted}})
        store.read("manifest.pb")
        server.manners += ["pieces", "hang up"]
        assert [store.read_range("a", start, 200_000) == CONTENT[start:200_000] for start in range(3)] == [True] * 3
        assert len(in_background) == 1
        server.context.load_cert_chain(other)
        for connection in server.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ss.StorageError, match="CERTIFICATE_VERIFY_FAILED"):
            store.read_range("a", 5, 9)
