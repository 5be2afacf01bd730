"""A cursor loads into a narrower view, and the rest is exactly what is unseen and still wanted."""

import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.full import cases, slow
from tests.golden.pins import command
from tests.loading.test_recipes import SIZES, Tally, ranks_of, take, write_source

KINDS = {
    "fixed": lambda rng: {"batch_size": rng.choice([4, 9])},
    "bucketed": lambda rng: {"batch_size": rng.choice([4, 9]), "bucket": True},
    "budget": lambda rng: {"max_tokens": rng.choice([200, 400])},
    "groups": lambda rng: {"batch_size": 6, "group_by": "label"},
    "packed": lambda rng: {"pack": 50, "batch_size": rng.choice([2, 3])},
    "whole": lambda rng: {"pack": 128, "batch_size": rng.choice([1, 2]), "pack_whole": True},
}
COUNT = SIZES["code"]
LARGE = 6000


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("narrowing") / "code", "code", range(COUNT))


class Narrowing:
    """A view that loses samples, by one more filter each time or by one `exclude` of all so far."""

    def __init__(self, url, stacked):
        self.source = self.view = ss.open(url)
        self.kept = np.arange(COUNT)
        self.stacked = stacked

    def remove(self, ids):
        gone = np.isin(self.kept, ids)
        self.kept = self.kept[~gone]
        self.view = self.view.exclude(gone) if self.stacked else self.source.exclude(set(range(COUNT)) - {*self.kept})


def changes(rng, kind, url, make, tally):
    """Takes steps between drawn changes. Gives the last loaders, the wanted ids, and the others' tokens by then."""
    narrowing, frozen, state = Narrowing(url, rng.random() < 0.5), {}, None
    options = {"seed": rng.randrange(9), "buffer_size": rng.choice([None, 20_000])}
    for _ in range(5):
        loaders = ranks_of(make(narrowing.view), rng.choice([1, 2, 3]), state, **options, **KINDS[kind](rng))
        tally.add(take(loaders, min(rng.randrange(4), max(0, len(loaders[0]) - loaders[0].step - 1))))
        state = loaders[0].state_dict()
        if rng.random() < 0.8:
            ids = rng.sample(narrowing.kept.tolist(), rng.choice([1, 10, 40]))
            narrowing.remove(ids)
            frozen |= dict(zip(ids, tally.of("code", ids), strict=True))
    return lambda: ranks_of(make(narrowing.view), 2, state, **options, **KINDS[kind](rng)), narrowing.kept, frozen


@pytest.mark.parametrize("seed", range(cases(16)))
@pytest.mark.parametrize("kind", KINDS)
def test_the_rest_of_an_epoch_is_what_is_unseen_and_still_wanted(url, kind, seed):
    tally = Tally()
    resumed, kept, frozen = changes(random.Random(f"{kind} {seed}"), kind, url, lambda view: view, tally)
    loaders = resumed()
    first, length = loaders[0].step, len(loaders[0])
    steps = list(zip(*map(list, loaders), strict=True))
    tally.add(steps)
    assert len(steps) == length - first
    assert tally.times("code", kept) == {1}
    assert tally.of("code", frozen) == list(frozen.values())
    if kind in ("fixed", "bucketed", "packed"):
        assert len({len(batch["tokens"]) for step in steps[:-2] for batch in step}) <= 1
    if kind == "packed":
        assert sum(int((batch["tokens"] == 0).sum()) for step in steps for batch in step if "_filler" not in batch) < 50
    tally.add(zip(*map(list, loaders), strict=True))
    assert tally.times("code", kept) == {2}
    assert tally.of("code", frozen) == list(frozen.values())


