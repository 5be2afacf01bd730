import re

import pytest

from streamshard import InputError
from tests.inputs.converting import numbered, samples, skipping
from tests.internals.inputs import shrink


@pytest.mark.parametrize("name", ["corpora/tinyshakespeare.txt", "formats/text/bom-crlf-auto-repair.txt"])
def test_real_text_by_paragraph_and_by_file(shared_data, name):
    text = (shared_data / name).read_text("utf-8-sig")
    expected = [{"text": one} for one in re.split(r"\n(?:[ \t]*\n)+", text.strip("\n"))]
    assert samples(shared_data / name, text_by="paragraph", chunk_bytes=50_000, slice_bytes=1000) == expected
    assert samples(shared_data / name, text_by="file", chunk_bytes=50_000, slice_bytes=1000) == [{"text": text}]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 13])
def test_a_paragraph_may_span_chunks(tmp_path, size):
    path = tmp_path / "a.txt"
    path.write_bytes(b"\n" * 4096 + b"a\r\n b\r\n \r\n\r\nc\n\nd\ne\nf")
    found = [(line - 4096, sample["text"]) for line, sample in numbered(path, text_by="paragraph", chunk_bytes=size)]
    assert found == [(1, "a\n b"), (5, "c"), (7, "d\ne\nf")]


def test_a_damaged_line_takes_its_whole_paragraph_with_it(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"a\n\nb\nc\0\nd\n\ne\n")
    assert skipping(path, text_by="paragraph") == ([{"text": "a"}, {"text": "e"}], [(4, b"b\nc\0\nd")])


@pytest.mark.parametrize("unit", ["paragraph", "file"])
def test_a_blank_file_has_no_sample_and_an_endless_one_is_refused(tmp_path, monkeypatch, unit):
    path = tmp_path / "a.txt"
    for content in ("", " \n\n"):
        path.write_text(content)
        assert samples(path, text_by=unit) == []
    shrink(monkeypatch, line_bytes=5000)
    path.write_text("line\n" * 2000)
    with pytest.raises(InputError, match=f"the {unit} is longer"):
        samples(path, text_by=unit, chunk_bytes=1000)
