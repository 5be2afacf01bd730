"""Choosing samples by position and by value, and saving what a view has found."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.cli.running import run
from tests.datasets import ids_of, long_tailed, plain, write_samples, write_tokens
from tests.full import slow
from tests.internals.reading import forbid_index_columns, shrink, watch_measuring

LENGTHS, LABELS = long_tailed(40_000, longest=50), np.random.default_rng(0).integers(0, 200, 40_000)


@pytest.fixture
def url(tmp_path):
    return write_tokens(tmp_path, LENGTHS[:600], LABELS[:600], block_size=2000, shard_size=20_000)


def ids_in(source):
    return [sample["id"] for sample in source.select("id")]


def marked(folder, marks):
    """The view of the marked samples, in a dataset whose samples have their ids as their lengths."""
    with ss.Writer(folder, length="id", index="mark") as writer:
        writer.write_table(pa.table({"id": np.arange(len(marks)), "mark": marks}))
    return ss.open(folder).where("mark", "==", True)


@pytest.mark.parametrize("share", [0.001, 0.5, 1])
@pytest.mark.parametrize("samples", [1, 1024, 1025, 600_001])
def test_a_filter_of_any_size_and_density_has_its_samples_at_their_positions(tmp_path, samples, share):
    random = np.random.default_rng(samples)
    marks = random.random(samples) < share
    marks[samples // 2] = True  # An empty view is refused.
    ids, view = np.flatnonzero(marks), marked(tmp_path, marks)
    places = random.integers(0, len(ids), 50)
    assert np.array_equal(view.lengths, ids)
    assert np.array_equal(ss.open(tmp_path).exclude(np.flatnonzero(~marks)).lengths, ids)
    assert [sample["id"] for sample in view.take(places)] == ids[places].tolist()
    assert np.array_equal(np.sort(ids_of(ss.Dataset(view, batch_size=4096), "id")), ids)


def test_subset_and_exclude_count_positions_in_their_source(url):
    source = ss.open(url).where("label", "<", 100)
    every, mask = ids_in(source), np.arange(len(source)) % 3 == 0
    assert ids_in(source.subset(mask)) == ids_in(source.subset(mask.tolist())) == every[::3]
    assert ids_in(source.subset([5, 1, 5])) == [every[1], every[5]]
    assert ids_in(source.exclude({0, 2})) == [every[1], *every[3:]]
    assert ids_in(source.exclude([])) == every
    assert ids_in(ss.mix([source, source]).subset([0, len(every) + 1])) == every[:2]
    for wrong, message in [([len(every)], "position"), ([-1], "position -1"), ([True], "mask of 1"), ([], "empty")]:
        with pytest.raises(ss.SettingsError, match=message):
            source.subset(wrong)


def test_a_blocklist_finishes_its_epoch_after_an_append(url):
    def loader():
        return ss.Loader(ss.Dataset(ss.open(url).exclude([3, 599]), batch_size=50, order=2))

    before = loader()
    before.seek(4)
    state, expected = before.state_dict(), plain(list(before))
    write_tokens(url, [1] * 10, first_id=600, mode="append")
    after = loader()
    after.load_state_dict(state)
    assert plain(list(after)) == expected
    assert sorted(ids_of(after, "id")) == [n for n in range(610) if n not in (3, 599)]


@pytest.mark.parametrize("kind", [int, str, float])
def test_a_split_by_a_field_keeps_each_value_on_one_side_in_every_dataset(tmp_path, kind):
    sides = []
    for name, values in (("few", range(200)), ("more", range(70_000, -1, -25))):
        samples = ({"speaker": kind(value)} for value in values for _ in range(2))
        source = ss.open(write_samples(tmp_path / name, samples, index=["speaker"], shard_size=9000, block_size=900))
        rest, held_out = ({one["speaker"] for one in side} for side in source.split(0.3, by="speaker"))
        assert not rest & held_out
        assert len(held_out) / len(values) == pytest.approx(0.3, abs=0.08)
        sides.append((rest, held_out))
    assert not (sides[0][0] & sides[1][1]) | (sides[0][1] & sides[1][0])
    with pytest.raises(ss.SettingsError, match="'spaeker' is not in the index"):
        source.split(0.3, by="spaeker")


def filtered(url, **options):
    source = ss.open(f"counted://{url}").where("label", "<", 150).split(0.1, by="label")[0]
    return ss.Dataset(source, rank=1, world_size=40, buffer_size=20_000, **options)


@slow
@pytest.mark.filterwarnings("ignore:Batches will fill")
@pytest.mark.parametrize("options", [{"batch_size": 4}, {"batch_size": 2, "pack": 64}, {"max_tokens": 400}])
def test_a_saved_plan_gives_the_same_run_without_a_pass_over_the_index(tmp_path, monkeypatch, options):
    url = write_tokens(tmp_path, LENGTHS, LABELS, block_size=4000, shard_size=200_000)
    steps = len(before := filtered(url, **options))
    local = ss.Dataset(ss.open(url).where("label", "<", 150).split(0.1, by="label")[0], **options)
    assert local.save_plan()
    shrink(monkeypatch, "pages of a saved plan that are kept", 0)
    measured = watch_measuring(monkeypatch)
    forbid_index_columns(monkeypatch)
    after = filtered(url, **options)
    assert len(after) == steps
    assert not measured
    assert (after.state_dict(step=3), plain(list(after))) == (before.state_dict(step=3), plain(list(before)))


def test_a_saved_plan_that_is_stale_or_damaged_is_never_used(url, tmp_path):
    def view():
        return ss.open(url).where("label", "<", 100)

    files = [tmp_path / name.rpartition("/")[2] for name in ss.Dataset(view(), batch_size=2, pack=8).save_plan()]
    expected = plain(list(ss.Dataset(view(), batch_size=2, pack=8)))
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:18] + bytes([whole[18] ^ 1]) + whole[19:])
        with pytest.warns(UserWarning, match="is damaged, and is not used"):
            assert plain(list(ss.Dataset(view(), batch_size=2, pack=8))) == expected
            ss.Dataset(view(), batch_size=2, pack=8).save_plan()
        assert file.read_bytes() == whole
    assert ids_in(ss.open(url).where("label", "<", 99)) == np.flatnonzero(LABELS[:600] < 99).tolist()
    write_tokens(url, [1, 1], [0, 199], first_id=600, mode="append")
    assert ids_in(view()) == [*np.flatnonzero(LABELS[:600] < 100), 600]
    run("clean", url)
    assert not list(tmp_path.glob("plan-*"))


def test_scattered_places_are_found_a_few_pages_at_a_time(tmp_path, monkeypatch):
    shrink(monkeypatch, "pages of ids unpacked at once", 2)
    places = np.random.default_rng(0).integers(0, 10_000, 100)
    view = marked(tmp_path, np.arange(30_000) % 3 == 0)
    assert [sample["id"] for sample in view.take(places)] == (3 * places).tolist()


def test_a_subset_of_draws_has_the_samples_at_those_positions(url):
    source, positions = ss.open(url), [0, 1, 2, 7, 50, 99]
    for drawn in (ss.mix([source, source], size=100), source.weighted(np.arange(600) < 9), source.balanced("label")):
        every = ids_in(drawn)
        assert ids_in(drawn.subset(positions)) == [every[n] for n in positions]
        assert every[0] not in ids_in(drawn.exclude([0]))[:10]


def test_where_compares_all_shards_in_the_widest_type(tmp_path, monkeypatch):
    shrink(monkeypatch, "index values read at once", 1)
    write_samples(tmp_path, [{"id": 0, "score": np.float32(0.1)}], index=["score"])
    write_samples(tmp_path, [{"id": 1, "score": 0.1}], mode="append")
    assert ids_in(ss.open(tmp_path).where("score", "==", 0.1)) == [1]


def short(source):
    return source.where("label", "<", 150)


CHAINS = {
    "truncated after": lambda source: short(source).truncate(5),
    "truncated before": lambda source: short(source.truncate(5)),
    "a truncated mix": lambda source: ss.mix([short(source), source], [3, 1], by="tokens").truncate(5),
    "an empty part": lambda source: ss.mix([short(source), source.subset([0, 1])]).where("label", ">=", 150),
    "a filtered mix": lambda source: ss.mix([source, short(source)], [1, 3]).split(0.3)[1],
}


@pytest.mark.filterwarnings("ignore:Batches will fill")
@pytest.mark.parametrize("name", ["truncated after", *(pytest.param(name, marks=slow) for name in list(CHAINS)[1:])])
def test_a_plan_changes_no_batch_of_its_own_view_or_another(url, name):
    options = {"max_tokens": 200} if name in ("truncated before", "an empty part") else {"batch_size": 4, "pack": 16}

    def dataset(**more):
        return ss.Dataset(CHAINS[name](ss.open(url)), **options, **more)

    expected = plain(list(dataset())), dataset().state_dict(step=1)
    for saving in (ss.Dataset(short(ss.open(url)), **options), dataset(on_corrupt="skip")):
        assert saving.save_plan()
        source = pickle.loads(pickle.dumps(CHAINS[name](ss.open(url))))
        assert (plain(list(ss.Dataset(source, **options))), dataset().state_dict(step=1)) == expected


def test_a_running_job_outlives_its_plan(url, tmp_path, monkeypatch):
    shrink(monkeypatch, "pages of a saved plan that are kept", 0)
    ss.Dataset(short(ss.open(url))).save_plan()
    running = short(ss.open(url))
    write_tokens(url, [1], [0], first_id=600, mode="append")
    run("clean", url)
    with pytest.warns(UserWarning, match="has been deleted"):
        assert ids_in(running) == np.flatnonzero(LABELS[:600] < 150).tolist()


def test_a_plan_of_a_field_that_is_no_longer_indexed_is_not_used(tmp_path):
    samples = [{"id": n, "a": n % 2, "b": n % 3} for n in range(12)]
    ss.Dataset(ss.open(write_samples(tmp_path, samples, index=["a"])).where("a", "==", 1)).save_plan()
    source = ss.open(write_samples(tmp_path, samples, index=["b"], mode="overwrite"))
    assert ids_in(source.where("b", "==", 1)) == [1, 4, 7, 10]
    with pytest.raises(ss.SettingsError, match="not in the index"):
        source.where("a", "==", 1)


def test_plan_saves_the_filters_of_a_recipe(url, tmp_path, monkeypatch):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"sources:\n  a:\n    url: {url}\n    where: label < 150\nphases:\n  - steps: 5")
    expected = plain(list(ss.Dataset(ss.Recipe.load(recipe), max_tokens=200)))
    assert "Saved" in run("plan", recipe, "--max-tokens", 200, "--save").stderr
    forbid_index_columns(monkeypatch)
    assert plain(list(ss.Dataset(ss.Recipe.load(recipe), max_tokens=200))) == expected


@slow
def test_a_plan_on_s3_serves_a_set_in_any_order_through_the_cache(s3, tmp_path, monkeypatch):
    write_tokens(s3.url, LENGTHS[:600], LABELS[:600], storage_options=s3.options)
    ss.Dataset(ss.open(s3.url, storage_options=s3.options).where("label", "in", [3, 4])).save_plan()
    forbid_index_columns(monkeypatch)
    for _ in range(2):
        source = ss.open(s3.url, storage_options=s3.options, cache_dir=tmp_path).where("label", "in", [4, 3])
        assert ids_in(source) == np.flatnonzero(np.isin(LABELS[:600], [3, 4])).tolist()
