import gzip
import json

import pytest

from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import converted, damaged, lines_of, plain, samples, shard_count, skipping
from tests.internals.inputs import forbid_the_slow_json_parser, read_text_in_pieces, shrink

TEXTS = ['a "}" b', "\\", '\\\\",{[', "é\n]", ""]
ROWS = [{"text": text, "turns": [{"n": [row, 1]}] * row} for row, text in enumerate(TEXTS)]
INDENTED = [json.dumps(row, indent=1, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "array": (json.dumps(ROWS), None),
    "indented array": (json.dumps(ROWS, indent=2), None),
    "CRLF and a mark": ("\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n") + "\r\n\r\n", None),
    "indented objects": ("\n".join(INDENTED), None),
    "objects on one line": ("".join(map(json.dumps, ROWS)), None),
    "lines": ("\n".join(map(json.dumps, ROWS)), None),
    "wrapped": (json.dumps({"info": {"data": [{}]}, "a": "data", "data": ROWS, "z": [{"b": 1}]}), "data"),
    "wrapped twice": (json.dumps({"a": [{"b": [1]}], "c": {"a.b": [], "b": ROWS}}, indent=1), "c.b"),
    "pages": ("\n".join(json.dumps({"a.b": page}) for page in (ROWS[:2], [], ROWS[2:])), "a.b"),
}


def write(folder, text, name="a.json"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.fixture(params=[1, 7, 10**6])
def pieces_of_any_size(request, monkeypatch):
    read_text_in_pieces(monkeypatch, request.param)


@pytest.mark.parametrize(("text", "records"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, pieces_of_any_size, text, records):
    assert samples(write(tmp_path, text), records=records) == ROWS


def test_each_record_has_the_line_on_which_it_begins(tmp_path, pieces_of_any_size):
    text = "\n[\n" + ",\n\n".join(INDENTED) + "]"
    expected = [text[: text.index(record)].count("\n") + 1 for record in INDENTED]
    assert lines_of(write(tmp_path, text)) == expected


def test_an_indented_array_never_needs_the_python_parser(tmp_path, monkeypatch):
    forbid_the_slow_json_parser(monkeypatch)
    assert samples(write(tmp_path, json.dumps(ROWS * 500, indent=2))) == ROWS * 500


@pytest.mark.parametrize("name", ["a.json.gz", "a.jsonl", "a"])
def test_an_array_is_recognised_under_any_name(tmp_path, name):
    data = json.dumps(ROWS, indent=2).encode("utf-16")
    assert plain(converted(write(tmp_path, gzip.compress(data), name), tmp_path)) == ROWS


def test_lines_in_a_json_file_are_read_in_parallel(tmp_path):
    assert shard_count(write(tmp_path, LAYOUTS["lines"][0]), slice_bytes=50) > 1


@pytest.mark.parametrize(
    ("bad", "line", "reason"),
    [
        (b'{\n"v": 1,\n"w": oops}', 5, "not valid JSON"),
        (b'{"v": "n/a"}', 3, "--type v"),
        (b'"text"', 3, "not a JSON object"),
        (b'{"v": 1} {"v": 1}', 3, "not valid JSON"),
        (b"", 3, "comma"),
        (b'{"v": 1,\n"w": "\xc3\xa9\xc3\xa9\x81"}', 4, "UTF-8"),
        pytest.param(b'{"v": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 3, "nested more than", id="deep"),
    ],
)
def test_a_bad_record_is_named_and_can_be_skipped(tmp_path, bad, line, reason):
    path = write(tmp_path, b'[\n{"v": 1},\n' + bad + b',\n{"v": 2}\n]')
    with pytest.raises(InputError, match=f"a.json line {line}: .*{reason}"):
        samples(path, encoding="utf-8")
    assert skipping(path, encoding="utf-8") == ([{"v": 1}, {"v": 2}], [(line, bad)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"v": 1}, {"v": 2}, {"v": "x"}]', "line 1, record 3: "),
        ('[\n{"v": 1},\n{"v": 2}', "line 3: .*cut short"),
        ('[\n{"v": 1},\n', "line 3: .*cut short"),
        ('[\n{"v": 1},\n{\n"v": "a},\n{"v": 2}\n]\n', "line 4: .*not valid JSON"),
        ('[{"v": 1}]\n[{"v": 2}]', "line 2: more follows"),
        ('{\n"v": 1}\n}', "line 3: .*closes nothing"),
        ('// exported\n[\n{"v": 1}\n]', "line 1: .*no comments"),
        ('```json\n[{"v": 1}]\n```', "line 1: .*Markdown"),
        ('[\n{"v": 1,}\n]', "line 2: .*comma that nothing follows"),
        ("[{'v': 1}]", "json.dumps"),
        ('{"n": 2, "data": [{"v": 1}]}', "--records data"),
        ('{\n"a": {"ids": [1], "b": [\n{"v": 1}\n]}, "n": 1}', "--records a.b"),
        ('{"a": [1, 2], "b": [3, 4]}', "single object"),
        ('{"a": {"0": 1, "1": 2}}', "single object"),
    ],
)
def test_what_would_lose_samples_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        samples(write(tmp_path, text))


def test_a_single_object_can_be_one_sample(tmp_path):
    assert samples(write(tmp_path, '{"v": 1, "w": [2]}')) == [{"v": 1, "w": [2]}]
    assert plain(converted(write(tmp_path, INDENTED[2]), tmp_path, records=".")) == [ROWS[2]]


def test_a_misspelt_records_field_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'no array "date".*It has: data'):
        converted(write(tmp_path, json.dumps({"data": ROWS})), tmp_path, records="date")


