"""Ranges of a local file."""

import os

import pytest

from streamshard.storage.local_ranges import read_range

CONTENT = bytes(range(200))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    return str(tmp_path / "file")


@pytest.mark.parametrize(
    ("start", "end"), [(0, 200), (7, 90), (5, 5), (150, 300), (300, 400), (3, 1 << 50), (2**64 - 9, 2**64 - 1)]
)
def test_a_range_is_short_only_where_the_file_ends(path, start, end):
    assert read_range(path, start, end) == CONTENT[start:end]


def test_a_mount_that_gives_a_range_in_pieces_is_read_to_the_end(path, monkeypatch):
    whole = os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, size, start: whole(descriptor, min(size, 16), start))
    assert read_range(path, 7, 90) == CONTENT[7:90]
