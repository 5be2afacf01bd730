"""fastokens beside the reference. They differ on `^` in a pattern, which only the reference matches at every line."""

import json
import sys

import pytest

import streamshard as ss
from tests.cli.running import fingerprint_of, run
from tests.converting.test_convert import stored, write
from tests.internals.writing import check_little_of_fastokens, split_into_small_tasks
from tests.specified import files_of_shard, shards_of

pytest.importorskip("fastokens")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.skipif(not tokenizers.__version__.startswith("0."), reason="1.0 is fast by itself")

DIFFERS, AGREES = "one\nqz", "two qz"
# Special tokens, white space, contractions, marks that combine, scripts without spaces, and emoji.
AWKWARD = ["", "</s>", "</S></s", " " * 100, "\r\n", "'LL", "e\u0301", "\u4e2d\u6587", "\U0001f469\u200d\U0001f4bb"]
AWKWARD += [*map(chr, range(256)), "\u2028", "\u3000", "\ufeff", "\ufffd", "\u2581", "\U000e0080"]


def save_tokenizer(path, pattern="^q"):
    alphabet, merges = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), [("q", "z"), ("a", "Ċ")]
    vocabulary = {token: id for id, token in enumerate([*alphabet, *map("".join, merges)])}
    made, steps = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges)), tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(pattern), "isolated")
    made.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    made.add_special_tokens(["<s>", "</s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(vocabulary))])
    made.save(str(path))
    return path


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer.json")


@pytest.fixture
def many_tasks(monkeypatch):
    """Small inputs become many tasks, of which little is checked."""
    split_into_small_tasks(monkeypatch, 20_000)
    check_little_of_fastokens(monkeypatch)


def samples(texts):
    return [{"text": text} for text in texts]


def late_difference():
    """The check passes over the one text that differs in the first task, and meets those at the end."""
    return [DIFFERS if n == 100 or n >= 4000 else f"{AGREES} {n}" for n in range(6000)]


def reference_ids(tokenizer, texts, framed=True):
    encodings = tokenizers.Tokenizer.from_file(str(tokenizer)).encode_batch(texts, add_special_tokens=framed)
    return [one.ids for one in encodings]


def tokens_in(url):
    return [sample["tokens"] for sample in stored(url)]


def library(done):
    return done.tokenized_with.split()[0]


class Stop(Exception):
    pass


def stop_after(count):
    def progress(done):
        if done.samples >= count:
            raise Stop

    return progress


@pytest.mark.parametrize("options", [{}, {"eos": True}, {"special_tokens": False}, {"literal_specials": False}])
def test_both_libraries_give_the_same_dataset(tmp_path, tokenizer, options):
    embedded = [f"{piece}a{piece}b  {piece}  1{piece}'s\n{piece}{piece} " for piece in AWKWARD if piece != "q"]
    raw = write(tmp_path / "a.jsonl", samples([*AWKWARD, *embedded, AGREES * 5000]))
    fast = ss.convert(raw, tmp_path / "fast", tokenizer=tokenizer, **options)
    slow = ss.convert(raw, tmp_path / "slow", tokenizer=tokenizer, reference_tokenizer=True, **options)
    assert (library(fast), library(slow)) == ("fastokens", "tokenizers")
    assert fingerprint_of(tmp_path / "fast") == fingerprint_of(tmp_path / "slow")


def test_the_command_names_the_library(tmp_path, tokenizer):
    command = ["convert", write(tmp_path / "a.jsonl", samples([AGREES])), "--tokenizer", tokenizer, "-o"]
    assert "Tokenized with fastokens" in run(*command, tmp_path / "a").stderr
    assert "Tokenized with tokenizers" in run(*command, tmp_path / "b", "--reference-tokenizer").stderr


@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_difference_leaves_no_ids_of_fastokens(tmp_path, tokenizer, many_tasks, workers):
    texts, out = late_difference(), tmp_path / "out"
    with pytest.warns(UserWarning, match=r"starts with 'one\\nqz'.*starts again") as caught:
        done = ss.convert(write(tmp_path / "a.jsonl", samples(texts)), out, tokenizer=tokenizer, workers=workers)
    assert (library(done), done.reused, caught[0].filename) == ("tokenizers", 0, __file__)
    assert tokens_in(out) == reference_ids(tokenizer, texts)
    files = {file.name for shard in shards_of(out) for file in files_of_shard(shard)}
    assert {path.name for path in out.rglob("*") if path.is_file()} == {*files, "manifest.pb"}


def test_a_conversion_goes_on_after_a_stop(tmp_path, tokenizer, many_tasks):
    texts, options = [f"{AGREES} {n}" for n in range(4000)], {"tokenizer": tokenizer, "workers": 0}
    raw = write(tmp_path / "a.jsonl", samples(texts))
    with pytest.raises(Stop):
        ss.convert(raw, tmp_path / "out", progress=stop_after(2500), **options)
    done = ss.convert(raw, tmp_path / "out", **options)
    assert library(done) == "fastokens" and done.reused
    assert tokens_in(tmp_path / "out") == reference_ids(tokenizer, texts)


def test_a_conversion_that_had_started_again_goes_on_with_the_reference(tmp_path, tokenizer, many_tasks):
    texts, options = late_difference(), {"tokenizer": tokenizer, "workers": 0}
    raw = write(tmp_path / "a.jsonl", samples(texts))
    with pytest.warns(UserWarning, match="starts again"), pytest.raises(Stop):
        ss.convert(raw, tmp_path / "out", progress=stop_after(6000), **options)
    with pytest.warns(UserWarning, match="starts again"):
        done = ss.convert(raw, tmp_path / "out", **options)
    assert library(done) == "tokenizers" and done.reused
    assert tokens_in(tmp_path / "out") == reference_ids(tokenizer, texts)


def test_asking_for_the_reference_reuses_nothing_of_fastokens(tmp_path, tokenizer, many_tasks):
    texts, options = late_difference(), {"tokenizer": tokenizer, "workers": 0}
    raw = write(tmp_path / "a.jsonl", samples(texts))
    with pytest.raises(Stop):
        ss.convert(raw, tmp_path / "out", progress=stop_after(2000), **options)
    assert not ss.convert(raw, tmp_path / "out", reference_tokenizer=True, **options).reused
    assert tokens_in(tmp_path / "out") == reference_ids(tokenizer, texts)


@pytest.mark.parametrize("texts", [[AGREES, DIFFERS], [DIFFERS + " and more" * 10_000]], ids=["few", "long"])
def test_a_few_short_texts_and_the_start_of_a_long_one_are_checked(tmp_path, tokenizer, texts):
    with pytest.warns(UserWarning, match="starts again"):
        ss.convert(samples(texts), tmp_path / "out", tokenizer=tokenizer)
    assert tokens_in(tmp_path / "out") == reference_ids(tokenizer, texts)


def test_a_difference_on_a_probe_rules_fastokens_out(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer.json", "^a")
    with pytest.warns(UserWarning, match="tokenizers does the work") as caught:
        done = ss.convert(samples([AGREES]), tmp_path / "out", tokenizer=tokenizer)
    assert (library(done), caught[0].filename) == ("tokenizers", __file__)


def test_a_difference_in_an_iterable_publishes_nothing(tmp_path, tokenizer):
    with pytest.raises(ss.StreamshardError, match="reference_tokenizer=True"):
        ss.convert(iter(samples([AGREES, DIFFERS])), tmp_path / "out", tokenizer=tokenizer)
    assert not (tmp_path / "out" / "manifest.pb").exists()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reason", ["not installed", "unknown normalizer"])
def test_the_reference_works_quietly_where_fastokens_cannot(tmp_path, tokenizer, monkeypatch, reason):
    if reason == "not installed":
        monkeypatch.setitem(sys.modules, "fastokens", None)
        save_tokenizer(tokenizer, "^q|unseen")  # One that this process has not loaded before.
    else:
        normalizer = json.loads(tokenizers.normalizers.BertNormalizer().__getstate__())
        tokenizer.write_text(json.dumps({**json.loads(tokenizer.read_text()), "normalizer": normalizer}))
    assert library(ss.convert(samples([DIFFERS]), tmp_path / "out", tokenizer=tokenizer)) == "tokenizers"
    assert tokens_in(tmp_path / "out") == reference_ids(tokenizer, [DIFFERS])


def test_a_chat_is_left_to_the_reference(tmp_path, tokenizer):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": DIFFERS}]
    options = {"chat": "chat", "text": "text", "chat_template": template, "tokenizer": tokenizer}
    assert library(ss.convert([{"chat": chat, "text": AGREES}], tmp_path / "out", **options)) == "fastokens"
    (sample,), (asked, said) = (
        stored(tmp_path / "out"),
        reference_ids(tokenizer, ["<s>hi</s><s>", f"{DIFFERS}</s>"], framed=False),
    )
    assert sample["chat_tokens"] == asked + said
    assert sample["chat_loss_mask"] == [False] * len(asked) + [True] * len(said)
