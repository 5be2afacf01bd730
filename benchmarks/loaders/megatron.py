"""Megatron Core: memory-mapped tokens in a stock DataLoader, from its IndexedDataset, or packed by its GPTDataset.

It stores tokens alone, so the labels lie beside it in a numpy file, and a sample's id is its position.
"""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, default_collate

from benchmarks.handover import padded, to_tensors
from benchmarks.workloads import PACKED_TOKENS, Workload


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    builder, labels = IndexedDatasetBuilder(str(folder / "tokens.bin"), np.uint16), []
    for table in workload.tables():
        labels += table["label"].to_pylist()
        tokens = table["tokens"].combine_chunks()
        builder.add_document(tokens.flatten().to_numpy(), tokens.value_lengths().to_pylist())
    builder.finalize(str(folder / "tokens.idx"))
    np.save(folder / "labels.npy", labels)
    _packed(str(folder))  # Saves its order beside the tokens, so that no timed run has to make it.


class Documents(Dataset):
    def __init__(self, folder: str) -> None:
        self.tokens, self.labels = IndexedDataset(f"{folder}/tokens"), np.load(f"{folder}/labels.npy")

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, positions: list[int]) -> dict[str, Any]:
        ids = np.array(positions)
        return {"id": ids, "label": self.labels[ids], **padded([self.tokens[one] for one in positions])}


def _packed(folder: str) -> GPTDataset:
    """Its fastest setting, which marks no document's end."""
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=PACKED_TOKENS.pack,
        path_to_cache=f"{folder}/order",
        tokenizer=SimpleNamespace(vocab_size=50_257, eod=50_256, unique_identifiers="GPT-2"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    tokens = IndexedDataset(f"{folder}/tokens")
    return GPTDataset(tokens, "tokens", np.arange(len(tokens), dtype=np.int32), None, Split.train, config)


def _only_tokens(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {"tokens": default_collate([sample["tokens"] for sample in samples])}


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    if workload.pack:
        return DataLoader(_packed(folder), workload.batch_size, num_workers=workers, collate_fn=_only_tokens)
    dataset = Documents(folder)
    sampler = BatchSampler(RandomSampler(dataset), workload.batch_size, drop_last=False)
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=workers, collate_fn=lambda batch: batch)
    return map(to_tensors, loader)
