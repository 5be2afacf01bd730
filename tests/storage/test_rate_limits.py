"""A server that says how long to wait is obeyed, and a limit that lasts is named."""

import json
import re

import pytest

import streamshard as ss
from tests.cli.running import failure
from tests.datasets import write_samples
from tests.full import slow
from tests.internals.storage import warn_of_retries_after
from tests.storage.remote import name_like_shards
from tests.writing.cleaning import clean

HUB = {"RateLimit": '"resolvers";r=0;t={}', "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300'}
DATED = {"Date": "Tue, 01 Jan 2030 00:00:00 GMT", "Retry-After": "Tue, 01 Jan 2030 00:00:01 GMT"}
SAMPLES = [{"text": letter * 50} for letter in "ab"]


def hub_headers(seconds):
    return {name: value.format(seconds) for name, value in HUB.items()}


@pytest.fixture
def reach(request, monkeypatch):
    """Gives a source whose first block has been read, its place, and the proxy in front of that."""

    def reach(backend, deadline):
        place = request.getfixturevalue(backend)
        if backend == "proxied":
            write_samples(place.url, SAMPLES, block_size=1, storage_options=place.options)
        else:
            write_samples(place.folder, SAMPLES, block_size=1)
        assert ss.open(place.url, storage_options=place.options)[0] == SAMPLES[0]
        monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", str(deadline))
        source = ss.open(place.url, storage_options=place.options)
        return source, place, request.getfixturevalue("proxy") if backend == "proxied" else place.proxy

    return reach


@slow
@pytest.mark.parametrize(
    ("backend", "kind", "headers"),
    [
        ("hub", "too_many", hub_headers(1)),
        ("gcs", "too_many", {"Retry-After": "1"}),
        ("proxied", "throttle", {"Retry-After": "1"}),
        ("served", "gateway", DATED),
    ],
)
def test_a_wait_that_is_asked_for_is_kept_even_past_the_deadline(reach, backend, kind, headers):
    source, _, proxy = reach(backend, deadline=0.8)
    proxy.set(kinds=[kind], headers=headers, seconds=1)
    assert source[1] == SAMPLES[1]
    assert proxy.counts()["faults"] == {kind: 1}


@pytest.mark.parametrize("backend", ["hub", "gcs", "proxied", "served"])
def test_a_wait_that_is_too_long_fails_at_once_and_names_the_limit_and_the_cache(reach, backend):
    source, place, proxy = reach(backend, deadline=20)
    proxy.set(kinds=["too_many"], headers=hub_headers(300))
    message = r"3000 requests in 300 s.*rate limit.*cache_dir.*retry_deadline"
    for work in (lambda: source[1], lambda: ss.open(place.url, storage_options=place.options)):
        with pytest.raises(ss.StorageError, match=message):
            work()
    assert re.search(message, failure("clean", place.url, "--storage-options", json.dumps(place.options)))
    assert proxy.counts()["requests"] == 3


@pytest.mark.parametrize("headers", [{"Retry-After": "0.1"}, {"Retry-After": "soon"}, {"Retry-After": "-5"}, {}])
def test_a_limit_that_lasts_ends_in_an_error(reach, headers):
    _, place, proxy = reach("served", deadline=0.3)
    proxy.set(kinds=["too_many"], headers=headers)
    with pytest.raises(ss.StorageError, match=r"gave up.*rate limit"):
        ss.open(place.url)


def test_a_long_wait_is_announced_before_it_begins(reach, caplog, monkeypatch):
    warn_of_retries_after(monkeypatch, 0.15)
    source, _, proxy = reach("hub", deadline=60)
    proxy.set(kinds=["too_many"], headers={"Retry-After": "0.2"}, times=1)
    assert source[1] == SAMPLES[1]
    assert "rate limit" in caplog.text and "cache_dir" in caplog.text


@slow
@pytest.mark.parametrize("backend", ["hub", "gcs"])
def test_a_limit_in_the_middle_of_a_listing_costs_only_that_page(request, backend, monkeypatch):
    place = request.getfixturevalue(backend)
    name_like_shards(place.folder, 29)
    monkeypatch.setenv("STREAMSHARD_RETRY_DEADLINE", "2")
    place.proxy.set(kinds=["too_many"], headers={"Retry-After": "3"}, match="(cursor|pageToken)=20", seconds=3)
    assert clean(place.url, "--dry-run", storage_options=place.options).spared == 29
    counts = place.proxy.counts()
    assert counts["faults"] == {"too_many": 1}
    assert re.findall(r"(?:cursor|pageToken)=(\d+)", " ".join(counts["log"])) == ["10", "20", "20"]
