"""Workers run ahead of the training loop, and nothing else changes."""

import functools
import gc
import itertools
import os
import signal
import time

import pytest

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import slow
from tests.threads import own_threads

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), long_tailed(80), block_size=500)


def make(url, transform=dict, **options):
    return ss.Loader(ss.Dataset(url, batch_size=4, with_ids=True, transform=transform), **options)


def slowly(batches):
    for batch in batches:
        yield plain(batch)
        time.sleep(0.01)


def at_step(url, step, action):
    """A transform that calls `action` on the batch of this step."""
    ids = make(url).dataset.ids(step)

    def transform(batch):
        if batch["_id"].tolist() == ids:
            action()
        return batch

    return transform


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize("persistent", [False, True])
def test_batches_received_ahead_come_again_after_a_break(url, persistent):
    loader = make(url, num_workers=2, persistent_workers=persistent)
    head = list(itertools.islice(slowly(loader), 5))
    assert not own_threads()
    loader.load_state_dict(loader.state_dict())
    assert head + list(slowly(loader)) == plain(list(make(url)))


@slow
def test_no_break_leaves_a_thread(url):
    loader = make(url, num_workers=2, persistent_workers=True)
    for epoch in range(60):
        loader.set_epoch(epoch)
        list(itertools.islice(slowly(loader), 5))
        assert not own_threads()


def test_an_error_comes_after_every_batch_before_it(url):
    loader, batches = make(url, at_step(url, 7, lambda: 1 / 0), num_workers=2), []
    with pytest.raises(ZeroDivisionError):
        batches.extend(slowly(loader))
    assert (batches, loader.step) == (plain(list(make(url)))[:7], 7)


def test_a_break_does_not_wait_for_a_transform_that_hangs(url, tmp_path):
    transform = at_step(url, 4, functools.partial(wait_for, tmp_path / "go"))
    loader = make(url, transform, num_workers=1, persistent_workers=True)
    list(itertools.islice(slowly(loader), 4))
    left = own_threads()
    (tmp_path / "go").touch()
    assert not left
    assert list(slowly(loader)) == plain(list(make(url)))


def test_the_timeout_option_holds(url, tmp_path):
    transform = at_step(url, 4, functools.partial(wait_for, tmp_path / "go"))
    loader = make(url, transform, num_workers=1, persistent_workers=True, timeout=1)
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        list(slowly(loader))
    (tmp_path / "go").touch()
    assert loader.step == 4


def test_a_later_iteration_takes_over_from_one_that_is_under_way(url):
    loader = make(url, num_workers=2, persistent_workers=True)
    earlier = slowly(loader)
    list(itertools.islice(earlier, 4))
    assert list(slowly(loader)) == plain(list(make(url)))
    with pytest.raises(ss.StreamshardError, match="Another iteration"):
        next(earlier)


def test_a_killed_worker_ends_the_iteration(url):
    loader = make(url, at_step(url, 7, lambda: os.kill(os.getpid(), signal.SIGKILL)), num_workers=1)
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(slowly(loader))
    assert loader.step <= 7


@slow
def test_a_break_during_a_transform_leaves_no_pipe_for_the_garbage_collector(url):
    def open_files_after_a_break():
        loader = make(url, at_step(url, 4, functools.partial(time.sleep, 0.5)), num_workers=1)
        list(itertools.islice(slowly(loader), 4))
        del loader
        time.sleep(0.3)  # A queue's feeder thread closes its pipe a moment later.
        return len(os.listdir("/proc/self/fd"))

    gc.collect()
    gc.disable()
    try:
        first = open_files_after_a_break()
        assert min(open_files_after_a_break() for _ in range(2)) <= first
    finally:
        gc.enable()
