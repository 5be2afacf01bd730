"""The latency section: an epoch streamed from SeaweedFS, with a delay added to every request and with none."""

import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.bucket import bucket, upload
from benchmarks.epoch import time_in_fresh_process
from benchmarks.files import Files, size_on_disk
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import Workload
from tests.faults import FaultProxy
from tests.servers import BUCKET

STREAMERS = ["streamshard", "litdata", "mosaic"]
DELAY = 0.03
_PROBE = 0.3  # For counting round trips. A few times 30 ms would drown in the noise of the rest.
_HEADER = [
    *("workload", "loader", "first batch, ms", "round trips", "whole epoch", "kept"),
    *("requests per GB", "bytes fetched / stored"),
]


def latency_table(workloads: list[Workload], names: list[str], workers: int, rounds: int, files: Files) -> str:
    with bucket() as endpoint, FaultProxy(endpoint) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        rows = []
        for workload in workloads:
            folders = {name: files.folder(CONTESTANTS[name], workload) for name in names}
            for folder in folders.values():
                upload(folder, endpoint)
            rows += _rows(workload, folders, workers, rounds, proxy)
    caption = (
        f"With no delay / with {DELAY * 1000:.0f} ms, and {workers} workers. Epochs are in thousands of samples a "
        f"second. Rounds: {rounds}."
    )
    return f"{caption}\n\n{markdown_table(_HEADER, rows)}"


def _rows(
    workload: Workload, folders: dict[str, Path], workers: int, rounds: int, proxy: FaultProxy
) -> list[list[str]]:
    results = defaultdict(list)
    runs = [(name, delay) for name in folders for delay in (0, DELAY, _PROBE)]
    for number in range(rounds):
        for name, delay in runs[:: -1 if number % 2 else 1]:
            proxy.set(delay=delay)
            url = f"s3://{BUCKET}/{folders[name].name}"
            timing = time_in_fresh_process(name, workload.name, url, workers, whole=delay != _PROBE)
            counts = proxy.counts()
            results[name, delay].append(
                (timing.first_batch_seconds, timing.whole_rate, counts["requests"], counts["bytes"])
            )
            print(f"{workload.name}, round {number + 1}: {name}, {delay} s, {timing}", file=sys.stderr)

    def row(name: str) -> list[str]:
        near_first, near_rate, *_ = map(median, zip(*results[name, 0], strict=True))
        first, rate, requests, fetched = map(median, zip(*results[name, DELAY], strict=True))
        far_first = median(result[0] for result in results[name, _PROBE])
        stored = size_on_disk(folders[name])
        return [
            workload.name,
            CONTESTANTS[name].title,
            f"{near_first * 1000:,.0f} / {first * 1000:,.0f}",
            f"{(far_first - near_first) / _PROBE:.1f}",
            f"{near_rate / 1000:,.1f} / {rate / 1000:,.1f}",
            f"{rate / near_rate:.0%}",
            f"{requests / stored * 1e9:,.0f}",
            f"{fetched / stored:.2f}",
        ]

    return list(map(row, folders))
