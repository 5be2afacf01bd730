"""The samplers section: P x K batches within and beyond the buffer, beside a stock DataLoader with the same sampler."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import streamshard as ss
from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians

SAMPLES, VALUES, CLASSES = 16_384, 512, 512
P, K = 8, 4
STOCK = "stock `DataLoader` over the Source"
IN_MEMORY = "stock `DataLoader` over a list in memory"
BUFFERS = {"`sampled`, data within the buffer": "64MiB", "`sampled`, data 8 times the buffer": "4MiB"}


class PK:
    """Batches of K samples from each of P classes. A class's samples lie all over the data."""

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng(0)
        members = np.arange(SAMPLES).reshape(-1, CLASSES).T
        for _ in range(SAMPLES // (P * K)):
            yield random.permuted(members[random.choice(CLASSES, P, replace=False)], axis=1)[:, :K].ravel().tolist()


def samplers_table(rounds: int, files: Files) -> str:
    folder = files.written("classes", "streamshard", _write)
    warm_page_cache(folder)
    stored = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    results = medians([*BUFFERS, STOCK, IN_MEMORY], rounds, lambda way: fresh.call(time_epoch, way, str(folder)))
    rows = [[way, f"{own['rate'] / 1000:,.1f}", f"{own['bytes'] / stored:,.1f}"] for way, own in results.items()]
    table = markdown_table(["loader", "thousands of samples a second", "bytes read over the dataset's"], rows)
    about = f"{SAMPLES:,} vectors of {4 * VALUES // 1024} KiB in the page cache, in batches of {P} x {K}"
    return f"One epoch of {about}, with 0 workers and its start included. Rounds: {rounds}.\n\n{table}"


def _write(folder: Path) -> None:
    with ss.Writer(folder) as writer:
        for id, vector in enumerate(np.random.default_rng(0).standard_normal((SAMPLES, VALUES), np.float32)):
            writer.write({"id": id, "vector": vector})


def _bytes_read() -> int:
    """What this process has read from files so far, as Linux counts it."""
    return int(Path("/proc/self/io").read_text().split()[1])


def time_epoch(way: str, folder: str) -> Figures:
    from torch.utils.data import DataLoader

    list(ss.Loader(ss.Dataset(ss.open(folder).sampled([[0]])), num_workers=0))  # so that no import is counted
    began, before = time.perf_counter(), _bytes_read()
    source = ss.open(folder)
    if way in BUFFERS:
        loader = ss.Loader(ss.Dataset(source.sampled(PK()), buffer_size=BUFFERS[way]), num_workers=0)
    else:
        loader = DataLoader(list(source) if way == IN_MEMORY else source, batch_sampler=PK())
    batches = [batch["id"].tolist() for batch in loader]
    figures = {"rate": SAMPLES / (time.perf_counter() - began), "bytes": _bytes_read() - before}
    if batches != list(PK()):
        sys.exit(f"{way} gave other batches than the sampler's.")
    return figures
