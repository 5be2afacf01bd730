import re

import pytest

from streamshard import InputError
from streamshard.inputs import lines
from streamshard.inputs.options import Options
from tests.inputs.reading import numbered, samples

PARAGRAPHS, FILES = Options(text_by="paragraph"), Options(text_by="file")


@pytest.mark.parametrize("name", ["corpora/tinyshakespeare.txt", "formats/text/bom-crlf-auto-repair.txt"])
def test_real_text_by_paragraph_and_by_file(shared_data, name):
    text = (shared_data / name).read_text("utf-8-sig")
    expected = [{"text": one} for one in re.split(r"\n(?:[ \t]*\n)+", text.strip("\n"))]
    assert samples(shared_data / name, options=PARAGRAPHS, chunk_bytes=50_000, part_bytes=1000) == expected
    assert samples(shared_data / name, options=FILES, chunk_bytes=50_000, part_bytes=1000) == [{"text": text}]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8, 13])
def test_a_paragraph_may_span_chunks(tmp_path, size):
    path = tmp_path / "a.txt"
    path.write_bytes(b"\n" * 4096 + b"a\r\n b\r\n \r\n\r\nc\n\nd\ne\nf")
    found = [(line - 4096, sample["text"]) for line, sample in numbered(path, options=PARAGRAPHS, chunk_bytes=size)]
    assert found == [(1, "a\n b"), (5, "c"), (7, "d\ne\nf")]


def test_a_damaged_line_takes_its_whole_paragraph_with_it(tmp_path):
    path, rejected = tmp_path / "a.txt", []
    path.write_bytes(b"a\n\nb\nc\0\nd\n\ne\n")
    found = samples(path, options=PARAGRAPHS, reject=lambda error, record: rejected.append((error.line, record)))
    assert (found, rejected) == ([{"text": "a"}, {"text": "e"}], [(4, b"b\nc\0\nd")])


@pytest.mark.parametrize("options", [PARAGRAPHS, FILES])
def test_a_blank_file_has_no_sample_and_an_endless_one_is_refused(tmp_path, monkeypatch, options):
    path = tmp_path / "a.txt"
    for content in ("", " \n\n"):
        path.write_text(content)
        assert samples(path, options=options) == []
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 5000)
    path.write_text("line\n" * 2000)
    with pytest.raises(InputError, match=f"the {options.text_by} is longer"):
        samples(path, options=options, chunk_bytes=1000)
