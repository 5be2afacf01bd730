"""torch.distributed.checkpoint."""

import pytest

from tests.full import slow

pytestmark = slow


@pytest.mark.parametrize("step", [3, 10])
def test_resumes_mid_epoch_and_at_an_epochs_end(ranks, step):
    for rank in ranks:
        assert len(rank.first) == 20
        assert rank.second[step] == rank.first[step:]


def test_resumes_with_another_batch_size(ranks):
    batches = [batch for rank in ranks for batch in rank.first[:3] + rank.second["elastic"]]
    assert sorted(sample for batch in batches for sample in batch) == list(range(40))
