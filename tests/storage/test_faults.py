"""Through faults the batches stay the same, or the run stops with a clear error and a usable cursor."""

import json
import os
import signal
import threading
import time
import uuid

import pytest

import streamshard as ss
from tests.conftest import S3
from tests.datasets import plain, write_samples
from tests.faults import MIXED
from tests.full import slow
from tests.servers import BUCKET, WEED, free_ports
from tests.specified import blocks_of, samples_in, shards_of
from tests.storage.remote import SHARD, counters, epoch_of, files_of, loader_of, make_public, write
from tests.threads import own_threads


@pytest.fixture(scope="module")
def stored(s3_endpoint):
    place = S3(
        f"s3://{BUCKET}/{uuid.uuid4().hex}", {"key": "testing", "secret": "testing", "endpoint_url": s3_endpoint}
    )
    write(place.url, place.options)
    return place


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return epoch_of(ss.open(write(tmp_path_factory.mktemp("clean"))))


@pytest.fixture
def through(stored, proxy):
    """Opens the dataset through the proxy."""
    return lambda **more: ss.open(
        stored.url, storage_options={**stored.options, "endpoint_url": proxy.endpoint}, **more
    )


@pytest.fixture
def over_http(stored, proxy):
    make_public(stored)
    proxy.set()
    return f"{proxy.endpoint}/{stored.url.removeprefix('s3://')}"


def requests_in_flight():
    return [one.name for one in own_threads()]


@slow
def test_a_fifth_of_the_requests_failing_changes_no_batch(through, proxy, clean):
    proxy.set(kinds=MIXED, rate=0.2)
    source = through()
    assert epoch_of(source) == clean
    assert len(proxy.counts()["faults"]) >= 5
    assert counters(source)["retries"] >= 5


def test_the_same_holds_over_http(over_http, proxy, clean):
    proxy.set(kinds=MIXED, rate=0.2, seed=1)
    assert epoch_of(ss.open(over_http)) == clean
    assert len(proxy.counts()["faults"]) >= 5


@slow
@pytest.mark.parametrize("kind", MIXED)
def test_each_fault_is_survived_in_the_manifest_and_in_a_block(through, proxy, stored, kind):
    expected = plain(ss.open(stored.url, storage_options=stored.options)[700])
    proxy.set(kinds=[kind], times=1)
    source = through(retry_deadline=4 if kind in ("stall", "hang", "drip") else None)
    assert proxy.counts()["faults"] == {kind: 1}
    proxy.set(kinds=[kind], times=1)
    assert plain(source[700]) == expected
    assert proxy.counts()["faults"] == {kind: 1}


@slow
def test_an_outage_changes_no_batch(through, proxy, clean):
    batches = []
    for batch in loader_of(through()):
        batches.append(plain(batch))
        if len(batches) == 3:
            proxy.outage(30 if WEED else 1.5)
    assert batches == clean
    assert proxy.counts()["faults"]["reset"] > 3


@pytest.mark.parametrize("url", ["s3://bucket/data", "{endpoint}/data"])
def test_a_dead_endpoint_is_an_error_by_the_deadline(url):
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    options = {"endpoint_url": endpoint} if url.startswith("s3") else {}
    with pytest.raises(ss.StorageError, match=r"/data/.*gave up after [01]\.\d s.*Check the endpoint"):
        ss.open(url.format(endpoint=endpoint), retry_deadline=0.8, storage_options=options)


@pytest.mark.parametrize("kind", ["stall", "drip", "error"])
def test_a_lasting_fault_ends_at_the_deadline_after_few_requests(through, proxy, kind):
    proxy.set(kinds=[kind])
    with pytest.raises(ss.StorageError, match=r"gave up after [01]\.\d s") as caught:
        through(retry_deadline=0.8)
    # No layer below adds retries of its own.
    assert f"and {proxy.counts()['requests']} tries" in str(caught.value)


def test_a_response_cut_short_twice_is_fetched_again_and_a_lasting_one_names_the_shard(through, stored, proxy, clean):
    shard = shards_of(stored.url, stored.options)[1].name
    proxy.set(kinds=["short"], match=shard, times=2)
    assert epoch_of(through()) == clean
    assert proxy.counts()["faults"] == {"short": 2}
    proxy.set(kinds=["short"], match=shard)
    with pytest.raises(ss.StorageError, match=shard):
        list(through(retry_deadline=1))


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_shard_is_damage_and_not_a_fault_to_wait_out(s3, kept):
    source = ss.open(write(s3.url, s3.options), storage_options=s3.options)
    path = f"{s3.url}/{shards_of(s3.url, s3.options)[0].name}"
    data = files_of(s3).cat(path)
    files_of(s3).pipe(path, data[: int(len(data) * kept)])
    with pytest.raises(ss.CorruptDataError, match=path):
        list(source)


@slow
@pytest.mark.parametrize("workers", [0, 2])
def test_after_an_error_the_cursor_resumes_exactly(through, proxy, clean, workers):
    loader, batches = loader_of(through(retry_deadline=2 if workers else 1), num_workers=workers), []
    with pytest.raises(ss.StorageError, match="gave up"):
        for batch in loader:
            batches.append(plain(batch))
            if len(batches) == 2:
                proxy.set(kinds=["error"])
    proxy.set()
    assert 2 <= len(batches) < len(clean)
    resumed = loader_of(through())
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert batches + [plain(batch) for batch in resumed] == clean


