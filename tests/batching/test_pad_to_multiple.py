import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import long_tailed, tokens_of, write_samples, write_tokens

LENGTHS = long_tailed(200, longest=250)


@pytest.mark.parametrize("pad", [0, -100])
@pytest.mark.parametrize("options", [{"batch_size": 16}, {"max_tokens": 600}])
def test_rows_round_up_within_the_budget_and_metrics_count_it(tmp_path, options, pad):
    url = write_tokens(tmp_path, LENGTHS)
    loader = ss.Loader(ss.Dataset(url, pad_to_multiple_of=24, pad=pad, **options))
    slots = 0
    for batch in loader:
        lengths, width = LENGTHS[batch["id"]].reshape(-1), batch["tokens"].shape[1]
        assert width == -(-lengths.max() // 24) * 24
        assert batch["tokens_lengths"].tolist() == lengths.tolist()
        for sample, row, length in zip(batch["id"].tolist(), batch["tokens"].tolist(), lengths, strict=True):
            assert row == [*tokens_of(sample, length), *[pad] * (width - length)]
        assert batch["tokens"].numel() <= options.get("max_tokens", 16 * 264)
        slots += batch["tokens"].numel()
    assert loader.metrics()["padding"] == pytest.approx(1 - LENGTHS.sum() / slots)


@pytest.fixture
def url(tmp_path):
    samples = [
        {"tokens": np.arange(n), "rows": np.ones((n + 9, 5), int), "image": np.ones((3, n, n + 8)), "point": np.ones(3)}
        for n in (3, 3, 5, 2)
    ]
    return write_samples(tmp_path, samples)


def shapes(url, transform=None):
    dataset = ss.Dataset(url, batch_size=2, shuffle=False, pad_to_multiple_of=8, sample_transform=transform)
    return [{name: tuple(value.shape[1:]) for name, value in batch.items()} for batch in ss.Loader(dataset)]


@pytest.mark.parametrize("transform", [None, dict])
def test_only_the_axes_that_vary_in_a_stored_field_round_up(url, transform):
    for batch in shapes(url, transform):
        assert [batch[name] for name in ("tokens", "rows", "image", "point")] == [(8,), (16, 5), (3, 8, 16), (3,)]


def test_what_a_transform_makes_rounds_up_if_it_varies_and_images_keep_their_size(url):
    def transform(sample):
        tokens, image = sample["tokens"], torch.zeros(3, 20, 20)
        return {"labels": tokens + 1, "twice": np.tile(tokens, 2), "image": image, "new": image, "none": np.ones(7)}

    alike, different = shapes(url, transform)
    for batch in (alike, different):
        assert [batch[name] for name in ("labels", "image", "new", "none")] == [(8,), (3, 20, 20), (3, 20, 20), (7,)]
    assert different["twice"] == (16,)


def test_labels_stay_as_wide_as_the_tokens_that_a_transform_has_shortened(url):
    for batch in shapes(url, lambda sample: {"tokens": sample["tokens"][:-1], "labels": sample["tokens"][1:]}):
        assert batch["tokens"] == batch["labels"] == (8,)
