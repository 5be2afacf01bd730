"""Ranges from S3 are read from presigned URLs, and still go where and how the options say."""

import contextlib
import logging
import random
import re
import socket
import ssl
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import streamshard as ss
from tests.datasets import long_tailed, write_samples, write_tokens
from tests.internals.storage import let_presigned_urls_age_at_once, wait_longer_for_stragglers
from tests.storage.certificates import write_certificate
from tests.storage.remote import counters, epoch_of

SAMPLES = [{"data": random.Random(size).randbytes(size)} for size in (200_000, *range(900, 906))]  # A block each.


class Handler(BaseHTTPRequestHandler):
    """Serves one dataset under any prefix. The server's `manners` say how it answers its next requests."""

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
        content = self.server.manifest_bytes if "manifest.pb" in self.path else self.server.shard_bytes
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content) - 1}")))
        first -= manner == "early"
        body = content[first : last + 1]
        headers = {"Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(content)}", "ETag": '"one"'}
        status = 206
        if manner == "region":
            status, headers, body = 301, {"x-amz-bucket-region": "eu-west-3"}, b""
        if manner == "expired":
            status, headers, body = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        if manner == "no presigning" and is_presigned(self.path):
            status, headers, body = 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        if manner == "chunked":
            headers["Transfer-Encoding"], body = "chunked", b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers["Content-Length"] = len(body)
        if manner == "bad header":
            headers["no name"] = ""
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


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    wait_longer_for_stragglers(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    write_samples(folder, SAMPLES, block_size=1)
    return folder


@contextlib.contextmanager
def serving(folder, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.manifest_bytes, server.shard_bytes = (path.read_bytes() for path in sorted(folder.iterdir()))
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
def shared_server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.requests.clear()
    shared_server.manners.clear()
    return shared_server


@pytest.fixture
def opened(server):
    """Gives a source in a bucket of its own. The first request, for its manifest, is botocore's."""

    def opened(prefix="data", retry_deadline=None, **options):
        url, options = f"s3://bucket-{uuid.uuid4().hex}/{prefix}", {"endpoint_url": server.endpoint, **options}
        return ss.open(url, retry_deadline=retry_deadline, storage_options=options)

    return opened


def is_presigned(path):
    return "X-Amz-Signature=" in path


def presigned(server):
    return [is_presigned(path) for path, _ in server.requests]


def is_signed_rightly(path, headers, region="us-east-1"):
    unsigned, _, signature = path.partition("&X-Amz-Signature=")
    query = dict(parse_qsl(urlsplit(unsigned).query))
    signed = {name: headers[name] for name in query["X-Amz-SignedHeaders"].split(";")}
    request = AWSRequest("GET", f"http://{headers['Host']}{unsigned}", signed)
    request.context["timestamp"] = query["X-Amz-Date"]
    signer = S3SigV4QueryAuth(Credentials("testing", "testing"), "s3", region)
    return signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request) == signature


def test_an_epoch_reads_its_shards_from_presigned_urls(proxied, proxy, tmp_path):
    for url, options in [(proxied.url, proxied.options), (tmp_path, None)]:
        write_tokens(url, long_tailed(400), storage_options=options, block_size="2KiB", shard_size="32KiB")
    proxy.set()
    source = ss.open(proxied.url, storage_options=proxied.options)
    assert epoch_of(source) == epoch_of(ss.open(tmp_path))
    requests = proxy.counts()["log"]
    assert len(requests) > 5
    assert sum(map(is_presigned, requests)) > len(requests) * 2 / 3  # A busy machine makes stragglers.


def test_ranges_share_a_url_and_a_connection_and_one_that_was_closed_costs_no_retry(server, opened):
    source = opened()
    assert source[0] == SAMPLES[0]
    connections = len(server.connections)
    server.manners += ["pieces", "hang up", "surplus"]
    for number in range(1, 6):
        assert source[number] == SAMPLES[number]
        time.sleep(0.05)  # For the server to hang up.
    assert len(server.connections) <= connections + 2
    assert len({path for path, _ in server.requests[1:]}) == 1
    assert counters(source)["retries"] == 0


@pytest.mark.parametrize("anon", [False, True])
def test_a_range_has_the_headers_of_requester_pays_and_of_a_customers_key(server, opened, anon):
    keys = {"anon": True} if anon else {"key": "testing", "secret": "testing", "token": "for  now"}
    more = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32, "ACL": "private"}
    source = opened(**keys, requester_pays=True, s3_additional_kwargs=more)
    assert source[1] == SAMPLES[1]
    (_, first), (path, headers) = server.requests
    customer = "x-amz-server-side-encryption-customer"
    for name in ("x-amz-request-payer", f"{customer}-algorithm", f"{customer}-key", f"{customer}-key-MD5"):
        assert first[name] and headers[name] == first[name]
    assert "amz-sdk-invocation-id" not in headers  # Only botocore's own requests have it.
    assert "?" not in path if anon else is_signed_rightly(path, headers)


