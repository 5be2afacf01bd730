import numpy as np
import pytest

import streamshard as ss
from tests.datasets import write_pairs

SIZES = dict(zip(("source", "target", "frames"), np.random.default_rng(0).integers(1, 100, (3, 1500)), strict=True))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), **SIZES)


def one_epoch(source, **arguments):
    """The batches of two ranks, which must be in step."""
    datasets = [ss.Dataset(source, rank=rank, world_size=2, **arguments) for rank in range(2)]
    ranks = list(map(list, datasets))
    assert len(ranks[0]) == len(ranks[1]) == len(datasets[0])
    return ranks[0] + ranks[1]


def ids_in(batches):
    return sorted(one for batch in batches for one in batch["id"].tolist())


@pytest.mark.parametrize(
    ("max_tokens", "budgets"),
    [
        ({"source": 900, "target": 600}, None),
        ({"_length": 900, "frames": 700}, {"source": 900, "frames": 700}),
        ({"target": 800}, None),
        (800, {"source": 800, "target": 800}),
    ],
)
def test_batches_keep_within_every_budget_and_nearly_fill_one(url, max_tokens, budgets):
    batches, budgets = one_epoch(url, max_tokens=max_tokens), budgets or max_tokens
    sizes = [{name: SIZES[name][batch["id"].numpy()] for name in budgets} for batch in batches]
    used = [max(len(one[name]) * one[name].max() / most for name, most in budgets.items()) for one in sizes]
    assert ids_in(batches) == list(range(1500)) and max(used) <= 1 and np.mean(used) > 0.85


def test_bucketing_sorts_by_both_lengths(url):
    batches = one_epoch(url, batch_size=10, bucket=True)
    assert ids_in(batches) == list(range(1500))
    for name in ("source", "target"):  # Unsorted, a length would be 45% padding.
        assert SIZES[name].sum() / sum(batch[name].numel() for batch in batches) > 0.88


def test_a_run_resumes_on_other_ranks_with_other_budgets(url):
    before = [ss.Dataset(url, rank=rank, world_size=3, max_tokens=800) for rank in range(3)]
    after = ss.Dataset(url, max_tokens={"target": 500, "frames": 900})
    after.load_state_dict(before[0].state_dict(step=7))
    assert ids_in([*(batch for one in before for batch in list(one)[:7]), *after]) == list(range(1500))


def test_the_advice_for_an_oversized_sample_works(url):
    with pytest.raises(ss.SettingsError, match=r'99 in \'target\'.*source.where\("target", "<=", 90\)'):
        ss.Dataset(url, max_tokens={"source": 900, "target": 90})
    batches = one_epoch(ss.open(url).where("target", "<=", 90).where("source", "<", 9), max_tokens={"target": 90})
    assert set(ids_in(batches)) - {-1} == set(np.flatnonzero((SIZES["target"] <= 90) & (SIZES["source"] < 9)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_tokens": {"id": 900}}, "neither a stored length nor an index field. Those are: source, target, frames"),
        ({"max_tokens": {"kind": 900}}, "needs whole numbers"),
        ({"max_tokens": {}}, "is empty"),
        ({"max_tokens": {"target": 0}}, r"max_tokens\['target'\]"),
        ({"max_tokens": {"source": 900, "_length": 800}}, "needs one budget"),
        ({"max_tokens": {"frames": 50}}, "99 in 'frames'"),
        ({"max_tokens": 900, "order": 1}, "needs order 2"),
        ({"batch_size": 8, "bucket": True, "order": 1}, "needs order 2"),
        ({"batch_size": 8, "group_by": "target"}, "not in the index"),
    ],
)
def test_bad_input_is_refused_when_the_dataset_is_made(url, arguments, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(url, **arguments)
