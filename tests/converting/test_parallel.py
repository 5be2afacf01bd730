"""Workers, restarts, appends and skipped records. The chunks are made tiny, so that small files have many segments."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.cli.running import fingerprint_of
from tests.datasets import ids_of, write_samples, write_tokens
from tests.full import slow
from tests.internals.writing import convert_in_small_segments
from tests.specified import shards_of
from tests.writing.killing import AFTER_PUBLISHING, killed


@pytest.fixture
def tiny(monkeypatch):
    convert_in_small_segments(monkeypatch, 2000)


def rows(count, first=0):
    return [{"id": n, "text": f"sample {n} " + "x" * (n % 17)} for n in range(first, first + count)]


def save(path, samples):
    data = "".join((one if isinstance(one, str) else json.dumps(one)) + "\n" for one in samples).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def with_pid(sample):
    return {**sample, "pid": os.getpid()}


@slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_one_file_is_shared_by_the_workers_and_their_count_changes_nothing(tiny, tmp_path, name):
    raw = save(tmp_path / name, rows(1500))
    for workers in (0, 2, 3):
        ss.convert(raw, tmp_path / f"{workers}", lambda one: {**one, "noise": random.random()}, workers=workers)
    first = ss.open(tmp_path / "0")
    assert len(shards_of(tmp_path / "0")) > 4
    assert list(first.select("id", "text")) == rows(1500)
    assert len({one["noise"] for one in first}) == 1500
    assert fingerprint_of(tmp_path / "0") == fingerprint_of(tmp_path / "2") == fingerprint_of(tmp_path / "3")
    ss.convert(raw, tmp_path / "pids", with_pid, workers=2)
    assert len({one["pid"] for one in ss.open(tmp_path / "pids")} - {os.getpid()}) == 2


@slow
def test_many_small_files_share_shards(tmp_path):
    for n in range(600):
        save(tmp_path / "raw" / f"{n:03}.jsonl", rows(1, n))
    ss.convert(tmp_path / "raw", tmp_path / "out")
    assert list(ss.open(tmp_path / "out")) == rows(600)
    assert len(shards_of(tmp_path / "out")) <= 128


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_types_widen_late_in_a_file(tiny, tmp_path, name):
    samples = [{"a": 1, "b": [], "c": None}] * 2000 + [{"a": 0.5, "b": [{"x": 1}], "c": "c", "d": True}]
    ss.convert(save(tmp_path / name, samples), tmp_path / "out", workers=2)
    source = ss.open(tmp_path / "out")
    assert (source[0], source[-1]) == ({**samples[0], "d": None}, samples[-1])


@slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_conflict_names_its_line_wherever_the_cuts_fall(tiny, tmp_path, name):
    # The line at fault is the first of a part, a segment or neither, and a new field makes the first types too few.
    for line in range(480, 500, 2):
        samples = [{"id": 0}] * 200 + [{"id": 0, "y": 12345}] * 800
        samples[line - 1] = samples[-1] = {"id": 0, "y": "n/a"}
        with pytest.raises(ss.InputError, match=r"holds text, but earlier samples hold integers.*--type y=") as caught:
            ss.convert(save(tmp_path / name, samples), tmp_path / "out", workers=2)
        assert (caught.value.line, caught.value.field) == (line, "y")
    assert not (tmp_path / "out" / "manifest.pb").exists()


@slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("workers", [0, 2])
def test_skip_counts_and_saves_exactly_the_bad_records(tiny, tmp_path, name, workers):
    good = [{**one, "y": None if one["id"] < 100 else 1} for one in rows(900)]
    kinds = ['{"id": 1, "te', {"id": 1, "text": None}, {"id": 1, "text": "t", "y": "n/a"}]
    bad = {line: kinds[line % 3] for line in range(150, 900, 7)}
    remaining = iter(good)
    samples = [bad.get(line) or next(remaining) for line in range(1, len(good) + len(bad) + 1)]
    done = ss.convert(
        save(tmp_path / name, samples), tmp_path / "out", tokenizer="bytes", on_error="skip", workers=workers
    )
    assert list(ss.open(tmp_path / "out").select("id", "text", "y")) == good
    with open(done.skipped_url) as report:
        saved = sorted(map(json.loads, report), key=lambda entry: entry["line"])
    assert [entry["line"] for entry in saved] == list(bad)
    assert done.skipped == len(bad)
    assert saved[0]["record"] == kinds[0]
    assert "not valid JSON" in saved[0]["reason"]
    assert saved[1]["sample"]["id"] == 1


def test_skipping_everything_is_an_error(tmp_path):
    with pytest.raises(ss.InputError, match=r"All 5 records were skipped.*no field"):
        ss.convert(save(tmp_path / "a.jsonl", rows(5)), tmp_path / "out", tokenizer="bytes", text="t", on_error="skip")


@pytest.fixture
def interrupted(tmp_path):
    """Five files, of which the fourth had a bad line that has been mended."""
    for n in range(5):
        save(tmp_path / "raw" / f"{n}.jsonl", [*rows(100, 100 * n), *["oops"] * (n == 3)])
    with pytest.raises(ss.InputError, match=r"3\.jsonl line 101"):
        ss.convert(tmp_path / "raw", tmp_path / "out", workers=0)
    save(tmp_path / "raw" / "3.jsonl", rows(100, 300))
    return tmp_path / "raw", tmp_path / "out"


def test_mending_a_file_keeps_the_work_on_the_others(interrupted, tmp_path):
    assert ss.convert(*interrupted).reused == 300
    ss.convert(interrupted[0], tmp_path / "clean")
    assert list(ss.open(interrupted[1])) == rows(500)
    assert files_in(interrupted[1]) == files_in(tmp_path / "clean")


def test_a_changed_input_is_noticed_even_at_the_same_size(interrupted, tmp_path):
    raw, out = interrupted
    (raw / "1.jsonl").write_text((raw / "1.jsonl").read_text().replace("sample", "SAMPLE"))
    assert ss.convert(raw, out).reused == 200
    assert ss.open(out)[100]["text"].startswith("SAMPLE")
    ss.convert(raw, tmp_path / "clean")
    assert files_in(out) == files_in(tmp_path / "clean")


def test_changed_options_are_noticed(interrupted):
    assert ss.convert(*interrupted, drop="text").reused == 0
    assert list(ss.open(interrupted[1])) == [{"id": n} for n in range(500)]


def test_lost_shards_and_damaged_records_are_made_again(interrupted):
    raw, out = interrupted
    next(out.glob("shard-*")).unlink()
    record = max((out / "unfinished").iterdir(), key=lambda path: path.stat().st_size)
    record.write_bytes(record.read_bytes()[:-1])
    assert ss.convert(raw, out).reused < 300
    assert list(ss.open(out)) == rows(500)


_SLOW = """
import os, sys, time
import streamshard as ss