def test_a_redirect_to_another_region_holds_for_the_ranges(server, opened):
    server.manners.append("region")
    assert opened(key="testing", secret="testing")[1] == SAMPLES[1]
    assert is_signed_rightly(*server.requests[-1], region="eu-west-3")


@pytest.mark.parametrize(
    ("options", "prefix", "sent"),
    [
        ({}, "a b+é", r"/a%20b%2B%C3%A9/shard-\w+\.zst\?X-Amz-"),
        ({"version_aware": True}, "a?versionId=7", r"/a\?versionId=7[^&]*&X-Amz-"),
        ({"config_kwargs": {"signature_version": "s3"}}, "a", r"/a/shard-\w+\.zst\?AWSAccessKeyId="),
    ],
)
def test_odd_names_versions_and_the_chosen_kind_of_signature_are_kept(server, opened, options, prefix, sent):
    assert opened(prefix, **options)[1] == SAMPLES[1]
    assert re.search(sent, server.requests[1][0])


def test_an_old_url_is_signed_anew(server, opened, monkeypatch):
    let_presigned_urls_age_at_once(monkeypatch)
    source = opened(key="old", secret="testing")
    source[1]
    time.sleep(1)  # A signature has its time in whole seconds.
    source[3]
    assert presigned(server) == [False, True, True]
    assert server.requests[1][0] != server.requests[2][0]


@pytest.mark.parametrize("manner", ["expired", "no presigning"])
def test_after_a_presigned_url_is_refused_botocore_reads(server, opened, manner):
    source = opened(key=manner, secret="testing")
    server.manners.append(manner)
    assert [source[1], source[2]] == SAMPLES[1:3]
    assert presigned(server) == [False, True, False, False]


def test_no_log_shows_a_presigned_url(server, opened, caplog):
    source = opened()
    server.manners += ["", "bad header"]
    with caplog.at_level(logging.DEBUG):
        assert [source[1], source[2]] == SAMPLES[1:3]
    assert presigned(server) == [False, True, True]
    for path, _ in server.requests[1:]:
        assert path.rpartition("X-Amz-Signature=")[2] not in caplog.text
    assert "X-Amz-Credential" not in caplog.text


@pytest.mark.parametrize("given_by", ["options", "environment"])
def test_a_proxy_is_not_bypassed(folder, server, opened, monkeypatch, given_by):
    with serving(folder) as proxy:
        options = {"config_kwargs": {"proxies": {"http": proxy.endpoint}}} if given_by == "options" else {}
        if given_by == "environment":
            monkeypatch.setenv("http_proxy", proxy.endpoint)
            monkeypatch.setenv("no_proxy", "")
        assert opened(**options)[1] == SAMPLES[1]
    assert (len(proxy.requests), server.requests) == (2, [])


@pytest.mark.parametrize("manner", ["chunked", "early"])
def test_unusual_answers_give_the_right_bytes(server, opened, manner):
    source = opened()
    server.manners += [manner] * 9
    assert [source[1], source[2], source[3]] == SAMPLES[1:4]
    assert len(server.requests) == 4


def test_a_slow_retry_still_counts_after_a_backup_has_been_sent(server, opened):
    source = opened(retry_deadline=1.2)  # Each next request follows after a quarter of it.
    server.manners += ["stall", "slow", "stall", "stall", "stall"]
    assert source[1] == SAMPLES[1]
    assert counters(source)["retries"] >= 2


@pytest.mark.parametrize("given_by", ["options", "environment"])
def test_tls_trusts_only_what_is_named(folder, tmp_path, monkeypatch, given_by):
    trusted, other = write_certificate(tmp_path / "trusted.pem"), write_certificate(tmp_path / "other.pem")
    options = {"client_kwargs": {"verify": trusted}} if given_by == "options" else {}
    monkeypatch.setenv("AWS_CA_BUNDLE", other if options else trusted)
    with serving(folder, trusted) as server:
        source = ss.open("s3://bucket/data", storage_options={"endpoint_url": server.endpoint, **options})
        server.manners.append("pieces")
        assert [source[0], source[1], source[2]] == SAMPLES[:3]
        assert presigned(server) == [False, True, True, True]
        server.context.load_cert_chain(other)
        for connection in server.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ss.StorageError, match="CERTIFICATE_VERIFY_FAILED") as caught:
            source[3]
        assert "X-Amz" not in str(caught.value)
