"""`Loader.set_weights`, checked on what the same loop then delivers."""

import tracemalloc

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import plain, write_tokens
from tests.full import cases, slow
from tests.internals.reading import watch_reshuffling
from tests.loading.test_recipes import SIZES, Tally, ranks_of, take, write_source
from tests.processes import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # These small buffers draw advice.
PACKED = {"pack": 50, "batch_size": 3}
KINDS = {
    "packed": PACKED,
    "whole": {"pack": 128, "batch_size": 2, "pack_whole": True},
    "fixed": {"batch_size": 4},
    "bucketed": {"batch_size": 6, "bucket": True},
    "budget": {"max_tokens": 300},
}
POOLED = ("bucketed", "budget")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    sources = {name: ss.open(write_source(tmp_path_factory.mktemp(name), name, range(n))) for name, n in SIZES.items()}

    def make(*phases, listed=SIZES, **options):
        phases = [ss.Phase(steps=steps, weights=weights) for steps, weights in phases]
        return ss.Recipe({name: sources[name] for name in listed}, phases, **options)

    return make


def advance(loops, steps):
    return [batches for _, *batches in zip(range(steps), *loops, strict=False)]


def names_in(steps):
    sources = {number for step in steps for batch in step for number in batch["_source"].flatten().tolist()}
    return {list(SIZES)[number] for number in sources - {-1}}


@slow
@pytest.mark.parametrize("seed", range(cases(6)))
@pytest.mark.parametrize("kind", KINDS)
def test_no_call_edit_or_layout_repeats_or_skips_anything(recipe, kind, seed):
    random = np.random.default_rng([seed, len(kind)])
    tally = Tally()
    state = None
    by = random.choice(["tokens", "samples"]).item()
    options = {"seed": seed, "buffer_size": [20_000, None][seed % 2], **KINDS[kind]}

    def weights():
        drawn = dict(zip(SIZES, random.choice([0, 1, 5], len(SIZES)).tolist(), strict=True))
        return drawn | {random.choice(["web", "code"]).item(): 2}

    for _ in range(3):
        if state is None or random.random() < 0.5:
            run = recipe((40, weights()), (600, weights()), by=by)
        world_size = int(random.integers(1, 4))
        layout = options | {"virtual_ranks": world_size * int(random.choice([1, 1, 2]))}
        loaders = ranks_of(run, world_size, state, **layout)
        loops = list(map(iter, loaders))
        length = len(loaders[0])
        for _ in range(4):
            tally.add(advance(loops, random.choice([0, 1, 2, 9])))
            step, consumed, wanted = loaders[0].step, loaders[0].consumed(), weights()
            (first,) = {loader.set_weights(wanted) for loader in loaders}
            assert first >= step if kind in POOLED else first == step
            assert (loaders[0].step, len(loaders[0])) == (step, length)
            assert kind == "packed" or loaders[0].consumed() == consumed
        tally.add(advance(loops, random.choice([0, 3, 20])))
        state = loaders[0].state_dict()
        assert all(loader.state_dict() == state for loader in loaders)
        again = ranks_of(run, world_size, state, **layout)[-1]
        assert again.state_dict() == state
        assert plain(advance([again], 20)) == plain(advance(loops[-1:], 20))

    # A last phase that is long enough to deliver what was left over.
    options |= {"max_tokens": 2000} if kind == "budget" else {"batch_size": 64}
    (loader,) = ranks_of(recipe((3000, None), by=by), 1, state, **options)
    end = loader.set_weights(dict.fromkeys(SIZES, 1)) + (5 if kind in POOLED else 60)
    (loader,) = ranks_of(recipe((end, dict.fromkeys(SIZES, 1)), by=by), 1, state, **options)
    tally.add(take([loader]))
    for name, given in loader.consumed().items():
        assert max(tally.times(name)) - min(tally.times(name)) <= 1
        assert given["tokens"] == tally.tokens(name)


@pytest.mark.parametrize("kind", ["packed", "fixed", "budget"])
def test_the_weights_hold_from_the_returned_step_to_the_end_of_the_phase(recipe, kind):
    (loader,) = ranks_of(recipe((150, {"web": 1}), (10, {"math": 1})), buffer_size=20_000, **KINDS[kind])
    steps = []
    for batch in loader:
        steps.append([batch])
        if loader.step == 5:
            first = loader.set_weights({"code": 1})
    assert 5 < first < 150 if kind == "budget" else first == 5
    assert len(steps) == len(loader) == 160
    assert list(map(names_in, [steps[:first], steps[first:150], steps[150:]])) == [{"web"}, {"code"}, {"math"}]
    assert loader.set_weights({"web": 1}) == 160 and not list(loader)


