import gzip

import pytest

import streamshard as ss
from streamshard import InputError, SettingsError
from streamshard.inputs.interface import Options
from tests.inputs.reading import samples

WESTERN = [
    "Größe: 5 m², 20 °C, 3 € für Müßiggänger",
    "“Déjà vu”, dit-il à l\u2019hôtel \u2013 où est l\u2019œuvre ?",
    "¿Qué año? ¡Él! Ação, não, informações",
    "Blåbærsyltetøy på Åland, hääyö",
    "café",
    "el niño",
    "naïve",
    "£5",
]
FOREIGN = [
    ("cp1251", "Привет, как дела?"),
    ("koi8-r", "Привет"),
    ("cp1253", "Καλημέρα"),
    ("cp1250", "Zażółć gęślą jaźń"),
    ("cp1250", "Příliš žluťoučký kůň"),
    ("cp1254", "Güneş doğuyor"),
    ("shift_jis", "テスト"),
    ("shift_jis", "東京都の天気"),
    ("gbk", "北京欢迎你"),
    ("gbk", "中"),
    ("euc_kr", "안녕하세요"),
    ("big5", "中文資料"),
    ("mac_roman", "café crème"),
    ("cp850", "Müller café"),
]
LAYOUTS = {"txt": "{}\n", "csv": 'text\n"{}"\n', "jsonl": '{{"text": "{}"}}\n'}


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_needs_no_flag(tmp_path, suffix, text):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(LAYOUTS[suffix].format(text).encode("cp1252"))
    assert samples(path) == [{"text": text}]


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize(("encoding", "text"), FOREIGN)
def test_other_encodings_are_read_with_the_flag(tmp_path, suffix, encoding, text):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(LAYOUTS[suffix].format(text).encode(encoding))
    assert samples(path, options=Options(encoding=encoding), part_bytes=4) == [{"text": text}]


@pytest.mark.parametrize(
    ("encoding", "text", "workers"),
    [
        ("windows-1252", "café", 2),
        ("windows-1251", "Привет, как дела?", 0),
        ("shift_jis", "東京都の天気", 0),
        ("cp874", "วันนี้อากาศดีมาก เราจะไปเที่ยวทะเลกัน", 0),
        ("utf-16-le", "café", 0),
    ],
)
def test_a_guessed_encoding_is_named_once_in_the_callers_process(tmp_path, encoding, text, workers):
    (tmp_path / "a.txt").write_bytes(("plain line\n" * 1000 + text).encode(encoding))
    (tmp_path / "b.txt").write_bytes(text.encode())
    (tmp_path / "c.txt").write_bytes(text.encode("utf-16"))
    with pytest.warns(UserWarning, match=f"a.txt is read as {encoding}, .*--encoding") as caught:
        ss.convert(tmp_path / "*.txt", tmp_path / "out", workers=workers)
    assert sum("is read as" in str(one.message) for one in caught) == 1
    assert [sample["text"] for sample in ss.open(tmp_path / "out")][-3:] == [text] * 3


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_the_first_text_beyond_ascii_decides_for_the_whole_file(tmp_path, name):
    path, pack = tmp_path / name, gzip.compress if name.endswith("gz") else bytes
    plain, cuts = b"plain line\n" * 2000, {"part_bytes": 8000, "chunk_bytes": 3000}
    path.write_bytes(pack(plain + b"caf\xe9\n"))
    assert samples(path, **cuts)[-1] == {"text": "café"}
    path.write_bytes(pack("é\n".encode() + plain + b"caf\xe9\n"))
    with pytest.raises(InputError, match="line 2002: byte 0xe9"):
        samples(path, **cuts)


@pytest.mark.parametrize("shift", range(3))
def test_utf8_is_recognised_wherever_the_sample_for_the_guess_ends(tmp_path, shift):
    path, text = tmp_path / "a.txt", "é" + "a" * shift + "語" * 3000
    path.write_bytes(text.encode())
    assert samples(path) == [{"text": text}]


@pytest.mark.parametrize("damaged", [b"caf\xc3", b"a\xffb", b"a\xff\xfe b", b"a\x81b"])
def test_a_damaged_byte_is_not_taken_for_a_letter_once_utf8_is_named(tmp_path, damaged):
    path = tmp_path / "a.txt"
    path.write_bytes(b"one\n" + damaged)
    with pytest.raises(InputError, match=r"line 2"):
        samples(path, options=Options(encoding="utf-8"))


@pytest.mark.parametrize("suffix", LAYOUTS)
@pytest.mark.parametrize(
    ("bad", "good", "gap"),
    [
        (b"caf\xe9", "naïve", 0),
        (b"caf\xe9", "日本語", 100_000),
        (b"\x93caf\xe9\x94", "naïve", 3),
        (b"\xe6\x97", "日本語 \ufffd\ufffd", 0),
        (b"a\xffb", "plain", 3),
        (b"a\x80b", "plain", 3),
        (b"caf\xc3", "plain", 3),
    ],
)
def test_a_bad_byte_early_in_utf8_is_one_bad_record(tmp_path, suffix, bad, good, gap):
    header, line = ("text\n", "{}\n") if suffix == "csv" else ("", LAYOUTS[suffix])
    texts = ["plain line"] * gap + [good]
    content = header + "".join(map(line.format, ["@", *texts]))
    (path := tmp_path / f"a.{suffix}").write_bytes(content.encode().replace(b"@", bad))
    rejected = []
    found = samples(path, reject=lambda error, record: rejected.append(error.line))
    assert ([sample["text"] for sample in found], rejected) == (texts, [1 + bool(header)])


@pytest.mark.parametrize(("encoding", "text"), FOREIGN[:-2])
def test_a_few_words_in_another_encoding_are_read_right_or_refused(tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    rejected = []
    found = samples(path, reject=lambda error, record: rejected.append(str(error)))
    assert found == [{"text": text}] or "--encoding" in rejected[0]


def test_a_byte_that_the_named_encoding_lacks_is_named_with_its_line(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"\xe9\n\x81\n")
    with pytest.raises(InputError, match=r"line 2: .*not valid in the file's encoding"):
        samples(path, options=Options(encoding="cp1252"))
    with pytest.raises(InputError, match=r"line 1: .*not valid UTF-8"):
        samples(path, options=Options(encoding="utf-8"))


def test_a_byte_order_mark_outranks_the_flag(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("é\nü\n".encode("utf-8-sig"))
    assert samples(path, options=Options(encoding="cp1252"), part_bytes=4) == [{"text": "é"}, {"text": "ü"}]


def test_a_codec_that_is_not_for_text_is_refused(tmp_path):
    with pytest.raises(SettingsError, match="no encoding"):
        ss.convert(tmp_path / "a.txt", tmp_path / "out", encoding="hex")
