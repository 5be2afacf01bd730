import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import plain, write_samples, write_tokens


def odd_sample(number):
    length = 1 + number % 5
    return {
        "tokens": np.arange(length),
        "along": torch.arange(length).bfloat16(),
        "each": torch.full((7,), number).bfloat16(),
        "grid": np.ones((2, 1 + number % 3), np.int16) if number % 2 else None,
    }


@pytest.mark.parametrize("options", [{}, {"pack": 8}])
def test_a_sample_transform_that_changes_nothing_changes_no_batch(tmp_path, options):
    url = write_samples(tmp_path, map(odd_sample, range(20)))
    stored, made = (ss.Dataset(url, batch_size=3, sample_transform=one, **options) for one in (None, dict))
    for one, other in zip(stored, made, strict=True):
        assert plain(one) == plain(other)
        assert {name: one[name].dtype for name in one} == {name: other[name].dtype for name in other}


def test_a_stored_id_is_packed_like_any_field(tmp_path):
    url = write_samples(tmp_path, ({"_id": np.uint64(n), "tokens": [1] * n} for n in (4, 3, 1)))
    (batch,) = ss.Dataset(url, batch_size=2, pack=4, shuffle=False)
    assert batch["_id"].tolist() == [[4, 0], [3, 1]]


def test_packing_overwrites_no_stored_field(tmp_path):
    url = write_samples(tmp_path, [{"tokens": [1, 2], "tokens_lengths": 9}])
    with pytest.raises(ss.SettingsError, match='"tokens_lengths", which is also a field'):
        ss.Dataset(url, batch_size=1, pack=4)


def test_a_pad_that_no_integer_type_holds_is_refused(tmp_path):
    with pytest.raises(ss.SettingsError, match="does not fit"):
        ss.Dataset(write_tokens(tmp_path, [1, 2]), batch_size=2, pad=2**70)


def test_one_huge_sample_among_many_small_ones_asks_for_no_huge_buffer(tmp_path):
    url = write_tokens(tmp_path, [2_000_000, *[1] * 100_000])
    batch = next(iter(ss.Dataset(url, batch_size=2, shuffle=False)))
    assert batch["tokens_lengths"].tolist() == [2_000_000, 1]


def test_causal_lm_works_on_the_device_of_its_batch():
    batch = {"tokens": torch.ones(2, 3, dtype=torch.int64), "tokens_lengths": torch.tensor([3, 1])}
    with torch.device("meta"):
        assert ss.transforms.causal_lm(varlen=True)(batch)["cu_seq_lens_q"].tolist() == [0, 3, 4]


@pytest.mark.parametrize("hashes", [[2**63 + 5, 3], [2**63 + 5, -3]])
def test_large_integers_from_a_sample_transform_are_not_rounded(tmp_path, hashes):
    url = write_tokens(tmp_path, [1, 1])
    (batch,) = ss.Dataset(url, batch_size=2, shuffle=False, sample_transform=lambda one: {"hash": hashes[one["id"]]})
    assert plain(batch["hash"]) == hashes
