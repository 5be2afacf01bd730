from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from streamshard import InputError
from tests.inputs.converting import numbered, samples, shard_count
from tests.internals.inputs import cutting

ROWS = [{"id": row, "a.b": f"text {row}", "a": {"b": row / 2}} for row in range(100)]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=7, compression=None, write_page_checksum=True)
    return path


@pytest.mark.parametrize("slice_bytes", [1, 2000, 10**9])
def test_any_cut_gives_each_row_once_with_its_number(path, slice_bytes):
    assert numbered(path, slice_bytes=slice_bytes, chunk_bytes=300) == list(enumerate(ROWS, 1))
    with cutting(slice_bytes):
        assert ss.convert(path, path.parent / "out", workers=0).input_bytes == path.stat().st_size
    assert (shard_count(path, slice_bytes=slice_bytes) > 1) == (slice_bytes < 10**9)


@pytest.mark.parametrize("field", ["id", "a.b", "a"])
def test_only_the_wanted_column_is_read(path, field):
    assert samples(path, keep=field) == [{field: row[field]} for row in ROWS]


@pytest.mark.parametrize("damage", [lambda data: data[:-20], lambda data: data.replace(b"text 52", b"text 25")])
def test_damage_is_refused(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"a.parquet: it is damaged"):
        samples(path)


@pytest.mark.parametrize("nest", [lambda at: at, lambda at: [{"until": at}]])
def test_an_int96_time_never_wraps_around(path, nest):
    pq.write_table(pa.table({"at": [nest(datetime(2024, 1, 2))]}), path, use_deprecated_int96_timestamps=True)
    assert samples(path) == [{"at": nest(datetime(2024, 1, 2))}]
    pq.write_table(pa.table({"at": [nest(datetime(9999, 12, 31))]}), path, use_deprecated_int96_timestamps=True)
    with pytest.raises(InputError, match="INT96"):
        samples(path)


@pytest.mark.parametrize(
    ("kind", "pairs"),
    [
        (pa.map_(pa.string(), pa.int32()), [("a", 1), ("b", None)]),
        (pa.map_(pa.int64(), pa.string()), [(1, "a")]),
        (pa.map_(pa.string(), pa.map_(pa.int64(), pa.bool_())), [("a", [(1, True)]), ("b", [])]),
    ],
)
def test_a_map_stays_a_map_through_a_transform_or_a_writer(tmp_path, kind, pairs):
    maps = [[]] * 300 + [None, pairs]
    pq.write_table(pa.table({"m": pa.array(maps, kind)}), tmp_path / "a.parquet")
    ss.convert(tmp_path / "a.parquet", tmp_path / "out", sample_transform=dict, workers=0)
    with ss.Writer(tmp_path / "copy") as writer:
        for sample in ss.open(tmp_path / "out"):
            writer.write(sample)
    for name in ("out", "copy"):
        assert [sample["m"] for sample in ss.open(tmp_path / name)] == maps
    (batch,) = ss.Loader(ss.Dataset(tmp_path / "out", batch_size=302, shuffle=False), num_workers=1)
    assert batch["m"] == maps


def test_a_transform_that_breaks_a_map_is_told_so(tmp_path):
    def add_text(sample):
        sample["m"].append("text")
        return sample

    pq.write_table(pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r'row 1.*"m" is a map'):
        ss.convert(tmp_path / "a.parquet", tmp_path / "out", sample_transform=add_text, workers=0)
