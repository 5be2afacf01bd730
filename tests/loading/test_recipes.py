"""The five promises of a recipe, checked on what is delivered."""

import logging
import pickle
import tracemalloc
from collections import Counter, defaultdict

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamshard as ss
from tests.datasets import long_tailed, plain, write_samples
from tests.full import cases, slow
from tests.internals.order import end_of_interrupted_round, watch_round_planning
from tests.internals.reading import shrink

SIZES = {"web": 900, "code": 300, "math": 60, "tiny": 3}
LENGTHS = {name: long_tailed(size, seed, longest=120) for seed, (name, size) in enumerate(SIZES.items())}
KINDS = {
    "packed": lambda draw: {"pack": draw(st.sampled_from([16, 50, 256])), "batch_size": draw(st.sampled_from([1, 3]))},
    "fixed": lambda draw: {"batch_size": draw(st.sampled_from([1, 4, 9]))},
    "bucketed": lambda draw: {"batch_size": draw(st.sampled_from([4, 9])), "bucket": True},
    "budget": lambda draw: {"max_tokens": draw(st.sampled_from([120, 400]))},
    "groups": lambda draw: {"batch_size": 6, "group_by": draw(st.sampled_from(["label", "_source"]))},
}


def write_source(url, name, ids, **options):
    """A token says which source, sample and place it is."""
    code = list(SIZES).index(name) + 1
    tokens = ((code * 10_000 + n) * 1000 + np.arange(LENGTHS[name][n % SIZES[name]]) for n in ids)
    samples = ({"tokens": own, "label": n % 3} for n, own in zip(ids, tokens, strict=True))
    return write_samples(url, samples, index=["label"], block_size=3000, **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: ss.open(write_source(folder / name, name, range(size))) for name, size in SIZES.items()}


def ranks_of(recipe, world_size=1, state=None, **options):
    datasets = (
        ss.Dataset(recipe, rank=rank, world_size=world_size, with_ids=True, **options) for rank in range(world_size)
    )
    loaders = list(map(ss.Loader, datasets))
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return loaders


def take(loaders, steps=None):
    """The batches of all ranks, step by step."""
    steps = len(loaders[0]) - loaders[0].step if steps is None else steps
    return list(
        zip(*([batch for _, batch in zip(range(steps), loader, strict=False)] for loader in loaders), strict=True)
    )


class Tally:
    """How often each token has come."""

    def __init__(self, steps=()):
        self.counts = Counter()
        self.add(steps)

    def add(self, steps):
        for batch in (batch for step in steps for batch in step):
            tokens = batch["tokens"][~batch["_filler"]] if "_filler" in batch else batch["tokens"]
            self.counts.update(tokens[tokens > 0].tolist())

    def of(self, name, ids=None):
        code = list(SIZES).index(name) + 1
        ids = range(SIZES[name]) if ids is None else ids
        return [
            [self.counts[(code * 10_000 + n) * 1000 + place] for place in range(LENGTHS[name][n % SIZES[name]])]
            for n in ids
        ]

    def times(self, name, ids=None):
        return {count for sample in self.of(name, ids) for count in sample}

    def tokens(self, name):
        return sum(map(sum, self.of(name)))

    def samples(self, name):
        return sum(sample[0] for sample in self.of(name))