@pytest.mark.parametrize("seed", range(cases(16)))
@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_goes_on_with_what_is_unseen_and_still_wanted(url, kind, seed):
    def make(view):
        return ss.Recipe({"code": view}, [ss.Phase(steps=16), ss.Phase(steps=110)])

    tally = Tally()
    resumed, kept, frozen = changes(random.Random(f"{kind} {seed}"), kind, url, make, tally)
    loaders = resumed()
    for step in take(loaders):
        tally.add([step])
        if kind in ("fixed", "packed", "whole") and max(times := tally.times("code", kept[::7])) > 1:
            assert min(times) >= max(times) - 2
    times = tally.times("code", kept)
    assert max(times) - min(times) <= 1 <= min(times)
    assert tally.of("code", frozen) == list(frozen.values())
    consumed = loaders[0].consumed()["code"]
    assert min(times) <= consumed["passes"] <= max(times)
    if kind in ("packed", "whole"):
        assert consumed["tokens"] == tally.tokens("code")
    else:
        assert consumed["samples"] == tally.samples("code")


def test_nothing_repeats_under_one_pass_and_the_limit_counts_what_was_given(url):
    def loader(view, steps, state=None):
        return ranks_of(ss.Recipe({"code": view}, [ss.Phase(steps=steps)], max_passes=1), 1, state, batch_size=5)[0]

    source = ss.open(url)
    before = loader(source, 60)
    seen = [number for (batch,) in take([before], 20) for number in batch["_id"].tolist()]
    unseen = sorted(set(range(COUNT)) - set(seen))
    view = source.exclude(seen[:50] + unseen[:10])
    after = loader(view, 58, before.state_dict())
    assert after.consumed()["code"]["samples"] == 100
    assert sorted(number for batch in after for number in batch["_id"].tolist()) == unseen[10:]
    for state, steps in ((before.state_dict(), 59), (None, 58)):
        with pytest.raises(ss.SettingsError, match="max_passes=1"):
            len(loader(view, steps, state))


@pytest.mark.parametrize("kind", ["fixed", "budget", "packed"])
def test_samples_may_be_appended_before_and_after_a_narrowing(tmp_path, kind):
    tally, state, removed, frozen = Tally(), None, [], []
    for number, (low, high) in enumerate([(0, 150), (150, 200), (200, 250), (250, 300)]):
        url = write_source(tmp_path / "code", "code", range(low, high), **({"mode": "append"} if low else {}))
        new = list(range(number, low, 11))
        removed += new
        frozen += tally.of("code", new)
        recipe = ss.Recipe({"code": ss.open(url).exclude(removed)}, [ss.Phase(steps=150)])
        loaders = ranks_of(recipe, 1, state, **KINDS[kind](random.Random(0)))
        tally.add(take(loaders, 3 if high < 300 else None))
        state = loaders[0].state_dict()
    assert tally.of("code", removed) == frozen
    assert min(tally.times("code", sorted(set(range(300)) - set(removed)))) >= 1


@pytest.mark.parametrize("recipe", [False, True])
def test_a_growing_set_of_solved_prompts_is_dropped_over_several_epochs(url, recipe):
    source, solved, state, counts = ss.open(url), set(), None, Counter()
    for _ in range(25):
        view = source.exclude(solved)
        (loader,) = ranks_of(
            ss.Recipe({"code": view}, [ss.Phase(steps=999)]) if recipe else view, 1, state, batch_size=8
        )
        ids = [number for (batch,) in take([loader], 4) for number in batch["_id"].tolist()]
        assert solved.isdisjoint(ids)
        counts.update(ids)
        solved.update(ids[:4])
        state = loader.state_dict()
        assert len(state["cursor"]) < 2000
    times = {counts[number] for number in set(range(COUNT)) - solved}
    assert max(times) - min(times) <= 1 < min(times)


@pytest.mark.parametrize("recipe", [False, True])
def test_a_view_that_is_not_narrower_is_refused_with_the_way_that_works(url, recipe):
    def loader(view, state=None):
        return ranks_of(ss.Recipe({"code": view}, [ss.Phase(steps=9)]) if recipe else view, 1, state, batch_size=4)[0]

    source = ss.open(url)
    state = loader(source.exclude([1, 2]), loader(source).dataset.state_dict(step=2)).state_dict()
    for view in (source, source.exclude([1]), source.exclude([1, 3])):
        with pytest.raises(ss.CursorMismatchError, match=r"another view.*exclude\(first\).exclude\(second\)"):
            loader(view, state)


