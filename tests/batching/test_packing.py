from collections import Counter

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, long_tailed, plain, tokens_of, write_samples, write_tokens
from tests.full import slow
from tests.integrations.conftest import require
from tests.specified import blocks_of

LENGTHS = long_tailed(500, longest=400)
EVERY = Counter(
    (sample, token) for sample, length in enumerate(LENGTHS) for token in tokens_of(sample, length).tolist()
)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), LENGTHS, block_size=2000)


def pieces_in(batches):
    """Each real piece's sample and tokens, after checking how it is marked."""
    for batch in batches:
        for row, segments in enumerate(batch["segment_ids"]):
            assert not batch["tokens"][row][segments == 0].any()
            for place in range(int(segments.max())):
                inside = segments == place + 1
                assert batch["position_ids"][row][inside].tolist() == list(range(batch["tokens_lengths"][row, place]))
                if batch["_id"][row, place] >= 0:
                    yield int(batch["id"][row, place]), batch["tokens"][row][inside].tolist()
            assert (batch["_id"][row, int(segments.max()) :] == -1).all()


def tokens_in(batches):
    return Counter((sample, token) for sample, tokens in pieces_in(batches) for token in tokens)


def packed(source, **options):
    return ss.Dataset(source, **{"pack": 128, "batch_size": 4, "with_ids": True, **options})


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"pack_whole": True}, {"buffer_size": 10_000}])
def test_every_token_comes_once_in_equal_steps(url, options):
    ranks = [packed(url, rank=rank, world_size=3, **options) for rank in range(3)]
    batches = [list(dataset) for dataset in ranks]
    assert [len(one) for one in batches] == [len(ranks[0])] * 3
    assert tokens_in(batch for one in batches for batch in one) == EVERY
    first = batches[0][0]
    assert (first["tokens"].shape, first["tokens"].dtype) == ((4, 128), torch.int64)
    assert first["label"].shape == first["_id"].shape == (4, int(first["segment_ids"].max()))
    assert ranks[0].ids(0) == first["_id"][first["_id"] >= 0].tolist()


