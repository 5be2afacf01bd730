"""File systems that lack locks, renames or syncs, or that are slow, and a system like Windows."""

import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
import warnings

import pytest

import streamshard as ss
from streamshard.storage import cache_ledger, local
from streamshard.storage.cache import Cache
from streamshard.storage.new_file import new_file
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store
from tests.full import slow
from tests.processes import ROOT
from tests.storage.test_cache import FORK, churning, counters, disk_use, entries, epoch, write_blobs
from tests.storage.test_publishing import Place, refuse, save

LACKING = [524, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "out")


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


def test_without_locks_the_limit_of_the_cache_holds_under_writers_that_are_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", refuse(524))
    folder, size, seen = str(tmp_path / "own"), 200_000, set()
    with churning(folder, size, range(3)) as writers:
        while len(seen) < 60 and all(writer.is_alive() for writer in writers):
            assert disk_use(tmp_path) <= size
            seen.update(entries(tmp_path))


@pytest.mark.parametrize("holder", ["here", "elsewhere"])
def test_without_locks_a_dead_holder_does_not_block_the_cache(tmp_path, monkeypatch, holder):
    monkeypatch.setattr(fcntl, "flock", refuse(524))

    def die():
        with cache_ledger.locked(str(tmp_path)):
            os._exit(0)

    process = FORK.Process(target=die)
    process.start()
    process.join()
    assert (tmp_path / "ledger.lock").exists()
    if holder == "elsewhere":
        (tmp_path / "ledger.lock").write_text("1\nanother-machine\n")
        os.utime(tmp_path / "ledger.lock", (time.time() - 61,) * 2)
    cache = Cache(str(tmp_path), None, "data")
    cache.put(("shard", 0, 2), b"ab")
    assert cache.get(("shard", 0, 2)) == b"ab"


@pytest.mark.parametrize("hold", [lambda folder: local.locked(f"{folder}/lock"), cache_ledger.locked])
def test_a_forked_child_does_not_keep_the_lock_of_a_parent_that_died(tmp_path, monkeypatch, hold):
    monkeypatch.setattr(local, "LOCK_WAIT", 5)
    done, finish = os.pipe()

    def fork_and_die():
        os.close(finish)
        with hold(str(tmp_path)):
            if not os.fork():
                os.read(done, 1)
            os._exit(0)

    parent = FORK.Process(target=fork_and_die)
    parent.start()
    parent.join()
    try:
        with hold(str(tmp_path)) as held:
            assert held and parent.exitcode == 0
    finally:
        os.close(finish)
        os.close(done)


@pytest.mark.parametrize("code", [*LACKING, errno.EXDEV])
def test_without_renames_links_create_a_dataset_and_nothing_harms_it(place, tmp_path, monkeypatch, code):
    monkeypatch.setattr(os, "replace", refuse(code))
    place.convert(save(tmp_path / "a.jsonl", [1]), "create")
    assert (place.ids(), place.leftovers()) == ([1], [])
    with pytest.raises(ss.StorageError, match=r"refuses to rename.*local disk"):
        place.writer([2], "append").close()
    assert place.ids() == [1]


def test_a_mount_without_renames_or_links_is_told_what_it_lacks(place, tmp_path, monkeypatch):
    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, refuse(errno.ENOSYS))
    raw = save(tmp_path / "a.jsonl", [1])
    with pytest.raises(ss.StorageError, match=r"refuses to rename.*s3://"):
        place.convert(raw, "create")
    with pytest.raises(ss.StorageError, match="refuses to rename"), new_file(Store(tmp_path / "b"), False) as file:
        file.write(b"x")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [raw]


def test_publishing_waits_for_a_reader_that_has_the_manifest_open(place, monkeypatch):
    place.writer([1]).close()
    replace, denials = os.replace, [refuse(errno.EACCES)] * 2

    def as_on_windows(old, new):
        (denials.pop() if denials and new.endswith("manifest.pb") else replace)(old, new)

    monkeypatch.setattr(os, "replace", as_on_windows)
    place.writer([2], "append").close()
    assert (place.ids(), denials) == ([1, 2], [])


@pytest.mark.parametrize("threads", [1, 12])
def test_read_threads_is_how_many_ranges_are_read_at_once(tmp_path, threads):
    (tmp_path / "file").write_bytes(bytes(range(48)))
    together, seen = threading.Barrier(threads), set()

    def use(_, data):
        together.wait(30)
        seen.add(threading.get_ident())
        return data[0]

    ranges = [Range("file", start, start + 1) for start in range(0, 48, 2)]
    assert read_ranges(Store(tmp_path, read_threads=threads), ranges, use) == list(range(0, 48, 2))
    assert len(seen) == threads


@pytest.mark.parametrize("threads", [0, -1, 2.5, "8", True, 10**6])
def test_a_bad_number_of_read_threads_is_refused(tmp_path, threads):
    with pytest.raises(ss.SettingsError, match="read_threads must be"):
        Store(tmp_path, read_threads=threads)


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
