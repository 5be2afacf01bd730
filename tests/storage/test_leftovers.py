import collections
import contextlib
import gc
import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.datasets import ids_of, write_samples, write_tokens
from tests.full import slow
from tests.internals.storage import never_read_the_next_epoch_ahead
from tests.processes import ROOT, Ranks, run_on_ranks
from tests.specified import shards_of
from tests.storage.endings import holdings, unchanged

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SAMPLES = 640


@pytest.fixture(scope="module")
def blobs(tmp_path_factory):
    """A batch of 16 is larger than a pipe holds."""
    samples = ({"data": bytes([number % 256]) * 20_000} for number in range(SAMPLES))
    return write_samples(tmp_path_factory.mktemp("blobs"), samples, block_size=5_000)


def members_of(group):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group, *_ = path.read_text().rpartition(")")[2].split()
            if int(its_group) == group and state != "Z":
                found.append(int(path.parent.name))
    return found


def assert_all_gone(group, processes=()):
    deadline = time.monotonic() + 10
    while members_of(group):
        assert time.monotonic() < deadline, f"processes {members_of(group)} live on"
        time.sleep(0.05)
    assert not [path for pid in (group, *processes) for path in Path("/dev/shm").glob(f"torch_{pid}_*")]


def run_job(ending, url, folder):
    """The exit code and the output. Fails if a process or shared memory outlives the job."""
    command = [sys.executable, "-m", "tests.storage.endings", ending, url, str(folder / "cache")]
    with (folder / "output").open("w") as output:
        job = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
    try:
        job.wait(60)
        assert_all_gone(job.pid)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
    return job.returncode, (folder / "output").read_text()


@slow
def test_no_thread_worker_or_file_outlives_a_loop_however_it_ends(blobs, tmp_path):
    code, output = run_job("every_ending_in_turn", blobs, tmp_path)
    assert code == 0, output
    assert "Traceback" not in output


@slow
def test_the_interpreter_does_not_wait_for_what_a_live_iterator_is_loading(blobs, tmp_path):
    code, output = run_job("exit_while_loading", blobs, tmp_path)
    assert code == 0, output
    assert "Traceback" not in output


@slow
def test_workers_follow_a_main_process_that_was_killed(blobs, tmp_path):
    code, output = run_job("killed_alone", blobs, tmp_path)
    assert code == -signal.SIGKILL, output
    assert "4" in output.split()


def train(url, folder, stop):
    source = ss.open(f"counted://{url}", cache_dir=folder / "cache", cache_size="1MB")
    ids = []
    for batch in ss.Loader(ss.Dataset(source, batch_size=16, with_ids=True, transform=unchanged), num_workers=2):
        ids += ids_of([batch])
        if stop and len(ids) > 50:
            (folder / f"{stop}-{os.getpid()}").touch()
            for _ in range(600):  # Python notices a signal that comes just as a sleep begins only when it ends.
                time.sleep(0.1)
    return ids


@slow
def test_a_run_starts_at_once_after_ctrl_c_and_after_sigkill(blobs, tmp_path):
    for stop in (signal.SIGINT, signal.SIGKILL):
        with Ranks(train, 2, blobs, tmp_path, stop.name) as ranks:
            ranks.wait_until(lambda: len(list(tmp_path.glob(f"{stop.name}-*"))) == 2)  # noqa: B023
            groups = [int(path.name.partition("-")[2]) for path in tmp_path.glob(f"{stop.name}-*")]
            members = {group: members_of(group) for group in groups}
            assert [len(found) for found in members.values()] == [3, 3]
            for group in groups:
                os.killpg(group, stop)
            for group in groups:
                assert_all_gone(group, members[group])
    first, second = run_on_ranks(train, 2, blobs, tmp_path, None)
    assert sorted(first + second) == list(range(SAMPLES))


@pytest.mark.parametrize(("shards", "epochs"), [(10, 100), pytest.param(2_000, 1, marks=slow)])
def test_memory_and_open_files_stay_flat(tmp_path, shards, epochs, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    never_read_the_next_epoch_ahead(monkeypatch)
    url = write_tokens(tmp_path / "data", np.full(shards, 100), block_size=10, shard_size=10)
    source = ss.open(f"counted://{url}", cache_dir=tmp_path / "cache", cache_size="60kB")
    assert len(shards_of(url)) >= shards
    loader, files = ss.Loader(ss.Dataset(source, batch_size=20, buffer_size=100_000)), holdings()[2]
    monkeypatch.setattr("tests.datasets.CountingFileSystem.reads", collections.deque(maxlen=1))

    def memory_after(count):
        for _ in range(count):
            for _ in loader:
                assert holdings()[2] < files + 80  # At most one for each reading thread.
        sys._clear_type_cache()
        gc.collect()
        assert holdings()[2] <= files
        return sys.getallocatedblocks(), pa.total_allocated_bytes()

    objects, buffers = memory_after(3 if epochs > 1 else 1)
    later_objects, later_buffers = memory_after(epochs)
    assert later_objects - objects < 80
    assert later_buffers <= buffers


def test_a_read_that_is_called_off_leaves_no_cycle_that_holds_its_callers(blobs, monkeypatch):
    def call_off(*_):
        raise CancelledError

    def loop():
        held = np.zeros(1)
        with contextlib.suppress(CancelledError):
            pytest.fail(f"got {next(iter(ss.Loader(ss.Dataset(blobs, batch_size=16)))).keys()}")
        return weakref.ref(held)

    monkeypatch.setattr(os, "pread", call_off)
    gc.disable()
    try:
        assert loop()() is None
    finally:
        gc.enable()
