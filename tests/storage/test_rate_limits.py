"""A server that says how long to wait is obeyed, and a limit that lasts is named."""

import pytest

import streamshard as ss
from streamshard.storage import retry
from streamshard.storage.store import Store
from tests.full import slow

HUB = {"RateLimit": '"resolvers";r=0;t={}', "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300'}
DATED = {"Date": "Tue, 01 Jan 2030 00:00:00 GMT", "Retry-After": "Tue, 01 Jan 2030 00:00:01 GMT"}


def hub_headers(seconds):
    return {name: value.format(seconds) for name, value in HUB.items()}


@pytest.fixture
def reach(request):
    """Gives a store with one file that it has read before, and the proxy in front of it."""

    def reach(backend, deadline):
        place = request.getfixturevalue(backend)
        if backend == "proxied":
            Store(place.url, place.options).write("file", b"content")
        else:
            (place.folder / "file").write_bytes(b"content")
        store = Store(place.url, place.options)
        assert store.read_range("file", 0, 1) == b"c"
        store.remote.deadline = deadline
        return store, request.getfixturevalue("proxy") if backend == "proxied" else place.proxy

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
    store, proxy = reach(backend, deadline=0.8)
    proxy.set(kinds=[kind], headers=headers, seconds=1)
    assert store.read_range("file", 1, 4) == b"ont"
    assert proxy.counts()["faults"] == {kind: 1}


@pytest.mark.parametrize("backend", ["hub", "gcs", "proxied", "served"])
def test_a_wait_that_is_too_long_fails_at_once_and_names_the_limit_and_the_cache(reach, backend):
    store, proxy = reach(backend, deadline=20)
    proxy.set(kinds=["too_many"], headers=hub_headers(300))
    for work in (lambda: store.read_range("file", 1, 4), lambda: store.read("file"), store.listing):
        with pytest.raises(ss.StorageError, match=r"3000 requests in 300 s.*rate limit.*cache_dir.*retry_deadline"):
            work()
    assert proxy.counts()["requests"] == 3


@pytest.mark.parametrize("headers", [{"Retry-After": "0.1"}, {"Retry-After": "soon"}, {"Retry-After": "-5"}, {}])
def test_a_limit_that_lasts_ends_in_an_error(reach, headers):
    store, proxy = reach("served", deadline=0.3)
    proxy.set(kinds=["too_many"], headers=headers)
    with pytest.raises(ss.StorageError, match=r"gave up.*rate limit"):
        store.read("file")


def test_a_long_wait_is_announced_before_it_begins(reach, caplog, monkeypatch):
    monkeypatch.setattr(retry, "_QUIET_SECONDS", 0.15)
    monkeypatch.setattr(retry._Retrying, "warned", 0)
    store, proxy = reach("hub", deadline=60)
    proxy.set(kinds=["too_many"], headers={"Retry-After": "0.2"}, times=1)
    assert store.read("file") == b"content"
    assert "rate limit" in caplog.text and "cache_dir" in caplog.text


@slow
@pytest.mark.parametrize("backend", ["hub", "gcs"])
def test_a_limit_in_the_middle_of_a_listing_costs_only_that_page(request, backend):
    place = request.getfixturevalue(backend)
    for number in range(30):
        (place.folder / str(number)).touch()
    place.proxy.set(kinds=["too_many"], headers={"Retry-After": "3"}, match="(cursor|pageToken)=20", seconds=3)
    assert len(Store(place.url, place.options, retry_deadline=2).listing()) == 30
    counts = place.proxy.counts()
    assert counts["faults"] == {"too_many": 1}
    assert counts["requests"] == len(set(counts["log"])) + 1
