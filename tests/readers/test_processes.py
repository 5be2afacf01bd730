"""When a reader starts, where it can run, and that it never outlives its parent or leaves that waiting."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import RandomSampler

import streamshard as ss
from tests.datasets import plain, write_samples
from tests.full import slow
from tests.processes import ROOT
from tests.readers.children import assert_gone_soon, reader_ids

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="readers need memfd")
SAMPLES = 400


def arrays(count=SAMPLES):
    return ({"x": np.full(50_000, number % 256, np.uint8), "number": number} for number in range(count))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """It is large enough for a reader."""
    return write_samples(tmp_path_factory.mktemp("arrays"), arrays())


def make(source, **options):
    return ss.Loader(ss.Dataset(source, batch_size=4), **options)


def numbers(batches):
    return [number for batch in batches for number in batch["number"].tolist()]


def test_large_data_gets_one_reader_which_ends_with_its_loader(url):
    loader = make(url)
    assert sorted(numbers(loader)) == list(range(SAMPLES))
    assert len(reader_ids()) == 1
    del loader
    assert not reader_ids()


class Registered(MemoryFileSystem):
    protocol = "registered"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("registered://"))


def test_no_process_starts_for_0_workers_small_data_or_what_cannot_be_sent(url, tmp_path):
    fsspec.register_implementation("registered", Registered, clobber=True)
    in_memory = write_samples(f"memory://{tmp_path.name}", arrays())
    sampled = ss.open(url).sampled(RandomSampler(range(SAMPLES)))
    small = ss.open(url).subset(range(8))
    loaders = [
        make(url, num_workers=0),
        make(small, num_workers=2),
        *map(make, (in_memory, sampled, f"registered://{tmp_path.name}")),
    ]
    assert [len(numbers(loader)) for loader in loaders] == [SAMPLES, 8, SAMPLES, SAMPLES, SAMPLES]
    assert not reader_ids()
    fsspec.filesystem("memory").rm(in_memory, recursive=True)


@pytest.mark.parametrize("workers", [None, pytest.param(1, marks=slow)])
def test_a_killed_reader_gives_an_error_and_the_run_can_go_on(url, workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader, kept = ss.Loader(ss.Dataset(url, batch_size=4, transform=dict), **options), []
    with pytest.raises(ss.StreamshardError, match=r"reader process \d+ was killed by signal 9"):
        for batch in loader:
            kept.append(batch)
            if len(kept) == 3:
                os.kill(*reader_ids(), signal.SIGKILL)
    assert loader.step == len(kept)
    loader.load_state_dict(loader.state_dict())
    kept += loader
    assert plain(kept) == plain(list(make(url, num_workers=0)))


def test_a_reader_that_cannot_start_gives_an_error(url, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(ss.StreamshardError, match="num_workers=0"):
        next(iter(make(url)))


def count_in_child(loader, results):
    results.put((len(numbers(loader)), len(reader_ids())))


def test_a_daemonic_fork_of_a_running_loader_reads_with_its_own_reader(url):
    context, loader = multiprocessing.get_context("fork"), make(url)
    batches, results = iter(loader), context.SimpleQueue()
    first = numbers(itertools.islice(batches, 2))
    child = context.Process(target=count_in_child, args=[loader, results], daemon=True)
    child.start()
    child.join()
    assert (child.exitcode, results.get()) == (0, (SAMPLES, 1))
    assert sorted(first + numbers(batches)) == list(range(SAMPLES))


UNGUARDED = """
import os, sys, time
import streamshard as ss

loader = ss.Loader(ss.Dataset(sys.argv[1], batch_size=4, transform=dict), num_workers=int(sys.argv[2]) or None)
for batch in loader:
    if loader.step == 2:
        print("training", flush=True)
    time.sleep(0.5)
"""


@slow
@pytest.mark.parametrize(
    ("ending", "workers"),
    [(signal.SIGKILL, 0), (signal.SIGKILL, 1), (signal.SIGINT, 1)],
)
def test_a_script_with_no_guard_leaves_no_reader_however_it_ends(url, tmp_path, ending, workers):
    (script := tmp_path / "train.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, script, url, str(workers)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "training\n"
        readers = reader_ids(job.pid)
        job.send_signal(ending)
        printed, errors = job.communicate(timeout=30)
    assert (len(readers), printed, errors.count("Traceback")) == (1, "", ending == signal.SIGINT)
    assert_gone_soon(readers)


@slow
def test_after_ctrl_c_at_any_moment_the_loader_still_gives_the_right_batches(url, monkeypatch):
    def unless_interrupt(swallowed, report=sys.unraisablehook):
        """pytest keeps what a finalizer has swallowed, and so, through its frames, the loader and its reader."""
        if swallowed.exc_type is not KeyboardInterrupt:
            report(swallowed)

    monkeypatch.setattr(sys, "unraisablehook", unless_interrupt)
    expected = numbers(make(url, num_workers=0))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for fresh, delay in [*((True, 0.001 * 3**n) for n in range(6)), *((False, 0.0002 * n) for n in range(1, 60))]:
            loader = make(url) if fresh else loader  # noqa: F821
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 0.5)  # Again, in case a finalizer has swallowed it.
                list(loader)
                time.sleep(5)
            signal.setitimer(signal.ITIMER_REAL, 0)
            loader.set_epoch(0)
            assert numbers(loader) == expected
            loader.set_epoch(0)
    finally:
        signal.signal(signal.SIGALRM, before)
    readers = reader_ids()
    del loader
    assert_gone_soon(readers)


def test_ctrl_c_as_subprocess_takes_its_lock_hides_no_later_death_of_the_reader(url):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "acquire" and frame.f_globals is vars(subprocess):
            raise KeyboardInterrupt

    loader = make(url)
    expected = numbers(loader)
    (reader,) = reader_ids()
    sys.setprofile(interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        list(loader)
    sys.setprofile(None)
    os.kill(reader, signal.SIGKILL)
    os.waitid(os.P_PID, reader, os.WEXITED | os.WNOWAIT)
    loader.set_epoch(0)
    assert numbers(loader) == expected


def test_s3_is_read_with_credentials_that_no_command_line_shows(s3, readers):
    write_samples(s3.url, arrays(40), storage_options=s3.options)
    loader = make(ss.open(s3.url, storage_options=s3.options))
    assert sorted(numbers(loader)) == list(range(40))
    (reader,) = reader_ids()
    assert s3.options["secret"] not in Path(f"/proc/{reader}/cmdline").read_text()
    assert loader.metrics()["requests"] > 1
