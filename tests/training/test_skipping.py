"""`on_error=` decides what becomes of a sample whose sample_transform fails."""

import random
import sys
import traceback

import numpy as np
import pytest
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:Skipped sample", "ignore:.*--eos")
BAD = {0, 1, 2, 3, 9, 14}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), [3 + id % 7 for id in range(21)])


def decode(sample):
    if sample["id"] in BAD and sample["id"] % 2:
        raise OSError(5, "broken JPEG")
    return None if sample["id"] in BAD else sample


def jitter(sample):
    return sample | {"noise": random.random()}


def skipping(source, **options):
    return ss.Dataset(source, sample_transform=[decode, jitter], on_error="skip", with_ids=True, **options)


def real_ids(batches):
    return [id for batch in batches for id in np.ravel(batch["_id"]).tolist() if id >= 0]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2},
        {"max_tokens": 16},
        {"batch_size": 2, "pack": 6},
        {"batch_size": 2, "collate": lambda samples: {"id": [one["id"] for one in samples]}},
    ],
)
def test_every_other_sample_comes_in_equal_steps(url, order, options):
    loaders = [ss.Loader(skipping(url, rank=rank, world_size=2, order=order, **options)) for rank in (0, 1)]
    steps, (first, second) = len(loaders[0]), map(list, loaders)
    assert len(first) == len(second) == steps
    assert len({frozenset(batch) for batch in first + second}) == 1
    ids = real_ids(first + second)
    assert sorted(set(ids) if "pack" in options else ids) == sorted(set(range(21)) - BAD)
    assert all(np.all(np.asarray(batch["_filler"])) == (not real_ids([batch])) for batch in first + second)
    assert sum(loader.metrics()["skipped_samples"] for loader in loaders) == len(BAD)
    if "pack" in options:
        tokens = sum(batch["tokens_lengths"].sum() for batch in first + second if real_ids([batch]))
        assert tokens == sum(3 + id % 7 for id in range(21) if id not in BAD)


def test_filler_warnings_and_counts_are_the_same_with_workers_and_after_a_resume(url):
    def dataset():
        return skipping(url, batch_size=4, shuffle=False)

    batches, loader = plain(list(dataset())), ss.Loader(dataset(), num_workers=2, device="cpu")
    assert (batches[0]["_id"], batches[0]["_filler"]) == ([-1], [True])
    with pytest.warns(UserWarning, match="Skipped") as caught:
        seen = [(plain(batch), loader.metrics()["skipped_samples"]) for batch in loader]
    assert seen == list(zip(batches, [4, 4, 5, 6, 6, 6], strict=True))
    assert [str(one.message) for one in caught if "Skipped" in str(one.message)][-2:] == [
        "Skipped sample 9: sample_transform raised OSError(5, 'broken JPEG').",
        "Skipped sample 14: sample_transform returned None.",
    ]
    assert plain(list(DataLoader(dataset(), batch_size=None, num_workers=2))) == batches
    assert_resumes_at_every_step(lambda: ss.Loader(dataset()), epochs=1)


def test_a_recipe_skips_and_names_the_source(url, tmp_path):
    sources = {"web": url, "code": ss.open(write_tokens(tmp_path, [4] * 9, first_id=50)).where("label", ">", 2)}
    recipe = ss.Recipe(sources, [ss.Phase(steps=20), ss.Phase(steps=5, batch_size=2)], by="samples")
    with pytest.warns(UserWarning, match=r"Skipped sample \d+ of source 'web'"):
        batches = plain(list(ss.Loader(skipping(recipe, batch_size=1))))
    assert len(batches) == 25
    assert any(batch["_filler"] == [True] for batch in batches)
    assert not BAD & {id for batch in batches for id in batch["id"]}
    assert all(batch["_source"] == [int(id >= 50) for id in batch["id"]] for batch in batches)
    resumed = ss.Loader(skipping(recipe, batch_size=1))
    resumed.seek(7)
    assert plain(list(resumed)) == batches[7:]


@pytest.mark.parametrize("every", [5, None])
def test_a_run_that_skips_most_samples_stops_and_says_why(tmp_path, every):
    def rarely(sample):
        return sample if every and sample["id"] % every == 0 else sample["imgae"]

    dataset = ss.Dataset(write_tokens(tmp_path, [2] * 300), batch_size=20, sample_transform=rarely, on_error="skip")
    with pytest.raises(ss.StreamshardError, match=r"most .*samples.*KeyError\('imgae'\)"):
        list(ss.Loader(dataset))


@pytest.mark.parametrize("workers", [0, 1])
def test_without_skip_the_users_error_comes_with_the_samples_id(url, workers, caplog):
    dataset = ss.Dataset(ss.open(url).where("label", "in", [4, 5]), batch_size=2, sample_transform=decode)
    with pytest.raises(OSError, match="broken JPEG") as caught:
        list(ss.Loader(dataset, num_workers=workers))
    assert workers or caught.value.args == (5, "broken JPEG")
    if sys.version_info >= (3, 11) or not workers:
        assert "for sample 9." in "".join(traceback.format_exception(caught.value)) + caplog.text
