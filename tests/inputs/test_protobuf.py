import gzip
import json
import random
import struct
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2

import streamshard as ss
from streamshard import SettingsError
from tests.full import slow
from tests.inputs.converting import samples
from tests.inputs.messages import as_dict, compiled, converted, delimited, framed, mutated, plain, varint
from tests.internals.inputs import cutting

NUMBERS = "double float int32 int64 uint32 uint64 sint32 sint64 fixed32 fixed64 sfixed32 sfixed64 bool"
NUMBER_FIELDS = " ".join(
    f"{kind} a_{kind} = {20 + i}; repeated {kind} many_{kind} = {4000 + i};" for i, kind in enumerate(NUMBERS.split())
)
SCHEMA = f"""
syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
message Root {{ string title = 1; repeated Item items = 2; repeated Root shelves = 3; }}
enum Colour {{ NONE = 0; RED = 1; }}
message Tree {{ int32 value = 1; repeated Tree children = 2; Tree next = 3; }}
message Item {{
  string name = 1; bytes raw = 2; optional int32 stock = 3; Colour colour = 4;
  oneof price {{ int64 cents = 5; string note = 6; Tree offer = 7; }}
  map<string, int32> counts = 8; map<int32, Tree> trees = 9; repeated string tags = 10;
  Tree tree = 11; google.protobuf.Timestamp at = 12; repeated float loose = 13 [packed = false];
  {NUMBER_FIELDS}
}}
message Other {{ string name = 99; message Tree {{ int32 a = 1; }} }}
message Pair {{ bytes a = 1; int32 b = 2; }}
message Wrong {{ float name = 1; }}
"""


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("schema"), SCHEMA)


def made_up(schema, count, seed=0):
    pick = random.Random(seed)

    def number(kind):
        if kind in ("double", "float", "bool"):
            return pick.random() < 0.5 if kind == "bool" else pick.gauss(0, 9)
        bits, signed = int(kind[-2:]), kind[0] in "is"
        return pick.choice([0, 2**bits - 1, pick.getrandbits(bits)]) - signed * 2 ** (bits - 1)

    def tree(depth):
        deeper = {"children": [tree(depth - 1) for _ in range(pick.randrange(3))]} if depth else {}
        return {"value": pick.randrange(-5, 5), **deeper}

    def item():
        values = {
            "raw": pick.randbytes(3),
            "stock": pick.randrange(2),
            "colour": pick.randrange(4),
            **pick.choice([{"cents": 0}, {"note": "é"}, {"offer": tree(1)}]),
            "counts": {pick.choice(["", "a", "b"]): pick.randrange(2) for _ in range(2)},
            "trees": {pick.randrange(2): schema[1]("shop.Tree")(**tree(0))},
            "tags": ["", "x"],
            "tree": tree(2),
            "at": {"seconds": 5},
            "loose": [0.5, 2],
            **{f"a_{kind}": number(kind) for kind in NUMBERS.split()},
            **{f"many_{kind}": [number(kind) for _ in range(3)] for kind in NUMBERS.split()},
        }
        some = {name: value for name, value in values.items() if pick.random() < 0.5}
        return schema[1]("shop.Item")(name=f"n{pick.random()}", **some)

    return [item() for _ in range(count)]


def serialized(messages):
    return [message.SerializeToString() for message in messages]


def as_root(messages):
    return b"".join(b"\x12" + varint(len(message)) + message for message in messages)


def test_every_type_reads_as_the_library_reads_it_and_keeps_its_width(schema, tmp_path):
    items = made_up(schema, 150)
    (tmp_path / "any.jsonl").write_bytes(b"\x0a\x01t" + as_root(serialized(items)))
    found = converted(tmp_path / "any.jsonl", tmp_path / "out", proto=schema[0], message="Root", records="items")
    assert found == list(map(as_dict, items))
    types = ss.open(tmp_path / "out").schema
    expected = {"a_float": pa.float32(), "a_sint32": pa.int32(), "a_fixed64": pa.uint64(), "colour": pa.int32()}
    assert {name: types.field(name).type for name in expected} == expected
    assert types.field("many_float").type == pa.list_(pa.float32())


