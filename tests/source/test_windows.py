"""Windows over episodes equal plain slicing, in every way in which a view can be read."""

import io
import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch

import streamshard as ss
from tests.specified import blocks_of

OFFSETS = {"state": [-3, 0, 0, -1], "action": range(5), "note": [-1, 2], "reward": [1, 7]}
SIZES = [1, 40, 2, 97, 13, 60, 87]
EPISODES = np.repeat([5, 2, 9, 0, 7, 3, 4], SIZES)
ROWS = [
    {
        "row": row,
        "episode": episode,
        "odd": row % 2,
        "state": np.array([row, -row], np.float32),
        "action": 3 * row,
        "note": f"note {row}",
        "reward": None if row % 11 == 0 else row / 2,
    }
    for row, episode in enumerate(EPISODES.tolist())
]


def write(folder, rows, index=("episode", "odd"), block_size=1024, **options):
    with ss.Writer(folder, index=index, block_size=block_size, **options) as writer:
        for row in rows:
            writer.write(row)
    return ss.open(folder)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("windows") / "data", ROWS, shard_size=4096)


def sliced(row, offsets, episodes=EPISODES):
    own = np.flatnonzero(episodes == episodes[row])
    wanted = row + np.array(offsets)
    return wanted.clip(own[0], own[-1]), np.isin(wanted, own)


def check(samples, episodes=EPISODES):
    """Compares each sample with plain slicing, and returns their rows."""
    rows = []
    for sample in samples:
        rows.append(int(sample["row"]))
        for name in OFFSETS.keys() & sample.keys():
            near, valid = sliced(rows[-1], OFFSETS[name], episodes)
            values = [ROWS[n][name] for n in near]
            assert np.array_equal(sample[name], [0 if one is None else one for one in values])
            assert np.array_equal(sample[f"{name}_valid"], valid & [one is not None for one in values])
    return rows


def samples_of(batches):
    return [dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True)]


def test_indexing_taking_and_iterating_equal_slicing(source):
    view = source.windows(OFFSETS)
    assert check(view) == list(range(300))
    assert check([view[41], view[-1], *view.take([200, 0, 200])]) == [41, 299, 200, 0, 200]
    assert view[5]["state"].shape == (4, 2)
    assert check(source.windows(OFFSETS, by=None), np.zeros(300)) == list(range(300))
    assert list(view.select("action", "row")[0]) == ["action", "action_valid", "row"]


def test_stride_and_whole_count_within_an_episode(source):
    frames = np.concatenate([np.arange(size) for size in SIZES])
    assert check(source.windows(OFFSETS, stride=4)) == np.flatnonzero(frames % 4 == 0).tolist()
    whole = [row for row in range(300) if sliced(row, [-3, 7])[1].all()]
    assert check(source.windows(OFFSETS, whole=True)) == whole


def test_filters_choose_rows_and_leave_their_neighbours(source):
    before = source.where("odd", "==", 1).windows(OFFSETS)
    after = source.windows(OFFSETS).where("odd", "==", 1)
    assert check(before) == check(after) == list(range(1, 300, 2))
    sides = [check(side) for side in source.windows(OFFSETS).split(0.5, by="episode")]
    assert sorted(sides[0] + sides[1]) == list(range(300))
    assert not set(EPISODES[sides[0]]) & set(EPISODES[sides[1]])
    assert len(check(samples_of(ss.Dataset(source.windows(OFFSETS).balanced("episode"), batch_size=16)))) == 300


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"sample_transform": dict}, {"group_by": "odd"}])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_epoch_has_each_window_once(source, readers, options, workers):
    dataset = ss.Dataset(source.windows(OFFSETS), batch_size=16, buffer_size=16384, **options)
    assert sorted(check(samples_of(ss.Loader(dataset, num_workers=workers)))) == list(range(300))


