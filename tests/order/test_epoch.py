from collections import Counter
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.full import cases
from tests.internals.order import Epoch, Layout, Settings
from tests.internals.reading import shrink
from tests.order import epochs
from tests.order.epochs import batches_of, even_source

block_samples = st.sampled_from([1, 3, 50, 4096])


def check_budget(layout, samples, batch):
    for name, most, multiple in layout.limits or [("_length", layout.max_tokens, 1)] * bool(layout.max_tokens):
        longest = (samples.lengths if name == "_length" else samples.ms)[batch].max()
        assert len(batch) * -(-longest // multiple) * multiple <= most
    if layout.group_by == "_source":
        assert len(set(np.searchsorted(samples.first_ids, batch, "right"))) == 1
    elif layout.group_by:
        assert len(set(samples.groups[batch])) == 1


def has_budget(layout):
    """Whether the number of rows varies from batch to batch."""
    return bool(layout.max_tokens or layout.limits or layout.group_by)


def check_rest_of_epoch(epoch, samples, expected):
    """The last leg delivers the expected ids, in equal steps and within the layout's limits."""
    layout, settings = epoch.layout, epoch.settings
    virtual_ranks = len(layout.batch_sizes)
    microsteps = virtual_ranks // layout.world_size
    ranks = [batches_of(epoch, rank) for rank in range(layout.world_size)]
    delivered = Counter(sample for batches in ranks for batch in batches for sample in batch)
    filler = delivered.pop(-1, 0)
    expected = Counter(expected)
    if settings.tail == "drop":
        assert not delivered - expected
        left_out = (expected - delivered).total()
        if layout.group_by and not (layout.max_tokens or layout.limits):
            # Each group loses what does not fill a batch, and the epoch the batches that do not fill a step.
            size, groups = min(layout.batch_sizes), len(set(samples.groups.tolist()))
            assert left_out <= groups * (size - 1) + (virtual_ranks - 1) * size
        else:
            assert left_out < (virtual_ranks if has_budget(layout) else sum(layout.batch_sizes))
    else:
        assert delivered == expected
    counts = {len(batches) for batches in ranks}
    assert max(counts) - min(counts) <= (microsteps if settings.tail == "uneven" else 0)
    assert bool(filler) == epoch.has_filler()
    if filler:
        assert settings.tail == "even"
        assert all(len(batch) == 1 for batches in ranks for batch in batches[-2 * microsteps :])
    for rank, batches in enumerate(ranks):
        for step, batch in enumerate(batches):
            steps_left = epoch.whole_steps() - step // microsteps
            limit = layout.batch_sizes[rank * microsteps + step % microsteps]
            assert 1 <= len(batch) <= (limit or len(batch))
            assert batch != [-1] or steps_left == 1
            if has_budget(layout):
                check_budget(layout, samples, batch)
            elif steps_left > 2 or settings.tail == "drop":
                assert len(batch) == limit


def drawn(epoch, samples):
    """An epoch's ids, after a check that each sample is drawn as often as its view says, to within one."""
    ids = epoch.drawn()
    by_source = np.split(np.bincount(ids, minlength=samples.first_ids[-1]), samples.first_ids[1:-1])
    for source, counts in zip(samples.sources, by_source, strict=True):
        assert counts[source.ids].sum() == counts.sum()
        if source.tokens is None or epoch.settings.order == 1 or not epoch.layout.max_tokens:
            assert counts.sum() == source.size
            assert (abs(counts[source.ids] - source.expected) < 1).all()
    return ids.tolist()


@hypothesis.settings(max_examples=cases(320))
@given(epochs.samples(), epochs.settings, st.data())
def test_every_sample_comes_once_and_every_epoch_has_the_same_steps(samples, settings, data):
    layout, sources = data.draw(epochs.layouts(settings)), samples.sources
    epoch = Epoch(sources, settings, 0, layout)
    check_rest_of_epoch(epoch, samples, drawn(epoch, samples))
    # Under a budget, the steps follow the lengths of whichever samples a view happens to draw.
    alike = all(one.draws_all_alike or (one.tokens and settings.order == 2 and layout.max_tokens) for one in sources)
    if alike or not has_budget(layout):
        other = Epoch(sources, replace(settings, seed=settings.seed + 1), 5, layout)
        if other.length(0) != epoch.length(0):
            # A mix by tokens may draw too few samples for its batches, and then gives one in each.
            shorter = min(epoch, other, key=lambda one: one.length(0))
            assert shorter.ran_out_of_samples()


@hypothesis.settings(max_examples=cases(180))
@given(epochs.samples(), epochs.settings, st.data())
def test_each_change_of_layout_leaves_exactly_the_unseen_samples(samples, settings, data):
    epoch, legs = Epoch(samples.sources, settings, 1, data.draw(epochs.layouts(settings))), ()
    unseen = Counter(drawn(epoch, samples))
    for _ in range(data.draw(st.integers(1, 4))):
        ranks = range(epoch.layout.world_size)
        stop = data.draw(st.integers(epoch.first_step, min(map(epoch.length, ranks))))
        unseen -= Counter(sample for rank in ranks for batch in batches_of(epoch, rank, stop) for sample in batch)
        legs += ((epoch.layout, stop - epoch.first_step),) * (stop > epoch.first_step)
        epoch = Epoch(samples.sources, settings, 1, data.draw(epochs.layouts(settings)), legs)
        unseen = unseen if legs else Counter(drawn(epoch, samples))
    check_rest_of_epoch(epoch, samples, unseen)


@given(st.integers(0, 500), st.sampled_from([1, 2, 3, 7]), st.sampled_from([0, 2000]), epochs.orders)
def test_without_shuffle_each_rank_reads_its_contiguous_share(count, world_size, buffer_size, order):
    layout = Layout(world_size, (4,) * world_size, 0, buffer_size)
    epoch = Epoch(
        [even_source(np.ones(count, np.int64), 7)], Settings(shuffle=False, tail="uneven", order=order), 3, layout
    )
    in_rank_order = [sample for rank in range(world_size) for batch in batches_of(epoch, rank) for sample in batch]
    assert in_rank_order == list(range(count))


def test_virtual_ranks_give_the_same_global_batches_at_any_world_size():
    sources, settings = [even_source(np.random.default_rng(0).integers(1, 200, 3000), 5)], Settings(bucket=True)

    def global_batches(world_size):
        epoch = Epoch(sources, settings, 0, Layout(world_size, (0,) * 6, 512, 30_000))
        ranks, microsteps = [batches_of(epoch, rank) for rank in range(world_size)], 6 // world_size
        return [
            [b for batches in ranks for b in batches[s : s + microsteps]] for s in range(0, epoch.length(0), microsteps)
        ]

    assert global_batches(1) == global_batches(2) == global_batches(3) == global_batches(6)


def test_drop_leaves_out_other_samples_each_epoch():
    sources = [even_source(np.ones(103, np.int64), 4096)]
    epochs_ = (Epoch(sources, Settings(tail="drop"), number, Layout(1, (10,))) for number in range(5))
    left_out = {frozenset(range(103)).difference(*batches_of(epoch, 0)) for epoch in epochs_}
    assert len(left_out) == 5


@pytest.fixture(scope="module")
def token_lengths():
    return np.clip(np.random.default_rng(0).lognormal(5.3, 0.9, 1_000_000), 8, 4096).astype(np.int64)


@pytest.mark.parametrize("world_size", [1, 3])
def test_data_sorted_by_label_mixes_like_a_full_shuffle(token_lengths, world_size):
    epoch = Epoch([even_source(token_lengths, 420, 620)], Settings(), 0, Layout(world_size, (32,) * world_size))
    assert epoch.pools()[0] >= 12
    assert np.mean([len({sample // 10_000 for sample in batch}) for batch in batches_of(epoch, 0, 2000)]) > 25


def test_tiny_samples_mix_as_well():
    epoch = Epoch([even_source(np.ones(8_000_000, np.int64), 4096, 4)], Settings(), 0, Layout(1, (32,)))
    assert np.mean([len({sample // 80_000 for sample in batch}) for batch in batches_of(epoch, 0, 50)]) > 25


def test_large_samples_mix_well_and_fill_their_budget():
    images = Epoch([even_source(np.ones(100_000, np.int64), 10, 100_000)], Settings(), 0, Layout(1, (32,)))
    assert np.mean([len({sample // 1000 for sample in batch}) for batch in batches_of(images, 0)]) > 24
    durations = np.random.default_rng(0).integers(2000, 30_000, 50_000)
    clips = Epoch([even_source(durations, 2, 500_000)], Settings(bucket=True), 0, Layout(2, (0, 0), 300_000))
    assert durations.sum() / (2 * clips.length(0) * 300_000) > 0.85


def test_bucketing_pads_little_and_regroups_each_epoch(token_lengths):
    sources = [even_source(token_lengths, 420, 620)]
    first, second = (batches_of(Epoch(sources, Settings(bucket=True), e, Layout(1, (32,))), 0, 3000) for e in (0, 1))
    padded = sum(len(batch) * token_lengths[batch].max() for batch in first)
    assert 1 - sum(token_lengths[batch].sum() for batch in first) / padded < 0.02
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


def test_a_budget_is_well_filled_and_no_rank_waits(token_lengths):
    epoch = Epoch([even_source(token_lengths, 420, 620)], Settings(bucket=True), 0, Layout(8, (0,) * 8, 16_384))
    work = np.array([[len(b) * token_lengths[b].max() for b in batches_of(epoch, rank)] for rank in range(8)])
    assert token_lengths.sum() / (work.size * 16_384) > 0.9
    assert work.max(0).sum() / work.mean(0).sum() < 1.05


@hypothesis.settings(max_examples=cases(120))
@given(epochs.lengths(), block_samples, st.booleans(), epochs.orders, st.data())
def test_a_huge_budget_run_that_keeps_its_batches_loses_none(lengths, block, shuffle, order, data):
    sources, settings = [even_source(lengths, block)], Settings(1, shuffle, True, order=order)
    legs, unseen = (), Counter(range(len(lengths)))
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink(monkeypatch, "pools planned anew on a resume", 0)
        for budget in (256, 256, data.draw(st.sampled_from([256, 1024])), data.draw(st.sampled_from([256, 1024]))):
            layout = data.draw(epochs.plain_layouts(False))
            layout = replace(layout, batch_sizes=(0,) * len(layout.batch_sizes), max_tokens=budget)
            epoch = Epoch(sources, settings, 1, layout, legs)
            ranks = [batches_of(epoch, rank) for rank in range(layout.world_size)]
            real = [batch for batches in ranks for batch in batches if batch != [-1]]
            assert len(set(map(len, ranks))) == 1
            assert Counter(sample for batch in real for sample in batch) == unseen
            assert all(len(batch) * lengths[batch].max() <= budget for batch in real)
            steps = data.draw(st.integers(0, len(ranks[0])))
            unseen -= Counter(sample for batches in ranks for batch in batches[:steps] for sample in batch)
            legs += ((layout, steps),) * bool(steps)


def test_weights_give_the_same_shares_and_exact_classes_in_parts_of_any_size(monkeypatch):
    weights, classes = np.random.default_rng(0).random(1000) * (np.arange(1000) % 7 > 0), np.arange(1000) ** 2 % 5
    source = even_source(np.ones(1000, np.int64), 50)
    whole = source.weighted(weights, 1700, classes)
    shrink(monkeypatch, "weights handled at once", 64)
    parted = source.weighted(weights, 1700, classes)
    assert (parted.expected.tolist(), parted.ids.tolist()) == (whole.expected.tolist(), whole.ids.tolist())
    ids = np.concatenate(batches_of(Epoch([parted], Settings(order=2), 0, Layout(1, (10,))), 0))
    counts, own = np.bincount(ids, minlength=1000)[parted.ids], classes[parted.ids]
    assert np.abs(counts - parted.expected).max() < 1
    assert np.bincount(own, counts).tolist() == np.bincount(own, parted.expected).round().tolist()
