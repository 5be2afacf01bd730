"""Whether a job is worth a reader process, and whether a fresh interpreter can do it."""

from __future__ import annotations

import io
import pickle
import sys
import types
from typing import Any

import fsspec
from fsspec.registry import known_implementations

from streamshard.readers.job import Job
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage import chained_urls

# Bytes of a rank's samples. Less is read in under a tenth of the time that a reader takes to start.
SMALLEST_SHARE = 16 << 20
_PACKAGES = {
    "streamshard",
    "numpy",
    "pyarrow",
    "google",
    "aiohttp",
    "botocore",
    "aiobotocore",
    *sys.stdlib_module_names,
}
_IN_THIS_PROCESS = {"memory", "dask"}


def pickled_for_reader(job: Job) -> bytes | None:
    """The job as a reader takes it, or None if it should be done on threads of this process."""
    has_interpreter = sys.executable and not getattr(sys, "frozen", False)
    if not (has_interpreter and _is_large(job) and all(map(_is_reachable, job.planner.source.view.parts))):
        return None
    output = io.BytesIO()
    try:
        _JobPickler(output, 5).dump(job)
    except Exception:  # Pickling runs the code of whatever the job holds, which may raise anything.
        return None
    return output.getvalue()


def _is_large(job: Job) -> bool:
    """Whether a rank's share of the data has enough bytes to be worth a reader process."""
    source = job.planner.source
    sample_bytes = source.catalog.raw_bytes / max(1, source.catalog.samples)
    return len(source) * sample_bytes / job.planner.layout.world_size >= SMALLEST_SHARE


def _is_reachable(part: StoredDataset) -> bool:
    """Whether another process finds the same files here."""
    remote = part.store.remote
    inputs = [str(part.store.inputs.get(name, name)) for name in part.manifest.input_folders]
    urls = [remote.url, *(url for url in inputs if "://" in url)]
    return all(map(_is_known, urls)) and remote.would_reopen_alike()


def _is_known(url: str) -> bool:
    """Whether another process knows the URL's file systems. It knows none that a program has registered."""
    for link in chained_urls.links(url):
        protocol = chained_urls.protocol_of(link) or ("file" if "/" in link else link)
        if protocol in _IN_THIS_PROCESS or protocol not in known_implementations:
            return False
        package = known_implementations[protocol]["class"].partition(".")[0]
        if fsspec.get_filesystem_class(protocol).__module__.partition(".")[0] != package:
            return False
    return True


class _JobPickler(pickle.Pickler):
    """Refuses the user's own classes and functions, such as a sampler, which a reader would have to import."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__.partition(".")[0] not in _PACKAGES:
            raise pickle.PicklingError(f"{value!r} is not for a reader.")
        return NotImplemented
