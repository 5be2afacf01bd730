"""`sampled` delivers a batch sampler's own batches, to the ranks in turn."""

import json
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import streamshard as ss
from tests.cli.running import output, report
from tests.datasets import assert_resumes_at_every_step, bytes_read_by, long_tailed, write_samples, write_tokens
from tests.full import slow
from tests.internals.reading import compared_between_ranks, sent_to_a_reader

SAMPLES = 600


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), long_tailed(SAMPLES, longest=200), block_size=2000)


@pytest.fixture(scope="module")
def source(url):
    return ss.open(url)


def some_batches(seed, count, samples=SAMPLES):
    draw = random.Random(seed)
    return [draw.choices(range(samples), k=draw.randint(1, 9)) for _ in range(count)]


def ids_in(batches):
    """Each batch's ids, and None for filler."""
    return [None if "_filler" in batch and batch["_filler"].all() else batch["id"].tolist() for batch in batches]


class Growing:
    """A curriculum with more batches in each epoch, which reuses one list as some samplers do."""

    def __init__(self, step=1):
        self.epoch, self.step = 0, step

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        batch = []
        for number in range(3 + self.epoch):
            batch[:] = [number + self.epoch * self.step, random.randrange(SAMPLES)]
            yield batch


@pytest.mark.parametrize("seed", range(25))
def test_ranks_take_the_batches_in_turn_through_any_changes_of_layout(source, seed):
    draw = random.Random(seed)
    left = some_batches(seed, draw.randint(1, 70))
    view, tail, state = source.sampled(left), draw.choice(["even", "drop", "uneven"]), None
    for _ in range(3):
        world, micro = draw.randint(1, 4), draw.choice([1, 1, 2])
        width = world * micro
        options = {"tail": tail, "virtual_ranks": width, "buffer_size": draw.choice([None, 3000, 20_000])}
        dealt = left[: len(left) // width * width] if tail == "drop" else left
        dealt = dealt + [None] * (-len(dealt) % width * (tail == "even"))
        first, taken = 0, micro * draw.randint(0, max(0, len(left) - 1) // width)
        for rank in range(world):
            dataset = ss.Dataset(view, rank=rank, world_size=world, **options)
            if state:
                dataset.load_state_dict(state)
            first = ss.Loader(dataset).step
            expected = [batch for number, batch in enumerate(dealt) if number % width // micro == rank]
            assert len(dataset) == first + len(expected)
            for step, batch in list(enumerate(expected, first))[::5]:
                assert dataset.ids(step) == batch if batch else set(dataset.ids(step)) == {-1}
                assert not batch or (step, rank) in dataset.steps_of(batch[-1])
            if rank == world - 1:
                next_state = dataset.state_dict(step=first + taken)
            assert ids_in(dataset) == expected
        state, left = next_state, left[taken * world :]


def test_a_torch_sampler_draws_anew_each_epoch_and_alike_on_all_ranks(source):
    def epoch(number, **options):
        dataset = ss.Dataset(source.sampled(BatchSampler(RandomSampler(range(SAMPLES)), 50, False)), **options)
        dataset.set_epoch(number)
        return ids_in(dataset)

    whole = epoch(1)
    assert sorted(np.ravel(whole)) == list(range(SAMPLES))
    assert [epoch(1, rank=rank, world_size=3) for rank in range(3)] == [whole[rank::3] for rank in range(3)]
    assert epoch(0) != whole != epoch(1, seed=1)


def test_a_curriculum_has_its_own_length_in_each_epoch_and_resumes(source):
    loader = ss.Loader(ss.Dataset(source.sampled(Growing())))
    for epoch in range(3):
        loader.set_epoch(epoch)
        assert len(loader) == 3 + epoch
        assert [batch[0] for batch in ids_in(loader)] == list(range(epoch, 3 + 2 * epoch))
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(source.sampled(Growing()), rank=1, world_size=2)))


def test_a_sampler_may_learn_between_epochs(source):
    class Learning(Growing):
        def __iter__(self):
            return iter([[(self.epoch + 1) * self.step]] * 4)

    sampler = Learning()
    loader = ss.Loader(ss.Dataset(source.sampled(sampler)))
    for epoch in range(3):
        sampler.step = 10 * epoch + 2
        loader.set_epoch(epoch)
        firsts = []
        for batch in loader:
            firsts.append(batch["id"][0].item())
            time.sleep(0.12)  # A slow loop has its next epoch loaded early, if that can be.
            state = loader.state_dict()
        assert firsts[0] == (epoch + 1) * sampler.step
        ss.Dataset(source.sampled(sampler)).load_state_dict(state)
        ss.Dataset(source.sampled(sampler)).load_state_dict(loader.state_dict())


def test_a_cursor_is_refused_if_its_epoch_now_has_other_batches(source):
    dataset = ss.Dataset(source.sampled(Growing()))
    early = dataset.state_dict(step=2)
    dataset.set_epoch(1)
    other = ss.Dataset(source.sampled(Growing(step=2)))
    other.load_state_dict(early)
    with pytest.raises(ss.CursorMismatchError, match="draws other batches in epoch 1"):
        other.load_state_dict(dataset.state_dict(step=2))
    with pytest.raises(ss.CursorMismatchError, match="another view"):
        ss.Dataset(source.sampled([0, 1, 2])).load_state_dict(early)
    one, swapped = (ss.Dataset(source.sampled(batches)) for batches in ([[0, 1], [2]], [[1, 0], [2]]))
    with pytest.raises(ss.CursorMismatchError, match="draws other batches"):
        swapped.load_state_dict(one.state_dict())
    assert compared_between_ranks(one) != compared_between_ranks(swapped)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda rows: list(map(torch.tensor, rows))])
