"""Iterations that overlap, Loaders that are copied, and transforms that end early."""

import copy
import gc
import multiprocessing
import os
import pickle

import pytest

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(40), block_size=500)


def loader_of(url, **options):
    return ss.Loader(ss.Dataset(url, batch_size=4, transform=dict), **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_two_iterations_at_once_each_get_the_whole_epoch(url, workers):
    loader = loader_of(url, num_workers=workers)
    assert plain(list(zip(loader, loader, strict=True))) == [[batch, batch] for batch in plain(list(loader_of(url)))]
    assert loader.epoch == 1


def test_an_earlier_iteration_takes_no_batch_from_a_later_one_with_persistent_workers(url):
    loader = loader_of(url, num_workers=1, persistent_workers=True)
    earlier = iter(loader)
    next(earlier)
    later = iter(loader)
    first = next(later)
    with pytest.raises(ss.StreamshardError, match="Another iteration"):
        next(earlier)
    assert plain([first, *later]) == plain(list(loader_of(url)))


def test_a_loader_copied_during_an_iteration_keeps_its_position_and_obeys_its_own_dataset(url):
    loader = loader_of(url, num_workers=1)
    running = iter(loader)
    next(running)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert twin.state_dict() == loader.state_dict()
        twin.dataset.set_epoch(4)
        assert (twin.epoch, loader.epoch) == (4, 0)
    assert len(list(twin)) == 10


@pytest.mark.parametrize("where", ["sample_transform", "transform", "collate_fn"])
def test_a_transform_that_raises_stop_iteration_does_not_end_the_epoch_quietly(url, where):
    left = iter(range(6))

    def running_out(item):
        return {**item, "count": next(left)}

    options = {where: running_out}
    collate = options.pop("collate_fn", None)
    with pytest.raises(RuntimeError, match=r"running_out.* raised StopIteration"):
        list(ss.Loader(ss.Dataset(url, batch_size=4, **options), collate_fn=collate))


def with_process(batch):
    return {**batch, "process": os.getpid()}


def test_persistent_workers_of_a_loader_that_is_collected_in_a_cycle_are_asked_to_stop(url):
    loader = ss.Loader(ss.Dataset(url, batch_size=4, transform=with_process), num_workers=1, persistent_workers=True)
    process = next(iter(loader))["process"]
    (worker,) = (child for child in multiprocessing.active_children() if child.pid == process)
    loader.cycle = loader
    del loader
    gc.collect()
    assert worker.exitcode == 0
    assert not worker.is_alive()
