"""The windows section: windows over episodes, against slicing for each sample in a stock DataLoader."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import DataLoader, Dataset

import streamshard as ss
from benchmarks import fresh
from benchmarks.report import markdown_table
from benchmarks.rounds import medians

ROWS = 400_000
EPISODE_ROWS = 4000
WIDTHS = {"state": 120, "action": 8}
OFFSETS = {"state": np.array([-1, 0]), "action": np.arange(16)}
BATCH_SIZE = 32
BUFFER_SIZE = ROWS * 4 * sum(WIDTHS.values()) // 10
SLICED_BATCHES = 1000
WAYS = {"windows": "`windows`", "slicing": "slicing mapped arrays in a DataLoader, fully shuffled"}


class Slices(Dataset[dict[str, Any]]):
    def __init__(self, folder: Path) -> None:
        self.arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in OFFSETS}

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> dict[str, Any]:
        first = row - row % EPISODE_ROWS
        sample: dict[str, Any] = {"row": row, "episode": row // EPISODE_ROWS}
        for name, offsets in OFFSETS.items():
            wanted = row + offsets
            rows = np.minimum(np.maximum(wanted, first), first + EPISODE_ROWS - 1)
            sample |= {name: self.arrays[name][rows], f"{name}_valid": rows == wanted}
        return sample


def windows_table(rounds: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder))
        results = medians(WAYS, rounds, lambda way: fresh.call(time_way, way, folder))
    rows = [
        [
            WAYS[way],
            f"{one['rate'] / 1000:,.1f}",
            f"{one['episodes']:.1f}",
            f"{one['read']:.2f}" if one["read"] else "-",
        ]
        for way, one in results.items()
    ]
    table = markdown_table(["way", "thousand samples a second", "episodes a batch", "times the data is read"], rows)
    return (
        f"{ROWS:,} rows in {ROWS // EPISODE_ROWS} episodes, ten times the buffer. Batches of {BATCH_SIZE}, with "
        f"2 states and 16 actions a sample, and 0 workers. Rounds: {rounds}.\n\n{table}"
    )


def _write(folder: Path) -> None:
    random = np.random.default_rng(0)
    columns = {"row": np.arange(ROWS), "episode": np.arange(ROWS) // EPISODE_ROWS}
    for name, width in WIDTHS.items():
        values = random.random((ROWS, width), np.float32)
        np.save(folder / f"{name}.npy", values)
        columns[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), width)
    with ss.Writer(folder / "shards", index="episode") as writer:
        writer.write_table(pa.table(columns))


def time_way(way: str, folder: str) -> dict[str, float]:
    slices = Slices(Path(folder))
    loader: Any
    if way == "windows":
        view = ss.open(Path(folder) / "shards").windows(OFFSETS)
        loader = ss.Loader(ss.Dataset(view, batch_size=BATCH_SIZE, buffer_size=BUFFER_SIZE))
    else:
        loader = DataLoader(slices, BATCH_SIZE, shuffle=True)
    steps = len(loader) if way == "windows" else SLICED_BATCHES
    batches = iter(loader)
    first = next(batches)
    started = time.perf_counter()
    episodes = [batch["episode"].tolist() for _, batch in zip(range(steps - 1), batches, strict=False)]
    seconds = time.perf_counter() - started

    for place, row in enumerate(first["row"].tolist()):
        if not all(np.array_equal(first[name][place], value) for name, value in slices[row].items()):
            sys.exit(f"The window of row {row} differs from plain slicing.")
    stored = sum(file.stat().st_size for file in (Path(folder) / "shards").rglob("*") if file.is_file())
    return {
        "rate": sum(map(len, episodes)) / seconds,
        "episodes": float(np.mean([len(set(own)) for own in episodes])),
        "read": loader.metrics()["bytes_fetched"] / stored if way == "windows" else 0,
    }