def slow(sample):
    if sample["id"] % 100 == 99:
        with open(sys.argv[3], "a") as log:
            print(sample["id"], os.getpid(), file=log)
        while sample["id"] > 400 and os.path.exists(sys.argv[3] + ".hold"):
            time.sleep(0.01)
    return sample

ss.convert(sys.argv[1], sys.argv[2], slow, resume=True, workers=2)
"""


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state and not state.startswith("Z")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@slow
def test_after_sigkill_the_same_command_finishes_without_redoing_work(tmp_path):
    for n in range(10):
        save(tmp_path / "raw" / f"{n}.jsonl", rows(100, 100 * n))
    out, log, hold = tmp_path / "out", tmp_path / "log", tmp_path / "log.hold"
    hold.touch()
    command = [sys.executable, "-c", _SLOW, tmp_path / "raw", out, log]
    with subprocess.Popen(command) as process:
        wait_for(lambda: log.exists() and len(log.read_text().splitlines()) == 6)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: not any(running(line.split()[1]) for line in log.read_text().splitlines()))
    with pytest.raises(ss.NotFoundError):
        ss.open(out)
    finished = {path: path.stat().st_mtime_ns for path in out.glob("shard-*")}
    assert len(finished) == 4
    hold.unlink()
    log.unlink()
    subprocess.run(command, check=True)
    assert sorted(int(line.split()[0]) for line in log.read_text().splitlines()) == list(range(499, 1000, 100))
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    ss.convert(tmp_path / "raw", tmp_path / "clean", lambda sample: sample)
    assert files_in(out) == files_in(tmp_path / "clean")
    assert fingerprint_of(out) == fingerprint_of(tmp_path / "clean")


@pytest.mark.parametrize("append", [False, True])
def test_a_stop_just_after_publishing_neither_fails_nor_appends_twice(tmp_path, append):
    raw, out = save(tmp_path / "a.jsonl", rows(10)), tmp_path / "out"
    if append:
        ss.convert(raw, out)
    assert killed(lambda: ss.convert(raw, out, append=append), out, AFTER_PUBLISHING)
    assert ss.convert(raw, out, append=append).samples == 10
    assert len(ss.open(out)) == 10 + 10 * append
    assert not (out / "unfinished").exists()


def test_a_worker_that_dies_is_an_error_and_not_a_hang(tmp_path):
    files = [save(tmp_path / f"{n}.jsonl", rows(100, 100 * n)) for n in range(3)]
    with pytest.raises(ss.StreamshardError, match="worker died with exit code 3"):
        ss.convert(files, tmp_path / "out", lambda one: os._exit(3) if one["id"] == 150 else one, workers=2)


def test_an_append_leaves_old_shards_readers_and_cursors_alone(tmp_path):
    out = tmp_path / "out"
    ss.convert(save(tmp_path / "a.jsonl", rows(100)), out, index="id")
    old = {path: path.stat().st_mtime_ns for path in out.glob("shard-*")}
    loader = ss.Loader(ss.Dataset(out, batch_size=10))
    batches = iter(loader)
    seen, state = next(batches)["id"].tolist(), loader.state_dict()
    more = save(tmp_path / "b.jsonl", [{**one, "new": 1} for one in rows(100, 100)])
    with pytest.raises(ss.ExistsError, match="--append"):
        ss.convert(more, out)
    with pytest.raises(ss.InputError, match=r"line 1.*holds text"):
        ss.convert(save(tmp_path / "c.jsonl", [{"id": "one"}]), out, append=True)
    assert ss.convert(more, out, append=True).samples == 100
    assert {path: path.stat().st_mtime_ns for path in old} == old
    rest = ids_of(batches, "id")
    assert sorted(seen + rest) == list(range(100))
    resumed = ss.Loader(ss.Dataset(out, batch_size=10))
    resumed.load_state_dict(state)
    assert ids_of(resumed, "id") == rest
    assert sorted(ids_of(resumed, "id")) == list(range(200))
    assert len(ss.open(out).where("id", ">=", 150)) == 50


def test_merge_copies_shards_as_they_are(tmp_path, s3):
    first = write_tokens(tmp_path / "a", [3] * 50, index=["label", "id"])
    write_tokens(s3.url, [5] * 30, first_id=50, index=["id", "label"], storage_options=s3.options)
    assert ss.merge([first, s3.url], tmp_path / "out", storage_options=s3.options) == 80
    merged = ss.open(tmp_path / "out")
    assert [one["id"] for one in merged.where("id", ">=", 48)] == list(range(48, 80))
    assert merged.lengths.tolist() == [3] * 50 + [5] * 30
    assert merged.stats["id"].mean == pytest.approx(39.5)
    assert set(files_in(tmp_path / "a")) < set(files_in(tmp_path / "out"))
    assert ss.merge([first], tmp_path / "out", append=True) == 130


def test_merge_refuses_what_does_not_fit(tmp_path):
    first = write_samples(tmp_path / "a", [{"x": 1}])
    with pytest.raises(ss.InputError, match='b: "x" holds lists'):
        ss.merge([first, write_samples(tmp_path / "b", [{"x": [1]}, {"x": [2]}])], tmp_path / "out")
    with pytest.raises(ss.SettingsError, match="index="):
        ss.merge([first, write_samples(tmp_path / "c", [{"x": 1}], index="x")], tmp_path / "out")
    next((tmp_path / "a").glob("shard-*")).write_bytes(b"damaged")
    with pytest.raises(ss.CorruptDataError):
        ss.merge([first], tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.pb").exists()


class Squares(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, position):
        return torch.full((2, 2), position), 1 // (position != 700 or hasattr(self, "mended"))


def test_a_map_style_dataset_is_read_in_the_workers(tmp_path):
    def named(pair):
        return with_pid({"x": pair[0]})

    with pytest.raises(ss.InputError, match="sample 700: the dataset raised ZeroDivisionError"):
        ss.convert(Squares(), tmp_path / "out", named, workers=2)
    with pytest.raises(ss.InputError, match="sample 0: the sample is of type tuple"):
        ss.convert(Squares(), tmp_path / "out")
    assert ss.convert(Squares(), tmp_path / "out", named, workers=2, on_error="skip").skipped == 1
    stored = list(ss.open(tmp_path / "out"))
    assert [one["x"].tolist() for one in stored] == [[[n] * 2] * 2 for n in range(1000) if n != 700]
    assert os.getpid() not in {one["pid"] for one in stored}


def test_a_generator_may_reuse_its_buffer(tmp_path):
    def samples():
        buffer = np.zeros(3, np.float32)
        for n in range(2000):
            buffer[:] = n
            yield {"x": buffer}

    for workers in (0, 2):
        assert ss.convert(samples(), tmp_path / f"{workers}", workers=workers).samples == 2000
    assert [one["x"][0] for one in ss.open(tmp_path / "2")] == list(range(2000))
    assert files_in(tmp_path / "0") == files_in(tmp_path / "2")