@slow
@pytest.mark.parametrize("way", ["reader", "workers", "stock"])
def test_every_way_to_read_goes_on_alike(url, way, readers):
    def dataset(view):
        return ss.Dataset(view, pack=50, batch_size=3, transform=dict if way == "workers" else None)

    source = ss.open(url)
    state = dataset(source).state_dict(step=5)
    view = source.where("label", "<", 2).exclude([3, 4])
    (plain,) = ranks_of(view, 1, state, pack=50, batch_size=3)
    if way == "stock":
        (own := dataset(view)).load_state_dict(state)
        loader = torch.utils.data.DataLoader(own, batch_size=None, num_workers=1)
    else:
        loader = ss.Loader(dataset(view), num_workers=1)
        loader.load_state_dict(state)
    assert [batch["tokens"].tolist() for batch in loader] == [batch["tokens"].tolist() for batch in plain]


def test_a_view_of_hundreds_of_filters_reaches_another_process(url):
    view = ss.open(url)
    for _ in range(280):
        view = view.exclude([0])
    assert pickle.loads(pickle.dumps(view))[0]["tokens"].tolist() == ss.open(url)[280]["tokens"].tolist()


def test_the_commands_explain_a_narrowed_cursor_from_the_url(url):
    source = ss.open(url)
    (before,) = ranks_of(source, batch_size=4)
    seen = take([before], 3)[0][0]["_id"].tolist()
    gone = before.dataset.ids(9, 0)[0]
    (after,) = ranks_of(source.exclude([seen[0], gone]), 1, before.state_dict(), batch_size=4)
    cursor = after.dataset.state_dict(step=5)["cursor"]
    assert json.loads(command("cursor", cursor, url, "--json"))["steps"] == len(after)
    for number, was_seen in ((seen[0], True), (gone, False), (after.dataset.ids(4, 0)[0], True)):
        assert json.loads(command("find", url, "--id", number, "--cursor", cursor, "--json"))["seen"] == was_seen


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_ends_at_once_if_nothing_unseen_is_wanted(url, kind):
    options, source, tally = KINDS[kind](random.Random(0)), ss.open(url), Tally()
    before = ranks_of(source, 2, **options)
    tally.add(take(before, 4))
    finished = [number for number, counts in enumerate(tally.of("code")) if all(counts)]
    (after,) = ranks_of(source.subset(finished), 1, before[0].state_dict(), **options)
    assert (after.epoch, after.step) == (1, 0)
    tally.add((batch,) for batch in after)
    assert tally.times("code", finished) == {2}


@pytest.mark.parametrize("kind", ["fixed", "budget", "packed", "whole"])
def test_one_of_two_sources_is_narrowed_among_new_weights_and_inside_a_step(url, tmp_path, kind):
    web = ss.open(write_source(tmp_path / "web", "web", range(SIZES["web"])))
    options = KINDS[kind](random.Random(0)) | {"virtual_ranks": 2}
    narrowing, tally, state, frozen = Narrowing(url, stacked=True), Tally(), None, {}
    for number in range(4):
        recipe = ss.Recipe({"web": web, "code": narrowing.view}, [ss.Phase(steps=12), ss.Phase(steps=30)])
        loaders = ranks_of(recipe, 1, state, **options)
        tally.add(take(loaders, 2))
        loaders[0].set_weights({"web": 1 + number, "code": 2})
        tally.add(take(loaders, 3))
        state = loaders[0].state_dict()
        ids = narrowing.kept[number::9].tolist()
        narrowing.remove(ids)
        frozen |= dict(zip(ids, tally.of("code", ids), strict=True))
    recipe = ss.Recipe({"web": web, "code": narrowing.view}, [ss.Phase(steps=12), ss.Phase(steps=30)])
    tally.add(take(ranks_of(recipe, 1, state, **options)))
    assert tally.of("code", frozen) == list(frozen.values())
    for times in (tally.times("code", narrowing.kept), tally.times("web")):
        assert max(times) - min(times) <= 1