@hypothesis.settings(max_examples=cases(16))
@given(st.sampled_from(sorted(KINDS)), st.sampled_from(["tokens", "samples"]), st.data())
def test_no_edit_repeats_or_skips_anything(sources, kind, by, data):
    tally, state, step, draw = Tally(), None, 0, data.draw
    buffer_size, seed, pooled = (
        draw(st.sampled_from([None, 20_000])),
        draw(st.integers(0, 9)),
        kind not in ("packed", "fixed"),
    )
    for _ in range(draw(st.integers(1, 4))):
        listed = list(SIZES) if pooled else draw(st.lists(st.sampled_from(list(SIZES)), min_size=1, unique=True))
        weights = [{name: draw(st.sampled_from([0, 1, 5])) for name in listed} | {listed[0]: 2} for _ in range(2)]
        phases = [
            ss.Phase(steps=step + 25, weights=weights[0]),
            ss.Phase(steps=60 + 300 * (not pooled), weights=weights[1], ramp=draw(st.sampled_from([0, 20]))),
        ]
        recipe = ss.Recipe({name: sources[name] for name in listed}, phases, by=by)
        world_size, turns = draw(st.sampled_from([1, 2, 3])), draw(st.sampled_from([1, 1, 2]))
        options = {"virtual_ranks": world_size * turns, "seed": seed, "buffer_size": buffer_size, **KINDS[kind](draw)}
        loaders = ranks_of(recipe, world_size, state, **options)
        assert pooled or loaders[0].step // turns == step
        first, taken = loaders[0].step, take(loaders, draw(st.integers(0, 40)))
        tally.add(taken)
        state, step = loaders[0].state_dict(), loaders[0].step // turns
        assert all(loader.state_dict() == state for loader in loaders)
        again = ranks_of(recipe, world_size, state, **options)[-1:]
        assert again[0].state_dict() == state
        assert plain(take(again, 3)) == plain(take(loaders[-1:], 3))
        for name, given_so_far in loaders[0].consumed().items() if not pooled and world_size > 1 else ():
            assert given_so_far["tokens" if kind == "packed" else "samples"] == (
                tally.tokens if kind == "packed" else tally.samples
            )(name)
        if taken and (pair := loaders[0].dataset.ids(first, with_source=True)[0])[1] >= 0:
            batch = taken[0][0]
            assert pair == (recipe.names[batch["_source"].flatten()[0]], batch["_id"].flatten()[0])
            assert (first, 0) in loaders[0].dataset.steps_of(pair[1], pair[0])

    # A last phase that is long enough to deliver what the edits left over.
    options = {"seed": seed, "buffer_size": buffer_size, **KINDS[kind](draw)}
    options |= (
        {"max_tokens": 2000} if kind == "budget" else {"batch_size": 64} | ({"pack": 64} if kind == "packed" else {})
    )
    ending = ss.Recipe(sources, [ss.Phase(steps=step + 3000)], by=by)
    (loader,) = ranks_of(ending, 1, state, **options)
    resumes_at = end_of_interrupted_round(loader)
    steps = 5 if pooled else 100
    loaders = ranks_of(
        ss.Recipe(sources, [ss.Phase(steps=resumes_at + steps, weights=dict.fromkeys(SIZES, 1))], by=by),
        1,
        state,
        **options,
    )
    tally.add(take(loaders))
    for name, given_in_all in loaders[0].consumed().items():
        assert max(tally.times(name)) - min(tally.times(name)) <= 1
        assert given_in_all["tokens"] == tally.tokens(name)
        assert kind == "packed" or given_in_all["samples"] == tally.samples(name)


def recipe_of(sources, *phases, names=("web", "code"), **options):
    return ss.Recipe({name: sources[name] for name in names}, list(phases), **options)


def shares_of(steps):
    sources = np.concatenate(
        [batch["_source"].reshape(len(batch["_source"]), -1)[:, 0] for step in steps for batch in step]
    )
    return np.bincount(sources, minlength=2) / len(sources)


@slow
@pytest.mark.parametrize("options", [{"pack": 16}, {}, {"bucket": True}])
def test_every_tenth_of_a_phase_has_its_shares_through_a_ramp(sources, options):
    phases = (
        ss.Phase(steps=100, weights={"web": 8, "code": 2}),
        ss.Phase(steps=100, weights={"web": 1, "code": 9}, ramp=50),
    )
    recipe = recipe_of(sources, *phases, by="tokens" if "pack" in options else "samples")
    steps = take(ranks_of(recipe, 2, batch_size=50, **options))
    found = [shares_of(steps[first : first + 10])[0] for first in range(0, 200, 10)]
    np.testing.assert_allclose(found, [0.8] * 10 + [0.73, 0.59, 0.45, 0.31, 0.17] + [0.1] * 5, atol=0.01)


def test_a_budget_gives_each_source_its_share_of_the_tokens_in_full_batches(sources):
    loaders = ranks_of(recipe_of(sources, ss.Phase(steps=70, weights={"web": 3, "code": 7})), 2, max_tokens=1000)
    steps = take(loaders)
    tally = Tally(steps)
    assert len(steps) == 70
    assert max(batch["tokens"].numel() for step in steps for batch in step) <= 1000
    assert tally.tokens("web") / tally.counts.total() == pytest.approx(0.3, abs=0.01)
    assert tally.counts.total() > 0.9 * 140_000


