import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler, Sampler, WeightedRandomSampler

import streamshard as ss
from tests.datasets import (
    assert_resumes_at_every_step,
    bytes_read_by,
    ids_of,
    long_tailed,
    tokens_of,
    write_samples,
    write_tokens,
)
from tests.full import cases, slow

LENGTHS = long_tailed(1000, longest=200)
LABELS = np.repeat([0, 1, 2, 3], [700, 200, 90, 10])


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("skewed"), LENGTHS, LABELS, block_size=2000, shard_size=40_000)


@pytest.fixture(scope="module")
def source(skewed):
    return ss.open(skewed)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return ss.open(write_tokens(tmp_path_factory.mktemp("other"), np.full(150, 9), first_id=1000, block_size=500))


def epoch_of(view, epoch=0, world_size=1, **options):
    """Every rank's batches."""
    options = options if "max_tokens" in options else {"batch_size": 16, **options}
    ranks = [ss.Dataset(view, rank=rank, world_size=world_size, with_ids=True, **options) for rank in range(world_size)]
    for dataset in ranks:
        dataset.set_epoch(epoch)
    batches = [list(dataset) for dataset in ranks]
    assert [len(one) for one in batches] == [len(ranks[0])] * world_size
    return [batch for step in zip(*batches, strict=True) for batch in step]


def drawn(batches):
    return [one for one, mark in zip(ids_of(batches, "id"), ids_of(batches), strict=True) if mark >= 0]


@pytest.mark.parametrize(
    ("field", "op", "value", "expected"),
    [
        ("label", "==", 1, LABELS == 1),
        ("label", "!=", 0, LABELS != 0),
        ("label", "<", 1.5, LABELS < 2),
        ("label", "<=", np.int8(2), LABELS < 3),
        ("label", ">", -1, LABELS > -1),
        ("label", "<", 2**70, LABELS > -1),
        ("label", "in", {1, 3, 300}, LABELS % 2 == 1),
        ("label", "not in", torch.tensor([0, 1]), LABELS > 1),
        ("_length", ">=", 50, LENGTHS >= 50),
    ],
)
def test_where_keeps_exactly_the_matching_samples(source, field, op, value, expected):
    view = source.where(field, op, value)
    assert [sample["id"] for sample in view] == sorted(drawn(epoch_of(view, 0, 3))) == np.flatnonzero(expected).tolist()
    assert view.lengths.tolist() == LENGTHS[expected].tolist()


def test_where_compares_text_floats_and_booleans(tmp_path):
    samples = [{"n": n, "lang": "ab"[n % 2], "score": np.float32(n / 10), "ok": n < 3} for n in range(10)]
    source = ss.open(write_samples(tmp_path, samples, index=["lang", "score", "ok"]))
    assert [one["n"] for one in source.where("lang", "==", "b").where("score", "<=", 0.3)] == [1, 3]
    assert [one["n"] for one in source.where("ok", "==", True).select("n").where("lang", "in", ["a"])] == [0, 2]


def test_views_read_the_index_and_not_the_samples(skewed):
    remote = ss.open(f"counted://{skewed}")
    views = bytes_read_by(lambda: len(ss.Dataset(remote.where("_length", "<", 90).balanced("label"), max_tokens=400)))
    assert 0 < views < bytes_read_by(lambda: list(remote)) / 10


@pytest.mark.parametrize("by", ["sample", "block"])
def test_a_split_is_disjoint_and_an_append_does_not_disturb_it(tmp_path, by):
    url = write_tokens(tmp_path, LENGTHS, block_size=500)
    rest, held = ([one["id"] for one in side] for side in ss.open(url).split(0.2, by=by))
    assert sorted(rest + held) == list(range(1000))
    assert 120 < len(held) < 280
    assert held != [one["id"] for one in ss.open(url).split(0.2, seed=1, by=by)[1]]
    write_tokens(url, LENGTHS[:300], first_id=1000, mode="append", block_size=500)
    later = [one["id"] for one in ss.open(url).split(0.2, by=by)[1]]
    assert later[: len(held)] == held
    assert later[len(held)] >= 1000


def test_a_split_by_block_reads_only_its_share(skewed):
    remote = ss.open(f"counted://{skewed}")
    held = remote.split(0.2, by="block")[1]
    assert bytes_read_by(lambda: epoch_of(held)) < 0.4 * bytes_read_by(lambda: epoch_of(remote))


def test_the_rest_of_a_split_can_be_split_again(source):
    rest, test = source.split(0.1)
    train, validation = rest.split(0.1)
    assert len(train) + len(validation) + len(test) == 1000
    assert 60 < len(validation) < 120