def test_a_mix_and_a_run_on_many_ranks_are_narrowed_too(url, tmp_path):
    web = ss.open(write_source(tmp_path / "web", "web", range(SIZES["web"])))
    view, state, seen = ss.mix([ss.open(url), web]), None, Counter()
    for number, world_size in enumerate((140, 130, 3)):
        view = view.where("label", "<", 2) if number == 2 else view
        dataset = ss.Dataset(view, max_tokens=120, shuffle=False, rank=0, world_size=world_size)
        if state:
            dataset.load_state_dict(state)
        for step in range(number, len(dataset) if number == 2 else number + 1):
            seen.update(one for rank in range(world_size) for one in dataset.ids(step, rank, with_source=True))
        state = dataset.state_dict(step=number + 1)
    wanted = {(part, n) for part, name in enumerate(("code", "web")) for n in range(SIZES[name]) if n % 3 < 2}
    assert {seen[one] for one in wanted} == {1}


def loader_on(view, recipe, state=None, **options):
    data = ss.Recipe({"code": view}, [ss.Phase(steps=9999)]) if recipe else view
    return ranks_of(data, 1, state, **{"batch_size": 8} | options)[0]


def next_ids(loader, steps):
    return [number for (batch,) in take([loader], steps) for number in batch["_id"].tolist()]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    url = str(tmp_path_factory.mktemp("narrowing") / "large")
    with ss.Writer(url, index=["label"]) as writer:
        for number in range(LARGE):
            writer.write({"tokens": np.array([number]), "label": number % 3})
    return url


FOLLOWED_BY = {
    "nothing": lambda view: view,
    "other views": lambda view: view.where("label", "<", 2).split(0.1)[0].truncate(5),
}


