import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamshard.order import by_length
from streamshard.order.extents import spread
from streamshard.order.hashing import hashes, permutation
from streamshard.order.settings import Budget
from tests.order import epochs


@given(epochs.lengths(), st.sampled_from([256, 1000, 100_000]), st.sampled_from([0, 7]))
def test_greedy_cutting_stays_within_the_cost_bound(lengths, max_tokens, max_rows):
    budget = Budget(max_tokens, max_rows)
    count = len(by_length.greedy_cuts(lengths[by_length.longest_first(lengths, budget)], budget)) - 1
    slack = by_length.slack(lengths.min(initial=256), lengths.max(initial=0), budget) if len(lengths) else 2**25
    # One batch of the slack is for the sample that crosses a pool's end.
    assert (count + 1) * by_length.BATCH_COST <= by_length.costs(lengths, budget).sum() + slack
    assert count == len(by_length.greedy_cuts(np.sort(lengths)[::-1], budget)) - 1


def test_samples_of_one_length_fill_the_budget_exactly():
    assert len(by_length.greedy_cuts(np.full(80, 1000), Budget(8000, 0))) - 1 == 10


def test_length_classes_rise_and_are_at_most_about_three_percent_wide():
    lengths = np.arange(1, 200_000)
    classes = by_length.length_classes(lengths)
    assert set(np.diff(classes)) == {0, 1}
    starts = lengths[np.flatnonzero(np.diff(classes, prepend=-1))]
    assert ((starts[1:] - 1) / starts[:-1]).max() < 1.032


def test_the_hash_is_splitmix64():
    assert hashes(1234567, np.arange(1, 3)).tolist() == [6457827717110365317, 3203168211198807973]


@given(st.integers(0, 2**64 - 1), st.integers(0, 1000))
def test_shuffles_are_permutations(key, size):
    assert sorted(permutation(key, size)) == sorted(spread(key, size)) == list(range(size))
