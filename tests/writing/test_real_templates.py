"""Chats on every template that TRL ships. Each gets a byte-level tokenizer with the special tokens that it spells."""

import datetime
import importlib.util
import json
import re
from pathlib import Path

import pytest

from tests.full import slow
from tests.writing.chat_job import Job, turn

TRL = importlib.util.find_spec("trl")
FILES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
QUICK = ("gemma4", "glm4moe", "gptoss_training", "qwen3")
TOKEN = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<\uff5c[^<>]+?\uff5c>|</?(?:think|assistant)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]  # Some templates put these together from pieces.
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PORT}}
    for name in ("tide", "wind")
]


def calling(content, *calls, **more):
    made = [
        {"id": f"call{port}", "type": "function", "function": {"name": name, "arguments": {"port": port}}}
        for name, port in calls
    ]
    return turn("assistant", content, tool_calls=made, **more)


def result(name, port):
    return turn("tool", f"Heard{port}", name=name, tool_call_id=f"call{port}")


def thinking(words):
    return {"reasoning_content": words, "thinking": words}


def with_text_arguments(chat):
    chat = json.loads(json.dumps(chat))
    for one in chat:
        for call in one.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return chat


# What the assistant says starts with Said, Mused or Port, and what it is told with Heard.
ASK, AGAIN = turn("user", "Heard1"), turn("user", "Heard2")
ONE, TWO = turn("assistant", "Said1"), turn("assistant", "Said2")
CALLS = [ASK, calling("", ("tide", "PortA")), result("tide", "PortA"), ONE, AGAIN, calling("", ("wind", "PortB"))]
CHATS = {
    "turns": [ASK, ONE, AGAIN, TWO],
    "system": [turn("system", "Heard0"), ASK, ONE],
    "a greeting": [ONE, AGAIN, TWO],
    "reasoning": [ASK, {**ONE, **thinking("Mused1")}, AGAIN, {**TWO, **thinking("Mused2")}],
    "inline reasoning": [ASK, ONE, AGAIN, turn("assistant", "<think>\nMused2\n</think>\n\nSaid2")],
    "two answers in a row": [ASK, ONE, TWO],
    "a late system turn": [ASK, ONE, turn("system", "Heard0"), AGAIN, TWO],
    "calls": CALLS,
    "null content": [ASK, calling(None, ("tide", "PortA")), result("tide", "PortA"), ONE],
    "text arguments": with_text_arguments(CALLS),
    "several calls": [
        ASK,
        calling("Said0", ("tide", "PortA"), ("wind", "PortB")),
        result("tide", "PortA"),
        result("wind", "PortB"),
        calling("", ("tide", "PortC"), **thinking("Mused1")),
        result("tide", "PortC"),
        ONE,
    ],
}


def tools_of(chat):
    return TOOLS if any("tool_calls" in one for one in chat) else None


def words_of(text):
    return set(re.findall(r"Said\d|Mused\d|Heard(?:\d|Port.)|(?<!Heard)(?<!call)Port[A-C]", text))


def needed_words(chat):
    """All the chat's words but for the reasoning of earlier turns."""
    earlier = {one.get("thinking") for one in chat[:-1]}
    return words_of(json.dumps(chat).replace("\\n", " ")) - earlier


def as_parts(chat):
    return [{**one, "content": [{"type": "text", "text": one["content"]}]} if one["content"] else one for one in chat]


class FixedDay(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


def by_transformers(tokenizer, chat):
    """The ids and the mask, or None if the template fails or leaves out a word, with content as text and as parts."""
    has_blocks = "endgeneration" in tokenizer.chat_template
    for form in (chat, as_parts(chat)):
        try:
            made = tokenizer.apply_chat_template(form, tools=tools_of(chat), return_assistant_tokens_mask=has_blocks)
        except Exception:
            continue
        if needed_words(chat) <= words_of(tokenizer.decode(made["input_ids"])):
            return made
    return None


@pytest.fixture(
    scope="module",
    params=[pytest.param(file, id=file.stem, marks=() if file.stem in QUICK else slow) for file in FILES],
)
def converted(request, tmp_path_factory):
    """The job, and the samples of the chats that were not refused, by name."""
    job, template = Job(tmp_path_factory.mktemp("chats")), request.param.read_text(encoding="utf-8")
    job.use(template, specials=sorted({*TOKEN.findall(template), *ROLE_TOKENS, "<s>", "</s>"}))
    records = [{"name": name, "messages": chat, "tools": tools_of(chat)} for name, chat in CHATS.items()]
    samples = job(records, tools="tools", on_error="skip", max_skipped=1)
    return job, {sample["name"]: sample for sample in samples}


def test_no_word_is_lost_and_only_the_assistants_are_learned(converted):
    job, samples = converted
    assert "turns" in samples
    has_blocks = "endgeneration" in (job.model / "chat_template.jinja").read_text(encoding="utf-8")
    for name, sample in samples.items():
        written, learned = words_of(job.text(sample["tokens"])), words_of(" ".join(job.learned(sample)))
        assert needed_words(CHATS[name]) <= written, name
        # A template with blocks decides itself whether reasoning is learned.
        optional = {"Mused1", "Mused2"} - learned if has_blocks else set()
        assert learned == {word for word in written if not word.startswith("Heard")} - optional, name


def test_each_answer_is_learned_with_a_token_that_ends_it_and_without_the_next_header(converted):
    job, samples = converted
    first, last = job.learned(samples["turns"])
    specials = tuple(token.content for token in job.tokenizer.get_added_tokens_decoder().values())
    assert first.rstrip().endswith(specials) and last.rstrip().endswith(specials)
    text = job.text(samples["turns"]["tokens"])
    ending, header = first.partition("Said1")[2].strip(), text.partition(first)[2].partition("Heard2")[0]
    # Where the template has no end token, the header of the next turn is all that a model can stop with.
    assert header.strip() or ending == "<|user|>"
    assert "user" not in ending.lower() or ending == "<|user|>"


def test_arguments_as_json_text_give_the_tokens_of_an_object(converted):
    _, samples = converted
    of_object, of_text = (
        list(samples[name]["tokens"]) if name in samples else None for name in ("calls", "text arguments")
    )
    assert of_text == of_object


@slow
def test_tokens_and_marked_masks_are_those_of_transformers(converted, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedDay)
    job, samples = converted
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    assert by_transformers(tokenizer, CHATS["turns"])
    for name, chat in CHATS.items():
        if name == "text arguments" or (theirs := by_transformers(tokenizer, chat)) is None:
            continue
        ours, count = samples[name], len(theirs["input_ids"])
        assert job.text(ours["tokens"][:count]) == job.text(theirs["input_ids"]), name
        assert list(ours["tokens"][:count]) == theirs["input_ids"], name
        if "assistant_masks" in theirs:
            # Their mask misses a space that is the first token, as its offsets are empty. No model predicts that one.
            assert list(ours["loss_mask"][1:]) == list(map(bool, theirs["assistant_masks"][1:])), name
        else:
            assert job.text(ours["tokens"][count:]) in ("", "<|user|>", "<|observation|>"), name
