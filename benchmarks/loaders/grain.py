"""Grain: uncompressed ArrayRecord with a group for each record, read without threads, as for data in memory."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import grain
from absl import flags
from array_record.python.array_record_module import ArrayRecordWriter

from benchmarks.handover import collator, stacked, to_tensors
from benchmarks.photos import decode_photo
from benchmarks.records import decode, encoded
from benchmarks.workloads import Workload

_FILE = "data.array_record"


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir()
    writer = ArrayRecordWriter(str(folder / _FILE), "group_size:1,uncompressed")
    for record in encoded(workload):
        writer.write(record)
    writer.close()


def batches(workload: Workload, folder: str, workers: int) -> Iterable[dict[str, Any]]:
    flags.FLAGS.mark_as_parsed()  # Its workers read Abseil's flags.
    source = grain.sources.ArrayRecordDataSource(f"{folder}/{_FILE}")
    samples = grain.MapDataset.source(source).shuffle(seed=0).map(partial(decode, workload.field))
    unthreaded = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    samples, collate = (samples.map(decode_photo), stacked) if workload.is_photos else (samples, collator(workload))
    loader = samples.batch(workload.batch_size, batch_fn=collate).to_iter_dataset(unthreaded)
    if workers:
        loader = loader.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=8))
    return map(to_tensors, loader)
