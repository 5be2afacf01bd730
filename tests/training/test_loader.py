import multiprocessing
import os
import random
import threading

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import streamshard as ss
from tests.datasets import (
    assert_resumes_at_every_step,
    bytes_read_by,
    ids_of,
    long_tailed,
    plain,
    tokens_of,
    write_samples,
    write_tokens,
)
from tests.full import cases, slow
from tests.specified import shards_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Batches will fill")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(101), block_size=500, shard_size=12_000)


def add_noise(item):
    return {**item, "noise": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}


def note_process(batch):
    return {**batch, "process": os.getpid()}


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"batch_size": 8, "bucket": True, "buffer_size": 3000, "rank": 1, "world_size": 2},
        {"max_tokens": 900, "buffer_size": "6KB", "rank": 2, "world_size": 3},
        {"batch_size": 30, "shuffle": False, "tail": "drop"},
        {"batch_size": 30, "sample_transform": add_noise, "transform": [dict, add_noise]},
        {"rank": 6, "world_size": 7},
        {"batch_size": 9, "virtual_ranks": 4, "rank": 1, "world_size": 2},
    ],
)
def test_resumes_exactly_at_every_step(url, options):
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, with_ids=True, **options)))


def test_resumes_exactly_with_workers(url):
    def make():
        return ss.Loader(ss.Dataset(url, batch_size=40, transform=add_noise), num_workers=2)

    assert_resumes_at_every_step(make)


@hypothesis.settings(max_examples=cases(25))
@given(
    st.lists(st.integers(0, 40), max_size=60),
    st.sampled_from([1, 2, 3, 7]),
    st.integers(0, 4),
    st.sampled_from([{"batch_size": 3}, {"batch_size": 4, "bucket": True}, {"max_tokens": 64}]),
    st.sampled_from([None, 500]),
    st.booleans(),
)
@hypothesis.example([], 2, 1, {"max_tokens": 64}, None, False)
@hypothesis.example([5], 3, 2, {"batch_size": 3}, None, True)
@hypothesis.example([0, 0], 7, 0, {"max_tokens": 64}, None, False)
def test_ranks_and_workers_deliver_each_sample_once_with_its_tokens(
    tmp_path_factory, lengths, world_size, workers, batching, buffer_size, stock
):
    url = write_tokens(tmp_path_factory.mktemp("data"), lengths, block_size=200)
    seen, counts = [], set()
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "buffer_size": buffer_size, **batching}
        dataset = ss.Dataset(url, with_ids=True, transform=dict, **options)
        count = workers if rank == world_size - 1 else 0
        loader = (
            torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=count)
            if stock
            else ss.Loader(dataset, num_workers=count)
        )
        counts.add(len(loader))
        batches = list(loader)
        counts.add(len(batches))
        for step, batch in enumerate(batches):
            assert batch["_id"].tolist() == dataset.ids(step)
            assert batch.keys() == batches[0].keys()
            assert (batch["_id"] == -1).tolist() == batch.get("_filler", torch.zeros(len(batch["id"]))).tolist()
            for sample, row in zip(batch["id"].tolist(), batch["tokens"].tolist(), strict=True):
                assert row == [*tokens_of(sample, lengths[sample]), *[0] * (len(row) - lengths[sample])]
        seen += ids_of(batches)
    assert len(counts) == 1
    assert sorted(sample for sample in seen if sample >= 0) == list(range(len(lengths)))


def three_epochs(url, **options):
    loader = ss.Loader(ss.Dataset(url, max_tokens=1000, buffer_size=5000, transform=add_noise), **options)
    return [plain(list(loader)) for _ in range(3)]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_workers_change_neither_the_order_nor_the_transforms(url, options):
    reference = three_epochs(url)
    assert len({tuple(ids_of(epoch, "id")) for epoch in reference}) == 3
    assert three_epochs(url, **options) == reference


def test_every_worker_gets_transforms_to_run(url):
    batches = list(ss.Loader(ss.Dataset(url, batch_size=4, transform=note_process), num_workers=5))
    assert len({batch["process"] for batch in batches} - {os.getpid()}) == 5


