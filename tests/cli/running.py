import json

from click.testing import CliRunner

from streamshard.__main__ import main

# Before 8.2, click keeps stderr apart only on request.
APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


def run(*arguments):
    return CliRunner(**APART).invoke(main, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "80"})


def output(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def failure(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1, result.output
    return result.stderr


def report(*arguments):
    return json.loads(output(*arguments, "--json"))


def fingerprint_of(url):
    return report("info", url)["fingerprint"]


def lines(*arguments):
    return [json.loads(line) for line in output(*arguments).splitlines()]
