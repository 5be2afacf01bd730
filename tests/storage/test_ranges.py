"""Ranges that adjoin share a request, within bounds on memory, and a local file is opened once."""

import os
import threading
import time

import pytest

import streamshard as ss
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store

MIB = 1 << 20


def test_a_long_run_takes_few_requests_and_bounded_memory(monkeypatch):
    store, zeros, in_flight, sizes, totals = Store("memory://ranges"), memoryview(bytes(16 * MIB)), [], [], []

    def read_range(name, start, end):
        sizes.append(end - start)
        in_flight.append(end - start)
        totals.append(sum(in_flight))
        time.sleep(0.01)
        in_flight.remove(end - start)
        return zeros[: end - start]

    monkeypatch.setattr(store, "read_range", read_range)
    ranges = [Range("file", start * MIB, (start + 1) * MIB) for start in range(512)]
    assert read_ranges(store, ranges, lambda position, data: (position, len(data))) == [(n, MIB) for n in range(512)]
    assert sizes == [16 * MIB] * 32
    assert max(totals) <= 64 * MIB
    sizes.clear()
    read_ranges(store, ranges[:16], lambda *_: None)
    assert sizes == [4 * MIB] * 4
    sizes.clear()
    read_ranges(store, ranges[:15], lambda *_: None)
    assert sorted(sizes) == [3 * MIB, 4 * MIB, 4 * MIB, 4 * MIB]


@pytest.fixture
def scattered(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(bytes(range(200)))
    return [Range(name, start, start + 2) for name in "ab" for start in range(0, 200, 4)]


@pytest.fixture
def descriptors(monkeypatch):
    """How often a file has been opened, and how often closed."""
    counts, real_open, real_close = {"opened": [], "closed": []}, os.open, os.close
    monkeypatch.setattr(os, "open", lambda path, *more: counts["opened"].append(path) or real_open(path, *more))
    monkeypatch.setattr(os, "close", lambda descriptor: counts["closed"].append(descriptor) or real_close(descriptor))
    return counts


@pytest.mark.parametrize("threads", [None, 8])
def test_a_local_file_is_opened_once_for_its_ranges(tmp_path, scattered, descriptors, threads):
    found = read_ranges(Store(tmp_path, read_threads=threads), scattered, lambda _, data: bytes(data))
    assert found == [bytes(range(start, end)) for _, start, end in scattered]
    assert len(descriptors["opened"]) == len(descriptors["closed"]) == 2


def test_a_local_file_is_closed_after_an_error(tmp_path, scattered, descriptors):
    with pytest.raises(ZeroDivisionError):
        read_ranges(Store(tmp_path), scattered, lambda position, _: 1 / (position - 7))
    assert len(descriptors["opened"]) == len(descriptors["closed"]) == 1
    with pytest.raises(ss.StorageError, match="gone does not exist"):
        read_ranges(Store(tmp_path), [Range("gone", 0, 1)], lambda *_: None)


def test_a_few_small_local_ranges_stay_on_the_callers_thread(tmp_path, scattered):
    def use(*_):
        time.sleep(0.0001)
        return threading.get_ident()

    assert set(read_ranges(Store(tmp_path), scattered, use)) == {threading.get_ident()}