def test_mixes_and_recipes_keep_windows_inside_each_source(source):
    view = source.windows(OFFSETS, by=None)
    for mixed in (ss.mix([view, view]), ss.mix([source, source]).windows(OFFSETS, by=None)):
        rows = check(samples_of(ss.Dataset(mixed, batch_size=16)), np.zeros(300))
        assert sorted(rows) == sorted(2 * list(range(300)))
    recipe = ss.Recipe({"a": view, "b": view.where("odd", "==", 0)}, [ss.Phase(steps=20, weights={"a": 1, "b": 1})])
    assert len(check(samples_of(ss.Dataset(recipe, batch_size=8)), np.zeros(300))) == 160
    for other in (source, source.windows({**OFFSETS, "action": range(1, 6)})):
        with pytest.raises(ss.SettingsError, match="different windows of"):
            ss.mix([view, other])


def test_a_resume_is_exact_or_elastic_and_needs_the_same_offsets(source):
    def loader(offsets=OFFSETS, state=None, **options):
        made = ss.Loader(ss.Dataset(source.windows(offsets), buffer_size=16384, **{"batch_size": 8, **options}))
        if state:
            made.load_state_dict(state)
        return made

    first = loader()
    seen = check(samples_of(itertools.islice(first, 11)))
    state = first.state_dict()
    assert seen + check(samples_of(loader(state=state))) == check(samples_of(loader()))
    rest = [check(samples_of(loader(state=state, rank=rank, world_size=2, batch_size=5))) for rank in range(2)]
    assert sorted(seen + rest[0] + rest[1]) == list(range(300))
    with pytest.raises(ss.StreamshardError, match="view"):
        loader({**OFFSETS, "action": range(1, 6)}, state)


@pytest.mark.parametrize("stage", ["transform", "sample_transform"])
def test_normalize_also_scales_the_rows_that_repeat(source, stage):
    view = source.select("state").windows({"state": [-1, 0]})
    stats = view.stats["state"]
    assert np.array_equal(stats.mean, source.stats["state"].mean)
    normalize = ss.transforms.normalize(source.stats, "state")
    (batch,) = ss.Dataset(view, batch_size=300, shuffle=False, **{stage: normalize})
    expected = (np.stack([one["state"] for one in view]) - stats.mean) / stats.std
    assert np.allclose(batch["state"], expected, atol=1e-5)
    assert np.allclose(normalize(source.windows({"state": [-1, 0]})[0])["state"], expected[0], atol=1e-5)


def test_normalize_scales_the_rows_that_repeat_in_a_sample_of_windows_alone(source):
    view = source.select("state", "action").windows({"state": [-2, -1, 0], "action": [0, 1]}, by="episode")
    normalize = ss.transforms.normalize(source.stats, "state", "action")

    def expected(name):
        return (view[1 if name == "state" else 0][name] - source.stats[name].mean) / source.stats[name].std

    by_hand = [normalize(view[row]) for row in (0, 1)]
    inside = list(ss.Dataset(view, shuffle=False, transform=lambda sample: normalize(sample)))
    for samples in (by_hand, inside):
        assert np.allclose(samples[0]["action"], expected("action"), atol=1e-5)
        assert np.allclose(samples[1]["state"], expected("state"), atol=1e-5)
    tensors = list(ss.Dataset(view, shuffle=False))[1]
    assert np.allclose(normalize(tensors)["state"], expected("state"), atol=1e-5)


def test_large_arrays_and_bytes_make_windows(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (6, 300, 300), np.uint8)
    for name, rows in {"array": list(frames), "bytes": [one.tobytes() for one in frames]}.items():
        view = write(tmp_path / name, [{"frame": one} for one in rows], ()).windows({"frame": [-1, 0]}, by=None)
        (batch,) = ss.Dataset(view, batch_size=6, shuffle=False)
        expected = [[rows[max(0, n - 1)], rows[n]] for n in range(6)]
        assert np.array_equal(batch["frame"], expected)
        assert np.array_equal(view[3]["frame"], expected[3])


def test_a_damaged_block_takes_the_windows_that_reach_into_it(tmp_path):
    write(tmp_path, ROWS)
    shard = max((one for one in tmp_path.rglob("*") if one.is_file()), key=lambda one: one.stat().st_size)
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= 255
    shard.write_bytes(data)
    with pytest.warns(UserWarning, match="damaged"):
        plain, windows = (
            samples_of(ss.Dataset(view, batch_size=16, on_corrupt="skip"))
            for view in (ss.open(tmp_path), ss.open(tmp_path).windows(OFFSETS))
        )
    kept = {int(one["row"]) for one in plain}
    reach = [0, *itertools.chain(*OFFSETS.values())]
    assert sorted(check(windows)) == [row for row in range(300) if kept.issuperset(sliced(row, reach)[0])]


