"""Samples that are appended in mid-run come before any repeat, and `max_passes` counts every sample."""

import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import plain, write_samples
from tests.full import slow
from tests.loading.test_recipes import ranks_of, take
from tests.specified import cursor_message

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.
SEEDS = [pytest.param(seed, marks=[slow] * (seed >= 1)) for seed in range(16)]
KINDS = {
    "fixed": [{"batch_size": 2}, {"batch_size": 5}],
    "packed": [{"pack": 16, "batch_size": 2}, {"pack": 40, "batch_size": 1}],
    "whole": [{"pack": 20, "batch_size": 2, "pack_whole": True}, {"pack": 48, "batch_size": 1, "pack_whole": True}],
    "budget": [{"max_tokens": 40, "buffer_size": 1500}, {"max_tokens": 60, "buffer_size": 1500}],
}
POOLED = [{"max_tokens": 100}, {"batch_size": 4, "bucket": True}, {"batch_size": 6, "group_by": "label"}]
VIEWS = [
    lambda source: source,
    lambda source: source.where("label", "!=", 1),
    lambda source: source.split(0.2)[0].exclude([0, 5]),
]


def write(url, ids, length=None, **options):
    """A token says which sample and place it is."""
    samples = ({"tokens": 100 * (n + 1) + np.arange(length or 1 + n * 7 % 19), "label": n % 3} for n in ids)
    mode = "append" if Path(url, "manifest.pb").exists() else "create"
    return write_samples(url, samples, index=["label"], block_size=600, mode=mode, **options)


def tokens_in(step):
    rows = (batch["tokens"][~batch["_filler"]] if "_filler" in batch else batch["tokens"] for batch in step)
    return [token for own in rows for token in own[own > 0].tolist()]


def all_tokens(source):
    return {int(token) for sample in source for token in sample["tokens"]}


def loaders(sources, steps, state=None, world_size=1, weights=None, max_passes=None, **options):
    recipe = ss.Recipe(sources, [ss.Phase(steps=steps, weights=weights)], by="samples", max_passes=max_passes)
    return ranks_of(recipe, world_size, state, **options or {"batch_size": 2})


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_appended_samples_come_before_any_repeat_whatever_the_edits(tmp_path, kind, seed):
    draw, view = random.Random(seed), VIEWS[seed % 3]
    other, size, state, counts = write(tmp_path / "other", range(5000, 5030)), 30, None, Counter()
    url = write(tmp_path / "own", range(size))
    every, wanted = set(), set()
    for leg in range(5):
        if leg and draw.random() < 0.8:
            write(url, range(size, size := size + draw.choice([1, 12, 30])))
        sources = {"own": view(ss.open(url)), "other": other}
        known, every = every, all_tokens(sources["own"])
        wanted |= every - known if counts else set()
        weights = {"own": 3, "other": draw.choice([0, 1])}
        options = {"world_size": draw.choice([1, 2, 3]), "weights": weights, "seed": seed, **draw.choice(KINDS[kind])}
        ranks = loaders(sources, 1000, state, **options)
        for loader in ranks if seed % 2 and leg % 2 else ():
            loader.set_weights({"own": 4, "other": 1})
        first, steps = ranks[0].step, take(ranks, 70 if leg == 4 else draw.choice([0, 1, 4, 15]))
        early = 0
        for number, step in enumerate(steps, first):
            own = [token for token in tokens_in(step) if token < 500_000]
            # Under a budget, each round is shuffled as a whole.
            taken = cursor_message(ranks[0].dataset.state_dict(number)["cursor"])
            if kind != "budget" or taken.rounds[0].first_step == number:
                assert early <= 48 * ("pack" in options) or wanted <= counts.keys()  # One row may have both.
            repeats = sum(token in counts for token in own)
            counts.update(own)
            early += repeats if not wanted <= counts.keys() else 0
            if kind == "whole":
                assert all(counts[token] == counts[token // 100 * 100] for token in own)
        state = ranks[0].state_dict()
        if kind != "budget":
            given = counts.total() if "pack" in options else sum(counts[token] for token in counts if not token % 100)
            assert ranks[0].consumed()["own"]["tokens" if "pack" in options else "samples"] == given
        assert plain(take(loaders(sources, 1000, state, **options)[-1:], 3)) == plain(take(ranks[-1:], 3))
    assert counts.keys() == every


@pytest.mark.parametrize("passes", [1, 2.5])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2},
        {"pack": 8, "batch_size": 1},
        {"pack": 9, "batch_size": 1, "pack_whole": True},
        {"max_tokens": 8},
    ],
    ids=str,
)
def test_a_source_at_its_limit_goes_on_with_exactly_its_new_samples(tmp_path, options, passes):
    def run(steps, state):
        sources = {"own": ss.open(tmp_path).where("label", "!=", 1)}
        return loaders(sources, steps, state, max_passes=passes, **options)

    write(tmp_path, range(60), length=4)
    take(ranks := run(steps := int(20 * passes), None))
    for ids in (range(60, 90), range(90, 96)):
        write(tmp_path, ids, length=4)
        state, steps = ranks[0].state_dict(), steps + len(ids) // 3
        with pytest.raises(ss.SettingsError, match="exceed max_passes"):
            run(steps + 1, state)
        ranks = run(steps, state)
        found = [token for step in take(ranks) for token in tokens_in(step)]
        assert sorted(found) == [100 * (n + 1) + place for n in ids if n % 3 != 1 for place in range(4)]
        assert ranks[0].consumed()["own"] == {"samples": 2 * steps, "tokens": 8 * steps, "passes": passes}


