import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import streamshard as ss
from streamshard._proto import format_pb2
from streamshard.format import manifest
from tests.cli.running import written

RELEASED = Path(__file__).parents[1] / "golden/version-1/tokens"


def recorded(url):
    message = format_pb2.Manifest.FromString((url / "manifest.pb").read_bytes()[8:-4])
    return message.order, list(message.features)


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "old")


@pytest.fixture
def new(tmp_path):
    source, url = ss.open(RELEASED), tmp_path / "new"
    ss.convert(source, url, length=source.length_field, index=source.manifest.indexing.fields, workers=0)
    return url


def test_a_new_dataset_has_order_2_among_its_features(new, tmp_path):
    assert recorded(new) == recorded(written(tmp_path / "one", [{"a": 1}])) == (2, ["order 2"])
    assert recorded(written(tmp_path / "two", [{"a": 1, "b": 2}], length=["a", "b"]))[1] == [
        "order 2",
        "several lengths",
    ]


def test_an_append_keeps_the_order(old, new):
    samples = ss.open(old).take([0, 1])
    for url, other, expected in ((old, new, (0, [])), (new, old, (2, ["order 2"]))):
        written(url, samples, mode="append")
        ss.convert(samples, url, append=True, workers=0)
        ss.merge([other], url, append=True)
        assert recorded(url) == expected


def test_an_overwrite_keeps_the_order_only_for_the_same_data(tmp_path):
    contents = ss.open(written(tmp_path, [{"a": 1}])).manifest
    (tmp_path / "manifest.pb").write_bytes(manifest.encode(replace(contents, order=1)))
    assert recorded(written(tmp_path, [{"a": 1}], mode="overwrite")) == (0, [])
    ss.convert([{"a": 1}], tmp_path, overwrite=True, workers=0)
    assert recorded(tmp_path) == (0, [])
    assert recorded(written(tmp_path, [{"a": 2}], mode="overwrite")) == (2, ["order 2"])


def test_a_mix_or_merge_takes_the_lowest_order(old, new, tmp_path):
    for urls, order in (([old, new], 1), ([new, old], 1), ([new, new], 2)):
        merged = tmp_path / "-".join(url.name for url in urls)
        ss.merge(urls, merged)
        assert ss.open(merged).order == ss.mix(list(map(ss.open, urls)), weights=[1, 1]).order == order
