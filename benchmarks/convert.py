"""The convert section: raw files to each library's format, and ten times the input."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.report import markdown_table
from benchmarks.workloads import WORKLOADS

_FILES, _DOCUMENTS = 4, 60_000
_KINDS = ("tokens-jsonl", "tokens-parquet", "text-jsonl", "text-parquet")
_WORKERS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _documents(number: int) -> pa.Table:
    letters = np.random.default_rng(0)
    words = pa.array([bytes(letters.integers(97, 123, n, np.uint8)).decode() for n in letters.integers(2, 10, 50_000)])
    random = np.random.default_rng(number)
    offsets = np.append(0, random.lognormal(4.8, 0.9, _DOCUMENTS).clip(4, 4096).astype(np.int32).cumsum())
    chosen = pa.ListArray.from_arrays(offsets.astype(np.int32), words.take(random.zipf(1.2, offsets[-1]) % len(words)))
    ids = np.arange(_DOCUMENTS) + number * _DOCUMENTS
    return pa.table({"id": ids, "label": ids % 100, "text": pc.binary_join(chosen, " ")})


def _generate(root: Path) -> None:
    for number in range(_FILES):
        ids = np.arange(_DOCUMENTS) + number * _DOCUMENTS
        tokens = pa.table(
            {"id": ids, "label": ids % 100, **WORKLOADS["tokens"].draw(np.random.default_rng(number), len(ids))}
        )
        for content, table in (("tokens", tokens), ("text", _documents(number))):
            for kind in ("jsonl", "parquet"):
                (root / f"{content}-{kind}").mkdir(parents=True, exist_ok=True)
            pq.write_table(table, root / f"{content}-parquet" / f"{number}.parquet", row_group_size=10_000)
            lines = (json.dumps(row) + "\n" for batch in table.to_batches(1000) for row in batch.to_pylist())
            (root / f"{content}-jsonl" / f"{number}.jsonl").write_text("".join(lines))


def _streamshard(files: list[str], out: Path) -> Callable[[], int]:
    from streamshard import convert

    return lambda: convert(files, out).samples


def _huggingface(files: list[str], out: Path, saved: bool = False) -> Callable[[], int]:
    import datasets

    datasets.disable_progress_bars()
    load = datasets.Dataset.from_json if files[0].endswith("jsonl") else datasets.Dataset.from_parquet

    def run() -> int:
        dataset = load(files, cache_dir=str(out / "cache"), num_proc=_WORKERS)
        if saved:
            dataset.save_to_disk(str(out / "saved"))
        return len(dataset)

    return run


def _samples_in(file: str):
    if file.endswith("jsonl"):
        with open(file, "rb") as lines:
            yield from map(_with_array, map(json.loads, lines))
    else:
        for batch in pq.ParquetFile(file).iter_batches(8192):
            yield from map(_with_array, batch.to_pylist())


def _with_array(sample: dict) -> dict:
    """LitData stores an array far faster than a list."""
    return {**sample, "tokens": np.array(sample["tokens"], np.uint16)} if "tokens" in sample else sample


def _litdata(files: list[str], out: Path) -> Callable[[], int]:
    import litdata

    def run() -> int:
        options = {"num_workers": _WORKERS, "chunk_bytes": "64MB", "start_method": "fork", "verbose": False}
        litdata.optimize(_samples_in, files, str(out), **options)
        return sum(chunk["chunk_size"] for chunk in json.loads((out / "index.json").read_text())["chunks"])

    return run


WRITERS = {
    "streamshard": _streamshard,
    "Hugging Face Datasets, to its cache": _huggingface,
    "Hugging Face Datasets, and `save_to_disk`": lambda files, out: _huggingface(files, out, saved=True),
    "LitData": _litdata,
}


def _time(name: str, files: list[Path], out: Path) -> tuple[float, float, int]:
    """Seconds, a worker's peak memory in MiB, and the bytes written."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    warm_page_cache(files[0].parent)
    command = [sys.executable, "-m", "benchmarks.convert", name, str(out), *map(str, files)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr}")
    seconds, memory, samples = json.loads(finished.stdout.splitlines()[-1])
    if samples != len(files) * _DOCUMENTS:
        sys.exit(f"{name} wrote {samples} samples of {len(files) * _DOCUMENTS}.")
    size = size_on_disk(out / "saved" if (out / "saved").exists() else out)
    shutil.rmtree(out, ignore_errors=True)
    print(f"convert: {name}, {len(files)} x {files[0].suffix}, {seconds:.2f} s", file=sys.stderr)
    return seconds, memory, size