def test_a_restart_keeps_the_weights_unless_those_of_their_phase_are_edited(recipe):
    (loader,) = ranks_of(recipe((50, {"web": 1})), **PACKED)
    take([loader], 5)
    loader.set_weights({"code": 1})
    state = loader.state_dict()
    longer = recipe((50, {"web": 1}), (10, {"math": 1}))
    assert plain(take(ranks_of(longer, 1, state, **PACKED), 45)) == plain(take([loader]))
    assert names_in(take(ranks_of(longer, 3, state, **PACKED), 45)) == {"code"}
    assert names_in(take(ranks_of(recipe((50, {"math": 1})), 1, state, **PACKED))) == {"math"}
    assert names_in(take(ranks_of(recipe((50, {"web": 1}), listed=["web"]), 1, state, **PACKED))) == {"web"}


def test_a_rare_source_gets_its_share_with_a_call_at_every_step(recipe):
    (loader,) = ranks_of(recipe((100, None), by="samples"), batch_size=4)
    loader.set_weights({"web": 19, "code": 1})
    for _ in loader:
        loader.set_weights({"web": 19, "code": 1})
    assert abs(loader.consumed()["code"]["samples"] - 20) <= 4


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"wbe": 1}, "'wbe', which is no source"),
        ({"web": 0}, "All weights are 0"),
        ({}, "All weights are 0"),
        ({"web": float("nan")}, "finite"),
        ([1, 2, 3, 4], "dict by name"),
        ({"math": 1}, "'math' would exceed max_passes=1"),
    ],
)
def test_wrong_weights_are_refused_and_change_nothing(recipe, weights, message):
    loader, untouched = (ranks_of(recipe((60, {"web": 1}), max_passes=1), **PACKED)[0] for _ in range(2))
    loop = iter(loader)
    steps = advance([loop], 3)
    state = loader.state_dict()
    with pytest.raises(ss.SettingsError, match=message):
        loader.set_weights(weights)
    assert loader.state_dict() == state
    assert plain(steps + advance([loop], 60)) == plain(advance([untouched], 60))


def test_an_epoch_refuses_weights(recipe):
    with pytest.raises(ss.SettingsError, match="for a Recipe"):
        ss.Loader(ss.Dataset(recipe((1, None)).sources["web"], batch_size=4)).set_weights({"web": 1})


def unchanged(batch):
    return batch


def steered(loader, every):
    random = np.random.default_rng(0)
    names = list(loader.consumed())
    for batch in loader:
        yield batch
        if every and loader.step % every == 0:
            loader.set_weights({name: random.uniform(0.2, 1) for name in names})


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu"},
        pytest.param({"num_workers": 2}, marks=slow),
        pytest.param({"num_workers": 2, "collate_fn": unchanged}, marks=slow),
        pytest.param({"num_workers": 2, "collate_fn": unchanged, "persistent_workers": True}, marks=slow),
    ],
)
def test_batches_that_were_made_ahead_are_dropped(recipe, readers, options):
    dataset = ss.Dataset(recipe((20, None)), with_ids=True, virtual_ranks=2, **PACKED)
    on_threads, ahead = ss.Loader(dataset, num_workers=0), ss.Loader(dataset, **options)
    assert plain(list(steered(ahead, 7))) == plain(list(steered(on_threads, 7)))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(20, 300, 16_000)
    return {name: write_tokens(tmp_path_factory.mktemp(name), lengths, block_size=16_000) for name in "ab"}


@pytest.mark.parametrize(
    ("options", "workers", "most"),
    [
        ({}, 0, 1.1),
        pytest.param({}, 1, 1.1, marks=slow),
        pytest.param({"world_size": 4, "rank": 2, "buffer_size": 400_000}, 0, 2, marks=slow),
        pytest.param({"max_tokens": 1024, "pack": None, "batch_size": None}, 0, 1.5, marks=slow),
    ],
)
def test_samples_in_memory_are_not_fetched_again(large, readers, options, workers, most):
    def fetched(every):
        dataset = ss.Dataset(ss.Recipe(large, [ss.Phase(steps=800)]), **{"pack": 256, "batch_size": 4} | options)
        loader = ss.Loader(dataset, num_workers=workers)
        assert sum(1 for _ in steered(loader, every)) == 800
        return loader.metrics()["bytes_fetched"]

    assert fetched(100) < most * fetched(0)


