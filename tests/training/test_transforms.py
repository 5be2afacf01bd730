import pytest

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
    assert plain(batch) == {"input_ids": [[5, 0, 7]], "attention_mask": [[1, 1, 1]], "labels": [[-100] * 3]}


def test_causal_lm_names_a_field_that_is_not_tokens(tmp_path):
    with pytest.raises(ss.SettingsError, match=r'"text".*tokens'):
        list(ss.Dataset(write_samples(tmp_path, SAMPLES), batch_size=2, transform=ss.transforms.causal_lm("text")))