def test_a_large_wrapper_is_refused_before_it_fills_memory(tmp_path, monkeypatch):
    shrink(monkeypatch, json_record_bytes=10_000)
    path = write(tmp_path, json.dumps({"data": ROWS * 200}, indent=1))
    with pytest.raises(InputError, match=r"longer than.*--records data"):
        samples(path, chunk_bytes=4096)
    assert samples(path, chunk_bytes=4096, records="data") == ROWS * 200


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@slow
@pytest.mark.parametrize("layout", ["indented array", "indented objects", "lines", "wrapped twice"])
def test_damage_is_refused_or_read_as_python_reads_it(tmp_path, layout):
    (text, records), refused = LAYOUTS[layout], 0
    for data in damaged(text.encode(), 150, b'{}[],:"\\ \n1e'):
        try:
            found = samples(write(tmp_path, data), records=records)
        except InputError:
            refused += 1
        else:
            assert layout != "indented array" or without_nulls(found) == without_nulls(json.loads(data or "[]"))
    assert 0 < refused < 150


@pytest.mark.parametrize(
    ("name", "count"), [("corpora/taskmaster.json", 500), ("formats/json/nlupp-hotels-fold0.json", 47)]
)
def test_public_files_read_as_python_reads_them(shared_data, tmp_path, name, count):
    dataset = converted(shared_data / name, tmp_path)
    assert len(dataset) == count
    assert without_nulls(plain(dataset)) == without_nulls(json.loads((shared_data / name).read_bytes()))


@pytest.mark.parametrize("piece_bytes", [7, 10**6])
def test_an_object_with_several_arrays_lists_them_with_their_sizes(tmp_path, monkeypatch, piece_bytes):
    shrink(monkeypatch, json_survey_read_bytes=piece_bytes)
    coco = {"info": {"by": [1]}, "licenses": ROWS[:1], "images": ROWS, "more": {"annotations": ROWS * 3}}
    listed = r'"licenses" \(1 item\), "images" \(5 items\), "more.annotations" \(15 items\)\. .*--records NAME'
    with pytest.raises(InputError, match=listed):
        samples(write(tmp_path, json.dumps(coco)))
