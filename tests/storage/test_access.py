"""What cannot pass fails at once, expired credentials are renewed, and no secret is shown."""

import pickle
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import streamshard as ss
from tests.datasets import write_samples
from tests.full import slow
from tests.servers import free_ports
from tests.specified import shards_of
from tests.storage.remote import SHARD, files_of, make_public


@pytest.fixture
def small(s3):
    return write_samples(s3.url, [{"n": 1}, {"n": 2}], storage_options=s3.options)


@pytest.fixture
def no_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)


def everything_about(error):
    """All that a traceback or an error tracker could show, hidden context included."""
    texts = []
    while error:
        texts += [repr(error), *traceback.format_exception_only(error)]
        error = error.__cause__ or error.__context__
    return "".join(texts)


def test_what_is_missing_or_denied_is_not_tried_again(proxied, proxy):
    for url, faults, message, requests in [
        (proxied.url, [], f"no dataset at {proxied.url}", 3),  # Two of them look for raw files.
        ("s3://no-such-bucket/data", [], "s3://no-such-bucket/data.*Check", 1),
        (proxied.url, ["denied"], f"{proxied.url}.*Access is denied. Check", 1),
    ]:
        proxy.set(kinds=faults)
        with pytest.raises(ss.StorageError, match=message):
            ss.open(url, storage_options=proxied.options)
        assert proxy.counts()["requests"] == requests


def test_a_missing_shard_is_named(small, s3):
    source = ss.open(small, storage_options=s3.options)
    path = f"{small}/{shards_of(small, s3.options)[0].name}"
    files_of(s3).rm_file(path)
    with pytest.raises(ss.StorageError, match=f"{path} does not exist"):
        source[0]


def test_a_signature_that_is_refused_is_made_anew_and_a_lasting_refusal_is_explained(small, proxied, proxy):
    first, second, third = (ss.open(small, storage_options=proxied.options) for _ in range(3))
    assert first[0] == {"n": 1}
    proxy.set(kinds=["expired"], match=SHARD, times=1)
    assert second[1] == {"n": 2}
    assert proxy.counts()["faults"] == {"expired": 1}
    proxy.set(kinds=["denied"])
    with pytest.raises(ss.StorageError, match="Access is denied"):
        third[0]


def test_missing_credentials_say_where_they_go(proxy, no_keys):
    with pytest.raises(ss.StorageError, match=r"s3://bucket/data.*AWS_ACCESS_KEY_ID"):
        ss.open("s3://bucket/data", storage_options={"endpoint_url": proxy.endpoint})
    assert proxy.counts()["requests"] == 0


@slow
def test_expired_credentials_are_read_again(small, proxy, no_keys, monkeypatch, tmp_path):
    def keep(key):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=testing\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    proxy.set(kinds=["expired"], match="Credential=outdated")
    keep("outdated")
    with pytest.raises(ss.StorageError, match="expired"):
        ss.open(small, retry_deadline=0.5, storage_options={"endpoint_url": proxy.endpoint})
    keep("testing")
    source, later = (ss.open(small, storage_options={"endpoint_url": proxy.endpoint}) for _ in range(2))
    # The session that has just worked is refused twice, and each time the file is read again.
    proxy.set(kinds=["expired"], times=2)
    assert source[1] == {"n": 2}
    (tmp_path / "keys").write_text("")
    proxy.set(kinds=["expired"], times=2)
    with pytest.raises(ss.StorageError, match="AWS_ACCESS_KEY_ID"):
        later[1]


def test_expired_keys_that_cannot_be_renewed_fail_long_before_the_deadline(proxied, proxy):
    proxy.set(kinds=["expired"])
    with pytest.raises(ss.StorageError, match=r"expired.*profile or a role"):
        ss.open(proxied.url, retry_deadline=1000, storage_options=proxied.options)


@pytest.mark.parametrize("kind", ["denied", "error", "reset", None])
def test_no_error_shows_a_secret(proxy, kind, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "0.2")
    proxy.set(kinds=[kind] if kind else [])
    host = proxy.endpoint.removeprefix("http://") if kind else f"127.0.0.1:{free_ports(1)[0]}"
    url = f"http://HIDDEN1:HIDDEN2@{host}/bucket/data.csv?signature=HIDDEN3"
    keys = {"key": "HIDDEN4", "secret": "HIDDEN5", "token": "HIDDEN6", "endpoint_url": f"http://{host}"}
    for work in (
        lambda: ss.open(url),
        lambda: ss.convert([url], tmp_path / "out"),
        lambda: ss.open("s3://bucket/data", storage_options=keys),
    ):
        with pytest.raises(ss.StorageError, match="bucket/data") as caught:
            work()
        assert "HIDDEN" not in everything_about(caught.value)


