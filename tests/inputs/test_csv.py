import csv
import gzip
import io
import json
import random

import pytest

import streamshard as ss
from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import lines_of, numbered, samples, shard_count, skipping
from tests.internals.inputs import shrink

CLEAN = "id,name,price\n1,Café,12.5\n2,Tea,1234.25\n3,Jam,-0.5\n"
ROWS = [
    {"id": 1, "name": "Café", "price": 12.5},
    {"id": 2, "name": "Tea", "price": 1234.25},
    {"id": 3, "name": "Jam", "price": -0.5},
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def converted(path, out, **options):
    ss.convert(path, out, workers=0, **options)
    return list(ss.open(out))


def column(saved, cells, delimiter=",", after=None, **options):
    """The values that these cells become, in a new dataset or in one that holds the value `after`."""
    path = saved(f"k{delimiter}v\n" + "".join(f'x{delimiter}"{cell}"\n' for cell in cells))
    if after is None:
        return [row["v"] for row in samples(path, **options)]
    out = path.parent / "out"
    ss.convert([{"k": "x", "v": after}], out, workers=0, overwrite=True)
    return [row["v"] for row in converted(path, out, append=True, **options)[1:]]


@pytest.mark.parametrize(
    ("name", "count", "types"),
    [
        ("corpora/banking77-train.csv", 10_003, {}),
        ("formats/tsv/unemployment.tsv", 3218, {"id": int, "rate": float}),
        ("formats/csv/comma_in_quotes.csv", 1, {}),
        ("formats/csv/empty_crlf.csv", 2, dict.fromkeys("abc", lambda cell: int(cell) if cell else None)),
        ("formats/csv/newlines_crlf.csv", 3, {"b": int, "c": int}),
        ("formats/csv/simple_crlf.csv", 1, dict.fromkeys("abc", int)),
        ("formats/csv/escaped_quotes.csv", 2, {"a": int}),
        ("formats/csv/utf8.csv", 2, {"a": int, "b": int}),
    ],
)
def test_real_files_give_what_an_independent_reader_does(shared_data, tmp_path, name, count, types):
    path = shared_data / name
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    if "/csv/" in name:
        assert rows == json.loads(path.with_suffix(".expected.json").read_text("utf-8"))
    expected = [{key: types.get(key, str)(cell) for key, cell in row.items()} for row in rows]
    assert len(expected) == count
    assert converted(path, tmp_path / "out") == expected
    assert samples(path, slice_bytes=100_000) == expected


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.rstrip(),
        CLEAN + ",,\n\n\x1a",
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\n", "\n  \n", "\n,,\n", ",\n")),
        *(CLEAN.replace(",", delimiter) for delimiter in ("\t", ";", "|", ", ")),
        CLEAN.replace(",", ", ").replace("Tea", '"Tea"'),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
        CLEAN.replace("id,name", " id , name "),
        CLEAN.replace("1234.25", '"1,234.25"').replace("-", "\u2212"),
        SEMICOLONS,
        SEMICOLONS.replace("1234", "1.234"),
        SEMICOLONS.replace("1234", "1\xa0234"),
        "sep=;\r\n" + SEMICOLONS,
        "Prices, May 2024\n" + SEMICOLONS,
        *(top + CLEAN for top in ("\n\n", "Prices\n", "Prices,,\n,,\n", "# a\n# b\n", "By,Ann\nOn,2024\n\n")),
    ],
    ids=lambda content: ascii(content[:24]),
)
def test_files_as_people_save_them_give_the_same_rows(saved, content):
    assert repr(samples(saved(content))) == repr(ROWS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,,a,a_2\n1,,3,4\n", [{"a": 1, "column_2": None, "a_3": 3, "a_2": 4}]),
        (",text\n0,hi\n1,ho\n", [{"column_1": 0, "text": "hi"}, {"column_1": 1, "text": "ho"}]),
        ("land,2019,2020\nx,1,2\n", [{"land": "x", "2019": 1, "2020": 2}]),
        ("text\na;b\nc;d\n", [{"text": "a;b"}, {"text": "c;d"}]),
        ('a,b\n5" disk, x \n', [{"a": '5" disk', "b": " x "}]),
        ("a,b\n,x\ny,\n", [{"a": "", "b": "x"}, {"a": "y", "b": ""}]),
        ('a\tb\n"Hi" she said\t"x\nno\ty"\n', [{"a": '"Hi" she said', "b": '"x'}, {"a": "no", "b": 'y"'}]),
        ('a\tb\n"x\n""y"""\tz\n', [{"a": 'x\n"y"', "b": "z"}]),
        ("a\tb\nx, y\tz\n", [{"a": "x, y", "b": "z"}]),
        (
            "word,n\nthe,9\nof,7\ntotal,2\n",
            [{"word": "the", "n": 9}, {"word": "of", "n": 7}, {"word": "total", "n": 2}],
        ),
        ("a,b\n", []),
        ("", []),
    ],
)
def test_unusual_tables(saved, content, expected):
    assert samples(saved(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,a\n2,b\n", "line 1: .*--no-header"),
        ("Report,,\na,b,c\nx,y,z\n", "line 1: .*title.*--skip-lines"),
        ("Group,\na,b\nx,y\n", "line 1: .*title.*--skip-lines"),
        ("```csv\na,b\n1,2\n```\n", "line 1: .*code fence"),
        ("Report\n\ntext\nhi\nho\n", "line 1: .*title.*--skip-lines"),
        ("text\nhello, you\nbye, now\n", "line 2: the row has 2 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: the row has 3 cells"),
        ("a,b\nkg,cm\n1,2\n3,4\n", "line 2: .*units"),
        ("a,b,c\n,,$\n1,x,2\n3,y,4\n", "line 2: .*units"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "line 4: .*total"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3: .*repeats the header"),
        ("a,b,\n1,2,\n" + "1,2,\n" * 300 + "1,2,3\n", "line 303: .*beyond"),
        ('a,"b\n1,2\n', "line 1: a quote"),
    ],
    ids=lambda value: value[:20],
)
def test_a_doubtful_table_gets_its_line_and_cause(saved, content, message):
    with pytest.raises(InputError, match=message):
        samples(saved(content))


def test_flags_settle_the_layout(saved, tmp_path):
    path = saved("it's \"odd\nnote\n1:2,5\n3:4,5\n")
    found = converted(path, tmp_path / "out", skip_lines=2, no_header=True, delimiter=":", decimal=",")
    assert found == [{"column_1": 1, "column_2": 2.5}, {"column_1": 3, "column_2": 4.5}]


def test_a_table_is_recognised_by_its_content(saved):
    assert samples(saved(CLEAN, "part-0")) == samples(saved(CLEAN.replace(",", "\t"), "part-1")) == ROWS


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["+15551234567", "+15557654321"],
        ["+44", "+1"],
        ["12345678901234567890", "1"],
        ["9223372036854775808"],
        ["9007199254740993", "0.5"],
        ["1e5", "23e4", "12"],
        ["1.5e999"],
        ["2024-01-02"],
        ["01.02.2024"],
        ["0x1F", "1_000"],
        ["NA"],
        ["Nan", "Inf"],
        ["true", "maybe"],
    ],
    ids=str,
)
def test_text_is_not_retyped(saved, cells):
    assert column(saved, cells) == cells


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([".097", "1", ""], [0.097, 1.0, None]),
        ([" 5 ", "NA", "-3", "+2"], [5, None, -3, 2]),
        (["9223372036854775807"], [2**63 - 1]),
        (["1e-05", "1e5", "1.000000000000000056e-01"], [1e-5, 1e5, 0.1]),
        (["1.5", "NaN", "-inf"], [1.5, float("nan"), float("-inf")]),
        (["TRUE", "false", ""], [True, False, None]),
        (["1.234"], [1.234]),
    ],
    ids=str,
)
def test_numbers_and_booleans(saved, cells, values):
    assert repr(column(saved, cells)) == repr(values)