def test_workers_read_after_the_parent_has(through, clean):
    source = through()
    assert source[0]["id"] == 0
    for method in ("fork", "spawn"):
        assert epoch_of(source, num_workers=2, multiprocessing_context=method) == clean
    assert source[1400]["id"] == 1400


def test_leaving_the_loop_calls_off_the_retries(through, stored, proxy):
    source = through(retry_deadline=1000)
    assert len(source.lengths)  # From here on, only blocks are fetched from the last shard, and ahead of need.
    last = shards_of(stored.url, stored.options)[-1]
    proxy.set(kinds=["stall", "error"], match=last.name)
    near = (len(source) - samples_in(last)) // 25 - 3
    for step, _ in enumerate(ss.Loader(ss.Dataset(source, batch_size=25, shuffle=False, buffer_size="32KiB"))):
        # Going on before the request ahead has arrived would wait for a batch that never comes.
        patience = time.monotonic() + (1 if step >= near else 0.02)
        while not proxy.counts()["faults"] and time.monotonic() < patience:
            time.sleep(0.02)
        if proxy.counts()["faults"]:
            break
    assert proxy.counts()["faults"]
    assert not requests_in_flight()


def test_ctrl_c_calls_off_the_retries(through, stored, proxy):
    source = through(retry_deadline=1000)
    proxy.set(kinds=["stall", "error"])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        source.take(range(0, 1500, 100))
    deadline = time.monotonic() + 20
    while requests_in_flight() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not requests_in_flight()


def test_writing_through_faults_gives_the_same_dataset(proxied, s3, proxy, clean):
    proxy.set(kinds=["throttle", "error", "gateway", "reset", "lost"], rate=0.3)
    write(proxied.url, proxied.options)
    assert proxy.counts()["faults"]
    assert epoch_of(ss.open(s3.url, storage_options=s3.options)) == clean


@pytest.mark.parametrize(
    ("kind", "request_like"),
    [
        ("stall", r"PUT \S+/shard-"),
        ("lost", r"PUT \S+/shard-"),
        ("error", "HEAD"),
        ("reset", r"DELETE \S+claim"),
        ("short", "list-type"),
    ],
)
def test_writes_listings_and_removals_are_retried(proxied, s3, proxy, monkeypatch, kind, request_like):
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "3")
    proxy.set(kinds=[kind], match=request_like, times=2 if kind != "stall" else 1)
    write_samples(proxied.url, [{"n": 1}], storage_options=proxied.options)
    assert proxy.counts()["faults"]
    assert list(ss.open(s3.url, storage_options=s3.options)) == [{"n": 1}]
    assert len(files_of(s3).find(s3.url)) == 2


def test_converting_remote_inputs_through_faults_loses_nothing(proxied, s3, proxy, tmp_path):
    for part in range(4):
        lines = "".join(json.dumps({"n": part * 500 + n}) + "\n" for n in range(500))
        files_of(s3).pipe(f"{s3.url}/{part}.jsonl", lines.encode())
    proxy.set(kinds=["throttle", "error", "reset", "short", "shrunk"], rate=0.25)
    ss.convert([f"{s3.url}/*.jsonl"], tmp_path / "out", storage_options=proxied.options, workers=1)
    assert [sample["n"] for sample in ss.open(tmp_path / "out")] == list(range(2000))
    assert proxy.counts()["faults"]


def test_the_first_batch_needs_no_listing_and_no_whole_shard(through, proxy):
    proxy.set(delay=0.05)
    source = through()
    next(iter(loader_of(source)))
    counts = proxy.counts()
    assert all("bytes=" in request for request in counts["log"] if "manifest" not in request)
    assert not any("list-type" in request or request.startswith("HEAD") for request in counts["log"])
    assert counts["most_at_once"] > 2


def test_many_ranges_are_in_flight_at_once_and_neighbours_share_a_request(through, stored, proxy):
    source = through()
    blocks = blocks_of(stored.url, storage_options=stored.options)
    firsts = [block.ids[0] for block in blocks]
    proxy.set(delay=0.3)
    source.take(firsts[::2])
    assert proxy.counts()["most_at_once"] > 20
    source = through()
    before = dict(counters(source))
    proxy.set()
    source.take(firsts)
    made = {name: value - before[name] for name, value in counters(source).items()}
    assert made["requests"] - made["retries"] == len(shards_of(stored.url, stored.options))
    assert made["bytes_fetched"] == sum(block.size for block in blocks)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_server_that_ignores_ranges_sends_each_shard_about_once(through, over_http, proxy, stored, clean, scheme):
    proxy.set(ignore_ranges=True, kinds=["flip"], match=SHARD, times=2)
    source = through() if scheme == "s3" else ss.open(over_http)
    with pytest.warns(UserWarning, match="ignores ranges"):
        source[0]
    assert epoch_of(source) == clean
    assert proxy.counts()["bytes"] < 3 * files_of(stored).du(stored.url)
