import pickle

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import bytes_read_by, write_samples

VIEWS = {
    "where": lambda source: source.where("label", "==", 1),
    "split": lambda source: source.split(0.3)[0],
    "subset": lambda source: source.subset([1, 2, 50]),
    "balanced": lambda source: source.balanced("label"),
    "weighted": lambda source: source.weighted(np.arange(120), size=300),
    "sampled": lambda source: source.sampled([5, 5, 7]),
    "truncated": lambda source: source.truncate(2),
    "mix": lambda source: ss.mix([source, source.where("label", "==", 0)], [1, 3]),
    "mix of whole passes": lambda source: ss.mix([source, source], [1, 2], size=360),
    "mix by tokens": lambda source: ss.mix([source.truncate(3), source], [1, 3], by="tokens"),
    "mix that skips one": lambda source: ss.mix([source, source.subset([1, 2])], [0, 1]),
}


def sample(n):
    return {
        "label": int(n % 4 == 0),
        "x": float(n * n),
        "sometimes": n if n % 3 else None,
        "vector": np.array([n, -n, np.nan if n % 5 == 0 else 1], np.float32),
        "frames": np.full((1 + n % 6, 2), n) * [1, 2],
        "meta": {"good": n > 90, "name": "a"},
    }


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    options = {"index": ["label"], "length": "frames", "block_size": 1000}
    return write_samples(tmp_path_factory.mktemp("statistics"), map(sample, range(120)), **options)


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_has_the_statistics_of_its_own_samples(url, view):
    source = VIEWS[view](ss.open(url))
    stats = pickle.loads(pickle.dumps(source.stats))
    features = {"label": (), "x": (), "sometimes": (), "vector": (3,), "frames": (2,), "meta.good": ()}
    assert sorted(stats) == sorted(features)
    for name, shape in features.items():
        given = [one[name] for one in source.select(name) if one[name] is not None]
        values = np.concatenate([np.reshape(one, (-1, *shape)) for one in given]).astype(np.float64)
        found = stats[name]
        expected = [measure(values, 0) for measure in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
        np.testing.assert_allclose([found.mean, found.std, found.min, found.max], expected, atol=1e-9, err_msg=name)
        np.testing.assert_array_equal(found.count, np.isfinite(values).sum(0))


def test_normalize_on_a_split_knows_nothing_of_the_other_side(url):
    train, _ = ss.open(url).split(0.5)
    (batch,) = ss.Dataset(train, batch_size=len(train), transform=ss.transforms.normalize(train.stats, "x"))
    assert (float(batch["x"].mean()), float(batch["x"].std(correction=0))) == pytest.approx((0, 1))


def test_a_field_without_values_in_the_view_cannot_be_normalized(url):
    stats = ss.open(url).subset([0, 3]).stats
    assert stats["sometimes"].count == 0
    with pytest.raises(ss.SettingsError, match="no value"):
        ss.transforms.normalize(stats, "sometimes")


def test_statistics_read_no_more_than_they_need(url):
    source = ss.open(f"counted://{url}")
    whole = bytes_read_by(lambda: source.take(range(120)))
    assert bytes_read_by(lambda: dict(source.stats)) == 0
    train, few = source.split(0.1)[0], source.subset([7])
    assert bytes_read_by(lambda: train.stats["label"]) < whole / 10
    assert bytes_read_by(lambda: few.stats["x"]) < whole / 5
    assert 0 < bytes_read_by(lambda: dict(train.stats)) <= whole
    assert bytes_read_by(lambda: dict(train.stats)) == 0


def test_a_supplied_mask_counts_as_ones(tmp_path):
    text = write_samples(tmp_path / "text", [{"tokens": [5, 6, 7]}])
    chat = write_samples(tmp_path / "chat", [{"tokens": [8, 9], "loss_mask": [False, True]}])
    assert ss.mix([text, chat]).stats["loss_mask"].mean == pytest.approx(0.8)


def test_an_empty_array_in_a_block_of_its_own_can_make_an_axis_vary(tmp_path):
    samples = [{"v": np.zeros((0, 2, 3))}, {"v": np.arange(6.0).reshape(2, 1, 3)}]
    assert ss.open(write_samples(tmp_path, samples, block_size=1)).stats["v"].mean.tolist() == [1.5, 2.5, 3.5]
