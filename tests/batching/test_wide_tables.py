"""Fields of single numbers are read and gathered as matrices, and must come out as they went in."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamshard as ss
from tests.datasets import plain
from tests.format.forging import framed, put_block, stream_of
from tests.specified import blocks_of

ROWS = 600
DTYPES = ["bool", "int8", "int32", "int64", "uint8", "uint16", "uint64", "float16", "float32", "float64"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Integers grow along the table, so that blocks differ in their narrow types. Some fields have runs of nulls."""
    random, columns = np.random.default_rng(0), {"id": pa.array(np.arange(ROWS))}
    for number in range(10):
        for dtype in map(np.dtype, DTYPES):
            values = random.normal(size=ROWS)
            if dtype.kind in "iu":
                values = np.abs(values) if dtype.kind == "u" or number == 3 else values
                values = values.clip(-1, 1) * (np.iinfo(dtype).max / 2) ** np.linspace(0, 1, ROWS)
            nulls = (random.random(ROWS) < 0.2) & (np.arange(ROWS) > 200) | (np.arange(ROWS) // 100 == number // 2)
            values = values > 0 if dtype.kind == "b" else values.astype(dtype)
            columns[f"{dtype}_{number}"] = pa.array(values, mask=nulls if number % 2 else None)
        columns[f"text_{number}"] = pa.array(np.arange(ROWS).astype(str))
    folder = tmp_path_factory.mktemp("wide")
    with ss.Writer(folder, block_size="16KiB") as writer:
        writer.write_table(pa.table(columns))
    assert len(blocks_of(folder)) > 10
    return folder, columns


def unchanged(batch):
    return batch


@pytest.mark.parametrize(
    ("options", "workers"),
    [({}, 0), ({"pad": 1}, 0), ({"world_size": 3, "rank": 1}, 0), ({"transform": unchanged}, 1)],
    ids=["plain", "padded", "a rank", "a worker"],
)
def test_every_value_of_a_wide_table_arrives(wide, options, workers):
    folder, columns = wide
    batches = list(ss.Loader(ss.Dataset(folder, batch_size=50, **options), num_workers=workers))
    ids = torch.cat([batch["id"] for batch in batches]).numpy()
    assert len(set(ids)) == ROWS // options.get("world_size", 1)
    assert [name for name in batches[0] if not name.endswith("_valid")] == list(columns)
    for name, column in columns.items():
        column = column.take(ids)
        if name.startswith("text"):
            assert [text for batch in batches for text in batch[name]] == column.to_pylist()
            continue
        assert all(batch[name].is_contiguous() for batch in batches)
        found = np.concatenate([batch[name].numpy() for batch in batches])
        assert found.dtype == name.split("_")[0].replace("uint16", "int64").replace("id", "int64")
        assert found.tolist() == [options.get("pad", 0) if one is None else one for one in column.to_pylist()], name
        if column.null_count:
            assert torch.cat([batch[f"{name}_valid"] for batch in batches]).tolist() == column.is_valid().to_pylist()


def test_a_sample_transform_sees_each_value_of_a_wide_table(wide):
    folder, columns = wide
    rows = pa.table(columns).to_pylist()
    dataset = ss.Dataset(folder, batch_size=50, sample_transform=lambda one: {"same": one == rows[one["id"]]})
    assert sum(int(batch["same"].sum()) for batch in ss.Loader(dataset)) == ROWS


def test_fields_with_arrow_metadata_are_read(tmp_path):
    notes = {"PARQUET:field_id": "1"}
    items = pa.list_(pa.field("item", pa.int64(), metadata=notes))
    table = pa.table({"x": [5, 6], "y": [[1], [2, 3]]})
    with ss.Writer(tmp_path) as writer:
        writer.write_table(table)
    noted = table.cast(pa.schema([pa.field("x", pa.int64(), metadata=notes), ("y", items)]))
    put_block(tmp_path, framed(stream_of(noted.to_batches()[0])), [1, 2], [])
    (batch,) = ss.Dataset(tmp_path, batch_size=2, shuffle=False)
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([5, 6], [[1, 0], [2, 3]])


@pytest.mark.parametrize("batch_size", [511, 512, 1025])
def test_large_batches_of_a_wide_table_have_every_value_in_its_row(tmp_path, batch_size):
    with ss.Writer(tmp_path) as writer:
        writer.write_table(pa.table({f"plus_{n}": np.arange(2000) + n for n in range(8)}))
    batches = list(ss.Dataset(tmp_path, batch_size=batch_size, with_ids=True))
    assert len(batches[0]["_id"]) == batch_size
    assert all(batch[f"plus_{n}"].equal(batch["_id"] + n) for batch in batches for n in range(8))


@pytest.mark.usefixtures("readers")
def test_a_reader_gives_the_same_keys_in_the_same_order(wide):
    def batches(**options):
        loader = ss.Loader(ss.Dataset(wide[0], batch_size=50), **options)
        return [[(key, plain(value)) for key, value in batch.items()] for batch in loader]

    assert batches() == batches(num_workers=0)