@pytest.mark.parametrize("world_size", [pytest.param(1, marks=slow), pytest.param(2, marks=slow), 3])
@pytest.mark.parametrize("options", POOLED, ids=str)
def test_an_append_ends_a_round_that_has_several_passes(tmp_path, options, world_size):
    def run(state, world_size):
        return loaders(
            {"own": tmp_path / "own", "other": other}, 120, state, world_size, {"own": 9, "other": 1}, **options
        )

    def ids_by_step(steps):
        return [[token // 100 - 1 for token in tokens_in(step) if not token % 100] for step in steps]

    other = write(tmp_path / "other", range(5000, 5070))
    write(tmp_path / "own", range(150))
    earlier = ids_by_step(take(before := run(None, 2), 10))
    write(tmp_path / "own", range(150, 250))
    after = run(before[0].state_dict(), world_size)
    assert after[0].step == 10
    for name, amounts in before[0].consumed().items():
        assert after[0].consumed()[name] | {"passes": amounts["passes"]} == amounts
    batches = take(after)
    later = ids_by_step(batches)
    first_old = next(number for number, step in enumerate(later) if min(step) < 150)
    assert set().union(*later[: first_old + 1]) >= set(range(150, 250))
    counts = Counter(sample for step in earlier + later for sample in step)
    for ids in (range(150), range(5000, 5070)):
        assert np.ptp([counts[sample] for sample in ids]) <= 1
    assert after[0].consumed()["own"]["samples"] == sum(counts[sample] for sample in range(250))
    steps = [number for number, step in enumerate(later, 10) if 7 in step]
    assert sorted({step for step, _ in after[0].dataset.steps_of(7, source="own")}) == steps
    for number in (0, 1, first_old + 2):
        state = after[0].dataset.state_dict(10 + number)
        assert len(state["cursor"]) < 700
        assert plain(take(run(state, world_size), 3)) == plain(batches[number : number + 3])


@slow
def test_a_source_may_grow_at_every_step(tmp_path):
    state, counts = None, Counter()
    for size in range(40, 100, 2):
        write(tmp_path, range(size - 2 if state else 0, size))
        ranks = loaders({"own": tmp_path}, 60, state, max_tokens=300)
        counts.update(tokens_in(take(ranks, 1)[0]))
        assert not state or (100 * size in counts and 100 * size - 100 in counts)
        state = ranks[0].state_dict()
    counts.update(token for step in take(ranks) for token in tokens_in(step))
    assert np.ptp([counts[100 * n] for n in range(1, 41)]) <= 1


def test_only_the_round_that_has_filler_marks_it(tmp_path):
    def run(state, world_size):
        return loaders({"own": tmp_path}, 40, state, world_size, batch_size=1, bucket=True, buffer_size=1500)

    write(tmp_path, range(60))
    take(before := run(None, 1), 1)
    after = run(before[0].state_dict(), 7)
    batches = take(after[-1:])
    assert any(batch["_filler"].all() for (batch,) in batches if "_filler" in batch)
    assert plain(take(run(after[0].dataset.state_dict(38), 7)[-1:])) == plain(batches[-2:])


@pytest.mark.parametrize("steps", [0, 3])
def test_a_list_may_grow_before_its_source_has_given_anything(tmp_path, steps):
    def run(state, excluded, weights):
        sources = {"own": ss.open(tmp_path / "own").exclude(excluded), "other": other}
        return loaders(sources, 40, state, weights=weights)

    other = write(tmp_path / "other", range(5000, 5030))
    write(tmp_path / "own", range(30))
    take(ranks := run(None, [20], {"other": 1}), steps)
    write(tmp_path / "own", range(30, 40))
    ranks = run(ranks[0].state_dict(), [20, 35], {"other": 1})
    ranks = run(ranks[0].state_dict(), [3, 20, 31, 35], {"own": 1})
    found = sorted(token // 100 - 1 for step in take(ranks, 18) for token in tokens_in(step) if not token % 100)
    assert found == [n for n in range(40) if n not in (3, 20, 31, 35)]


@slow
@pytest.mark.parametrize("new", [90, 900])
@pytest.mark.parametrize("options", POOLED, ids=str)
def test_a_round_of_pools_ends_where_the_new_samples_do(tmp_path, options, new):
    def resumed(state):
        return loaders({"own": tmp_path}, 2000, state, 3, buffer_size=2000, **options)

    take(before := loaders({"own": write(tmp_path, range(60))}, 30, world_size=2, **options))
    write(tmp_path, range(60, 60 + new))
    after = resumed(before[0].state_dict())
    batches = take(after, new // 8 + 4)
    steps = [{token // 100 - 1 for token in tokens_in(step)} for step in batches]
    first_repeat = next(number for number, step in enumerate(steps) if min(step) < 60)
    assert set().union(*steps[: first_repeat + 1]) >= set(range(60, 60 + new))
    for number in range(first_repeat - 2, first_repeat + 2):
        again = resumed(after[0].dataset.state_dict(30 + number))
        assert plain(take(again[:1], 2)) == plain([step[:1] for step in batches[number : number + 2]])


def test_an_appended_sample_that_needs_the_new_width_stays_whole(tmp_path):
    take(before := loaders({"own": write(tmp_path, range(30))}, 9, pack=20, batch_size=1, pack_whole=True), 5)
    write(tmp_path, [30], length=40)
    after = loaders({"own": tmp_path}, 9, before[0].state_dict(), pack=40, batch_size=1, pack_whole=True)
    assert tokens_in(take(after, 1)[0]) == list(range(3100, 3140))


def test_the_steps_of_an_appended_sample_are_found(tmp_path):
    take(before := loaders({"own": write(tmp_path, range(30))}, 60), 20)
    write(tmp_path, range(30, 40))
    after = loaders({"own": tmp_path}, 60, before[0].state_dict())
    found = after[0].dataset.steps_of(35, source="own")
    assert found == [(number, 0) for number, step in enumerate(take(after), 20) if 3600 in tokens_in(step)]
    assert found[0][0] < 25


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    whole = ss.open(write(folder / "data", range(300)))
    rest, held_out = whole.split(0.5)
    return {
        "whole": whole,
        "again": folder / "data",
        "copy": shutil.copytree(folder / "data", folder / "copy"),
        "longer copy": write(shutil.copytree(folder / "data", folder / "longer"), range(300, 330)),
        "other shards": write(folder / "shards", range(300), shard_size=2000),
        "cut": whole.truncate(3),
        "most": whole.exclude([1, 2]),
        "rest": rest,
        "held out": held_out,
        "some held out": held_out.where("label", "==", 0),
        "low": whole.subset(range(150)),
        "high": whole.subset(range(150, 300)),
        "one more": whole.subset(range(149, 300)),
        "other": write(folder / "other", range(1000, 1300)),
    }


SHARING = [
    *(("whole", name) for name in ["again", "copy", "longer copy", "other shards", "cut", "most", "rest"]),
    ("most", "whole"),
    ("low", "one more"),
    ("held out", "some held out"),
]
DISJOINT = [("rest", "held out"), ("rest", "some held out"), ("whole", "other")]


@pytest.mark.parametrize("names", [*SHARING, *DISJOINT, ("low", "high")], ids=str)
def test_sources_that_share_samples_count_together(views, names):
    sources = {name: views[name] for name in names}
    assert loaders(sources, 10, max_passes=2)
    assert loaders(sources, 10)
    for limit in (1, {names[1]: 1}):
        if names in SHARING:
            with pytest.raises(ss.SettingsError, match=r"share samples.*2 times, past max_passes=1\."):
                loaders(sources, 10, max_passes=limit)
        else:
            assert loaders(sources, 10, max_passes=limit)


def by_label(source, label, bad=(0, 1)):
    return source.exclude(list(bad)).where("label", "==", label)


NARROWINGS = {  # The first view, the narrower one, the other source, and whether that has samples of the first.
    "split in two": lambda s: (s, by_label(s, 0), by_label(s, 1), True),
    "a list grows": lambda s: (s.exclude([0]), s.exclude([0, *range(9, 99)]), s.subset(range(9, 99)), True),
    "other label": lambda s: (by_label(s, 0), by_label(s, 0).exclude([4]), by_label(s, 1), False),
    "a list grows beneath": lambda s: (by_label(s, 0), by_label(s, 0, (0, 1, 30)), by_label(s, 1), False),
    "other list": lambda s: (s.subset(range(99)), s.subset(range(99)).exclude([4]), s.subset(range(99, 200)), False),
}


@pytest.mark.parametrize("listed_from", ["the narrowing", "later"])
@pytest.mark.parametrize("name", NARROWINGS)
def test_what_a_source_gave_before_a_narrowing_still_counts(tmp_path, name, listed_from):
    first, narrow, other, is_shared = NARROWINGS[name](ss.open(write(tmp_path / "data", range(300))))
    take(ranks := loaders({"a": first}, 10, max_passes=1), 4)
    if listed_from == "later":
        take(ranks := loaders({"a": narrow}, 10, ranks[0].state_dict(), max_passes=1), 2)
    state, both = ranks[0].state_dict(), {"a": narrow, "b": other}
    assert loaders(both, 10, state, max_passes=2)
    if is_shared:
        with pytest.raises(ss.SettingsError, match=r"'a' may have given before it was narrowed.*2 times"):
            loaders(both, 10, state, max_passes=1)
    else:
        assert loaders(both, 10, state, max_passes=1)


def test_a_shrunken_subset_stays_apart_from_a_source_that_was_listed_beside_it(tmp_path):
    source, state = ss.open(write(tmp_path / "data", range(200))), None
    for end in (100, 90, 80):
        sources = {"a": source.subset(range(end)), "b": source.subset(range(100, 200))}
        take(ranks := loaders(sources, 10, state, max_passes=1), 2)
        state = ranks[0].state_dict()
    assert ranks[0].step == 6


def test_samples_that_differ_only_in_a_field_stored_apart_are_not_shared(tmp_path):
    def dataset(name):
        samples = ({"tokens": [n + 1], "note": f"{name} {n}"} for n in range(30))
        return write_samples(tmp_path / name, samples, apart="note")

    assert len(loaders({name: dataset(name) for name in "ab"}, 30, max_passes=1)[0]) == 30


def test_only_sources_with_one_and_the_same_sample_add_up(views):
    assert loaders({name: views[name] for name in ["whole", "rest", "held out"]}, 10, max_passes=2)
    with pytest.raises(ss.SettingsError, match="3 times"):
        loaders({name: views[name] for name in ["whole", "rest", "most"]}, 10, max_passes=2)


@pytest.mark.parametrize("pause", [False, True])
@pytest.mark.parametrize(("old", "new"), [*SHARING, *DISJOINT])
def test_a_dropped_source_still_counts(views, old, new, pause):
    take(ranks := loaders({"old": views[old]}, 10, max_passes=1), 4)
    if pause:
        take(ranks := loaders({"pause": views["other"]}, 10, ranks[0].state_dict(), max_passes=2), 0)
    state = ranks[0].state_dict()
    take(unlimited := loaders({"new": views[new]}, 10, state), 1)
    for taken in (state, unlimited[0].state_dict()):
        assert loaders({"new": views[new]}, 10, taken, max_passes=2)
        if (old, new) in SHARING:
            with pytest.raises(ss.SettingsError, match=r"already taken from 'old'.*past max_passes=1"):
                loaders({"new": views[new]}, 10, taken, max_passes=1)
        else:
            assert loaders({"new": views[new]}, 10, taken, max_passes=1)


def test_views_that_were_compared_once_stay_disjoint_when_one_is_dropped(views):
    take(before := loaders({"low": views["low"]}, 20, max_passes=1), 4)
    with pytest.raises(ss.SettingsError, match="list 'low' again with no weight"):
        loaders({"high": views["high"]}, 20, before[0].state_dict(), max_passes=1)
    both = {name: views[name] for name in ("low", "high")}
    take(after := loaders(both, 20, before[0].state_dict(), weights={"high": 1}, max_passes=1), 4)
    assert len(take(loaders({"high": views["high"]}, 20, after[0].state_dict(), max_passes=1))) == 12
