"""No library: a file for each image, read by a map-style dataset in a stock DataLoader."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Dataset

from benchmarks.handover import collator
from benchmarks.workloads import Workload


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    for table in workload.tables():
        for sample in table.to_pylist():
            (folder / f"{sample['id']}-{sample['label']}.jpg").write_bytes(sample["data"])


class Photos(Dataset):
    def __init__(self, folder: str) -> None:
        self.paths = sorted(Path(folder).iterdir())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> dict[str, Any]:
        path = self.paths[position]
        sample_id, label = map(int, path.stem.split("-"))
        return {"id": sample_id, "label": label, "data": path.read_bytes()}


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    return DataLoader(Photos(folder), workload.batch_size, True, num_workers=workers, collate_fn=collator(workload))
