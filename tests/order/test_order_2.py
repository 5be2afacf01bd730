"""Order 2 on the shapes of data where order 1 mixes badly or overruns its buffer. Nothing here needs a file."""

import itertools

import numpy as np
import pytest

from tests.full import slow
from tests.internals.order import Epoch, Layout, Settings
from tests.order.epochs import batches_of, sized_source

MIB = 1 << 20


@pytest.fixture(scope="module")
def lengths():
    return np.clip(np.random.default_rng(0).lognormal(5.3, 0.9, 1_000_000), 8, 4096).astype(np.int64)


@pytest.fixture(scope="module")
def tokens(lengths):
    return [sized_source(lengths)]


def epoch_of(sources, layout, legs=(), **settings):
    return Epoch(sources, Settings(order=2, **settings), 0, layout, legs)


def padding(batches, lengths):
    return 1 - sum(lengths[batch].sum() for batch in batches) / sum(len(b) * lengths[b].max() for b in batches)


def blocks_of(source, ids):
    return np.unique(np.searchsorted(source.first_samples, ids, "right") - 1)


def quartiles(batches, lengths):
    means = [lengths[batch].mean() for batch in batches]
    return np.searchsorted(np.quantile(means, [0.25, 0.5, 0.75]), means)


@pytest.mark.parametrize("layout", [Layout(1, (32,)), Layout(1, (0,), 8192)])
def test_any_four_steps_span_the_quartiles_of_length_and_pad_little(tokens, lengths, layout):
    batches = batches_of(epoch_of(tokens, layout, bucket=True), 0, 2000)
    found = quartiles(batches, lengths)
    assert np.mean([len(set(found[first : first + 4])) for first in range(len(found) - 4)]) > 3.7
    assert padding(batches, lengths) < 0.02


@pytest.mark.parametrize(
    ("layout", "spanned"),
    [
        (Layout(4, (0,) * 4, 8192), 4),
        (Layout(4, (0,) * 4, 8192, step_lengths="alike"), 1),
        (Layout(4, (32,) * 4), 1),
        (Layout(4, (32,) * 4, step_lengths="mixed"), 4),
    ],
)
def test_the_ranks_of_a_step_hold_the_quartiles_that_were_asked_for(tokens, lengths, layout, spanned):
    epoch = epoch_of(tokens, layout, bucket=True)
    found = quartiles([batch for rank in range(4) for batch in batches_of(epoch, rank, 300)], lengths).reshape(4, -1)
    assert np.mean([len(set(step)) for step in found.T]) == pytest.approx(spanned, abs=0.3)


def test_no_rank_waits_under_a_budget(tokens, lengths):
    epoch = epoch_of(tokens, Layout(8, (0,) * 8, 16_384), bucket=True)
    work = np.array([[len(b) * lengths[b].max() for b in batches_of(epoch, rank, 400)] for rank in range(8)])
    assert work.max(0).sum() / work.mean(0).sum() < 1.05


