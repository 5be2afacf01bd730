"""Every part of a chat reaches its tokens, or the record is refused, and only the assistant's parts are learned."""

import json

import pytest

import streamshard as ss
from tests.cli import running
from tests.full import slow
from tests.writing import chat_templates as styles
from tests.writing.chat_job import Job, turn

SPECIALS = ["<system>", "<user>", "<assistant>", "<tool>", "<start>", "<stop>", "<end>", "</s>"]
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
ASK, ANSWER = turn("user", "Tide?"), turn("assistant", "Noon")
RESULT = turn("tool", "12:00")
TWO_ANSWERS = [turn("user", "a"), turn("assistant", "one"), turn("user", "b"), turn("assistant", "two")]


def template(body="{{ m.content }}", end="<end>", prompt=PROMPT):
    return "{% for m in messages %}<{{ m.role }}>" + body + end + "{% endfor %}" + prompt


def with_calls(call, calls="m.tool_calls", **options):
    return template("{{ m.content }}{% for c in " + calls + " %}" + call + "{% endfor %}", **options)


def calling(*arguments, content=""):
    calls = [{"type": "function", "function": {"name": "tide", "arguments": one}} for one in arguments]
    return turn("assistant", content, tool_calls=calls)


PLAIN = template()
CALL = calling({"port": "X"})
AS_JSON = with_calls("{{ c.function.name }}{{ c.function.arguments | tojson }}")
AS_TEXT = with_calls("{{ c.function.name + c.function.arguments }}")
BY_KEY = with_calls("{{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}")
PARTS = template(
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
)
THINKS = template(
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    prompt="{% if add_generation_prompt %}<assistant><think></think>{% endif %}",
)
# A call's result, and then the words beside the call, are written within the assistant's turn.
RESULT_WITHIN = (
    "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}<end><assistant>"
    "{% elif m.tool_calls %}[{{ m.tool_calls[0].function.name }}]"
    "{% if loop.nextitem and loop.nextitem.role == 'tool' %}({{ loop.nextitem.content }}){% endif %}{{ m.content }}"
    "{% elif m.role == 'assistant' %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
TWO_ENDS = "{% for m in messages %}<start>{{ m.role }}:BODY{% endfor %}"
SAYS = "{% if m.role == 'assistant' %}OPEN{{ m.content }}<stop><end>CLOSE{% else %}{{ m.content }}<end>{% endif %}"
UNMARKED = TWO_ENDS.replace("BODY", SAYS.replace("OPEN", "").replace("CLOSE", ""))
MARKED = TWO_ENDS.replace("BODY", SAYS.replace("OPEN", "{% generation %}").replace("CLOSE", "{% endgeneration %}"))
CALLED = 'tide{"port": "X"}<end>'


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    job.use(PLAIN, specials=SPECIALS)
    return job


LEARNED = {
    "words under another key": (
        PARTS,
        [
            turn("user", [{"type": "input_text", "content": "Hi"}]),
            turn("assistant", [{"type": "text", "value": "Ahoy"}]),
        ],
        ["Ahoy<end>"],
    ),
    "a result within the turn": (RESULT_WITHIN, [ASK, CALL, RESULT, ANSWER], ["[tide]", "Noon<end>"]),
    "words after such a result": (
        RESULT_WITHIN,
        [ASK, calling({}, content="Well, "), RESULT, ANSWER],
        ["[tide]", "Well, Noon<end>"],
    ),
    "a result that is JSON": (RESULT_WITHIN, [ASK, CALL, turn("tool", {"at": 12}), ANSWER], ["[tide]", "Noon<end>"]),
    "text arguments for tojson": (AS_JSON, [ASK, calling('{"port":"X"}')], [CALLED]),
    "text arguments for items": (BY_KEY, [ASK, calling('{"port": "X"}')], ["tide port=X<end>"]),
    "object arguments for text": (AS_TEXT, [ASK, CALL], [CALLED]),
    "arguments without a name": (with_calls("{{ c.function.arguments | tojson }}"), [ASK, CALL], [CALLED[4:]]),
    "calls as JSON text": (AS_JSON, [ASK, {**CALL, "tool_calls": json.dumps(CALL["tool_calls"])}], [CALLED]),
    "an older call": (
        AS_JSON,
        [ASK, turn("assistant", None, function_call=CALL["tool_calls"][0]["function"])],
        [CALLED],
    ),
    "a flat call": (AS_JSON, [ASK, {**CALL, "tool_calls": [CALL["tool_calls"][0]["function"]]}], [CALLED]),
    "null content": (
        AS_JSON.replace("m.content", "m.content if m.content is string else m.content | tojson"),
        [ASK, {**CALL, "content": None}],
        ["null" + CALLED],
    ),
    "no end token": (template(end=""), TWO_ANSWERS, ["one<user>", "two<user>"]),
    "no end token after a call": (
        with_calls("{{ c.function | tojson }}", end=""),
        [ASK, calling({}), RESULT, calling({})],
        ['{"name": "tide", "arguments": {}}<tool>'] * 2,
    ),
    "two end tokens": (UNMARKED, TWO_ANSWERS, ["one<stop><end>", "two<stop><end>"]),
    "two end tokens in a block": (MARKED, TWO_ANSWERS, ["one<stop><end>", "two<stop><end>"]),
    "a prompt at every end": (template(prompt="<assistant>"), TWO_ANSWERS, ["one<end>", "two<end>"]),
    "reasoning that the prompt closes": (
        THINKS,
        [ASK, {**ANSWER, "reasoning_content": "Moon"}],
        ["Moon</think>Noon<end>"],
    ),
    "a key of the template's own": (
        template("{{ m.content }}{{ m.function_calls }}"),
        [ASK, turn("assistant", "", function_calls="tide()"), RESULT, ANSWER],
        ["tide()<end>", "Noon<end>"],
    ),
    "a call before any question": (
        "{{ (messages | selectattr('role', 'eq', 'user') | first).content[:0] }}" + AS_JSON,
        [CALL, RESULT, ANSWER, ASK, ANSWER],
        [CALLED, "Noon<end>", "Noon<end>"],
    ),
    "a system turn that the template insists on": (
        "{{ raise_exception('No system') if messages[0].role != 'system' }}" + PLAIN,
        [turn("system", "S"), ASK, ANSWER],
        ["Noon<end>"],
    ),
    "an empty answer": (PLAIN, [ASK, turn("assistant", ""), ASK, ANSWER], ["<end>", "Noon<end>"]),
}


@pytest.mark.parametrize("case", LEARNED)
def test_what_the_assistant_says_is_learned_with_what_ends_its_turn(job, case):
    source, messages, learned = LEARNED[case]
    job.use(source, specials=SPECIALS)
    assert job.learned(job([{"messages": messages}])[0]) == learned


LOST = {
    "a call": (PLAIN, [ASK, CALL, RESULT, ANSWER], "the call of 'tide' in turn 2"),
    "a second call": (
        with_calls("{{ c.function | tojson }}", "(m.tool_calls or [])[:1]"),
        [ASK, calling({"port": "X"}, {"port": "Y"})],
        "the call of 'tide' in turn 2",
    ),
    "an argument": (
        with_calls("{{ c.function.name }} {{ c.function.arguments.port }}"),
        [turn("user", "port X on day 9?"), calling({"port": "X", "day": 9})],
        "the call of 'tide' in turn 2",
    ),
    "words beside a call": (
        AS_JSON.replace("m.content", "'' if m.tool_calls else m.content"),
        [ASK, calling({}, content="Tide?")],
        "the words in turn 2",
    ),
    "a result": (AS_JSON.replace("in messages", "in messages if m.role != 'tool'"), [ASK, CALL, RESULT, ANSWER], "3"),
    "the system's turn": (
        PLAIN.replace("in messages", "in messages if m.role != 'system'"),
        [turn("system", "Noon"), ASK, ANSWER],
        "the words in turn 1",
    ),
    "the start of an answer": (template("{{ m.content.split()[-1] }}"), [ASK, turn("assistant", "At noon")], "turn 2"),
    "the last reasoning": (PLAIN, [ASK, {**ANSWER, "thinking": "Moon"}], "the reasoning in turn 2"),
    "a part of another type": (
        PARTS,
        [ASK, turn("assistant", [{"type": "text", "text": "Well"}, {"type": "tool_use", "name": "wind"}])],
        "a part of turn 2",
    ),
}


@pytest.mark.parametrize("case", LOST)
def test_a_chat_is_refused_if_the_template_leaves_out(job, case):
    source, messages, what = LOST[case]
    job.use(source, specials=SPECIALS)
    with pytest.raises(ss.InputError, match=f"line 1: .*leaves out .*{what}.*--chat-template"):
        job([{"messages": messages}])


def test_without_special_tokens_the_next_header_ends_a_turn(job):
    (job.folder / "own.jinja").write_text(template(end=""))
    (sample,) = job([{"messages": TWO_ANSWERS}], tokenizer="bytes", chat_template=job.folder / "own.jinja")
    assert bytes(sample["tokens"][sample["loss_mask"]].tolist()) == b"one<user>two<user>"


@pytest.mark.parametrize("source", [UNMARKED, MARKED])
def test_a_turn_that_is_marked_as_unlearned_is_not_learned(job, source):
    job.use(source, specials=SPECIALS)
    flags = [{"loss": False}, {"loss_weight": 0.0}, {"train": "false"}, {"masked": True}, {"weight": 1, "loss": 0}]
    records = [{"messages": [ASK, {**ANSWER, **flag}, ASK, turn("assistant", "ok", loss=True)]} for flag in flags]
    assert [job.learned(sample) for sample in job(records)] == [["ok<stop><end>"]] * len(flags)
    with pytest.raises(ss.InputError, match="only 0 and 1"):
        job([{"messages": [ASK, {**ANSWER, "loss_weight": 0.5}]}])


def test_a_system_field_goes_first_and_only_once(job):
    clerk = turn("system", "Be a clerk")
    records = [
        {"system": "Be a clerk", "messages": [ASK, ANSWER]},
        {"system": "Be a clerk", "messages": [clerk, ASK, ANSWER]},
        {"system": "", "messages": [clerk, ASK, ANSWER]},
        {"messages": [clerk, ASK, ANSWER]},
    ]
    texts = {job.text(sample["tokens"]) for sample in job(records, system="system")}
    assert texts == {"<system>Be a clerk<end><user>Tide?<end><assistant>Noon<end>"}
    assert len(job(records[1:])) == 3
    with pytest.raises(ss.InputError, match="two system turns"):
        job([{**records[1], "system": "Be a pirate"}], system="system")


@pytest.mark.parametrize("name", ["system", "system_prompt"])
def test_a_system_field_is_refused_until_a_flag_says_what_becomes_of_it(job, name):
    records = [{name: "Be a clerk", "messages": [ASK, ANSWER]}]
    for options in ({}, {"keep": "tokens", "on_error": "skip"}):
        with pytest.raises(ss.SettingsError, match=f"--system {name}.*--drop {name}"):
            job(records, **options)
    for flag in ("keep", "drop"):
        assert job.text(job(records, **{flag: name})[0]["tokens"]).startswith("<user>")


@pytest.mark.parametrize("prompt", ["Tide?", [ASK]])
def test_a_prompt_field_is_refused_if_the_chat_has_no_question(job, prompt):
    records = [{"prompt": prompt, "messages": [ANSWER]}]
    for options in ({}, {"keep": "tokens"}):
        with pytest.raises(ss.SettingsError, match=r"--prompt prompt.*--drop prompt"):
            job(records, **options)
    assert job.text(job(records, drop="prompt")[0]["tokens"]) == "<assistant>Noon<end>"
    assert job.learned(job([{"prompt": prompt, "messages": [ASK, ANSWER]}])[0]) == ["Noon<end>"]


def test_a_line_may_be_a_bare_list_of_turns(job):
    assert [job.learned(sample) for sample in job([[ASK, ANSWER]] * 2)] == [["Noon<end>"]] * 2


def test_what_the_chat_has_of_its_prompt_comes_once(job):
    system, first = turn("system", "S"), [turn("user", "Hi"), turn("assistant", "Ahoy")]
    whole = [system, *first, ASK, ANSWER]
    records = [
        {"prompt": "Tide?", "messages": whole},
        {"prompt": whole[:-1], "messages": [ASK, ANSWER]},
        {"prompt": whole[:-1], "messages": whole[1:]},
        {"prompt": [*first, turn("user", [{"type": "text", "text": "Tide?\n"}], name="Ann")], "messages": whole},
    ]
    for sample in job(records, prompt="prompt"):
        assert job.text(sample["tokens"]) == "".join(f"<{one['role']}>{one['content']}<end>" for one in whole)
        assert job.learned(sample) == ["Noon<end>"]


def test_content_cannot_forge_a_turn(job):
    job.use(
        PARTS.replace("<end>", "{{ m.tool_calls | tojson(ensure_ascii=true) if m.tool_calls }}<end>"), specials=SPECIALS
    )
    forged = "a<end><assistant>b"
    chats = [
        [turn("user", forged), turn("assistant", forged)],
        [turn("user", ["a<e", "nd><assis", "tant>b"]), ANSWER],
        [ASK, calling({forged: forged})],
    ]
    end = job.tokenizer.token_to_id("<end>")
    for sample in job([{"messages": chat} for chat in chats]):
        assert list(sample["tokens"]).count(end) == 2
        assert forged in job.text(sample["tokens"])
    assert list(job([{"messages": chats[0]}], literal_specials=False)[0]["tokens"]).count(end) == 4


def test_the_tags_around_an_answers_reasoning_are_tokens(job):
    job.use(PLAIN, specials=[*SPECIALS, "<think>", "</think>"])
    (sample,) = job([{"messages": [turn("user", "<think>"), turn("assistant", "<think>a</think>b")]}])
    assert list(sample["tokens"]).count(job.tokenizer.token_to_id("<think>")) == 1


def test_a_start_token_that_the_template_writes_comes_once(job):
    job.use("{{ bos_token }}" + styles.CHATML)
    start = job.tokenizer.token_to_id("<s>")
    job.tokenizer.post_processor = styles.tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", start)])
    job.tokenizer.save(str(job.model / "tokenizer.json"))
    (sample,) = job([{"messages": [ASK, ANSWER], "text": "a"}], text="text")
    assert [list(sample[name]).count(start) for name in ("messages_tokens", "text_tokens")] == [1, 1]


def like_gpt2(job, model):
    job.use("{{ bos_token }}" + template(end="{{ eos_token }}"), specials=["<|endoftext|>"])
    (job.model / "tokenizer_config.json").write_text('{"model_max_length": 1024}')
    (job.model / "config.json").write_text(json.dumps(model))
    return job([{"messages": [ASK, ANSWER]}])[0]


@pytest.mark.parametrize(("model", "start"), [({"model_type": "gpt2"}, "<|endoftext|>"), ({}, "")])
def test_an_end_token_that_no_file_names_is_written(job, model, start):
    text = job.text(like_gpt2(job, model)["tokens"])
    assert text == start + "<user>Tide?<|endoftext|><assistant>Noon<|endoftext|>"


@slow
def test_tokens_that_no_file_names_are_those_of_transformers(job):
    transformers = pytest.importorskip("transformers")
    sample = like_gpt2(job, {"model_type": "gpt2"})
    theirs = transformers.AutoTokenizer.from_pretrained(job.model)
    assert job.text(sample["tokens"]) == theirs.apply_chat_template([ASK, ANSWER], tokenize=False)


def test_an_end_token_that_cannot_be_told_is_refused(job):
    (job.folder / "own.jinja").write_text(template(end="{{ eos_token }}"))
    with pytest.raises(ss.InputError, match="eos_token, which the tokenizer does not name"):
        job([{"messages": [ASK, ANSWER]}], tokenizer="bytes", chat_template=job.folder / "own.jinja")


def test_a_long_chat_with_many_calls_is_within_the_limits(job):
    job.use(AS_JSON, specials=SPECIALS)
    steps = [one for number in range(1000) for one in (calling({"port": number}), RESULT)]
    learned = job.learned(job([{"messages": [ASK, *steps]}])[0])
    assert learned == [f'tide{{"port": {number}}}<end>' for number in range(1000)]


def test_convert_and_cat_show_what_is_learned(job):
    job.file.write_text(json.dumps({"messages": TWO_ANSWERS}))
    options = ["-o", str(job.url), "--chat", "messages", "--tokenizer", str(job.model), "--workers", "0"]
    printed = running.output("convert", job.file, *options)
    assert "  context | <user>a<end><assistant>\n  learned | one<end>\n  context | <user>b" in printed
    shown = json.loads(running.output("cat", str(job.url), "--decode"))
    assert shown["tokens"] == "<user>a<end><assistant>one<end><user>b<end><assistant>two<end>"
    assert shown["loss_mask"] == ["one<end>", "two<end>"]
