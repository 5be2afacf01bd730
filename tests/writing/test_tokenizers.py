"""Special tokens under the defaults, and the record by which appends and merges know how ids were made."""

import json
import shutil

import pytest

import streamshard as ss
from tests.cli.running import failure, output, report
from tests.converting.test_convert import write
from tests.datasets import write_samples
from tests.format.forging import edit_manifest
from tests.golden.pins import FIRST

tokenizers = pytest.importorskip("tokenizers")

START, END, CAT, DOG = 1, 2, 3, 4
WORDS = ["?", "<s>", "</s>", "cat", "dog", "<", "s", ">", "</"]
SPELT_END = [8, 6, 7]
CHAT = [{"chat": [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]}]


def save_tokenizer(path, words=WORDS, frame="<s> $A", normalizer=None):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "?"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if normalizer:
        made.normalizer = normalizer
    made.add_special_tokens(["<s>", "</s>"])
    marks = [("<s>", START), ("</s>", END)]
    made.post_processor = tokenizers.processors.TemplateProcessing(single=frame, special_tokens=marks)
    made.save(str(path))
    return path


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer.json")


def converted(texts, url, tokenizer, **options):
    ss.convert([{"text": text} for text in texts], url, tokenizer=tokenizer, workers=0, **options)
    return [sample["tokens"].tolist() for sample in ss.open(url)]


def as_a_release_wrote_it(url):
    def forget_later_fields(manifest):
        for field, _ in manifest.tokenizer.ListFields():
            if field.name not in ("name", "field", "eos", "vocabulary"):
                manifest.tokenizer.ClearField(field.name)

    edit_manifest(url, forget_later_fields)
    return url


def test_text_that_spells_a_special_token_stays_text(tmp_path, tokenizer):
    assert converted(["cat </s>", ""], tmp_path / "out", tokenizer) == [[START, CAT, *SPELT_END], [START]]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_it_stays_text_even_if_the_model_has_that_token_as_a_piece(tmp_path, kind):
    pieces = ["?", "<", "e", ">", "<e", "<e>", "x"]
    if kind == "unigram":
        model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0)
    else:
        model = tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, [("<", "e"), ("<e", ">")])
    made = tokenizers.Tokenizer(model)
    made.add_special_tokens(["<e>"])
    made.save(str(path := tmp_path / "tokenizer.json"))
    assert converted(["<e>x", "x"], tmp_path / "out", path, eos_token="<e>") == [[4, 3, 6, 5], [6, 5]]


def test_an_input_that_mostly_spells_them_is_refused_until_a_flag_decides(tmp_path, tokenizer):
    raw = write(tmp_path / "a.jsonl", [{"text": "cat"}] * 99 + [{"text": "dog </s>"}] * 100)
    command = ["convert", raw, "--tokenizer", tokenizer, "--overwrite", "-o", tmp_path / "out"]
    for _ in range(2):  # The second time, all the work is there already.
        said = failure(*command)
        assert all(part in said for part in ("100 of 199", "--no-literal-specials", " --literal-specials"))
    for flag, end in (("--literal-specials", SPELT_END), ("--no-literal-specials", [END])):
        output(*command, flag)
        assert ss.open(tmp_path / "out")[-1]["tokens"].tolist() == [START, DOG, *end]


def test_a_minority_that_comes_first_is_not_refused(tmp_path, tokenizer):
    assert len(converted(["</s>"] * 300 + ["cat"] * 300, tmp_path / "out", tokenizer)) == 600


@pytest.mark.parametrize("off", [{"literal_specials": False}, {"no_literal_specials": True}])
def test_a_rendered_text_gets_no_second_start_or_end_token(tmp_path, tokenizer, off):
    texts = ["<s> cat </s>", "cat", ""]
    assert converted(texts, tmp_path / "out", tokenizer, eos=True, **off) == [[START, CAT, END]] * 2 + [[START, END]]


def test_both_halves_of_a_flag_exclude_each_other(tmp_path, tokenizer):
    with pytest.raises(ss.SettingsError, match="exclude each other"):
        converted(["cat"], tmp_path / "out", tokenizer, special_tokens=True, no_special_tokens=True)


OTHERS = {
    "two ids swapped": ({"words": [*WORDS[:3], "dog", "cat", *WORDS[5:]]}, {}, "--tokenizer"),
    "a normalizer": ({"normalizer": tokenizers.normalizers.Lowercase()}, {}, "--tokenizer"),
    "another framing": ({"frame": "$A </s>"}, {}, "framed each text"),
    "no framing": ({}, {"special_tokens": False}, "--no-special-tokens"),
    "an end token": ({}, {"eos": True}, "--eos"),
    "spellings as tokens": ({}, {"literal_specials": False}, "--literal-specials"),
}


