"""streamshard with its defaults: compressed, checksummed and shuffled over the default buffer."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import streamshard as ss
from benchmarks.photos import CROP
from benchmarks.workloads import Workload

# Named here, so that torch is imported before the clock starts, as it is for the peers.
from streamshard import Dataset, Loader

DECODE = {"data": ss.decode.Image(CROP, crop="random", flip=True)}


def write(workload: Workload, folder: Path) -> None:
    with ss.Writer(folder) as writer:
        for table in workload.tables():
            writer.write_table(table)


def batches(workload: Workload, folder: Path | str, workers: int | None, **options: Any) -> Iterable[dict[str, Any]]:
    """With `workers` None, the Loader has its default, which is one reader."""
    if "://" in str(folder):
        options["storage_options"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    if workload.is_photos and "sample_transform" not in options:
        options["decode"] = DECODE
    dataset = Dataset(folder, batch_size=workload.batch_size, pack=workload.pack, **options)
    return Loader(dataset) if workers is None else Loader(dataset, num_workers=workers)
