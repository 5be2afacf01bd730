import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamshard as ss
from tests.datasets import plain, write_samples
from tests.full import slow

DTYPES = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8", "c8"]


def test_python_values_come_back_equal(tmp_path):
    sample = {
        "int": -(2**63),
        "big": 10**30,
        "float": 0.1,
        "bool": True,
        "text": "naïve \0 🙂",
        "bytes": b"\xff\0",
        "none": None,
        "words": ["a", None],
        "holes": [1, None],
        "uneven": [[1], [2, 3], []],
        "nested": {"a": {"b": [1.5]}, "turns": [{"who": "x"}], "nothing": {}},
        "when": datetime.datetime(2020, 1, 2, 3, 4, 5, 6),
        "money": decimal.Decimal("1.10"),
    }
    (back,) = ss.open(write_samples(tmp_path, [sample]))
    assert back == sample
    assert [type(value) for value in back.values()] == [type(value) for value in sample.values()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", [[()], [(3,), (0,)], [(2, 3), (0, 3), (4, 1)], [(2, 1, 2)], [(2,), (1, 2), ()]])
def test_arrays_keep_their_dtype_and_shape(tmp_path, dtype, shapes):
    arrays = [(np.arange(np.prod(shape, dtype=int)) * 50).reshape(shape).astype(dtype).T for shape in shapes]
    samples = [{"x": array, "t": torch.from_numpy(array), "in": {"x": array}} for array in arrays]
    for array, back in zip(arrays, ss.open(write_samples(tmp_path, samples, block_size=1)), strict=True):
        for value in (back["x"], back["t"], back["in"]["x"]):
            np.testing.assert_array_equal(value, array, strict=True)


def test_numpy_scalars_and_bfloat16_keep_their_dtype(tmp_path):
    half = torch.tensor([[1.5, -3e30]], dtype=torch.bfloat16)
    (back,) = ss.open(write_samples(tmp_path, [{"a": np.float32(0.1), "b": np.uint64(2**64 - 1), "half": half}]))
    assert (back["a"].dtype, back["a"], back["b"]) == (np.float32, np.float32(0.1), 2**64 - 1)
    assert back["half"].dtype == torch.bfloat16
    assert back["half"].equal(half)


def test_a_sample_is_copied_when_it_is_written(tmp_path):
    sample = {"x": np.zeros(2), "y": [0]}
    with ss.Writer(tmp_path) as writer:
        for value in range(3):
            sample["x"][:] = sample["y"][0] = value
            writer.write(sample)
    assert plain(list(ss.open(tmp_path))) == [{"x": [v, v], "y": [v]} for v in range(3)]


def test_types_widen_across_shards(tmp_path):
    tables = [
        pa.table({"n": [1] * 40, "list": [[]] * 40, "deep": [[]] * 40, "meta": [{"a": None}] * 40}),
        pa.table({"n": [300] * 40, "new": [-5] * 40}),
        pa.table({"n": [0.5] * 40, "list": [["x"]] * 40, "deep": [[[1, 2]]] * 40, "meta": [{"a": 1, "b": "c"}] * 40}),
    ]
    for table in tables:
        with ss.Writer(tmp_path, mode="append") as writer:
            writer.write_table(table)
    source = ss.open(tmp_path)
    expected = [
        {"n": 1.0, "list": [], "deep": [], "meta": {"a": None, "b": None}, "new": None},
        {"n": 300.0, "list": None, "deep": None, "meta": None, "new": -5},
        {"n": 0.5, "list": ["x"], "deep": [[1, 2]], "meta": {"a": 1, "b": "c"}, "new": None},
    ]
    assert plain(source.take([0, 40, 80])) == plain([source[0], source[40], source[80]]) == expected
    (batch,) = ss.Dataset(source, batch_size=120, shuffle=False)
    assert plain([batch["deep"][::40], batch["new_valid"][::40]]) == [[[[0, 0]], [[0, 0]], [[1, 2]]], [0, 1, 0]]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (1, "n/a", "holds text, but earlier samples hold integers"),
        (1.5, True, "booleans"),
        (b"a", "a", "text"),
        (2**53 + 1, 0.5, "lose digits"),
        ([0.5], [2**53 + 1], "lose digits"),
        ({"y": [1]}, {"y": ["a"]}, "text"),
        (1, object(), "cannot be stored"),
        ("a", "\ud800", "surrogate"),
    ],
)
def test_a_conflict_names_the_sample_and_the_field_and_publishes_nothing(tmp_path, first, second, message):
    with pytest.raises(ss.InputError, match=f'sample 2: "x.*{message}'):
        write_samples(tmp_path, [{"x": first}, {"x": None}, {"x": second}, {"x": first}])
    with pytest.raises(ss.NotFoundError, match="no dataset"):
        ss.open(tmp_path)


