import pickle

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import plain, write_samples

SAMPLES = [{"tokens": [5, 0, 7], "keep": [0, 1, 1], "text": "a"}, {"tokens": [8], "keep": [1], "text": "b"}]


def test_causal_lm_ignores_padding_and_masked_tokens(tmp_path):
    transform = ss.transforms.causal_lm("tokens", mask="keep")
    (batch,) = ss.Dataset(write_samples(tmp_path, SAMPLES), batch_size=2, shuffle=False, transform=transform)
    assert plain(batch) == {
        "input_ids": [[5, 0, 7], [8, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[-100, 0, 7], [8, -100, -100]],
    }


def test_causal_lm_learns_nothing_from_filler(tmp_path):
    url = write_samples(tmp_path, SAMPLES[:1])
    (batch,) = ss.Dataset(url, batch_size=2, rank=1, world_size=2, transform=ss.transforms.causal_lm())
    nothing = {"labels": [[-100] * 3], "num_items_in_batch": 1}
    assert plain(batch) == {"input_ids": [[5, 0, 7]], "attention_mask": [[1, 1, 1]], **nothing}


def test_causal_lm_names_a_field_that_is_not_tokens(tmp_path):
    with pytest.raises(ss.SettingsError, match=r'"text".*tokens'):
        list(ss.Dataset(write_samples(tmp_path, SAMPLES), batch_size=2, transform=ss.transforms.causal_lm("text")))


def test_causal_lm_keeps_samples_apart_in_any_packed_field(tmp_path):
    samples = [{"tokens": [1, 2], "other": [7, 8], "tags": [1]}, {"tokens": [3], "other": [9], "tags": [1, 1, 1]}]
    (batch,) = ss.Dataset(write_samples(tmp_path, samples), batch_size=1, pack=4, shuffle=False)
    rows = {"input_ids": [[7, 8, 9, 0]], "position_ids": [[0, 1, 0, 0]], "labels": [[-100, 8, -100, -100]]}
    bounds = {"cu_seq_lens_q": [0, 2, 3, 4], "cu_seq_lens_k": [0, 2, 3, 4], "max_length_q": 2, "max_length_k": 2}
    assert plain(ss.transforms.causal_lm("other", keep_apart=False)(batch)) == rows
    assert plain(ss.transforms.causal_lm("other")(batch)) == {**rows, **bounds, "use_cache": False}
    with pytest.raises(ss.SettingsError, match='"tokens_lengths" is not packed'):
        ss.transforms.causal_lm("tokens_lengths")(batch)


def test_causal_lm_takes_stored_segment_ids_for_no_packing(tmp_path):
    samples = [{"tokens": [1] * n, "segment_ids": [0] * n, "position_ids": [0] * n} for n in (2, 1)]
    (batch,) = ss.Dataset(write_samples(tmp_path, samples), batch_size=2, shuffle=False)
    assert ss.transforms.causal_lm()(batch)["attention_mask"].tolist() == [[1, 1], [1, 0]]


def test_causal_lm_refuses_labels_as_a_mask(tmp_path):
    (batch,) = ss.Dataset(write_samples(tmp_path, [{"tokens": [1, 2], "labels": [-100, 2]}]), batch_size=1)
    with pytest.raises(ss.SettingsError, match="labels != -100"):
        ss.transforms.causal_lm(mask="labels")(batch)


def standard(values):
    std = values.std(0)
    return (values - values.mean(0)) / np.where(std > 0, std, 1)


@pytest.mark.parametrize("stage", ["transform", "sample_transform"])
@pytest.mark.parametrize("batch_size", [None, 50])
def test_normalize_gives_each_feature_zero_mean_and_unit_variance(tmp_path, stage, batch_size):
    x = np.random.default_rng(0).normal([5, -300, 0.1], [2, 40, 0], (50, 3)).astype(np.float32)
    times = 1_700_000_000_000 + np.arange(50)
    source = ss.open(write_samples(tmp_path, ({"x": x[i], "time": int(times[i]), "id": i} for i in range(50))))
    transform = pickle.loads(pickle.dumps(ss.transforms.normalize(source.stats, "x", "time")))
    batches = list(ss.Dataset(source, batch_size=batch_size, shuffle=False, **{stage: transform}))
    batch = batches[0] if batch_size else torch.utils.data.default_collate(batches)
    assert batch["x"].dtype == batch["time"].dtype == torch.float32
    np.testing.assert_allclose(batch["x"], standard(x.astype(np.float64)), atol=1e-5)
    np.testing.assert_allclose(batch["time"], standard(times), atol=1e-4)
    assert not batch["x"][:, 2].any()
    assert batch["id"].tolist() == list(range(50))


@pytest.mark.parametrize("stage", ["transform", "sample_transform"])
def test_normalize_leaves_padding_and_nulls_at_their_pad(tmp_path, stage):
    samples = [
        {"frames": np.array([[1.0, 10], [3, 30]]), "score": 2, "grid": np.array([[4.0], [4]])},
        {"frames": np.array([[1.0, 30]]), "score": None, "grid": np.array([[8.0, 8]])},
        {"frames": np.array([[3.0, 10]]), "score": 4, "grid": None},
    ]
    source = ss.open(write_samples(tmp_path, samples))
    transform = ss.transforms.normalize(source.stats, "frames", "score", "grid")
    (batch,) = ss.Dataset(source, batch_size=3, shuffle=False, pad=-9, **{stage: transform})
    assert batch["frames"].tolist() == [[[-1, -1], [1, 1]], [[-1, 1], [-9, -9]], [[1, -1], [-9, -9]]]
    assert batch["score"].tolist() == [-1, -9, 1]
    assert batch["grid"].tolist() == [[[-1, -9], [-1, -9]], [[1, 1], [-9, -9]], [[-9, -9], [-9, -9]]]
    (unscaled,) = ss.Dataset(source, batch_size=3, shuffle=False, pad=-9)
    assert transform(unscaled)["score"].tolist() == [-1, -9, 1]


def test_normalize_says_what_it_cannot_do(tmp_path):
    source = ss.open(write_samples(tmp_path, [{"x": np.ones(3), "text": "a", "meta": {"score": 1.0}}]))
    normalize, stats = ss.transforms.normalize, source.stats
    for call, message in [
        (lambda: normalize(source, "x"), "source.stats"),
        (lambda: normalize(stats), "names of the fields"),
        (lambda: normalize(stats, "text"), "'text'.*x"),
        (lambda: normalize(stats, "meta.score")(source[0]), "select"),
        (lambda: normalize(stats, "x")({"x": torch.ones(3, 1)}), r"\[3\].*\[3, 1\]"),
        (lambda: normalize(stats, "x")({"x": ["a"]}), "a number or an array"),
    ]:
        with pytest.raises(ss.SettingsError, match=message):
            call()


def test_normalize_leaves_the_padding_of_packed_rows_and_of_their_samples(tmp_path):
    samples = [
        {"tokens": [1, 1, 1], "weight": [1.0, 3, 1], "score": 2, "tags": [5.0]},
        {"tokens": [1, 1], "weight": [3.0, 1], "score": None, "tags": [7.0, 5]},
        {"tokens": [1, 1, 1, 1, 1], "weight": [3.0, 1, 3, 1, 3], "score": 4, "tags": [7.0]},
    ]
    source = ss.open(write_samples(tmp_path, samples))
    transform = ss.transforms.normalize(source.stats, "weight", "score", "tags")
    (batch,) = ss.Dataset(source, pack=7, pack_whole=True, batch_size=2, shuffle=False, pad=-9, transform=transform)
    assert batch["weight"].tolist() == [[-1, 1, -1, -9, -9, -9, -9], [1, -1, 1, -1, 1, -1, 1]]
    assert batch["score"].tolist() == [[-1, -9], [-9, 1]]
    assert batch["tags"].tolist() == [[[-1, -9], [-9, -9]], [[1, -1], [1, -9]]]
