"""Megatron Core's indexed dataset: memory-mapped tokens, fetched a batch at a time in a stock DataLoader.

It stores tokens alone, so the labels lie beside it in a numpy file, and a sample's id is its position.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from benchmarks.handover import padded, to_tensors
from benchmarks.workloads import Workload


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    builder, labels = IndexedDatasetBuilder(str(folder / "tokens.bin"), np.uint16), []
    for table in workload.tables():
        labels += table["label"].to_pylist()
        for tokens in table["tokens"]:
            builder.add_document(tokens.values.to_numpy(), [len(tokens)])
    builder.finalize(str(folder / "tokens.idx"))
    np.save(folder / "labels.npy", labels)


class Documents(Dataset):
    def __init__(self, folder: str) -> None:
        self.tokens, self.labels = IndexedDataset(f"{folder}/tokens"), np.load(f"{folder}/labels.npy")

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, positions: list[int]) -> dict[str, Any]:
        ids = np.array(positions)
        return {"id": ids, "label": self.labels[ids], **padded([self.tokens[one] for one in positions])}


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    dataset = Documents(folder)
    sampler = BatchSampler(RandomSampler(dataset), workload.batch_size, drop_last=False)
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=workers, collate_fn=lambda batch: batch)
    return map(to_tensors, loader)
