"""No dataset has an order of its own. The field in the manifest only tells the second release to use order 2 too."""

import shutil
from pathlib import Path

import pytest

import streamshard as ss
from tests.datasets import write_samples
from tests.specified import manifest_of

RELEASED = Path(__file__).parents[1] / "golden/version-1/tokens"


def recorded(url):
    message = manifest_of(url)
    return message.order, list(message.features)


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    source, url = ss.open(RELEASED), tmp_path / "new"
    indexing = manifest_of(RELEASED).indexing
    ss.convert(source, url, length=indexing.length or None, index=list(indexing.fields), workers=0)
    return url


def test_a_new_dataset_has_order_2_among_its_features(new, tmp_path):
    assert recorded(new) == recorded(write_samples(tmp_path / "one", [{"a": 1}])) == (2, ["order 2"])
    assert recorded(write_samples(tmp_path / "two", [{"a": 1, "b": 2}], length=["a", "b"]))[1] == [
        "order 2",
        "several lengths",
    ]


def test_an_append_or_a_merge_inherits_no_order(old, new, tmp_path):
    assert recorded(old) == (0, [])
    ss.merge([old, new], tmp_path / "merged")
    ss.convert(ss.open(old).take([0, 1]), old, append=True, workers=0)
    assert recorded(old) == recorded(tmp_path / "merged") == (2, ["order 2"])


def test_a_cursor_of_order_1_goes_on_after_an_append(old):
    loader = ss.Loader(ss.Dataset(old, batch_size=4, order=1, with_ids=True))
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    rest = [batch["_id"].tolist() for batch in batches]
    write_samples(old, ss.open(old).take([0, 1]), mode="append")
    resumed = ss.Loader(ss.Dataset(old, batch_size=4, with_ids=True))
    resumed.load_state_dict(state)
    assert [batch["_id"].tolist() for batch in resumed] == rest
