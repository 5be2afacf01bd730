"""libsndfile guesses the length of an MP3 that states none, and reads no further."""

import io
import json

import numpy as np
import pytest

import streamshard as ss


def test_a_clip_is_never_cut_short_by_a_guessed_length(tmp_path):
    soundfile = pytest.importorskip("soundfile", "0.13")
    loud_then_silent = np.r_[np.random.default_rng(0).uniform(-0.5, 0.5, 16_000), np.zeros(9 * 16_000)]
    soundfile.write(file := io.BytesIO(), loud_then_silent, 16_000, format="MP3", bitrate_mode="VARIABLE")
    content = file.getvalue()
    without_length = content[content.index(content[:2], content.index(b"Xing")) :]
    assert soundfile.info(io.BytesIO(without_length)).duration < 9
    (tmp_path / "talk.mp3").write_bytes(without_length)
    (tmp_path / "clips.jsonl").write_text(json.dumps({"path": "talk.mp3", "offset": 0.5}))
    with pytest.raises(ss.InputError, match="does not state its length"):
        ss.convert(tmp_path / "clips.jsonl", tmp_path / "clips", file="path", offset="offset", workers=0)
