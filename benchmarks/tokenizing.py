"""The tokenizing section: converting text with GPT-2's tokenizer, beside the batch call of tokenizers 1.0."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.files import Files
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians

_FILES, _DOCUMENTS = 10, 20_000
_NEW_RELEASE, _MODEL = "tokenizers==1.0.1", "openai-community/gpt2"
_BARE = "tokenizers 1.0, its batch call alone"


class _Run(NamedTuple):
    new_release: bool
    reference_tokenizer: bool = False
    files: int = _FILES


_RUNS = {
    _BARE: _Run(new_release=True),
    "`convert`, with tokenizers 1.0": _Run(new_release=True),
    "`convert`, with tokenizers 0.23 and fastokens": _Run(new_release=False),
    "`convert --reference-tokenizer`, with tokenizers 0.23": _Run(new_release=False, reference_tokenizer=True, files=1),
}


def _prepare(folder: Path) -> None:
    """Fetches the tokenizer, and tokenizers 1.0, which goes in a folder since the environment has the older release."""
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder / "packages"), _NEW_RELEASE]
    subprocess.run([sys.executable, *install], check=True, stdout=sys.stderr)
    # tools/benchmark keeps its own process offline, for the sake of Hugging Face Datasets.
    fetch = f"import huggingface_hub as hub; hub.hf_hub_download({_MODEL!r}, 'tokenizer.json', local_dir='.')"
    subprocess.run([sys.executable, "-c", fetch], check=True, cwd=folder, env=os.environ | {"HF_HUB_OFFLINE": "0"})
    _generate(folder)


def _words(tokenizer: Path) -> pa.Array:
    """The tokenizer's words and punctuation from the most common down, and then a million rare words of two tokens."""
    vocabulary = json.loads(tokenizer.read_text(encoding="utf-8"))["model"]["vocab"]
    tokens = [token.replace("Ġ", " ") for token in sorted(vocabulary, key=vocabulary.get)]
    words = pa.array([token for token in tokens[256:] if token.startswith(" ") and token.isascii()])
    endings = pa.array([token for token in tokens if token.isascii() and token.isalpha() and token.islower()])
    random = np.random.default_rng(0)
    parts = (some.take(random.integers(len(some), size=1_000_000)) for some in (words, endings))
    marks = pa.array([",", ".", ".\n", "'s", "\u2019"])
    return pa.concat_arrays([marks, words, pc.binary_join_element_wise(*parts, "")])


def _generate(folder: Path) -> None:
    """Documents with a long tail of words. Its weight makes the batch call about as fast as it is on real text."""
    words = _words(folder / "tokenizer.json")
    for number in range(_FILES):
        random = np.random.default_rng(number)
        offsets = np.append(0, random.lognormal(5.8, 0.9, _DOCUMENTS).clip(4, 16_384).astype(np.int32).cumsum())
        ranks = (30 * random.pareto(0.6, offsets[-1]) % len(words)).astype(np.int64)
        texts = pc.binary_join(pa.ListArray.from_arrays(offsets.astype(np.int32), words.take(ranks)), "").to_pylist()
        lines = (json.dumps({"id": row, "text": text}) + "\n" for row, text in enumerate(texts, number * _DOCUMENTS))
        (folder / f"{number}.jsonl").write_text("".join(lines))


def _texts_in(file: Path) -> list[str]:
    with file.open("rb") as lines:
        return [json.loads(line)["text"] for line in lines]


def _run(name: str, folder: Path) -> Figures:
    """Loading the tokenizer counts for a conversion. For the batch call, neither that nor reading the texts does."""
    import tokenizers

    from streamshard import convert

    run = _RUNS[name]
    if tokenizers.__version__.startswith("0.") == run.new_release:
        sys.exit(f"{name} found tokenizers {tokenizers.__version__}.")
    files, model = sorted(folder.glob("*.jsonl"))[: run.files], str(folder / "tokenizer.json")
    size, seconds = sum(len(text.encode()) for file in files for text in _texts_in(file)), 0.0
    if name == _BARE:
        tokenizer = tokenizers.Tokenizer.from_file(model).compile()
        for texts in map(_texts_in, files):
            began = time.process_time()
            for start in range(0, len(texts), 1000):
                tokenizer.encode_batch(texts[start : start + 1000])
            seconds += time.process_time() - began
    else:
        options = {"tokenizer": model, "eos": True, "drop": "text", "reference_tokenizer": run.reference_tokenizer}
        began = time.process_time()
        done = convert(files, folder / "out", workers=0, **options)
        seconds = time.process_time() - began
        if done.samples != len(files) * _DOCUMENTS or ("fastokens" in name) != ("fastokens" in done.tokenized_with):
            sys.exit(f"{name} gave {done}.")
    return {"MB": size / 1e6, "MB a CPU second": size / 1e6 / seconds}


def _measure(name: str, folder: Path) -> Figures:
    shutil.rmtree(folder / "out", ignore_errors=True)
    # One thread each, as in a conversion that has a worker on every core.
    settings = {"TOKENIZERS_PARALLELISM": "false", "FASTOKENS_BPE_THREADS": "1"}
    if _RUNS[name].new_release:
        settings["PYTHONPATH"] = str(folder / "packages")
    command = [sys.executable, "-m", "benchmarks.tokenizing", name, str(folder)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | settings)
    shutil.rmtree(folder / "out", ignore_errors=True)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def tokenizing_table(rounds: int, files: Files) -> str:
    folder = files.written("tokenizing", "inputs", _prepare)
    results = medians(_RUNS, rounds, lambda name: _measure(name, folder))
    speeds = {name: figures["MB a CPU second"] for name, figures in results.items()}
    rows = [
        [name, f"{results[name]['MB']:.0f}", f"{speed:.1f}", f"{speed / speeds[_BARE]:.2f}"]
        for name, speed in speeds.items()
    ]
    header = ["GPT-2's tokenizer", "MB of text", "MB a CPU second", "over the batch call"]
    return f"JSON Lines to shards of tokens, in one process. Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1], Path(sys.argv[2]))))
