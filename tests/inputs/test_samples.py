"""What a sample_transform is given, and that only the fields that are stored can stop a conversion."""

import copy
import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import fingerprint_of
from tests.inputs.converting import converted, plain

CALLS = [
    {"id": 1, "calls": [{"name": "dim", "arguments": {"level": 3}}], "score": 2**60},
    {"calls": [{"arguments": {"level": 2.5, "room": None}, "name": "heat"}, "none"], "id": "b", "late": [1, 2.0]},
]


def jsonl(folder, records, name="a.jsonl"):
    lines = [line if isinstance(line, bytes) else json.dumps(line).encode() for line in records]
    (folder / name).write_bytes(b"[" + b",\n".join(lines) + b"]" if name.endswith(".json") else b"\n".join(lines))
    return folder / name


def as_text(sample):
    return {"text": json.dumps(sample)}


def only_v(sample):
    return {"v": sample["v"]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_transform_sees_each_record_as_it_was_written(tmp_path, name):
    dataset = converted(jsonl(tmp_path, CALLS, name), tmp_path, sample_transform=as_text)
    assert [sample["text"] for sample in dataset] == list(map(json.dumps, CALLS))


def test_an_absent_key_reads_as_none_and_can_be_removed(tmp_path):
    def first(sample):
        for one in (sample, sample.copy(), sample | {}, copy.deepcopy(sample)):
            assert one["late"] is one["calls"][0]["arguments"]["room"] is one.pop("late") is None
            del one["late"]
            assert list(one) == ["id", "calls", "score"]
        return {**sample}

    transforms = [first, lambda sample: {"late": sample["late"], "has": "late" in sample}]
    dataset = converted(jsonl(tmp_path, CALLS[:1]), tmp_path, sample_transform=transforms)
    assert plain(dataset) == [{"late": None, "has": False}]


def test_a_transform_gets_declared_fields_in_their_types_and_the_rest_as_written(tmp_path):
    path = jsonl(tmp_path, [b'{"m": {"s": 1.10, "f": 1.10}, "n": "3", "l": [1], "j": {"a": 1}}'])
    seen, types = [], {"m.s": "string", "n": "int16", "l": "list<float32>", "j": "json"}
    converted(path, tmp_path, sample_transform=lambda sample: seen.append(sample) or sample, type=types)
    (m, n, values, text) = seen[0].values()
    assert (m, type(m["f"]), m["absent"]) == ({"s": "1.10", "f": 1.1}, float, None)
    assert (n, type(n), values.dtype, text) == (3, np.int16, np.float32, '{"a": 1}')


BAD_VALUES = {
    "appears twice": b'{"a": 1, "a": 2}',
    "too large": b"1e400",
    "half of a": b'"\\ud83d"',
    "digits": b"1" * 5000,
    "nested more than": b"[" * 60 + b"]" * 60,
    "nested more": b"[" * 100_000 + b"]" * 100_000,
    "UTF-8": b'"\xc3\xa9\xc3\xa9\x81"',
    "earlier samples hold": b"true",
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("reason", BAD_VALUES)
def test_only_a_field_that_is_stored_can_stop_json(tmp_path, reason, name):
    path = jsonl(tmp_path, [{"v": 1, "w": 1}, b'{"w": %b, "v": 2}' % BAD_VALUES[reason]], name)
    for options in ({"drop": "w"}, {"sample_transform": only_v}, {"sample_transform": dict, "keep": "v"}):
        assert plain(converted(path, tmp_path, **options)) == [{"v": 1}, {"v": 2}]
    for transform in (None, dict):
        with pytest.raises(ss.InputError, match=f"line 2: .*{reason}"):
            converted(path, tmp_path, sample_transform=transform, encoding="utf-8")


def test_a_transform_can_mend_what_could_not_be_stored(tmp_path):
    def mend(sample):
        sample["m"]["text"] = sample["m"]["text"].encode(errors="replace").decode()
        return sample

    path = jsonl(tmp_path, [{"m": {"text": "a\ud83d"}}])
    assert plain(converted(path, tmp_path, sample_transform=mend)) == [{"m": {"text": "a?"}}]


def test_broken_syntax_is_named_even_after_a_fault_that_does_not_matter(tmp_path):
    with pytest.raises(ss.InputError, match=r"line 1: this is not valid JSON .*column 19"):
        converted(jsonl(tmp_path, [b'{"w": 1e400, "v": oops}']), tmp_path, drop="w")


def test_only_stored_keys_count_towards_their_limit(tmp_path):
    path = jsonl(tmp_path, [{"v": row, "w": {f"{row}-{key}": 1 for key in range(4000)}} for row in range(3)])
    assert len(converted(path, tmp_path, sample_transform=only_v)) == 3
    with pytest.raises(ss.InputError, match=r"line 3: .*--type w=json"):
        converted(path, tmp_path, sample_transform=dict)


def bad_csv(folder):
    (folder / "a.csv").write_text("v,w\n1,5\n2,(7)\n")
    return folder / "a.csv", {}, "line 3: .*(7)"


def bad_npz(folder):
    np.savez(folder / "a.npz", v=[1, 2], w=5)
    return folder / "a.npz", {}, "single value"


def bad_arrow(folder):
    union = pa.UnionArray.from_sparse(pa.array([0, 0], pa.int8()), [pa.array([1, 2])])
    table = pa.table({"v": [1, 2], "w": union})
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write(table)
    return folder / "a.arrow", {}, "row 1: .*union"


def bad_declared(folder):
    pq.write_table(pa.table({"v": [1, 2], "w": ["1", "n/a"]}), folder / "a.parquet")
    return folder / "a.parquet", {"type": "w=int"}, "row 2: .*n/a"


def bad_declared_json(folder):
    return jsonl(folder, [{"v": 1, "w": 1}, {"v": 2, "w": "n/a"}]), {"type": "w=int"}, "line 2: .*n/a"


def forgiving(sample):
    try:
        return {"v": str(sample.get("w"))}
    except Exception:
        return {"v": ""}


@pytest.mark.parametrize("make", [bad_csv, bad_npz, bad_arrow, bad_declared, bad_declared_json])
def test_a_fault_counts_only_if_the_transform_uses_the_field_or_passes_it_on(tmp_path, make):
    path, options, message = make(tmp_path)
    for more in ({"sample_transform": only_v}, {"sample_transform": dict, "drop": "w"}):
        assert plain(converted(path, tmp_path, **options, **more)) == [{"v": 1}, {"v": 2}]
    for transform in (dict, forgiving, lambda sample: {"inside": [{**sample}]}):
        with pytest.raises(ss.InputError, match=message):
            converted(path, tmp_path, sample_transform=transform, **options)


def test_damage_in_a_dropped_column_does_not_reach_a_transform(tmp_path):
    broken = pa.array([b"\xff", b"a"]).view(pa.string())
    pq.write_table(pa.table({"v": [1, 2], "w": broken}), tmp_path / "a.parquet")
    dataset = converted(tmp_path / "a.parquet", tmp_path, sample_transform=only_v, drop="w")
    assert plain(dataset) == [{"v": 1}, {"v": 2}]
    with pytest.raises(ss.InputError, match="damaged"):
        converted(tmp_path / "a.parquet", tmp_path, sample_transform=forgiving, drop="w", on_error="skip")


def test_a_skipped_record_is_saved_as_it_was_before_the_transform(tmp_path):
    def spoil(sample):
        return {"v": 1 / sample["m"].pop("n")}

    path = jsonl(tmp_path, [{"m": {"n": 1}}, {"m": {"n": 0}}])
    done = ss.convert(path, tmp_path / "out", spoil, on_error="skip", workers=0)
    assert json.loads((tmp_path / "out/skipped.jsonl").read_text())["sample"] == {"m": {"n": 0}}
    assert (done.samples, done.skipped) == (1, 1)


@pytest.mark.parametrize("late", [1, 700])
def test_keys_that_are_passed_on_are_stored_as_if_every_record_had_them(tmp_path, late):
    def add(sample):
        sample["turns"][0]["seen"] = True
        return {"first": 0, **sample, "last": 1}

    def fingerprint(otherwise, url):
        extras = [{"b": 1} if row == late else otherwise for row in range(800)]
        path = jsonl(tmp_path, [{"a": "x" * 100, "turns": [{"a": 1, **extra}], **extra} for extra in extras])
        ss.convert(path, url, sample_transform=add, block_size=1024, workers=0)
        return fingerprint_of(url)

    assert fingerprint({}, tmp_path / "absent") == fingerprint({"b": None}, tmp_path / "null")


@pytest.mark.parametrize(
    ("values", "kind"), [([[{"text": "a"}], "b"], "json"), ([{"a": 1}, 1], "json"), ([1, "b"], "string")], ids=str
)
def test_the_advice_on_a_conflict_settles_it(tmp_path, values, kind):
    path = jsonl(tmp_path, [{"messages": [{"content": value} for value in values]}])
    with pytest.raises(ss.InputError, match=f"--type messages.content={kind} "):
        converted(path, tmp_path)
    (sample,) = converted(path, tmp_path, type=f"messages.content={kind}")
    assert [turn["content"] for turn in sample["messages"]] == list(map(json.dumps if kind == "json" else str, values))


def test_json_text_that_a_transform_makes_has_only_its_own_keys(tmp_path):
    values = [{"a": 1}, {"b": 2}]
    path = jsonl(tmp_path, [{"m": value} for value in values])
    dataset = converted(path, tmp_path, sample_transform=lambda sample: {"m": json.loads(sample["m"])}, type="m=json")
    assert [json.loads(sample["m"]) for sample in dataset] == values


def test_objects_with_unlike_keys_give_one_warning_in_the_main_process(tmp_path):
    records = [{"calls": [{"arguments": {f"key{row}": 1}}]} for row in range(30)]
    paths = [jsonl(tmp_path, records[part::3], f"{part}.jsonl") for part in range(3)]
    with pytest.warns(UserWarning, match="30 in all, and about 1 in each.*--type calls.arguments=json") as caught:
        converted(paths, tmp_path, workers=2)
    assert sum("unlike keys" in str(one.message) for one in caught) == 1
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        converted(paths, tmp_path, type="calls.arguments=json")
        converted(paths, tmp_path, sample_transform=as_text)
        converted(tmp_path / "a.parquet", tmp_path)
        converted(jsonl(tmp_path, [{"m": dict.fromkeys("abcdefghijkl"[row:], 1)} for row in range(3)]), tmp_path)
