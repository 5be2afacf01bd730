"""A speech job: each batch holds at most so many seconds, padding included, and is decoded in the workers.

python examples/speech_budget.py [FOLDER]    (recordings of one sample rate; by default, made-up tones)
"""

import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import streamshard as ss

BUDGET_MS = 30_000


def record_tones(folder: Path) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(200):
        tone = 0.5 * np.sin(np.arange(rng.integers(4000, 32_000)) * rng.uniform(0.1, 0.5))
        soundfile.write(folder / f"{number}.{'flac' if number % 2 else 'wav'}", tone, 8000)
    return folder


def decode(sample: dict) -> dict:
    sound, rate = soundfile.read(io.BytesIO(sample["data"]), dtype="float32", always_2d=True)
    return {"wave": sound.mean(axis=1), "rate": rate}


def main(folder: str | Path, url: Path) -> None:
    # Audio gets `duration_ms` as its length, so the batches are planned without decoding anything.
    ss.convert(folder, url)
    source = ss.open(url).where("_length", "<=", BUDGET_MS)
    loader = ss.Loader(ss.Dataset(source, max_tokens=BUDGET_MS, seed=7, sample_transform=decode), num_workers=2)
    for batch in loader:
        # A model takes the padded waves, and their lengths for its mask or its CTC loss.
        waves, lengths, rate = batch["wave"], batch["wave_lengths"], int(batch["rate"][0])
        print(json.dumps({"clips": len(waves), "seconds": waves.numel() / rate, "sound": int(lengths.sum()) / rate}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else record_tones(Path(scratch, "raw")), Path(scratch, "dataset"))
