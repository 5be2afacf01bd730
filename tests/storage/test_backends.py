"""The Hub, Google Cloud Storage, chained URLs and proxies are read as exactly and as safely as S3."""

import json
import os
import re
import shutil
import time
from pathlib import Path

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import streamshard as ss
from tests.cli.running import failure
from tests.datasets import write_samples
from tests.full import slow
from tests.servers import free_ports
from tests.specified import blocks_of
from tests.storage.remote import epoch_of, name_like_shards, write
from tests.writing import cleaning

TWO = [{"n": 1}, {"n": 2}]


@pytest.fixture(params=["hub", "gcs", "served"])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module")
def clean(dataset):
    return epoch_of(ss.open(dataset))


class Plain(AbstractFileSystem):
    """A backend that brings only what it must, and leaves the rest to fsspec."""

    protocol, root_marker, fetched, listings = "plain", "/", 0, 0

    def info(self, path, **_):
        return {"name": path, "size": os.path.getsize(path), "type": "file"}

    def ls(self, path, **_):
        if not path.endswith("unfinished"):
            Plain.listings += 1
            time.sleep(0.6)
        return [self.info(str(one)) for one in Path(path).iterdir()]

    def _open(self, path, mode, **options):
        return PlainFile(self, path, mode, **options)


class PlainFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = Path(self.path).read_bytes()[start:end]
        Plain.fetched += len(data)
        return data


fsspec.register_implementation("plain", Plain, clobber=True)


def write_three_blocks(folder):
    """Gives the samples, and where the second block starts and ends."""
    samples = [{"data": os.urandom(40_000)} for _ in range(3)]
    sizes = [block.size for block in blocks_of(write_samples(folder, samples, block_size=1))]
    return samples, sizes[0], sizes[0] + sizes[1]


def test_only_the_bytes_asked_for_are_sent(place):
    samples, start, end = write_three_blocks(place.folder / "a folder")
    source = ss.open(f"{place.url}/a folder", storage_options=place.options)
    assert source[0] == samples[0]
    place.proxy.set()
    assert source[1] == samples[1]
    assert {request.split()[-1] for request in place.proxy.counts()["log"]} == {f"bytes={start}-{end - 1}"}


@pytest.mark.parametrize("url", ["plain://{}", "dir::plain://{}"])
def test_a_backend_that_inherits_its_reads_fetches_no_more_either(tmp_path, url):
    samples, start, end = write_three_blocks(tmp_path)
    source = ss.open(url.format(tmp_path))
    Plain.fetched = 0
    assert source[1] == samples[1]
    assert Plain.fetched == end - start


@slow
def test_faults_change_no_batch(place, dataset, clean):
    shutil.copytree(dataset, place.folder, dirs_exist_ok=True)
    place.proxy.set(
        kinds=["error", "too_many", "gateway", "reset", "short", "shrunk", "flip"], match="shard-", rate=0.1
    )
    assert epoch_of(ss.open(place.url, storage_options=place.options)) == clean
    assert place.proxy.counts()["faults"]


@slow
def test_workers_read_after_the_parent_has(place, dataset, clean):
    shutil.copytree(dataset, place.folder, dirs_exist_ok=True)
    source = ss.open(place.url, storage_options=place.options)
    assert epoch_of(source, num_workers=2, multiprocessing_context="fork") == clean


def test_an_append_is_seen_when_the_dataset_is_opened_again(place):
    write_samples(place.folder, TWO)
    assert list(ss.open(place.url, storage_options=place.options)) == TWO
    write_samples(place.folder, [{"n": 3}], mode="append")
    assert list(ss.open(place.url, storage_options=place.options)) == [*TWO, {"n": 3}]


def test_a_dataset_can_be_written_to_google_cloud_storage(gcs):
    write_samples(gcs.url, TWO, storage_options=gcs.options)
    assert list(ss.open(gcs.folder)) == TWO


@pytest.mark.parametrize(
    ("kind", "message"),
    [("denied", "Access is denied"), ("unauthorized", "Access is denied"), ("bad_request", "400|Bad Request")],
)
def test_a_final_answer_fails_after_one_request(place, kind, message):
    place.proxy.set(kinds=[kind])
    with pytest.raises(ss.StorageError, match=message):
        ss.open(place.url, storage_options=place.options)
    assert place.proxy.counts()["requests"] == 1


def test_what_is_missing_is_told_from_what_is_private(hub):
    with pytest.raises(ss.StorageError, match="no dataset at hf://"):
        ss.open(hub.url, storage_options=hub.options)
    with pytest.raises(ss.StorageError, match=r"repository's name.*HF_TOKEN"):
        ss.open(f"{hub.url}-private", storage_options=hub.options)
    write_samples(f"{hub.folder}-private", TWO)
    assert list(ss.open(f"{hub.url}-private", storage_options=hub.options)) == TWO


@pytest.mark.parametrize("kind", ["error", "reset"])
def test_a_lasting_fault_is_named_at_the_deadline(place, kind):
    place.proxy.set(kinds=[kind])
    with pytest.raises(ss.StorageError, match=r"gave up.*(HTTP 500|reset|isconnected)"):
        ss.open(place.url, storage_options=place.options, retry_deadline=0.4)


@pytest.mark.parametrize("backend", ["gcs", pytest.param("hub", marks=slow)])
def test_a_long_listing_outlasts_the_deadline_and_is_sent_once(request, backend, monkeypatch):
    place = request.getfixturevalue(backend)
    name_like_shards(place.folder, 1)
    cleaning.clean(place.url, "--dry-run", storage_options=place.options)  # Loads the backend.
    name_like_shards(place.folder, 200)
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "1.5")
    place.proxy.set(delay=0.1)
    assert cleaning.clean(place.url, "--dry-run", storage_options=place.options).spared == 200
    later_pages = [request for request in place.proxy.counts()["log"] if re.search("cursor=|pageToken=", request)]
    assert len(set(later_pages)) == len(later_pages) >= 19


