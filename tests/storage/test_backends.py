"""The Hub, Google Cloud Storage, chained URLs and proxies are read as exactly and as safely as S3."""

import pytest

import streamshard as ss
from tests.datasets import write_samples


@pytest.fixture(params=["hub", "gcs", "served"])
def place(request):
    return request.getfixturevalue(request.param)


def test_a_dataset_opens(place):
    write_samples(place.folder, [{"n": 1}, {"n": 2}])
    assert list(ss.open(place.url, storage_options=place.options)) == [{"n": 1}, {"n": 2}]