def _waiting(sample: dict) -> dict:
    if sample["id"] % 100 == 99:
        time.sleep(0.02)
    return sample


def _time_waiting(files: list[Path], out: Path, workers: int) -> float:
    """Seconds for a conversion whose work is mostly to wait, so that its workers need no core each."""
    from streamshard import convert

    began = time.perf_counter()
    convert(files, out, _waiting, workers=workers)
    took = time.perf_counter() - began
    shutil.rmtree(out)
    return took


def convert_table(rounds: int, files: Files) -> str:
    root = files.written("convert", "inputs", _generate)
    raw = {kind: sorted((root / kind).iterdir()) for kind in _KINDS}
    runs = {(name, kind): (name, raw[kind]) for kind in raw for name in WRITERS}
    runs["streamshard", "tenfold"] = ("streamshard", _copies(raw["text-jsonl"], root / "tenfold"))
    results = defaultdict(list)
    for _ in range(rounds):
        for key, run in runs.items():
            results[key].append(_time(*run, root / "out"))
    seconds, memory, size = ({key: median(r[n] for r in values) for key, values in results.items()} for n in range(3))

    def cell(name: str, kind: str) -> str:
        fastest = min(seconds[peer, kind] for peer in list(WRITERS)[1:])
        return f"{seconds[name, kind]:.2f} s ({fastest / seconds[name, kind]:.2f}), {size[name, kind] / 1e6:.0f} MB"

    header = ["writer", *(f"{kind}, {size_on_disk(root / kind) / 1e6:.0f} MB" for kind in _KINDS)]
    rows = [[name, *(cell(name, kind) for kind in _KINDS)] for name in WRITERS]
    once, tenfold = ("streamshard", "text-jsonl"), ("streamshard", "tenfold")
    few, many = (_time_waiting(raw["text-jsonl"], root / "out", workers) for workers in (4, 16))
    facts = [
        ["time with 4 / 16 workers, whose transform waits for 48 s in all", f"{few:.1f} / {many:.1f} s"],
        ["time for ten times the JSON Lines, over that for once", f"{seconds[tenfold] / seconds[once]:.1f}"],
        ["peak memory of a worker, once / ten times", f"{memory[once]:.0f} / {memory[tenfold]:.0f} MiB"],
    ]
    return (
        f"{_FILES * _DOCUMENTS:,} samples in {_FILES} files. Each cell has the time, the speed over the fastest "
        f"peer's, and the size on disk. Rounds: {rounds}.\n\n{markdown_table(header, rows)}\n\n"
        f"{markdown_table(['streamshard', 'result'], facts)}"
    )


def _copies(files: list[Path], folder: Path) -> list[Path]:
    """Ten times the input. Each copy's labels differ, or its shards would be found to be there already."""
    folder.mkdir(exist_ok=True)
    copies = {folder / f"{copy}-{file.name}": (file, copy) for copy in range(10) for file in files}
    for path, (file, copy) in copies.items():
        if not path.exists():
            path.write_bytes(file.read_bytes().replace(b'"label": ', b'"label": %d' % (copy + 1)))
    return list(copies)


if __name__ == "__main__":
    work = WRITERS[sys.argv[1]](sys.argv[3:], Path(sys.argv[2]))
    began = time.perf_counter()
    count = work()
    took = time.perf_counter() - began
    # This process's own figure would include that of the one that started it.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print("\n" + json.dumps([took, peak, count]))
