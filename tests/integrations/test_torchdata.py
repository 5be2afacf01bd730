import itertools

import pytest

import streamshard as ss
from tests.datasets import write_samples, write_tokens
from tests.integrations.conftest import require
from tests.processes import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")

STEPS = 5  # Odd, so that with two workers the turn at an epoch's end is the second's.
OPTIONS = {
    "no workers": {"num_workers": 0},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
# The epoch that a resumed loop starts with, and the batches before the state was taken.
MOMENTS = {
    "mid-epoch": (0, 3),
    "last batch": (0, 5),
    "last batch, next epoch": (1, 5),
    "after the loop": (1, 5),
    "second epoch": (1, 6),
}


def make(url, options, batch_size=8):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ss.Dataset(url, batch_size=batch_size), batch_size=None, **options)


def run(url, options, state=None, first_epoch=0):
    loader, seen, states, after = make(url, options), [], [], []
    if state:
        loader.load_state_dict(state)
    for epoch in range(first_epoch, 3):
        loader.dataset.set_epoch(epoch)
        for batch in loader:
            seen.append(batch["id"].tolist())
            states.append(loader.state_dict())
        after.append(loader.state_dict())
    return seen, states, after


def resume_all(url, saved):
    results = {}
    for name, (_, states, after) in saved.items():
        for moment, (epoch, step) in MOMENTS.items():
            state = after[0] if moment == "after the loop" else states[step - 1]
            seen, later, _ = run(url, OPTIONS[name], state, epoch)
            results[name, moment] = seen
            if moment == "last batch, next epoch":
                results[name, "twice"] = [run(url, OPTIONS[name], later[at - 1], at // STEPS + 1)[0] for at in (2, 5)]
    return results


def assert_refused(resumed, loader):
    with pytest.raises(ss.CursorMismatchError, match=r"streamshard\.Loader") as error:
        list(resumed)
    # Left to the garbage collector, each worker takes five seconds to stop.
    for iterator in [loader._iterator, *(entry.locals.get("self") for entry in error.traceback)]:
        getattr(iterator, "_shutdown_workers", lambda: None)()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    require("torchdata")
    return write_tokens(tmp_path_factory.mktemp("data"), [3] * 40)


def test_resumes_in_a_new_process_mid_epoch_and_at_an_epochs_end(url):
    loader = ss.Loader(ss.Dataset(url, batch_size=8))
    reference = [batch["id"].tolist() for _ in range(3) for batch in loader]
    saved = {name: run(url, options) for name, options in OPTIONS.items()}
    (results,) = run_on_ranks(resume_all, 1, url, saved)
    for name in OPTIONS:
        assert saved[name][0] == reference, name
        for moment, (_, step) in MOMENTS.items():
            assert results[name, moment] == reference[step:], (name, moment)
        assert results[name, "twice"] == [reference[7:], reference[10:]], name


@pytest.mark.parametrize("name", OPTIONS)
def test_epochs_follow_one_another_after_a_resume_with_no_set_epoch(url, name):
    reference = ss.Loader(ss.Dataset(url, batch_size=8))
    reference = [batch["id"].tolist() for _ in range(3) for batch in reference]
    loader, resumed = make(url, OPTIONS[name]), make(url, OPTIONS[name])
    seen = [batch["id"].tolist() for batch in [*loader, *itertools.islice(loader, 1)]]
    resumed.load_state_dict(loader.state_dict())
    assert seen + [batch["id"].tolist() for _ in range(2) for batch in resumed] == reference


@pytest.mark.parametrize("name", ["no workers", "workers"])
def test_another_batch_size_gives_the_unseen_samples_or_an_error(url, name):
    loader, resumed = make(url, OPTIONS[name]), make(url, OPTIONS[name], batch_size=3)
    seen = next(iter(loader))["id"].tolist()
    resumed.load_state_dict(loader.state_dict())
    if name == "workers":
        assert_refused(resumed, loader)
    else:
        assert sorted(seen + [sample for batch in resumed for sample in batch["id"].tolist()]) == list(range(40))


def test_a_narrower_view_is_refused_with_workers(url):
    loader, resumed = make(url, OPTIONS["workers"]), make(ss.open(url).exclude([3]), OPTIONS["workers"])
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_refused(resumed, loader)


def test_workers_agree_on_the_samples_after_an_append_before_the_first_batch(url, tmp_path):
    grown = write_samples(tmp_path, ({"id": n} for n in range(40)))
    state = make(grown, OPTIONS["workers"]).state_dict()
    write_samples(tmp_path, ({"id": n} for n in range(40, 60)), mode="append")
    resumed = make(grown, OPTIONS["workers"])
    resumed.load_state_dict(state)
    for samples in (40, 60):
        assert sorted(sample for batch in resumed for sample in batch["id"].tolist()) == list(range(samples))
