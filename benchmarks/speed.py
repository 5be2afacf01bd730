"""The speed section: interleaved rounds of every loader on a workload, and their medians as a table."""

import sys
from collections import defaultdict
from statistics import median

from benchmarks.epoch import Timing, time_in_fresh_process
from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import Workload

Timings = dict[tuple[str, int], list[Timing]]


def speed_table(workload: Workload, names: list[str], worker_counts: list[int], rounds: int, files: Files) -> str:
    folders = {name: files.folder(CONTESTANTS[name], workload) for name in names}
    runs = [(name, workers) for workers in worker_counts for name in names]
    timings: Timings = defaultdict(list)
    for number in range(rounds):
        # Each round starts one run later, so that no loader always goes first.
        shift = number % len(runs)
        for name, workers in runs[shift:] + runs[:shift]:
            warm_page_cache(folders[name])
            timing = time_in_fresh_process(name, workload.name, folders[name], workers)
            timings[name, workers].append(timing)
            print(
                f"{workload.name}, round {number + 1}: {name}, {workers} workers, {timing.rate:,.0f}/s", file=sys.stderr
            )

    def medians(name: str, measure: str) -> list[float]:
        return [median(getattr(timing, measure) for timing in timings[name, workers]) for workers in worker_counts]

    def ratio(name: str, measure: str) -> str:
        peers = [max(medians(peer, measure)) for peer in names if CONTESTANTS[peer].is_peer]
        return f"{max(medians(name, measure)) / max(peers):.2f}" if peers else "-"

    def rates(name: str, measure: str) -> str:
        return " / ".join(f"{rate / 1000:,.1f}" for rate in medians(name, measure))

    header = ["loader", "after the first batch", "ratio", "whole epoch", "ratio", "first batch, ms", "on disk, MB"]
    rows = [
        [
            CONTESTANTS[name].title,
            rates(name, "rate"),
            ratio(name, "rate"),
            rates(name, "whole_rate"),
            ratio(name, "whole_rate"),
            " / ".join(f"{seconds * 1000:,.0f}" for seconds in medians(name, "first_batch_seconds")),
            f"{size_on_disk(folders[name]) / 1e6:,.0f}",
        ]
        for name in names
    ]
    counts = " / ".join(map(str, worker_counts))
    caption = f"Thousands of samples a second on {workload.name}, with {counts} workers. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"
