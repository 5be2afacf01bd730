import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
import warnings

import numpy as np
import pytest
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import CountingFileSystem, bytes_read_by, plain, write_samples, write_tokens
from tests.full import slow
from tests.internals.storage import give_up_on_locks_after
from tests.specified import shards_of
from tests.storage.remote import counters

BLOCKS = 200
FORK = multiprocessing.get_context("fork")


def write_blobs(folder, seed=0, count=BLOCKS, **options):
    """Ten shards, with two incompressible samples in each block."""
    draw = random.Random(seed)
    samples = ({"data": draw.randbytes(7_500 + number // 4)} for number in range(2 * count))
    return write_samples(folder, samples, block_size=4_000, shard_size=count * 1_510, **options)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_blobs(tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="module")
def remote(local):
    return f"counted://{local}"


def epoch(source, number=0, **options):
    dataset = ss.Dataset(source, batch_size=16, buffer_size=400_000, **options)
    dataset.set_epoch(number)
    return plain(list(dataset))


def entries(folder):
    return sorted(path for path in folder.glob("*/*") if path.name != "ledger")


def disk_use(folder):
    """As du counts it. Listing comes first, so that an evicted file and its successor are not both counted."""
    total = 0
    for path in list(folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            total += max(status.st_size, status.st_blocks * 512)
    return total


def test_a_second_epoch_fetches_nothing_not_even_the_index(tmp_path):
    url = write_tokens(tmp_path / "data", np.arange(600) % 90 + 1, block_size=4_000)

    def read(source, number):
        return epoch(source.where("label", "<", 9), number, bucket=True)

    source = ss.open(f"counted://{url}", cache_dir=tmp_path / "cache")
    assert read(source, 0) == read(ss.open(url), 0)
    assert counters(source)["cache_misses"] == len(entries(tmp_path / "cache")) > 20
    again = ss.open(f"counted://{url}", cache_dir=tmp_path / "cache", cache_size="1GiB")
    assert bytes_read_by(lambda: read(again, 1)) == 0
    assert read(again, 1) == read(ss.open(url), 1)
    assert counters(again)["cache_hits"] > 20
    assert counters(again)["cache_misses"] == 0


def test_workers_fill_the_cache_for_another_job_on_s3(s3, tmp_path):
    write_blobs(s3.url, count=20, storage_options=s3.options)
    source, later = (ss.open(s3.url, cache_dir=tmp_path, storage_options=s3.options) for _ in range(2))
    batches = plain(list(DataLoader(ss.Dataset(source, batch_size=2), batch_size=None, num_workers=2)))
    assert plain(list(ss.Dataset(later, batch_size=2))) == batches
    assert counters(later)["cache_hits"] >= 20
    assert counters(later)["cache_misses"] == 0


@slow
def test_the_limit_holds_and_a_local_dataset_stays_untouched(tmp_path, local):
    near = tmp_path / "near"
    write_blobs(near, seed=1)
    assert len(shards_of(near)) == len(shards_of(local)) == 10
    before = {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in near.iterdir()}
    settings = {"cache_dir": tmp_path / "cache", "cache_size": 3 * shards_of(local)[0].size}
    both = ss.mix([ss.open(near, **settings), ss.open(f"counted://{local}", **settings)])
    for number in range(2):
        assert epoch(both, number) == epoch(ss.mix([ss.open(near), ss.open(local)]), number)
        assert 0.8 < disk_use(settings["cache_dir"]) / settings["cache_size"] <= 1
    assert {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in near.iterdir()} == before


def test_a_small_cache_gives_hits_in_proportion_to_its_size_after_a_reshuffle(tmp_path, remote):
    for number in range(3):
        source = ss.open(remote, cache_dir=tmp_path, cache_size=BLOCKS * 16_600 // 2)
        fetched = bytes_read_by(lambda: epoch(source, number))  # noqa: B023
        # Evicting the oldest entry would fetch 85%.
        assert number == 0 or 0.45 < fetched / (BLOCKS * 15_100) < 0.6


def test_a_new_dataset_takes_the_room_of_an_idle_one(tmp_path, remote):
    settings = {"cache_dir": tmp_path / "cache", "cache_size": (BLOCKS + 5) * 16_600}
    epoch(ss.open(f"counted://{write_blobs(tmp_path / 'old', seed=1)}", **settings))
    source = ss.open(remote, **settings)
    epoch(source)
    assert bytes_read_by(lambda: epoch(source, 1)) == 0


def test_a_smaller_size_shrinks_the_cache_and_spares_other_files(tmp_path, remote):
    epoch(ss.open(remote, cache_dir=tmp_path))
    others = [tmp_path / ("a" * 32), entries(tmp_path)[0].with_name("notes.txt")]
    for path in others:
        path.write_text("mine")
    next(tmp_path.glob("*/ledger")).unlink()
    ss.open(remote, cache_dir=tmp_path, cache_size=500_000)
    assert 400_000 < disk_use(tmp_path) <= 500_000 + 2 * 4096
    assert [path.read_text() for path in others] == ["mine", "mine"]


def test_writing_does_not_list_the_folder(tmp_path, remote, monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    for number in range(3):
        epoch(ss.open(remote, cache_dir=tmp_path, cache_size="1MB"), number)
    assert len(scans) == 1


@slow
def test_flipped_and_cut_cache_files_give_the_right_data_and_are_replaced(tmp_path):
    url = write_tokens(tmp_path / "data", np.arange(200) % 40 + 1, block_size=4_000)

    def read():
        source = ss.open(f"counted://{url}", cache_dir=tmp_path / "cache", cache_size="1MB")
        return plain([source.lengths, source.where("label", "==", 3).lengths, list(source)]), counters(source)

    expected, harmless = read()[0], 0
    whole, draw, damaged = {path: path.read_bytes() for path in entries(tmp_path / "cache")}, random.Random(0), 0
    while damaged < 3_000:
        for path, data in whole.items():
            spoiled, position = bytearray(data), draw.randrange(len(data))
            spoiled[position] ^= 1 << draw.randrange(8)
            path.write_bytes(draw.choice([spoiled, spoiled, spoiled, data[:position], data + b"\0"]))
        damaged += len(whole)
        delivered, counts = read()
        assert delivered == expected
        unnoticed = [path for path, data in whole.items() if path.read_bytes() != data]
        assert counts["cache_misses"] == len(whole) - len(unnoticed)
        harmless += len(unnoticed)
    assert harmless < 60  # The checksum is of the content, and a zstd frame has a few bits that do not change it.


def test_the_limit_holds_whatever_happens_to_the_ledger(tmp_path, remote):
    source, draw = ss.open(remote, cache_dir=tmp_path, cache_size=110_000), random.Random(0)
    for number in range(1_000):
        source[2 * (number % BLOCKS)]
        assert disk_use(tmp_path) <= 110_000
        (ledger,) = tmp_path.glob("*/ledger")
        if data := bytearray(ledger.read_bytes()):  # A hit leaves the last damage as it is.
            position = draw.randrange(len(data))
            data[position] ^= 1 << draw.randrange(8)
            with ledger.open("r+b") as file:
                file.write(data)
                file.truncate(len(data) if number % 4 else position)
    assert len(entries(tmp_path)) == 6


def test_bytes_that_fail_their_check_are_never_stored(tmp_path):
    url = write_blobs(tmp_path / "data", count=20)
    with (tmp_path / "data" / shards_of(url)[3].name).open("r+b") as file:
        file.write(b"damage")
    source = ss.open(f"counted://{url}", cache_dir=tmp_path / "cache")
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipping samples 12 to 13"):
            assert sum(len(batch["data"]) for batch in epoch(source, on_corrupt="skip")) == 38
        assert len(entries(tmp_path / "cache")) == 19


def churn(local, folder, size, number):
    """Reads without end, each time as another dataset, so that every write to the cache evicts."""
    draw = random.Random(number)
    for turn in itertools.count():
        source = ss.open(f"counted://{local}{'/.' * (1 + turn % 100)}", cache_dir=folder, cache_size=size)
        source.take(draw.sample(range(2 * BLOCKS), 10))


def holding_the_lock(url, folder, action):
    """Starts a process that calls `action` in the middle of adding a block to the cache."""

    def run():
        os.pwrite = lambda *_: action()
        ss.open(url, cache_dir=folder)[-1]

    process = FORK.Process(target=run)
    process.start()
    return process


@contextlib.contextmanager
def churning(local, folder, size, numbers):
    """Runs a writer for each number, and kills them at the end. None may have failed before."""
    writers = [FORK.Process(target=churn, args=(local, folder, size, number)) for number in numbers]
    for writer in writers:
        writer.start()
    try:
        yield writers
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    assert {writer.exitcode for writer in writers} == {-signal.SIGKILL}


@slow
def test_the_limit_holds_under_concurrent_writers_that_are_killed(tmp_path, remote, local):
    size, draw, seen = 400_000, random.Random(0), set()
    epoch(ss.open(remote, cache_dir=tmp_path, cache_size=size))
    for turn in range(6):
        with churning(local, tmp_path, size, range(3 * turn, 3 * turn + 3)) as writers:
            enough = min(len(seen) + draw.randrange(17, 25), 150)
            while len(seen) < enough and all(writer.is_alive() for writer in writers):
                assert disk_use(tmp_path) <= size
                seen.update(entries(tmp_path))
    assert len(seen) > 100
    source = ss.open(remote, cache_dir=tmp_path, cache_size=size)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Cannot write")
        assert epoch(source) == epoch(ss.open(local))
    assert 0.85 * size < disk_use(tmp_path) <= size


@slow
def test_a_suspended_job_holds_up_nobody_for_long_and_its_lock_dies_with_it(tmp_path, remote, local, monkeypatch):
    give_up_on_locks_after(monkeypatch, 0.1)
    ss.open(remote, cache_dir=tmp_path)[0]
    holding = FORK.Event()

    def hold():
        holding.set()
        time.sleep(60)

    holder = holding_the_lock(remote, tmp_path, hold)
    try:
        assert holding.wait(30)
        with pytest.warns(UserWarning, match="keeps it locked"):
            assert epoch(ss.open(remote, cache_dir=tmp_path)) == epoch(ss.open(local))
    finally:
        holder.kill()
        holder.join()
    epoch(ss.open(remote, cache_dir=tmp_path))
    assert len(entries(tmp_path)) == BLOCKS


@slow
@pytest.mark.parametrize("what", ["folder", "entries", "ledger"])
def test_the_cache_can_be_deleted_while_in_use(tmp_path, remote, local, what):
    folder, size = tmp_path / "cache", 1_000_000
    source, batches = ss.open(remote, cache_dir=folder, cache_size=size), []
    for batch in ss.Dataset(source, batch_size=16, buffer_size=400_000):
        batches.append(plain(batch))
        if what == "folder":
            shutil.rmtree(folder, ignore_errors=True)
        for path in {"entries": entries(folder), "ledger": folder.glob("*/ledger")}.get(what, ()):
            path.unlink(missing_ok=True)
    assert batches == epoch(ss.open(local))
    epoch(source, 1)
    assert 0.8 * size < disk_use(folder) <= size


def test_a_disk_that_takes_only_part_of_a_write_costs_one_warning_and_leaves_no_fragment(tmp_path, remote, local):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    dataset = ss.Dataset(ss.open(remote, cache_dir=tmp_path), batch_size=16, buffer_size=400_000)
    with pytest.warns(UserWarning, match="Cannot write to the cache") as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000, limits[1]))
        try:
            batches = list(dataset)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert batches == epoch(ss.open(local))
    assert len(caught) == 1
    assert entries(tmp_path) == []


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_still_serves(tmp_path, remote, local, monkeypatch, code):
    ss.open(remote, cache_dir=tmp_path).take(range(100))

    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    for name in ("pwrite", "utime", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    with pytest.warns(UserWarning, match=os.strerror(code)):
        source = ss.open(remote, cache_dir=tmp_path, cache_size="1GB")
    assert epoch(source) == epoch(ss.open(local))
    assert counters(source)["cache_hits"] >= 50


def test_a_cache_too_small_for_a_block_stays_empty(tmp_path, remote, local):
    assert epoch(ss.open(remote, cache_dir=tmp_path, cache_size=10)) == epoch(ss.open(local))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_size": "1GB"}, "needs a cache_dir"),
        ({"cache_dir": "cache", "cache_size": "lots"}, "cache_size must be"),
        ({"cache_dir": "cache", "cache_size": 0}, "cache_size must be"),
        ({"cache_dir": "memory://cache"}, "local disk"),
        ({"cache_dir": __file__}, "local disk"),
        ({"cache_dir": True}, "local disk"),
    ],
)
def test_bad_cache_settings_are_refused_before_any_request(remote, settings, message):
    CountingFileSystem.reads.clear()
    with pytest.raises(ss.SettingsError, match=message):
        ss.open(remote, **settings)
    assert not CountingFileSystem.reads