@pytest.mark.parametrize(
    ("cell", "delimiter", "point", "comma"),
    [("1.234", ";", 1.234, 1234), ("1,234", ";", 1234, 1.234), ("1,234", ",", 1234, 1.234)],
)
def test_an_ambiguous_number_asks_for_the_decimal_mark(saved, cell, delimiter, point, comma):
    with pytest.raises(InputError, match=f'line 3: "v" holds .{cell}.*--decimal'):
        column(saved, ["7", cell], delimiter)
    assert column(saved, [cell], delimiter, decimal=".") == [point]
    assert column(saved, [cell], delimiter, decimal=",") == [comma]
    assert column(saved, [cell], delimiter, type="v=string") == [cell]


@pytest.mark.parametrize("cell", ["abc", "007", "1e5", "12345678901234567890", "1,5"])
def test_text_among_earlier_numbers_names_line_field_and_flag(saved, cell):
    with pytest.raises(InputError, match=r"a\.csv line 3: .*--type v=string") as caught:
        column(saved, ["1", cell], after=0)
    assert caught.value.field == "v"
    assert column(saved, ["1", cell], after="text") == ["1", cell]


@pytest.mark.parametrize("cell", ["#DIV/0!", "(2.5)", "2.5-", "\uff12.\uff15"])
def test_a_spoilt_number_does_not_turn_its_column_into_text(saved, cell):
    with pytest.raises(InputError, match=r"line 3: .*--type v=string"):
        column(saved, ["1.5", cell])


