"""The quality section: how well streamshard's batches are mixed and filled. Nothing here depends on the machine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.epoch import check_ids
from benchmarks.files import Files
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, WORKLOADS

Batches = list[dict[str, np.ndarray]]

TOKEN_BUDGET = 16_384
CLIP_BUDGET_MS = 480_000


def _padding(batches: Batches) -> str:
    lengths = [batch["tokens_lengths"] for batch in batches]
    return f"{1 - sum(rows.sum() for rows in lengths) / sum(len(rows) * rows.max() for rows in lengths):.1%}"


def _fill(length: str, budget: int, batches: Batches) -> str:
    return f"{np.mean([batch[length].sum() for batch in batches]) / budget:.1%}"


def _labels(batches: Batches) -> str:
    return f"{np.mean([len(np.unique(batch['label'])) for batch in batches if len(batch['id']) == BATCH_SIZE]):.1f}"


@dataclass(frozen=True)
class Measure:
    workload: str
    title: str
    settings: dict[str, Any]
    result: Callable[[Batches], str]


MEASURES = [
    Measure("tokens", "padding", {"batch_size": BATCH_SIZE}, _padding),
    Measure("tokens", "padding", {"batch_size": BATCH_SIZE, "bucket": True}, _padding),
    Measure("tokens", "budget fill", {"max_tokens": TOKEN_BUDGET}, partial(_fill, "tokens_lengths", TOKEN_BUDGET)),
    Measure("tokens", "labels a batch", {"batch_size": BATCH_SIZE}, _labels),
    Measure("images", "labels a batch", {"batch_size": BATCH_SIZE}, _labels),
    Measure("clips", "budget fill", {"max_tokens": CLIP_BUDGET_MS}, partial(_fill, "duration_ms", CLIP_BUDGET_MS)),
]


def quality_table(files: Files) -> str:
    import streamshard as ss

    rows = []
    for measure in MEASURES:
        workload = WORKLOADS[measure.workload]
        loader = ss.Loader(ss.Dataset(files.folder(CONTESTANTS["streamshard"], workload), **measure.settings))
        batches = [{name: batch[name].numpy().copy() for name in batch if name != workload.field} for batch in loader]
        check_ids(np.concatenate([batch["id"] for batch in batches]).tolist(), workload)
        settings = ", ".join(f"{name}={value}" for name, value in measure.settings.items())
        rows.append([workload.name, f"`{settings}`", measure.title, measure.result(batches)])
    return markdown_table(["workload", "settings", "measure", "result"], rows)
