"""The steps section: how much the loader slows a training step that needs the GIL, as launching kernels does."""

import gc
import itertools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

from benchmarks import fresh
from benchmarks.bucket import bucket, upload
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import ARRAYS, CLICKS, TENFOLD_TOKENS, WORKLOADS, Workload

CALLS = {"cpu": 12_000, "cuda": 3_000}  # Either makes a step of 10 to 25 ms.
STEPS = 120
START = 10  # Steps that overlap the loading of the first pools, and are reported apart.
_MEMORY_STEPS = 40
_PLACES = ["disk", "S3"]


@dataclass(frozen=True)
class Feed:
    workload: Workload
    settings: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)  # for the Loader


# With a small buffer, pools are replaced all through a short run. The default buffer has the largest pools, and the
# run sees them load at the start of the epoch.
FEEDS = {
    "tokens, buffer of 16 MiB": Feed(TENFOLD_TOKENS, {"batch_size": 128, "bucket": True, "buffer_size": "16MiB"}),
    "tokens, default buffer": Feed(TENFOLD_TOKENS, {"batch_size": 128, "bucket": True}),
    "blobs, buffer of 128 MiB": Feed(WORKLOADS["blobs"], {"batch_size": 16, "buffer_size": "128MiB"}),
    "16 packed rows of 4,096": Feed(TENFOLD_TOKENS, {"batch_size": 16, "pack": 4096}),
    "16 arrays of 222 KiB": Feed(ARRAYS, {"batch_size": 16}),
    "8,192 rows of a click log": Feed(CLICKS, {"batch_size": 8_192}),
}
# A machine with a GPU has the cores for more readers.
GPU_FEEDS = FEEDS | {"65,536 rows of a click log, 4 readers": Feed(CLICKS, {"batch_size": 65_536}, {"num_workers": 4})}


def steps_table(device: str, rounds: int, files: Files) -> str:
    feeds = FEEDS if device == "cpu" else GPU_FEEDS
    folders = {name: files.folder(CONTESTANTS["streamshard"], feed.workload) for name, feed in feeds.items()}
    with bucket() as endpoint:
        urls = {folder: upload(folder, endpoint) for folder in set(folders.values())}

        def measure(name: str) -> Figures:
            warm_page_cache(folders[name])
            return fresh.call(time_steps, name, device, folders[name], urls[folders[name]])

        results = medians(feeds, rounds, measure)
    rows = [
        [
            name,
            f"{own['milliseconds']:.1f}",
            " / ".join(f"{own[f'{place} mean']:.2f}" for place in _PLACES),
            " / ".join(f"{own[f'{place} longest']:.1f}" for place in ["memory", *_PLACES]),
            " / ".join(f"{own[f'{place} megabytes']:,.0f}" for place in _PLACES),
            " / ".join(f"{own[f'{place} start mean']:.1f} ({own[f'{place} start longest']:.1f})" for place in _PLACES),
        ]
        for name, own in results.items()
    ]
    header = ["data", "step from memory, ms", "mean step over that: disk / S3"]
    header += ["longest step in medians: memory / disk / S3", "MB read meanwhile: disk / S3"]
    header += [f"first {START} steps, mean (longest): disk / S3"]
    calls = f"{CALLS[device]:,} torch calls each on {fresh.call(device_name, device)}"
    caption = f"{STEPS} steps after the first {START}, of {calls}. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"


def device_name(device: str) -> str:
    import torch

    return "the CPU" if device == "cpu" else f"an {torch.cuda.get_device_name()}"


def time_steps(name: str, device: str, folder: str, url: str) -> Figures:
    """Steps from memory come before and after each loader's, while no loader is open."""
    import torch

    from streamshard import Dataset, Loader

    torch.set_num_threads(1)
    feed, copies = GPU_FEEDS[name], {} if device == "cpu" else {"device": device}
    held = itertools.cycle(list(itertools.islice(Loader(Dataset(folder, **feed.settings), num_workers=0, **copies), 8)))

    def from_memory() -> list[float]:
        gc.collect()
        time.sleep(0.1)  # for the last loader's requests to end
        return _seconds(held, _MEMORY_STEPS)

    _seconds(held, START)  # warms torch up
    baselines, figures = [from_memory()], {}
    s3 = {"storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}}
    for place, source, options in zip(_PLACES, (folder, url), ({}, s3), strict=True):
        loader = Loader(Dataset(source, **feed.settings, **options), **feed.options, **copies)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        start = _seconds(batches, START)
        before = loader.metrics()["bytes_fetched"]
        seconds = _seconds(batches, STEPS)
        figures[f"{place} megabytes"] = (loader.metrics()["bytes_fetched"] - before) / 1e6
        del batches, loader  # Ends its reader.
        baselines.append(from_memory())
        for part, own in {place: seconds, f"{place} start": start}.items():
            figures[f"{part} mean"] = mean(own) / mean(baselines[-2] + baselines[-1])
            figures[f"{part} longest"] = max(own) / median(seconds)
    seconds = list(itertools.chain(*baselines))
    return figures | {"memory longest": max(seconds) / median(seconds), "milliseconds": 1000 * mean(seconds)}


def _seconds(batches: Iterator[dict[str, Any]], steps: int) -> list[float]:
    """The time of each step, with its wait for the batch."""
    import torch

    marks = [time.perf_counter()]
    for batch in itertools.islice(batches, steps):
        state = batch["label"][:8].float()
        for _ in range(CALLS[state.device.type] // 2):
            state = torch.tanh(state + state)
        state.tolist()  # Waits for the device.
        marks.append(time.perf_counter())
    if len(marks) <= steps:
        sys.exit(f"Expected {steps} steps; got {len(marks) - 1}.")
    return [end - start for start, end in itertools.pairwise(marks)]