def test_a_declared_number_is_read_with_the_file_s_decimal_mark(saved):
    assert column(saved, ["1.234,5", ""], ";", type="v=float32") == [1234.5, None]
    with pytest.raises(InputError, match="line 4: \"v\" holds 'x'"):
        column(saved, ["1.234,5", "", "x"], ";", type="v=float32")


def test_declared_types_are_stored(saved, tmp_path):
    path = saved("id;zip;price\n1;007;1.234,5\n;008;2\n")
    found = converted(path, tmp_path / "out", type=["id=string", "zip=int", "price=float32"])
    assert found == [{"id": "1", "zip": 7, "price": 1234.5}, {"id": "", "zip": 8, "price": 2.0}]


def test_the_field_to_tokenize_is_text(saved, tmp_path):
    (sample,) = converted(saved("a,b\n12,3\n"), tmp_path / "out", text="a", tokenizer="bytes")
    assert (sample["a"], sample["b"], sample["tokens"].tolist()) == ("12", 3, [49, 50])


def test_later_parts_keep_to_the_types_at_the_top(saved):
    path = saved("a,b\n007,1\n" + "12,1\n" * 3000 + "12,x\n")
    found, rejected = skipping(path, slice_bytes=5000, chunk_bytes=5000)
    assert (found, rejected) == ([{"a": "007", "b": 1}] + [{"a": "12", "b": 1}] * 3000, [(3003, b"12,x")])


def test_bad_rows_are_skipped_with_their_lines_and_take_no_good_row_along(saved):
    path = saved(b'a,b\n1,"x\r\ny"\n2\n3,"open\n4,"ok"\n5,x,y\n6,\0\n7,ok\n8,"end\n9,ok\n')
    bad = [(4, b"2"), (5, b'3,"open'), (7, b"5,x,y"), (8, b"6,\0"), (10, b'8,"end')]
    for size in (1, 7, 1000):
        kept, rejected = skipping(path, slice_bytes=size)
        assert ([row["a"] for row in kept], rejected) == ([1, 4, 7, 9], bad)
        assert lines_of(path, slice_bytes=size) == [2, 6, 9, 11]


