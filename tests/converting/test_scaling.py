"""An input gives enough tasks for many workers. The large files are sparse, since only their starts are looked at."""

import functools
import gzip
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.full import slow
from tests.internals.writing import readers_of_tasks, start_workers_afresh

MB, GB = 10**6, 10**9
LINES = b"".join(json.dumps({"id": n, "text": f"sample {n}"}).encode() + b"\n" for n in range(40_000))
STARTS = {
    "jsonl": LINES,
    "jsonl.gz": gzip.compress(LINES, 1),
    "csv": b"id,text\n" + b"".join(b"%d,%s\n" % (n, b"word " * 2000) for n in range(300)),
}


def sparse_files(folder, suffix, count, size):
    for number in range(count):
        path = folder / f"{number:03}.{suffix}"
        path.write_bytes(STARTS[suffix])
        os.truncate(path, size)
    return folder


@pytest.mark.parametrize(
    ("files", "size", "tasks"),
    [(1, 8 * MB, 1), (1, 260 * MB, 16), (4, 74 * MB, 20), (1, 3 * GB, 45), (1, 100 * GB, 746)],
)
def test_lines_are_cut_into_tasks_of_16_to_128_mib(tmp_path, files, size, tasks):
    folder = sparse_files(tmp_path, "jsonl", files, size)
    assert readers_of_tasks(folder, workers=16) == readers_of_tasks(folder, workers=4) == [1] * tasks


def test_one_parquet_file_is_cut_between_row_groups(tmp_path):
    table = pa.table({"data": pa.array([bytes(1 << 20)] * 33)})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1, **options)
    assert len(readers_of_tasks(tmp_path, workers=1)) == 3


@pytest.mark.parametrize(
    ("files", "readers"),
    [(2, [4] * 2), (8, [2] * 8), (16, [1] * 16), (20, [1] * 16 + [4] * 4), (24, [1] * 16 + [2] * 8)],
)
def test_workers_that_would_be_idle_share_a_gzip(tmp_path, files, readers):
    folder = sparse_files(tmp_path, "jsonl.gz", files, GB)
    assert readers_of_tasks(folder, workers=16) == readers
    assert readers_of_tasks(folder, workers=1) == [1] * files


def test_the_csv_files_of_a_large_input_are_not_read_before_the_workers_start(tmp_path):
    assert readers_of_tasks(sparse_files(tmp_path, "csv", 8, GB), workers=8) == [1] * 8


def with_size(ballast, sample):
    return {**sample, "size": len(ballast), "pid": os.getpid()}


@slow
def test_workers_that_start_afresh_get_a_large_transform(tmp_path, monkeypatch):
    start_workers_afresh(monkeypatch)
    (tmp_path / "raw").mkdir()
    for number in range(2):
        (tmp_path / "raw" / f"{number}.jsonl").write_text(json.dumps({"id": number}))
    ss.convert(tmp_path / "raw", tmp_path / "out", functools.partial(with_size, bytes(MB)), workers=2)
    samples = list(ss.open(tmp_path / "out"))
    assert [(one["id"], one["size"]) for one in samples] == [(0, MB), (1, MB)]
    assert len({one["pid"] for one in samples} - {os.getpid()}) == 2
    with pytest.raises(ss.SettingsError, match="top level of a module"):
        ss.convert(tmp_path / "raw", tmp_path / "refused", lambda sample: sample, workers=2)