@pytest.mark.parametrize("world_size", [1, pytest.param(4, marks=slow)])
def test_a_call_every_hundred_steps_mixes_about_as_many_blocks_as_none(large, world_size):
    def parts_in_last_steps(every):
        recipe = ss.Recipe(large, [ss.Phase(steps=2000)])
        options = {"batch_size": 8, "buffer_size": 1 << 21, "with_ids": True, "world_size": world_size, "rank": 0}
        steps = advance([steered(ss.Loader(ss.Dataset(recipe, **options), num_workers=0), every)], 300)[200:]
        return len({part for (batch,) in steps for part in (batch["_id"] // 50 * 2 + batch["_source"]).tolist()})

    assert parts_in_last_steps(100) > 0.85 * parts_in_last_steps(0)


@slow
def test_the_samples_that_are_kept_take_no_more_memory_than_a_run_without_calls(large):
    def peak(every):
        sources = {"a": ss.open(large["a"]).where("label", "<", 7), "b": large["b"]}
        recipe = ss.Recipe(sources, [ss.Phase(steps=300)])
        loader = ss.Loader(ss.Dataset(recipe, pack=1024, batch_size=16, buffer_size=1 << 20), num_workers=0)
        tracemalloc.start()
        most = max(tracemalloc.get_traced_memory()[0] for _ in steered(loader, every))
        tracemalloc.stop()
        return most

    assert peak(20) < 1.25 * peak(0)


@slow
def test_a_thousand_calls_leave_a_small_cursor(recipe):
    run = recipe((1020, None), listed=["web", "code"])
    (loader,) = ranks_of(run, **PACKED)
    loop = steered(loader, 1)
    sizes = [len(loader.state_dict()["cursor"]) for _ in zip(range(1001), loop, strict=False)]
    assert max(sizes) < 4096
    (resumed,) = ranks_of(run, 1, loader.state_dict(), **PACKED)
    assert plain(list(resumed)) == plain(list(loader))


@slow
@pytest.mark.parametrize("kind", ["packed", "whole", "fixed"])
def test_a_loader_goes_back_to_the_cursors_of_other_calls(recipe, kind):
    run = recipe((200, None))
    (loader,) = ranks_of(run, **KINDS[kind])
    start = loader.state_dict()
    saved = []
    for every in (3, 4):
        loader.load_state_dict(start)
        loop = steered(loader, every)
        saved += [loader.state_dict() for _ in range(3) if advance([loop], 5)]
        loop.close()
    for state in [*saved[::2], *saved[::-1]]:
        loader.load_state_dict(state)
        assert plain(advance([loader], 10)) == plain(advance(ranks_of(run, 1, state, **KINDS[kind]), 10))


@slow
def test_later_calls_do_not_shuffle_the_first_round_again(tmp_path, monkeypatch):
    sources = {name: write_tokens(tmp_path / name, np.arange(400_000) % 9 + 1) for name in "ab"}
    loader = ss.Loader(ss.Dataset(ss.Recipe(sources, [ss.Phase(steps=20_000)]), pack=64, batch_size=4), num_workers=0)
    loop = steered(loader, 5)
    reshuffled = watch_reshuffling(monkeypatch)
    advance([loop], 10)
    after_first_call = sum(reshuffled)
    advance([loop], 50)
    assert after_first_call > 100_000
    assert sum(reshuffled) < 1.25 * after_first_call


def on_two_ranks(urls):
    recipe = ss.Recipe(urls, [ss.Phase(steps=40)], by="samples")
    loader = ss.Loader(ss.Dataset(recipe, batch_size=4, with_ids=True))
    seen = []
    for batch in steered(loader, 7):
        ss.distributed.check_agreement(loader)
        seen += zip(batch["_source"].tolist(), batch["_id"].tolist(), strict=True)
        if loader.step == 30:
            break
    loader.set_weights({"a": 1, "b": 1 + loader.dataset.rank})
    with pytest.raises(ss.SettingsError, match="difference in weights on rank 1"):
        ss.distributed.check_agreement(loader)
    return seen


@slow
def test_two_ranks_share_the_samples_and_notice_other_weights(large):
    first, second = run_on_ranks(on_two_ranks, 2, large)
    assert len({*first, *second}) == 30 * 2 * 4