def test_balanced_has_equal_classes_and_draws_anew_each_epoch(source):
    view = source.balanced("label")
    epochs = [Counter(drawn(epoch_of(view, epoch, 2))) for epoch in range(2)]
    for counts in epochs:
        assert np.bincount(LABELS[list(counts.elements())]).tolist() == [250] * 4
        assert {counts[one] for one in range(990, 1000)} == {25}
        assert {counts[one] for one in range(900, 990)} == {2, 3}
        assert {counts[one] for one in range(700)} == {0, 1}
    assert epochs[0] != epochs[1]


def test_the_copies_of_a_heavy_block_spread_over_the_epoch(source):
    labels = np.array(ids_of(epoch_of(source.balanced("label"), buffer_size=20_000), "label"))
    assert all(25 < (quarter == 3).sum() < 100 for quarter in np.split(labels, 4))


def test_weighted_gives_each_sample_its_share_to_within_one(source):
    weights = np.random.default_rng(0).exponential(size=1000) * (np.arange(1000) % 5 > 0)
    view, expected = source.weighted(weights, size=1500), weights / weights.sum() * 1500
    counts = np.array(
        [np.bincount(drawn(epoch_of(view, epoch, batch_size=500)), minlength=1000) for epoch in range(30)]
    )
    assert (counts.sum(1) == len(view)).all()
    assert (abs(counts - expected) < 1).all()
    assert abs(counts.mean(0) - expected).mean() < 0.1


class OwnGenerator(Sampler):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.integers(0, 500, 400).tolist())


@pytest.mark.parametrize(
    "make",
    [
        lambda: WeightedRandomSampler([1.0] * 500 + [0.0] * 500, 400),
        lambda: RandomSampler(range(500), replacement=True, num_samples=400, generator=torch.Generator()),
        lambda: RandomSampler(range(500), num_samples=400),
        OwnGenerator,
    ],
)
def test_a_sampler_draws_alike_everywhere_and_anew_each_epoch(source, make):
    state = torch.get_rng_state()
    first = drawn(epoch_of(source.sampled(make())))
    assert torch.get_rng_state().equal(state)
    torch.rand(1)
    assert drawn(epoch_of(pickle.loads(pickle.dumps(source.sampled(make()))))) == first
    assert len(first) == 400
    assert max(first) < 500
    assert Counter(drawn(epoch_of(source.sampled(make()), 1))) != Counter(first)


def test_a_mix_holds_its_proportions_throughout_and_repeats_evenly(source, other):
    mixed = ss.mix([source, other], weights=[0.6, 0.4], size=2000)
    batches = epoch_of(mixed, 0, 2, buffer_size=20_000)
    origins, counts = np.array(ids_of(batches, "_source")), Counter(drawn(batches))
    assert origins.sum() == 800
    assert all(0.3 < tenth.mean() < 0.5 for tenth in np.split(origins, 10))
    assert {counts[one] for one in range(1000, 1150)} == {5, 6}
    assert {counts[one] for one in range(1000)} == {1, 2}
    assert (np.array(ids_of(batches)) + 1000 * origins).tolist() == ids_of(batches, "id")


def test_a_mix_by_tokens_shares_out_tokens(source, other):
    batches = epoch_of(ss.mix([source, other], weights=[3, 1], by="tokens"))
    tokens = np.bincount(ids_of(batches, "_source"), ids_of(batches, "tokens_lengths"))
    assert tokens[1] / tokens.sum() == pytest.approx(0.25, abs=0.02)
    assert tokens.sum() == pytest.approx(LENGTHS.sum() + 150 * 9, rel=0.05)


def test_a_downsampled_source_is_covered_over_the_epochs(source, other):
    mixed = ss.mix([source, other], weights=[1, 1], size=1000)
    assert len({one for epoch in range(12) for one in drawn(epoch_of(mixed, epoch, batch_size=500))}) > 1140


STEPS = {
    "where": lambda view, _: view.where("_length", "<", 60),
    "split": lambda view, _: view.split(0.3)[0],
    "block split": lambda view, _: view.split(0.5, by="block")[1],
    "balanced": lambda view, _: view.balanced("label"),
    "weighted": lambda view, _: view.weighted(np.arange(len(view)) % 4, size=500),
    "sampled": lambda view, _: view.sampled(RandomSampler(range(len(view)), replacement=True, num_samples=300)),
    "mix": lambda view, other: ss.mix([view, other], weights=[2, 1], size=700),
    "mix by tokens": lambda view, other: ss.mix([other, view], weights=[1, 9], by="tokens"),
    "select": lambda view, _: view.select("id", "label", "tokens"),
}
BATCHING = st.sampled_from([{"batch_size": 24}, {"batch_size": 24, "bucket": True}, {"max_tokens": 900}])


