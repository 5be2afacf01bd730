import time

import pytest

import streamshard as ss
from tests.datasets import bytes_read_by, long_tailed, write_tokens

LENGTHS = long_tailed(400, longest=200)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), LENGTHS, block_size=2000)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"batch_size": 16, "bucket": True, "buffer_size": 20_000},
        {"max_tokens": 600, "rank": 1, "world_size": 3},
        {"batch_size": 4, "pack": 250},
        {"batch_size": 4, "pack": 250, "pack_whole": True, "sample_transform": dict},
    ],
)
def test_steps_and_padding_are_those_of_the_batches(url, options):
    loader = ss.Loader(ss.Dataset(url, **options))
    assert [loader.metrics()[name] for name in ("steps", "padding", "wait_seconds", "wait_fraction")] == [0] * 4
    tokens = [batch["tokens"] for _ in range(2) for batch in loader]
    padding = sum(int((one == 0).sum()) for one in tokens) / sum(one.numel() for one in tokens)
    assert loader.metrics()["steps"] == len(tokens)
    assert loader.metrics()["padding"] == pytest.approx(padding)
    assert padding > 0


def test_waiting_counts_the_loaders_time_and_not_the_loops(url):
    def slow(batch):
        time.sleep(0.02)
        return batch

    loader, stepped = ss.Loader(ss.Dataset(url, batch_size=100, transform=slow)), 0
    began = time.perf_counter()
    for _ in loader:
        given = time.perf_counter()
        time.sleep(0.05)
        stepped += time.perf_counter() - given
    elapsed, metrics = time.perf_counter() - began, loader.metrics()
    assert 4 * 0.02 <= metrics["wait_seconds"] <= elapsed - stepped
    assert metrics["wait_seconds"] / elapsed <= metrics["wait_fraction"] <= 1 - stepped / elapsed


def test_bytes_are_those_read_and_a_warm_cache_serves_all(url, tmp_path):
    loaders = []

    def first_epoch():
        loaders.append(ss.Loader(ss.Dataset(ss.open(f"counted://{url}", cache_dir=tmp_path), batch_size=50)))
        list(loaders[0])

    read = bytes_read_by(first_epoch)
    cold = loaders[0].metrics()
    assert (cold["bytes_fetched"], cold["cache_hits"], cold["retries"]) == (read, 0, 0)
    list(loaders[0])
    warm = loaders[0].metrics()
    assert warm["bytes_fetched"] == read
    assert warm["cache_hits"] == warm["cache_misses"] == cold["cache_misses"] > 1


def test_each_refused_request_counts_as_a_retry(s3, proxied, proxy):
    write_tokens(s3.url, LENGTHS, storage_options=s3.options)
    proxy.set(kinds=["throttle"], match="GET .*shard", times=3)
    loader = ss.Loader(ss.Dataset(proxied.url, storage_options=proxied.options, batch_size=100))
    list(loader)
    assert loader.metrics()["retries"] == 3
    assert loader.metrics()["requests"] >= 5
