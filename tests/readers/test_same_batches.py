"""A reader process changes nothing that a training loop can see."""

import datetime
import itertools
import pickle
import random
import sys

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import long_tailed, plain, write_samples, write_tokens
from tests.full import slow
from tests.loading.test_skipping import damage
from tests.readers.children import reader_ids
from tests.readers.test_shared_memory import home_of, shared_bytes

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="readers need memfd"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("readers"),
]


def sample(number, length):
    return {
        "tokens": np.arange(number, number + length, dtype=np.uint16),
        "vector": np.full(600, number, np.float32),
        "half": torch.full([3], number % 7, dtype=torch.bfloat16),
        "maybe": None if number % 5 == 0 else number,
        "text": f"sample {number}",
        "blob": bytes([number % 256]) * 20_000,
        "nested": [{"at": datetime.datetime(2020, 1, 1 + number % 28), "box": np.ones(2) * number}],
        **{f"column{column}": number * column for column in range(5)},
    }


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    samples = itertools.starmap(sample, enumerate(long_tailed(400, longest=900)))
    return write_samples(tmp_path_factory.mktemp("mixed"), samples, block_size=40_000)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), long_tailed(6000, longest=900), block_size=2000)


def noisy_sample(sample):
    return {"tokens": sample["tokens"], "noise": random.random(), "size": len(sample["blob"])}


def noisy_batch(batch):
    return batch | {"noise": torch.rand(2)}


WAYS = {
    "padded": ({"batch_size": 16}, {}),
    "packed": ({"batch_size": 4, "pack": 1024}, {}),
    "sample_transform": ({"batch_size": 16, "sample_transform": noisy_sample}, {}),
    "workers": ({"batch_size": 16, "sample_transform": noisy_sample}, {"num_workers": 2}),
    "budget": ({"max_tokens": 4000}, {}),
    "single samples": ({}, {}),
    "transform": ({"batch_size": 16, "transform": noisy_batch}, {}),
    "transform in workers": ({"batch_size": 16, "transform": noisy_batch}, {"num_workers": 1}),
    "collate": ({"batch_size": 16, "collate": len}, {}),
    "collate_fn": ({"batch_size": 16}, {"collate_fn": noisy_batch}),
    "spawned": ({"batch_size": 16, "transform": noisy_batch}, {"num_workers": 1, "multiprocessing_context": "spawn"}),
}


@pytest.mark.parametrize("way", [pytest.param(way, marks=[slow] * (n > 3)) for n, way in enumerate(WAYS)])
def test_batches_cursors_and_metrics_equal_those_of_threads(url, way):
    batching, options = WAYS[way]
    source = ss.open(url) if way == "padded" else ss.open(url).select("tokens", "vector", "text", "blob")
    threads = ss.Loader(
        ss.Dataset(source, with_ids=True, **batching), num_workers=0, collate_fn=options.get("collate_fn")
    )
    expected = [(plain(batch), threads.state_dict()) for _ in range(2) for batch in threads]
    assert not reader_ids()
    loader = ss.Loader(ss.Dataset(source, with_ids=True, **batching), **options)
    kept = [(batch, loader.state_dict()) for _ in range(2) for batch in loader]
    assert [(plain(batch), state) for batch, state in kept] == expected
    assert len(reader_ids()) == 1
    assert [loader.metrics()[key] for key in ("steps", "padding")] == [
        threads.metrics()[key] for key in ("steps", "padding")
    ]


def language_model(url, workers, **options):
    options = {"batch_size": 4, "pack": 1024, "transform": ss.transforms.causal_lm()} | options
    return ss.Loader(ss.Dataset(url, **options), num_workers=workers)


