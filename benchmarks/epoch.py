"""Times one epoch of one loader in a fresh process, and checks what it delivered."""

import atexit
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loaders import CONTESTANTS
from benchmarks.workloads import WORKLOADS, Workload

_CUT_SECONDS, _CUT_SHARE = 2, 0.25


@dataclass(frozen=True)
class Timing:
    first_batch_seconds: float
    rate: float  # samples a second, after the first batch
    whole_rate: float  # samples a second, from opening the dataset
    was_cut: bool = False  # If so, `whole_rate` supposes that the rest of the epoch comes at `rate`.


def time_in_fresh_process(
    contestant: str, workload: str, folder: Path | str, workers: int, whole: bool = True, cut: bool = False
) -> Timing:
    """Unless `whole`, it stops at the first batch, and the rates are 0. With `cut`, a slow run stops early."""
    command = [sys.executable, "-m", "benchmarks.epoch", contestant, workload, str(folder), str(workers)]
    command += [] if whole else ["--first-batch"]
    command += ["--cut"] if cut else []
    with tempfile.TemporaryDirectory() as scratch:  # Peers download into it, so every run starts cold.
        environment = os.environ | {"TMPDIR": scratch}
        finished = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    if finished.returncode:
        sys.exit(f"{contestant} failed on {workload} with {workers} workers:\n{finished.stderr}")
    return Timing(**json.loads(finished.stdout.splitlines()[-1]))


def check_ids(ids: list[int], workload: Workload, was_cut: bool = False) -> None:
    expected = np.intersect1d(ids, np.arange(workload.samples)) if was_cut else np.arange(workload.samples)
    if not np.array_equal(np.sort(ids), expected):
        sys.exit(f"Expected {workload.samples} samples once each; got {len(ids)}, of which {len(set(ids))} differ.")
    if ids == sorted(ids):
        sys.exit("The epoch was not shuffled.")


def check_content(batch: dict[str, Any], workload: Workload) -> None:
    import torch

    for row, sample_id in enumerate(batch["id"].tolist()[:4]):
        delivered, expected = batch[workload.field][row], workload.value(sample_id)
        if workload.field == "data":
            equal = isinstance(delivered, bytes) and delivered == expected
        else:
            dtype = torch.int64 if workload.field == "tokens" else torch.float32
            equal = delivered.dtype == dtype and delivered.tolist() == expected + [0] * (len(delivered) - len(expected))
        if not equal:
            sys.exit(f'Sample {sample_id} was delivered with the wrong "{workload.field}".')


def _time(name: str, workload: Workload, folder: str, workers: int) -> Timing:
    contestant = CONTESTANTS[name]
    library = contestant.module()
    if "://" in folder:
        for client in ("boto3", "s3fs"):  # Loaders import these on first use, and imports are not timed.
            importlib.import_module(client)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    opened = time.perf_counter()
    batches = iter(library.batches(workload, folder, workers, **contestant.options))
    first = batch = next(batches)
    started = ended = time.perf_counter()
    if "--first-batch" in sys.argv:
        check_content(first, workload)
        print(json.dumps(asdict(Timing(started - opened, 0, 0))), flush=True)
        atexit._run_exitfuncs()
        os._exit(0)  # A peer's downloads would go on.
    ids = first["id"].tolist()
    too_few, was_cut = _CUT_SHARE * workload.samples if "--cut" in sys.argv else 0, False
    for batch in batches:
        ids += batch["id"].tolist()
        # Stops the clock at the last batch: shutting workers down is not delivery.
        ended = time.perf_counter()
        if was_cut := ended - started > _CUT_SECONDS and len(ids) < too_few:
            break

    check_ids(ids, workload, was_cut)
    check_content(first, workload)
    check_content(batch, workload)
    rate = (len(ids) - len(first["id"])) / (ended - started)
    seconds = ended - opened + (workload.samples - len(ids)) / rate
    return Timing(started - opened, rate, workload.samples / seconds, was_cut)


if __name__ == "__main__":
    print(json.dumps(asdict(_time(sys.argv[1], WORKLOADS[sys.argv[2]], sys.argv[3], int(sys.argv[4])))))
