import json
import os
import subprocess
import sys
import warnings

from tests.cli.running import lines, output, run

ACTIVE = "\x1b\x07\r\x7f\x9b\u202e\u2066"
NAME = f"[bold]:smile:{ACTIVE}"


def test_no_command_lets_a_name_or_a_value_act_on_the_terminal(tmp_path):
    raw, bad, data = tmp_path / "a.jsonl", tmp_path / f"{NAME}.jsonl", tmp_path / NAME
    raw.write_text(json.dumps({NAME: NAME, f"n{NAME}": 1}))
    bad.write_text("{")
    (tmp_path / "classes" / NAME).mkdir(parents=True)
    (tmp_path / "classes" / NAME / "1.jpg").write_bytes(b"x")
    output("convert", tmp_path / "classes", "-o", tmp_path / "folder")
    for command in [
        ["convert", raw, "-o", data, "--index", NAME, "--text", NAME, "--tokenizer", "bytes"],
        ["convert", bad, "-o", tmp_path / "b"],
        ["convert", raw, "-o", tmp_path / "b", "--keep", "missing"],
        ["info", data],
        ["info", data, "--json"],
        ["info", tmp_path / "folder"],
        ["info", data, NAME],
        ["cat", data, "--decode"],
        ["verify", data],
        ["merge", data, "-o", f"{data}2"],
        ["export", data, "-o", f"{data}.parquet"],
    ]:
        result = run(*command)
        shown = result.stdout + result.stderr
        assert "[bold]:smile:" in shown and not set(shown) & set(ACTIVE), command
    (data / f".{NAME}.{'0' * 32}.partial").touch()
    assert not set(output("clean", data) + warnings.formatwarning(NAME, UserWarning, "", 0)) & set(ACTIVE)
    assert lines("cat", data)[0][NAME] == NAME


def test_a_pipe_that_is_already_closed_is_quiet(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    output("convert", tmp_path / "a.txt", "-o", tmp_path / "data")
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        for command in (["info", tmp_path / "data"], ["--help"]):
            done = subprocess.run([sys.executable, "-m", "streamshard", *command], stdout=pipe, stderr=subprocess.PIPE)
            assert done.stderr == b""