def test_a_table_conflict_names_the_first_row_with_a_value(tmp_path):
    with pytest.raises(ss.InputError, match=r'sample 3: "x\.y"') as caught, ss.Writer(tmp_path) as writer:
        writer.write({"x": {"y": [1]}})
        writer.write_table(pa.table({"x": [None, {"y": []}, {"y": ["a"]}]}))
    assert (caught.value.row, caught.value.field) == (2, "x.y")


def test_the_writer_goes_on_after_a_refused_sample(tmp_path):
    with ss.Writer(tmp_path) as writer:
        writer.write({"x": 1})
        with pytest.raises(ss.InputError):
            writer.write({"x": "a"})
        writer.write({"x": 2})
    assert list(ss.open(tmp_path)) == [{"x": 1}, {"x": 2}]


@pytest.mark.parametrize(
    ("samples", "options", "lengths"),
    [
        ([{"tokens": [1, 2], "text": "abcdefghijklmnopqrstuvwxyz"}], {}, [2]),
        ([{"duration_ms": 70, "data": b"abc"}], {}, [70]),
        ([{"a": "é", "b": "héllo"}, {"a": "x", "b": None}], {}, [5, 0]),
        ([{"x": np.zeros(9), "y": 3}] * 2, {}, [1, 1]),
        ([{"x": np.zeros((4, 2))}, {"x": np.zeros((0, 2))}], {}, [4, 0]),
        ([{"m": {"n": 70_000}}], {"length": "m.n"}, [70_000]),
        ([{"n": torch.tensor(3)}], {"length": "n"}, [3]),
        ([{"s": 1.1}, {"s": 0.0001}, {"s": 2}], {"length": "s", "length_scale": 1000}, [1100, 1, 2000]),
    ],
)
def test_lengths(tmp_path, samples, options, lengths):
    assert ss.open(write_samples(tmp_path, samples, **options)).lengths.tolist() == lengths


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        ({"y": 1}, {"length": "x"}, 'length field "x" is missing.* The sample has: y'),
        ({"x": None}, {"index": ["x"]}, r'index field "x" is missing or null, but every sample needs it\.$'),
        ({"x": 1.5}, {"length": "x"}, "length_scale"),
        ({"x": -1}, {"length": "x"}, "between 0"),
        ([1], {}, "must be a dict"),
        ({1: 1}, {}, "must be strings"),
    ],
)
def test_a_sample_that_cannot_be_indexed_is_named(tmp_path, bad, options, message):
    with pytest.raises(ss.InputError, match=f"sample 1: .*{message}"):
        write_samples(tmp_path, [{"x": 1}, bad], **options)


def test_statistics_equal_numpys_across_shards(tmp_path):
    vectors = np.random.default_rng(0).normal(1e6, 2, (500, 3))
    samples = [{"x": v, "ragged": v[: 1 + i // 200], "m": {"y": i if i else np.nan}} for i, v in enumerate(vectors)]
    with ss.Writer(tmp_path, block_size=500, shard_size=3000) as writer:
        for sample in samples:
            writer.write(sample)
    stats = ss.open(tmp_path).stats
    np.testing.assert_allclose([stats["x"].mean, stats["x"].std], [vectors.mean(0), vectors.std(0)], rtol=1e-9)
    np.testing.assert_array_equal([stats["x"].min, stats["x"].max], [vectors.min(0), vectors.max(0)])
    assert stats["ragged"].std == pytest.approx(np.concatenate([sample["ragged"] for sample in samples]).std())
    assert (stats["m.y"].count, stats["m.y"].mean) == (499, pytest.approx(250))


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return tmp_path / "dataset", {}
    s3 = request.getfixturevalue("s3")
    return s3.url, {"storage_options": s3.options}


@slow
def test_a_dataset_is_replaced_only_when_asked_and_only_whole(place):
    url, options = place
    write_samples(url, [{"x": 1}], **options)
    with pytest.raises(ss.ExistsError, match="overwrite"):
        ss.Writer(url, **options)
    with pytest.raises(KeyError), ss.Writer(url, mode="overwrite", block_size=1, shard_size=1, **options) as writer:
        writer.write_table(pa.table({"x": range(20)}))
        raise KeyError
    opened_before = ss.open(url, **options)
    write_samples(url, [{"x": 2}], mode="overwrite", **options)
    assert (list(opened_before), list(ss.open(url, **options))) == ([{"x": 1}], [{"x": 2}])


def test_of_two_writers_that_create_the_second_is_refused(place):
    url, options = place
    with pytest.raises(ss.ExistsError), ss.Writer(url, **options) as slow:
        slow.write({"x": 1})
        write_samples(url, [{"x": 2}], **options)
    assert list(ss.open(url, **options)) == [{"x": 2}]