@pytest.mark.parametrize("options", [{"pack": 32, "batch_size": 2}, {"batch_size": 4}, {"max_tokens": 300}])
def test_phases_added_at_the_end_change_no_earlier_batch_and_a_finished_run_goes_on(sources, options):
    first, second = ss.Phase(steps=12, weights={"web": 1, "code": 1}), ss.Phase(steps=5, weights={"math": 1})
    (short,) = ranks_of(recipe_of(sources, first), **options)
    longer = recipe_of(sources, first, second, names=("web", "code", "math"))
    expected = plain(take(ranks_of(longer, **options)))
    assert plain(take([short], 7)) == expected[:7]
    assert plain(take(ranks_of(longer, 1, short.state_dict(), **options))) == expected[7:]
    assert plain(take([short])) == expected[7:12]
    consumed = short.consumed()
    short.set_epoch(1)
    assert (list(short), short.step, short.consumed()) == ([], 12, consumed)
    assert plain(take(ranks_of(longer, 1, short.state_dict(), **options))) == expected[12:]


def test_a_phase_keeps_its_tokens_when_the_global_batch_changes(sources, caplog):
    recipe = recipe_of(sources, ss.Phase(tokens=6400.0), ss.Phase(steps=2, pack=64, batch_size=1))
    before = ranks_of(recipe, 2, pack=16, batch_size=2)
    assert len(before[0]) == 102
    tally = Tally(take(before, 40))
    with caplog.at_level(logging.INFO, "streamshard"):
        after = ranks_of(recipe, 3, before[0].state_dict(), pack=32, batch_size=2)
    assert "world_size=2" in caplog.text and "pack=32" in caplog.text
    assert (after[0].step, len(after[0])) == (40, 40 + 20 + 2)
    tally.add(steps := take(after))
    assert [step[0]["tokens"].shape for step in steps[-3:]] == [(2, 32), (1, 64), (1, 64)]
    assert tally.counts.total() == 6400 + 6 * 64
    assert set(tally.counts.values()) == {1}


def test_virtual_ranks_give_the_same_steps_on_any_world_size(sources):
    recipe, options = recipe_of(sources, ss.Phase(steps=9)), {"pack": 32, "batch_size": 2, "virtual_ranks": 4}
    (alone,), four = ranks_of(recipe, 1, **options), ranks_of(recipe, 4, **options)
    expected = [batch for step in plain(take(four, 9)) for batch in step]
    assert [batch for (batch,) in plain(take([alone], 12))] == expected[:12]
    assert plain(take(ranks_of(recipe, 4, alone.state_dict(), **options)))[0] == expected[12:16]


@pytest.mark.parametrize("options", [{"pack": 32, "batch_size": 2}, {"batch_size": 4}, {"max_tokens": 300}])
def test_steps_of_and_ids_agree_with_the_batches_and_seek_skips(sources, options):
    loaders = ranks_of(
        recipe_of(sources, ss.Phase(steps=40, weights={"math": 3, "tiny": 1}), names=("tiny", "math")), 2, **options
    )
    steps, places, dataset = take(loaders), defaultdict(set), loaders[0].dataset
    for step, rank in np.ndindex(40, 2):
        batch = steps[step][rank]
        real = batch["_id"] >= 0
        pairs = [
            (("tiny", "math")[source], one)
            for source, one in zip(batch["_source"][real], batch["_id"][real].tolist(), strict=True)
        ]
        assert step % 9 or dataset.ids(step, rank, with_source=True) == pairs
        for pair in pairs:
            places[pair].add((step, rank))
    for name, one in [("tiny", 1), ("math", 0), ("math", 59)]:
        assert dataset.steps_of(one, name) == sorted(places[name, one])
    loaders[1].seek(33)
    assert plain(list(loaders[1])) == plain([step[1] for step in steps[33:]])


@pytest.mark.parametrize("options", [{"pack": 16, "batch_size": 4}, {"batch_size": 2}])
def test_appended_samples_join_the_pass_under_way_and_the_later_ones(tmp_path, options):
    def loaders(steps, state=None):
        return ranks_of(ss.Recipe({"math": tmp_path}, [ss.Phase(steps=steps)]), 1, state, **options)

    write_source(tmp_path, "math", range(60))
    before = loaders(500)
    tally = Tally(take(before, 10))
    write_source(tmp_path, "math", range(60, 90), mode="append")
    after = loaders(500, before[0].state_dict())
    while after[0].consumed()["math"]["passes"] < 0.95:
        tally.add(take(after, 1))
    assert tally.times("math", range(60, 90)) == {1}
    after = loaders(500, after[0].state_dict())
    while after[0].consumed()["math"]["passes"] < 2.05:
        tally.add(take(after, 5))
    assert (min(tally.times("math")), min(tally.times("math", range(60, 90)))) == (2, 2)


