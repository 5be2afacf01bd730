from hypothesis import given
from hypothesis import strategies as st

import streamshard as ss
from tests.datasets import write_tokens
from tests.internals.order import batches_under_budget
from tests.order import epochs


@given(epochs.lengths(), st.sampled_from([256, 1000, 100_000]), st.sampled_from([0, 7]))
def test_greedy_cutting_stays_within_the_cost_bound(lengths, max_tokens, max_rows):
    needed, if_sorted, planned = batches_under_budget(lengths, max_tokens, max_rows)
    assert needed + 1 <= planned  # One batch of the slack is for the sample that crosses a pool's end.
    assert needed == if_sorted


def test_samples_of_one_length_fill_the_budget_exactly(tmp_path):
    dataset = ss.Dataset(write_tokens(tmp_path, [1000] * 80), max_tokens=8000)
    assert [tuple(batch["tokens"].shape) for batch in dataset] == [(8, 1000)] * 10
