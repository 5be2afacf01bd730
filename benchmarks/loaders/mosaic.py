"""Mosaic Streaming: uncompressed 64 MB shards and its default shuffle, in a stock DataLoader."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import pyarrow as pa
from torch.utils.data import DataLoader

from benchmarks.handover import collator, to_tensors
from benchmarks.workloads import Workload

# Its example datasets and its own DataLoader import torchvision and transformers. Neither is measured.
for _unused in ("multimodal", "text", "vision", "base.dataloader"):
    sys.modules[f"streaming.{_unused}"] = MagicMock()

from streaming import MDSWriter, StreamingDataset  # noqa: E402

_ENCODINGS = {"tokens": "ndarray:uint16", "x": "ndarray:float32:153", "data": "bytes"}


def write(workload: Workload, folder: Path) -> None:
    columns = {"id": "int", "label": "int", workload.field: _ENCODINGS[workload.field]}
    with MDSWriter(out=str(folder), columns=columns) as writer:
        for table in workload.tables():
            for sample_id, label, value in zip(table["id"], table["label"], table[workload.field], strict=True):
                large = value.as_py() if pa.types.is_binary(value.type) else value.values.to_numpy()
                writer.write({"id": sample_id.as_py(), "label": label.as_py(), workload.field: large})


def batches(workload: Workload, folder: Path | str, workers: int) -> Iterable[dict[str, Any]]:
    place = {"local": str(folder)}
    if "://" in str(folder):
        os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]
        place = {"remote": str(folder), "local": tempfile.mkdtemp()}
    dataset = StreamingDataset(**place, shuffle=True, batch_size=workload.batch_size)
    return map(
        to_tensors,
        DataLoader(dataset, batch_size=workload.batch_size, num_workers=workers, collate_fn=collator(workload)),
    )
