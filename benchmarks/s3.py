"""The s3 section: the CPU time that streaming from SeaweedFS takes, beside clients that only fetch."""

import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import fresh
from benchmarks.bucket import bucket, upload
from benchmarks.epoch import check_content
from benchmarks.files import Files
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import BATCH_SIZE, WORKLOADS
from tests.servers import free_ports
from tests.storage.certificates import write_certificate

_RANGE = 1_000_000
_AT_ONCE = 32
_SLOW_RANGES = 300  # Enough to rate a client that decides no ratio.
_REFERENCE = "obstore, bare ranges of 1 MB"


def s3_table(rounds: int, files: Files) -> str:
    folders = [files.folder(CONTESTANTS["streamshard"], WORKLOADS[name]) for name in ("blobs", "tokens")]
    with tempfile.TemporaryDirectory() as scratch:
        certificate, (port,) = write_certificate(Path(scratch, "server.pem")), free_ports(1)
        tls = {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{port}", "AWS_CA_BUNDLE": certificate}
        with bucket(f"-s3.port.https={port}", f"-s3.cert.file={certificate}", f"-s3.key.file={certificate}") as server:
            urls = [upload(folder, server) for folder in folders]

            def measure(scheme: str) -> Figures:
                with mock.patch.dict(os.environ, tls if scheme == "https" else {}):
                    return fresh.call(time_readers, *urls)

            plain, secure = medians(["http", "https"], rounds, measure).values()
    rows = []
    for name in _readers("", ""):
        cells = [
            cell for own in (plain, secure) for cell in (f"{own[name]:,.0f}", f"{own[name] / own[_REFERENCE]:.2f}")
        ]
        rows.append([name, *cells, f"{plain[f'{name}: requests']:,.0f}"])
    header = ["reader", "without TLS", "over obstore", "with TLS", "over obstore", "requests per GB"]
    return f"Stored megabytes a CPU second, with 0 workers. Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


Cost = tuple[int, int, float]  # Bytes, requests and CPU seconds.


def _readers(blobs: str, tokens: str) -> dict[str, Callable[[], Cost]]:
    return {
        "streamshard, a shuffled epoch of blobs": partial(epoch, "blobs", blobs, True),
        _REFERENCE: partial(obstore_ranges, blobs),
        "streamshard, bare ranges of 1 MB": partial(own_ranges, blobs),
        "s3fs, bare ranges of 1 MB": partial(s3fs_ranges, blobs),
        "streamshard, a shuffled epoch of tokens": partial(epoch, "tokens", tokens, True),
        "streamshard, tokens in stored order": partial(epoch, "tokens", tokens, False),
    }


def time_readers(blobs: str, tokens: str) -> Figures:
    figures = {}
    for name, read in _readers(blobs, tokens).items():
        size, requests, seconds = read()
        figures |= {name: size / seconds / 1e6, f"{name}: requests": requests / size * 1e9}
    return figures


def epoch(workload: str, url: str, shuffle: bool) -> Cost:
    import streamshard as ss

    source = ss.open(url)
    dataset = ss.Dataset(source, batch_size=BATCH_SIZE, shuffle=shuffle)
    loader = ss.Loader(dataset, num_workers=0)  # A reader's CPU time would not count.
    ids, began = [], time.process_time()
    for batch in loader:
        ids += batch["id"].tolist()
    seconds = time.process_time() - began
    if sorted(ids) != list(range(WORKLOADS[workload].samples)):
        sys.exit("The epoch did not deliver each sample once.")
    check_content(batch, WORKLOADS[workload])
    return sum(one.size for one in source.manifest.shards), source.view.parts[0].store.counters["requests"], seconds


def own_ranges(url: str) -> Cost:
    """The read step alone, with nothing checked or decoded."""
    from streamshard.storage.ranges import Range, read_ranges
    from streamshard.storage.store import Store

    store, ranges = Store(url), [Range(*one) for one in _ranges(url)]
    began = time.process_time()
    size = sum(read_ranges(store, ranges, lambda _, data: len(data)))
    return size, store.counters["requests"], time.process_time() - began


def obstore_ranges(url: str) -> Cost:
    import obstore
    from obstore.store import S3Store

    endpoint, options = os.environ["AWS_ENDPOINT_URL"], dict[str, Any](allow_http=True)
    if endpoint.startswith("https"):
        options["root_certificate"] = Path(os.environ["AWS_CA_BUNDLE"]).read_text()
    store = S3Store.from_url(url, endpoint=endpoint, client_options=options)
    return _fetch_all(url, lambda name, start, end: obstore.get_range(store, name, start=start, end=end))


def s3fs_ranges(url: str) -> Cost:
    import s3fs

    files = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": _AT_ONCE})
    return _fetch_all(url, lambda name, start, end: files.cat_file(f"{url}/{name}", start=start, end=end), _SLOW_RANGES)


def _fetch_all(url: str, fetch: Callable[[str, int, int], Any], most: int | None = None) -> Cost:
    ranges = _ranges(url)[:most]
    fetch(*ranges[0])  # Setting a client up is not counted.
    began = time.process_time()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        size = sum(threads.map(lambda one: len(fetch(*one)), ranges))
    return size, len(ranges), time.process_time() - began


def _ranges(url: str) -> list[tuple[str, int, int]]:
    """All of the shards' bytes, in a shuffled order."""
    import streamshard as ss

    shards = ss.open(url).manifest.shards
    ranges = [(one.name, at, min(at + _RANGE, one.size)) for one in shards for at in range(0, one.size, _RANGE)]
    random.Random(0).shuffle(ranges)
    return ranges
