import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from streamshard import InputError, SettingsError
from tests.full import slow
from tests.inputs.converting import converted, plain, samples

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


def in_a_table(path, values):
    """A Parquet file whose one column holds these values. Integers past 64 bits are decimals there."""
    values = [Decimal(value) if isinstance(value, int) and value >= 2**63 else value for value in values]
    pq.write_table(pa.table({"v": values}), path)
    return path


@pytest.mark.parametrize(("name", "values", "expected"), SETTLED, ids=[case[0] for case in SETTLED])
def test_values_and_columns_become_the_same_and_stay_so(tmp_path, name, values, expected):
    types, rows = {"v": name}, [{"v": value} for value in values]
    dataset = converted(rows, tmp_path, type=types)
    stored = plain(dataset)
    assert stored == [{"v": value} for value in expected]
    assert samples(rows, type=types, sample_transform=dict) == stored
    if name != "json":  # which would take the stored text for a value, and quote it
        assert samples(dataset, type=types) == stored
    paths = [in_a_table(tmp_path / f"{row}.parquet", [value]) for row, value in enumerate(values)]
    from_tables = converted(paths, tmp_path, type=types)
    assert (from_tables.schema, plain(from_tables)) == (dataset.schema, stored)


@pytest.mark.parametrize(("name", "value"), REFUSED, ids=str)
def test_a_value_that_cannot_be_the_type_is_named(tmp_path, name, value):
    values = [None, None, value, value]
    # Samples from Python are numbered from 0, and a file's rows from 1.
    for inputs, place in (([{"v": one} for one in values], 2), (in_a_table(tmp_path / "a.parquet", values), 3)):
        with pytest.raises(InputError, match="--type") as caught:
            samples(inputs, type=f"v={name}")
        assert (caught.value.field, caught.value.line) == ("v", place)


@pytest.mark.parametrize("given", ["v", "=int", "v=integers", "v=list<>", ["v=int", "v=str"], {"v": None}, 5], ids=str)
def test_a_malformed_declaration_is_refused(given):
    with pytest.raises(SettingsError, match="--type"):
        samples([{"v": 1}], type=given)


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
    assert samples(tmp_path / "a.jsonl", type={"v": name}, chunk_bytes=chunk_bytes) == [{"v": text} for text in texts]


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
