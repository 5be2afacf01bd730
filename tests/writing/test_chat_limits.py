"""A chat template is not trusted: it stays in Jinja's sandbox, in a process with limits of its own."""

import gc
import os
import sys
from pathlib import Path

import pytest

import streamshard as ss
from tests.full import slow
from tests.writing import chat_templates as styles
from tests.writing.chat_job import Job, turn

CHAT = {"messages": [turn("user", "hi"), turn("assistant", "hello")]}
FOREVER = "{% for _ in range(10**5) %}{% for _ in range(10**5) %}{% endfor %}{% endfor %}"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on memory")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("{{ 'a' * (10**7 * messages | length) }}", "more than 16,000,000 characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "RecursionError"),
        pytest.param("{{ '%----------3000000000s' % 1 }}", "MiB of memory", marks=on_linux),
        pytest.param(
            "{% set text = 'a' * (4 * 10**6 * messages | length) %}{% set all = namespace(slices=[]) %}"
            "{% for n in range(400) %}{% set all.slices = all.slices + [text[n:]] %}{% endfor %}",
            "MiB of memory",
            marks=on_linux,
        ),
        pytest.param(FOREVER, "more than 5 s", marks=slow),
        pytest.param("{{ ('ā' * 8 * 10**6).strip('ē' * 8 * 10**6 + 'ā') }}", "more than 5 s", marks=slow),
    ],
)
def test_a_template_stays_in_its_sandbox_and_within_its_limits(job, template, reason):
    job.use(template + styles.CHATML)
    with pytest.raises(ss.InputError, match=rf"line 1: .*the chat template raised.*{reason}"):
        job([CHAT])


@slow
def test_a_chat_that_takes_too_long_is_skipped_but_a_template_that_always_does_is_refused(job):
    job.use("{% if messages[0].content == 'slow' %}" + FOREVER + "{% endif %}" + styles.CHATML)
    too_slow = {"messages": [turn("user", "slow"), turn("assistant", "no")]}
    options = {"on_error": "skip", "max_skipped": 1}
    assert [job.learned(sample) for sample in job([CHAT, too_slow, CHAT], **options)] == [["hello<|im_end|>"]] * 2
    with pytest.raises(ss.SettingsError, match="chat after chat"):
        job([too_slow] * 100, **options)


@slow
@on_linux
def test_the_users_process_gets_no_limit_and_keeps_no_child(job):
    import resource

    def state():
        gc.collect()
        children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        return resource.getrlimit(resource.RLIMIT_AS), resource.getrlimit(resource.RLIMIT_CPU), children

    before = state()
    job([CHAT])
    assert state() == before


def test_workers_give_the_tokens_of_one_process(job):
    files = [job.folder / f"{number}.jsonl" for number in range(3)]
    for number, file in enumerate(files):
        file.write_text(f'{{"messages": [{{"role": "assistant", "content": "{number}"}}]}}\n' * 3)
    learned = [[job.learned(sample) for sample in job(tuple(files), workers=workers)] for workers in (0, 2)]
    assert learned == [[[f"{number}<|im_end|>"] for number in range(3) for _ in range(3)]] * 2
