"""Folders of tables: Hive's partitions become fields, and the logs of Delta Lake and its kin are heeded."""

import json

import fsspec
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.inputs.converting import converted, plain

FOLDERS = [
    "label=__HIVE_DEFAULT_PARTITION__/month=01/id=3000000000",
    "label=a%20b%2Fc/month=12/id=1",
    "label=cat/month=__HIVE_DEFAULT_PARTITION__/id=2",
]
WRITERS = {
    "parquet": pq.write_table,
    "arrow": pyarrow.feather.write_feather,
    "csv": pyarrow.csv.write_csv,
    "json": lambda table, path: path.write_text("\n".join(map(json.dumps, table.to_pylist()))),
}


def written(root, folders, suffix="parquet", name="part-0", **columns):
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        table = pa.table({"value": [2 * number, 2 * number + 1], **columns})
        WRITERS[suffix](table, root / folder / f"{name}.{suffix}")
    return root


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("suffix", WRITERS)
def test_partitions_give_what_pyarrow_reads(tmp_path, suffix, transform):
    root = written(tmp_path / "run=1" / "table", FOLDERS, suffix)
    expected = pyarrow.dataset.dataset(root, format=suffix, partitioning="hive").to_table().to_pylist()
    assert plain(converted(root, tmp_path, sample_transform=transform)) == expected
    assert expected[2] == {"value": 2, "label": "a b/c", "month": 12, "id": "1"}


def test_a_glob_named_files_and_a_bucket_give_the_same_fields(tmp_path):
    root = written(tmp_path / "table", FOLDERS)
    fsspec.filesystem("memory").put(str(root), f"/{tmp_path.name}", recursive=True)
    for inputs in (root / "label=*/**/*.parquet", sorted(root.rglob("*.parquet")), f"memory://{tmp_path.name}"):
        assert plain(converted(inputs, tmp_path)) == plain(converted(root, tmp_path))
    assert list(converted(root / FOLDERS[0], tmp_path)[0]) == ["value"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_partition_is_a_field_like_any_other(tmp_path, suffix):
    root = written(tmp_path / "table", ["zip=007", "zip=12"], suffix)
    assert plain(converted(root, tmp_path, keep="zip", type="zip=string")) == [{"zip": "007"}] * 2 + [{"zip": "12"}] * 2
    assert len(converted(root, tmp_path, index="zip").where("zip", "==", 7)) == 2
    assert list(converted(root, tmp_path, drop="zip")[0]) == ["value"]


def test_a_field_that_the_files_have_too_must_agree(tmp_path):
    root = written(tmp_path / "table", ["label=cat"], label=["cat", "cat"])
    assert plain(converted(root, tmp_path)) == [{"value": 0, "label": "cat"}, {"value": 1, "label": "cat"}]
    with pytest.raises(ss.InputError, match="holds 'cat', but its folder says 'dog'"):
        converted(written(root, ["label=dog"], label=["cat", "cat"]), tmp_path)


def delta(root, *commits, first=0):
    written(root, ["day=1", "day=2"])
    (root / "_delta_log").mkdir()
    for version, actions in enumerate(commits, first):
        (root / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))
    return root


def action(kind, day, **more):
    return {kind: {"path": f"day={day}/part-0.parquet", **more}}


BOTH = [action("add", 1), action("add", 2)]


@pytest.mark.parametrize(
    ("commits", "first"),
    [
        ([BOTH, [action("remove", 1)]], 0),
        ([BOTH, [action("add", 1, deletionVector={"cardinality": 1}), action("remove", 1)]], 0),
        ([[{"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, *BOTH]], 0),
        ([[action("add", 2)]], 0),
        ([BOTH], 10),
    ],
    ids=["removed", "deletion vector", "renamed columns", "uncommitted", "start of the log gone"],
)
def test_a_delta_table_with_rows_that_may_not_count_is_refused_however_it_is_named(tmp_path, commits, first):
    root = delta(tmp_path / "table", *commits, first=first)
    for inputs in (root, root / "**/*.parquet", root / "day=1", sorted(root.glob("*/*.parquet"))):
        with pytest.raises(ss.InputError, match="table: it is a Delta Lake table"):
            converted(inputs, tmp_path)


def test_a_delta_table_that_was_only_added_to_is_read(tmp_path):
    root = delta(tmp_path / "table", [action("add", 1)], [action("add", 2)])
    assert [sample["day"] for sample in converted(root, tmp_path)] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("kind", "folder", "marker"),
    [
        ("Iceberg", "data/day=1", "metadata/v2.metadata.json"),
        ("Hudi", "2024/01", ".hoodie/hoodie.properties"),
        ("Paimon", "day=1/bucket-0", "snapshot/LATEST"),
    ],
)
def test_other_tables_with_a_log_are_refused(tmp_path, kind, folder, marker):
    root = written(tmp_path / "table", [folder])
    assert len(converted(root, tmp_path)) == 2
    (root / marker).parent.mkdir()
    (root / marker).write_text("{}")
    for inputs in (root, root / "**/*.parquet", root / folder.partition("/")[0]):
        with pytest.raises(ss.InputError, match=f"table: it is an? {kind} table"):
            converted(inputs, tmp_path)
