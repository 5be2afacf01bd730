"""SPDL: plain files through a pipeline of threads, in the training process or in a subprocess of its own."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder, SharedMemorySegmentPool, run_pipeline_in_subprocess

from benchmarks.handover import stacked, to_tensors
from benchmarks.loaders.files import Photos, write  # noqa: F401
from benchmarks.photos import CROP, decode_photo
from benchmarks.workloads import Workload

_BUFFERED = 3


@dataclass(frozen=True)
class Batches:
    """Keeps the pipeline, since its batches may be views of memory that it owns."""

    pipeline: Iterable[dict[str, Any]]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(to_tensors, self.pipeline)


def batches(workload: Workload, folder: str, workers: int, isolated: bool = False) -> Batches:
    photos, threads = Photos(folder), max(workers, 1)
    builder = (
        PipelineBuilder()
        .add_source(random.Random(0).sample(range(len(photos)), len(photos)))
        .pipe(partial(_load, photos), concurrency=threads)
        .aggregate(workload.batch_size)
        .pipe(stacked)
        .add_sink(_BUFFERED)
    )
    if not isolated:
        return Batches(builder.build(num_threads=threads))
    arena = SharedMemorySegmentPool(workload.batch_size * CROP * CROP * 3 + 2**20, 2 * _BUFFERED)
    return Batches(run_pipeline_in_subprocess(builder.get_config(), num_threads=threads, arena=arena))


def _load(photos: torch.utils.data.Dataset, position: int) -> dict[str, Any]:
    return decode_photo(photos[position])
