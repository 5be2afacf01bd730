import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from streamshard import InputError, SettingsError
from streamshard.format.values import from_samples
from streamshard.inputs import declared
from streamshard.inputs.files import find
from streamshard.inputs.interface import Slice
from streamshard.inputs.json import reader as jsonl
from streamshard.inputs.options import Options
from tests.full import slow
from tests.inputs.converting import converted, plain
from tests.inputs.reading import chunks_in

SETTLED = [
    ("string", [5, "n/a", 2.5, 1, True, None, ["a"], b"x"], ["5", "n/a", "2.5", "1", "true", None, '["a"]', "x"]),
    ("int", ["12", 3.0, " -007 ", "", "1e3", True, "9007199254740993"], [12, 3, -7, None, 1000, 1, 2**53 + 1]),
    ("uint64", [2**64 - 1, "1"], [2**64 - 1, 1]),
    ("float", [2**53 + 1, 10**30, ".5", "-inf", 0.1, "1e-300"], [2.0**53, 1e30, 0.5, -math.inf, 0.1, 1e-300]),
    ("float32", ["0.5", 3, math.inf], [0.5, 3.0, math.inf]),
    ("float16", ["0.5", 3], [0.5, 3.0]),
    ("bool", ["TRUE", "no", 1, 0.0, False], [True, False, True, False, False]),
    ("bytes", ["é", b"\xff", 5], ["é".encode(), b"\xff", b"5"]),
    ("list<int16>", [["1", "2"], "[3]", [], None, np.array([4.0])], [[1, 2], [3], [], None, [4]]),
    ("list<string>", [[1, None], ["a"]], [["1", None], ["a"]]),
    ("json", [5, {"a": [1, None]}, None, [0.5]], ["5", '{"a": [1, null]}', None, "[0.5]"]),
]
REFUSED = [
    *[("int", value) for value in (2.5, "2.5", "n/a", "0x10", "1_0", 2**63, 1e17, math.nan, "nan", [1], "1e99999999")],
    *[("uint8", value) for value in (256, -1, "256")],
    *[("float", value) for value in ("1,5", "1e400", {"a": 1})],
    ("float32", 1e39),
    ("float16", "70000"),
    ("bool", 2),
    ("bool", "maybe"),
    ("string", b"\xff"),
    ("list<int>", 1),
    ("list<int>", [0.5]),
]


@pytest.mark.parametrize(("name", "values", "expected"), SETTLED, ids=[case[0] for case in SETTLED])
def test_values_and_columns_become_the_same_and_stay_so(name, values, expected):
    types = declared.parse({"v": name})
    once = declared.on_values([{"v": value} for value in values], types)
    table = declared.on_table(from_samples(declared.on_values(once, types)), types)
    assert table["v"].to_pylist() == expected
    assert declared.on_table(table, types).equals(table)
    for row, value in enumerate(values):
        assert declared.on_table(from_samples([{"v": value}]), types).equals(table.slice(row, 1))


@pytest.mark.parametrize(("name", "value"), REFUSED, ids=str)
def test_a_value_that_cannot_be_the_type_is_named(name, value):
    types, rows = declared.parse(f"v={name}"), [{"v": None}, {"v": None}, {"v": value}, {"v": value}]
    for attempt in (lambda: declared.on_values(rows, types), lambda: declared.on_table(from_samples(rows), types)):
        with pytest.raises(InputError, match="--type") as caught:
            attempt()
        assert (caught.value.field, caught.value.row) == ("v", 2)


@pytest.mark.parametrize("given", ["v", "=int", "v=integers", "v=list<>", ["v=int", "v=str"], {"v": None}, 5], ids=str)
def test_a_malformed_declaration_is_refused(given):
    with pytest.raises(SettingsError, match="--type"):
        declared.parse(given)


def test_a_dotted_name_reaches_inside_unless_it_is_a_field(tmp_path):
    rows = [{"a.b": 1, "a": {"b": 2}, "turns": [{"id": 3}, None]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for inputs in (rows, tmp_path / "a.parquet"):
        dataset = converted(inputs, tmp_path, type=["a.b=str", "turns.id=str"])
        assert plain(dataset) == [{"a.b": "1", "a": {"b": 2}, "turns": [{"id": "3"}, None]}]


@slow
@pytest.mark.parametrize("chunk_bytes", [1, 10**6])
@pytest.mark.parametrize("name", ["string", "json"])
@pytest.mark.parametrize("texts", [["1", "2.5", "1.10", "1e3"], ['{"a": 1}', '{"b": 0.50}'], ["[1]", "[2.0]"]], ids=str)
def test_json_keeps_its_spelling_however_it_is_cut(tmp_path, texts, name, chunk_bytes):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"v": {text}{" " * 5000}}}\n' for text in texts))
    (file,), options = find(str(tmp_path / "a.jsonl")), Options(declared.parse({"v": name}), chunk_bytes=chunk_bytes)
    chunks = chunks_in(jsonl.read(Slice.whole(file), options))
    assert [
        text for chunk in chunks for text in declared.on_table(chunk.table, options.types)["v"].to_pylist()
    ] == texts


@slow
@pytest.mark.parametrize("transform", [None, dict])
def test_json_text_is_quoted_once(tmp_path, transform):
    values = ["5", 5, {"a": "b"}, *({f"key {key}": 1} for key in range(10_001))]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"v": value}) for value in values))
    dataset = converted(tmp_path / "a.jsonl", tmp_path, type="v=json", sample_transform=transform)
    assert [json.loads(sample["v"]) for sample in dataset] == values


def test_an_array_keeps_its_shape(tmp_path):
    (sample,) = converted([{"v": np.ones((2, 3))}], tmp_path, type={"v": "list<float32>"})
    assert (sample["v"].dtype, sample["v"].shape) == (np.float32, (2, 3))


def test_a_refused_value_has_its_line_and_can_be_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"v": "1"}\n\n{"v": "n/a"}\n{"v": "3"}')
    with pytest.raises(InputError, match=r"a.jsonl line 3: \"v\" holds 'n/a'"):
        converted(tmp_path / "a.jsonl", tmp_path, type="v=int")
    assert plain(converted(tmp_path / "a.jsonl", tmp_path, type="v=int", on_error="skip")) == [{"v": 1}, {"v": 3}]


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize(
    ("name", "text", "inside"),
    [
        ("a.csv", 't,l,x\n1718000000.25,"[1718000000.25]",0.1\n', []),
        ("a.jsonl", '{"t": T, "l": [T], "m": {"t": T, "x": 0.1}, "x": 0.1}'.replace("T", "1718000000.25"), ["m.t"]),
    ],
    ids=["csv", "jsonl"],
)
def test_batches_have_the_declared_float_and_float32_for_the_rest(tmp_path, name, text, inside, transform):
    (tmp_path / name).write_text(text)
    types = {"t": "float64", "l": "list<float64>", **dict.fromkeys(inside, "float64")}
    others = ["x", "m.x"] if inside else ["x"]
    source = converted(tmp_path / name, tmp_path, type=types, sample_transform=transform)
    (batch,) = ss.Dataset(source.select(*types, *others), batch_size=1)
    assert [batch[field].item() for field in types] == [1718000000.25] * len(types)
    assert {str(batch[field].dtype) for field in others} == {"torch.float32"}
