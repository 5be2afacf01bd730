"""The settings of order 2, and the choice between the orders, through Dataset and Loader."""

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import ids_of, long_tailed, plain, write_samples
from tests.full import slow
from tests.golden.pins import FIRST

LENGTHS = long_tailed(401, longest=120)
LANGUAGES = np.random.default_rng(0).choice(["en", "de", "fr", "is"], 401, p=[0.7, 0.2, 0.09, 0.01])
pytestmark = pytest.mark.filterwarnings("ignore:Batches will fill")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    samples = (
        {"id": n, "tokens": np.arange(length), "label": n % 3, "lang": str(LANGUAGES[n])}
        for n, length in enumerate(LENGTHS)
    )
    return write_samples(tmp_path_factory.mktemp("data"), samples, index=["label", "lang"], block_size=3000)


def run(source, world_size, state=None, **options):
    """The state after three steps, and the batches of each rank, which must agree with `len` and `ids`."""
    states, ranks = [], []
    for rank in range(world_size):
        dataset = ss.Dataset(source, rank=rank, world_size=world_size, with_ids=True, **options)
        loader = ss.Loader(dataset)
        if state:
            loader.load_state_dict(state)
        planned = [dataset.ids(step) for step in range(loader.step, len(loader))]
        states.append(dataset.state_dict(step=min(len(loader), loader.step + 3)))
        ranks.append(list(loader))
        assert [batch["_id"].tolist() for batch in ranks[-1]] == planned
    return states[0], ranks


def samples_in(ranks):
    pairs = (
        zip(ids_of([one], "_source") if "_source" in one else [0] * len(one["_id"]), ids_of([one]), strict=True)
        for batches in ranks
        for one in batches
    )
    return sorted(pair for some in pairs for pair in some if pair[1] >= 0)


