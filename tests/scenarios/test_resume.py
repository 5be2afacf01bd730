"""Resumes that other loaders have been reported to get wrong. The reference is the same run, never interrupted."""

import pytest

from tests.datasets import bytes_read_by, long_tailed, write_tokens
from tests.full import slow
from tests.processes import run_on_ranks
from tests.scenarios.loaders import make_loader, make_ranks, samples, take


def resume_in_new_processes(url, alone, of_rank_0):
    single = make_loader(url, alone, workers=2, batch_size=8, rank=0, world_size=1)
    return take(single), take(make_loader(url, of_rank_0, workers=2, batch_size=8))


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(100), block_size=1024)


@pytest.fixture(scope="module")
def thousand(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(1000), block_size=4096)


@pytest.fixture(scope="module")
def resumed(thousand):
    loaders = [make_loader(thousand, workers=2, batch_size=8, rank=0, world_size=size) for size in (1, 2)]
    for loader in loaders:
        take(loader, 3)
    return run_on_ranks(resume_in_new_processes, 2, thousand, *(loader.state_dict() for loader in loaders))


@slow
def test_prefetched_batches_are_neither_lost_nor_repeated_in_a_new_process(thousand, resumed):
    assert resumed[0][0] == take(make_loader(thousand, batch_size=8))[3:]


def test_each_rank_continues_its_own_reference_from_rank_0s_state(thousand, resumed):
    assert [each[1] for each in resumed] == [take(loader)[3:] for loader in make_ranks(thousand, 2, batch_size=8)]


def test_a_state_from_an_epochs_end_gives_no_empty_pass(hundred):
    reference, before = make_loader(hundred, batch_size=4), make_loader(hundred, batch_size=4)
    epochs = [take(before), take(before)]
    after = make_loader(hundred, before.state_dict(), batch_size=4)
    epochs += [take(after), take(after)]
    assert epochs == [take(reference) for _ in range(4)]
    assert [samples(epoch) for epoch in epochs] == [list(range(100))] * 4


@pytest.mark.parametrize("workers", [0, 4])
def test_the_epoch_after_a_resumed_one_is_whole(hundred, workers):
    reference, before = make_loader(hundred, batch_size=4), make_loader(hundred, batch_size=4)
    take(before, 10)
    after = make_loader(hundred, before.state_dict(), workers, batch_size=4)
    rest, following = take(after), take(after)
    assert (len(rest), len(following)) == (15, 25)
    assert (rest, following) == (take(reference)[10:], take(reference))


def test_a_state_after_every_batch_stays_small_and_reads_nothing(tmp_path):
    url = "counted://" + write_tokens(tmp_path, [4] * 100_000)
    states = []

    def with_states():
        loader = make_loader(url, batch_size=100)
        states.extend(loader.state_dict() for _ in loader)

    assert bytes_read_by(with_states) == bytes_read_by(lambda: take(make_loader(url, batch_size=100)))
    assert len({state["cursor"] for state in states}) == 1000
    assert max(len(repr(state)) for state in states) < 100


@pytest.mark.parametrize("world_size", [2, 8])
def test_another_world_size_gets_exactly_the_unseen_samples(tmp_path, world_size):
    url = write_tokens(tmp_path, long_tailed(960), block_size=4096)
    before = make_ranks(url, 4, batch_size=4)
    seen = [take(loader, 10) for loader in before]
    rest = [take(loader) for loader in make_ranks(url, world_size, before[0].state_dict(), batch_size=4)]
    assert samples(*seen, *rest) == list(range(960))
    assert [len(batches) for batches in rest] == [200 // world_size] * world_size
