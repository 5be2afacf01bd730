"""`where` gives what Python's own exact comparison gives, whatever the types of the field and the value."""

import datetime as dt
import math
import operator
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss

OPERATORS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": operator.eq,
    "not in": operator.ne,
}
DAYS = [dt.datetime(1969, 12, 30) + dt.timedelta(n) for n in range(4)]
MICROSECOND = dt.timedelta(microseconds=1)
COLUMNS = {
    "large": pa.array([10**17 + n for n in range(4)]),
    "edges": pa.array([-(2**63), -1, 0, 2**63 - 1]),
    "unsigned": pa.array([0, 1, 2**63, 2**64 - 1], pa.uint64()),
    "flag": pa.array([False, False, True, True]),
    "ms": pa.array(DAYS, pa.timestamp("ms")),
    "zoned": pa.array(DAYS, pa.timestamp("us", "Asia/Tokyo")),
    "ns": pa.array(range(4), pa.timestamp("ns")),
    "day": pa.array([day.date() for day in DAYS]),
    "clock": pa.array([dt.time(hour) for hour in range(4)], pa.time32("ms")),
    "lasts": pa.array([dt.timedelta(seconds=n) for n in range(4)], pa.duration("s")),
}
NUMBERS = [0, 1, -0.5, 0.5, 1e17, 10**17 + 1, 2.0**63, 2**64 - 1, 2**64, 10**40, -1e300, math.inf, -math.inf, math.nan]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("where")
    pq.write_table(pa.table({"row": range(4), **COLUMNS}), folder / "table.parquet")
    ss.convert(folder / "table.parquet", folder / "data", index=list(COLUMNS))
    return ss.open(folder / "data").select("row")


def rows(source, *condition):
    try:
        return [sample["row"] for sample in source.where(*condition)]
    except ss.SettingsError as error:
        if "would be empty" not in str(error):
            raise
        return []


def check_every_operator(source, field, value, stored, exact):
    for name, compare in OPERATORS.items():
        expected = [row for row, own in enumerate(stored) if compare(own, exact)]
        assert rows(source, field, name, [value] if "in" in name else value) == expected, (name, value)


@pytest.mark.parametrize("field", ["large", "edges", "unsigned", "flag"])
def test_an_integer_is_compared_exactly_with_any_number(source, field):
    for number in NUMBERS:
        check_every_operator(source, field, number, COLUMNS[field].to_pylist(), number)


@pytest.mark.parametrize(
    ("field", "value", "row"),
    [
        ("ms", DAYS[1], 1),
        ("ms", DAYS[1] + MICROSECOND, 1.5),
        ("ms", DAYS[3] - MICROSECOND, 2.5),
        ("ms", np.datetime64(DAYS[3], "ns"), 3),
        ("ms", np.array(DAYS[3], "datetime64[ns]"), 3),
        ("ms", np.datetime64(DAYS[3], "h"), 3),
        ("ms", np.datetime64(DAYS[1], "ns") + np.timedelta64(1, "ns"), 1.5),
        ("zoned", DAYS[1], 1),
        ("zoned", DAYS[1].replace(tzinfo=dt.timezone(dt.timedelta(hours=9))), 0.5),
        ("ns", np.datetime64(2, "ns"), 2),
        ("ns", dt.datetime(9999, 1, 1), 4),
        ("day", DAYS[1].date(), 1),
        ("day", DAYS[1] + dt.timedelta(hours=12), 1.5),
        ("day", np.datetime64(DAYS[3], "ns"), 3),
        ("clock", dt.time(2), 2),
        ("clock", dt.time(2, microsecond=1), 2.5),
        ("lasts", dt.timedelta(seconds=1.5), 1.5),
        ("lasts", np.timedelta64(2 * 10**9, "ns"), 2),
    ],
)
def test_a_time_is_compared_exactly_in_any_unit(source, field, value, row):
    """`row` is where the value lies among the field's four."""
    check_every_operator(source, field, value, range(4), row)


def test_the_times_of_pandas_keep_their_nanoseconds_and_zones(source):
    pd = pytest.importorskip("pandas")
    check_every_operator(source, "ns", pd.Timestamp(2), range(4), 2)
    check_every_operator(source, "zoned", pd.Timestamp(DAYS[1], tz="Asia/Tokyo"), range(4), 0.5)
    check_every_operator(source, "lasts", pd.Timedelta(10**9 + 1), range(4), 1.5)
    assert rows(source, "ms", "in", pd.Series(DAYS[1::2])) == [1, 3]


@pytest.mark.parametrize(
    ("field", "values", "expected"),
    [
        ("large", [10**17 + 1, 0.5], [1]),
        ("ms", np.array(DAYS[1::2], "datetime64[ns]"), [1, 3]),
        ("day", [DAYS[0].date(), DAYS[1] + MICROSECOND], [0]),
    ],
)
def test_each_value_of_a_list_keeps_its_own_precision(source, field, values, expected):
    assert rows(source, field, "in", values) == expected
    assert len(pickle.loads(pickle.dumps(source.where(field, "in", values)))) == len(expected)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("ms", 2024),
        ("ms", "2024-01-01"),
        ("ms", DAYS[0].date()),
        ("ms", dt.timedelta(1)),
        ("day", 2024),
        ("lasts", 2.5),
        ("lasts", np.timedelta64(1, "M")),
        ("clock", DAYS[0]),
        ("large", np.datetime64(DAYS[3], "ns")),
    ],
)
def test_another_sort_of_value_is_refused(source, field, value):
    with pytest.raises(ss.SettingsError, match=f"The field '{field}' holds .* cannot be compared"):
        source.where(field, ">", value)