@slow
def test_two_readers_share_the_lanes_and_read_each_block_once(tokens):
    options = {"pack": None, "batch_size": 8, "buffer_size": 2_000_000}
    threads, loader = language_model(tokens, 0, **options), language_model(tokens, 2, **options)
    assert plain(list(loader)) == plain(list(threads))
    assert len(reader_ids()) == 2
    assert loader.metrics()["bytes_fetched"] == threads.metrics()["bytes_fetched"]
    for step in (len(loader) - 1, 5):
        for one in (loader, threads):
            one.seek(step)
        assert plain(list(loader)) == plain(list(threads))


def test_a_reader_runs_the_ready_made_transforms_without_torch_and_outlives_an_epoch(tokens):
    loader = language_model(tokens, None)
    batch = next(iter(loader))
    (reader,) = reader_ids()
    assert "memfd:streamshard" in home_of(batch["labels"])
    assert plain(list(loader)) == plain(list(language_model(tokens, 0)))
    list(loader)
    assert reader_ids() == [reader]
    with open(f"/proc/{reader}/maps") as maps:
        assert "libtorch" not in maps.read()


@slow
def test_iterations_that_are_broken_off_or_overlap_keep_their_batches_and_give_their_memory_back(tokens):
    expected, loader = plain(list(language_model(tokens, 0))), language_model(tokens, None)
    before = shared_bytes()
    for _ in range(30):
        assert plain(list(itertools.islice(loader, 9))) == expected[:9]
    assert shared_bytes() - before < 12 << 20
    pairs = zip(itertools.islice(loader, 20), itertools.islice(loader, 20), strict=True)
    assert [plain(list(pair)) for pair in pairs] == [[batch, batch] for batch in expected[:20]]


def test_an_edited_recipe_goes_on_with_another_world_size(tokens):
    def loader(weight, world_size, workers):
        recipe = ss.Recipe(
            {"a": tokens, "b": ss.open(tokens).where("_length", "<", 50)},
            [ss.Phase(steps=40, weights={"a": weight, "b": 1})],
        )
        dataset = ss.Dataset(recipe, batch_size=2, pack=256, rank=1, world_size=world_size)
        return ss.Loader(dataset, num_workers=workers)

    state = loader(1, 2, 0).dataset.state_dict(step=7)
    threads, process = loader(3, 3, 0), loader(3, 3, None)
    for one in (threads, process):
        one.load_state_dict(state)
    assert plain(list(process)) == plain(list(threads))
    assert (len(reader_ids()), process.state_dict()) == (1, threads.state_dict())


def test_damage_raises_with_its_type_and_place_at_its_step(tmp_path):
    url = write_tokens(tmp_path, long_tailed(3000), block_size=2000)
    damage(tmp_path, 60)
    outcomes = []
    for workers in (0, None):
        loader = ss.Loader(ss.Dataset(url, batch_size=4, shuffle=False, buffer_size=20_000), num_workers=workers)
        with pytest.raises(ss.CorruptDataError) as raised:
            list(loader)
        outcomes.append((loader.step, str(raised.value), raised.value.shard, raised.value.offset))
    assert outcomes[0] == outcomes[1]
    assert loader.step > 0
    loader = ss.Loader(ss.Dataset(url, batch_size=4, on_corrupt="skip"))
    with pytest.warns(UserWarning, match="Skipping samples"):
        list(loader)
    assert loader.metrics()["damaged_blocks"] == 1


def test_an_error_of_a_ready_made_transform_comes_after_the_batches_before_it(tmp_path):
    samples = [{"tokens": [1, 2, 3], "labels": [1, 2, 9 if number == 21 else 3]} for number in range(40)]
    loader = language_model(write_samples(tmp_path, samples), None, batch_size=1, pack=None, shuffle=False)
    with pytest.raises(ss.SettingsError, match="labels="):
        list(loader)
    assert (loader.step, len(reader_ids())) == (21, 1)


def test_a_copy_of_a_loader_starts_a_reader_of_its_own(tokens):
    loader = language_model(tokens, None)
    next(iter(loader))
    copy = pickle.loads(pickle.dumps(loader))
    assert plain(list(copy)) == plain(list(loader))
    assert len(reader_ids()) == 2