def test_many_stray_quotes_are_each_one_bad_row(saved):
    kept, rejected = skipping(saved("id,n\n1,2\n" + 'a","b\n' * 20_000 + "3,4\n"), skip_lines=0)
    assert (kept, len(rejected)) == ([{"id": 1, "n": 2}, {"id": 3, "n": 4}], 20_000)
    assert (rejected[0][0], rejected[-1][0]) == (3, 20_002)


def test_a_long_cell_is_kept_whole(saved):
    text = "word\n" * 100_000
    assert samples(saved(f'id,text\n1,"{text}"\n'), chunk_bytes=50_000) == [{"id": 1, "text": text}]


def test_an_endless_row_is_refused(saved, monkeypatch):
    shrink(monkeypatch, csv_row_bytes=5000)
    with pytest.raises(InputError, match="line 6: the row is longer"):
        samples(saved("a,b\n" + "1,2\n" * 4 + '3,"' + "x\n" * 9000), chunk_bytes=1000)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=slow) for seed in range(3, 12))])
def test_any_text_survives_any_cut_into_parts_and_chunks(saved, seed):
    draw, delimiter = random.Random(seed), ",;\t"[seed % 3]
    atoms = ["a", "é", '"', ",", ";", "\t", "\n", "\r\n", "\r", " ", "\ufeff"]
    rows = [{name: "".join(draw.choices(atoms, k=draw.randrange(6))) + "x" for name in "abc"} for _ in range(400)]
    writer = csv.DictWriter(text := io.StringIO(), "abc", delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    path, types = saved(text.getvalue()), dict.fromkeys("abc", "string")
    whole = numbered(path, type=types)
    assert [row for _, row in whole] == rows
    assert numbered(path, type=types, slice_bytes=draw.randrange(1500, 3000), chunk_bytes=301) == whole
    assert shard_count(path, type=types, slice_bytes=1500) > 2


@slow
@pytest.mark.parametrize("delimiter", [",", ", "])
def test_stray_quotes_give_the_same_rows_and_bad_rows_wherever_the_file_is_cut(saved, delimiter):
    draw = random.Random(0)
    atoms = ['"', '"a"', '""', ",", ",", "\n", "\n", "\r\n", "\r", "a", " ", '"a\nb",']
    options = {"type": ["a=string", "b=string"], "skip_lines": 0, "quote": '"'}
    top = f"a{delimiter}b\n" + f'x{delimiter}"y"\n' * 3
    for _ in range(50):
        path = saved(top + "".join(draw.choices(atoms, k=draw.randint(1, 120))))
        assert skipping(path, slice_bytes=draw.randint(1, 20), **options) == skipping(path, **options), (
            path.read_bytes()
        )


@slow
def test_fuzzed_files_end_only_in_input_errors(saved):
    draw, outcomes = random.Random(0), set()
    atoms = [
        *(bytes([code]) for code in b',,;\t""\n\n\r 019.-+e\0\xff\xe9'),
        b"\xef\xbb\xbf",
        b"sep=;\n",
        b"9" * 19,
        b"nan",
    ]
    for _ in range(500):
        data = bytearray(draw.choice([CLEAN, SEMICOLONS, CLEAN.replace(",", "\t"), ""]).encode())
        for _ in range(draw.randrange(1, 12)):
            start = draw.randrange(len(data) + 1)
            data[start : start + draw.randrange(4)] = draw.choice(atoms)
        options = {"no_header": draw.random() >= 0.8, "decimal": draw.choice([None, None, ".", ","])}
        try:
            outcomes.add(bool(skipping(saved(bytes(data)), slice_bytes=draw.choice([20, 999]), **options)[0]))
        except InputError as error:
            outcomes.add(False if "were skipped" in str(error) else error.file.rpartition("/")[2])
    assert outcomes == {True, False, "a.csv"}