def test_rows_are_full_and_regroup_each_epoch(url):
    loader = ss.Loader(packed(url))
    epochs = [list(loader), list(loader)]
    assert len(epochs[0]) == len(epochs[1]) == -(-LENGTHS.sum() // (4 * 128))
    rows = [{frozenset(row.tolist()) - {-1} for batch in one for row in batch["_id"]} for one in epochs]
    assert len({row for row in rows[0] & rows[1] if len(row) > 1}) < len(rows[0]) / 4


def test_pack_whole_cuts_only_what_is_longer_than_a_row(url):
    counts = Counter(sample for sample, _ in pieces_in(packed(url, pack_whole=True)))
    assert [counts[sample] for sample in range(500)] == (-(-LENGTHS // 128)).tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_gives_the_same_rows(url, workers):
    def make():
        return ss.Loader(packed(url, transform=dict), num_workers=workers)

    loader = make()
    reference = [(plain(batch), loader.state_dict()) for batch in loader]
    loader = make()
    loader.load_state_dict(reference[6][1])
    assert plain(list(loader)) == [batch for batch, _ in reference[7:]] == plain(list(packed(url)))[7:]


def test_resuming_works_at_every_step(url):
    assert_resumes_at_every_step(lambda: ss.Loader(packed(url, batch_size=50)))


def test_an_elastic_resume_of_a_mix_gives_every_token_once(url):
    source = ss.open(url)
    mixed = ss.mix([source.where("label", "<", 5), source.where("label", "==", 9)], [1, 1], by="tokens")
    ranks = [packed(mixed, rank=rank, world_size=2) for rank in range(2)]
    whole, rest = [list(dataset) for dataset in ranks], []
    for rank in range(3):
        dataset = packed(mixed, rank=rank, world_size=3, batch_size=5)
        dataset.load_state_dict(ranks[0].state_dict(step=7))
        rest += dataset
    assert tokens_in(rest) == tokens_in(whole[0][7:] + whole[1][7:])
    with pytest.raises(ss.CursorMismatchError, match="pack was 128 and is now 64"):
        packed(mixed, pack=64).load_state_dict(ranks[0].state_dict(step=7))


def test_filler_is_marked_and_teaches_nothing(tmp_path):
    url = write_tokens(tmp_path, [5, 3])
    (batch,) = packed(url, rank=1, world_size=2)
    assert batch["_filler"].tolist() == [True]
    assert (batch["_id"] == -1).all()
    assert (ss.transforms.causal_lm()(batch)["labels"] == -100).all()


@pytest.mark.parametrize("transform", [None, lambda sample: {**sample, "double": sample["tokens"] * 2}])
def test_fields_as_long_as_the_tokens_are_packed_with_them(tmp_path, transform):
    samples = [
        {"tokens": (t := tokens_of(n, length)), "mask": t % 2 == 0, "xy": np.stack([t, -t], 1).astype(np.float32)}
        | {"name": f"n{n}", "tags": [1] * (n % 3 + 1), "id": n}
        for n, length in enumerate(LENGTHS[:40])
    ]
    url = write_samples(tmp_path, samples)
    batches = list(packed(url, pack=50, sample_transform=transform, pad={"tags": -7}))
    assert tokens_in(batches) == Counter({key: count for key, count in EVERY.items() if key[0] < 40})
    for batch in batches:
        tokens, real, ids = batch["tokens"], batch["segment_ids"] > 0, batch["_id"]
        assert batch["mask"].equal((tokens % 2 == 0) & real)
        assert batch["xy"].equal(torch.stack([tokens, -tokens], 2).float())
        assert batch["name"] == [[f"n{n}" for n in row if n >= 0] for row in ids.tolist()]
        assert batch["tags_lengths"].equal((ids % 3 + 1) * (ids >= 0))
        assert (batch["tags"] == 1).sum(2).equal(batch["tags_lengths"])
        assert transform is None or batch["double"].equal(tokens * 2)
        labels = ss.transforms.causal_lm(mask="mask")(batch)["labels"]
        assert labels.equal(torch.where(batch["mask"] & (batch["position_ids"] > 0), tokens, -100))


def test_skipping_damage_leaves_the_other_tokens(tmp_path):
    url = write_tokens(tmp_path, LENGTHS, block_size=2000)
    shard = next(tmp_path.glob("shard-*"))
    shard.write_bytes(b"\0" * 9 + shard.read_bytes()[9:])
    with pytest.warns(UserWarning, match="Skipping"):
        tokens = tokens_in(packed(url, batch_size=1, on_corrupt="skip"))
    lost = blocks_of(url)[0].ids.stop
    assert tokens == Counter({key: count for key, count in EVERY.items() if key[0] >= lost})


def test_what_cannot_be_packed_is_refused(url, tmp_path):
    for options in ({"batch_size": None}, {"bucket": True}, {"pack": None, "pack_whole": True}, {"pack": 0}):
        with pytest.raises(ss.SettingsError, match="pack"):
            packed(url, **options)
    with pytest.raises(ss.SettingsError, match="--tokenizer"):
        packed(write_samples(tmp_path / "text", [{"text": "ab"}, {"text": "c"}]))
    with pytest.raises(ss.SettingsError, match='changed the length of "tokens"'):
        list(packed(url, sample_transform=lambda sample: {"tokens": sample["tokens"][1:]}))
    crossed = write_samples(tmp_path / "crossed", [{"tokens": [1] * n, "other": [1] * (3 - n)} for n in (1, 2)])
    with pytest.raises(ss.SettingsError, match='"other" is not as long'):
        list(packed(crossed))


def test_packing_without_an_end_token_warns(tmp_path):
    ss.convert([{"text": "some text"}], tmp_path, tokenizer="bytes")
    with pytest.warns(UserWarning, match="--eos"):
        packed(tmp_path)


@slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("varlen", [False, True])
def test_a_samples_loss_is_the_same_packed_and_alone(tmp_path, family, varlen):
    require("transformers")
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=100, initializer_range=0.5, use_cache=False, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    samples = [torch.randint(100, (length,)) for length in (5, 9, 12, 20, 3, 7)]
    url = write_samples(tmp_path, [{"tokens": tokens} for tokens in samples])
    (batch,) = ss.Dataset(url, pack=32, pack_whole=True, batch_size=2, transform=ss.transforms.causal_lm(varlen=varlen))
    alone = sum(model(tokens[None], labels=tokens[None]).loss * (len(tokens) - 1) for tokens in samples)
    assert (model(**batch).loss * (batch["labels"] >= 0).sum()).item() == pytest.approx(alone.item(), rel=1e-5)
    if varlen:
        assert sorted(batch["cu_seq_lens_q"].diff().tolist()) == [3, 5, 7, 9, 12, 20]
        assert batch["max_length_q"] == 20
