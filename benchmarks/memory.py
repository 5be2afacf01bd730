"""The memory section: the peak beside `buffer_size`, and whether it grows with the data."""

import itertools
import warnings
from typing import Any

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.pss import call_with_peak, measured
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, TENFOLD_TOKENS, WORKLOADS

_STEPS = {64: 5_000, 256: 14_000}  # For a buffer of so many MiB, enough steps to replace every pool in it.
_CASES = [(64, 0), (64, 8), (256, 0), (256, 8)]
_SAMPLING_SECONDS = 0.1


def memory_table(files: Files) -> str:
    folders = [files.folder(CONTESTANTS["streamshard"], one) for one in (WORKLOADS["tokens"], TENFOLD_TOKENS)]
    for folder in folders:
        warm_page_cache(folder)
    rows = []
    for mebibytes, workers in _CASES:
        rows.append([f"{mebibytes} MiB", str(workers)])
        for folder in folders:
            _, peak = call_with_peak(fresh.command(read_steps, folder, mebibytes, workers), _SAMPLING_SECONDS)
            rows[-1] += [f"{peak / 2**20:,.0f}", f"{peak / 2**20 / mebibytes:.2f}"]
    header = ["`buffer_size`", "workers", "tokens", "over the buffer", "ten times the data", "over the buffer"]
    return f"Peak memory beyond imports, in MiB.\n\n{markdown_table(header, rows)}"


def read_steps(folder: str, mebibytes: int, workers: int) -> None:
    from streamshard import Dataset, Loader

    warnings.filterwarnings("ignore", "This DataLoader will create")
    transform = _unchanged if workers else None  # No worker starts without a transform.
    with measured():
        dataset = Dataset(folder, batch_size=BATCH_SIZE, buffer_size=mebibytes << 20, transform=transform)
        batches = itertools.chain.from_iterable(itertools.repeat(Loader(dataset, num_workers=workers)))
        for _ in itertools.islice(batches, _STEPS[mebibytes]):
            pass


def _unchanged(batch: dict[str, Any]) -> dict[str, Any]:
    return batch
