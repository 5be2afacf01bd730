"""`collate=` puts the user's function in the place of the Dataset's batching."""

import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain, write_tokens
from tests.full import slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), [3 + id % 5 for id in range(10)])


def pair(sample):
    return sample["id"], random.random()


def drawing(samples):
    return *default_collate(samples), torch.rand(1)


def test_it_gets_what_the_sample_transform_made_and_the_transform_gets_its_result(url):
    options = {"sample_transform": pair, "collate": default_collate, "transform": lambda batch: batch[0].tolist()}
    assert list(ss.Dataset(url, batch_size=5, shuffle=False, **options)) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


def test_it_is_seeded_alike_in_any_loader_and_after_a_resume(url):
    def dataset():
        return ss.Dataset(url, batch_size=4, sample_transform=pair, collate=drawing)

    batches = plain(list(ss.Loader(dataset())))
    assert len({batch[2][0] for batch in batches}) == 3
    assert plain(list(ss.Loader(dataset(), num_workers=2))) == batches
    assert plain(list(DataLoader(dataset(), batch_size=None, num_workers=2))) == batches
    assert_resumes_at_every_step(lambda: ss.Loader(dataset()))


def test_it_runs_in_the_workers_without_any_transform(url):
    dataset = ss.Dataset(url, max_tokens=20, collate=lambda samples: (os.getpid(), [one["id"] for one in samples]))
    processes, ids = zip(*ss.Loader(dataset, num_workers=1), strict=True)
    assert os.getpid() not in processes
    assert list(ids) == [ss.Dataset(url, max_tokens=20).ids(n) for n in range(len(ids))]


def test_filler_is_marked_in_a_mapping_and_refused_otherwise(url):
    options = {"batch_size": 1, "rank": 2, "world_size": 3, "sample_transform": pair}
    batches = list(ss.Dataset(url, collate=lambda samples: {"n": len(samples)}, with_ids=True, **options))
    assert [batch["_filler"].item() for batch in batches] == [False, False, False, True]
    assert batches[-1]["_id"].tolist() == [-1]
    for rank in range(3):
        with pytest.raises(ss.SettingsError, match=r'has filler.*Return a dict.*tail="drop"'):
            next(iter(ss.Dataset(url, collate=default_collate, **options | {"rank": rank})))
    assert len(list(ss.Dataset(url, collate=default_collate, tail="drop", **options))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": 8, "pack_whole": False}, "Leave pack_whole out"),
        ({"pad": -1}, "Leave pad out"),
        ({"pad_to_multiple_of": 8}, "Leave pad_to_multiple_of out"),
        ({"batch_size": None}, "needs batch_size"),
        ({"collate": "pad"}, "must be a function"),
    ],
)
def test_what_cannot_go_with_it_is_refused(url, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(url, **{"batch_size": 2, "collate": list, **options})


def test_a_loaders_collate_fn_points_to_it(url):
    with pytest.raises(ss.SettingsError, match=r"Dataset\(collate=\)"):
        ss.Loader(ss.Dataset(url, batch_size=2), collate_fn=default_collate)


@slow
def test_a_hugging_face_collator_masks_alike_in_any_loader_and_after_a_resume(url):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.models.WordLevel({f"w{id}": id for id in range(200)}, unk_token="w198")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", mask_token="w199"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, pad_to_multiple_of=8)

    def dataset():
        return ss.Dataset(
            url, batch_size=4, sample_transform=lambda one: {"input_ids": one["tokens"]}, collate=collator
        )

    batches = [plain(dict(batch)) for batch in ss.Loader(dataset())]
    assert {len(row) for batch in batches for row in batch["labels"]} == {8}
    assert any(199 in row for batch in batches for row in batch["input_ids"])
    for loader in ss.Loader(dataset(), num_workers=2), DataLoader(dataset(), batch_size=None, num_workers=2):
        assert [plain(dict(batch)) for batch in loader] == batches
    assert_resumes_at_every_step(lambda: ss.Loader(dataset(), collate_fn=dict))
    moved = next(iter(ss.Loader(dataset(), device="meta")))
    assert type(moved) is transformers.BatchEncoding
    assert moved["input_ids"].is_meta and moved.labels.is_meta
