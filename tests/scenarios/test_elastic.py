"""Resuming with another world size, batch size or budget, as a training loop sees it."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import slow
from tests.scenarios.loaders import make_loader, make_ranks, samples, take

COUNT = 1500
VIEWS = {
    "plain": lambda source: source,
    "filtered": lambda source: source.where("label", "<", 7).split(0.2)[0],
    "balanced": lambda source: source.where("_length", ">", 10).balanced("label"),
    "weighted": lambda source: source.weighted(np.arange(COUNT) % 5),
    "sampled": lambda source: source.sampled(torch.utils.data.RandomSampler(range(COUNT), True, 1200)),
    "mixed": lambda source: ss.mix([source.where("label", "<", 1), source.where("label", ">", 4)], weights=[1, 1]),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ss.open(write_tokens(tmp_path_factory.mktemp("data"), long_tailed(COUNT, longest=200), block_size=4096))


def run_legs(source, legs, **options):
    """Takes each leg's steps with its layout, and the rest of the epoch with the last. Returns batches and states."""
    runs, states, taken = [], [None], 0
    for number, (world_size, layout, steps) in enumerate(legs, 1):
        loaders = make_ranks(source, world_size, states[-1], **layout, **options)
        (length,) = {len(loader) for loader in loaders}
        assert {loader.step for loader in loaders} == {taken}
        steps = length - taken if number == len(legs) else min(steps, length - taken - 1)
        leg = [take(loader, None if number == len(legs) else steps) for loader in loaders]
        assert {len(batches) for batches in leg} == {steps}
        (cursor,) = {loader.state_dict()["cursor"] for loader in loaders}
        runs, states, taken = runs + leg, [*states, {"cursor": cursor}], taken + steps
    assert (loaders[0].epoch, loaders[0].step) == (1, 0)
    return runs, states[1:]


@st.composite
def legs(draw):
    budget, legs = draw(st.booleans()), []
    for world_size in draw(st.lists(st.integers(1, 4), min_size=2, max_size=5)):
        sizes = st.integers(4, 40)
        fixed = st.fixed_dictionaries({"batch_size": sizes | st.lists(sizes, min_size=world_size, max_size=world_size)})
        layouts = fixed | st.fixed_dictionaries({"max_tokens": st.integers(400, 3000)}) if budget else fixed
        layout = draw(layouts) | {"bucket": budget, "buffer_size": draw(st.sampled_from([None, "64KiB"]))}
        legs.append((world_size, layout, draw(st.integers(0, 12))))
    return legs


@slow
@pytest.mark.filterwarnings("ignore:Batches will fill")
@pytest.mark.parametrize("view", VIEWS)
@settings(max_examples=6)
@given(legs=legs(), shuffle=st.booleans())
def test_every_change_of_layout_leaves_exactly_the_unseen_samples_in_equal_steps(source, view, legs, shuffle):
    source = VIEWS[view](source)
    runs, _ = run_legs(source, legs, shuffle=shuffle)
    assert samples(*runs) == samples(take(make_loader(source, batch_size=100, shuffle=shuffle)))
    assert len(samples(*runs)) == len(source)


@slow
@pytest.mark.parametrize(
    "layout",
    [
        lambda change, _: {"batch_size": 3 + change},
        lambda change, _: {"max_tokens": 400 + 30 * change},
        lambda change, world_size: {"batch_size": [1 + (change + 3 * rank) % 11 for rank in range(world_size)]},
    ],
    ids=["batch sizes", "budgets", "lists"],
)
def test_the_cursor_stays_under_a_kibibyte_through_ten_changes(source, layout):
    sizes = [8, 2, 7, 1, 8, 3, 4, 8, 5, 6, 8, 2]
    runs, states = run_legs(source, [(size, layout(change, size), 1) for change, size in enumerate(sizes)])
    assert samples(*runs) == list(range(COUNT))
    lengths = [len(state["cursor"]) for state in states[:-1]]
    assert lengths == sorted(set(lengths))  # Each change is in it.
    assert lengths[-1] < 1024


def test_the_epoch_after_a_change_is_that_of_a_run_which_always_had_the_new_layout(source):
    before = make_loader(source, batch_size=7, rank=0, world_size=3)
    take(before, 20)
    after, reference = (make_loader(source, state, batch_size=50) for state in (before.state_dict(), None))
    take(after)
    reference.set_epoch(1)
    assert len(after) == len(reference) == 30
    assert take(after) == take(reference)


def add_noise(batch):
    return batch | {"noise": torch.rand(2)}


@pytest.mark.parametrize("options", [{"batch_size": 9}, {"batch_size": [9, 4, 6, 11]}, {"max_tokens": 800}])
def test_virtual_ranks_keep_the_global_batches_through_changes_of_world_size(source, options):
    def global_batches(world_size, state=None, groups=None, **virtual):
        turns, runs = 4 // world_size, []
        for rank in range(world_size):
            ranks = {"rank": rank, "world_size": world_size, **virtual}
            loader = ss.Loader(ss.Dataset(source, with_ids=True, transform=add_noise, **ranks, **options))
            if state:
                loader.load_state_dict(state)
            steps = range(groups * turns if groups else len(loader))
            runs.append([plain(batch) for _, batch in zip(steps, loader, strict=False)])
        starts = range(0, len(runs[0]), turns)
        return [[batch for run in runs for batch in run[at : at + turns]] for at in starts], loader.state_dict()

    batches, state = [], None
    for world_size, groups in [(2, 3), (4, 2), (1, 4), (2, None)]:
        more, state = global_batches(world_size, state, groups, virtual_ranks=4)
        batches += more
    assert batches == global_batches(4)[0]


def test_a_state_from_inside_a_group_of_micro_batches_still_leaves_the_unseen_samples(source):
    layout = {"batch_size": 9, "virtual_ranks": 4}
    runs, _ = run_legs(source, [(1, layout, 6), (2, layout, 3), (4, layout, None)])
    assert samples(*runs) == list(range(COUNT))
