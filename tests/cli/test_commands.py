import datetime
import json
import re
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import run
from tests.full import slow
from tests.media_files import folder_of, picture

ROWS = [{"text": "é" * (row % 9 + 1), "label": row % 2, "id": 10**20 + row} for row in range(200)]


def lines(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "raw.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


@pytest.fixture(scope="module")
def dataset(raw):
    result = run("convert", raw, "-o", raw.with_name("out"), "--length", "text", "--index", "label")
    assert "Wrote 200 samples" in result.stdout
    return raw.with_name("out")


def test_cat_gives_back_what_was_converted(dataset):
    assert lines(run("cat", dataset)) == ROWS
    for limit in (0, 3, 150, 999):
        assert lines(run("cat", dataset, "--limit", limit)) == ROWS[:limit]
    assert lines(run("cat", dataset, "--ids", "17,3,17")) == [ROWS[17], ROWS[3], ROWS[17]]


def test_cat_spells_every_kind_of_value(tmp_path):
    pairs = {
        "bytes": (b"\xff\x00", "/wA="),
        "array": (np.eye(2, dtype=np.float32), [[1, 0], [0, 1]]),
        "small": (np.uint8(7), 7),
        "price": (Decimal("1.10"), "1.10"),
        "at": (datetime.datetime(2024, 1, 2, 3, 4), "2024-01-02T03:04:00"),
        "took": (datetime.timedelta(milliseconds=1500), 1.5),
        "nested": ({"parts": [b"a", None]}, {"parts": ["YQ==", None]}),
    }
    with ss.Writer(tmp_path) as writer:
        writer.write({name: value for name, (value, _) in pairs.items()})
    assert lines(run("cat", tmp_path)) == [{name: spelt for name, (_, spelt) in pairs.items()}]


def test_info_reports_sizes_lengths_and_statistics(dataset):
    facts = json.loads(run("info", dataset, "--json").stdout)
    assert (facts["samples"], facts["shards"], facts["index"]) == (200, 1, ["label"])
    assert facts["bytes"] == sum(path.stat().st_size for path in dataset.glob("shard-*"))
    assert np.ravel(facts["stats"]["label"]["mean"]) == pytest.approx([0.5])
    bins = [(each["min"], each["max"], each["samples"]) for each in facts["lengths"]["histogram"]]
    assert bins == [(1, 1, 23), (2, 3, 45), (4, 7, 88), (8, 9, 44)]
    shown = " ".join(run("info", dataset).stdout.split())
    for fact in ("samples 200", "text string", "4 - 7 88", "label 0.5 0.5 0 1"):
        assert fact in shown


@pytest.mark.parametrize("samples", [[], [{"[x]": float("nan")}]])
def test_info_copes_with_nothing_to_measure(tmp_path, samples):
    with ss.Writer(tmp_path) as writer:
        for sample in samples:
            writer.write(sample)
    assert json.loads(run("info", tmp_path, "--json").stdout, parse_constant=pytest.fail)["samples"] == len(samples)
    assert ("[x]" in run("info", tmp_path).stdout) == bool(samples)


def test_the_tokenizer_flags_reach_the_conversion(raw, tmp_path):
    run("convert", raw, "-o", tmp_path, "--text", "text", "--tokenizer", "bytes", "--eos", "--keep", "label")
    assert lines(run("cat", tmp_path, "--limit", 1)) == [{"label": 0, "tokens": [0xC3, 0xA9, 256]}]


def test_an_empty_input_draws_a_warning(tmp_path):
    (tmp_path / "a.txt").write_text("\n")
    assert "no samples" in run("convert", tmp_path / "a.txt", "-o", tmp_path / "out").stderr


def test_a_failure_is_a_short_message(raw, dataset, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"a": 1}\n{"a": \n')
    for arguments, message in [
        (["convert", tmp_path / "bad.jsonl", "-o", tmp_path / "out"], "bad.jsonl line 2"),
        (["convert", raw, "-o", dataset], "--overwrite"),
        (["convert", "nowhere://a.jsonl", "-o", tmp_path / "out"], "nowhere"),
        (["info", tmp_path / "missing"], "missing"),
        (["cat", dataset, "--ids", "200"], "no sample 200"),
        (["cat", dataset, "--ids", "x"], "3,17"),
        (["cat", dataset, "--storage-options", "anon"], "JSON object"),
    ]:
        result = run(*arguments)
        assert result.exit_code != 0
        assert message in result.stderr
        assert len(result.stderr.splitlines()) <= 4


def test_a_closed_pipe_is_quiet(tmp_path):
    with ss.Writer(tmp_path) as writer:
        for _ in range(500):
            writer.write({"text": "x" * 2000})
    command = [sys.executable, "-m", "streamshard", "cat", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b'{"text"')
        process.stdout.close()
        assert process.stderr.read() == b""


def test_help_needs_no_heavy_library_and_no_command_needs_torch(raw, tmp_path):
    script = f"""
import sys
from tests.cli.running import main
assert not {{"numpy", "pyarrow", "fsspec", "torch"}} & set(sys.modules)
for command in (["convert", {str(raw)!r}, "-o"], ["info"], ["cat"]):
    main([*command, {str(tmp_path)!r}], standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_convert_stops_when_too_many_records_are_skipped(tmp_path):
    raw = tmp_path / "raw.jsonl"
    raw.write_text('{"a": 1}\n' * 90 + "broken\n" * 30)
    command = ["convert", raw, "--output", tmp_path / "out", "--engine", "local", "--workers", 0, "--on-error", "skip"]
    assert run(*command, "--max-skipped", 0.1).exit_code == 1
    assert "Skipped 30 bad records" in run(*command, "--max-skipped", 0.5).stdout


def test_add_says_what_it_stored(raw, tmp_path):
    ss.convert(raw, tmp_path / "out", workers=0)
    (tmp_path / "scores.csv").write_text("0.5;x\n" * len(ROWS))
    options = ["--no-header", "--delimiter", ";", "--workers", 0]
    printed = run("add", tmp_path / "out", tmp_path / "scores.csv", *options).stdout
    assert re.match(r"Added \w+, \w+ to 200 samples at .*: [1-9][\d.]* (bytes|kB), in ", printed)


@slow
def test_converting_a_folder_and_showing_a_sample_never_import_pandas(tmp_path):
    folder_of(tmp_path / "raw", {"cats/a.jpg": picture(8, 6), "dogs/b.jpg": picture(4, 6)})
    for arguments in ("convert raw -o data --index width", "cat data --ids 1"):
        command = [sys.executable, "-X", "importtime", "-m", "streamshard", *arguments.split()]
        imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert "pyarrow.lib" in imports
        assert "pandas.core" not in imports
