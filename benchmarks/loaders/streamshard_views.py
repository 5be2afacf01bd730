"""streamshard through its views. The workload gains two lopsided classes to balance, and is also stored in halves."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.workloads import BATCH_SIZE, Workload

# Named here, so that torch is imported before the clock starts.
from streamshard import Dataset, Loader, Writer, mix, open

CLASS_SHARES = [0.70, 0.20, 0.09, 0.01]
MIX_WEIGHTS = [0.7, 0.3]


def write(workload: Workload, folder: Path) -> None:
    random, bounds = np.random.default_rng(0), np.cumsum(CLASS_SHARES[:-1])
    index = ["scattered", "sorted"]
    with Writer(folder / "whole", index=index) as whole, Writer(folder / "a") as a, Writer(folder / "b") as b:
        for table in workload.tables():
            places = table["id"].to_numpy() / workload.samples
            for name, values in zip(index, (random.random(len(table)), places), strict=True):
                table = table.append_column(name, pa.array(np.searchsorted(bounds, values, "right")))
            whole.write_table(table)
            (a if places[0] < 0.5 else b).write_table(table)


def batches(workload: Workload, folder: Path, workers: int, view: str) -> Iterable[dict[str, Any]]:
    if view == "mix":
        source = mix([open(folder / "a"), open(folder / "b")], weights=MIX_WEIGHTS)
    else:
        source = open(folder / "whole") if view == "plain" else open(folder / "whole").balanced(view)
    return Loader(Dataset(source, batch_size=BATCH_SIZE), num_workers=workers)