def test_the_callers_random_state_is_left_alone(url):
    def draws_after(work):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        work()
        return add_noise({})["noise"].tolist()

    for workers in (0, 1):
        loader = ss.Loader(ss.Dataset(url, batch_size=50, sample_transform=add_noise), num_workers=workers)
        assert draws_after(lambda loader=loader: list(loader)) == draws_after(lambda: None)


def test_transforms_draw_anew_for_each_sample_rank_and_epoch(url):
    noise = []
    for rank in range(2):
        loader = ss.Loader(ss.Dataset(url, batch_size=8, sample_transform=add_noise, rank=rank, world_size=2))
        noise += [value for _ in range(2) for batch in loader for value in batch["noise"].flatten().tolist()]
    assert len(set(noise)) == len(noise) == 2 * 101 * 3


def test_epoch_and_step_follow_what_was_received(url):
    loader = ss.Loader(ss.Dataset(url, batch_size=40, transform=dict), num_workers=1)
    assert [(loader.epoch, loader.step, len(loader)) for _ in loader] == [(0, 1, 3), (0, 2, 3), (1, 0, 3)]
    second = plain(list(loader))
    loader.set_epoch(1)
    assert plain(next(iter(loader))) == plain(next(iter(loader))) == second[0]
    loader.seek(loader.step)
    assert plain(list(loader)) == second[1:]


def test_a_loaded_position_survives_set_epoch_and_an_unused_iter(url):
    reference = ss.Loader(ss.Dataset(url, batch_size=10))
    state = reference.dataset.state_dict(step=4)
    loader = ss.Loader(ss.Dataset(url, batch_size=10))
    loader.load_state_dict(state)
    loader.set_epoch(0)
    loader.dataset.set_epoch(0)
    iter(loader)
    assert (loader.step, len(loader)) == (4, 11)
    assert plain(list(loader)) == plain(list(reference))[4:]
    loader.load_state_dict(state)
    loader.dataset.set_epoch(1)
    assert plain(list(loader)) == plain(list(reference))


def test_an_empty_epoch_still_ends(tmp_path):
    loader = ss.Loader(ss.Dataset(write_samples(tmp_path, []), batch_size=4))
    assert (len(loader), list(loader), loader.epoch) == (0, [], 1)


def test_the_state_is_small_and_the_same_on_all_ranks(url):
    states = []
    for rank in range(3):
        loader = ss.Loader(ss.Dataset(url, max_tokens=900, rank=rank, world_size=3))
        states.append([loader.state_dict() for _ in loader])
    assert states[0] == states[1] == states[2]
    assert all(list(state) == ["cursor"] and len(state["cursor"]) < 100 for state in states[0])


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 1}, "seed was 0 and is now 1"), ({"shuffle": False}, "shuffle"), ({"bucket": True}, "bucket")],
)
def test_a_cursor_with_other_settings_is_refused(url, change, named):
    state = ss.Dataset(url, batch_size=4).state_dict(step=2)
    with pytest.raises(ss.CursorMismatchError, match=named):
        ss.Loader(ss.Dataset(url, batch_size=4, **change)).load_state_dict(state)


def test_a_cursor_follows_the_samples_and_not_their_place(url, tmp_path):
    state = ss.Dataset(url, batch_size=4).state_dict(step=2)
    again = ss.Loader(ss.Dataset(write_tokens(tmp_path / "a", long_tailed(101), block_size=500), batch_size=4, pad=9))
    again.load_state_dict(state)
    assert again.step == 2
    other = ss.Loader(ss.Dataset(write_tokens(tmp_path / "b", long_tailed(101), first_id=1), batch_size=4))
    with pytest.raises(ss.CursorMismatchError, match="other data"):
        other.load_state_dict(state)