def test_a_query_is_sent_with_each_file_and_shown_nowhere(small, s3, proxy):
    make_public(s3)
    source = ss.open(f"{proxy.endpoint}/{small.removeprefix('s3://')}?token=HIDDEN")
    loader = ss.Loader(ss.Dataset(pickle.loads(pickle.dumps(source)), batch_size=2, shuffle=False))
    assert next(iter(loader))["n"].tolist() == [1, 2]
    assert all("?token=HIDDEN" in request for request in proxy.counts()["log"])
    assert "HIDDEN" not in f"{source!r} {loader!r} {loader.dataset!r} {loader.state_dict()}"


@pytest.mark.parametrize("secret_in", ["header", "url", "session"])
def test_a_server_that_quotes_the_request_gives_nothing_away(secret_in):
    quote = "bad HIDDEN1 for Credential=HIDDEN2/2026 at https://other/a?sig=HIDDEN3"

    class Quoting(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Code>InvalidRequest</Code><Message>{quote}</Message></Error>".encode()
            self.send_response_only(400, quote)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Quoting) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "aws_session_token": "HIDDEN1"}
        url, options = {
            "header": (f"http://{host}/data", {"headers": {"Authorization": "Token HIDDEN1"}}),
            "url": (f"http://me:HIDDEN1@{host}/data", {}),
            "session": ("s3://bucket/data", {"endpoint_url": f"http://{host}", "client_kwargs": keys}),
        }[secret_in]
        with pytest.raises(ss.StorageError, match=r"bad .* for Credential") as caught:
            ss.open(url, storage_options=options)
        server.shutdown()
    assert "HIDDEN" not in everything_about(caught.value)


@pytest.mark.parametrize("deadline", [0, -1, "soon", True, float("nan")])
def test_a_deadline_is_a_positive_number(tmp_path, deadline):
    with pytest.raises(ss.StreamshardError, match="retry_deadline"):
        ss.open(tmp_path, retry_deadline=deadline)


@pytest.mark.parametrize(
    "kind", ["bad_hash", pytest.param("no_length", marks=slow), pytest.param("not_implemented", marks=slow)]
)
def test_a_store_that_refuses_checksums_is_named_and_the_advice_works(proxied, proxy, monkeypatch, kind):
    proxy.set(kinds=[kind], with_header="x-amz-sdk-checksum-algorithm")
    with pytest.raises(ss.StorageError, match="refuse the checksums") as caught:
        write_samples(proxied.url, [{"n": 1}], storage_options=proxied.options)
    assert proxy.counts()["faults"] == {kind: 2}
    for name, value in re.findall(r"(AWS_\w+)=(\w+)", str(caught.value)):
        monkeypatch.setenv(name, value)
    write_samples(proxied.url, [{"n": 1}], storage_options=proxied.options)
    assert list(ss.open(proxied.url, storage_options=proxied.options)) == [{"n": 1}]


def test_an_upload_that_is_spoiled_once_is_sent_again(proxied, proxy):
    proxy.set(kinds=["bad_hash"], match=r"PUT \S+/shard-", times=1)
    write_samples(proxied.url, [{"n": 1}], storage_options=proxied.options)
    assert proxy.counts()["faults"] == {"bad_hash": 1}
    assert list(ss.open(proxied.url, storage_options=proxied.options)) == [{"n": 1}]


def test_a_400_to_head_gives_its_true_cause(small, proxied, proxy):
    def look_for_a_dataset():
        ss.Writer(small, storage_options=proxied.options)

    for faults, message in [
        ({"kinds": ["bad_request"]}, "HTTP 400, InvalidRequest"),
        ({"kinds": ["bad_request"], "match": "HEAD"}, "HTTP 400.*Check the address"),
    ]:
        proxy.set(**faults)
        with pytest.raises(ss.StorageError, match=message) as caught:
            look_for_a_dataset()
        assert "expired" not in str(caught.value)
        assert proxy.counts()["requests"] <= 5  # botocore answers each such HEAD by asking for the bucket's region.
    proxy.set(kinds=["expired"])
    with pytest.raises(ss.StorageError, match="seem to have expired"):
        look_for_a_dataset()
    proxy.set(kinds=["expired"], times=1)
    with pytest.raises(ss.ExistsError):
        look_for_a_dataset()
