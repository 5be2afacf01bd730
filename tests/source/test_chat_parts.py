"""A part of a prompt, or a mark on a part of an answer, is never passed over."""

import pytest

import streamshard as ss

TEMPLATE = "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}<end>{% endfor %}"


def chat_text(tmp_path, record, transform=None, **options):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    options |= {"tokenizer": "bytes", "chat_template": str(template), "overwrite": True, "workers": 0}
    ss.convert([record], tmp_path / "out", transform, **options)
    return bytes(ss.open(tmp_path / "out")[0]["tokens"].tolist()).decode()


@pytest.mark.parametrize("rest", [{"input": "Bonjour"}, {"context": "Bonjour"}, {"history": [["Bonjour", "Hi"]]}])
def test_the_rest_of_a_prompt_is_joined_or_dropped(tmp_path, rest):
    (name,) = rest
    record, options = {"instruction": "Translate.", "output": "Hello"}, {"prompt": "instruction", "chat": "output"}
    with pytest.raises(ss.SettingsError, match=f"--drop {name}"):
        chat_text(tmp_path, record | rest, **options)
    alone = "<user>Translate.<end><assistant>Hello<end>"
    assert chat_text(tmp_path, record | rest, drop=name, **options) == alone
    assert chat_text(tmp_path, record | {name: ""}, **options) == alone
    joined = chat_text(tmp_path, record | rest, lambda one: one | {"instruction": "Translate Bonjour."}, **options)
    assert joined == "<user>Translate Bonjour.<end><assistant>Hello<end>"


@pytest.mark.parametrize("name", ["question", "instruction"])
def test_an_answer_is_not_learned_without_its_question(tmp_path, name):
    with pytest.raises(ss.SettingsError, match=f"--prompt {name}"):
        chat_text(tmp_path, {name: "Why?", "messages": [{"role": "assistant", "content": "So."}]}, chat="messages")


@pytest.mark.parametrize(
    "answer",
    [
        {"content": [{"type": "text", "text": "No. ", "train": False}, {"type": "text", "text": "Yes."}]},
        {"content": "No. Yes.", "train_detail": [{"begin_offset": 0, "end_offset": 3, "train": False}]},
    ],
)
def test_a_turn_that_is_only_partly_learned_is_refused(tmp_path, answer):
    turns = [{"role": "user", "content": "Well?"}, {"role": "assistant", **answer}]
    with pytest.raises(ss.InputError, match="a part of a turn"):
        chat_text(tmp_path, {"messages": turns}, chat="messages")