@pytest.mark.parametrize(("change", "options", "advice"), OTHERS.values(), ids=OTHERS)
def test_an_append_or_a_merge_refuses_other_ids(tmp_path, tokenizer, change, options, advice):
    converted(["cat"], tmp_path / "a", tokenizer)
    save_tokenizer(tokenizer, **change)
    with pytest.raises(ss.SettingsError, match=advice):
        converted(["cat"], tmp_path / "a", tokenizer, append=True, **options)
    converted(["cat"], tmp_path / "b", tokenizer, **options)
    with pytest.raises(ss.SettingsError, match=advice):
        ss.merge([tmp_path / "a", tmp_path / "b"], tmp_path / "both")


def test_the_same_tokenizer_is_known_under_another_name_and_spelling(tmp_path, tokenizer):
    converted(["cat"], tmp_path / "out", tokenizer)
    definition = json.loads(tokenizer.read_text())
    definition["model"]["vocab"] = dict(reversed(definition["model"]["vocab"].items()))
    definition["truncation"] = {"max_length": 1, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    (copy := tmp_path / "copy.json").write_text(json.dumps(definition, indent=1))
    assert converted(["dog"], tmp_path / "out", copy, append=True) == [[START, CAT], [START, DOG]]


def test_a_tokenizer_keeps_the_digest_that_stored_datasets_have(tmp_path):
    converted(["cat"], tmp_path, FIRST / "raw/tokenizer.json")
    assert report("info", tmp_path)["tokenizer"]["digest"] == "cedd398a3e8cfe9cb0ead441e2ac1b5c"


def test_an_append_refuses_another_chat_template_and_plain_text(tmp_path, tokenizer):
    template = tmp_path / "chat.jinja"
    options = {"chat": "chat", "chat_template": template, "tokenizer": tokenizer, "append": True, "workers": 0}
    template.write_text("{% for m in messages %}<s> {{ m.content }} </s>{% endfor %}")
    for _ in range(2):
        ss.convert(CHAT, tmp_path / "out", **options)
    template.write_text("{% for m in messages %}<s> ? {{ m.content }} </s>{% endfor %}")
    with pytest.raises(ss.SettingsError, match="--chat-template"):
        ss.convert(CHAT, tmp_path / "out", **options)
    with pytest.raises(ss.SettingsError, match="holds chats"):
        converted(["cat"], tmp_path / "out", tokenizer, append=True)
    with pytest.raises(ss.SettingsError, match="loss_mask"):
        write_samples(tmp_path / "out", [{"tokens": [CAT]}], mode="append")


@pytest.mark.parametrize("recorded", [True, False])
def test_no_append_or_merge_leaves_null_tokens(tmp_path, recorded):
    url, with_tokens = tmp_path / "out", {"text": "a", "tokens": [97]}
    if recorded:
        converted(["a"], url, "bytes")
    else:
        write_samples(url, [with_tokens])
    for samples in ([{"text": "b"}], [with_tokens] * 99 + [{"text": "b"}]):
        with pytest.raises(ss.SettingsError, match="--tokenizer"):
            ss.convert(samples, url, append=True, workers=0)
        with pytest.raises(ss.SettingsError, match="--tokenizer"):
            write_samples(url, samples, mode="append")
    with pytest.raises(ss.SettingsError, match="--tokenizer"):
        ss.merge([write_samples(tmp_path / "some", samples), url], tmp_path / "both")
    assert len(ss.open(write_samples(url, [with_tokens], mode="append"))) == 2


def test_an_append_to_an_older_dataset_asks_once_for_the_flags_that_it_cannot_tell(tmp_path, tokenizer):
    url, former = tmp_path / "out", {"special_tokens": False, "literal_specials": False}
    converted(["cat"], url, tokenizer, **former)
    as_a_release_wrote_it(url)
    with pytest.raises(ss.SettingsError, match="--no-special-tokens, and --literal-specials or"):
        converted(["dog"], url, tokenizer, append=True)
    with pytest.raises(ss.SettingsError, match="--tokenizer"):
        converted(["dog"], url, shutil.copy(tokenizer, tmp_path / "unknown.json"), append=True, **former)
    assert converted(["dog"], url, tokenizer, append=True, **former) == [[CAT], [DOG]]
    with pytest.raises(ss.SettingsError, match="framed each text"):
        converted(["dog"], url, tokenizer, append=True, special_tokens=True, literal_specials=False)


def test_an_older_dataset_of_bytes_leaves_nothing_to_ask(tmp_path):
    converted(["a"], tmp_path, "bytes", eos=True)
    assert converted(["b"], as_a_release_wrote_it(tmp_path), "bytes", eos=True, append=True) == [[97, 256], [98, 256]]


def test_an_older_dataset_is_not_merged_with_framed_text(tmp_path, tokenizer):
    for name, framed in (("old", False), ("bare", False), ("framed", True)):
        converted(["cat"], tmp_path / name, tokenizer, special_tokens=framed)
    old = as_a_release_wrote_it(tmp_path / "old")
    with pytest.raises(ss.SettingsError, match="--no-special-tokens"):
        ss.merge([old, tmp_path / "framed"], tmp_path / "both")
    assert ss.merge([old, tmp_path / "bare"], tmp_path / "both") == 2
