"""Large arrays and bytes, which stay in their blocks until their batch is made."""

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.internals.reading import load_samples, stays_in_its_block

SAMPLES = 24


def write(folder, values):
    with ss.Writer(folder, block_size=1 << 20) as writer:
        for number, value in enumerate(values):
            writer.write({"id": number, "x": value})


def arrays_of(shape, dtype):
    """Random arrays. Wide integers are small in the first blocks, which then store a narrower type."""
    random = np.random.default_rng(0)
    limits = [100] * (SAMPLES // 2) + [100 if dtype == "uint8" else 50_000] * (SAMPLES // 2)
    return np.stack([random.integers(0, limit, shape).astype(dtype) for limit in limits])


@pytest.mark.usefixtures("readers")
@pytest.mark.parametrize(
    ("shape", "dtype", "num_workers"),
    [((70_000,), "uint8", None), ((70_000,), "int64", 0), ((3, 100, 100), "float32", 0)],
)
def test_large_arrays_arrive_whole_and_belong_to_their_batch(tmp_path, shape, dtype, num_workers):
    arrays = arrays_of(shape, dtype)
    write(tmp_path, arrays)
    dataset = ss.Dataset(tmp_path, batch_size=4)
    assert stays_in_its_block(dataset, "x")
    seen = []
    for batch in ss.Loader(dataset, num_workers=num_workers):
        np.testing.assert_array_equal(batch["x"].numpy(), arrays[batch["id"].numpy()], strict=True)
        batch["x"].zero_()
        seen += batch["id"].tolist()
    assert sorted(seen) == list(range(SAMPLES))


def test_large_arrays_can_be_packed(tmp_path):
    arrays = arrays_of((70_000,), "int64")
    with ss.Writer(tmp_path, length="x") as writer:
        for array in arrays:
            writer.write({"x": array})
    dataset = ss.Dataset(tmp_path, batch_size=4, pack=35_000, shuffle=False)
    assert stays_in_its_block(dataset, "x")
    rows = np.concatenate([batch["x"].numpy() for batch in ss.Loader(dataset)])
    np.testing.assert_array_equal(rows, arrays.reshape(-1, 35_000))


@pytest.mark.parametrize("convert", [np.array, bytes])
def test_a_few_samples_of_a_block_do_not_keep_the_rest_in_memory(tmp_path, convert):
    arrays = arrays_of((70_000,), "uint8")
    write(tmp_path, map(convert, arrays))
    dataset, ids = ss.Dataset(tmp_path), np.arange(0, SAMPLES, 8)
    before = pa.total_allocated_bytes()
    samples = load_samples(dataset, ids)
    assert pa.total_allocated_bytes() - before <= arrays[ids].nbytes
    assert [bytes(sample["x"]) for sample in samples()] == list(map(bytes, arrays[ids]))
