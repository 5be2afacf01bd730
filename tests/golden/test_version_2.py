"""The stored datasets of the second release. On a failure, mend the code and never the files."""

import shutil

import pytest

import streamshard as ss
from tests.datasets import plain
from tests.golden import conversions, datasets, orders
from tests.golden.pins import SECOND, command, pinned, remove

PINS = pinned("datasets")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.


@pytest.mark.parametrize("name", datasets.WRITERS)
def test_a_stored_dataset_verifies_and_reads_back(name):
    command("verify", SECOND / name)
    assert conversions.full_outcome(SECOND / name) == PINS[name]


@pytest.mark.parametrize("name", datasets.WRITERS)
def test_the_same_samples_are_written_as_the_same_dataset(name, tmp_path):
    datasets.WRITERS[name](tmp_path)
    assert conversions.full_outcome(tmp_path) == PINS[name]


def test_a_cursor_from_before_an_add_goes_on_with_the_same_samples():
    pin, talks = PINS["before the add"], ss.open(SECOND / "talks")
    assert conversions.outcome(SECOND / "talks")["fingerprint"] == pin["fingerprint"]
    assert orders.batches([datasets.reading(talks.select(*datasets.talk(0)))], pin["cursor"]) == pin["rest"]


def test_released_field_groups_take_an_add_and_an_append(tmp_path):
    url = shutil.copytree(SECOND / "talks", tmp_path / "talks")
    before = list(ss.open(url))
    ss.add_fields(url, {"rank": list(range(240))})
    last = datasets.talk(241) | {"score": 0.5, "words": 2, "rank": 240}
    with ss.Writer(url, mode="append") as writer:
        writer.write(last)
    command("verify", url)
    assert plain(list(ss.open(url))) == plain([*(one | {"rank": n} for n, one in enumerate(before)), last])


@pytest.mark.filterwarnings("error:.*Save the plan again")
@pytest.mark.parametrize("run", datasets.PLANNED_RUNS)
def test_the_batches_are_the_same_with_and_without_a_released_plan(run, tmp_path, monkeypatch):
    """A later release may name its plans otherwise, and so pass over these."""
    pin, url = pinned("orders")[run], shutil.copytree(SECOND / "talks", tmp_path / "talks")
    monkeypatch.setitem(orders.SOURCES, "saved plan", lambda: orders.planned_view(ss.open(url)))
    assert orders.rest_of_epoch(run, pin["cursor"]) == pin["rest"]
    remove(url, "plan-*")
    assert orders.rest_of_epoch(run, pin["cursor"]) == pin["rest"]