def test_messages_written_end_to_end_merge_as_in_the_library(schema, tmp_path):
    parts = serialized(made_up(schema, 180))
    unpacked = varint(4001 << 3 | 5) + struct.pack("<f", 7)
    unknown = varint(90 << 3 | 3) + b"\x08\x01" + varint(90 << 3 | 4) + varint(91 << 3) + b"\x05"
    merged = [parts[i] + unpacked + parts[i + 1] + unknown * (i % 2) + parts[i + 2] for i in range(0, 180, 3)]
    (tmp_path / "a").write_bytes(delimited(merged))
    expected = [as_dict(schema[1]("shop.Item").FromString(one)) for one in merged]
    assert converted(tmp_path / "a", tmp_path / "out", proto=schema[0], message="shop.Item") == expected


def test_each_framing_is_recognised_and_a_dotted_name_reaches_nested_records(schema, tmp_path):
    items = made_up(schema, 4)
    data, root = serialized(items), schema[1]("shop.Root")
    shelves = root(items=items[:1], shelves=[root(items=items[:3]), root(), root(items=items[3:])])
    cases = [
        (data, {"message": "Item"}),
        ([gzip.compress(delimited(data[:2])), b"", delimited(data[2:])], {"message": "Item"}),
        ([delimited([as_root(data[:1]), as_root(data[1:])])], {"message": "Root", "records": "items"}),
        (serialized([shelves]), {"message": "Root", "records": "shelves.items"}),
        ([framed(data)], {"message": "Item"}),
        ([pa.compress(delimited(data), "zstd", asbytes=True)], {"message": "Item"}),
    ]
    for case, (files, options) in enumerate(cases):
        for number, content in enumerate(files):
            (tmp_path / f"{case}-{number}.bin").write_bytes(content)
        found = converted(tmp_path / f"{case}-*", tmp_path / "out", proto=schema[0], **options)
        assert found == list(map(as_dict, items)), options


def test_a_file_that_reads_both_ways_needs_the_flag(schema, tmp_path):
    (tmp_path / "a").write_bytes(b"\x0a\x09" + b"\x00" * 7 + b"\x10\x07")
    options = {"proto": schema[0], "message": "Pair"}
    assert converted(tmp_path / "a", tmp_path / "out", **options) == [{"a": b"\x00" * 7 + b"\x10\x07", "b": 0}]
    (tmp_path / "a").write_bytes(b"\x0a\x0a\x08abcdefgh\x00")
    with pytest.raises(ss.InputError, match=r"both as one message and as a stream.*--format protobuf-delimited"):
        converted(tmp_path / "a", tmp_path / "out", **options)
    assert converted(tmp_path / "a", tmp_path / "out", format="protobuf", **options)[0]["a"] == b"\x08abcdefgh\x00"
    found = converted(tmp_path / "a", tmp_path / "out", format="protobuf-delimited", **options)
    assert [sample["a"] for sample in found] == [b"abcdefgh", b""]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"message": "Other"}, ss.InputError, "none of its field numbers is in the schema of shop.Other"),
        ({"message": "Wrong"}, ss.InputError, r'"name" \(field 1 of Wrong\) holds text'),
        ({"message": "Item", "format": "protobuf"}, ss.InputError, "--format"),
        ({"message": "Tree"}, SettingsError, "2 messages.*shop.Other.Tree, shop.Tree"),
        ({}, SettingsError, "Give --message one of: shop.Item"),
        ({"message": "Root", "records": "title"}, SettingsError, "It has: items, shelves"),
        ({"message": "Item", "records": "tree"}, SettingsError, "not a repeated field"),
        ({"proto": None}, SettingsError, "Pass --proto"),
        ({"proto": None, "message": "Item"}, SettingsError, "Add --proto"),
        ({"proto": "missing.proto"}, SettingsError, "missing.proto: no file"),
    ],
)
def test_a_wrong_schema_or_flag_is_named(schema, tmp_path, options, error, message):
    (tmp_path / "a.pb").write_bytes(delimited([b"\x0a\x03abc"] * 3))
    with pytest.raises(error, match=message):
        converted(tmp_path / "a.pb", tmp_path / "out", **{"proto": schema[0], **options})


