"""Small sets of speech and of images, each with the table that lists its files."""

import json

import numpy as np
import soundfile
from PIL import Image

RATE = 8000
SHAPES = [(48, 30), (32, 32), (30, 48)]


def write_speech(folder):
    """Three recordings of 16 utterances, in which each letter is a tone, and a manifest in NeMo's style."""
    folder.mkdir()
    rng, rows = np.random.default_rng(0), []
    for name in ("0.wav", "1.flac", "2.wav"):
        tones, at = [], 0
        for _ in range(16):
            letters, each = rng.integers(0, 4, rng.integers(2, 12)), int(rng.choice([400, 1600]))
            tones += [0.5 * np.sin(np.arange(each) * (letter + 1) * 0.5) for letter in letters]
            text, count = "".join("abcd"[letter] for letter in letters), each * len(letters)
            rows.append({"audio_filepath": name, "offset": at / RATE, "duration": count / RATE, "text": text})
            at += count
        soundfile.write(folder / name, np.concatenate(tones), RATE)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def write_photos(folder):
    """48 JPEGs of three shapes, red for label 0 and blue for label 1, and a CSV file."""
    folder.mkdir()
    for number in range(48):
        colour = (40, number, 200) if number % 2 else (200, number, 40)
        Image.new("RGB", SHAPES[number % 3], colour).save(folder / f"{number}.jpg")
    (folder / "train.csv").write_text("path,label\n" + "".join(f"{n}.jpg,{n % 2}\n" for n in range(48)))
    return folder / "train.csv"
