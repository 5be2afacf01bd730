"""The s3 section: what streaming blobs from SeaweedFS costs the training process, beside clients that only fetch."""

import os
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import numpy as np

from benchmarks import fresh
from benchmarks.bucket import bucket, upload
from benchmarks.files import Files
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, WORKLOADS

_BLOBS = WORKLOADS["blobs"]
_RANGE = 1_000_000
_AT_ONCE = 32
_REFERENCE = "obstore, bare ranges of 1 MB"
Cost = tuple[int, int, float]  # Bytes, requests and CPU seconds.


def s3_table(rounds: int, files: Files) -> str:
    folder = files.folder(CONTESTANTS["streamshard"], _BLOBS)
    results = defaultdict(list)
    with bucket() as endpoint:
        url = upload(folder, endpoint)
        runs: dict[str, tuple[Any, ...]] = {
            "streamshard, a shuffled epoch": (epoch, url, True),
            "streamshard, an epoch in stored order": (epoch, url, False),
            "streamshard, a shuffled epoch from disk": (epoch, folder, True),
            "streamshard, bare blocks": (own_ranges, url, None),
            "streamshard, bare ranges of 1 MB": (own_ranges, url, _RANGE),
            _REFERENCE: (obstore_ranges, url),
            "s3fs, bare ranges of 1 MB": (s3fs_ranges, url),
        }
        for number in range(rounds):
            for name in list(runs)[:: -1 if number % 2 else 1]:
                size, requests, seconds = fresh.call(*runs[name])
                results[name].append((size / seconds / 1e6, requests / size * 1e9))
                print(f"s3, round {number + 1}: {name}, {results[name][-1]}", file=sys.stderr)
    medians = {name: list(map(median, zip(*costs, strict=True))) for name, costs in results.items()}
    rows = [
        [name, f"{rate:,.0f}", f"{rate / medians[_REFERENCE][0]:.2f}", f"{requests:,.0f}"]
        for name, (rate, requests) in medians.items()
    ]
    header = ["reader", "MB a CPU second", "over obstore", "requests per GB"]
    return f"Blobs of 100 KB, with no workers and no TLS. Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


def epoch(url: str, shuffle: bool) -> Cost:
    import streamshard as ss

    source = ss.open(url)
    loader = ss.Loader(ss.Dataset(source, batch_size=BATCH_SIZE, shuffle=shuffle))
    counters, ids, size = source.view.parts[0].store.counters, [], 0
    began = time.process_time()
    for batch in loader:
        ids += batch["id"].tolist()
        size += sum(map(len, batch["data"]))
    seconds = time.process_time() - began
    if sorted(ids) != list(range(_BLOBS.samples)) or batch["data"][-1] != _BLOBS.value(ids[-1]):
        sys.exit("The epoch did not deliver the dataset.")
    return size, counters["requests"], seconds


def own_ranges(url: str, length: int | None) -> Cost:
    """The read step alone, 128 ranges to a call. With no `length`, the ranges are the blocks."""
    import streamshard as ss
    from streamshard.source.block_reader import BlockReader
    from streamshard.storage.ranges import Range, read_ranges

    source = ss.open(url)
    store, contents = source.view.parts[0].store, source.manifest
    if length:
        ranges = [Range(*one) for one in _ranges(url)]
    else:
        ranges = BlockReader(store, contents, False).addresses(np.arange(len(contents.blocks)), 0)
        random.Random(0).shuffle(ranges)
    began = time.process_time()
    calls = (ranges[first : first + 128] for first in range(0, len(ranges), 128))
    size = sum(sum(read_ranges(store, call, lambda _, data: len(data))) for call in calls)
    return size, store.counters["requests"], time.process_time() - began


def obstore_ranges(url: str) -> Cost:
    import obstore
    from obstore.store import S3Store

    store = S3Store.from_url(url, endpoint=os.environ["AWS_ENDPOINT_URL"], client_options={"allow_http": True})
    return _fetch_all(url, lambda name, start, end: obstore.get_range(store, name, start=start, end=end))


def s3fs_ranges(url: str) -> Cost:
    import s3fs

    files = s3fs.S3FileSystem(config_kwargs={"max_pool_connections": _AT_ONCE})
    return _fetch_all(url, lambda name, start, end: files.cat_file(f"{url}/{name}", start=start, end=end))


def _fetch_all(url: str, fetch: Callable[[str, int, int], Any]) -> Cost:
    ranges = _ranges(url)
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
