"""The loaders under test, one library a file.

A file has `write(workload, folder)` and `batches(workload, folder, workers, **options)`, which yields one shuffled
epoch as the training loop wants it: tensors, with tokens padded to int64, JPEGs decoded to `pixels`, and other
bytes as a list. Packed rows need only their `tokens`. The latency section gives `batches` an S3 URL as its folder.
To add a peer, write its file, add its line below and pin it in requirements/.
"""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from benchmarks.photos import decode_photo
from benchmarks.workloads import LARGE, WORKLOADS, Workload

_SMALL = ("tokens", "vectors")
_USUAL = (*_SMALL, "blobs")


@dataclass(frozen=True)
class Contestant:
    """One library with one set of options. Contestants with the same `library` read the same files."""

    title: str
    library: str
    options: dict[str, Any] = field(default_factory=dict)
    workloads: tuple[str, ...] = (*_USUAL, "jpegs")
    slow_on: tuple[str, ...] = ()  # Workloads whose small size already lasts it seconds. The large is slow to write.
    stored_by: str | None = None  # The library whose files it reads, if it has none of its own.

    @property
    def is_peer(self) -> bool:
        return self.library != "streamshard"

    def sized(self, workload: str) -> Workload:
        """A workload of the speed section, at the size that this contestant reads."""
        return WORKLOADS[workload] if workload in self.slow_on else LARGE[workload]

    def module(self) -> ModuleType:
        """Imports the library, so that no process pays for one that it does not measure."""
        return importlib.import_module(f"{__name__}.{self.library}")


CONTESTANTS = {
    "streamshard": Contestant("streamshard", "streamshard", workloads=(*LARGE, "jpegs")),
    "streamshard-pillow": Contestant(
        "streamshard, Pillow in sample_transform", "streamshard", {"sample_transform": decode_photo}, ("jpegs",)
    ),
    "streamshard-bucketed": Contestant("streamshard, bucketed", "streamshard", {"bucket": True}, ("tokens",)),
    "litdata": Contestant("LitData", "litdata", workloads=(*_USUAL, "arrays", "jpegs"), slow_on=_SMALL),
    "litdata-tuned": Contestant(
        "LitData, tuned", "litdata", {"batch_decode": "all", "item_shuffle_window": 0}, _SMALL, slow_on=_SMALL
    ),
    "litdata-tokens": Contestant("LitData", "litdata_tokens", workloads=("packed",)),
    "litdata-threads": Contestant("LitData, on threads", "litdata_tokens", {"threads": True}, ("packed",)),
    "huggingface": Contestant("Hugging Face Datasets", "huggingface"),
    "mosaic": Contestant("Mosaic Streaming", "mosaic", slow_on=_USUAL),
    "grain": Contestant("Grain", "grain", slow_on=_USUAL),
    "webdataset": Contestant("WebDataset", "webdataset", slow_on=_USUAL),
    "zephon": Contestant("Zephon", "zephon", workloads=_USUAL, slow_on=_SMALL, stored_by="litdata"),
    "megatron": Contestant("Megatron Core", "megatron", workloads=("tokens", "packed")),
    "files": Contestant("plain files", "files", workloads=("jpegs",)),
    "simplejpeg": Contestant("plain files, simplejpeg", "simplejpeg", workloads=("jpegs",), stored_by="files"),
    "spdl": Contestant("SPDL", "spdl", workloads=("jpegs",), stored_by="files"),
    "spdl-subprocess": Contestant("SPDL, in a subprocess", "spdl", {"isolated": True}, ("jpegs",), stored_by="files"),
}
# The five libraries that take any kind of sample. The tables give a ratio to the fastest of these as well.
FIRST_FIVE = ["litdata", "litdata_tokens", "huggingface", "mosaic", "grain", "webdataset"]
