import gzip
import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileOpener

import streamshard as ss
from streamshard import InputError, StorageError
from tests.inputs.converting import files_read, samples


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".hidden.txt", ".git/d.txt", "README.md", "_SUCCESS"):
        path = tmp_path / "raw" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("raw", ["a[1].txt", "b.txt", "sub/c.txt"]),
        ("raw/*.txt", ["a[1].txt", "b.txt"]),
        ("raw/s*", ["sub/c.txt"]),
        ("raw/**/c.txt", ["sub/c.txt"]),
        ("raw/a[1].txt", ["a[1].txt"]),
        ("raw/README.md", ["README.md"]),
    ],
)
def test_names_folders_and_globs_find_the_data_in_order(folder, name, expected):
    ss.convert([{"text": "an earlier dataset"}], "raw/out", workers=0)
    ss.convert(name, "raw/out", format="text", workers=0, overwrite=True)
    assert [sample["text"] for sample in ss.open("raw/out")] == expected


def test_links_are_followed(folder):
    os.mkdir("links")
    os.symlink("../raw/b.txt", "links/file.txt")
    os.symlink("../raw/sub", "links/folder")
    assert files_read("links") == ["links/file.txt", "links/folder/c.txt"]
    assert ss.convert("links", "out", workers=0).input_bytes == len("b.txt") + len("sub/c.txt")


@pytest.mark.parametrize("name", ["missing.txt", "raw/*.jsonl"])
def test_an_input_that_matches_nothing_is_an_error(folder, name):
    with pytest.raises(InputError, match="no file is there"):
        samples(name)


def parquet_of(columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.NDJSON", b'{"a": 1}', {"a": 1}),
        ("a.txt", b'{"a": 1}', {"text": '{"a": 1}'}),
        ("part-0", parquet_of({"a": [1]}), {"a": 1}),
        ("part-0.gz", gzip.compress('\n{"a": 1}'.encode("utf-16")), {"a": 1}),
    ],
    ids=["name", "name over content", "content", "compressed content"],
)
def test_formats_are_recognised(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert samples(tmp_path / name) == [expected]


def test_an_unknown_format_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.dat").write_text("Some notes, not a table.\nMore, here.\n")
    with pytest.raises(InputError, match="--format"):
        samples(tmp_path / "a.dat")


def test_only_a_failure_of_the_storage_is_reported_as_one(tmp_path, monkeypatch):
    (path := tmp_path / "a.npy.gz").write_bytes(gzip.compress(b"abc"))
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setattr(gzip.GzipFile, "read", lambda self, size: {}["the decompressor's own"])
        samples(path)
    monkeypatch.setattr(LocalFileOpener, "read", lambda self, size: int("timed out"))
    with pytest.raises(StorageError, match="timed out"):
        samples(path)
