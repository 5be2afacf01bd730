"""Servers that compress a file, check a signature to the letter, or answer with a web page for a while."""

import functools
import http.server
import json
import threading
from dataclasses import replace

import pytest
import s3fs

import streamshard as ss
from tests.datasets import write_samples
from tests.full import slow
from tests.inputs.converting import converted
from tests.stand_ins import PACKED, SIGNATURE, UNPACKED

LINES = [f"line {number}" for number in range(5000)]


def direct(served):
    """Without the proxy, which would add the length that a chunked answer lacks."""
    endpoints = served.proxy.endpoint, served.proxy.upstream
    options = json.loads(json.dumps(served.options).replace(*endpoints))
    return replace(served, url=served.url.replace(*endpoints), options=options)


@pytest.mark.parametrize("mark", [PACKED, UNPACKED])
@pytest.mark.parametrize(("kind", "name"), [("served", "a{}.txt"), ("gcs", "a{}.txt"), ("gcs", "*.txt")])
def test_a_text_with_a_content_encoding_is_read_whole(request, tmp_path, kind, name, mark):
    place = direct(request.getfixturevalue(kind))
    (place.folder / f"a{mark}.txt").write_text("\n".join(LINES))
    found = converted(f"{place.url}/{name.format(mark)}", tmp_path, storage_options=place.options)
    assert [one["text"] for one in found] == LINES
    (tmp_path / "t.csv").write_text(f"path\na{mark}.txt\n")
    found = converted(tmp_path / "t.csv", tmp_path, file="path", root=place.url, storage_options=place.options)
    assert found[0]["data"].decode().splitlines() == LINES


def test_a_signed_url_is_sent_as_it_was_given(served, tmp_path):
    (served.folder / "signed.txt").write_text("a line")
    assert converted(f"{served.url}/signed.txt?{SIGNATURE}", tmp_path)[0]["text"] == "a line"
    write_samples(served.folder / "set", [{"n": 1}])
    served.proxy.set()
    assert list(ss.open(f"{served.url}/set?{SIGNATURE}")) == [{"n": 1}]
    assert all(f"?{SIGNATURE}" in request for request in served.proxy.counts()["log"])


@pytest.fixture(params=["served", "gcs", "hub", "proxied"])
def place(request, tmp_path):
    """A URL, its options and its proxy. It has a dataset at `set`, and a text at `a.txt`."""
    place = request.getfixturevalue(request.param)
    folder = getattr(place, "folder", tmp_path / "bucket")
    write_samples(folder / "set", [{"n": n} for n in range(100)], index=["n"])
    (folder / "a.txt").write_text("\n".join(LINES))
    if request.param != "proxied":
        return place.url, place.options, place.proxy
    s3fs.S3FileSystem(**place.options).put(f"{folder}/", f"{place.url}/", recursive=True)
    return place.url, place.options, request.getfixturevalue("proxy")


@slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_web_page_is_waited_out_like_an_outage(place, tmp_path):
    url, options, proxy = place

    def pages(match=""):
        proxy.set(kinds=["page"], times=7, match=match)

    pages()
    source = ss.open(f"{url}/set", storage_options=options, cache_dir=tmp_path / "cache", retry_deadline=2)
    pages()
    view = source.where("n", "<", 50)
    assert len(view) == 50
    pages()
    batches = ss.Dataset(view, batch_size=10, on_corrupt="skip")
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(50))
    assert proxy.counts()["faults"] == {"page": 7}


@pytest.mark.parametrize("match", ["", "bytes=0-255"])
def test_a_web_page_is_not_converted_in_place_of_an_input(place, tmp_path, match):
    url, options, proxy = place
    proxy.set(kinds=["page"], times=2, match=match)
    assert [one["text"] for one in converted(f"{url}/a.txt", tmp_path, storage_options=options)] == LINES
    assert proxy.counts()["faults"] == {"page": 2}


def test_a_web_page_that_stays_is_named_and_is_no_damage(served):
    write_samples(served.folder, [{"n": 1}])
    source = ss.open(served.url, retry_deadline=0.3)
    served.proxy.set(kinds=["page"])
    with pytest.raises(ss.StorageError, match="web page"):
        list(ss.Dataset(source, batch_size=1, on_corrupt="skip"))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b'{"error": "busy"}'),
        ("application/xml", b'<?xml version="1.0"?><Error><Code>SlowDown</Code></Error>'),
        ("text/plain", b"Down for maintenance\n"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*ignores ranges")
def test_any_notice_in_place_of_a_dataset_is_waited_out(tmp_path, kind, body):
    write_samples(tmp_path / "set", [{"n": 1}])
    asked = set()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path in asked:
                return super().do_GET()
            asked.add(self.path)
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        source = ss.open(f"http://127.0.0.1:{server.server_port}/set")
        assert [batch["n"].tolist() for batch in ss.Dataset(source, batch_size=1, on_corrupt="skip")] == [[1]]
        server.shutdown()


def test_a_stored_web_page_is_an_input_like_any_other(served, tmp_path):
    (served.folder / "a.html").write_text("<html></html>")
    served.proxy.set(ignore_ranges=True)
    assert converted(f"{served.url}/a.html", tmp_path, format="text")[0]["text"] == "<html></html>"
