"""The loaders under test, one library a file.

A file has `write(workload, folder)` and `batches(workload, folder, workers, **options)`, which yields one shuffled
epoch as the training loop wants it: tensors, with tokens padded to int64, JPEGs decoded to `pixels`, and other
bytes as a list. The latency section gives `batches` an S3 URL as its folder. To add a peer, write its file, add its
line below and pin it in requirements/.
"""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

_SMALL = ("tokens", "vectors")


@dataclass(frozen=True)
class Contestant:
    """One library with one set of options. Contestants with the same `library` read the same files."""

    title: str
    library: str
    options: dict[str, Any] = field(default_factory=dict)
    workloads: tuple[str, ...] = (*_SMALL, "blobs", "jpegs")

    @property
    def is_peer(self) -> bool:
        return self.library != "streamshard"

    def module(self) -> ModuleType:
        """Imports the library, so that no process pays for one that it does not measure."""
        return importlib.import_module(f"{__name__}.{self.library}")


CONTESTANTS = {
    "streamshard": Contestant("streamshard", "streamshard"),
    "streamshard-bucketed": Contestant("streamshard, bucketed", "streamshard", {"bucket": True}, ("tokens",)),
    "litdata": Contestant("LitData", "litdata"),
    "litdata-tuned": Contestant("LitData, tuned", "litdata", {"batch_decode": "all", "item_shuffle_window": 0}, _SMALL),
    "huggingface": Contestant("Hugging Face Datasets", "huggingface"),
    "mosaic": Contestant("Mosaic Streaming", "mosaic"),
    "grain": Contestant("Grain", "grain"),
    "webdataset": Contestant("WebDataset", "webdataset"),
    "zephon": Contestant("Zephon", "zephon", workloads=(*_SMALL, "blobs")),
    "megatron": Contestant("Megatron Core", "megatron", workloads=("tokens",)),
    "files": Contestant("plain files", "files", workloads=("jpegs",)),
    "spdl": Contestant("SPDL", "spdl", workloads=("jpegs",)),
    "spdl-subprocess": Contestant("SPDL, in a subprocess", "spdl", {"isolated": True}, ("jpegs",)),
}
# The libraries that take any kind of sample. The tables give a ratio to the fastest of these as well.
FIRST_FIVE = ["litdata", "huggingface", "mosaic", "grain", "webdataset"]
