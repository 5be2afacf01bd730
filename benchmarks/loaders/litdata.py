"""LitData: uncompressed 64 MB chunks, in a stock DataLoader, which is a little faster than its resumable one."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from litdata import StreamingDataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.handover import to_tensors
from benchmarks.workloads import BATCH_SIZE, Workload


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    chunks = Cache(str(folder), chunk_bytes="64MB")
    for table in workload.tables():
        for sample_id, label, value in zip(table["id"], table["label"], table[workload.field], strict=True):
            large = value.as_py() if pa.types.is_binary(value.type) else value.values.to_numpy()
            chunks[sample_id.as_py()] = {"id": sample_id.as_py(), "label": label.as_py(), workload.field: large}
    chunks.done()
    chunks.merge()


def batches(workload: Workload, folder: Path, workers: int, **options: Any) -> Iterable[dict[str, Any]]:
    dataset = StreamingDataset(str(folder), shuffle=True, drop_last=False, **options)
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=_collate)
    return map(to_tensors, loader)


def _collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {name: [sample[name] for sample in samples] for name in samples[0]}
    if "tokens" in batch:
        lengths = batch["tokens_lengths"] = [len(row) for row in batch["tokens"]]
        padded = np.zeros((len(samples), max(lengths)), np.uint16)
        for number, row in enumerate(batch["tokens"]):
            padded[number, : len(row)] = row
        batch["tokens"] = padded
    return {name: values if name == "data" else np.asarray(values) for name, values in batch.items()}
