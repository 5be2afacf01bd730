"""Every argument of the reading side takes effect or is refused, and a rule that may surprise says so."""

import warnings

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import ids_of, write_tokens


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ss.open(write_tokens(tmp_path_factory.mktemp("three"), [1, 2, 9]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in ("bucket", "shuffle", "pack_whole", "with_ids") for value in ("false", 8, [])),
        *(("batch_size", value) for value in ({2: 5}, {2}, b"2", "2", 2.0, True)),
        *((name, value) for name in ("max_tokens", "pack", "virtual_ranks", "seed") for value in ("8", 1.5, True)),
        *((name, value) for name in ("tail", "on_corrupt") for value in ("other", None, ["even"])),
        *((name, value) for name in ("buffer_size", "pad", "transform", "sample_transform") for value in ("x", [1])),
    ],
)
def test_a_dataset_refuses_a_value_of_the_wrong_kind(source, name, value):
    with pytest.raises(ss.SettingsError, match=name):
        ss.Dataset(source, **{"batch_size": 2, name: value})


def test_a_switch_may_be_a_number_or_from_numpy(source):
    assert ids_of(ss.Dataset(source, batch_size=2, shuffle=0, with_ids=np.True_, bucket=None)) == [0, 1, 2]


@pytest.mark.parametrize("url", [None, 3, ["a", "b"], {"a": 1}])
def test_what_is_no_url_is_refused(url):
    for user in (ss.open, ss.Dataset, lambda url: ss.mix([url])):
        with pytest.raises(ss.SettingsError, match="path or URL"):
            user(url)


def test_take_reads_bools_as_a_mask(source):
    assert [sample["id"] for sample in source.take([False, False, True])] == [2]
    assert [sample["id"] for sample in source.take(np.array([2.0, 0.0]))] == [2, 0]
    assert source.take([]) == []


@pytest.mark.parametrize("positions", [[True], [0.5], ["1"], [np.nan], None, iter([1]), [[1], [1, 2]], {1: 2}])
def test_take_refuses_what_is_no_position(source, positions):
    with pytest.raises(ss.SettingsError, match="take"):
        source.take(positions)


def test_a_mix_refuses_weights_that_it_would_ignore_and_sources_in_no_order(source):
    for sources in ({source: 0.9, source.select("id"): 0.1}, {source}):
        with pytest.raises(ss.SettingsError, match="weights="):
            ss.mix(sources)


def test_a_mix_warns_of_tokens_whose_tokenizer_is_unknown(source, tmp_path):
    ss.convert([{"text": "abc"}], tmp_path, tokenizer="bytes", drop="text", workers=0)
    with pytest.warns(UserWarning, match="tokenizer bytes, but .*three.* does not record"):
        assert len(ss.mix([source.select("tokens"), tmp_path])) == 4
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ss.mix([source, source])
        ss.mix([tmp_path, tmp_path])
