import pytest

import streamshard as ss
from streamshard import InputError, SettingsError
from tests.inputs.converting import converted, samples, skipping

LEGACY = [
    ("cp1252", "Größe: 5 m², 3 € für Müßiggänger"),
    ("cp1251", "Привет, как дела?"),
    ("shift_jis", "東京都の天気"),
    ("gbk", "北京欢迎你"),
    ("utf-16-le", "without a mark"),
]
LAYOUTS = {"txt": "{}\n", "csv": 'text\n"{}"\n', "jsonl": '{{"text": "{}"}}\n', "json": '{{"text": "{}"}}\n'}


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize(("encoding", "text"), LEGACY)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, suffix, encoding, text):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(LAYOUTS[suffix].format(text).encode(encoding))
    with pytest.raises(InputError, match=r"line \d: .*--encoding"):
        converted(path, tmp_path)
    assert list(converted(path, tmp_path, encoding=encoding)) == [{"text": text}]


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, suffix, encoding):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(("\ufeff" + LAYOUTS[suffix].format("café 語")).encode(encoding))
    assert list(converted(path, tmp_path)) == [{"text": "café 語"}]


@pytest.mark.parametrize("damaged", [b"caf\xc3", b"a\xffb", b"a\xff\xfe b", b"a\x81b"])
def test_a_damaged_byte_is_not_taken_for_a_letter_once_utf8_is_named(tmp_path, damaged):
    path = tmp_path / "a.txt"
    path.write_bytes(b"one\n" + damaged)
    with pytest.raises(InputError, match=r"line 2"):
        samples(path, encoding="utf-8")


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize(
    ("bad", "good", "gap"),
    [
        (b"caf\xe9", "naïve", 0),
        (b"caf\xe9", "日本語", 1000),
        (b"\x93caf\xe9\x94", "naïve", 3),
        (b"\xe6\x97", "日本語 \ufffd\ufffd", 0),
        (b"a\xffb", "plain", 3),
        (b"a\x80b", "plain", 3),
        (b"caf\xc3", "plain", 3),
    ],
)
def test_a_bad_byte_early_in_utf8_is_one_bad_record(tmp_path, suffix, bad, good, gap):
    header, line = ("text\n", "{}\n") if suffix == "csv" else ("", LAYOUTS[suffix])
    texts = ["plain line" * 110] * gap + [good]
    content = header + "".join(map(line.format, ["@", *texts]))
    (path := tmp_path / f"a.{suffix}").write_bytes(content.encode().replace(b"@", bad))
    found, rejected = skipping(path)
    assert [sample["text"] for sample in found] == texts
    assert [line for line, _ in rejected] == [1 + bool(header)]


def test_a_byte_that_the_named_encoding_lacks_is_named_with_its_line(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"\xe9\n\x81\n")
    with pytest.raises(InputError, match=r"line 2: .*not valid in the file's encoding"):
        samples(path, encoding="cp1252")
    with pytest.raises(InputError, match=r"line 1: .*not valid UTF-8"):
        samples(path, encoding="utf-8")


def test_a_byte_order_mark_outranks_the_flag(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("é\nü\n".encode("utf-8-sig"))
    assert samples(path, encoding="cp1252", slice_bytes=4) == [{"text": "é"}, {"text": "ü"}]


def test_a_codec_that_is_not_for_text_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="no encoding"):
        ss.convert(tmp_path / "a.txt", tmp_path / "out", encoding="hex")
