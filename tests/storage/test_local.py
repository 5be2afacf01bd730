"""A local file is opened once for its ranges, on few threads, and is read right however the mount gives it."""

import os
import threading

import pytest

import streamshard as ss
from tests.datasets import flip_bit, write_samples
from tests.specified import shards_of

SAMPLES = [{"text": f"{number:060}"} for number in range(200)]
SCATTERED = range(0, 200, 4)


@pytest.fixture
def folder(tmp_path):
    """Two shards, with a block for each sample."""
    write_samples(tmp_path, SAMPLES[:100], block_size=1)
    write_samples(tmp_path, SAMPLES[100:], block_size=1, mode="append")
    return tmp_path


def first_shard(folder):
    return folder / shards_of(folder)[0].name


def before_each_read(monkeypatch, action):
    pread = os.pread

    def watched(*arguments):
        action()
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", watched)


@pytest.fixture
def descriptors(monkeypatch):
    """Those of the shards that have been opened, and those that have been closed."""
    counts, real_open, real_close = {"opened": [], "closed": []}, os.open, os.close

    def opening(path, *more, **named):
        descriptor = real_open(path, *more, **named)
        if os.path.basename(path).startswith("shard-"):
            counts["opened"].append(descriptor)
        return descriptor

    def closing(descriptor):
        if counts["opened"].count(descriptor) > counts["closed"].count(descriptor):
            counts["closed"].append(descriptor)
        real_close(descriptor)

    monkeypatch.setattr(os, "open", opening)
    monkeypatch.setattr(os, "close", closing)
    return counts


@pytest.mark.parametrize(("sample", "kept"), [(0, 0), (0, 20), (99, 20)])
def test_a_range_is_short_only_where_the_file_ends(folder, sample, kept):
    os.truncate(first_shard(folder), kept)
    with pytest.raises(ss.CorruptDataError, match=f"got {0 if sample else kept}; the file is truncated"):
        ss.open(folder)[sample]


def test_a_mount_that_gives_a_range_in_pieces_is_read_to_the_end(folder, monkeypatch):
    whole = os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, size, start: whole(descriptor, min(size, 16), start))
    assert list(ss.open(folder)) == SAMPLES


@pytest.mark.parametrize("threads", [None, 8])
def test_a_file_is_opened_once_for_its_ranges(folder, descriptors, threads):
    assert ss.open(folder, read_threads=threads).take(SCATTERED) == SAMPLES[::4]
    assert len(descriptors["opened"]) == len(descriptors["closed"]) == 2


def test_a_file_is_closed_after_an_error(folder, descriptors):
    flip_bit(first_shard(folder), 0)
    with pytest.raises(ss.CorruptDataError):
        ss.open(folder).take(SCATTERED)
    assert len(descriptors["opened"]) == len(descriptors["closed"]) > 0
    first_shard(folder).unlink()
    with pytest.raises(ss.StorageError, match=f"{first_shard(folder).name} does not exist"):
        ss.open(folder)[0]


def test_a_few_small_ranges_stay_on_the_callers_thread(folder, monkeypatch):
    seen = set()
    before_each_read(monkeypatch, lambda: seen.add(threading.get_ident()))
    ss.open(folder).take(SCATTERED)
    assert seen == {threading.get_ident()}


@pytest.mark.parametrize("threads", [1, 12])
def test_read_threads_is_how_many_ranges_are_read_at_once(folder, monkeypatch, threads):
    together, seen = threading.Barrier(threads), set()

    def meet():
        together.wait(30)
        seen.add(threading.get_ident())

    before_each_read(monkeypatch, meet)
    assert ss.open(folder, read_threads=threads).take(SCATTERED[:24]) == SAMPLES[:96:4]
    assert len(seen) == threads


@pytest.mark.parametrize("threads", [0, -1, 2.5, "8", True, 10**6])
def test_a_bad_number_of_read_threads_is_refused(tmp_path, threads):
    with pytest.raises(ss.SettingsError, match="read_threads must be"):
        ss.open(tmp_path, read_threads=threads)
