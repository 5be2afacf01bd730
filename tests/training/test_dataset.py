import copy
import itertools
import pickle
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import ids_of, long_tailed, plain, write_samples, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(200), block_size=500)


def only_batch(url, **options):
    (batch,) = ss.Dataset(url, batch_size=100, shuffle=False, **options)
    return batch


MIXED = [
    {
        "small": np.array([1, 2, 3], np.uint16),
        "frames": np.ones((2, 2), np.float32),
        "image": np.ones((1, 2), np.uint8),
        "vector": np.array([1, 2], np.float16),
        "half": torch.tensor([0.5], dtype=torch.bfloat16),
        "maybe": 4,
        "text": "a",
        "meta": {"tags": [1], "score": 0.5},
    },
    {
        "small": np.array([4], np.uint16),
        "frames": None,
        "image": np.ones((2, 1), np.uint8),
        "vector": np.array([3, 4], np.float16),
        "half": torch.tensor([1.5], dtype=torch.bfloat16),
        "text": None,
        "meta": {"tags": [], "score": 1.0},
    },
]


@pytest.mark.parametrize("sample_transform", [None, dict])
def test_a_batch_has_the_documented_keys_types_and_padding(tmp_path, sample_transform):
    batch = only_batch(write_samples(tmp_path, MIXED), pad={"small": -1, "maybe": 9}, sample_transform=sample_transform)
    assert plain(batch) == {
        "small": [[1, 2, 3], [4, -1, -1]],
        "small_lengths": [3, 1],
        "frames": [[[1, 1], [1, 1]], [[0, 0], [0, 0]]],
        "frames_valid": [True, False],
        "image": [[[1, 1], [0, 0]], [[1, 0], [1, 0]]],
        "image_lengths": [1, 2],
        "image_shapes": [[1, 2], [2, 1]],
        "vector": [[1, 2], [3, 4]],
        "half": [[0.5], [1.5]],
        "maybe": [4, 9],
        "maybe_valid": [True, False],
        "text": ["a", None],
        "meta": [{"tags": [1], "score": 0.5}, {"tags": [], "score": 1.0}],
    }
    dtypes = [batch[name].dtype for name in ("small", "frames", "image", "vector", "half", "maybe_valid")]
    assert dtypes == [torch.int64, torch.float32, torch.uint8, torch.float16, torch.bfloat16, torch.bool]


@pytest.mark.parametrize("sample_transform", [None, dict])
def test_keys_depend_on_the_dataset_and_not_on_the_batch(tmp_path, sample_transform):
    url = write_samples(tmp_path, MIXED, block_size=1)
    first, second = ss.Dataset(url, batch_size=1, sample_transform=sample_transform)
    assert first.keys() == second.keys() == only_batch(url).keys()


def test_padding_hides_the_neighbouring_sample(tmp_path):
    samples = [{"x": np.full((n, 2), np.nan), "on": [True] * n, "bytes": np.full(n, 255, np.uint8)} for n in (1, 2)]
    batch = only_batch(write_samples(tmp_path, samples), pad={"bytes": -100})
    assert batch["x"][0, 1].tolist() == [0, 0]
    assert plain([batch["on"], batch["bytes"]]) == [[[True, False], [True, True]], [[255, -100], [255, 255]]]


def test_select_makes_a_tensor_of_a_nested_field(tmp_path):
    batch = only_batch(ss.open(write_samples(tmp_path, MIXED)).select("meta.score", "meta.tags"))
    assert plain(batch) == {"meta.score": [0.5, 1.0], "meta.tags": [[1], [0]], "meta.tags_lengths": [1, 0]}


@pytest.mark.parametrize(("parsed", "dtype"), [(True, torch.float32), (False, torch.float64)])
def test_floats_from_text_batch_as_float32(tmp_path, parsed, dtype):
    text = tmp_path / "a.jsonl"
    text.write_text('{"x": 0.1}\n')
    url = tmp_path / "out"
    ss.convert(text if parsed else [{"x": 0.1}], url, workers=0)
    assert only_batch(url)["x"].dtype == dtype
    assert ss.open(url)[0] == {"x": 0.1}


def test_what_a_sample_transform_makes_is_padded(tmp_path):
    url = write_samples(tmp_path, [{"text": "ab"}, {"text": ""}])
    batch = only_batch(url, sample_transform=lambda s: {"codes": list(s["text"].encode())}, pad=-1, with_ids=True)
    assert plain(batch) == {"codes": [[97, 98], [-1, -1]], "codes_lengths": [2, 0], "_id": [0, 1]}


def test_changing_a_batch_in_place_changes_no_other(url):
    reference = plain(list(ss.Dataset(url, batch_size=7, with_ids=True)))
    for batch, expected in zip(ss.Dataset(url, batch_size=7, with_ids=True), reference, strict=True):
        assert plain(batch) == expected
        for tensor in batch.values():
            tensor.zero_()


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_a_stock_dataloader_resumes_and_then_goes_on_to_the_next_epoch(url, workers):
    reference = ss.Loader(ss.Dataset(url, batch_size=16))
    dataset = ss.Dataset(url, batch_size=16)
    dataset.load_state_dict(ss.Dataset(url, batch_size=16).state_dict(step=5))
    dataset.set_epoch(0)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers)
    assert plain(list(loader)) == plain(list(reference))[5:]
    assert plain(list(dataset)) == plain(list(reference))