def test_pusht_equals_slicing_and_its_images_decode(shared_data, tmp_path):
    images = pytest.importorskip("PIL.Image")
    folder = shared_data / "formats/hf/pusht"
    table = pa.ipc.open_stream(folder / "data-00000-of-00001.arrow").read_all().to_pydict()
    ss.convert(folder, tmp_path / "pusht", index="episode_index")
    view = ss.open(tmp_path / "pusht").windows({"observation.image": [-1, 0], "action": range(16)}, by="episode_index")
    pixels = np.stack([images.open(io.BytesIO(one["bytes"])).convert("RGB") for one in table["observation.image"]])
    decode = {"observation.image": ss.decode.Image(pixels.shape[1])}
    samples = samples_of(ss.Dataset(view, batch_size=32, decode=decode))
    assert len(samples) == len(pixels)
    episodes = np.array(table["episode_index"])
    for sample in samples:
        row = table["index"].index(sample["index"])
        near, valid = sliced(row, range(16), episodes)
        assert torch.equal(sample["action"], torch.tensor(table["action"])[near])
        assert np.array_equal(sample["action_valid"], valid)
        assert np.array_equal(
            sample["observation.image"].permute(0, 2, 3, 1), pixels[sliced(row, [-1, 0], episodes)[0]]
        )


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ({"state": [0]}, {"by": "odd"}, "odd = 0 do not adjoin.*id 0, and again at id 2. Sort"),
        ({"state": [0]}, {"by": "row"}, "--index row"),
        ({"pose": [0]}, {}, "'pose', which is no field"),
        ({"state": [65_537]}, {}, "from -65,536 to 65,536"),
        ({"state": range(10**12)}, {}, "1 to 65,536 offsets"),
        ({"state": 4}, {}, "must be a list"),
        ({"state": [0.5]}, {}, "whole number"),
        ({}, {}, "dict of offsets"),
        ({"state": [0]}, {"stride": 0}, "stride"),
        ({"state": [100]}, {"whole": True}, "nearer offsets"),
    ],
)
def test_bad_windows_are_refused_when_the_view_is_made(source, offsets, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        source.windows(offsets, **options)


def test_rows_that_cannot_make_windows_are_refused(source, tmp_path):
    odd = write(tmp_path, [{"episode": 1, "points": [1]}, {"episode": 1, "points": [1, 2]}], "episode")
    with pytest.raises(ss.SettingsError, match="do not stack"):
        odd.windows({"points": [0]}, by=None)
    with pytest.raises(ss.SettingsError, match="in one call"):
        source.windows({"state": [0]}).windows({"action": [0]})


@pytest.mark.parametrize("stride", [1, 3])
def test_an_epoch_reads_little_twice_and_mixes_episodes(tmp_path, stride):
    rows = np.arange(64_000)
    table = pa.table({"row": rows, "episode": rows // 640, "action": np.random.default_rng(0).random(len(rows))})
    with ss.Writer(tmp_path, index="episode", block_size=1024) as writer:
        writer.write_table(table)
    view = ss.open(tmp_path).windows({"action": range(-1, 16)}, stride=stride)
    loader = ss.Loader(ss.Dataset(view, batch_size=16, buffer_size=len(rows) * 120 // 10))
    before = loader.metrics()["bytes_fetched"]
    batches = list(loader)
    assert sorted(torch.cat([one["row"] for one in batches]).tolist()) == rows[rows % 640 % stride == 0].tolist()
    assert loader.metrics()["bytes_fetched"] - before <= 1.5 * sum(block.size for block in blocks_of(tmp_path))
    in_a_full_shuffle = 100 * (1 - 0.99**16)
    assert np.mean([len(one["episode"].unique()) for one in batches]) >= 0.75 * in_a_full_shuffle


def test_a_batch_sampler_gets_windows(source):
    wanted = [[299, 0, 41], [42, 41, 150]]
    batches = ss.Dataset(source.windows(OFFSETS).sampled(wanted))
    assert [check(samples_of([batch])) for batch in batches] == wanted