@pytest.mark.filterwarnings("ignore:Batches will fill")
@settings(max_examples=cases(40), deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3), BATCHING, st.booleans(), st.integers(0, 5))
def test_any_chain_of_views_survives_an_elastic_resume(source, other, chain, batching, shuffle, stop):
    view = source
    for name in chain:
        view = STEPS[name](view, other)
    options = {"shuffle": shuffle, "buffer_size": 30_000, **batching}
    whole = epoch_of(view, 1, 2, **options)
    assert len(drawn(whole)) == len(view)
    if chain[-1] == "where":
        assert max(ids_of(whole, "tokens_lengths")) < 60
    assume(2 * stop < len(whole))
    before = ss.Dataset(view, rank=0, world_size=2, **options)
    before.set_epoch(1)
    rest = []
    for rank in range(3):
        after = ss.Dataset(view, rank=rank, world_size=3, with_ids=True, **options)
        after.load_state_dict(before.state_dict(step=stop))
        rest.append(list(after))
    assert len(set(map(len, rest))) == 1
    rest = [batch for batches in rest for batch in batches]
    assert Counter(drawn(rest)) == Counter(drawn(whole[2 * stop :]))
    for batch in rest:
        length = int(batch["tokens_lengths"][0])
        assert batch["tokens"][0, :length].tolist() == tokens_of(int(batch["id"][0]), length).tolist()


@slow
@pytest.mark.parametrize("name", ["balanced", "sampled", "mix"])
def test_a_view_resumes_at_every_step(source, other, name):
    view = STEPS[name](source.where("label", ">", 0), other)
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(view.select("id"), batch_size=64, buffer_size=20_000)))


def test_a_cursor_from_before_an_append_finishes_its_view(tmp_path, other):
    def make():
        return ss.Loader(ss.Dataset(ss.mix([ss.open(url).balanced("label"), other], [3, 1]), batch_size=50))

    url = write_tokens(tmp_path, LENGTHS, LABELS)
    loader = make()
    reference = [(batch["id"].tolist(), loader.state_dict()) for batch in loader]
    write_tokens(url, [5] * 200, labels=[9] * 200, first_id=5000, mode="append")
    loader = make()
    loader.load_state_dict(reference[3][1])
    assert [batch["id"].tolist() for batch in loader] == [ids for ids, _ in reference[4:]]
    assert max(ids_of(loader, "id")) >= 5000


def test_a_cursor_refuses_another_view(source):
    state = ss.Loader(ss.Dataset(source.where("label", "<", 2), batch_size=4)).state_dict()
    for view in (source, source.where("label", "<", 3), source.where("label", "<", 2).balanced("label")):
        with pytest.raises(ss.CursorMismatchError, match="another view"):
            ss.Loader(ss.Dataset(view, batch_size=4)).load_state_dict(state)


class Unseedable(Sampler):
    def __iter__(self):
        return iter(random.SystemRandom().choices(range(1000), k=100))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda s: s.weighted([-1] + [1] * 999), r"weights\[0\] is -1"),
        (lambda s: s.weighted([1] * 999 + [np.nan]), r"weights\[999\] is nan"),
        (lambda s: s.weighted([1] * 999), "999 weights for 1,000 samples"),
        (lambda s: s.weighted([0] * 1000), "All weights are 0"),
        (lambda s: s.where("id", "==", 1), "--index id"),
        (lambda s: s.balanced("id"), "--index id"),
        (lambda s: s.where("label", "==", 9), "would be empty"),
        (lambda s: s.where("label", "==", "1"), "holds integers"),
        (lambda s: s.where("label", "=", 1), "no operator"),
        (lambda s: s.where("label", "in", 1), "a list of values"),
        (lambda s: s.split(1.0), "between 0 and 1"),
        (lambda s: s.split(1e-9), "would be empty"),
        (lambda s: s.sampled(Unseedable()), "cannot be made to repeat"),
        (lambda s: s.sampled(DistributedSampler(range(1000), 2, 0)), "by rank"),
        (lambda s: s.sampled(RandomSampler(range(1001))), "position 1000"),
        (lambda s: ss.mix([s, s], [1]), "1 weights for 2 sources"),
        (lambda s: ss.mix([s, s], [1, np.inf]), "finite"),
        (lambda s: ss.mix([s, s.select("id")]), "only one has 'label', 'tokens'"),
        (lambda s: ss.mix([]), "at least one"),
    ],
)
def test_a_bad_view_is_refused_when_it_is_made(source, make, message):
    with pytest.raises(ss.SettingsError, match=message):
        make(source)


def test_a_mix_refuses_types_that_disagree_until_they_are_left_out(tmp_path):
    first = ss.open(write_samples(tmp_path / "a", [{"x": 1, "y": "one"}]))
    second = ss.open(write_samples(tmp_path / "b", [{"x": 70_000, "y": 2}]))
    with pytest.raises(ss.SettingsError, match="'y' is string in one"):
        ss.mix([first, second])
    assert list(ss.mix([first.select("x"), second.select("x")])) == [{"x": 1}, {"x": 70_000}]
