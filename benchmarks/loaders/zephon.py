"""Zephon: LitData's uncompressed chunks, shuffled as LitData does. With workers, its engine runs in a subprocess."""

from collections.abc import Iterable
from typing import Any

from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.handover import collator, to_tensors
from benchmarks.loaders.litdata import write  # noqa: F401
from benchmarks.workloads import Workload


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    dataset = Dataset.from_path("data", folder)
    # Only this policy delivers the samples that do not fill a last chunk of work.
    work = StaticMixtureWorkSource([dataset], {"data": 1}, shuffle_within_shard=True, exhausted_policy="redistribute")
    pipeline = Pipeline(work).fetch(parallelism=1, max_batch=4096).batch(workload.batch_size, drop_last=False)
    # Its default threads only contend for the GIL when the data is in the page cache.
    pipeline = pipeline.options(runner="inline", prefetch_batches=0, mtp_mode=workers > 0)
    collate = collator(workload)
    return (to_tensors(collate([record.payload for record in batch.records])) for batch in pipeline)
