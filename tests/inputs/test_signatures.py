"""A file that cannot be converted is named for what it is, whatever it is called."""

import gzip
import io
import zipfile

import pytest

import streamshard as ss
from tests.inputs.converting import converted

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "<a/>")
    return content.getvalue()


KINDS = {
    "Git LFS pointer": POINTER,
    "git-annex pointer": b"/annex/objects/SHA256E-s1000--00ff.parquet\n",
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(600),
    "xlsx": zipped("[Content_Types].xml", "xl/workbook.xml"),
    "SQLite": b"SQLite format 3\0" + bytes(600),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_error_says_what_a_file_is(tmp_path, kind):
    suffixes = [
        "",
        ".parquet",
        ".arrow",
        ".csv",
        ".txt",
        ".jsonl.gz",
        ".npy",
        ".npz",
        ".tar",
        ".tfrecord",
        ".bin",
        ".h5",
    ]
    for suffix in suffixes:
        (path := tmp_path / f"a{suffix}").write_bytes(KINDS[kind])
        with pytest.raises(ss.InputError, match=f"a{suffix}: it is .*{kind}"):
            converted(path, tmp_path)
    path.write_bytes(gzip.compress(KINDS[kind]))
    with pytest.raises(ss.InputError, match=kind):
        converted(path, tmp_path)


def test_a_pointer_is_not_stored_as_an_image_or_as_tokens(tmp_path):
    (tmp_path / "in/cat").mkdir(parents=True)
    (path := tmp_path / "in/cat/1.jpg").write_bytes(POINTER)
    with pytest.raises(ss.InputError, match=r"1\.jpg: it is a Git LFS pointer"):
        converted(tmp_path / "in", tmp_path)
    with pytest.raises(ss.InputError, match="Git LFS pointer"):
        converted(path, tmp_path, format="tokens", dtype="uint16", split_on=0)
