"""Timestamps and dates arrive as the very objects that pyarrow makes of them."""

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
CLOCKS_GO_BACK = 1_698_541_200  # In Paris, where the hour before it then comes again.


def columns():
    seconds = np.r_[np.linspace(-3e9, 7e9, 40).astype(np.int64), CLOCKS_GO_BACK + np.arange(-12, 12) * 600]
    nulls = np.arange(len(seconds)) % 7 == 3
    made = {"day": pa.array((seconds // 86_400).astype(np.int32), mask=nulls).view(pa.date32())}
    for unit, count in PER_SECOND.items():
        for zone in (None, "UTC", "Europe/Paris", "-03:30"):
            made[f"{unit} {zone}"] = pa.array(seconds * count + count - 1, pa.timestamp(unit, zone), mask=nulls)
    return made | {"far": pa.array(seconds + 200_000_000_000, pa.timestamp("s"))}


def described(values):
    return [(repr(value), getattr(value, "fold", None)) for value in values]


@pytest.mark.usefixtures("readers")
@pytest.mark.parametrize("options", [{}, {"num_workers": 0}])
def test_every_unit_and_time_zone_comes_as_pyarrow_gives_it(tmp_path, options):
    table = pa.table(columns())
    with ss.Writer(tmp_path / "times") as writer:
        writer.write_table(table)
    source = ss.open(tmp_path / "times")
    (batch,) = ss.Loader(ss.Dataset(source, batch_size=len(table), shuffle=False), **options)
    for field in source.schema:
        assert type(batch[field.name]) is list
        assert described(batch[field.name]) == described(table[field.name].cast(field.type).to_pylist()), field.name


def test_years_that_python_lacks_come_as_numpy(tmp_path):
    seconds = np.arange(20) * 10**11
    with ss.Writer(tmp_path / "times") as writer:
        writer.write_table(pa.table({"at": pa.array(seconds, pa.timestamp("s"))}))
    (batch,) = ss.Dataset(tmp_path / "times", batch_size=20, shuffle=False)
    assert batch["at"] == list(seconds.astype("datetime64[s]"))
