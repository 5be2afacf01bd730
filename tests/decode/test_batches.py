"""Decoding keeps every promise, wherever it runs."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain
from tests.decode.pictures import encoded, picture, stored
from tests.full import slow

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Skipped", "ignore:2 workers")
DECODE = {"data": ss.decode.Image(12, crop="random", flip=True)}
BROKEN = {0, 1, 2, 3, 9}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return stored(
        tmp_path_factory.mktemp("photos"), [encoded(picture(160, 120, seed), quality=100) for seed in range(24)]
    )


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    files = [b"nothing" if number in BROKEN else encoded(picture(30, 20)) for number in range(24)]
    return stored(tmp_path_factory.mktemp("damaged"), files)


def make(url, **options):
    return ss.Dataset(url, **{"batch_size": 4, "decode": DECODE, **options})


def test_crops_differ_between_epochs_and_repeat_after_a_resume(url):
    loader = ss.Loader(make(url, shuffle=False))
    first, second = list(loader), list(loader)
    assert list(first[0]) == ["data", "number"]
    assert not torch.equal(first[0]["data"], second[0]["data"])
    assert_resumes_at_every_step(lambda: ss.Loader(make(url)))


@pytest.mark.parametrize(("dtype", "pad", "label"), [(np.uint8, 0, -100), (np.uint8, {"labels": 9}, 0), (bool, 0, 0)])
def test_filler_for_a_damaged_batch_ignores_only_labels_that_are_padded_so(damaged, dtype, pad, label):
    def add_labels(sample):
        return sample | {"labels": np.zeros(2, dtype)}

    batch = next(iter(make(damaged, shuffle=False, on_error="skip", pad=pad, sample_transform=add_labels)))
    assert batch["_filler"].tolist() == [True] and batch["labels"].tolist() == [[label] * 2]


def test_the_pixels_are_the_same_in_every_kind_of_process(url):
    expected = plain(list(ss.Loader(make(url))))
    loaders = [
        make(url),
        DataLoader(make(url), batch_size=None, num_workers=2),
        ss.Loader(make(url, transform=dict), num_workers=2),
        ss.Loader(make(url, sample_transform=dict)),
    ]
    assert [plain(list(loader)) for loader in loaders] == [expected] * len(loaders)


@slow
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=str)
@pytest.mark.parametrize("transform", [None, dict])
def test_a_reader_gives_them_too(url, readers, options, transform):
    loader = ss.Loader(make(url, transform=transform), **options)
    assert plain(list(loader)) == plain(list(make(url)))


def test_it_comes_after_sample_transform_and_before_transform(url):
    def rename(sample):
        return {"photo": sample["data"]}

    def scale(batch):
        return batch["photo"] / 255

    batch = next(iter(make(url, sample_transform=rename, decode={"photo": DECODE["data"]}, transform=scale)))
    assert (batch.shape, batch.dtype) == ((4, 3, 12, 12), torch.float32)
    with pytest.raises(ss.SettingsError, match="after sample_transform the samples have no such field"):
        list(make(url, sample_transform=rename))


def test_single_samples_and_a_collator_get_decoded_samples(url):
    decode = {"data": ss.decode.Image(12)}
    expected = torch.cat([batch["data"] for batch in make(url, decode=decode, shuffle=False)])
    singles = list(make(url, decode=decode, shuffle=False, batch_size=None))
    collated = list(make(url, decode=decode, shuffle=False, collate=default_collate))
    assert list(singles[0]) == list(collated[0]) == ["data", "number"]
    assert torch.equal(torch.stack([sample["data"] for sample in singles]), expected)
    assert torch.equal(torch.cat([batch["data"] for batch in collated]), expected)


@pytest.mark.parametrize("options", [{}, {"sample_transform": dict}, {"collate": default_collate}], ids=range(3))
def test_skipping_keeps_the_ranks_in_step_and_loses_only_the_broken_files(damaged, options):
    options = options | {"on_error": "skip", "shuffle": False, "with_ids": True, "world_size": 2}
    loaders = [ss.Loader(make(damaged, rank=rank, **options)) for rank in range(2)]
    with pytest.warns(UserWarning, match='Skipped sample 9: "data" cannot be decoded'):
        epochs = list(map(list, loaders))
    assert list(map(len, epochs)) == [3, 3]
    batches = epochs[0] + epochs[1]
    assert (batches[0]["_filler"].tolist(), batches[0]["_id"].tolist()) == ([True], [-1])
    numbers = [number for batch in batches for number in batch["number"][~batch["_filler"]].tolist()]
    assert numbers == sorted(set(range(24)) - BROKEN)
    assert all(len(batch["data"]) == len(batch["number"]) for batch in batches)
    assert loaders[0].metrics()["skipped_samples"] == len(BROKEN)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": ss.decode.Image(8)}, "a dict of decoders"),
        ({"decode": {"data": ss.decode.Image}}, "a dict of decoders"),
        ({"decode": {"number": ss.decode.Image(8)}}, "no field of bytes. Those are: data"),
    ],
    ids=range(3),
)
def test_a_wrong_decode_is_refused_when_the_dataset_is_made(url, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        make(url, **options)
