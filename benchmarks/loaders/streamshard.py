"""streamshard with its defaults: compressed, checksummed and shuffled over the default buffer."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import streamshard as ss
from benchmarks.workloads import BATCH_SIZE, Workload

# Named here, so that torch is imported before the clock starts, as it is for the peers.
from streamshard import Dataset, Loader


def write(workload: Workload, folder: Path) -> None:
    with ss.Writer(folder) as writer:
        for table in workload.tables():
            writer.write_table(table)


def batches(workload: Workload, folder: Path | str, workers: int, **options: Any) -> Iterable[dict[str, Any]]:
    if "://" in str(folder):
        options["storage_options"] = {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    return Loader(Dataset(folder, batch_size=BATCH_SIZE, **options), num_workers=workers)
