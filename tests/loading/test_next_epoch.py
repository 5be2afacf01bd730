"""Under a loop that takes time, the next epoch loads before this one ends, and nothing else changes."""

import threading
import time

import pytest

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), long_tailed(400, longest=100), block_size=2000)


def make(url, workers=0, **options):
    dataset = ss.Dataset(url, **{"batch_size": 40, **options})
    return ss.Loader(dataset, num_workers=workers, persistent_workers=bool(workers))


def reading_threads():
    return {thread for thread in threading.enumerate() if thread.name == "streamshard-executor-lane"}


def slow_pass(loader, stop=None):
    """The batches of a pass that pauses once, and goes on only when the next epoch's bytes have begun to come."""
    batches, deadline = [], time.monotonic() + 20
    for batch in loader:
        batches.append(plain(batch))
        if len(batches) == 1:
            time.sleep(0.35)
            fetched = loader.metrics()["bytes_fetched"]
        while len(batches) == len(loader) - 2 and loader.metrics()["bytes_fetched"] == fetched:
            assert time.monotonic() < deadline, "The next epoch is not being loaded."
            time.sleep(0.005)
        if len(batches) == stop:
            break
    return batches


@pytest.mark.parametrize("options", [{}, {"batch_size": 8, "pack": 200}, {"transform": dict, "workers": 2}])
def test_the_next_epoch_is_read_early_and_once_with_the_same_batches(url, options):
    slow, quick = make(url, **options), make(url, **options)
    assert slow_pass(slow) == plain(list(quick))
    assert slow.state_dict() == quick.state_dict()
    assert plain(list(slow)) == plain(list(quick))
    assert slow.metrics()["padding"] == quick.metrics()["padding"]
    assert slow.metrics()["bytes_fetched"] == quick.metrics()["bytes_fetched"]


@slow
@pytest.mark.parametrize(
    "move",
    [
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.set_epoch(1),
        lambda loader: loader.dataset.set_epoch(5),
        lambda loader: loader.seek(3),
        lambda loader: loader.load_state_dict(loader.dataset.state_dict(step=4)),
    ],
)
def test_moving_between_epochs_gives_the_batches_asked_for(url, move):
    slow, quick = make(url), make(url)
    assert slow_pass(slow) == plain(list(quick))
    move(slow)
    move(quick)
    for _ in range(2):
        assert plain(list(slow)) == plain(list(quick))


@pytest.mark.parametrize("stop", [8, 10])
def test_a_break_leaves_no_thread(url, stop):
    before, loader = reading_threads(), make(url)
    batches = slow_pass(loader, stop)
    for thread in reading_threads() - before if stop == len(loader) else ():
        thread.join(10)  # The next epoch is kept, and its threads end with their work.
    assert reading_threads() <= before
    loader.set_epoch(0)
    assert plain(list(loader))[:stop] == batches