@slow
@pytest.mark.parametrize("recipe", [False, True])
@pytest.mark.parametrize("then", FOLLOWED_BY)
@pytest.mark.parametrize(("count", "arranged"), [(60, sorted), (1500, list)])
def test_the_list_that_a_run_began_with_may_grow(large, recipe, then, count, arranged):
    source, ids = ss.open(large), random.Random(0).sample(range(LARGE), 2000)
    state, seen = None, []
    for end in (count, count + 1, count + 300):
        view = FOLLOWED_BY[then](source.exclude(arranged(ids[:end] + ids[:3])))
        loader = loader_on(view, recipe, state, batch_size=50)
        seen += next_ids(loader, 2)
        state = loader.state_dict()
        if end == count:
            assert len(loader_on(view, recipe, state, batch_size=50).state_dict()["cursor"]) < 400
    wanted = {int(one["tokens"][0]) for one in view} - set(seen[:200])
    rest = seen[200:] + next_ids(loader_on(view, recipe, state, batch_size=50), -(-len(wanted) // 50) - 2)
    assert set(rest) >= wanted
    assert set(rest[: len(wanted) // 50 * 50]) <= wanted
    assert set(rest).isdisjoint(ids[: count + 300])


@pytest.mark.parametrize("recipe", [False, True])
def test_a_subset_may_shrink(url, recipe):
    before = loader_on(ss.open(url).subset(range(0, 200, 2)), recipe)
    wanted = set(range(0, 200, 4)) - set(next_ids(before, 3))
    after = loader_on(ss.open(url).subset(range(0, 200, 4)), recipe, before.state_dict(), batch_size=1)
    assert sorted(next_ids(after, len(wanted))) == sorted(wanted)


@pytest.mark.parametrize("recipe", [False, True])
def test_a_long_list_that_grew_in_its_middle_is_refused_with_two_ways_that_work(large, recipe):
    source, first = ss.open(large), set(random.Random(0).sample(range(1, LARGE), 1500))
    before = loader_on(source.exclude(first), recipe)
    next_ids(before, 2)
    with pytest.raises(ss.CursorMismatchError, match=r"exclude\(first\).exclude\(second\).*\[\*first, \*second\]"):
        loader_on(source.exclude(sorted({0, *first})), recipe, before.state_dict())
    stacked = loader_on(source.exclude(first).exclude([0]), recipe, before.state_dict())
    appended = loader_on(source.exclude([*first, 0]), recipe, before.state_dict())
    assert next_ids(stacked, 5) == next_ids(appended, 5)


def test_a_long_file_of_ids_may_grow_at_its_end(large, tmp_path):
    def loader(ids, state=None):
        (tmp_path / "bad.txt").write_text("\n".join(map(str, ids)))
        sources = {"code": {"url": large, "where": "label < 2", "exclude": "bad.txt"}}
        (tmp_path / "recipe.yaml").write_text(json.dumps({"sources": sources, "phases": [{"steps": 99}]}))
        return ranks_of(ss.Recipe.load(str(tmp_path / "recipe.yaml")), 1, state, batch_size=50)[0]

    ids = random.Random(0).sample(range(LARGE), 2500)
    before = loader(ids[:1500])
    wanted = {number for number in range(LARGE) if number % 3 < 2} - {*ids, *next_ids(before, 2)}
    rest = next_ids(loader(ids, before.state_dict()), len(wanted) // 50)
    assert len(wanted.intersection(rest)) == len(rest)


@pytest.mark.parametrize(("kind", "weights"), [("fixed", [3, 1]), ("budget", [3, 1]), ("packed", None)])
def test_the_sources_of_a_mix_are_narrowed_one_by_one(url, tmp_path, kind, weights):
    code, web = ss.open(url), ss.open(write_source(tmp_path / "web", "web", range(SIZES["web"])))
    options, whole, tally, state = KINDS[kind](random.Random(0)), Tally(), Tally(), None
    mixes = [
        ss.mix(sources, weights)
        for sources in (
            [code, web.exclude([7])],
            [code.where("label", "<", 2), web.exclude([7])],
            [code.where("label", "<", 2), web.exclude([0, 7, 9])],
        )
    ]
    whole.add(take(ranks_of(mixes[0], 2, **options)))
    wanted = {"code": [n for n in range(COUNT) if n % 3 < 2], "web": sorted(set(range(SIZES["web"])) - {0, 7, 9})}
    for mix, world_size, steps in zip(mixes, (2, 3, 1), (2, 2, None), strict=True):
        loaders = ranks_of(mix, world_size, state, **options)
        tally.add(take(loaders, steps))
        state = loaders[0].state_dict()
        if mix is mixes[0]:
            frozen = tally.of("code", range(2, COUNT, 3))
    assert tally.of("code", range(2, COUNT, 3)) == frozen
    for name, ids in wanted.items():
        assert tally.of(name, ids) == whole.of(name, ids)
    (fresh,) = ranks_of(mixes[2], **options)
    fresh.set_epoch(1)
    assert [batch["tokens"].tolist() for batch in loaders[0]] == [batch["tokens"].tolist() for batch in fresh]


def test_a_mix_with_other_weights_is_refused(url, large):
    sources = [ss.open(url), ss.open(large)]
    state = loader_on(ss.mix(sources, [1, 1]), False).dataset.state_dict(step=2)
    with pytest.raises(ss.CursorMismatchError, match="on top of the whole"):
        loader_on(ss.mix([sources[0].exclude([1]), sources[1]], [1, 2]), False, state)


@pytest.mark.parametrize("recipe", [False, True])
def test_a_refusal_blames_only_a_field_that_the_view_reads_and_that_was_replaced_since(tmp_path, recipe):
    def refusal(view, state):
        with pytest.raises(ss.CursorMismatchError, match="another view") as caught:
            loader_on(view, recipe, state)
        return str(caught.value)

    url = write_source(tmp_path / "code", "code", range(60))
    x = np.arange(60)
    ss.add_fields(url, {"x": x}, index=["x"])
    before = loader_on(ss.open(url).where("x", "<", 30), recipe).dataset.state_dict(step=1)
    by_label = loader_on(ss.open(url).where("label", "<", 1), recipe).dataset.state_dict(step=1)
    ss.add_fields(url, {"x": 60 - x}, replace=True)
    after = loader_on(ss.open(url).where("x", "<", 30), recipe).dataset.state_dict(step=1)
    assert "replaced since" in refusal(ss.open(url).where("x", "<", 30), before)
    assert "replaced" not in refusal(ss.open(url).where("x", "<", 40), after)
    assert "replaced" not in refusal(ss.open(url).where("label", "<", 2), by_label)


def test_the_command_shows_narrowings_appends_and_weights(url, tmp_path):
    state = loader_on(ss.open(url), False).dataset.state_dict(step=3)
    cursor = loader_on(ss.open(url).exclude([1]), False, state).dataset.state_dict(step=5)["cursor"]
    assert "narrowed  at steps 3\n" in command("cursor", cursor, url)

    def loader(code, state=None):
        return ranks_of(ss.Recipe({"code": code, "web": ss.open(web)}, [ss.Phase(steps=99)]), 1, state, batch_size=4)[0]

    web = write_source(tmp_path / "web", "web", range(100))
    before = loader(ss.open(url))
    take([before], 3)
    write_source(web, "web", range(100, 120), mode="append")
    after = loader(ss.open(url).exclude([1]), before.state_dict())
    after.set_weights({"code": 1, "web": 3})
    shown = command("cursor", after.state_dict()["cursor"])
    assert "weights    code 25.0%, web 75.0%, from set_weights" in shown
    assert f"narrowed   code to {COUNT - 1} samples" in shown
    assert "appended   20 samples to web" in shown


@pytest.mark.parametrize("recipe", [False, True])
def test_the_first_list_may_grow_along_with_an_append(tmp_path, recipe):
    url = write_source(tmp_path / "code", "code", range(100))
    before = loader_on(ss.open(url).exclude([5, 1]), recipe)
    seen = next_ids(before, 2)
    write_source(url, "code", range(100, 130), mode="append")
    removed = [5, 1, 110, *range(20, 40)]
    wanted = set(range(130 if recipe else 100)) - {*seen, *removed}
    after = loader_on(ss.open(url).exclude(removed), recipe, before.state_dict(), batch_size=1)
    assert sorted(next_ids(after, len(wanted))) == sorted(wanted)


@slow
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("recipe", [False, True])
def test_solved_prompts_are_dropped_200_times_on_changing_ranks(url, recipe, stacked):
    rng, narrowing, state, counts = random.Random(0), Narrowing(url, stacked), None, Counter()
    for _ in range(200):
        data = ss.Recipe({"code": narrowing.view}, [ss.Phase(steps=200)]) if recipe else narrowing.view
        world_size = rng.choice([1, 2, 4])
        loaders = ranks_of(data, world_size, state, batch_size=8 // world_size)
        step = loaders[0].step
        ids = [one for rank in range(world_size) for one in loaders[0].dataset.ids(step, rank) if one >= 0]
        assert len(ids) == 8 or step >= len(loaders[0]) - 2
        assert set(ids) <= set(narrowing.kept)
        counts.update(ids)
        state = loaders[0].dataset.state_dict(step=step + 1)
        assert len(state["cursor"]) < 8000
        narrowing.remove(ids[:1])
    times = {counts[number] for number in narrowing.kept.tolist()}
    assert max(times) - min(times) <= 1 < min(times)