STOCK = [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}]


@pytest.mark.parametrize("options", STOCK, ids=str)
@pytest.mark.parametrize("batch_size", [8, 100])
def test_each_iteration_of_a_stock_dataloader_is_the_next_epoch(url, options, batch_size):
    dataset, reference = (ss.Dataset(url, batch_size=batch_size) for _ in range(2))
    loader, reference = DataLoader(dataset, batch_size=None, **options), ss.Loader(reference)
    for epoch in range(3):
        # The second epoch never asks for the batch after its last.
        batches = list(itertools.islice(loader, len(dataset) if epoch == 1 else None))
        assert (dataset.epoch, dataset.state_dict(step=0)) == (epoch, reference.state_dict())
        assert plain(batches) == plain(list(reference))


@pytest.mark.parametrize("options", STOCK, ids=str)
def test_an_iteration_that_was_broken_off_or_an_epoch_that_was_chosen_comes_again(url, options):
    dataset = ss.Dataset(url, batch_size=8)
    loader, first = DataLoader(dataset, batch_size=None, **options), plain(list(ss.Dataset(url, batch_size=8)))
    next(iter(loader))
    assert plain(list(loader)) == first
    dataset.set_epoch(0)
    assert plain(list(itertools.islice(loader, len(first) - 1))) == first[:-1]
    dataset.set_epoch(0)
    assert plain(list(loader)) == first


class Endless(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        while True:
            yield from self.dataset


def start_late(worker):
    time.sleep(0.3 * worker)


def test_workers_that_cycle_through_a_dataset_give_each_epoch_once(url):
    reference = ss.Loader(ss.Dataset(url, batch_size=50))
    loader = DataLoader(Endless(ss.Dataset(url, batch_size=50)), None, num_workers=2, worker_init_fn=start_late)
    assert plain(list(itertools.islice(loader, 20))) == plain([batch for _ in range(5) for batch in reference])


@pytest.mark.parametrize("clone", [lambda d: d, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))])
def test_set_epoch_reaches_persistent_workers(url, clone):
    dataset, reference = clone(ss.Dataset(url, batch_size=16)), ss.Loader(ss.Dataset(url, batch_size=16))
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert plain(list(loader)) == plain(list(reference))


def test_state_dict_is_right_or_raises(url):
    dataset = ss.Dataset(url, batch_size=16)
    for step, _ in enumerate(dataset, 1):
        assert dataset.state_dict() == dataset.state_dict(step=step)
    dataset.set_epoch(1)
    next(iter(DataLoader(dataset, batch_size=None, num_workers=1)))
    with pytest.raises(ss.StreamshardError, match=r"Loader.*step="):
        dataset.state_dict()


@pytest.mark.parametrize("workers", [0, 1])
def test_batching_the_batches_again_is_caught(url, workers):
    with pytest.raises(ss.SettingsError, match="batch_size=None"):
        next(iter(DataLoader(ss.Dataset(url, batch_size=4), num_workers=workers)))


def test_a_dataloader_may_batch_single_samples(url):
    batches = list(DataLoader(ss.Dataset(ss.open(url).select("id")), batch_size=16, num_workers=2))
    assert sorted(ids_of(batches, "id")) == list(range(200))


@pytest.mark.filterwarnings("error:3 workers do not divide")
def test_a_worker_count_that_wastes_reads_warns(url):
    batches = iter(DataLoader(ss.Dataset(url, batch_size=2, buffer_size=5000), batch_size=None, num_workers=3))
    with pytest.raises(UserWarning, match="lanes"):
        next(batches)
    assert list(batches)


def test_rank_comes_from_the_launcher(url, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert ss.Dataset(url, batch_size=5).ids(0) == ss.Dataset(url, batch_size=5, rank=0, world_size=4).ids(0, rank=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 20}, r'where\("_length", "<=", 20\)'),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"batch_size": [6, 4]}, "2 sizes, but the world size is 1"),
        ({"bucket": True}, "needs batch_size"),
        ({"tail": "pad"}, "'even'"),
        ({"buffer_size": "lots"}, "256MiB"),
        ({"rank": 2, "world_size": 2}, "rank"),
        ({"world_size": 2}, "needs rank"),
        ({"virtual_ranks": 3, "rank": 0, "world_size": 2}, "multiple"),
        ({"pad": {"token": 1}}, "not a field"),
        ({"pad": 0.5}, "does not fit"),
        ({"transform": "flip"}, "callable"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(url, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(url, **options)


def test_a_field_is_never_overwritten_by_a_key_of_the_batch(tmp_path):
    url = write_samples(tmp_path, [{"x": [1], "x_lengths": 7}, {"x": [], "x_lengths": 8}])
    with pytest.raises(ss.SettingsError, match="x_lengths"):
        ss.Dataset(url, batch_size=2)


def test_a_buffer_too_small_for_the_budget_warns(tmp_path):
    url = write_tokens(tmp_path, long_tailed(3000), block_size=500)
    with pytest.warns(UserWarning, match="fill only"):
        ss.Dataset(url, max_tokens=1024, buffer_size=10_000)
