"""The ranks section: how long ranks wait for each other under a token budget. Nothing here depends on the machine."""

import numpy as np

from benchmarks.epoch import check_ids
from benchmarks.files import Files
from benchmarks.loaders import CONTESTANTS
from benchmarks.quality import TOKEN_BUDGET
from benchmarks.report import markdown_table
from benchmarks.workloads import BATCH_SIZE, WORKLOADS

RANKS = 8
TARGET = 1.05
SETTINGS = [{"max_tokens": TOKEN_BUDGET}, {"max_tokens": 4 * TOKEN_BUDGET}, {"batch_size": BATCH_SIZE}]


def ranks_table(files: Files) -> str:
    import streamshard as ss

    workload = WORKLOADS["tokens"]
    folder, rows = files.folder(CONTESTANTS["streamshard"], workload), []
    for settings in SETTINGS:
        ids, by_rank = [], []
        for rank in range(RANKS):
            by_rank.append([])
            for batch in ss.Loader(ss.Dataset(folder, rank=rank, world_size=RANKS, **settings)):
                by_rank[-1].append(batch["tokens"].numel())
                ids += batch["id"][~batch["_filler"]].tolist() if "_filler" in batch else batch["id"].tolist()
        check_ids(ids, workload)
        work = np.array(by_rank)
        slowest, mean = work.max(0), work.mean(0)
        ratios = [slowest.sum() / mean.sum(), np.quantile(slowest / mean, 0.95), (slowest / mean).max()]
        title = ", ".join(f"{name}={value}" for name, value in settings.items())
        over = np.mean(slowest / mean > TARGET)
        rows.append([f"`{title}`", f"{len(mean):,}", *(f"{ratio:.3f}" for ratio in ratios), f"{over:.1%}"])
    header = ["settings", "steps", "whole epoch", "95th percentile of steps", "worst step", f"steps over {TARGET}"]
    table = markdown_table(header, rows)
    return f"The slowest rank's work over the mean, on {workload.name} and {RANKS} ranks.\n\n{table}"
