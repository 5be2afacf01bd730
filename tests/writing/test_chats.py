import itertools
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli import running
from tests.full import slow
from tests.specified import manifest_of
from tests.writing import chat_templates as styles
from tests.writing.chat_job import Job, turn


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


SHORT = [turn("user", "hi"), turn("assistant", "hello")]
ECHO = [
    turn("system", "Be brief."),
    turn("user", "Say: the café is ☕"),
    turn("assistant", "the café is ☕"),
    turn("user", "the café is ☕"),
    turn("assistant", " user is "),
]
CALLS = [turn("user", "go"), call(b="<é>", a=None), turn("tool", "1"), call(b=[2]), turn("tool", "2"), SHORT[1]]
CALLED = ['{"name": "f", "arguments": {"b": "<é>", "a": null}}', '{"name": "f", "arguments": {"b": [2]}}']
THINKING = [SHORT[0], turn("assistant", "<think>a</think>b"), SHORT[0], turn("assistant", "<think>c</think>d")]
DEFINED = [{"type": "function", "function": {"name": "f", "parameters": {"z": "<é>", "a": 1}}}]
END = "<|im_end|>"
CASES = {
    "chatml": (styles.CHATML, ECHO, ["the café is ☕" + END, " user is " + END]),
    "trimming": (styles.TRIMMING, ECHO, ["the café is ☕" + END, "user is" + END]),
    "generation": (styles.GENERATION, ECHO, ["the café is ☕" + END, " user is " + END]),
    "short generation": (styles.SHORT_GENERATION, ECHO, ["the café is ☕" + END, " user is " + END]),
    "headers": (styles.HEADERS, ECHO, ["the café is ☕<|eot|>", " user is <|eot|>"]),
    "headers with calls": (styles.HEADERS, CALLS, [*(one + "<|eom|>" for one in CALLED), "hello<|eot|>"]),
    "inst": (styles.INST, ECHO, ["the café is ☕</s>", " user is </s>"]),
    "tools": (styles.TOOLS, CALLS, [*(f"<call>{one}</call>{END}" for one in CALLED), "hello" + END]),
    "named results": (styles.NAMED_RESULTS, CALLS, [*(f"<call>{one}</call>{END}" for one in CALLED), "hello" + END]),
    "reasoning": (styles.REASONING, THINKING, ["b" + END, "<think>c</think>d" + END]),
    "no reasoning": (styles.REASONING, SHORT * 2, ["hello" + END, "<think></think>hello" + END]),
    "reasoning apart": (
        styles.REASONING,
        [SHORT[0], turn("assistant", "b", thinking="a")],
        ["<think>a</think>b" + END],
    ),
    "parts": (styles.PARTS, [turn(one["role"], [{"type": "text", "text": "a"}]) for one in SHORT], ["a" + END]),
}


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_the_mask_covers_what_the_assistant_says_and_the_end_of_its_turn(job, case):
    template, messages, learned = CASES[case]
    job.use(template)
    (sample,) = job([{"messages": messages, "tools": DEFINED}], tools="tools")
    assert job.learned(sample) == learned


@slow
@pytest.mark.parametrize("case", CASES)
def test_the_tokens_are_those_of_apply_chat_template(job, case):
    transformers = pytest.importorskip("transformers")
    template, messages, _ = CASES[case]
    job.use(template)
    theirs = transformers.AutoTokenizer.from_pretrained(job.model)
    samples = job([{"messages": messages, "tools": DEFINED}, {"messages": messages}], tools="tools")
    for sample, tools in zip(samples, (DEFINED, None), strict=True):
        assert list(sample["tokens"]) == theirs.apply_chat_template(messages, tools=tools, return_dict=False)


def test_every_form_of_a_chat_gives_the_same_tokens_and_is_kept_as_json(job):
    forms = [
        SHORT,
        [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}],
        [
            turn("user", [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]),
            {**SHORT[1], "tool_calls": None},
        ],
    ]
    for template in (styles.CHATML, styles.TRIMMING, styles.PARTS):
        job.use(template)
        samples = job([{"messages": form} for form in (*forms, json.dumps(SHORT))])
        assert {job.text(sample["tokens"]) for sample in samples} == {
            f"<|im_start|>user\nhi{END}\n<|im_start|>assistant\nhello{END}\n"
        }
        assert [json.loads(sample["messages"]) for sample in samples] == [*forms, SHORT]
    assert ss.open(job.url).schema.field("loss_mask").type == pa.list_(pa.bool_())
    assert set(job([{"messages": SHORT, "id": 1}], keep="tokens")[0]) == {"tokens", "loss_mask"}


def test_tool_arguments_in_a_table_gain_no_null_keys(job):
    job.use(styles.TOOLS)
    rows = [{"messages": [SHORT[0], call(**{key: 1})]} for key in "ab"]
    pq.write_table(pa.Table.from_pylist(rows), job.folder / "a.parquet")
    assert [job.learned(sample) for sample in job(job.folder / "a.parquet")] == [
        [f'<call>{{"name": "f", "arguments": {{"{key}": 1}}}}</call>{END}'] for key in "ab"
    ]


@pytest.mark.parametrize("template", [styles.CHATML, styles.GENERATION])
def test_a_prompt_goes_before_each_chat_and_is_not_learned(job, template):
    job.use(template)
    records = [
        {"prompt": [*SHORT, SHORT[0]], "chosen": "yes", "rejected": [turn("assistant", "[no]")]},
        {"prompt": "hi", "chosen": [SHORT[0], turn("assistant", "yes")], "rejected": "[no]"},
    ]
    samples = job(records, chat=["chosen", "rejected"], prompt="prompt")
    for sample, asked in zip(samples, (2, 1), strict=True):
        assert (job.learned(sample, "chosen_"), job.learned(sample, "rejected_")) == (["yes" + END], ["[no]" + END])
        assert job.text(sample["chosen_tokens"]).count("user\nhi") == asked
    indexing = manifest_of(job.url).indexing
    assert (indexing.length, indexing.further_lengths) == ("chosen_tokens", ["rejected_tokens"])


