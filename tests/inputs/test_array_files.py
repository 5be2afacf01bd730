import gzip

import numpy as np
import pytest

import streamshard as ss
from tests.inputs.converting import converted

MEL = np.arange(12, dtype="f4").reshape(4, 3)


def written(folder, arrays):
    for name, array in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / name, array)
    return folder


def test_each_file_is_a_sample_with_its_class(tmp_path):
    arrays = {"cat/1.npy": MEL, "cat/2.npy": np.asfortranarray(MEL[:3]), "dog/1.npy": MEL[:2].astype(">f4")}
    raw = written(tmp_path / "raw", arrays)
    (raw / "dog/2.npy.gz").write_bytes(gzip.compress((raw / "cat/1.npy").read_bytes()))
    (raw / "notes.txt").write_text("notes")
    with pytest.warns(UserWarning, match="notes.txt"):
        source = converted(raw, tmp_path, format="arrays")
    assert list(source.classes) == ["cat", "dog"]
    assert [(sample["path"], sample["label"]) for sample in source][1:3] == [("cat/2.npy", 0), ("dog/1.npy", 1)]
    for sample, rows in zip(source, [4, 3, 2, 4], strict=True):
        np.testing.assert_array_equal(sample["data"], MEL[:rows], strict=True)
    assert len(converted(raw / "cat", tmp_path)) == 7


@pytest.mark.parametrize(
    ("array", "cut", "message"),
    [(MEL, -1, "cut short"), (MEL, 20, "damaged"), (np.array([{}]), None, "Python objects")],
)
def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, array, cut, message):
    raw = written(tmp_path / "raw", {"a.npy": MEL, "b.npy": array, "c.npy": MEL})
    (raw / "b.npy").write_bytes((raw / "b.npy").read_bytes()[:cut])
    with pytest.raises(ss.InputError, match=f"b.npy: .*{message}"):
        converted(raw, tmp_path, format="arrays")
    assert [sample["path"] for sample in converted(raw, tmp_path, format="arrays", on_error="skip")] == [
        "a.npy",
        "c.npy",
    ]
