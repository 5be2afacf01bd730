import gzip
import os

import fsspec
import pytest

from streamshard import InputError, StorageError
from streamshard.inputs.files import find, opened
from streamshard.inputs.registry import format_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("b.txt", "a[1].txt", "sub/c.txt", ".hidden.txt", ".git/d.txt", "README.md", "_SUCCESS", "out/e.txt"):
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
    assert [file.name for file in find(name, output="raw/out")] == [f"raw/{each}" for each in expected]


def test_links_are_followed(folder):
    os.mkdir("links")
    os.symlink("../raw/b.txt", "links/file.txt")
    os.symlink("../raw/sub", "links/folder")
    found = [(file.name, file.size) for file in find("links")]
    assert found == [("links/file.txt", len("b.txt")), ("links/folder/c.txt", len("sub/c.txt"))]


@pytest.mark.parametrize("name", ["missing.txt", "raw/*.jsonl"])
def test_an_input_that_matches_nothing_is_an_error(folder, name):
    with pytest.raises(InputError, match="no file is there"):
        find(name)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.NDJSON", b"", "jsonl"),
        ("a.txt", b'{"a": 1}', "text"),
        ("part-0", b"PAR1", "parquet"),
        ("part-0.gz", gzip.compress('\n{"a": 1}'.encode("utf-16")), "json"),
    ],
    ids=["name", "name over content", "content", "compressed content"],
)
def test_formats_are_recognised(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert format_of(find(str(tmp_path / name))[0]).name == expected


def test_an_unknown_format_is_not_taken_for_text(tmp_path):
    (tmp_path / "a.dat").write_text("Some notes, not a table.\nMore, here.\n")
    with pytest.raises(InputError, match="--format"):
        format_of(find(str(tmp_path / "a.dat"))[0])


def test_only_a_failure_of_the_storage_is_reported_as_one(monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe("/failing.txt", b"abc")
    (file,) = find("memory://failing.txt")
    with pytest.raises(KeyError), opened(file):
        raise KeyError("a reader's own")
    with pytest.raises(StorageError, match="timed out"), opened(file) as stream:
        monkeypatch.setattr(type(stream.raw), "read", lambda self, size: int("timed out"))
        stream.read(1)
    memory.rm("/failing.txt")
