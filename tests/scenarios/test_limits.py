"""Runs that go on at the edges: many layouts, many Datasets, appends under a view, forks and killed workers."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import fsspec
import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import CountingFileSystem, ids_of, plain, write_tokens
from tests.full import slow
from tests.specified import cursor_message, cursor_text


def test_no_cursor_is_written_that_cannot_be_loaded(tmp_path):
    source, state = ss.open(write_tokens(tmp_path, [1] * 500)), None

    def resumed(batch_size):
        loader = ss.Loader(ss.Dataset(source, batch_size=batch_size, with_ids=True))
        if state:
            loader.load_state_dict(state)
        return loader

    cursor = cursor_message(resumed(1).state_dict()["cursor"])
    for change in range(255):
        cursor.legs.add(world_size=1, batch_sizes=[1 + change % 2, 1], steps=1)
    state = {"cursor": cursor_text(cursor)}
    loader = resumed(2)
    seen = ids_of([next(iter(loader))])
    state = loader.state_dict()
    with pytest.raises(ss.CursorMismatchError, match=r"256 layouts.*Finish it with the last one"):
        resumed(1)
    seen += ids_of(resumed(2))
    assert len(seen) == len(set(seen)) == 500 - 128 - 2 * 127


def test_settings_whose_cursor_would_be_too_long_are_refused(tmp_path):
    with pytest.raises(ss.SettingsError, match="cursor"):
        ss.Dataset(write_tokens(tmp_path, [1]), batch_size=[1, 2] * 20_000, rank=0, world_size=40_000)


@pytest.mark.parametrize("shares", [None, [1, 1]])
@pytest.mark.parametrize("grown", ["a", "b"])
def test_weights_over_a_mix_finish_their_epoch_after_an_append(tmp_path, shares, grown):
    def loader():
        mixed = ss.mix([tmp_path / "a", tmp_path / "b"], shares, size=shares and 400)
        weights = [1 + sample["id"] % 3 for sample in mixed]
        return ss.Loader(ss.Dataset(mixed.weighted(weights), batch_size=4, with_ids=True))

    write_tokens(tmp_path / "a", [1] * 40)
    write_tokens(tmp_path / "b", [1] * 30, first_id=100)
    before = loader()
    before.seek(3)
    state, expected = before.state_dict(), plain(list(before))
    write_tokens(tmp_path / grown, [1] * 20, first_id=200, mode="append")
    after = loader()
    after.load_state_dict(state)
    assert plain(list(after)) == expected
    assert max(ids_of(after, "id")) >= 200


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_a_dataset_holds_no_file_descriptor(tmp_path):
    source = ss.open(write_tokens(tmp_path, [1] * 4))
    before = len(os.listdir("/proc/self/fd"))
    loaders = [ss.Loader(ss.Dataset(source, batch_size=2)) for _ in range(50)]
    assert sum(len(list(loader)) for loader in loaders) == 100
    assert len(os.listdir("/proc/self/fd")) <= before


@slow
def test_a_dataset_can_be_made_in_the_fork_of_a_process_that_used_threads(tmp_path):
    script = f"""
import os, signal, torch, streamshard as ss
torch.set_num_threads(2)
torch.ones(1 << 22).sum()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(len(list(ss.Dataset({write_tokens(tmp_path, [1] * 6)!r}, batch_size=2))))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "3\n"


def with_process(batch):
    return {**batch, "process": torch.tensor(os.getpid())}


@slow
@pytest.mark.parametrize("when", ["in a pass", "between passes"])
def test_the_pass_after_a_persistent_worker_was_killed_works(tmp_path, when):
    dataset = ss.Dataset(write_tokens(tmp_path, [1] * 60), batch_size=2, transform=with_process, with_ids=True)
    loader = ss.Loader(dataset, num_workers=2, persistent_workers=True)
    batches = iter(loader if when == "in a pass" else list(loader))
    victim = int(next(batches)["process"])
    with contextlib.suppress(RuntimeError):  # torch raises it from a signal handler, wherever the program is.
        os.kill(victim, signal.SIGKILL)
        while victim in [child.pid for child in multiprocessing.active_children()]:
            time.sleep(0.01)
    with contextlib.suppress(RuntimeError):
        list(batches)
    for _ in range(2):
        assert np.sort(ids_of(loader)).tolist() == list(range(60))


class MeetingFileSystem(CountingFileSystem):
    """Answers a read only once reads from all of a mix's folders are under way, or else breaks `meeting`."""

    protocol = "meeting"
    meeting = threading.Barrier(6)
    met = set()  # noqa: RUF012

    def cat_file(self, path, start=None, end=None, **kwargs):
        if path not in self.met:
            self.met.add(path)
            with contextlib.suppress(threading.BrokenBarrierError):
                self.meeting.wait(20)
        return super().cat_file(path, start, end)


@pytest.mark.parametrize("options", [{}, {"bucket": True}, {"pack": 4}])
def test_the_sources_of_a_mix_are_opened_and_read_at_once(tmp_path, options):
    fsspec.register_implementation("meeting", MeetingFileSystem, clobber=True)
    urls = [f"meeting://{write_tokens(tmp_path / str(number), [1, 2, 3])}" for number in range(6)]
    (batch,) = ss.Dataset(ss.mix(urls), batch_size=18, **options)
    assert batch["tokens_lengths"].sum() == 36
    assert len([path for path in MeetingFileSystem.met if str(tmp_path) in path]) == 12
    assert not MeetingFileSystem.meeting.broken
