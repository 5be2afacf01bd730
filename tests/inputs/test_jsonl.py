import json
import math

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import streamshard as ss
from streamshard import InputError
from tests.full import slow
from tests.inputs.converting import converted, lines_of, plain, samples, skipping
from tests.internals.inputs import forbid_the_slow_json_parser, shrink


def write(folder, *lines):
    path = folder / "a.jsonl"
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "values",
    [
        ["2024-01-02", "2024-01-02 03:04:05", None],
        [{"at": ["2024-01-02T03:04:05Z"], "none": None, "empty": []}],
        ["007", "1e5", "null"],
        [2**63, 2**64 + 1, -(10**25) - 1, 1],
        [[2**63 + 1]],
        [{"id": 2**53 + 1}],
        [1e300, math.inf, 0.1],
        [[], [None, 1], None],
    ],
    ids=str,
)
def test_values_are_not_retyped(tmp_path, values):
    path = write(tmp_path, *(json.dumps({"v": value}) for value in values))
    assert samples(path) == [{"v": value} for value in values]


def test_ordinary_lines_never_need_the_python_parser(tmp_path, monkeypatch):
    forbid_the_slow_json_parser(monkeypatch)
    sample = {"day": "2024-01-02", "none": None, "code": "[{" * 600, "pairs": [[1.5, 2]] * 600}
    assert samples(write(tmp_path, json.dumps(sample), "", f" {json.dumps(sample)}\t")) == [sample] * 2


ROWS = st.fixed_dictionaries(
    {},
    optional={
        "number": st.none() | st.integers(-(2**52), 2**52) | st.floats(-1e15, 1e15),
        "text": st.none() | st.text() | st.dates().map(str),
        "lists": st.none() | st.lists(st.none() | st.lists(st.none() | st.integers(-(2**63), 2**63 - 1))),
        "turns": st.lists(st.none() | st.fixed_dictionaries({}, optional={"a": st.booleans(), "b": st.text()})),
    },
)


@slow
@settings(max_examples=40)
@given(rows=st.lists(ROWS, min_size=1, max_size=6), escaped=st.booleans())
def test_lines_are_stored_as_the_same_samples_from_python_are(tmp_path_factory, rows, escaped):
    assume(any(rows))
    folder = tmp_path_factory.mktemp("lines")
    parsed = converted(write(folder, *(json.dumps(row, ensure_ascii=escaped) for row in rows)), folder)
    direct = converted(rows, folder)
    assert (parsed.schema, plain(parsed)) == (direct.schema, plain(direct))


@pytest.mark.parametrize(
    ("bad", "reason", "field"),
    [
        ('{"v": 1', "not valid JSON", None),
        ('{"v": 1}{"v": 2}', "not valid JSON", None),
        ('{"v": 1},', "not valid JSON", None),
        ("null", "not a JSON object", None),
        ('[{"v": 1}]', "Put the list in an object", None),
        ('{"v": 1, "v": 2}', "appears twice", "v"),
        ('{"v": "n/a"}', "earlier samples hold", "v"),
        ('{"v": true}', "earlier samples hold", "v"),
        ('{"v": 1e400}', "too large", None),
        ('{"w": "\\ud83d"}', "half of a character", "w"),
        pytest.param('{"w": 1' + "0" * 5000 + "}", "digits", ..., id="long integer"),
        pytest.param('{"w": ' + "[" * 60 + "]" * 60 + "}", "nested more than", None, id="deep"),
        pytest.param('{"w": ' + "[" * 200_000 + "]" * 200_000 + "}", "nested more than", None, id="very deep"),
    ],
)
def test_a_bad_line_is_named_and_can_be_skipped(tmp_path, bad, reason, field):
    path = write(tmp_path, '{"v": 1}', "", bad, '{"v": 2}')
    with pytest.raises(InputError, match=f"a.jsonl line 3: .*{reason}") as caught:
        samples(path)
    assert field in (..., caught.value.field)
    assert skipping(path) == ([{"v": 1}, {"v": 2}], [(3, bad.encode())])
    lines = lines_of(path)  # A transform is also given a record whose only fault is its type.
    assert [line for line in lines if line != 3] == [1, 4]