def test_a_cursor_is_refused_by_other_data_another_seed_or_a_shorter_recipe(sources):
    (loader,) = ranks_of(recipe_of(sources, ss.Phase(steps=20)), batch_size=2)
    take([loader], 10)
    for recipe, options, message in [
        (ss.Recipe({"web": sources["math"]}, [ss.Phase(steps=20)]), {}, "other data.*'web'"),
        (recipe_of(sources, ss.Phase(steps=20)), {"seed": 1}, "seed was 0"),
        (recipe_of(sources, ss.Phase(steps=9)), {}, "at step 10, and the recipe ends at 9"),
        (sources["web"], {}, "taken in a recipe"),
    ]:
        with pytest.raises(ss.CursorMismatchError, match=message):
            ranks_of(recipe, 1, loader.state_dict(), batch_size=2, **options)
    (edited,) = ranks_of(recipe_of(sources, ss.Phase(steps=30)), 1, loader.state_dict(), batch_size=2)
    with pytest.raises(ss.SettingsError, match="last edited at step 10"):
        edited.seek(9)


def test_an_edit_under_a_budget_says_when_it_applies_and_needs_its_sources_until_then(sources, caplog):
    (loader,) = ranks_of(recipe_of(sources, ss.Phase(steps=20)), max_tokens=300)
    take([loader], 5)
    with pytest.raises(ss.CursorMismatchError, match=r"step 20 .* code\. Keep"):
        ranks_of(recipe_of(sources, ss.Phase(steps=30), names=["web"]), 1, loader.state_dict(), max_tokens=300)
    edited = ranks_of(
        recipe_of(sources, ss.Phase(steps=30, weights={"web": 1})), 1, loader.state_dict(), max_tokens=300
    )
    assert "applies from step 20" in caplog.text
    assert plain(take(edited, 15)) == plain(take([loader]))
    assert shares_of(take(edited)).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("phases", "options", "message"),
    [
        ([{"steps": 5, "weights": {"wbe": 1}}], {}, r"phases\[0\]: weights names 'wbe'"),
        ([{"steps": 5}, {"steps": 5, "weights": {"web": -1}}], {}, r"phases\[1\].*not negative"),
        ([{"steps": 5, "weights": {"web": 0}}], {}, "All weights are 0"),
        ([{"steps": 5, "tokens": 5}], {}, "either steps or tokens"),
        ([{"steps": 5, "ramp": 2}], {}, "first phase"),
        ([{"steps": 5}, {"steps": 5, "pack": 8}], {}, r"phases\[1\].*all must be"),
        (
            [{"steps": 500, "weights": {"code": 1}}],
            {"max_passes": {"code": 2}},
            "'code' would exceed max_passes=2 at step 150",
        ),
        ([{"steps": 5}], {"max_passes": {"cod": 2}}, "max_passes names 'cod'"),
        ([], {}, "at least one"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_place(sources, phases, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(recipe_of(sources, *(ss.Phase(**phase) for phase in phases), **options), batch_size=4)


@pytest.mark.parametrize("options", [{"batch_size": 6, "group_by": "label"}, {"max_tokens": 200, "buffer_size": 9000}])
def test_the_round_under_way_is_the_same_whatever_else_is_listed_or_appended(sources, tmp_path, options):
    def loaders(steps, state=None, **more):
        recipe = ss.Recipe({"web": tmp_path / "web", **more}, [ss.Phase(steps=steps, weights={"web": 1})])
        return ranks_of(recipe, 3, state, **options)

    write_source(tmp_path / "web", "web", range(900))
    other = [{"tokens": np.ones(1 + n * 199, np.int64), "label": 2} for n in range(2)]
    other = write_samples(tmp_path / "other", other, index=["label"], block_size=100)
    take(before := loaders(12), 1)
    state, expected = before[0].state_dict(), plain(take(before, 2))
    assert plain(take(loaders(12, state, other=other), 2)) == expected
    assert plain(take(loaders(30, state, other=other), 2)) == expected
    write_source(tmp_path / "web", "web", [900], mode="append")
    assert plain(take(loaders(12, state), 2)) == expected


def test_a_resting_source_can_be_dropped_inside_a_round_under_a_budget(sources):
    def loaders(names, state):
        recipe = recipe_of(sources, *[ss.Phase(steps=5, weights={"web": 3, "math": 2})] * 5, names=names)
        return ranks_of(recipe, 1, state, max_tokens=300)

    (start,) = ranks_of(recipe_of(sources, ss.Phase(steps=5, weights={"code": 1})), max_tokens=300)
    take([start])
    take(before := loaders(["web", "math", "code"], start.state_dict()), 3)
    assert plain(take(loaders(["web", "math"], before[0].state_dict()))) == plain(take(before))


def test_a_phase_has_its_tokens_although_its_ramp_changes_the_mean_length(sources):
    both = {"short": sources["web"].truncate(2), "long": sources["web"]}
    phases = [ss.Phase(steps=1, weights={"long": 1}), ss.Phase(tokens=4e5, weights={"short": 1}, ramp=100)]
    loader = ss.Loader(ss.Dataset(ss.Recipe(both, phases, by="samples"), batch_size=100))
    loader.seek(len(loader))
    assert sum(one["tokens"] for one in loader.consumed().values()) == pytest.approx(4e5, rel=0.02)


def test_a_fraction_of_max_passes_can_be_met_exactly(sources):
    recipe = recipe_of(sources, ss.Phase(steps=339), names=["code"], max_passes=1.13)
    assert len(ss.Dataset(recipe, batch_size=1)) == 339


def test_the_cursor_does_not_depend_on_how_numpy_prints(sources):
    recipe = recipe_of(sources, ss.Phase(steps=5))
    with np.printoptions(precision=2):
        state = ss.Dataset(recipe, batch_size=2).state_dict()
    assert state == ss.Dataset(recipe, batch_size=2).state_dict()


def test_many_sources_of_tiny_samples_in_small_batches_are_planned_in_little_memory(tmp_path):
    source = ss.open(write_samples(tmp_path, [{"tokens": np.ones(2, np.int64)}] * 3000, block_size=1 << 20))
    recipe = ss.Recipe({str(n): source for n in range(100)}, [ss.Phase(steps=10**7)])
    tracemalloc.start()
    try:
        ss.Dataset(recipe, batch_size=1).state_dict()
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def test_a_spawned_worker_resumes_under_a_budget_without_planning_earlier_rounds(sources, monkeypatch):
    recipe = recipe_of(sources, *[ss.Phase(steps=2)] * 6)
    first, resumed = (ss.Dataset(recipe, max_tokens=300) for _ in range(2))
    first.seek(11)
    resumed.load_state_dict(first.state_dict())
    expected = first.ids(11)
    planned = watch_round_planning(monkeypatch)
    assert pickle.loads(pickle.dumps(resumed)).ids(11) == expected
    assert len(planned) == 1


def test_an_empty_dataset_has_no_batches_by_source(tmp_path):
    assert list(ss.Dataset(write_samples(tmp_path, []), batch_size=4, bucket=True, group_by="_source")) == []


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("options", [{"max_tokens": 600}, {"batch_size": 8, "bucket": True}])
def test_consumed_follows_what_is_delivered_when_a_round_goes_on_with_fewer_ranks(
    sources, options, counted, monkeypatch
):
    if not counted:  # As in a round that is too large to count.
        shrink(monkeypatch, "pools counted in a round", 0)
    recipe, tally, state, before = recipe_of(sources, ss.Phase(steps=60)), Tally(), None, None
    for world_size, steps in ((8, 24), (1, 16), (3, None)):
        loaders = ranks_of(recipe, world_size, state, **options)
        assert before in (None, loaders[0].consumed())
        tally.add(take(loaders, steps))
        state, before = loaders[0].state_dict(), loaders[0].consumed()
        tokens = {name: one["tokens"] for name, one in before.items()}
        if counted:
            assert tokens == {name: tally.tokens(name) for name in tokens}
        assert sum(tokens.values()) == pytest.approx(tally.counts.total(), rel=0.01 if "max_tokens" in options else 0.1)


@pytest.mark.parametrize("by", ["tokens", "samples"])
@pytest.mark.parametrize("world_size", [1, 8])
def test_new_weights_that_would_never_apply_are_refused(sources, world_size, by):
    def loaders(*phases):
        return ranks_of(recipe_of(sources, *phases, by=by), world_size, state, max_tokens=600)

    even, uneven = {"web": 1, "code": 1}, {"web": 9, "code": 1}
    first = ss.Dataset(
        recipe_of(sources, ss.Phase(steps=30, weights=even), by=by), max_tokens=600, world_size=8, rank=0
    )
    state = first.state_dict(step=10)
    with pytest.raises(ss.CursorMismatchError, match=r"never apply.*ends at step 30"):
        loaders(ss.Phase(steps=30, weights=uneven))
    with pytest.raises(ss.CursorMismatchError, match="never apply"):
        loaders(ss.Phase(steps=20, weights=even), ss.Phase(steps=10, weights=uneven))
    assert len(take(loaders(ss.Phase(steps=25, weights=even)))) == 15
    longer = loaders(ss.Phase(steps=300, weights={"web": 1}))[0]
    assert {name for name, _ in longer.dataset.ids(299, with_source=True)} == {"web"}
