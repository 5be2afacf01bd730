"""Parquet and Arrow files as the Hub and warehouses write them: class names, units of time and repeated values."""

import json
import subprocess
import sys
from datetime import date, datetime, time, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.full import slow
from tests.inputs.converting import chunk_sizes, converted, numbered, plain
from tests.internals.inputs import shrink


def save(path, table, **options):
    if path.suffix == ".parquet":
        pq.write_table(table, path, **options)
    else:
        with (pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table)
    return path


def labelled(path, names, labels=(0, 1, -1)):
    note = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    return save(path, pa.table({"label": labels}, metadata={"huggingface": json.dumps(note)}))


def labels(dataset):
    return dataset.classes, [sample["label"] for sample in dataset]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather"])
def test_a_class_has_one_number_across_files_appends_and_classes_from(tmp_path, suffix):
    first = labelled(tmp_path / f"a.{suffix}", ["dog", "cat"])
    second = labelled(tmp_path / f"b.{suffix}", ["cat", "ant"])
    both = ["dog", "cat", "ant"], [0, 1, -1, 1, 2, -1]
    assert labels(converted(tmp_path / f"*.{suffix}", tmp_path)) == both
    ss.convert(first, out := tmp_path / "out", workers=0)
    assert labels(ss.open(out)) == (["dog", "cat"], [0, 1, -1])
    with pytest.raises(ss.InputError, match=f'b.{suffix}: its class "ant"'):
        converted(second, tmp_path, classes_from=out)
    ss.convert(second, out, workers=0, append=True)
    assert labels(ss.open(out)) == both
    assert labels(converted(second, tmp_path, classes_from=out)) == (both[0], [1, 2, -1])


@pytest.mark.parametrize("note", ["{", "[]", '{"info": {"features": {"label": [1]}}}', '{"info": null}'])
def test_metadata_that_names_no_classes_does_no_harm(tmp_path, note):
    path = save(tmp_path / "a.parquet", pa.table({"label": [1]}, metadata={"huggingface": note}))
    assert labels(converted(path, tmp_path)) == ([], [1])


def test_class_names_do_not_outlive_a_change_to_text(tmp_path):
    assert labels(converted(labelled(tmp_path / "a.parquet", ["a"], ["a"]), tmp_path)) == ([], ["a"])


NOON = datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("value", "first", "second", "wide"),
    [
        (NOON, pa.timestamp("us"), pa.timestamp("ns"), pa.timestamp("ns")),
        (datetime(9999, 1, 1), pa.timestamp("us"), pa.timestamp("s"), pa.timestamp("us")),
        (NOON.replace(tzinfo=timezone.utc), pa.timestamp("ms", "+01:00"), pa.timestamp("us", "UTC"), None),
        (timedelta(seconds=5), pa.duration("s"), pa.duration("us"), None),
        (time(1, 2, 3), pa.time32("s"), pa.time64("us"), None),
        (date(2024, 1, 2), pa.date32(), pa.date64(), None),
    ],
)
def test_units_of_time_widen_in_a_conversion_an_append_and_a_merge(tmp_path, value, first, second, wide):
    row = {"at": value, "all": [value]}
    schemas = [pa.schema({"at": kind, "all": pa.list_(kind)}) for kind in (first, second)]
    paths = [save(tmp_path / f"{n}.arrow", pa.Table.from_pylist([row], one)) for n, one in enumerate(schemas)]
    for name, inputs in (("a", paths[0]), ("b", paths[1]), ("together", paths)):
        ss.convert(inputs, tmp_path / name, workers=0)
    ss.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    ss.convert(paths[1], tmp_path / "a", workers=0, append=True)
    for name in ("together", "merged", "a"):
        dataset = ss.open(tmp_path / name)
        assert (dataset.schema.field("at").type, plain(dataset)) == (wide or second, [row, row])


def test_times_with_and_without_a_zone_do_not_mix(tmp_path):
    tables = [pa.table({"at": pa.array([0], pa.timestamp("us", zone))}) for zone in (None, "UTC")]
    with pytest.raises(ss.InputError, match=r'1\.parquet row 1: "at" holds timestamp'):
        converted([save(tmp_path / f"{n}.parquet", table) for n, table in enumerate(tables)], tmp_path)


@pytest.mark.parametrize("order", [1, -1])
def test_a_time_that_the_finer_unit_cannot_hold_is_refused_when_written(tmp_path, order):
    columns = [pa.array([datetime(9999, 12, 31)], pa.timestamp("us")), pa.array([NOON], pa.timestamp("ns"))][::order]
    paths = [save(tmp_path / f"{n}.parquet", pa.table({"at": column})) for n, column in enumerate(columns)]
    ss.convert(paths[0], out := tmp_path / "out", workers=0)
    for inputs, url in ((paths, tmp_path / "both"), (paths[1], out)):
        with pytest.raises(ss.InputError, match=r"1\.parquet row 1: .*too far off"):
            ss.convert(inputs, url, workers=0, append=True)
    assert len(list(ss.open(out))) == 1


def repeated(rows, size, shape):
    texts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * size])
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32), texts)
    column = {"plain": texts, "list": lists, "struct": pa.StructArray.from_arrays([lists], ["texts"])}[shape]
    return pa.table({"id": np.arange(rows), "text": column})


@slow
@pytest.mark.parametrize("shape", ["plain", "list", "struct"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("a.parquet", {"store_schema": False}), ("a.parquet", {"row_group_size": 300}), ("a.arrow", {})],
)
def test_repeated_values_come_in_small_chunks(tmp_path, monkeypatch, shape, name, options):
    shrink(monkeypatch, decoded_table_bytes=200_000)
    table = repeated(900, 1000, shape)
    path = save(tmp_path / name, table, **options)
    assert numbered(path, chunk_bytes=50_000) == [*enumerate(table.to_pylist(), 1)]
    assert 40 < max(chunk_sizes(path, chunk_bytes=50_000)) <= 50


@slow
def test_gigabytes_of_repeated_text_convert_in_flat_memory(tmp_path):
    path = save(tmp_path / "a.parquet", repeated(16_000, 150_000, "list"), store_schema=False)
    script = "import streamshard as ss, sys, pyarrow as pa; ss.convert(*sys.argv[1:], workers=0);"
    script += "print(pa.default_memory_pool().max_memory())"
    assert int(subprocess.check_output([sys.executable, "-c", script, path, tmp_path / "out"])) < 256 << 20
    dataset = ss.open(tmp_path / "out")
    assert (len(dataset), dataset[15_999]) == (16_000, {"id": 15_999, "text": ["x" * 150_000]})