def test_a_bucketed_batch_of_data_stored_by_length_draws_on_many_blocks(lengths):
    source = sized_source(rising := np.sort(lengths))
    batches = batches_of(epoch_of([source], Layout(1, (32,)), bucket=True), 0, 1500)
    assert np.mean([len(blocks_of(source, batch)) for batch in batches]) >= 8
    assert padding(batches, rising) < 0.02
    assert np.mean([rising[batch].mean() for batch in batches]) == pytest.approx(rising.mean(), rel=0.15)


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_large_batch_of_large_samples_holds_as_many_labels_as_a_full_shuffle(ranks):
    sources = [sized_source(np.ones(30_000, np.int64), np.full(30_000, 110_000))]
    batches = batches_of(epoch_of(sources, Layout(ranks, (256,) * ranks)), 0, 10)
    assert np.mean([len({sample // 30 for sample in batch}) for batch in batches]) > 0.85 * 227


@slow
@pytest.mark.parametrize("pack_whole", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_long_documents_reach_every_rank_and_tenth_in_small_pools(lengths, pack_whole, apart):
    long, short = np.random.default_rng(1).integers(30_000, 200_000, 600), lengths[:100_000]
    sources = [sized_source(one) for one in ([long, short] if apart else [np.concatenate([long, short])])]
    epoch = epoch_of(sources, Layout(8, (8,) * 8, 0, 16 * MIB), pack=2048, pack_whole=pack_whole)
    steps, sizes = epoch.length(0), np.concatenate([long, short])
    totals = np.zeros((8, 10, 2))
    for rank in range(8):
        for load in epoch.loads(rank):
            np.add.at(totals[rank], (load.steps * 10 // steps, 1 * (load.ids >= 600)), load.lengths)
            assert 2 * sizes[load.held].sum() < 16 * MIB + 8 * MIB
    assert totals.sum((0, 1)).tolist() == [long.sum(), short.sum()]
    for part in (totals.sum(0), totals.sum(1)):
        np.testing.assert_allclose(part / part.sum(1, keepdims=True) * sizes.sum() / totals.sum((0, 1)), 1, atol=0.25)


@pytest.mark.parametrize("view", ["where", "weighted"])
def test_a_view_that_favours_large_samples_stays_within_its_buffer(view):
    sizes = np.where(np.random.default_rng(0).random(400_000) < 0.01, 100_000, 50)
    source = sized_source(sizes)
    source = source.where(sizes > 50) if view == "where" else source.weighted(sizes.astype(float) ** 2, 4000)
    epoch = epoch_of([source], Layout(1, (8,), 0, 32 * MIB))
    pools, held_at_once = epoch.pools()
    largest = max(2 * sizes[np.unique(epoch.pool_ids(number))].sum() for number in range(pools))
    assert largest * held_at_once < 1.25 * 32 * MIB


def test_a_block_of_tiny_samples_among_huge_ones_is_spread_over_the_epoch():
    sizes = np.concatenate([np.full(4096, 50), np.full(4000, 2 * MIB)])
    batches = batches_of(epoch_of([sized_source(sizes // 2, sizes)], Layout(1, (16,))), 0)
    tiny = np.array([sample < 4096 for batch in batches for sample in batch])[:8000].reshape(10, -1)
    np.testing.assert_allclose(tiny.mean(1), 4096 / 8096, rtol=0.25)


@slow
@pytest.mark.parametrize("max_tokens", [0, 8192])
def test_a_late_resume_on_other_ranks_fetches_about_what_an_early_one_does(tokens, max_tokens):
    before, after = (Layout(ranks, (0 if max_tokens else 32,) * ranks, max_tokens) for ranks in (4, 3))

    def first_blocks(progress):
        step = int(epoch_of(tokens, before, bucket=bool(max_tokens)).length(0) * progress)
        epoch = epoch_of(tokens, after, [(before, step)], bucket=bool(max_tokens))
        return len(blocks_of(tokens[0], next(epoch.loads(0)).ids))

    assert max(map(first_blocks, (0.5, 0.9, 0.98))) <= 3 * first_blocks(0.01)


def test_a_source_that_is_repeated_very_often_is_planned_in_few_runs(lengths):
    small = sized_source(lengths[:20_000])
    epoch = epoch_of([small.resized(20_000 * 100_000)], Layout(1, (32,)))
    assert epoch.planning_entries() < 1_000_000  # Of 4,700,000 blocks drawn.
    assert np.bincount(epoch.drawn(20_000 * 777, 20_000 * 780)).tolist() == [3] * 20_000


@pytest.mark.parametrize("bucket", [False, True])
def test_batches_of_skewed_groups_are_pure_and_nearly_all_full(lengths, bucket):
    shares = 0.6 ** np.arange(12)
    groups = np.random.default_rng(0).choice(12, len(lengths), p=shares / shares.sum())
    sources = [sized_source(lengths, groups=groups)]
    batches = batches_of(epoch_of(sources, Layout(2, (32, 32), group_by="g"), bucket=bucket), 0, 2000)
    assert all(len(set(groups[batch])) == 1 and len(batch) <= 32 for batch in batches)
    assert np.mean([len(batch) == 32 for batch in batches]) > 0.9
    assert sum(groups[one[0]] == groups[other[0]] for one, other in itertools.pairwise(batches)) < 1000


def test_two_budgets_both_hold_and_the_tighter_is_well_used(lengths):
    durations = np.random.default_rng(1).integers(1000, 30_000, len(lengths))
    layout = Layout(2, (0, 0), 16_384, limits=(("_length", 16_384, 8), ("ms", 600_000, 1)))
    batches = batches_of(epoch_of([sized_source(lengths, column=durations)], layout, bucket=True), 0, 1000)
    assert all(
        len(b) * (-(-lengths[b].max() // 8) * 8) <= 16_384 and len(b) * durations[b].max() <= 600_000 for b in batches
    )
    assert np.mean([max(lengths[b].sum() / 16_384, durations[b].sum() / 600_000) for b in batches]) > 0.85


def test_the_small_epoch_in_the_docs_has_these_batches():
    sources = [sized_source(np.ones(24, np.int64), np.full(24, 100), first_samples=np.arange(0, 25, 3))]
    epoch = Epoch(sources, Settings(7, order=2), 0, Layout(2, (3, 3), 0, 1200))
    assert batches_of(epoch, 0) == [[16, 17, 10], [11, 15, 9], [18, 8, 6], [19, 7, 20]]
    assert batches_of(epoch, 1) == [[1, 22, 23], [0, 2, 21], [4, 14, 12], [3, 5, 13]]
