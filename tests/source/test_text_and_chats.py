import json
import pickle

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import plain, write_samples

TEXT = [[1, 2, 3], [4, 5], [6, 7, 8, 9]]
CHATS = [([11, 12, 13], [0, 1, 1]), ([14, 15, 16, 17, 18], [0, 0, 0, 1, 1])]
LEARNED = {token: 1 for tokens in TEXT for token in tokens}
LEARNED |= {token: flag for tokens, mask in CHATS for token, flag in zip(tokens, mask, strict=True)}


@pytest.fixture
def text(tmp_path):
    metadata = {"id": 1, "text": "a", "label": 2, "line_numbers": [3, 4]}
    return ss.open(write_samples(tmp_path / "text", [metadata | {"tokens": one} for one in TEXT]))


def chats_with(url, name="loss_mask", dtype=bool, **others):
    samples = []
    for tokens, mask in CHATS:
        values = np.where(mask, tokens, -100) if name == "labels" else np.array(mask)
        samples.append({"id": "a", "messages": [{"role": "user"}], "tokens": tokens, name: values.astype(dtype)})
    return ss.open(write_samples(url, [one | others for one in samples], length="tokens"))


@pytest.fixture
def chats(tmp_path):
    return chats_with(tmp_path / "chats")


def flags_in(batches, name="loss_mask"):
    """The value that a field has beside each token."""
    pairs = (zip(one["tokens"].flatten().tolist(), one[name].flatten().tolist(), strict=True) for one in batches)
    return {token: flag for batch in pairs for token, flag in batch if token}


@pytest.mark.parametrize(
    "options",
    [{}, {"batch_size": 5}, {"max_tokens": 50}, {"batch_size": 2, "pack": 8}, {"batch_size": 2, "on_corrupt": "skip"}],
)
@pytest.mark.parametrize("sample_transform", [None, dict])
def test_text_beside_chats_learns_every_token(text, chats, options, sample_transform):
    for sources in ([text, chats], [chats, text], [ss.mix([text, chats]), text]):
        mixed = pickle.loads(pickle.dumps(ss.mix(sources)))
        assert sorted(mixed.schema.names) == ["loss_mask", "tokens"]
        assert flags_in(ss.Dataset(mixed, sample_transform=sample_transform, **options)) == LEARNED


def test_a_recipe_of_text_and_chats_keeps_the_masks(text, chats):
    recipe = ss.Recipe({"text": text, "chats": chats}, [ss.Phase(steps=12)])
    assert flags_in(ss.Dataset(recipe, batch_size=2)) == LEARNED


def test_converted_text_and_chats_mix_as_they_are(tmp_path, shared_data):
    folder = shared_data / "faults" / "chats"
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}]
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": "Ahoy there", "url": "a"}))
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns, "source": "b"}))
    options = {"tokenizer": folder / "tokenizer" / "tokenizer.json", "workers": 0}
    ss.convert(tmp_path / "text.jsonl", tmp_path / "text", eos=True, eos_token="<end>", **options)
    template = folder / "turn-flags.jinja"
    ss.convert(tmp_path / "chats.jsonl", tmp_path / "chats", chat="messages", chat_template=template, **options)
    document, chat = ss.mix([tmp_path / "text", tmp_path / "chats"])
    assert document["loss_mask"].tolist() == [True] * len(document["tokens"])
    assert chat["loss_mask"].tolist() == ss.open(tmp_path / "chats")[0]["loss_mask"].tolist()


def test_masks_and_labels_follow_from_each_other(tmp_path, text, chats):
    mixed = ss.mix([text, chats, chats_with(tmp_path / "labelled", "labels", np.int8)])
    for sample in mixed:
        tokens = sample["tokens"].tolist()
        assert sample["loss_mask"].tolist() == [LEARNED[token] for token in tokens]
        assert sample["labels"].tolist() == [token if LEARNED[token] else -100 for token in tokens]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_masks_of_different_types_mix(tmp_path, text, chats, dtype):
    mixed = ss.mix([text, chats, chats_with(tmp_path / "other", dtype=dtype)])
    assert mixed[0]["loss_mask"].dtype == dtype
    assert flags_in(ss.Dataset(mixed, batch_size=3, pack=8)) == LEARNED


def test_a_supplied_mask_is_cut_with_its_tokens(text, chats):
    for mixed in (ss.mix([text, chats]).truncate(2), ss.mix([text.truncate(2), chats.truncate(2)])):
        assert plain([one["loss_mask"] for one in mixed.select("loss_mask")]) == [[1, 1]] * 3 + [[0, 1], [0, 0]]
        assert flags_in(ss.Dataset(mixed, batch_size=2, pack=4)).items() <= LEARNED.items()


def test_a_mask_that_was_left_out_is_not_used(chats):
    assert plain([one["loss_mask"] for one in ss.mix([chats.select("tokens"), chats])])[::2] == [[1, 1, 1], [0, 1, 1]]


def test_an_added_mask_is_kept(tmp_path, text):
    url = write_samples(tmp_path / "added", [{"tokens": tokens} for tokens, _ in CHATS])
    ss.add_fields(url, {"loss_mask": [mask for _, mask in CHATS]})
    assert flags_in(ss.Dataset(ss.mix([text, url]), batch_size=5)) == LEARNED


def test_what_cannot_be_supplied_is_refused_and_the_advice_keeps_the_mask(tmp_path, text):
    tags = write_samples(tmp_path / "tags", [{"tokens": one, "labels": [0] * len(one)} for one in TEXT])
    for other in (tags, chats_with(tmp_path / "named", "learn")):
        with pytest.raises(ss.SettingsError, match="Give every source") as error:
            ss.mix([text.select("tokens"), other])
        assert "select" not in str(error.value)
    with pytest.raises(ss.SettingsError, match=r"only one has 'image'.*keep loss_mask"):
        ss.mix([text, chats_with(tmp_path / "seeing", image=b"...")])


def tokenized(folder, words):
    """One text, converted with a tokenizer that numbers these words."""
    tokenizers = pytest.importorskip("tokenizers")
    folder.mkdir()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    tokenizer.save(str(folder / "tokenizer.json"))
    ss.convert([{"text": "a"}], folder / "out", tokenizer=folder / "tokenizer.json", workers=0)
    return folder / "out"


def test_tokens_mix_only_if_their_ids_mean_the_same(tmp_path):
    first, same, swapped = (tokenized(tmp_path / str(n), words) for n, words in enumerate(["?ab", "?ab", "?ba"]))
    assert len(ss.mix([first, same])) == 2
    with pytest.raises(ss.SettingsError, match="'tokens' comes from the tokenizer"):
        ss.mix([ss.mix([first, same]), swapped])
