"""Samples that hold audio are as long as their sound, in whatever format they came."""

import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import streamshard as ss
from tests.datasets import write_samples
from tests.inputs.converting import converted

SECONDS = [3, 1, 2]
MILLISECONDS = [3000, 1000, 2000]


def sound(seconds, format="WAV"):
    soundfile.write(file := io.BytesIO(), np.zeros(8000 * seconds), 8000, format=format)
    return file.getvalue()


def m4a(seconds):
    def box(kind, content):
        return struct.pack(">I4s", 8 + len(content), kind) + content

    header = box(b"mvhd", struct.pack(">12xII80x", 600, 600 * seconds))
    return box(b"ftyp", b"M4A " + bytes(4)) + box(b"mdat", bytes(99)) + box(b"moov", header)


def samples(make):
    return [{"text": "word " * (9 - seconds), **make(seconds)} for seconds in SECONDS]


SHAPES = {
    "a Hugging Face record": lambda n: {"audio": {"bytes": sound(n, "FLAC"), "path": None}},
    "bytes under any name": lambda n: {"x": sound(n, "OGG")},
    "an MP4 file": lambda n: {"x": m4a(n)},
    "a list of recordings": lambda n: {"turns": [{"said": sound(1)}] * n},
    "two recordings": lambda n: {"short": sound(1), "long": sound(n)},
    "decoded audio": lambda n: {"audio": {"array": np.zeros(100 * n), "sampling_rate": 100}},
    "decoded stereo": lambda n: {"audio": {"array": [[0.0] * 100 * n] * 2, "sampling_rate": 100}},
    "a spectrogram with its duration": lambda n: {"mel": np.zeros((500 * n, 8)), "duration_ms": 1000 * n},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_audio_is_as_long_as_its_sound(tmp_path, shape):
    rows = samples(SHAPES[shape])
    tokenized = converted(rows, tmp_path, tokenizer="bytes")
    assert tokenized.lengths.tolist() == [one["duration_ms"] for one in tokenized] == MILLISECONDS
    assert ss.open(write_samples(tmp_path / "written", rows)).lengths.tolist() == MILLISECONDS


@pytest.mark.parametrize(
    "options", [{}, {"keep": ["audio", "text"]}, {"keep": ["audio", "duration_ms"]}, {"length": "duration_ms"}]
)
def test_a_budget_bounds_the_sound_of_a_parquet_file_and_of_what_is_appended(tmp_path, options):
    pq.write_table(pa.Table.from_pylist(samples(SHAPES["a Hugging Face record"])), tmp_path / "a.parquet")
    ss.convert(tmp_path / "a.parquet", tmp_path / "out", workers=0, **options)
    ss.convert(tmp_path / "a.parquet", tmp_path / "out", workers=0, append=True)
    source = ss.open(tmp_path / "out")
    assert source.lengths.tolist() == MILLISECONDS * 2
    assert max(int(batch["duration_ms"].sum()) for batch in ss.Dataset(source, max_tokens=4000)) <= 4000


def test_a_tar_may_mix_codecs_and_a_damaged_recording_is_a_bad_record(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, content in {"a.wav": sound(3), "b.flac": sound(1, "FLAC"), "c.wav": b"?", "d.wav": sound(2)}.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    with pytest.raises(ss.InputError, match=r'"wav" has no duration.*--length'):
        converted(tmp_path / "a.tar", tmp_path)
    assert converted(tmp_path / "a.tar", tmp_path, on_error="skip").lengths.tolist() == MILLISECONDS


def test_a_recording_beside_a_larger_picture_gives_the_length(tmp_path):
    (tmp_path / "a.wav").write_bytes(sound(1))
    (tmp_path / "a.png").write_bytes(bytes(10**5))
    (tmp_path / "t.jsonl").write_text(json.dumps({"speech": "a.wav", "image": "a.png"}))
    assert converted(tmp_path / "t.jsonl", tmp_path, file=["speech", "image"]).lengths.tolist() == [1000]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"x": np.zeros((500 * n, 8), np.float32)},
        lambda n: {"x": np.zeros((8, 500 * n), np.float32)},
        lambda n: {"x": np.zeros(4000 * n, np.float32)},
        lambda n: {"audio": {"array": np.zeros(500 * n)}},
        lambda n: {"audio": {"bytes": b"an unknown codec", "path": None}},
    ],
)
def test_audio_of_unknown_duration_is_not_measured_by_its_transcript_unless_asked(tmp_path, make):
    with pytest.raises(ss.SettingsError, match=r"seem to hold audio.*--length"):
        converted(samples(make), tmp_path, tokenizer="bytes")
    assert converted(samples(make), tmp_path, tokenizer="bytes", length="tokens").lengths.tolist() == [30, 40, 35]


def test_dropping_the_duration_does_not_make_the_transcript_the_length(tmp_path):
    (tmp_path / "a.wav").write_bytes(sound(1))
    with pytest.raises(ss.SettingsError, match="--length"):
        converted(tmp_path / "a.wav", tmp_path, tokenizer="bytes", text="path", drop="duration_ms")


def test_a_length_that_was_named_or_inherited_adds_no_field(tmp_path):
    rows = samples(SHAPES["bytes under any name"])
    write_samples(tmp_path, rows, length="text")
    ss.convert(rows, tmp_path, append=True, workers=0)
    assert list(ss.open(tmp_path)) == rows * 2


def test_text_with_other_numbers_is_as_long_as_its_tokens(tmp_path):
    rows = samples(lambda n: {"duration_ms": n, "embedding": np.zeros(640), "values": [0.5] * 100 * n, "id": b"\xff"})
    assert converted(rows, tmp_path, tokenizer="bytes").lengths.tolist() == [30, 40, 35]