def test_objects_that_straddle_lines_are_refused_even_if_the_count_is_right(tmp_path):
    with pytest.raises(InputError, match="line 1"):
        samples(write(tmp_path, '{"v": 1}{"v":', "2}"))


def test_a_long_integer_is_not_rounded_to_join_floats(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*lose digits"):
        samples(write(tmp_path, '{"v": 0.5}', f'{{"v": {2**53 + 1}}}'))


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize("chat", [CHAT, [{"from": "human", "value": "a"}], [{"content": "a}", "role": "user"}]])
@pytest.mark.parametrize(
    ("name", "layout", "count"),
    [
        ("a.jsonl", "{0}\n {0}\n", 2),
        ("a.jsonl", "{0}", 1),
        ("a.jsonl", '{{"messages": {0}}}\n{0}\n', 2),
        ("a.jsonl", "[{0}, {0}]", 2),
        ("a.json", "{0}\n{0}\n", 2),
        ("a.json", "[\n{0},\n{0}\n]", 2),
        ("chats", "{0}\n{0}\n", 2),
    ],
)
def test_a_bare_list_of_turns_is_a_record_with_messages(tmp_path, chat, name, layout, count):
    (tmp_path / name).write_text(layout.format(json.dumps(chat)))
    assert plain(converted(tmp_path / name, tmp_path)) == [{"messages": chat}] * count


def test_bare_lists_of_turns_are_tokenized_as_named_ones_are(tmp_path):
    (template := tmp_path / "t.jinja").write_text("{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}")
    options = {"chat": "messages", "tokenizer": "bytes", "chat_template": template}
    bare = plain(converted(write(tmp_path, *[json.dumps(CHAT)] * 2), tmp_path, **options))
    assert bare == plain(converted(write(tmp_path, *[json.dumps({"messages": CHAT})] * 2), tmp_path, **options))
    assert any(bare[1]["loss_mask"])


def test_the_advice_on_an_array_over_several_lines_works(tmp_path):
    path = write(tmp_path, '[{"v": [1]},', '{"v": [2]}]')
    with pytest.raises(InputError, match="--format json"):
        ss.convert(path, tmp_path / "out", workers=0)
    assert plain(converted(path, tmp_path, format="json")) == [{"v": [1]}, {"v": [2]}]


def test_a_record_with_too_many_values_is_a_bad_record_and_commas_in_text_do_not_count(tmp_path, monkeypatch):
    shrink(monkeypatch, json_record_values=100)
    path = write(tmp_path, json.dumps({"v": [{}] * 60}), json.dumps({"w": "{}," * 200}), "{")
    with pytest.raises(InputError, match="line 1: the record has more than 100 values"):
        samples(path)
    kept, rejected = skipping(path)
    assert (kept, lines_of(path)) == ([{"w": "{}," * 200}], [2])
    assert [line for line, _ in rejected] == [1, 3]


def test_an_unwanted_field_may_hold_anything(tmp_path):
    path = write(tmp_path, '{"v": 1, "junk": 1}', '{"v": 2, "junk": "x"}')
    assert samples(path, drop="junk") == [{"v": 1}, {"v": 2}]


@slow
def test_keys_that_differ_on_every_line_are_refused_before_they_fill_memory(tmp_path):
    path = write(tmp_path, *(json.dumps({"v": row, "counts": {f"word{row}": 1}}) for row in range(30_000)))
    with pytest.raises(InputError, match=r"a.jsonl line \d+: .*--drop") as caught:
        samples(path)
    assert caught.value.field == "counts"
    assert samples(path, keep="v") == [{"v": row} for row in range(30_000)]
