"""WebDataset: uncompressed tar shards with one member for each sample, batched in the workers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webdataset
from torch.utils.data import DataLoader

from benchmarks.handover import collator, to_tensors
from benchmarks.records import decode, encoded
from benchmarks.workloads import Workload

_SHARDS = 8
_PHOTOS_IN_SHARD = 512  # Each worker needs shards of its own.


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    in_shard = min(_PHOTOS_IN_SHARD if workload.is_photos else workload.samples, workload.samples // _SHARDS)
    # A whole number as mtime spares each member an extended header.
    options = {"maxcount": in_shard, "verbose": 0, "encoder": False, "mtime": 1}
    with webdataset.ShardWriter(str(folder / "%03d.tar"), **options) as writer:
        for number, record in enumerate(encoded(workload)):
            writer.write({"__key__": str(number), "bin": record})


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    shards = sorted(map(str, Path(folder).glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000)
    collate = collator(workload)
    dataset = samples.batched(workload.batch_size, lambda raw: collate([decode(workload.field, s["bin"]) for s in raw]))
    return map(to_tensors, DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=lambda batch: batch))
