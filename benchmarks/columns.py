"""The columns section: shuffled batches of wide numeric tables, beside `take` on an Arrow table in memory."""

import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import click_columns

BATCH_SIZE = 4096
ROWS = {39: 250 * BATCH_SIZE, 200: 50 * BATCH_SIZE, 2000: 5 * BATCH_SIZE}  # About as many values at each width.
_ARROW = "table.arrow"


def columns_table(rounds: int, files: Files) -> str:
    folders = {}
    for width in ROWS:
        arrow = files.written(f"columns-{width}", "arrow", partial(_write_arrow, width))
        folders[width] = arrow, files.written(f"columns-{width}", "streamshard", partial(_write_shards, arrow))

    def measure(width: int) -> Figures:
        warm_page_cache(folders[width][1])
        return fresh.call(time_columns, *folders[width])

    rows = [
        [
            *(f"{width:,}", f"{ROWS[width]:,}", f"{own['streamshard'] / 1000:,.1f}"),
            f"{1e9 / own['streamshard'] / width:.1f}",
            *(f"{own['take'] / 1000:,.1f}", f"{own['streamshard'] / own['take']:.2f}"),
            *(f"{own['tensors'] / 1000:,.1f}", f"{own['streamshard'] / own['tensors']:.2f}"),
        ]
        for width, own in medians(ROWS, rounds, measure).items()
    ]
    header = ["columns", "rows", "streamshard", "ns a value", "`take`", "over it", "`take` and tensors", "over it"]
    caption = f"Thousands of rows a CPU second, in batches of {BATCH_SIZE:,}, over the whole epoch. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"


def _write_arrow(width: int, folder: Path) -> None:
    random, rows = np.random.default_rng(width), ROWS[width]
    columns = {"id": np.arange(rows, dtype=np.int32), **click_columns(width - 1, random, rows)}
    folder.mkdir()
    table = pa.table(columns)
    with pa.ipc.new_file(folder / _ARROW, table.schema) as writer:
        writer.write_table(table)


def _read_arrow(folder: Path | str) -> pa.Table:
    """In memory, with each column in one piece, which is how `take` is fastest."""
    with pa.OSFile(str(Path(folder, _ARROW))) as file:
        return pa.ipc.open_file(file).read_all()


def _write_shards(arrow: Path, folder: Path) -> None:
    import streamshard as ss

    with ss.Writer(folder) as writer:
        writer.write_table(_read_arrow(arrow))


def time_columns(arrow: str, folder: str) -> Figures:
    import torch

    from streamshard import Dataset, Loader

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    table = _read_arrow(arrow)
    names = table.column_names

    def taken() -> Iterator[pa.RecordBatch]:
        (whole,) = table.to_batches()
        return map(whole.take, np.random.default_rng(0).permutation(len(table)).reshape(-1, BATCH_SIZE))

    def tensors() -> Iterator[dict[str, Any]]:
        for part in taken():
            yield {name: torch.from_numpy(one.to_numpy()) for name, one in zip(names, part.columns, strict=True)}

    def loaded() -> Loader:
        return Loader(Dataset(folder, batch_size=BATCH_SIZE), num_workers=0)  # A reader's CPU time would not count.

    ways = {"take": taken, "streamshard": loaded, "tensors": tensors}
    table.slice(0, 1).take([0])  # Arrow imports its compute functions on first use.
    rates = {}
    for way, batches in ways.items():
        began, ids = time.process_time(), []
        for batch in batches():
            ids.append(np.array(batch["id"]))
        rates[way] = len(table) / (time.process_time() - began)
        _check(table, np.concatenate(ids), batch)
    return rates


def _check(table: pa.Table, ids: np.ndarray, last: Any) -> None:
    if not np.array_equal(np.sort(ids), np.arange(len(table))) or np.all(np.diff(ids) > 0):
        sys.exit("The epoch did not deliver every row once, shuffled.")
    expected = table.take(np.asarray(last["id"]))
    for name in table.column_names:
        if not np.array_equal(np.asarray(last[name]), expected[name].to_numpy()):
            sys.exit(f'The last batch has the wrong "{name}".')