def test_a_bad_record_is_named_or_skipped_and_a_cut_file_always_stops(schema, tmp_path):
    items = made_up(schema, 100)
    data = serialized(items)
    options = {"proto": schema[0], "message": "Root", "records": "items"}
    (tmp_path / "a").write_bytes(as_root([*data[:70], b"\x0a\x01\xff", *data[70:]]))
    with pytest.raises(ss.InputError, match=r'a record 71: "name" is a string'):
        converted(tmp_path / "a", tmp_path / "out", **options)
    assert converted(tmp_path / "a", tmp_path / "out", on_error="skip", **options) == list(map(as_dict, items))
    assert json.loads((tmp_path / "out/skipped.jsonl").read_text())["record_base64"] == "CgH/"
    for content, message in ((as_root(data * 2)[:-1], "cut short"), (b"\x12" + varint(2**40), "larger than 256 MiB")):
        (tmp_path / "a").write_bytes(gzip.compress(content))
        with pytest.raises(ss.InputError, match=message):
            converted(tmp_path / "a", tmp_path / "out", on_error="skip", format="protobuf", **options)


def test_a_recursive_type_goes_as_deep_as_the_data_up_to_the_limit(schema, tmp_path):
    def chain(depth):
        return b"\x08\x01" + (b"\x1a" + delimited([chain(depth - 1)]) if depth else b"")

    options = {"proto": schema[0], "message": "shop.Tree"}
    for depth in (0, 30):
        (tmp_path / f"a{depth}").write_bytes(chain(depth))
    expected = [as_dict(schema[1]("shop.Tree").FromString(chain(depth))) for depth in (0, 30)]
    assert converted(tmp_path / "a*", tmp_path / "out", **options) == expected
    (tmp_path / "b").write_bytes(chain(200))
    with pytest.raises(ss.InputError, match="nested more than 48"):
        converted(tmp_path / "b", tmp_path / "out", **options)