def test_a_listing_that_cannot_show_progress_outlasts_the_deadline_too(tmp_path, monkeypatch):
    name_like_shards(tmp_path, 1)
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "0.3")
    Plain.listings = 0
    assert cleaning.clean(f"plain://{tmp_path}", "--dry-run").spared == 1
    assert Plain.listings == 1


@pytest.mark.parametrize("backend", ["gcs", "hub"])
def test_a_listing_that_stalls_ends_at_the_deadline(request, backend, monkeypatch):
    place = request.getfixturevalue(backend)
    place.proxy.set(kinds=["stall"])
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "0.3")
    assert "gave up" in failure("clean", place.url, "--storage-options", json.dumps(place.options))


@pytest.mark.parametrize(
    "cache", ["simplecache", pytest.param("filecache", marks=slow), pytest.param("blockcache", marks=slow)]
)
def test_a_cache_in_the_url_keeps_blocks_and_never_an_old_manifest(proxied, proxy, tmp_path, cache):
    url, options = f"{cache}::{proxied.url}", {"s3": proxied.options, cache: {"cache_storage": str(tmp_path)}}
    write_samples(url, TWO, storage_options=options)
    assert list(ss.open(url, storage_options=options)) == TWO
    proxy.set()
    assert list(ss.open(url, storage_options=options)) == TWO
    assert not any("/shard-" in request for request in proxy.counts()["log"])
    write_samples(proxied.url, [{"n": 3}], mode="append", storage_options=proxied.options)
    assert len(ss.open(url, storage_options=options)) == 3


def test_a_cache_in_the_url_needs_no_folder_and_no_nested_options(place):
    write_samples(place.folder, TWO)
    source = ss.open(f"simplecache::{place.url}", storage_options=place.options)
    assert list(source) == TWO
    place.proxy.set(kinds=["denied"])
    assert source.take([0, 1]) == TWO


@pytest.mark.parametrize(("kind", "outer"), [("tar", "tar://train"), ("zip", "zip")])
@slow
def test_a_dataset_in_a_remote_archive_is_read_through_a_fault(served, dataset, clean, tmp_path, kind, outer):
    shutil.copytree(dataset, tmp_path / outer.partition("://")[2], dirs_exist_ok=True)
    shutil.make_archive(served.folder / "a", kind, tmp_path, "train" if "train" in outer else None)
    served.proxy.set(kinds=["error"], times=2)
    assert epoch_of(ss.open(f"{outer}::{served.url}/a.{kind}")) == clean


@pytest.mark.parametrize("name", ["", "/*.jsonl", "/0.jsonl"])
@slow
def test_inputs_behind_a_cache_in_the_url_are_converted(gcs, tmp_path, name):
    (gcs.folder / "0.jsonl").write_text('{"n": 1}\n{"n": 2}\n')
    ss.convert([f"simplecache::{gcs.url}{name}"], tmp_path, storage_options={"gs": gcs.options}, workers=0)
    assert list(ss.open(tmp_path)) == TWO


@pytest.mark.parametrize("name", ["/*.jsonl", "/0.jsonl"])
@slow
def test_inputs_that_are_denied_fail_without_a_retry(place, tmp_path, name):
    place.proxy.set(kinds=["denied"])
    with pytest.raises(ss.StreamshardError, match="Access is denied"):
        ss.convert([place.url + name], tmp_path, storage_options=place.options, workers=0)


def test_a_file_in_an_archive_is_named_by_its_chained_url(tmp_path):
    write_samples(tmp_path / "all" / "train", TWO)
    (shard,) = tmp_path.glob("all/train/shard-*")
    shard.unlink()
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "all")
    with pytest.raises(ss.StorageError, match=f"zip://train/{shard.name}::file://{archive}"):
        ss.open(f"zip://train::file://{archive}")[0]


@pytest.fixture
def dead_end(monkeypatch):
    """An endpoint where nothing listens, so that only a proxy can answer for it."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return f"http://127.0.0.1:{free_ports(1)[0]}"


@pytest.mark.parametrize(
    "backend", ["served", *(pytest.param(name, marks=slow) for name in ("gcs", "proxied", "archive"))]
)
def test_the_proxy_variables_apply(request, backend, dead_end, monkeypatch, tmp_path):
    place = request.getfixturevalue("served" if backend == "archive" else backend)
    proxy = request.getfixturevalue("proxy") if backend == "proxied" else place.proxy
    url, options = place.url.replace(proxy.endpoint, dead_end), dict(place.options)
    if backend == "archive":
        shutil.make_archive(place.folder / "a", "zip", write_samples(tmp_path, TWO))
        url = f"zip://::{url}/a.zip"
    else:
        write_samples(
            getattr(place, "folder", place.url), TWO, storage_options=options if backend == "proxied" else None
        )
        options |= {"endpoint_url": dead_end} if options else {}
    monkeypatch.setenv("HTTP_PROXY", proxy.endpoint)
    assert list(ss.open(url, storage_options=options, retry_deadline=10)) == TWO
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with pytest.raises(ss.StorageError, match="gave up"):
        ss.open(url, storage_options=options, retry_deadline=0.2)


def test_a_proxy_that_is_down_is_named_without_its_password(served, dead_end, monkeypatch):
    monkeypatch.setenv("http_proxy", dead_end.replace("//", "//me:HIDDEN@"))
    with pytest.raises(ss.StorageError, match="the proxy failed") as caught:
        ss.open(served.url, retry_deadline=0.3)
    assert "HIDDEN" not in str(caught.value)
