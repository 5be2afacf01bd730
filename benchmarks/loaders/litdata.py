"""LitData: uncompressed 64 MB chunks, in a stock DataLoader, which is a little faster than its resumable one."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
from litdata import StreamingDataset
from litdata.streaming import Cache, downloader
from torch.utils.data import DataLoader

from benchmarks.handover import collator, to_tensors
from benchmarks.workloads import Workload


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    chunks = Cache(str(folder), chunk_bytes="64MB")
    for table in workload.tables():
        for sample_id, label, value in zip(table["id"], table["label"], table[workload.field], strict=True):
            large = value.as_py() if pa.types.is_binary(value.type) else value.values.to_numpy()
            chunks[sample_id.as_py()] = {"id": sample_id.as_py(), "label": label.as_py(), workload.field: large}
    chunks.done()
    chunks.merge()


def batches(workload: Workload, folder: Path | str, workers: int, **options: Any) -> Iterable[dict[str, Any]]:
    if "://" in str(folder):
        # Its fast downloader takes only HTTPS by default, and the server on loopback has no certificate.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        options |= {
            "cache_dir": tempfile.mkdtemp(),
            "storage_options": {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]},
        }
    dataset = StreamingDataset(str(folder), shuffle=True, drop_last=False, **options)
    loader = DataLoader(dataset, batch_size=workload.batch_size, num_workers=workers, collate_fn=collator(workload))
    return map(to_tensors, loader)