def test_a_damaged_cursor_is_refused(url):
    loader = ss.Loader(ss.Dataset(url, batch_size=4))
    text = loader.dataset.state_dict(step=2)["cursor"]
    flipped = [text[:i] + chr(ord(text[i]) ^ 1 << bit) + text[i + 1 :] for i in range(len(text)) for bit in range(8)]
    for state in [
        {},
        None,
        {"cursor": 3},
        *({"cursor": bad} for bad in flipped + [text[:i] for i in range(len(text))]),
    ]:
        with pytest.raises(ss.CursorMismatchError):
            loader.load_state_dict(state)


@pytest.mark.parametrize("option", [{"batch_size": 4}, {"shuffle": True}, {"sampler": [0]}, {"in_order": False}])
def test_options_that_would_change_the_order_are_refused(url, option):
    with pytest.raises(ss.SettingsError, match=next(iter(option))):
        ss.Loader(ss.Dataset(url), **option)


def test_a_break_or_an_exception_leaves_no_thread_or_process(url):
    threads, processes = set(threading.enumerate()), set(multiprocessing.active_children())
    loader = ss.Loader(ss.Dataset(url, batch_size=2, buffer_size=2000, transform=dict), num_workers=2)
    for _ in loader:
        break
    with pytest.raises(ZeroDivisionError):
        list(ss.Loader(ss.Dataset(url, batch_size=2, transform=lambda batch: 1 / 0), num_workers=2))
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("streamshard")]
    assert set(multiprocessing.active_children()) <= processes


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """About 1,400 blocks, read through a file system that counts."""
    folder = write_tokens(tmp_path_factory.mktemp("large"), long_tailed(40_000) * 4, block_size="12KiB")
    return f"counted://{folder}", sum(shard.size for shard in shards_of(folder))


@pytest.mark.parametrize(("batching", "workers"), [({"batch_size": 64}, 3), ({"max_tokens": 8192}, 0)])
@pytest.mark.parametrize("buffer_size", [pytest.param("100KB", marks=slow), "4MB"])
def test_ranks_together_read_the_data_once(large, batching, workers, buffer_size):
    def epoch():
        for rank in range(3):
            options = {"rank": rank, "world_size": 3, "buffer_size": buffer_size, **batching}
            list(ss.Loader(ss.Dataset(large[0], transform=len, **options), num_workers=workers))

    assert 0.95 * large[1] < bytes_read_by(epoch) < 1.1 * large[1]


def test_resuming_late_reads_no_more_than_starting(large):
    def take_ten_from(fraction):
        loader = ss.Loader(ss.Dataset(large[0], batch_size=8, buffer_size="500KB"))
        loader.seek(int(fraction * len(loader)))
        for step, _ in enumerate(loader):
            if step == 10:
                break

    # Either holds the pools in use and, depending on timing, those fetched ahead.
    late = bytes_read_by(lambda: take_ten_from(0.9))
    assert late < 2.2 * 500_000 < large[1] / 5


def test_large_samples_are_read_once_and_a_few_batches_at_a_time(tmp_path):
    blobs = [np.random.default_rng(i).bytes(50_000) for i in range(1200)]
    url = write_samples(tmp_path, ({"data": blob} for blob in blobs), block_size="32KiB")
    dataset = ss.Dataset(f"counted://{url}", batch_size=4, with_ids=True)
    assert bytes_read_by(lambda: next(iter(ss.Loader(dataset)))) < 0.8 * 60e6
    batches = []
    assert bytes_read_by(lambda: batches.extend(ss.Loader(dataset))) < 1.02 * 60e6
    assert [blob for batch in batches for blob in batch["data"]] == [blobs[i] for i in ids_of(batches)]


@pytest.mark.parametrize("context", [None, "fork", pytest.param("spawn", marks=slow)])
def test_s3_gives_the_same_batches_as_disk(url, s3, context):
    write_tokens(s3.url, long_tailed(101), block_size=500, shard_size=12_000, storage_options=s3.options)
    remote = ss.Dataset(s3.url, max_tokens=900, storage_options=s3.options)
    assert remote.source[3]["id"] == 3
    loader = torch.utils.data.DataLoader(remote, None, num_workers=2 if context else 0, multiprocessing_context=context)
    assert plain(list(loader)) == plain(list(ss.Loader(ss.Dataset(url, max_tokens=900))))