def test_proto2_groups_extensions_and_imports_compile_from_a_remote_schema(tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory:/{tmp_path}"
    memory.pipe(f"{root}/lib/unit.proto", b'syntax = "proto2"; message Unit { optional int32 n = 1 [default = 9]; }')
    memory.pipe(
        f"{root}/app/main.proto",
        b'syntax = "proto2"; import "lib/unit.proto"; extend Row { optional int32 more = 9; } message Row {'
        b"repeated group Leg = 1 { required int32 id = 2; } optional Unit unit = 3; extensions 9; }",
    )
    (tmp_path / "a").write_bytes(b"\x0b\x10\x04\x0c\x0b\x10\x05\x0c\x1a\x00\x48\x06")
    found = converted(tmp_path / "a", tmp_path / "out", proto=f"{root}/app/main.proto", message="Row")
    assert found == [{"leg": [{"id": 4}, {"id": 5}], "unit": {"n": None}, "more": 6}]


def test_a_descriptor_set_needs_no_compiler_nor_the_well_known_files(schema, tmp_path, monkeypatch):
    (tmp_path / "bad.proto").write_text("message {")
    with pytest.raises(SettingsError, match=r"does not compile: .*bad.proto:1"):
        converted(tmp_path / "a", tmp_path / "out", proto=tmp_path / "bad.proto")
    files = descriptor_pb2.FileDescriptorSet.FromString(schema[0].read_bytes())
    del files.file[0]
    (tmp_path / "set").write_bytes(files.SerializeToString())
    (tmp_path / "a").write_bytes(b"\x62\x02\x08\x05")
    monkeypatch.setitem(sys.modules, "grpc_tools", None)
    monkeypatch.setenv("PATH", "")
    (sample,) = converted(tmp_path / "a", tmp_path / "out", proto=tmp_path / "set", message="Item")
    assert sample["at"] == {"seconds": 5, "nanos": 0}
    with pytest.raises(SettingsError, match=r"pip install 'streamshard\[proto\]'"):
        converted(tmp_path / "a", tmp_path / "out", proto=tmp_path / "bad.proto")


def test_public_files_read_as_the_library_reads_them_with_a_partial_schema(shared_data, tmp_path):
    proto, kind = compiled(
        tmp_path,
        """syntax = "proto3";
        message Root { repeated Entity entity = 2; }
        message Entity { string id = 1; Vehicle vehicle = 4; }
        message Vehicle { Position position = 2; }
        message Position { float latitude = 1; float longitude = 2; }
        message Dataset { string name = 1; repeated Reaction reactions = 3; }
        message Reaction { repeated Identifier identifiers = 1; map<string, Input> inputs = 2; string id = 10; }
        message Identifier { int32 type = 1; string value = 3; }
        message Input { repeated Compound components = 1; }
        message Compound { repeated Identifier identifiers = 1; }""",
    )
    folder = shared_data / "formats/protobuf"
    for pattern, message, records, count in (("*.pb", "Root", "entity", 1), ("*.gz", "Dataset", "reactions", 24)):
        (path,) = folder.glob(pattern)
        whole = kind(message).FromString((gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()))
        found = converted(path, tmp_path / message, proto=proto, message=message, records=records)
        assert len(found) == count
        assert found == as_dict(whole)[records]
    assert ss.open(tmp_path / "Root")[0]["vehicle"]["position"] == {"latitude": 47, "longitude": -122}


def test_a_conversion_that_goes_on_in_the_middle_of_a_file_has_the_same_samples_and_numbers(schema, tmp_path):
    items = made_up(schema, 40)
    (tmp_path / "a").write_bytes(as_root(serialized(items)))
    options = {"proto": schema[0], "message": "Root", "records": "items", "workers": 0, "resume": True}
    fields = ("name", "tree", "tags", "many_int32")

    def convert(refused=None):
        def transform(sample):
            assert sample["name"] != refused
            return {name: sample[name] for name in fields}

        with cutting(slice_bytes=1000, chunk_bytes=2000):
            return ss.convert(tmp_path / "a", tmp_path / "out", transform, **options)

    for number in (30, 40):
        with pytest.raises(ss.InputError, match=f"record {number}: sample_transform raised"):
            convert(refused=items[number - 1].name)
    assert convert().reused > 20
    expected = [{name: sample[name] for name in fields} for sample in map(as_dict, items)]
    assert [plain(sample) for sample in ss.open(tmp_path / "out")] == expected


def test_float_features_batch_as_float32(schema, tmp_path):
    x = np.random.default_rng(0).random((50, 153), np.float32)
    (tmp_path / "a").write_bytes(delimited(serialized(schema[1]("shop.Item")(many_float=row.tolist()) for row in x)))
    ss.convert(tmp_path / "a", tmp_path / "out", proto=schema[0], message="Item", keep="many_float", workers=0)
    (batch,) = ss.Dataset(tmp_path / "out", batch_size=50, shuffle=False)
    np.testing.assert_array_equal(batch["many_float"].numpy(), x, strict=True)


@slow
def test_a_damaged_record_is_refused_or_reads_as_in_the_library(schema, tmp_path):
    pick, item = random.Random(1), schema[1]("shop.Item")
    data = [mutated(one, pick) if pick.random() < 0.3 else one for one in serialized(made_up(schema, 250))]
    (tmp_path / "a").write_bytes(delimited(data))
    options = {"proto": schema[0], "message": "Item", "format": "protobuf-delimited"}
    found = converted(tmp_path / "a", tmp_path / "out", on_error="skip", max_skipped=1, **options)
    refused = {json.loads(line)["line"] for line in (tmp_path / "out/skipped.jsonl").read_text().splitlines()}
    assert 20 < len(refused) < 100
    assert found == [as_dict(item.FromString(one)) for number, one in enumerate(data, 1) if number not in refused]


@slow
def test_a_damaged_file_ends_only_in_an_input_error(schema, tmp_path):
    pick, refused = random.Random(2), 0
    data = as_root(serialized(made_up(schema, 2)))
    for _ in range(150):
        (tmp_path / "a").write_bytes(mutated(pick.choice([data, delimited([data])])[: pick.choice([9, 9999])], pick))
        try:
            samples(tmp_path / "a", proto=schema[0], message="Root", records="items")
        except ss.InputError as error:
            refused += error.file.endswith("a")
    assert 75 < refused < 150