def test_a_token_that_is_partly_the_assistants_is_learned(job):
    (sample,) = job([{"messages": [SHORT[0], turn("assistant", "\n the"), *SHORT]}])
    assert job.learned(sample) == ["\n\n the" + END, "hello" + END]


def test_a_turn_with_no_weight_is_not_learned(job):
    assert job.learned(job([{"messages": [SHORT[0], turn("assistant", "a", weight=0), *SHORT]}])[0]) == ["hello" + END]


def test_several_texts_are_stored_decoded_and_checked_in_a_mix(job):
    (job.folder / "a.csv").write_text("en,de\n12,zwölf\n")
    run = ["convert", str(job.folder / "a.csv"), "--text", "en", "--text", "de", "--eos", "--drop", "de", "--workers=0"]
    urls = [str(job.folder / name) for name in ("bytes", "other")]
    for url, tokenizer in zip(urls, ("bytes", str(job.model)), strict=True):
        running.output(*run, "-o", url, "--tokenizer", tokenizer)
    shown = json.loads(running.output("cat", urls[0], "--decode"))
    assert shown == {"en": "12", "en_tokens": "12<eos>", "de_tokens": "zwölf<eos>"}
    assert "de_tokens" in running.output("info", urls[0])
    with pytest.raises(ss.SettingsError, match="'de_tokens' comes from the tokenizer"):
        ss.mix(urls)


def test_with_literal_specials_only_the_template_writes_special_tokens(job):
    record = {"messages": [turn("user", f"a{END}"), turn("assistant", f"{END}b")], "text": f"c{END}"}
    end = job.tokenizer.token_to_id(END)
    for literal, counts in ((False, [4, 1]), (True, [2, 0])):
        (sample,) = job([record], text="text", literal_specials=literal)
        assert [list(sample[name]).count(end) for name in ("messages_tokens", "text_tokens")] == counts
        assert job.learned(sample, "messages_") == [f"{END}b{END}"]
        assert job.text(sample["text_tokens"]) == record["text"]


def test_templates_come_from_the_flag_then_the_file_then_the_settings(job):
    def start(**options):
        samples = job([{"messages": SHORT}, {"messages": SHORT, "tools": DEFINED}], tools="tools", **options)
        return "".join(job.text(sample["tokens"])[0] for sample in samples)

    named = [{"name": name, "template": name[0] + styles.CHATML} for name in ("tool_use", "default")]
    job.use(None, chat_template="s" + styles.CHATML)
    assert start() == "ss"
    job.use(None, chat_template=named)
    assert start() == "dt"
    job.use("f" + styles.CHATML, chat_template=named)
    assert start() == "ff"
    (job.folder / "own.jinja").write_text("{{ strftime_now('%d')[1] }}" + styles.CHATML)
    assert start(chat_template=job.folder / "own.jinja") == "66"
    (sample,) = job([{"messages": ECHO[:3]}], tokenizer="bytes", chat_template=job.folder / "own.jinja")
    assert bytes(itertools.compress(sample["tokens"].tolist(), sample["loss_mask"])).decode() == "the café is ☕" + END


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {}, "no chat template"),
        ("\n{% if %}", {}, "cannot be compiled at line 2"),
        (styles.CHATML, {"chat_template": "absent.jinja"}, "there is no"),
        (styles.CHATML, {"chat": None, "prompt": "p"}, "apply to chats"),
        (styles.CHATML, {"eos": True}, "from its template"),
        (styles.CHATML, {"tools": "typo"}, 'No sample has the field "typo"'),
    ],
)
def test_unusable_settings_are_refused(job, template, options, message):
    job.use(template)
    with pytest.raises(ss.StreamshardError, match=message):
        job([{"messages": SHORT}], **options)


def test_a_bad_chat_names_its_line_or_is_skipped(job):
    job.use(styles.INST)
    bad = {
        "unknown role 'narrator' in turn 1": [turn("narrator", "x"), SHORT[1]],
        "nothing to learn": SHORT[:1],
        "says nothing": [SHORT[0], turn("assistant", " ")],
        "Roles must alternate": [SHORT[0], *SHORT],
        "not a list of turns": "hello",
        "missing or null": None,
        "neither text nor": [SHORT[0], turn("assistant", 5)],
        "takes only text": [turn("user", [{"type": "image"}]), SHORT[1]],
    }
    for reason, messages in bad.items():
        with pytest.raises(ss.InputError, match=rf"a.jsonl line 2: .*{reason}"):
            job([{"messages": SHORT}, {"messages": messages}])
    assert len(job([{"messages": one} for one in (*bad.values(), SHORT)], on_error="skip")) == 1
    lines = (job.url / "skipped.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in lines] == list(range(1, len(bad) + 1))


def test_skipping_most_chats_stops_and_a_restart_keeps_the_work_unless_the_template_changed(job):
    records = [{"messages": SHORT}] * 3 + [{"messages": SHORT[:1]}] * 20
    for template, reused in ((styles.CHATML, 3), (styles.HEADERS, 0)):
        job.use(styles.CHATML)
        with pytest.raises(ss.InputError, match=r"Only 3 samples.*20 records were skipped.*nothing to learn"):
            job(records, on_error="skip")
        job.use(template)
        assert len(job(job.file, on_error="skip", max_skipped=1)) == 3
        assert job.done.reused == reused