SETTINGS = [
    {"group_by": "lang", "batch_size": 8},
    {"group_by": "label", "batch_size": 8, "bucket": True, "step_lengths": "mixed"},
    {"group_by": "_source", "max_tokens": 400, "pad_to_multiple_of": 16},
    {"group_by": "lang", "max_tokens": 400, "batch_size": 10, "step_lengths": "alike"},
    {"batch_size": 8, "bucket": True, "step_lengths": "mixed", "pad_to_multiple_of": 16},
]
LAYOUTS = [
    {},
    pytest.param({"tail": "drop", "buffer_size": 40_000}, marks=slow),
    pytest.param({"tail": "uneven", "buffer_size": 40_000}, marks=slow),
    pytest.param({"virtual_ranks": 6, "buffer_size": 40_000}, marks=slow),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("settings", SETTINGS)
def test_each_sample_comes_once_in_pure_batches_also_across_an_elastic_resume(url, settings, layout):
    rest, held_out = ss.open(url).split(0.3)
    source, options = ss.mix([rest.truncate(50), held_out]), settings | layout
    every = sorted((part, one["id"]) for part, side in enumerate((rest, held_out)) for one in side)
    state, first = run(source, 3, **options)
    _, second = run(source, 2, state, **options)
    for ranks in (first, second):
        assert np.ptp(list(map(len, ranks))) <= (options.get("tail") == "uneven")
        for batch in (one for batches in ranks for one in batches):
            assert len(batch["id"]) <= options.get("batch_size", 400)
            assert batch["tokens"].numel() <= options.get("max_tokens", 8 * 128)
            assert batch["tokens"].shape[1] % options.get("pad_to_multiple_of", 1) == 0
            assert "group_by" not in options or len(set(plain(batch[options["group_by"]]))) == 1
    for seen in (samples_in(first), samples_in([*(batches[:3] for batches in first), *second])):
        if options.get("tail") == "drop":
            assert len(set(seen) & set(every)) == len(seen) > 0.85 * len(every)
        else:
            assert seen == every


def test_ranks_of_uneven_sizes_share_the_smallest_under_groups(url):
    with pytest.warns(UserWarning, match="one row limit"):
        _, ranks = run(url, 2, group_by="lang", batch_size=[8, 12])
    assert samples_in(ranks) == [(0, n) for n in range(401)]
    _, ranks = run(url, 2, batch_size=[4, 12], bucket=True, step_lengths="mixed", pad_to_multiple_of=8)
    assert samples_in(ranks) == [(0, n) for n in range(401)]
    assert [len(batches[0]["id"]) for batches in ranks] == [4, 12]


@pytest.mark.parametrize(
    ("options", "mixed"),
    [
        ({"max_tokens": 300}, True),
        ({"max_tokens": 300, "step_lengths": "alike"}, False),
        ({"batch_size": 4, "bucket": True}, False),
        ({"batch_size": 4, "bucket": True, "step_lengths": "mixed"}, True),
    ],
)
def test_step_lengths_decides_whether_ranks_hold_like_lengths(url, options, mixed):
    dataset = ss.Dataset(url, rank=0, world_size=4, **options)
    longest = np.array([[LENGTHS[dataset.ids(step, rank)].max() for rank in range(4)] for step in range(len(dataset))])
    ratio = np.median(longest.max(1) / longest.min(1))
    assert ratio > 2.5 if mixed else ratio < 1.3


def test_the_order_of_a_cursor_wins_over_the_default_for_all_later_epochs(url):
    def loader(**options):
        return ss.Loader(ss.Dataset(url, max_tokens=900, with_ids=True, **options))

    old, resumed = loader(order=1), loader()
    state, epochs = old.dataset.state_dict(step=2), [ids_of(old) for _ in range(3)]
    assert ids_of(loader()) == ids_of(loader(order=2)) != epochs[0]
    resumed.load_state_dict(state)
    rest = ids_of(resumed)
    assert rest == epochs[0][-len(rest) :]
    assert ids_of(resumed) == epochs[1]
    resumed.set_epoch(2)
    assert ids_of(resumed) == epochs[2]
    assert resumed.state_dict() == old.state_dict()
    for order, other in ((2, state), (1, loader().state_dict())):
        with pytest.raises(ss.CursorMismatchError, match=f"this Dataset has order={order}"):
            loader(order=order).load_state_dict(other)


@pytest.mark.parametrize("setting", [{"group_by": "lang"}, {"step_lengths": "alike"}, {"pad_to_multiple_of": 8}])
def test_a_setting_of_order_2_refuses_order_1_and_its_cursors(url, setting):
    state = ss.Dataset(url, max_tokens=400, order=1).state_dict(step=2)
    with pytest.raises(ss.CursorMismatchError, match="its order is 1"):
        ss.Dataset(url, max_tokens=400, **setting).load_state_dict(state)
    with pytest.raises(ss.SettingsError, match=f"{next(iter(setting))} needs order 2"):
        ss.Dataset(url, max_tokens=400, order=1, **setting)


@pytest.mark.filterwarnings("error")
def test_a_new_run_has_order_2_on_a_dataset_of_the_first_release():
    default, second = (ss.Dataset(FIRST / "tokens", max_tokens=900, order=order) for order in (None, 2))
    default.seek(3)
    assert default.state_dict() == second.state_dict(step=3)


@pytest.mark.parametrize("buffer_size", [None, pytest.param(30_000, marks=slow)])
@pytest.mark.parametrize("options", [{"batch_size": 4, "pack": 100}, {"max_tokens": 500}])
def test_a_mix_by_tokens_has_one_length_in_all_epochs_and_packs_exactly_its_size(url, options, buffer_size):
    source = ss.open(url)
    sides = source.where("label", "==", 0).truncate(60), source.balanced("lang")
    mixed = ss.mix(sides, weights=[3, 1], by="tokens", size=12_345)
    loader = ss.Loader(ss.Dataset(mixed, buffer_size=buffer_size, **options))
    steps = len(loader)
    for _ in range(4):
        assert len(loader) == steps
        tokens = [int(batch["tokens_lengths"].sum()) for batch in loader]
        assert len(tokens) == steps
        assert sum(tokens) == pytest.approx(12_345, rel=0 if "pack" in options else 0.05)


@pytest.mark.parametrize("more", [{}, {"buffer_size": 20_000}, {"bucket": True}, {"shuffle": False}])
def test_groups_with_a_dropped_tail_have_only_full_batches_also_across_an_elastic_resume(url, more):
    options = {"group_by": "lang", "tail": "drop", **more}
    state, first = run(url, 3, batch_size=8, **options)
    _, second = run(url, 2, state, batch_size=5, **options)
    for ranks, size in ((first, 8), (second, 5)):
        assert {(len(batch["id"]), len(set(batch["lang"]))) for batches in ranks for batch in batches} == {(size, 1)}
    assert list(map(len, first)) == [(np.unique(LANGUAGES, return_counts=True)[1] // 8).sum() // 3] * 3
    seen = samples_in([*(batches[:3] for batches in first), *second])
    assert len(set(seen)) == len(seen) > 401 - 4 * 5 - 5


def test_full_groups_drop_other_samples_in_each_epoch(url):
    loader = ss.Loader(ss.Dataset(url, batch_size=4, group_by="label", tail="drop", with_ids=True))
    epochs = [set(ids_of(loader)) for _ in range(3)]
    assert list(map(len, epochs)) == [396] * 3
    assert len(set.union(*epochs)) == 401


@pytest.mark.parametrize("options", [{"batch_size": 2, "bucket": True}, {"max_tokens": 100}])
def test_batching_by_length_is_refused_where_no_length_is_stored(tmp_path, options):
    url = write_samples(tmp_path, ({"left": np.arange(n)} for n in [4, 4]))
    write_samples(url, ({"left": np.arange(n)} for n in range(1, 9)), mode="append")
    with pytest.raises(ss.SettingsError, match="--length left"):
        list(ss.Dataset(url, **options))
