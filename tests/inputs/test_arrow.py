import bz2
import gzip
import io
import json
import lzma

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import converted, numbered, plain, refusals, samples, shard_count
from tests.internals.inputs import cutting

ROWS = [{"id": row, "text": f"text {row}", "items": [row] * (row % 3)} for row in range(40)]
TABLE = pa.Table.from_pylist(ROWS)
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def ipc(table, new=pa.ipc.new_stream, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue()


def saved(save):
    sink = io.BytesIO()
    save(sink)
    return sink.getvalue()


def save_to_disk(folder, tables, classes=None):
    folder.mkdir()
    for name, table in tables.items():
        (folder / name).write_bytes(ipc(table))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in tables]}))
    features = {"label": {"names": classes, "_type": "ClassLabel"}} if classes else {}
    (folder / "dataset_info.json").write_text(json.dumps({"features": features}))
    return folder


IDS = np.arange(40)
FILES = {
    "stream": ipc(TABLE),
    "file": ipc(TABLE, pa.ipc.new_file, compression="lz4"),
    "parquet": saved(lambda sink: pq.write_table(TABLE, sink, row_group_size=7)),
    "npy": saved(lambda sink: np.save(sink, np.rec.fromarrays([IDS], names="id"))),
    "npz": saved(lambda sink: np.savez_compressed(sink, id=IDS, grid=np.ones((40, 2), order="F"))),
}


@slow
@pytest.mark.parametrize("kind", FILES)
def test_binary_formats_are_read_from_a_bucket_inside_any_compression(tmp_path, s3, kind):
    for suffix, compress in COMPRESSIONS.items():
        with fsspec.open(f"{s3.url}/data{suffix}", "wb", **s3.options) as file:
            file.write(compress(FILES[kind]))
    dataset = converted(f"{s3.url}/", tmp_path, storage_options=s3.options)
    assert [sample["id"] for sample in dataset] == IDS.tolist() * len(COMPRESSIONS)


@pytest.mark.parametrize("kind", ["stream", "file"])
@pytest.mark.parametrize("size", [1, 700, 10**9])
def test_any_cut_gives_each_row_once_with_its_number(tmp_path, kind, size):
    (path := tmp_path / "a.arrow").write_bytes(FILES[kind])
    assert numbered(path, slice_bytes=size, chunk_bytes=size) == list(enumerate(ROWS, 1))
    with cutting(size):
        assert ss.convert(path, tmp_path / "out", workers=0).input_bytes == len(FILES[kind])
    assert (shard_count(path, slice_bytes=size) > 1) == (kind == "file" and size < 10**9)


def test_joined_streams_are_all_read(tmp_path):
    (path := tmp_path / "a.arrow").write_bytes(FILES["stream"] * 2)
    assert samples(path) == ROWS * 2


def test_a_stream_that_is_cut_between_batches_is_refused(tmp_path):
    (path := tmp_path / "a.arrow").write_bytes(ipc(TABLE.slice(0, 14))[:-8])
    with pytest.raises(InputError, match="cut short"):
        samples(path)


@slow
@pytest.mark.parametrize("kind", FILES)
def test_damage_ends_only_in_an_input_error(tmp_path, kind):
    (path := tmp_path / "data").write_bytes(FILES[kind])
    assert refusals(path, samples, 150) > 30


@pytest.mark.parametrize(
    ("name", "count"), [("primitive.file", 37), ("nested.stream", 17), ("dictionary.file", 17), ("zstd.stream", 60)]
)
def test_public_files_read_as_arrow_reads_them(shared_data, tmp_path, name, count):
    path = shared_data / f"formats/arrow/{name}.arrow"
    expected = (pa.ipc.open_file if name.endswith("file") else pa.ipc.open_stream)(path.read_bytes()).read_all()
    assert len(expected) == count
    assert plain(converted(path, tmp_path)) == expected.to_pylist()


