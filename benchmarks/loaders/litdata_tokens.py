"""LitData's TokensLoader: tokens end to end in uncompressed chunks, cut into rows that mark no document's end."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.handover import to_tensors
from benchmarks.workloads import Workload

_CHUNK_TOKENS = 2**25  # 64 MiB


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    chunks = Cache(str(folder), chunk_size=_CHUNK_TOKENS, item_loader=TokensLoader())
    for number, table in enumerate(workload.tables()):
        chunks[number] = table["tokens"].combine_chunks().flatten().to_numpy()
    chunks.done()
    chunks.merge()


def batches(workload: Workload, folder: str, workers: int, threads: bool = False) -> Iterable[dict[str, Any]]:
    dataset = StreamingDataset(folder, shuffle=True, drop_last=False, item_loader=TokensLoader(workload.pack))
    options = {"batch_size": workload.batch_size, "num_workers": workers, "collate_fn": np.array}
    loader = StreamingDataLoader(dataset, backend="thread", **options) if threads else DataLoader(dataset, **options)
    return (to_tensors({"tokens": rows}) for rows in loader)
