import subprocess
import sys
import wave

import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def samples(**fields):
    return [{"tokens": [7] * n, **{name: make(n) for name, make in fields.items()}} for n in (2, 3)]


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"duration_ms": lambda n: 1000 * n}, "--length duration_ms "),
        ({"duration": lambda n: n / 2}, "--length duration, with --length-scale 1000"),
        ({"x": lambda n: np.zeros((50 * n, 8), np.float32)}, "--length x "),
        ({"x": lambda n: np.zeros((8, 50 * n), np.float32)}, "a field that holds the duration"),
        ({"x": lambda n: np.zeros(4000 * n, np.float32)}, "--length x "),
        ({"audio": lambda n: {"array": np.zeros(50 * n)}}, "--length audio.array "),
        ({"flac": lambda n: b"x" * n}, "--length flac "),
        ({"audio": lambda n: {"bytes": b"x", "path": "a.wav"}}, "a field that holds the duration"),
    ],
)
def test_audio_that_is_measured_by_its_transcript_draws_a_warning(tmp_path, fields, advice):
    with pytest.warns(UserWarning, match=advice) as caught:
        written(tmp_path / "a", samples(**fields))
        ss.convert(samples(**fields), tmp_path / "b", workers=0)
    assert [one.filename.endswith(("running.py", "test_audio_length.py")) for one in caught] == [True, True]
    assert ss.open(tmp_path / "a").lengths.tolist() == ss.open(tmp_path / "b").lengths.tolist() == [2, 3]


def test_a_length_that_was_named_or_inherited_draws_none(tmp_path):
    audio = samples(duration_ms=lambda n: 1000 * n)
    written(tmp_path / "a", audio, length="tokens")
    written(tmp_path / "a", audio, mode="append")
    ss.convert(audio, tmp_path / "a", append=True, workers=0)
    ss.convert(audio, tmp_path / "b", length="tokens", workers=0)
    assert len(ss.open(tmp_path / "a")) == 6


def test_text_with_other_numbers_draws_none(tmp_path):
    text = samples(text=lambda n: "a" * 50 * n, log_probs=np.zeros, embedding=lambda n: np.zeros(64))
    text = [{**sample, "values": [0.5] * 100 * len(sample["tokens"])} for sample in text]
    assert ss.open(written(tmp_path, text)).lengths.tolist() == [2, 3]


def test_the_command_prints_the_warning_as_one_plain_line(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    arguments = ["convert", "a.wav", "-o", "out", "--tokenizer", "bytes", "--text", "path"]
    done = subprocess.run(
        [sys.executable, "-m", "streamshard", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    (line,) = done.stderr.splitlines()
    assert line.startswith("Warning: The samples seem to be audio") and "--length duration_ms" in line
    assert done.stdout.startswith("Wrote 1 sample")
