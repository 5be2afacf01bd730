"""What a change to a dataset, and cleaning up after it, do to a job that has it open."""

import json

import pytest

import streamshard as ss
from tests.cli.running import output
from tests.curating.conftest import COUNT, documents
from tests.datasets import plain
from tests.full import slow

IDS = list(range(COUNT))
CHANGES = {
    "replace": lambda url, options: ss.add_fields(url, {"x": [-id for id in IDS]}, replace=True, **options),
    "drop": lambda url, options: ss.drop_fields(url, "x", **options),
    "overwrite": lambda url, options: documents(url, 1000, mode="overwrite", **options),
}
LOADERS = [0, pytest.param(None, marks=slow), pytest.param(2, marks=slow)]


def clean(url, options):
    return output("clean", url, "--storage-options", json.dumps(options.get("storage_options", {})))


def values(batches):
    return sorted(pair for batch in batches for pair in zip(batch["id"].tolist(), batch["x"].tolist(), strict=True))


@pytest.mark.parametrize("workers", LOADERS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_job_keeps_its_values_or_is_told_why_not(place, change, workers):
    url, options = place
    ss.add_fields(url, {"x": IDS, "y": IDS}, index="x", **options)

    def loader():
        dataset = ss.Dataset(ss.open(url, **options).where("x", ">", 9), batch_size=4)
        return ss.Loader(dataset, num_workers=workers)

    running = loader()
    waiting = loader()
    batches = iter(running)
    first = next(batches)
    CHANGES[change](url, options)
    expected = [(id, id) for id in IDS[10:]]
    assert values([first, *batches]) == expected
    assert values(running) == expected
    clean(url, options)
    with pytest.raises(ss.NotFoundError, match=r"replaced or dropped.*streamshard clean"):
        values(waiting)


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_that_holds_both_versions_gives_each_job_its_own(place, tmp_path, change):
    url, options = place
    ss.add_fields(url, {"x": IDS}, **options)
    cached = {"cache_dir": tmp_path / "cache", **options}
    running = ss.Loader(ss.Dataset(ss.open(url, **cached), batch_size=4), num_workers=0)
    CHANGES[change](url, options)
    assert plain(list(ss.open(url, **cached))) == plain(list(ss.open(url, **options)))
    assert values(running) == [(id, id) for id in IDS]
