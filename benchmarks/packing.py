"""The packing section: how full the rows are, how many samples are cut, and the rate beside bucketed batches."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import medians
from benchmarks.workloads import BATCH_SIZE, WORKLOADS

WORKLOAD = WORKLOADS["tokens"]
ROW = 2048
PACKED = {"batch_size": 8, "pack": ROW}
WAYS = {
    "bucket": {"batch_size": BATCH_SIZE, "bucket": True},
    "pack": PACKED,
    "pack_whole": PACKED | {"pack_whole": True},
}


def packing_table(rounds: int, files: Files) -> str:
    import streamshard as ss

    folder = files.folder(CONTESTANTS["streamshard"], WORKLOAD)
    warm_page_cache(folder)
    results = medians(WAYS, rounds, lambda way: fresh.call(time_way, way, folder))

    def rates(way: str, measure: str) -> list[str]:
        own, bucketed = results[way][measure], results["bucket"][measure]
        return [f"{own / 1e6:,.1f}", f"{own / bucketed:.2f}"]

    rows = []
    for way in WAYS:
        counted = _count(way, folder, results[way]["slots"])
        rows.append([f"`{way}`", *counted, *rates(way, "rate"), *rates(way, "whole_rate")])
    rows.append(["concatenate and chunk", *_chunked(ss.open(folder).lengths), *"----"])
    header = ["batches", "fill", "cut", "steady", "over bucketed", "whole epoch", "over bucketed"]
    caption = f"Millions of tokens a second on {WORKLOAD.name}, with 0 workers. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"


def _chunked(lengths: np.ndarray) -> list[str]:
    lengths = np.random.default_rng(0).permutation(lengths)
    ends = lengths.cumsum()
    cut = (ends - lengths) // ROW != (ends - 1) // ROW
    return [f"{ends[-1] / (-(-ends[-1] // ROW) * ROW):.3%}", f"{cut[lengths <= ROW].mean():.2%}"]


def time_way(way: str, folder: str) -> dict[str, float]:
    from streamshard import Dataset, Loader, open

    opened = time.perf_counter()
    batches = iter(Loader(Dataset(folder, **WAYS[way]), num_workers=0))
    first = next(batches)
    started, slots = time.perf_counter(), first["tokens"].numel()
    for batch in batches:
        slots += batch["tokens"].numel()
        ended = time.perf_counter()
    tokens = int(open(folder).lengths.sum())
    rate = (tokens - int(_pieces(first)[1].sum())) / (ended - started)
    return {"slots": slots, "rate": rate, "whole_rate": tokens / (ended - opened)}


def _count(way: str, folder: Path, timed_slots: float) -> list[str]:
    """Fill and cuts. Counting takes longer than loading, so it has a pass of its own over the same epoch."""
    import streamshard as ss

    pieces, slots, lengths = [], 0, ss.open(folder).lengths
    for batch in ss.Loader(ss.Dataset(folder, **WAYS[way])):
        pieces.append(_pieces(batch))
        slots += batch["tokens"].numel()
    ids, sizes = np.concatenate(pieces, axis=1)
    if timed_slots != slots or not np.array_equal(np.bincount(ids, sizes), lengths):
        sys.exit(f"{way} did not deliver every token once.")
    return [f"{lengths.sum() / slots:.3%}", f"{(np.bincount(ids) > 1)[lengths <= ROW].mean():.2%}"]


def _pieces(batch: dict[str, Any]) -> np.ndarray:
    """The sample and the length of each."""
    ids = batch["id"].numpy()
    if "segment_ids" not in batch:
        return np.stack([ids, batch["tokens_lengths"].numpy()])
    sizes = np.array([np.bincount(row, minlength=ids.shape[1] + 1)[1:] for row in batch["segment_ids"].numpy()])
    return np.stack([ids[sizes > 0], sizes[sizes > 0]])
