"""File systems that lack locks, renames or syncs, or that are slow, and a system like Windows."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import time
import warnings

import pytest

import streamshard as ss
from tests.cli.running import failure
from tests.full import slow
from tests.internals.storage import give_up_on_locks_after
from tests.processes import ROOT
from tests.storage.remote import counters
from tests.storage.test_cache import FORK, churning, disk_use, entries, epoch, holding_the_lock, write_blobs
from tests.storage.test_publishing import Place, refuse, save

LACKING = [524, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "out")


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("blobs"))


def is_cached_after_reading(url, folder):
    ss.open(url, cache_dir=folder)[0]
    source = ss.open(url, cache_dir=folder)
    source[0]
    return counters(source)["cache_hits"] == 1


@pytest.mark.parametrize("code", [*LACKING, errno.ENOLCK, errno.EINVAL])
def test_writing_and_the_cache_need_no_locks_links_or_syncs(place, tmp_path, monkeypatch, code):
    for module, name in [(fcntl, "flock"), (os, "lockf"), (os, "link"), (os, "fsync")]:
        monkeypatch.setattr(module, name, refuse(code))
    place.convert(save(tmp_path / "a.jsonl", [1]), "create")
    place.writer([2], "append").close()
    assert (place.ids(), place.leftovers()) == ([1, 2], [])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            source = ss.open(f"counted://{place.url}", cache_dir=tmp_path / "cache")
            assert [one["id"] for one in source] == [1, 2]
    assert counters(source)["cache_hits"] and not counters(source)["cache_misses"]


def test_a_sync_that_fails_publishes_nothing(place, monkeypatch):
    monkeypatch.setattr(os, "fsync", refuse(errno.EIO))
    with pytest.raises(ss.StorageError, match=os.strerror(errno.EIO)):
        place.writer([1]).close()
    assert place.ids() is None


def test_without_locks_the_limit_of_the_cache_holds_under_writers_that_are_killed(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse(524))
    size, seen = 200_000, set()
    with churning(blobs, tmp_path, size, range(3)) as writers:
        while len(seen) < 60 and all(writer.is_alive() for writer in writers):
            assert disk_use(tmp_path) <= size
            seen.update(entries(tmp_path))


@pytest.mark.parametrize("holder", ["here", "elsewhere"])
def test_without_locks_a_dead_holder_does_not_block_the_cache(blobs, tmp_path, monkeypatch, holder):
    monkeypatch.setattr(fcntl, "flock", refuse(524))
    holding_the_lock(blobs, tmp_path, lambda: os._exit(0)).join()
    (lock,) = tmp_path.glob("*/ledger.lock")
    if holder == "elsewhere":
        lock.write_text("1\nanother-machine\n")
        os.utime(lock, (time.time() - 61,) * 2)
    assert is_cached_after_reading(blobs, tmp_path)


@pytest.fixture
def fork_and_die(monkeypatch):
    """A function that ends its process with code 7, and leaves a child that lives as long as the test."""
    give_up_on_locks_after(monkeypatch, 5)
    done, finish = os.pipe()

    def fork_and_die():
        os.close(finish)
        if not os.fork():
            os.read(done, 1)
        os._exit(7)

    yield fork_and_die
    os.close(finish)
    os.close(done)


def test_a_forked_child_does_not_keep_the_caches_lock_when_its_parent_dies(blobs, tmp_path, fork_and_die):
    parent = holding_the_lock(blobs, tmp_path, fork_and_die)
    parent.join()
    assert parent.exitcode == 7
    assert is_cached_after_reading(blobs, tmp_path)


def test_a_forked_child_does_not_keep_a_datasets_lock_when_its_parent_dies(place, fork_and_die):
    def publish(replace=os.replace):
        os.replace = lambda old, new: fork_and_die() if new.endswith("manifest.pb") else replace(old, new)
        place.writer([1]).close()

    parent = FORK.Process(target=publish)
    parent.start()
    parent.join()
    assert parent.exitcode == 7
    place.writer([2]).close()
    assert place.ids() == [2]


@pytest.mark.parametrize("code", [*LACKING, errno.EXDEV])
def test_without_renames_links_create_a_dataset_and_nothing_harms_it(place, tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "replace", refuse(code))
    place.convert(save(tmp_path / "a.jsonl", [1]), "create")
    assert (place.ids(), place.leftovers()) == ([1], [])
    with pytest.raises(ss.StorageError, match=r"refuses to rename.*local disk"):
        place.writer([2], "append").close()
    assert place.ids() == [1]


def test_a_mount_without_renames_or_links_is_told_what_it_lacks(place, blobs, tmp_path, monkeypatch):
    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, refuse(errno.ENOSYS))
    raw = save(tmp_path / "a.jsonl", [1])
    with pytest.raises(ss.StorageError, match=r"refuses to rename.*s3://"):
        place.convert(raw, "create")
    assert "refuses to rename" in failure("export", blobs, "-o", tmp_path / "b.parquet")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [raw]


def test_publishing_waits_for_a_reader_that_has_the_manifest_open(place, monkeypatch):
    place.writer([1]).close()
    replace, denials = os.replace, [refuse(errno.EACCES)] * 2

    def as_on_windows(old, new):
        (denials.pop() if denials and new.endswith("manifest.pb") else replace)(old, new)

    monkeypatch.setattr(os, "replace", as_on_windows)
    place.writer([2], "append").close()
    assert (place.ids(), denials) == ([1, 2], [])


def test_the_cache_serves_a_dataset_on_a_mount(tmp_path):
    url = write_blobs(tmp_path / "data", count=20)
    expected = epoch(ss.open(url, cache_dir=tmp_path / "cache"))
    for shard in (tmp_path / "data").glob("shard-*"):
        shard.unlink()
    assert epoch(ss.open(url, cache_dir=tmp_path / "cache")) == expected


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_converting_reading_and_the_cache_work_without_what_windows_lacks(tmp_path):
    command = [sys.executable, "-m", "tests.storage.like_windows", str(tmp_path)]
    job = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    result = json.loads(job.stdout)
    assert result["ids"] == [0, 2, 0, 1]
    assert result["cached"] == ["0d0a1a"] * 8
    assert "top level of a module" in result["refusal"]
    assert not list(tmp_path.glob("data/.*"))
