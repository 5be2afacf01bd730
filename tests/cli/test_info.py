import json

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.cli.running import output
from tests.datasets import write_samples
from tests.internals.reading import shrink


def facts(url):
    return json.loads(output("info", url, "--json"), parse_constant=pytest.fail)


def counts(url, field):
    return {one["name"] or one["value"]: one["samples"] for one in facts(url)["counts"][field]["values"]}


@pytest.fixture
def rising(tmp_path):
    with ss.Writer(tmp_path, length="n", index=["n", "half"], block_size=1000, shard_size=2000) as writer:
        writer.write_table(pa.table({"n": np.arange(20_000), "half": np.arange(20_000) // 10_000}))
    return tmp_path


def test_a_small_dataset_is_measured_exactly(rising):
    lengths = facts(rising)["lengths"]
    assert [lengths[key] for key in ("exact", "min", "p1", "median", "max")] == [True, 0, 199, 9_999, 19_999]
    assert counts(rising, "half") == {0: 10_000, 1: 10_000}
    assert "n" not in facts(rising)["counts"]
    assert "estimated" not in output("info", rising)


def test_a_large_dataset_is_sampled_all_over_and_says_so(rising, monkeypatch):
    shrink(monkeypatch, "requests that info makes", 10)
    found = facts(rising)
    lengths = found["lengths"]
    assert not lengths["exact"] and not found["counts"]["half"]["exact"] and lengths["measured"] < 10_000
    assert lengths["total"] == sum(range(20_000))
    assert sum(one["samples"] for one in lengths["histogram"]) == 20_000
    assert lengths["median"] == pytest.approx(10_000, abs=2_500)
    assert counts(rising, "half") == pytest.approx({0: 10_000, 1: 10_000}, abs=2_500)
    assert output("info", rising).count("estimated from a sample") == 2


def test_classes_have_their_names_with_or_without_the_index(tmp_path):
    for name in ("cat/1", "dog/1", "dog/2"):
        (tmp_path / "raw" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "raw" / f"{name}.jpg").write_bytes(b"x")
    ss.convert(tmp_path / "raw", tmp_path / "all", workers=0)
    ss.convert(ss.open(tmp_path / "all").where("label", "==", 1), tmp_path / "dogs", workers=0)
    assert counts(tmp_path / "all", "label") == {"dog": 2, "cat": 1}
    assert counts(tmp_path / "dogs", "label") == {"dog": 2, "cat": 0}


def test_nan_is_counted_as_one_value(tmp_path):
    write_samples(tmp_path, [{"x": x} for x in (np.nan, np.nan, 1.5)], index=["x"])
    assert counts(tmp_path, "x") == {"NaN": 2, 1.5: 1}


def test_a_wide_and_deep_schema_fits_80_columns(tmp_path):
    deep = np.full((2, 3), -1.23456e-100)
    for _ in range(20):
        deep = {"a_rather_long_name": deep}
    write_samples(tmp_path, [{**deep, **{f"field{n}": n for n in range(100)}}])
    brief, whole = output("info", tmp_path), output("info", tmp_path, "--all")
    assert max(map(len, whole.splitlines())) <= 80
    assert all(fact in brief for fact in ("float64[2, 3]", "-1.235e-100", "61 more"))
    assert "field99" in whole and "field99" not in brief and "_shape" not in output("info", tmp_path, "--json")
