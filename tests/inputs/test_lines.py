import bz2
import gzip
import lzma

import pytest
import zstandard

from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import lines_of, numbered, samples, skipping
from tests.internals.inputs import shrink

TEXT = "first\n\n  café 😀 \n \t\n007\u2028same line\nlast"
EXPECTED = [(1, "first"), (3, "  café 😀 "), (5, "007\u2028same line"), (6, "last")]
COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def read(path, **settings):
    return [(line, sample["text"]) for line, sample in numbered(path, **settings)]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_encodings_and_line_ends_give_the_same_lines(tmp_path, encoding, mark, end):
    path = tmp_path / "a.txt"
    path.write_bytes((mark + TEXT.replace("\n", end)).encode(encoding))
    assert read(path, slice_bytes=7, encoding=None if mark else encoding) == EXPECTED


@slow
def test_any_cut_into_parts_and_chunks_gives_each_line_once_with_its_number(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode())
    for size in range(1, path.stat().st_size):
        assert read(path, slice_bytes=size, chunk_bytes=1 + size % 5) == EXPECTED


def test_utf16_may_be_cut_inside_a_character(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("😀😀x\r\n".encode("utf-16") * 500)
    assert read(path, chunk_bytes=33) == [(line, "😀😀x") for line in range(1, 501)]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_is_read_whole_or_refused(tmp_path, suffix):
    path = tmp_path / f"a.txt.{suffix}"
    data = COMPRESS[suffix](TEXT[:9].encode()) + COMPRESS[suffix](TEXT[9:].encode())
    path.write_bytes(data)
    assert read(path, slice_bytes=7) == EXPECTED
    path.write_bytes(data[:-6])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize(("bad", "reason"), [(b"caf\xe9", "0xe9 .* not valid UTF-8"), (b"a\0b", "zero byte")])
def test_a_line_that_is_not_text_is_named_and_can_be_skipped(tmp_path, bad, reason):
    path = tmp_path / "a.txt"
    path.write_bytes(b"one\n\ntwo\n" + bad + "\nthrée\n".encode())
    with pytest.raises(InputError, match=f"a.txt line 4: .*{reason}"):
        read(path, encoding="utf-8", slice_bytes=6)
    assert skipping(path, encoding="utf-8") == ([{"text": text} for text in ("one", "two", "thrée")], [(4, bad)])
    assert lines_of(path, encoding="utf-8") == [1, 3, 5]


def test_truncated_utf16_is_refused(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("one\ntwo".encode("utf-16")[:-1])
    with pytest.raises(InputError, match="UTF-16"):
        samples(path)


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    shrink(monkeypatch, line_bytes=5000)
    path = tmp_path / "a.txt"
    path.write_text("short\n" + "x" * 9000)
    with pytest.raises(InputError, match="line 2: the line is longer"):
        samples(path, chunk_bytes=1000)
