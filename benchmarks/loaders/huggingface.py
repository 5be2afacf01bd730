"""Hugging Face Datasets: memory-mapped Arrow, fetched a batch at a time and collated without a loop over samples."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from benchmarks.handover import collator, to_tensors
from benchmarks.workloads import Workload


def write(workload: Workload, folder: Path) -> None:
    datasets.disable_progress_bars()
    datasets.Dataset(pa.concat_tables(workload.tables()), fingerprint=workload.name).save_to_disk(str(folder))


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    dataset = datasets.load_from_disk(str(folder)).with_format("arrow")
    sampler = BatchSampler(RandomSampler(dataset), workload.batch_size, drop_last=False)
    collate = (lambda table: collator(workload)(table.to_pylist())) if workload.is_photos else _collate
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=workers, collate_fn=collate)
    return map(to_tensors, loader)


def _collate(table: pa.Table) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        if name == "data":
            batch[name] = chunks.to_pylist()
        elif name == "tokens":
            column = chunks.combine_chunks()
            offsets = column.offsets.to_numpy()
            lengths = batch["tokens_lengths"] = offsets[1:] - offsets[:-1]
            filled = np.arange(lengths.max(), dtype=np.int32) < lengths[:, None]
            batch[name] = np.zeros(filled.shape, np.uint16)
            batch[name][filled] = column.flatten().to_numpy()
        elif name == "x":
            batch[name] = chunks.combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        else:
            batch[name] = chunks.to_numpy()
    return batch
