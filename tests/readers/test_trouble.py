"""A reader under signals, slow storage, and a program that changes its surroundings."""

import io
import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import streamshard as ss
from tests.datasets import ids_of, long_tailed, plain, write_tokens
from tests.full import slow
from tests.processes import ROOT
from tests.readers.children import reader_ids

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="readers need memfd"),
    pytest.mark.usefixtures("readers"),
]
SAMPLES = 2000


def write(url, **options):
    return write_tokens(url, long_tailed(SAMPLES), block_size=4000, **options)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tokens"))


def make(source, transform=None, **options):
    return ss.Loader(ss.Dataset(source, batch_size=4, buffer_size=40_000, transform=transform), **options)


def assert_whole(batches):
    assert sorted(ids_of(batches, "id")) == list(range(SAMPLES))


@slow
@pytest.mark.parametrize("workers", [None, 1])
def test_a_stopped_reader_runs_into_the_timeout_and_the_run_can_go_on(url, workers):
    loader, kept = make(url, dict, num_workers=workers, timeout=3), []
    with pytest.raises(ss.StreamshardError, match=r"timed out: .* timeout=3 seconds"):
        for batch in loader:
            kept.append(batch)
            if len(kept) == 3:
                os.kill(*reader_ids(), signal.SIGSTOP)
    assert (loader.step, reader_ids()) == (len(kept), [])
    loader.load_state_dict(loader.state_dict())
    assert_whole([*kept, *loader])


def test_a_reader_outlasts_the_signals_that_the_program_handles(url):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        batches = iter(make(url, timeout=float("inf")))
        first = next(batches)
    finally:
        signal.signal(signal.SIGTERM, before)
    os.kill(*reader_ids(), signal.SIGTERM)
    assert_whole([first, *batches])
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_after_ctrl_c_as_a_reader_starts_the_next_iteration_has_one(url, monkeypatch):
    loader = make(url)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("subprocess.Popen", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None))
        next(iter(loader))
    assert_whole(loader)
    assert len(reader_ids()) == 1


def slowly(batch):
    time.sleep(0.3 if batch["id"][0] == 4 else 0)
    return batch


@slow
def test_ctrl_c_while_persistent_workers_end_the_earlier_iteration_leaves_the_next_one_whole(url):
    dataset = ss.Dataset(url, batch_size=4, shuffle=False, transform=slowly)
    loader = ss.Loader(dataset, num_workers=1, persistent_workers=True)
    next(iter(loader))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            list(loader)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert_whole(loader)


def test_metrics_count_the_requests_of_an_iteration_that_was_broken_off(served):
    write(served.folder)
    loader = make(ss.open(served.url))
    served.proxy.set()
    before = loader.metrics()["bytes_fetched"]
    for _ in itertools.islice(loader, 30):
        time.sleep(0.005)
    assert_whole(loader)
    assert loader.metrics()["bytes_fetched"] - before == served.proxy.counts()["bytes"]


@slow
def test_an_outage_between_two_epochs_does_not_fail_the_second(served):
    write(served.folder)
    loader = make(ss.open(served.url, retry_deadline=1))
    for _ in loader:
        if loader.step == len(loader) - 1:
            served.proxy.set(kinds=["reset"])
            time.sleep(1.1)  # A loop this slow has its next epoch loaded early.
    time.sleep(1.5)
    served.proxy.set()
    assert_whole(loader)


@slow
def test_a_relative_path_and_cache_dir_outlast_a_change_of_directory(served, tmp_path, monkeypatch):
    write(served.folder)
    monkeypatch.chdir(served.folder.parent)
    local = make(served.folder.name)
    monkeypatch.chdir(tmp_path)
    cached = make(ss.open(served.url, cache_dir="cache"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert_whole(local)
    assert_whole(cached)
    served.proxy.set()
    assert_whole(cached)
    assert (len(reader_ids()), os.listdir(), served.proxy.counts()["requests"]) == (2, [], 0)
    assert cached.metrics()["cache_hits"] > 0


def test_an_archive_at_a_relative_path_outlasts_a_change_of_directory(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.make_archive("packed", "zip", os.path.dirname(url), os.path.basename(url))
    loader = make(f"zip://{os.path.basename(url)}::file://packed.zip")
    monkeypatch.chdir(url)
    assert_whole(loader)


def test_a_source_keeps_the_settings_of_the_environment_in_which_it_was_opened(s3, proxy, monkeypatch):
    write(s3.url, storage_options=s3.options)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    loader = make(ss.open(s3.url, storage_options={name: s3.options[name] for name in ("key", "secret")}))
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    assert_whole(loader)
    assert proxy.counts()["requests"] == 0


def test_an_append_changes_neither_a_running_loader_nor_the_epoch_that_is_resumed(tmp_path):
    loader = make(write(tmp_path))
    expected = plain(list(make(tmp_path, num_workers=0)))
    state = loader.dataset.state_dict(step=100)
    write(tmp_path, first_id=SAMPLES, mode="append")
    assert plain(list(loader)) == expected
    resumed = make(tmp_path)
    resumed.load_state_dict(state)
    assert plain(list(resumed)) == expected[100:]
    assert sorted(ids_of(resumed, "id")) == list(range(2 * SAMPLES))
    assert len(reader_ids()) == 2


def test_a_batch_is_saved_and_changed_without_its_neighbours(url):
    def padded(workers):
        return ss.Loader(ss.Dataset(url, batch_size=64), num_workers=workers)

    def sizes_and_sums(loader):
        for batch in itertools.chain(loader, loader):
            torch.save(batch, saved := io.BytesIO())
            yield saved.tell(), int(batch["tokens"].sum())
            batch["tokens"].zero_()

    assert list(sizes_and_sums(padded(None))) == list(sizes_and_sums(padded(0)))


DETACHED = """
import os, socket, sys
import pytest
import streamshard as ss
from tests.internals.storage import use_readers_for_small_data
from tests.readers.children import reader_ids

use_readers_for_small_data(pytest.MonkeyPatch())
loader = ss.Loader(ss.Dataset(sys.argv[1], batch_size=4))
socket.setdefaulttimeout(0.001)
os.rmdir(os.getcwd())
os.closerange(0, 3)
os._exit(0 if len(list(loader)) == len(loader) and reader_ids() else 1)
"""


@slow
def test_a_program_with_no_standard_streams_and_no_directory_has_a_reader(url, tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", DETACHED, url], cwd=tmp_path, env=environment, check=True, timeout=60)


class Interrupt(logging.Handler):
    """Presses Ctrl-C when a record arrives."""

    def emit(self, record):
        raise KeyboardInterrupt(record.getMessage())


@slow
def test_a_stalled_server_shows_in_the_log_and_is_left_alone_once_the_loop_has_ended(proxied, proxy):
    write(proxied.url, storage_options=proxied.options)
    loader, log = make(ss.open(proxied.url, storage_options=proxied.options)), logging.getLogger("streamshard")
    log.addHandler(handler := Interrupt(logging.WARNING))
    try:
        with pytest.raises(KeyboardInterrupt, match="Still trying s3://"):
            for _ in loader:
                if loader.step == 1:
                    proxy.set(kinds=["stall"])
    finally:
        log.removeHandler(handler)
    time.sleep(0.5)
    proxy.set()
    time.sleep(3)
    assert proxy.counts()["requests"] == 0
    assert_whole(loader)
    assert len(reader_ids()) == 1
