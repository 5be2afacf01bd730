"""The memory section: the peak beside `buffer_size`, and whether it grows with the data."""

import itertools
import warnings
from typing import Any

import psutil

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.pss import call_with_peak, measured
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, TENFOLD_TOKENS, WORKLOADS

_STEPS = {64: 5_000, 256: 14_000}  # For a buffer of so many MiB, enough steps to replace every pool in it.
_LOADERS = {  # The options of each, and whether it has a transform, without which no worker starts.
    "threads": ({"num_workers": 0}, False),
    "one reader": ({}, False),
    "2 readers": ({"num_workers": 2}, False),
    "one reader and 8 workers": ({"num_workers": 8}, True),
}
_CASES = [(64, "one reader"), *((256, loader) for loader in _LOADERS)]
_SAMPLING_SECONDS = 0.05


def memory_table(files: Files) -> str:
    folders = [files.folder(CONTESTANTS["streamshard"], one) for one in (WORKLOADS["tokens"], TENFOLD_TOKENS)]
    for folder in folders:
        warm_page_cache(folder)
    rows = []
    for mebibytes, loader in _CASES:
        rows.append([f"{mebibytes} MiB", loader])
        for folder in folders:
            command = fresh.command(read_steps, folder, mebibytes, *_LOADERS[loader])
            processes, peak = call_with_peak(command, _SAMPLING_SECONDS)
            rows[-1] += [f"{peak / 2**20:,.0f}", f"{peak / 2**20 / mebibytes:.2f}"]
        rows[-1].append(str(processes))
    header = ["`buffer_size`", "Loader", "tokens", "over the buffer", "ten times the data", "over the buffer"]
    caption = "Peak memory of all processes, beyond the training process's imports, in MiB."
    return f"{caption}\n\n{markdown_table([*header, 'processes'], rows)}"


def read_steps(folder: str, mebibytes: int, options: dict[str, int], has_transform: bool) -> int:
    """Gives the number of processes that were at work."""
    from streamshard import Dataset, Loader

    warnings.filterwarnings("ignore", "This DataLoader will create")
    transform = _unchanged if has_transform else None
    with measured():
        dataset = Dataset(folder, batch_size=BATCH_SIZE, buffer_size=mebibytes << 20, transform=transform)
        batches = itertools.chain.from_iterable(itertools.repeat(Loader(dataset, **options)))
        for _ in itertools.islice(batches, _STEPS[mebibytes]):
            pass
    return 1 + len(psutil.Process().children(recursive=True))


def _unchanged(batch: dict[str, Any]) -> dict[str, Any]:
    return batch
