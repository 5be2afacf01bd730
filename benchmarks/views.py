"""The views section: what balancing and mixing cost, against plain reading of the same samples."""

import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import fresh
from benchmarks.epoch import check_content, check_ids
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import Contestant
from benchmarks.report import markdown_table
from benchmarks.rounds import medians
from benchmarks.workloads import WORKLOADS

LIBRARY = Contestant("streamshard", "streamshard_views")
WORKLOAD = WORKLOADS["tokens"]
VIEWS = {
    "plain": "plain",
    "scattered": "`balanced`, classes scattered",
    "sorted": "`balanced`, stored by class",
    "mix": "`mix` of the two halves, 70/30",
}


def views_table(rounds: int, files: Files) -> str:
    folder = files.folder(LIBRARY, WORKLOAD)
    warm_page_cache(folder)
    results = medians(VIEWS, rounds, lambda view: fresh.call(time_view, view, folder))

    def cells(view: str, measure: str) -> list[str]:
        own, plain = results[view][measure], results["plain"][measure]
        return [f"{own / 1000:,.1f}", f"{own / plain:.2f}"]

    rows = [[title, *cells(view, "rate"), *cells(view, "whole_rate")] for view, title in VIEWS.items()]
    table = markdown_table(["view", "steady", "over plain", "whole epoch", "over plain"], rows)
    return f"Thousands of samples a second on {WORKLOAD.name}, with 0 workers. Rounds: {rounds}.\n\n{table}"


def time_view(view: str, folder: str) -> dict[str, float]:
    library = LIBRARY.module()
    column = "id" if view in ("plain", "mix") else view
    opened = time.perf_counter()
    batches = iter(library.batches(WORKLOAD, Path(folder), 0, view))
    first = batch = next(batches)
    started = time.perf_counter()
    values = first[column].tolist()
    for batch in batches:
        values += batch[column].tolist()
    ended = time.perf_counter()

    check_content(first, WORKLOAD)
    check_content(batch, WORKLOAD)
    if view == "plain":
        check_ids(values, WORKLOAD)
    else:
        counts = np.bincount(np.array(values) >= WORKLOAD.samples // 2 if view == "mix" else values)
        classes = len(library.CLASS_SHARES)
        expected = np.multiply(library.MIX_WEIGHTS if view == "mix" else [1 / classes] * classes, WORKLOAD.samples)
        if counts.shape != expected.shape or np.abs(counts - expected).max() > 1:
            sys.exit(f"Expected {expected.tolist()} samples by class or source; got {counts.tolist()}.")
    rate = (len(values) - len(first["id"])) / (ended - started)
    return {"rate": rate, "whole_rate": len(values) / (ended - opened)}
