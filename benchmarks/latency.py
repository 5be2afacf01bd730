"""The latency section: an epoch streamed from SeaweedFS, with a delay added to every request and with none."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import boto3

from benchmarks.epoch import time_in_fresh_process
from benchmarks.files import Files, size_on_disk
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import Workload
from tests.faults import FaultProxy
from tests.servers import BUCKET, KEY, SECRET, WEED, seaweedfs

STREAMERS = ["streamshard", "litdata", "mosaic"]
DELAY = 0.03
_PROBE = 0.3  # For counting round trips. A few times 30 ms would drown in the noise of the rest.
_HEADER = [
    *("workload", "loader", "first batch, ms", "round trips", "whole epoch", "kept"),
    *("requests per GB", "bytes fetched / stored"),
]


def latency_table(workloads: list[Workload], names: list[str], workers: int, rounds: int, files: Files) -> str:
    with _server() as (endpoint, proxy):
        rows = []
        for workload in workloads:
            folders = {name: files.folder(CONTESTANTS[name], workload) for name in names}
            for folder in folders.values():
                _upload(folder, endpoint)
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


@contextlib.contextmanager
def _server() -> Iterator[tuple[str, FaultProxy]]:
    """The server's own address, and the proxy, at which the environment points every loader."""
    weed = WEED or subprocess.check_output(["tools/seaweedfs"], text=True).strip()
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        os.environ.pop(name, None)
    with (
        tempfile.TemporaryDirectory() as folder,
        seaweedfs(folder, weed) as endpoint,
        FaultProxy(endpoint) as proxy,
    ):
        os.environ.update(
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=SECRET,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_ENDPOINT_URL=proxy.endpoint,
            AWS_EC2_METADATA_DISABLED="true",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        )
        yield endpoint, proxy


def _upload(folder: Path, endpoint: str) -> None:
    client = boto3.client("s3", endpoint_url=endpoint)
    for path in folder.rglob("*"):
        if path.is_file():
            client.put_object(Bucket=BUCKET, Key=str(path.relative_to(folder.parent)), Body=path.read_bytes())
    os.sync()
