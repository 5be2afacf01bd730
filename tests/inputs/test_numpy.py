import gzip
import pickle
import zipfile

import numpy as np
import pytest

from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import converted, numbered, plain, refusals, samples
from tests.internals.inputs import shrink

CUBE = np.arange(60).reshape(5, 4, 3)
ARRAYS = {
    "scalars": np.arange(5, dtype="u2"),
    "booleans": CUBE[:, 0] % 2 == 0,
    "halves": CUBE.astype("f2"),
    "big-endian": CUBE.astype(">f4"),
    "Fortran": np.asfortranarray(CUBE.astype(">i2")),
    "complex": CUBE.astype(">c8") * 1j,
    "empty rows": np.zeros((5, 0), "f4"),
}
RECORDS = np.array(
    [(row, f"é\0{row}", b"a\0b", [row, 0.5], (row,), "2024-01-02T03") for row in range(3)],
    [("id", ">i4"), ("名", ">U4"), ("raw", "S3"), ("xy", "f4", 2), ("in", [("n", "u1")]), ("at", "M8[h]")],
)


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_rows_keep_their_values_dtype_and_shape(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", data=array)
    (tmp_path / "a.npy.gz").write_bytes(gzip.compress((tmp_path / "a.npy").read_bytes()))
    dataset = converted([tmp_path / name for name in ("a.npy", "a.npz", "a.npy.gz")], tmp_path)
    found = np.array([sample["data"] for sample in dataset])
    np.testing.assert_array_equal(found, np.concatenate([array] * 3).astype(array.dtype.name), strict=True)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("size", "near"), [(1, 0), (200, 0), (200, 10**6)])
def test_any_cut_gives_each_row_once_with_its_number(tmp_path, monkeypatch, order, size, near):
    shrink(monkeypatch, npy_gap_bytes=near, npy_read_bytes=200)
    np.save(tmp_path / "a.npy", np.array(CUBE, order=order))
    expected = [{"data": row.tolist()} for row in CUBE]
    assert numbered(tmp_path / "a.npy", slice_bytes=2 * size, chunk_bytes=size) == list(enumerate(expected, 1))


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_dtype_gives_fields(tmp_path):
    np.save(tmp_path / "a.npy", RECORDS)
    np.savez(tmp_path / "a.npz", row=RECORDS)
    expected = [{**{name: plain(row[name]) for name in RECORDS.dtype.names}, "in": {"n": row["id"]}} for row in RECORDS]
    assert plain(converted(tmp_path / "a.npy", tmp_path)) == expected
    assert plain(converted(tmp_path / "a.npz", tmp_path)) == [{"row": row} for row in expected]


def test_arrays_of_different_lengths_need_a_choice(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=CUBE, y=np.arange(5), names=np.array(["a", "b"]))
    with pytest.raises(InputError, match=r"names \(2,\).*--drop"):
        converted(path, tmp_path)
    assert plain(converted(path, tmp_path, drop="names")) == [{"x": CUBE[y].tolist(), "y": y} for y in range(5)]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz", "a.pkl", "a.pt", "plain.npy", "plain", "torch.bin"])
def test_a_pickle_is_refused_and_never_loaded(tmp_path, name):
    path, trap = tmp_path / name, Trap(tmp_path / "loaded")
    if name.startswith("objects"):
        (np.save if name.endswith("npy") else np.savez)(path, np.array([trap]))
    elif name == "torch.bin":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", pickle.dumps(trap))
    else:
        path.write_bytes(pickle.dumps(trap))
    with pytest.raises(InputError, match="pickled"):
        converted(path, tmp_path)
    assert not trap.path.exists()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1], "less data"),
        (lambda data: data * 2, "more data"),
        (lambda data: data.replace(b"(5, 4, 3), }" + b" " * 12, b"(5000000000000, 4, 3), }"), "less data"),
        (lambda data: data.replace(b"(5, 4, 3), }" + b" " * 12, b"(5, 4000000000000, 3), }"), "MiB"),
    ],
)
def test_a_shape_that_does_not_match_the_data_is_refused(tmp_path, compress, change, message):
    for order in "CF":
        np.save(path := tmp_path / "a.npy", np.array(CUBE, order=order))
        path.write_bytes(compress(change(path.read_bytes())))
        with pytest.raises(InputError, match=message):
            samples(path)


@slow
def test_a_damaged_header_ends_only_in_an_input_error(tmp_path):
    np.save(path := tmp_path / "a.npy", RECORDS[["id", "raw", "xy", "in", "at"]][:1])
    assert refusals(path, samples, 300, alphabet=b"0123456789()[],'-<>OUVMmfcS ") > 100


@pytest.mark.parametrize(("name", "count"), [("npy/sst_nino3.npy", 800), ("npz/camera.npz", 512)])
def test_public_files_read_as_numpy_reads_them(shared_data, tmp_path, name, count):
    path = shared_data / "formats" / name
    with path.open("rb") as file:
        expected = np.load(file) if name.endswith("npy") else np.load(file)["data"]
    assert len(expected) == count
    found = np.array([sample["data"] for sample in converted(path, tmp_path)])
    np.testing.assert_array_equal(found, expected, strict=True)
