import pickle

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import ids_of, long_tailed, plain, tokens_of, write_samples, write_tokens
from tests.loading.test_skipping import damage

LENGTHS = long_tailed(300, longest=200)
CUT = np.minimum(LENGTHS, 40)
pytestmark = pytest.mark.filterwarnings("ignore:Skipping|Batches will fill")


@pytest.fixture
def url(tmp_path):
    return write_tokens(tmp_path / "tokens", LENGTHS, block_size=2000, shard_size=20_000)


def delivered(batches):
    rows = (zip(one["_id"].tolist(), one["tokens"], one["tokens_lengths"], strict=True) for one in batches)
    return {sample: tokens[:length].tolist() for row in rows for sample, tokens, length in row}


def expected(ids=range(300)):
    return {sample: tokens_of(sample, CUT[sample]).tolist() for sample in ids}


def test_indexing_and_iteration_give_the_start_of_every_sample(url):
    whole = ss.open(url)
    source = pickle.loads(pickle.dumps(whole.truncate(40)))
    assert {one["id"]: one["tokens"].tolist() for one in source} == expected()
    assert source.lengths.tolist() == CUT.tolist()
    longest = LENGTHS.argmax()
    views = whole, source, source.truncate(90), source.truncate(9)
    assert [len(one[longest]["tokens"]) for one in views] == [200, 40, 40, 9]


def test_arrays_that_are_as_long_are_cut_too_and_no_others(tmp_path):
    def sample(length, most):
        kept = min(length, most)
        return {
            "tokens": list(range(kept)),
            "pairs": np.arange(2 * kept, dtype=np.float32).reshape(kept, 2),
            "complex": np.arange(kept) * 1j,
            "half": torch.arange(kept).bfloat16(),
            "meta": {"mask": [True] * kept, "name": "a long name"},
            "target": np.arange(length + 3),
            "vector": np.arange(8),
        }

    lengths = [0, 3, 9, 5, 20]
    source = ss.open(write_samples(tmp_path / "a", [sample(one, 99) for one in lengths])).truncate(5)
    by_hand = ss.open(write_samples(tmp_path / "b", [sample(one, 5) for one in lengths]))
    assert plain(list(source)) == plain(list(by_hand))


@pytest.mark.parametrize("value", ["añb€𝄞 and more", b"\x00\xffabcdefg", list("several words")])
def test_text_bytes_and_lists_of_words_are_cut_with_their_tags(tmp_path, value):
    samples = [{"x": one, "tags": list(range(len(one)))} for one in (value, value[:2], value[:0])]
    source = ss.open(write_samples(tmp_path, samples, length="x")).truncate(5)
    assert plain(list(source)) == [{name: one[:5] for name, one in sample.items()} for sample in samples]


def test_a_field_that_only_seems_as_long_is_not_cut_silently(tmp_path):
    samples = [{"tokens": np.arange(a), "other": np.arange(b)} for a, b in [(2, 9), (9, 2)]]
    source = ss.open(write_samples(tmp_path, samples))
    with pytest.raises(ss.SettingsError, match='"other" is not as long as "tokens"'):
        source.truncate(4)[0]
    assert plain(source.select("tokens").truncate(4)[1]) == {"tokens": [0, 1, 2, 3]}


def test_what_cannot_be_cut_is_refused_with_advice(tmp_path, url):
    with pytest.raises(ss.SettingsError, match=r'"duration_ms".*is a number.*where\("_length", "<=", 5\)'):
        ss.open(write_samples(tmp_path / "a", [{"duration_ms": 9}])).truncate(5)
    with pytest.raises(ss.SettingsError, match="needs a length field"):
        ss.open(write_samples(tmp_path / "b", [{"x": 9}])).truncate(5)
    for length in (0, -1, 2.5, None):
        with pytest.raises(ss.SettingsError, match="truncate"):
            ss.open(url).truncate(length)
    with pytest.raises(ss.SettingsError, match="needs order 2"):
        ss.Dataset(ss.open(url).truncate(5), order=1)


def test_a_filter_sees_the_lengths_at_its_place_in_the_chain(url):
    source = ss.open(url)
    assert source.where("_length", ">", 60).truncate(40).lengths.tolist() == [40] * (LENGTHS > 60).sum()
    assert len(source.truncate(40).where("_length", "==", 40)) == (LENGTHS >= 40).sum()


def test_batches_keep_their_keys_when_every_sample_is_cut(tmp_path):
    source = ss.open(write_samples(tmp_path, [{"tokens": np.arange(n), "vector": np.ones(4)} for n in (5, 6)]))
    assert next(iter(ss.Dataset(source.truncate(4), batch_size=2)))["tokens_lengths"].tolist() == [4, 4]
    assert next(iter(ss.Dataset(source.truncate(4), batch_size=1, pack=8)))["vector"].shape == (1, 2, 4)