def test_a_public_folder_reads_as_arrow_reads_it(shared_data, tmp_path):
    folder = shared_data / "formats/hf/pusht"
    expected = pa.ipc.open_stream((folder / "data-00000-of-00001.arrow").read_bytes()).read_all().to_pylist()
    assert len(expected) == 161
    assert plain(converted(folder, tmp_path)) == expected


def test_a_folder_is_read_in_the_order_of_its_state(tmp_path):
    folder = save_to_disk(tmp_path / "train", {"b.arrow": TABLE[:10], "a.arrow": TABLE[10:]})
    (folder / "cache-1.arrow").write_bytes(ipc(TABLE))
    assert plain(converted(folder, tmp_path)) == ROWS
    (folder / "a.arrow").unlink()
    with pytest.raises(InputError, match=r"a\.arrow, which is not there"):
        converted(folder, tmp_path)


def test_a_folder_of_splits_names_them(tmp_path):
    (folder := tmp_path / "all").mkdir()
    (folder / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    save_to_disk(folder / "train", {"a.arrow": TABLE})
    with pytest.raises(InputError, match=r"splits train, test.*all/train"):
        converted(folder, tmp_path)


def test_a_class_has_one_number_across_folders(tmp_path):
    tables = {"a.arrow": pa.table({"label": [0, 1, -1]})}
    folders = [save_to_disk(tmp_path / names[0], tables, names) for names in (["dog", "cat"], ["cat", "ant"])]
    dataset = converted(folders, tmp_path)
    assert list(dataset.classes) == ["dog", "cat", "ant"]
    assert [sample["label"] for sample in dataset] == [0, 1, -1, 1, 2, -1]
    ss.convert(folders[0], tmp_path / "first", workers=0)
    with pytest.raises(InputError, match='"ant"'):
        converted(folders[1], tmp_path, classes_from=tmp_path / "first")


def test_an_array_feature_comes_back_as_an_array(tmp_path):
    values = [[[1, 2, 3], [4, 5, 6]], None, [[7, 8, 9]]]
    note = {"ARROW:extension:name": "datasets.features.features.Array2DExtensionType"}
    note["ARROW:extension:metadata"] = '[[null, 3], "int16"]'
    schema = pa.schema([pa.field("grid", pa.list_(pa.list_(pa.int16())), metadata=note)])
    dataset = converted(save_to_disk(tmp_path / "a", {"a.arrow": pa.table({"grid": values}, schema)}), tmp_path)
    assert plain(dataset) == [{"grid": value} for value in values]
    assert (dataset[0]["grid"].dtype, dataset[0]["grid"].shape) == (np.int16, (2, 3))


def coded(values, index="uint32"):
    return pa.DictionaryArray.from_arrays(pa.array(range(len(values)), index), values)


def in_runs(values):
    ends = pa.array(range(1, len(values) + 1), pa.int32())
    return pa.Array.from_buffers(
        pa.run_end_encoded(pa.int32(), values.type), len(values), [None], children=[ends, values]
    )


@pytest.mark.parametrize(
    "encode",
    [
        lambda words: coded(pa.array(words, pa.string_view())),
        lambda words: coded(pa.array([*words, None], pa.string_view())),
        lambda words: coded(pa.array(words, pa.binary_view())),
        lambda words: coded(pa.array(words), "int8"),
        lambda words: pa.LargeListArray.from_arrays([0, len(words)], coded(pa.array(words, pa.string_view()))),
        lambda words: pa.StructArray.from_arrays([coded(pa.array(words, pa.string_view()))], ["a"]),
        lambda words: in_runs(pa.array(words, pa.string_view())),
    ],
)
def test_categories_are_read_as_their_values_though_each_batch_has_its_own(tmp_path, encode):
    tables = [pa.table({"c": encode([f"{stem} {n}" for n in range(100)])}) for stem in ("a", "longer than a view")]
    with pa.ipc.new_stream(str(path := tmp_path / "a.arrows"), tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    assert plain(converted(path, tmp_path)) == tables[0].to_pylist() + tables[1].to_pylist()
