"""A speech job: each batch holds at most so many seconds, padding included, and is decoded to one rate.

python examples/speech_budget.py [FOLDER]    (recordings of any rates; by default, made-up tones)
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

import streamshard as ss

BUDGET_MS = 30_000
RATE = 16_000


def record_tones(folder: Path) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(200):
        tone = 0.5 * np.sin(np.arange(rng.integers(4000, 32_000)) * rng.uniform(0.1, 0.5))
        soundfile.write(folder / f"{number}.{'flac' if number % 2 else 'wav'}", tone, 8000)
    return folder


def main(folder: str | Path, url: Path) -> None:
    # Audio gets `duration_ms` as its length, so the batches are planned without decoding anything.
    ss.convert(folder, url)
    source = ss.open(url).where("_length", "<=", BUDGET_MS)
    dataset = ss.Dataset(source, max_tokens=BUDGET_MS, seed=7, decode={"data": ss.decode.Audio(RATE)})
    for batch in ss.Loader(dataset):
        # A model takes the padded waves, and their lengths for its mask or its CTC loss.
        waves, lengths = batch["data"], batch["data_lengths"]
        print(json.dumps({"clips": len(waves), "seconds": waves.numel() / RATE, "sound": int(lengths.sum()) / RATE}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else record_tones(Path(scratch, "raw")), Path(scratch, "dataset"))