def test_a_budget_counts_the_cut_lengths_and_not_saved_costs(url):
    ss.Dataset(url, max_tokens=200).save_plan()
    dataset = ss.Dataset(ss.open(url).truncate(40), max_tokens=200, with_ids=True)
    batches = list(ss.Loader(dataset))
    assert delivered(batches) == expected()
    assert len(batches) == len(dataset) and max(one["tokens"].numel() for one in batches) <= 200


@pytest.mark.parametrize("pack_whole", [False, True])
def test_packing_holds_each_kept_token_once(url, pack_whole):
    dataset = ss.Dataset(ss.open(url).truncate(40), batch_size=4, pack=64, pack_whole=pack_whole)
    tokens = torch.cat([one["tokens"][one["segment_ids"] > 0] for one in ss.Loader(dataset)])
    assert sorted(tokens.tolist()) == sorted(token for one in expected().values() for token in one)


def test_a_mix_may_cut_one_source_or_all(url):
    source = ss.open(url)
    assert [len(one["tokens"]) for one in ss.mix([source.truncate(40), source])] == [*CUT, *LENGTHS]
    mixed = ss.mix([source, source], weights=[3, 1], by="tokens", size=int(2 * LENGTHS.sum())).truncate(40)
    tokens = sum(int(one["tokens_lengths"].sum()) for one in ss.Dataset(mixed, batch_size=8, pack=64))
    assert tokens == pytest.approx(2 * CUT.sum(), rel=0.01)


def test_damaged_blocks_are_skipped_and_the_rest_is_cut(url, tmp_path):
    lost = damage(tmp_path / "tokens", 2)
    dataset = ss.Dataset(ss.open(url).truncate(40), batch_size=16, with_ids=True, on_corrupt="skip")
    assert delivered(ss.Loader(dataset)) == expected(set(range(300)) - lost)


def test_a_cursor_holds_the_length_and_outlives_an_append(url):
    def make(source):
        return ss.Dataset(source, max_tokens=400, with_ids=True)

    first = make(ss.open(url).truncate(40))
    state, batches = first.state_dict(step=5), list(first)
    for other in (ss.open(url), ss.open(url).truncate(41)):
        with pytest.raises(ss.CursorMismatchError, match="another view"):
            make(other).load_state_dict(state)
    write_tokens(url, [300, 7], first_id=300, mode="append")
    loader = ss.Loader(make(ss.open(url).truncate(40)))
    loader.load_state_dict(state)
    assert plain(list(loader)) == plain(batches[5:])
    assert sorted(ids_of(loader)) == list(range(302))


def test_further_lengths_are_cut_with_their_fields(tmp_path):
    samples = [{"tokens": np.arange(n), "mask": np.ones(n, bool), "target": np.arange(n // 2)} for n in LENGTHS]
    source = ss.open(write_samples(tmp_path, samples, length=["tokens", "mask", "target"])).truncate(40)
    assert len(source.where("mask", "<=", 40)) == len(source.where("tokens", "<=", 40)) == 300
    assert [len(one["target"]) for one in source] == np.minimum(LENGTHS // 2, 40).tolist()
    assert len(source.where("target", "==", 40)) == (LENGTHS // 2 >= 40).sum()
    batches = list(ss.Dataset(source, max_tokens=120, pad_to_multiple_of=8, with_ids=True))
    assert sorted(ids_of(batches)) == list(range(300))
    assert max(batch[name].numel() for batch in batches for name in ("tokens", "mask", "target")) <= 120


def pair(chosen, rejected, most=999):
    sides = {"chosen": np.arange(min(chosen, most)), "rejected": np.arange(min(rejected, most))}
    tokens = {f"{side}_tokens": values for side, values in sides.items()}
    return tokens | {f"{side}_loss_mask": values > 1 for side, values in sides.items()}


@pytest.mark.parametrize("length", [["chosen_tokens", "rejected_tokens"], "chosen_tokens"])
@pytest.mark.parametrize("sizes", [[(50, 205), (3, 40), (40, 3)], [(2, 40), (40, 2)], [(3, 50), (4, 60)]])
def test_both_sides_of_a_pair_are_cut_each_with_its_mask(tmp_path, length, sizes):
    source = ss.open(write_samples(tmp_path, [pair(*one) for one in sizes], length=length)).truncate(32)
    assert plain(list(source)) == plain([pair(*one, most=32) for one in sizes])
    assert plain(source.select("rejected_loss_mask")[0]) == {"rejected_loss_mask": [False] * 2 + [True] * 30}
    assert sorted(ids_of(ss.Dataset(source, max_tokens=32, with_ids=True))) == list(range(len(sizes)))


def test_a_further_length_that_is_a_number_stays(tmp_path):
    samples = [{"tokens": np.arange(9), "text": "abcdefg", "duration_ms": 900}]
    source = ss.open(write_samples(tmp_path, samples, length=["tokens", "text", "duration_ms"])).truncate(2)
    assert plain(list(source)) == [{"tokens": [0, 1], "text": "ab", "duration_ms": 900}]
    assert len(source.where("duration_ms", "==", 900)) == 1