def test_positions_count_in_the_view_beneath_and_truncate_keeps_the_batches(source, form):
    mixed = ss.mix([source.subset([5, 7, 9]), source.subset([100, 200])])
    view = mixed.sampled(form([[4, 0], [1, 1]])).truncate(1).select("id", "tokens")
    batches = list(ss.Dataset(view))
    assert ids_in(batches) == [[200, 5], [7, 7]]
    assert batches[0]["tokens"].shape == (2, 1)


def test_the_batches_may_be_of_windows(source):
    def dataset(offsets):
        return ss.Dataset(source.windows({"id": offsets}, by=None).sampled([[9, 0], [300]]), buffer_size=1)

    assert ids_in(dataset([-1, 0])) == [[[8, 9], [0, 0]], [[299, 300]]]
    with pytest.raises(ss.CursorMismatchError, match="another view"):
        dataset([0, 1]).load_state_dict(dataset([-1, 0]).state_dict(step=1))


@slow
@pytest.mark.parametrize("large", [False, True])
def test_data_that_fits_is_read_once_and_plan_says_what_more_costs(tmp_path, large):
    draw, size = random.Random(0), 20_000 if large else 2000
    url = write_samples(tmp_path / "data", [{"data": draw.randbytes(size)} for _ in range(200)], block_size=10 * size)
    (file := tmp_path / "batches.json").write_text(json.dumps(batches := some_batches(0, 400, 200)))
    for buffer, fits in {210 * size: True, 30 * size: False}.items():
        dataset = ss.Dataset(ss.open(f"counted://{url}").sampled(batches), buffer_size=buffer)
        assert len(dataset) == 400
        read = bytes_read_by(partial(list, dataset))
        command = ["plan", url, "--batches", str(file), "--buffer-size", str(buffer)]
        cost = report(*command)
        assert read == pytest.approx(cost["bytes_read"], rel=0.02)
        assert (cost["bytes_read"] == cost["dataset_bytes"]) == fits
        assert fits or cost["loads"] >= sum(map(len, batches)) / 30
        assert ("reads no block twice" in output(*command)) != fits


@slow
def test_readers_and_workers_give_the_same_batches(source, readers):
    batches = some_batches(1, 41)
    options = {"rank": 1, "world_size": 2, "buffer_size": 20_000}
    dataset, expected = ss.Dataset(source.sampled(batches), **options), [*batches[1::2], None]
    assert b"torch" not in sent_to_a_reader(dataset)
    assert ids_in(ss.Loader(dataset)) == expected
    assert ids_in(ss.Loader(ss.Dataset(source.sampled(batches), transform=dict, **options), num_workers=2)) == expected
    stock = DataLoader(ss.Dataset(source.sampled(batches), rank=1, world_size=2), batch_size=None, num_workers=2)
    assert ids_in(stock) == expected


class Endless:
    def __iter__(self):
        while True:
            yield range(500)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.sampled([[0], [1, SAMPLES]]), "position 600 in batch 1"),
        (lambda s: s.sampled([[-1]]), "position -1 in batch 0"),
        (lambda s: s.sampled([[0], []]), "Batch 1 of list is empty"),
        (lambda s: s.sampled([0, (1, 2)]), "both batches and single"),
        (lambda s: s.sampled([[0, 1.5]]), "whole numbers"),
        (lambda s: s.sampled([[True]]), "whole numbers"),
        (lambda s: s.sampled([[2**70, 0]]), "whole numbers"),
        (lambda s: s.sampled([[[0]]]), "whole numbers"),
        (lambda s: s.sampled(Endless()), "never ends"),
        (lambda s: s.sampled([[0, 1]]).subset([0]), "call sampled last"),
        (lambda s: s.sampled([[0, 1]]).truncate(3).balanced(), "call sampled last"),
        (lambda s: ss.mix([s, s.sampled([[0]])]), "call sampled last"),
        (lambda s: ss.Dataset(s.sampled([[0]]), batch_size=1), "Leave batch_size out"),
        (lambda s: ss.Dataset(s.sampled([[0]]), max_tokens=900), "Leave max_tokens out"),
        (lambda s: ss.Dataset(s.sampled([[0]]), pack=900), "Leave pack out"),
        (lambda s: ss.Dataset(s.sampled([[0]]), bucket=True), "Leave bucket out"),
        (lambda s: ss.Dataset(s.sampled([[0]]), group_by="label"), "Leave group_by out"),
        (lambda s: ss.Dataset(s.sampled([[0]]), order=1), "needs order 2"),
    ],
)
def test_what_is_no_batch_or_would_take_one_apart_is_refused(source, make, message):
    with pytest.raises(ss.SettingsError, match=message):
        make(source)
