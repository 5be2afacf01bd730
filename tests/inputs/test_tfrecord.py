import gzip
import json
import random
import struct
import zlib

import pyarrow as pa
import pytest

import streamshard as ss
from tests.full import slow
from tests.inputs.converting import samples
from tests.inputs.messages import checksum, compiled, converted, framed, mutated
from tests.internals.inputs import shrink

SCHEMA = """
syntax = "proto3";
message Root { Features context = 1; Lists lists = 2; }
message Features { map<string, Feature> feature = 1; }
message Lists { map<string, Steps> steps = 1; }
message Steps { repeated Feature feature = 1; }
message Feature { oneof kind { Bytes bytes = 1; Floats float = 2; Integers int = 3; } }
message Bytes { repeated bytes value = 1; }
message Floats { repeated float value = 1; }
message Integers { repeated int64 value = 1; }
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("schema"), SCHEMA)[1]("Root")


@pytest.fixture(scope="module")
def example(root):
    def feature(values):
        return {} if values is None else {type(values[0]).__name__ if values else "int": {"value": values}}

    def make(steps=None, **features):
        record = root(context={})
        for name, values in features.items():
            record.context.feature[name].CopyFrom(type(record.context.feature[name])(**feature(values)))
        for name, values in (steps or {}).items():
            record.lists.steps[name].CopyFrom(type(record.lists.steps[name])(feature=list(map(feature, values))))
        return record.SerializeToString()

    return make


@pytest.mark.parametrize(
    ("name", "count"),
    [("example.tfrecord", 4), ("sequence_example.tfrecord", 4), ("penguins/data_tfrecord-00000-of-00001.gz", 234)],
)
def test_public_files_read_as_the_protobuf_library_reads_them(shared_data, root, tmp_path, name, count):
    def value(feature):
        values = list(getattr(feature, feature.WhichOneof("kind")).value)
        return values[0] if len(values) == 1 else values

    path, expected = shared_data / "formats/tfrecord" / name, []
    data = (gzip.decompress if name.endswith(".gz") else bytes)(path.read_bytes())
    while data:
        (size,) = struct.unpack_from("<Q", data)
        record, data = root.FromString(data[12 : 12 + size]), data[16 + size :]
        steps = {name: list(map(value, steps.feature)) for name, steps in record.lists.steps.items()}
        expected.append({name: value(feature) for name, feature in record.context.feature.items()} | steps)
    assert len(expected) == count
    assert converted(path, tmp_path / "out") == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zlib.compress])
def test_it_is_recognised_by_content_and_a_label_can_be_indexed(example, tmp_path, compress, monkeypatch):
    shrink(monkeypatch, tfrecord_read_bytes=200)
    rows = [{"label": i % 3 - 1, "x": [i / 2, 1.0], "raw": b"\xff" * (i * 9)} for i in range(60)]
    data = framed(example(label=[row["label"]], x=row["x"], raw=[row["raw"]]) for row in rows)
    (tmp_path / "train-00000-of-00001").write_bytes(compress(data))
    assert converted(tmp_path / "train-*", tmp_path / "out", index="label") == rows
    source = ss.open(tmp_path / "out")
    assert len(source.where("label", "==", -1)) == 20
    assert source.schema.field("x").type == pa.list_(pa.float32())
    (tmp_path / "a.tfrecord").write_bytes(compress(data)[:-3])
    with pytest.raises(ss.InputError, match="cut short"):
        converted(tmp_path / "a.tfrecord", tmp_path / "out", on_error="skip")


def test_a_first_length_that_looks_like_gzip_is_not_taken_for_it(example, tmp_path):
    record = next(one for size in range(35_580, 35_615) if len(one := example(a=[bytes(size)])) == 0x8B1F)
    (tmp_path / "a.tfrecord").write_bytes(framed([record]))
    assert len(converted(tmp_path / "a.tfrecord", tmp_path / "out")) == 1


def test_all_files_agree_on_which_features_are_lists(example, tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(framed([example({"s": [[1], [2]], "t": [[1.5]]}, a=[1], b=[1], c=[1])]))
    (tmp_path / "b.tfrecord").write_bytes(framed([example({"s": [], "t": [[1.0, 2.0]]}, a=[1, 2], b=None, c=[]), b""]))
    expected = [
        {"a": [1], "b": 1, "c": [1], "s": [1, 2], "t": [[1.5]]},
        {"a": [1, 2], "b": None, "c": [], "s": [], "t": [[1, 2]]},
        dict.fromkeys("abcst"),
    ]
    assert converted([tmp_path / "a.tfrecord", tmp_path / "b.tfrecord"], tmp_path / "out") == expected
    assert converted(tmp_path / "a.tfrecord", tmp_path / "out", overwrite=False, append=True)[3] == expected[0]


def test_several_values_after_the_survey_are_refused_with_the_type_that_settles_it(example, tmp_path, monkeypatch):
    shrink(monkeypatch, tfrecord_survey_bytes=1)
    (tmp_path / "a.tfrecord").write_bytes(framed([example(a=[1], b=[bytes(40_000)]), example(a=[]), example(a=[1, 2])]))
    with pytest.raises(ss.InputError, match=r"record 3: \"a\" holds several values.*--type 'a=list<int64>'"):
        converted(tmp_path / "a.tfrecord", tmp_path / "out")
    found = converted(tmp_path / "a.tfrecord", tmp_path / "out", type="a=list<int64>", drop="b")
    assert found == [{"a": [1]}, {"a": []}, {"a": [1, 2]}]


def test_integers_widen_to_floats_and_a_conflict_is_named(example, tmp_path):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(framed([example(a=[2**30 + 1]), example(a=[0.5]), example(a=[3]), example(a=[b"x"])]))
    with pytest.raises(ss.InputError, match=r'record 4: "a" holds bytes.*--type'):
        converted(path, tmp_path / "out")
    assert converted(path, tmp_path / "out", on_error="skip") == [{"a": 2**30 + 1}, {"a": 0.5}, {"a": 3}]


def test_a_bad_checksum_or_foreign_record_is_named_or_skipped_and_bad_framing_stops(example, tmp_path):
    path, good = tmp_path / "a.tfrecord", framed([example(a=[1])])
    flipped = good[:-5] + b"\x02" + good[-4:]
    path.write_bytes(good + flipped + framed([b"\x08\x01"]) + good)
    with pytest.raises(ss.InputError, match="record 2: it fails its checksum"):
        converted(path, tmp_path / "out")
    assert converted(path, tmp_path / "out", on_error="skip") == [{"a": 1}] * 2
    second, third = map(json.loads, (tmp_path / "out/skipped.jsonl").read_text().splitlines())
    assert (second["line"], third["line"]) == (2, 3)
    assert "neither an Example" in third["reason"]
    huge = struct.pack("<Q", 2**60)
    for rest, message in ((b"\x01" + good[1:], "its length fails"), (huge + checksum(huge), "it is larger than 256")):
        path.write_bytes(good + rest)
        with pytest.raises(ss.InputError, match=f"record 2: {message}"):
            converted(path, tmp_path / "out", on_error="skip")


@slow
def test_damage_ends_only_in_an_input_error(example, tmp_path):
    pick, path, refused = random.Random(3), tmp_path / "a.tfrecord", 0
    record = example({"s": [[1], [300]]}, a=[-1], b=[0.5], c=[b"xy"])
    for _ in range(300):
        if pick.random() < 0.6:
            path.write_bytes(framed([record] * pick.choice([0, 0, 0, 40]) + [mutated(record, pick)]))
        else:
            path.write_bytes(mutated(pick.choice([bytes, gzip.compress, zlib.compress])(framed([record])), pick))
        try:
            samples(path)
        except ss.InputError as error:
            refused += error.file.endswith("a.tfrecord")
    assert 200 < refused < 300


def test_an_empty_shard_adds_nothing(example, tmp_path):
    for number, records in enumerate([[], [example(a=[1])]]):
        (tmp_path / f"data_tfrecord-0000{number}-of-00002.gz").write_bytes(gzip.compress(framed(records)))
    assert converted(tmp_path, tmp_path / "out") == [{"a": 1}]
