"""Valid checksums prove nothing about who wrote the bytes."""

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from streamshard._proto import cursor_pb2
from tests.datasets import ids_of, write_samples, write_tokens
from tests.format.forging import RECORD, Block, damage_in, edit_manifest, framed, put_block, stream_of
from tests.specified import cursor_message, cursor_text

HONEST = {
    "tokens": [[1], [2, 3, 4]],
    "pair": [[1, 2], [3, 4]],
    "label": [0, 1],
    "grid": [{"_shape": [1, 2], "_values": [1, 2]}, {"_shape": [2, 1], "_values": [3, 4]}],
    "notes": [["a"], []],
}


@pytest.fixture
def folder(tmp_path):
    with ss.Writer(tmp_path, index="label") as writer:
        writer.write_table(pa.table(HONEST))
    return tmp_path


def record(name, value):
    def edit(message):
        blocks = np.frombuffer(message.shards[0].blocks, RECORD).copy()
        blocks[name] = value
        message.shards[0].blocks = blocks.tobytes()

    return edit


def setting(part, name, value):
    return lambda message: setattr(part(message), name, value)


def shape(*sizes):
    def edit(message):
        field = message.summary.fields[1]
        field.smallest[:] = field.largest[:] = sizes
        field.ClearField("moments")

    return edit


def schema(*fields):
    data = pa.schema([("label", pa.int64()), *fields]).serialize().to_pybytes()
    return setting(lambda message: message.summary, "schema", data)


@pytest.mark.parametrize(
    "edit",
    [
        *(record(name, n) for name in ("count", "size", "raw_size") for n in (0, 2**31 - 1, 2**32 - 1)),
        record("length_sum", 2**63),
        *(setting(lambda m: m.shards[0], "name", name) for name in ("../x", "/etc/passwd", "", "s3://b/k", "a::b")),
        setting(lambda m: m.shards[0], "name", f"shard-{'0' * 32}.zst/../../x"),
        *(setting(lambda m: m.shards[0], name, n) for name in ("size", "lengths_offset") for n in (0, 2**64 - 1)),
        *(setting(lambda m: m.shards[0], "length_width", width) for width in (0, 3, 2**32 - 1)),
        *(setting(lambda m: m.shards[0].columns[0], name, 2**31 - 1) for name in ("offset", "size", "raw_size")),
        *(setting(lambda m: m.indexing, "length_scale", scale) for scale in (-1, float("nan"), float("inf"))),
        setting(lambda m: m.summary, "samples", 2**60),
        setting(lambda m: m.summary.fields[0], "present", 3),
        setting(lambda m: m, "version", 0),
        lambda m: m.ancestors.append(7),
        lambda m: m.indexing.fields.__setitem__(0, "tokens"),
        shape(2**33),
        shape(0, 2**63),
        shape(*[1] * 100),
        schema(("label", pa.int64())),
        schema(("x", pa.list_(pa.int8(), 2**30))),
        schema(("x", pa.struct([("_shape", pa.string()), ("_values", pa.int8())]))),
    ],
)
def test_an_impossible_manifest_is_refused_as_it_is_opened(folder, edit):
    edit_manifest(folder, edit)
    with pytest.raises(ss.CorruptDataError, match=r"manifest\.pb: the manifest is not valid"):
        ss.open(folder)


@pytest.mark.parametrize("edit", [setting(lambda m: m, "version", 2), lambda m: m.features.append("sparse")])
def test_a_newer_format_says_to_upgrade(folder, edit):
    edit_manifest(folder, edit)
    with pytest.raises(ss.StreamshardError, match="Upgrade streamshard"):
        ss.open(folder)


def changed(**columns):
    return stream_of({**HONEST, **columns})


def grid(sizes):
    return changed(grid=[{"_shape": sizes, "_values": [1, 2]}] * 2)


LIES = {
    "text for numbers": changed(label=["0", "1"]),
    "floats for integers": changed(label=[0.5, 1.0]),
    "integers beyond the type": changed(label=pa.array([0, 2**64 - 1], pa.uint64())),
    "a dictionary": changed(label=pa.array([0, 1]).dictionary_encode()),
    "an unknown field": changed(more=[1, 2]),
    "a null": changed(label=[0, None]),
    "another shape with as many values": changed(pair=[[1], [2, 3, 4]]),
    "another rank": grid([2]),
    "a huge array": grid([2**31, 2**31]),
    "a shape that wraps around": grid([2, 2**32 + 1, 2**32 - 1, -1]),
    "a negative shape": grid([-1, -2]),
    "lengths in another order": changed(tokens=[[1, 2, 3], [4]]),
    "other lengths": changed(tokens=[[1], [2] * 999]),
    "more rows": stream_of({name: values * 2 for name, values in HONEST.items()}),
    "two batches": changed()[:-8] + changed(),
    "compressed buffers": stream_of(HONEST, compression="zstd"),
    "a billion nulls": changed(
        notes=pa.ListArray.from_arrays([0, 0, 10**9], pa.Array.from_buffers(pa.null(), 10**9, [None]))
    ),
}


