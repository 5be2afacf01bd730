import click
import pytest

import streamshard as ss
from tests.cli.running import failure, lines, main, output, run

SINGLE = [
    (name, parameter.opts)
    for name, command in main.commands.items()
    for parameter in command.params
    if isinstance(parameter, click.Option) and not parameter.multiple and not parameter.is_flag
]


def test_every_option_that_takes_one_value_refuses_two():
    assert ("convert", ["--tokenizer"]) in SINGLE
    for command, names in SINGLE:
        result = run(command, names[0], "1", "data", f"{names[-1]}=2")
        assert result.exit_code == 2 and f"{names[-1]} takes one value" in result.stderr, (command, names)


@pytest.mark.parametrize(
    "arguments", [("plan", "data", "--shuffle", "--no-shuffle"), ("cursor", "text", "data", "--all", "--rank", 0)]
)
def test_options_that_contradict_each_other_are_refused(arguments):
    result = run(*arguments)
    assert result.exit_code == 2 and arguments[-2] in result.stderr.splitlines()[-1]


def test_an_empty_url_does_not_mean_the_root_of_the_disk():
    assert "is empty" in failure("clean", "", "--dry-run")


def test_a_repeat_that_says_the_same_is_taken(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,--text\n1,2,x\n")
    twice = ["-o", tmp_path / "out", "--workers", 0, "--overwrite", "--text", "--text", "--tokenizer", "bytes"] * 2
    output("convert", tmp_path / "a.csv", *twice, "--keep", "a", "--keep", "b")
    assert lines("cat", tmp_path / "out") == [{"a": 1, "b": 2, "tokens": [120]}]


def test_the_program_gives_its_version_and_every_command_its_help():
    assert ss.__version__ in output("--version")
    for name in main.commands:
        assert name in output("-h")
        assert "--storage-options" in output(name, "-h")
