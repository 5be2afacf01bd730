import datetime
import json
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamshard as ss
from tests.cli.running import failure, lines, output
from tests.datasets import write_samples
from tests.internals.reading import shrink

ROWS = [{"text": f"é\u2028{n}", "tokens": list(range(n % 7)), "big": 10**25 + n, "o": {"x": n / 3}} for n in range(300)]
GRID = np.arange(6, dtype=np.int16).reshape(1, 2, 3)


@pytest.fixture
def dataset(tmp_path):
    return write_samples(tmp_path / "data", ROWS, block_size=1000)


@pytest.mark.parametrize("name", ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "JSONL.xz"])
def test_an_export_converts_back_to_the_same_samples(dataset, tmp_path, name, monkeypatch):
    shrink(monkeypatch, "bytes of a row group in an export", 4000)
    shrink(monkeypatch, "bytes that a command reads at once", 3000)
    file = tmp_path / f"a.{name}"
    assert "300 samples" in output("export", dataset, "-o", file)
    assert file.read_bytes().startswith(b'{"text') == (name == "jsonl")
    assert name != "parquet" or pq.read_metadata(file).num_row_groups > 2
    ss.convert(file, tmp_path / "back", workers=0)
    assert lines("cat", tmp_path / "back") == ROWS


@pytest.mark.parametrize(
    ("values", "read"),
    [
        ([GRID, None, GRID[:0]], [GRID.tolist(), None, []]),
        ([GRID, GRID[:, :1, :2]], [GRID.tolist(), [[[0, 1]]]]),
        ([np.array(1.5, np.float16), None], [1.5, None]),
        ([torch.tensor([[1.5, -2]], dtype=torch.bfloat16)], [[[1.5, -2]]]),
        ([np.array([1 + 2j], np.complex64)], [[[1, 2]]]),
        ([np.eye(2, dtype=bool)], [[[True, False], [False, True]]]),
        ([[{"a": GRID[0]}, {"a": None}], []], [[{"a": GRID[0].tolist()}, {"a": None}], []]),
        ([{}, None], [[], None]),
        ([{"a": [{}], "b": b"\xff", "c": None}], [{"a": [[]], "b": b"\xff", "c": None}]),
        ([2**100, -1], [2**100, -1]),
        ([datetime.timedelta(1)], [datetime.timedelta(1)]),
    ],
)
def test_parquet_has_ordinary_types_that_convert_restores(tmp_path, values, read):
    data = write_samples(tmp_path / "data", [{"v": value} for value in values], block_size=1)
    output("export", data, "-o", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["v"].to_pylist() == read
    ss.convert(tmp_path / "a.parquet", tmp_path / "back", workers=0)
    assert ss.open(tmp_path / "back").schema == ss.open(data).schema
    assert repr(list(ss.open(tmp_path / "back"))) == repr(list(ss.open(data)))


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array]])
def test_arrays_of_several_ranks_keep_their_shapes(tmp_path, wrap):
    data = write_samples(tmp_path / "data", [{"v": wrap(GRID)}, {"v": wrap(GRID[0])}], block_size=1)
    with pytest.warns(UserWarning, match="several ranks"):
        output("export", data, "-o", tmp_path / "a.parquet")
    assert pq.read_table(tmp_path / "a.parquet")["v"][1].as_py() == wrap({"shape": [2, 3], "values": list(range(6))})
    ss.convert(tmp_path / "a.parquet", tmp_path / "back", workers=0)
    assert repr(list(ss.open(tmp_path / "back"))) == repr(list(ss.open(data)))


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: [array]])
def test_a_size_inside_an_empty_axis_is_kept(tmp_path, wrap):
    data = write_samples(tmp_path / "data", [{"v": wrap(GRID[:0])}, {"v": wrap(GRID[:, :1])}])
    with pytest.warns(UserWarning, match="empty axis, so each is a shape and flat values"):
        output("export", data, "-o", tmp_path / "a.parquet")
    ss.convert(tmp_path / "a.parquet", tmp_path / "back", workers=0)
    assert repr(list(ss.open(tmp_path / "back"))) == repr(list(ss.open(data)))


def test_lists_that_another_program_made_ragged_stay_lists(tmp_path):
    output("export", write_samples(tmp_path / "data", [{"v": GRID[0]}]), "-o", tmp_path / "a.parquet")
    pq.write_table(pa.table({"v": [[[1], [2, 3, 4]]]}, pq.read_schema(tmp_path / "a.parquet")), tmp_path / "b.parquet")
    ss.convert(tmp_path / "b.parquet", tmp_path / "back", workers=0)
    assert lines("cat", tmp_path / "back") == [{"v": [[1], [2, 3, 4]]}]


def test_an_empty_dataset_gives_an_empty_file(tmp_path):
    output("export", write_samples(tmp_path / "data", []), "-o", tmp_path / "a", "--format", "parquet")
    assert pq.read_metadata(tmp_path / "a").num_rows == 0


def test_a_name_that_cannot_work_is_refused(dataset, tmp_path):
    for name, message in [("a.txt", "--format"), ("a.parquet.gz", "compressed inside")]:
        assert message in failure("export", dataset, "-o", tmp_path / name)
    assert "folder" in failure("export", dataset, "-o", dataset, "--format", "jsonl", "--overwrite")


@pytest.mark.parametrize("place", ["disk", "memory", "s3"])
def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(dataset, tmp_path, place, request):
    folder, options = {"disk": f"{tmp_path}/new", "memory": f"memory:/{tmp_path}"}.get(place), {}
    if place == "s3":
        s3 = request.getfixturevalue("s3")
        folder, options = s3.url, s3.options
    files, path = fsspec.url_to_fs(folder, use_listings_cache=False, **options)
    to = ["-o", f"{folder}/a.parquet", "--storage-options", json.dumps(options)]
    output("export", write_samples(tmp_path / "one", [{"a": 1}]), *to)
    assert "--overwrite" in failure("export", dataset, *to)
    output("export", dataset, *to, "--overwrite")
    whole = files.cat_file(f"{path}/a.parquet")
    assert pq.read_metadata(pa.BufferReader(whole)).num_rows == 300
    shard = next(Path(dataset).glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    assert shard.name in failure("export", dataset, *to, "--overwrite")
    assert list(files.cat(files.find(path)).values()) == [whole]