@pytest.mark.parametrize("lie", [None, *LIES])
def test_a_block_that_contradicts_the_manifest_is_damaged(folder, lie):
    put_block(folder, framed(LIES.get(lie) or changed()), [1, 3], [[0, 1]])
    assert ["samples 0 to 1:" in line for line in damage_in(folder)] == ([True] if lie else [])
    if lie is None:
        assert ids_of(ss.Dataset(folder, max_tokens=6), "label") == [1, 0]
    else:
        with pytest.raises(ss.CorruptDataError, match=r"shard-.* at byte 0"):
            list(ss.Dataset(folder, max_tokens=6))


def test_a_frame_that_is_larger_than_its_record_is_not_inflated(folder):
    put_block(folder, Block(framed(bytes(1 << 24)).frame, raw_size=1000), [1, 3], [[0, 1]])
    with pytest.raises(ss.CorruptDataError, match="does not match its entry"):
        ss.open(folder)[0]


def test_an_index_that_contradicts_its_block_is_damaged(folder):
    put_block(folder, framed(changed()), [1, 3], [[1, 0]])
    assert 'values of "label" in the index' in damage_in(folder)[0]
    put_block(folder, framed(changed()), [1, 3], [["0", "1"]])
    with pytest.raises(ss.CorruptDataError, match="types"):
        len(ss.open(folder).where("label", "==", 1))
    edit_manifest(folder, record("length_sum", 5))
    with pytest.raises(ss.CorruptDataError, match="do not add up"):
        ss.open(folder).lengths.tolist()


def test_what_a_reader_would_refuse_is_not_written(tmp_path):
    nulls = pa.ListArray.from_arrays([0, 2**25], pa.Array.from_buffers(pa.null(), 2**25, [None]))
    with pytest.raises(ss.StreamshardError, match="too many nulls"), ss.Writer(tmp_path) as writer:
        writer.write_table(pa.table({"x": nulls}))
    write_samples(tmp_path, [{"x": [None] * 1000}])
    assert ss.open(tmp_path)[0] == {"x": [None] * 1000}


def leg(steps=1, world_size=1, batch_sizes=(4, 1), **more):
    return cursor_pb2.Leg(steps=steps, world_size=world_size, batch_sizes=batch_sizes, **more)


@pytest.mark.parametrize(
    "fields",
    [
        {"epoch": 2**64 - 1},
        {"order_version": 3},
        {"order_version": 0},
        *({"legs": [leg(steps, batch_sizes=[size, 1])]} for steps in (0, 11, 2**61, 2**64 - 1) for size in (4, 5)),
        {"legs": [leg(8, batch_sizes=[5, 1]), leg(1)]},
        {"legs": [leg(batch_sizes=[1, 1])] * 5000},
        {"legs": [leg(batch_sizes=[1, 2**20])] * 200},
        {"legs": [leg(batch_sizes=[1, 2**32 - 1])]},
        {"legs": [leg(batch_sizes=[4, 1, 4])]},
        {"legs": [leg(batch_sizes=[0, 1])]},
        {"legs": [leg(world_size=0)]},
        {"legs": [leg(max_tokens=2)]},
        {"legs": [leg(max_tokens=2**64 - 1)]},
        {"legs": [leg(buffer_size=2**64 - 1)]},
    ],
)
def test_an_absurd_cursor_is_refused_as_it_is_loaded(tmp_path, fields):
    dataset = ss.Dataset(write_tokens(tmp_path, [3] * 40), batch_size=4, bucket=True)
    taken = dataset.state_dict()["cursor"]

    def load(legs=None, **changes):
        message = cursor_message(taken)
        message.legs.extend(legs or [leg()])
        for name, value in changes.items():
            setattr(message, name, value)
        dataset.load_state_dict({"cursor": cursor_text(message)})

    load()
    with pytest.raises(ss.CursorMismatchError):
        load(**fields)
    assert len(list(dataset)) == 9
