"""A dataset of several shards, to add fields to."""

import pytest

import streamshard as ss
from tests.datasets import plain, write_samples
from tests.full import slow
from tests.specified import blocks_of, shards_of

COUNT = 60
SMALL = {"block_size": 60, "shard_size": 1800}


def documents(url, first=0, count=COUNT, **options):
    samples = [
        {"id": n, "key": f"{n:04}", "tokens": [n] * (1 + n % 7), "meta": {"lang": ["en", "de", None][n % 3]}}
        for n in range(first, first + count)
    ]
    return write_samples(url, samples, **SMALL, **options)


@pytest.fixture
def url(tmp_path):
    url = documents(tmp_path / "data")
    assert 2 < len(shards_of(url)) < len(blocks_of(url))
    return url


def values_of(url, name, **options):
    return [plain(sample[name]) for sample in ss.open(url, **options).select(name)]


@pytest.fixture(params=["disk", pytest.param("s3", marks=slow)])
def place(request, tmp_path):
    """A dataset's URL, and the keywords that reach it."""
    s3 = request.getfixturevalue("s3") if request.param == "s3" else None
    url, options = (s3.url, {"storage_options": s3.options}) if s3 else (tmp_path / "data", {})
    return documents(url, **options), options
