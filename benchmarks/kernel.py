"""The kernel section: what a few lines of C would gain over numpy in making token batches."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, WORKLOADS
from streamshard import Dataset, Loader
from streamshard.batching.fields import Field
from streamshard.batching.gathers import Picks, gather
from streamshard.batching.window import Window
from streamshard.format.nested import offsets_of
from streamshard.loading.stream import Tally

_SOURCE = """
#include <stdint.h>
#include <string.h>

void batch(int64_t *out, const uint16_t *flat, const int64_t *offsets, const int64_t *rows, long count, long width) {
    for (long row = 0; row < count; row++, out += width) {
        const uint16_t *from = flat + offsets[rows[row]];
        long length = offsets[rows[row] + 1] - offsets[rows[row]];
        for (long at = 0; at < length; at++) out[at] = from[at];
        memset(out + length, 0, (width - length) * sizeof *out);
    }
}
"""
_Pool = tuple[Any, Field, Picks]  # The tokens' column, their field, and the batches to make from them.


def kernel_table(rounds: int, files: Files) -> str:
    if not (compiler := shutil.which("cc")):
        return "Not measured: there is no C compiler."
    folder = files.folder(CONTESTANTS["streamshard"], WORKLOADS["tokens"])
    warm_page_cache(folder)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "kernel.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", str(library)]
        subprocess.run([compiler, *flags], input=_SOURCE, text=True, check=True)
        for title, bucket in (("unbucketed", False), ("bucketed", True)):
            numpy, c, epoch = fresh.call(_measure, folder, library, bucket, rounds)
            gains = f"{numpy / c:.2f}", f"{epoch:.1f}", f"{epoch / (epoch - numpy + c):.2f}"
            rows.append([title, f"{numpy:.1f}", f"{c:.1f}", *gains])
    header = ["batches", "numpy", "C", "gain", "whole epoch today", "gain for the epoch, calculated"]
    return f"Microseconds a batch of tokens, on one core. Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


def _measure(folder: str, library: str, bucket: bool, rounds: int) -> list[float]:
    fresh.keep_to_one_core()
    kernel = ctypes.PyDLL(library).batch
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 2, None
    dataset = partial(Dataset, folder, batch_size=BATCH_SIZE, bucket=bucket)
    pools, steps = _pools(dataset()), len(dataset())
    ways = [partial(_with_numpy, pools), partial(_with_c, pools, kernel), lambda: Loader(dataset())]
    if not all(np.array_equal(*pair) for pair in zip(ways[0](), ways[1](), strict=True)):
        sys.exit("The kernel's batches differ from streamshard's.")
    seconds = [list(map(_seconds, ways)) for _ in range(rounds)]
    return [median(times) / steps * 1e6 for times in zip(*seconds, strict=True)]


def _pools(dataset: Dataset) -> list[_Pool]:
    steps = defaultdict(list)
    stream = dataset.stream(dataset.shown.position, 1, Tally(), Window.steps_sharing_samples)
    for window in stream:
        place = [field.name for field in window.samples.fields].index("tokens")
        steps[window.samples.columns[place]].append(window.picks.rows)
        field = window.samples.fields[place]
    stream.close()
    return [
        (column, field, Picks(np.concatenate(rows).astype(np.int64), offsets_of(np.array(list(map(len, rows))))))
        for column, rows in steps.items()
    ]


def _with_numpy(pools: list[_Pool]) -> Iterator[np.ndarray]:
    for column, field, picks in pools:
        yield from gather(column, field, 0, picks)["tokens"]


def _with_c(pools: list[_Pool], kernel: Callable[..., None]) -> Iterator[np.ndarray]:
    for column, _, picks in pools:
        assert column.flat.dtype == np.uint16 and column.offsets.dtype == np.int64
        flat, offsets, rows = (array.ctypes.data for array in (column.flat, column.offsets, picks.rows))
        widths = np.maximum.reduceat(column.shapes[:, 0][picks.rows], picks.offsets[:-1]).tolist()
        for span, width in zip(picks.slices, widths, strict=True):
            out = np.empty((span.stop - span.start, width), np.int64)
            kernel(ctypes.byref(ctypes.c_char.from_buffer(out)), flat, offsets, rows + 8 * span.start, len(out), width)
            yield out


def _seconds(batches: Callable[[], Iterable[Any]]) -> float:
    began = time.perf_counter()
    deque(batches(), 0)
    return time.perf_counter() - began
