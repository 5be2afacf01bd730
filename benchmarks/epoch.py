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
from benchmarks.workloads import BY_NAME, Workload

_CUTS = {1: 0.1, 2: 0.6}  # A peer is stopped if, so many seconds after its first batch, it has less of the epoch.
_RUN = 8  # Tokens in a row that are looked for in the generated data.


@dataclass(frozen=True)
class Timing:
    first_batch_seconds: float
    rate: float  # rows a second, after the first batch
    whole_rate: float  # rows a second, from opening the dataset
    was_cut: bool = False  # If so, `whole_rate` supposes that the rest of the epoch comes at `rate`.


def time_in_fresh_process(
    contestant: str, workload: str, folder: Path | str, workers: int | None, whole: bool = True, cut: bool = False
) -> Timing:
    """Unless `whole`, it stops at the first batch, and the rates are 0. With `cut`, a slow run stops early."""
    command = [sys.executable, "-m", "benchmarks.epoch", contestant, workload, str(folder), json.dumps(workers)]
    command += [] if whole else ["--first-batch"]
    command += ["--cut"] if cut else []
    with tempfile.TemporaryDirectory() as scratch:  # Peers download into it, so every run starts cold.
        environment = os.environ | {"TMPDIR": scratch}
        finished = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    if finished.returncode:
        sys.exit(f"{contestant} failed on {workload} with {workers} workers:\n{finished.stderr}")
    return Timing(**json.loads(finished.stdout.splitlines()[-1]))


def check_ids(ids: list[int], workload: Workload, was_cut: bool = False) -> None:
    delivered = np.array(ids)
    counts = np.bincount(delivered, minlength=workload.samples)
    if len(counts) > workload.samples or counts.max() > 1 or not (was_cut or counts.all()):
        sys.exit(f"Expected {workload.samples} samples once each; got {len(ids)}, of which {len(set(ids))} differ.")
    if np.all(np.diff(delivered) > 0):
        sys.exit("The epoch was not shuffled.")


def check_rows(rows: int, workload: Workload, was_cut: bool = False) -> None:
    """For rows without ids. Some loaders drop the tokens that fill no packed row, and others pad them."""
    share = rows / workload.rows
    if share > 1.005 or (share < 0.995 and not was_cut):
        sys.exit(f"Expected about {workload.rows} rows; got {rows}.")


def check_content(batch: dict[str, Any], workload: Workload) -> None:
    if workload.pack:
        _check_packed(batch["tokens"].numpy(), workload)
        return
    for row, sample_id in enumerate(batch["id"].tolist()[:4]):
        delivered, expected = batch[workload.field][row], workload.value(sample_id)
        if workload.field == "data":
            equal = isinstance(delivered, bytes) and delivered == expected
        else:
            dtype = np.int64 if workload.field == "tokens" else workload.flat_values().dtype
            padded = expected + [0] * (len(delivered) - len(expected))
            equal = delivered.numpy().dtype == dtype and delivered.tolist() == padded
        if not equal:
            sys.exit(f'Sample {sample_id} was delivered with the wrong "{workload.field}".')


def _check_packed(rows: np.ndarray, workload: Workload) -> None:
    """A run of tokens occurs in the generated data, unless it spans two documents."""
    stored, runs = workload.flat_values().tobytes(), rows[0].astype(np.uint16).reshape(-1, _RUN)[:64]
    found = np.mean([run.tobytes() in stored for run in runs])
    if rows.dtype != np.int64 or rows.shape[1] != workload.pack or found < 0.75:
        sys.exit("A packed row was delivered with the wrong tokens.")


def _time(name: str, workload: Workload, folder: str, workers: int | None) -> Timing:
    contestant = CONTESTANTS[name]
    library = contestant.module()
    if "://" in folder:
        for client in ("boto3", "s3fs"):  # Loaders import these on first use, and imports are not timed.
            importlib.import_module(client)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    limits = {seconds: share * workload.rows for seconds, share in _CUTS.items() if "--cut" in sys.argv}

    opened = time.perf_counter()
    batches = iter(library.batches(workload, folder, workers, **contestant.options))
    first = batch = next(batches)
    started = ended = time.perf_counter()
    if "--first-batch" in sys.argv:
        check_content(first, workload)
        print(json.dumps(asdict(Timing(started - opened, 0, 0))), flush=True)
        atexit._run_exitfuncs()
        os._exit(0)  # A peer's downloads would go on.
    ids, early = [] if workload.pack else first["id"].tolist(), len(first[workload.field])
    rows, was_cut = early, False
    cuts = [(started + seconds, least) for seconds, least in limits.items()]
    for batch in batches:
        if workload.pack:
            rows += len(batch["tokens"])
        else:
            ids += batch["id"].tolist()
            rows = len(ids)
        # Stops the clock at the last batch: shutting workers down is not delivery.
        ended = time.perf_counter()
        if cuts and ended > cuts[0][0] and (was_cut := rows < cuts.pop(0)[1]):
            break

    if workload.pack:
        check_rows(rows, workload, was_cut)
    else:
        check_ids(ids, workload, was_cut)
    check_content(first, workload)
    if not workload.pack:  # The last packed batch may be mostly padding.
        check_content(batch, workload)
    rate = (rows - early) / (ended - started)
    missing = workload.rows - rows if was_cut else 0
    return Timing(started - opened, rate, (rows + missing) / (ended - opened + missing / rate), was_cut)


if __name__ == "__main__":
    print(json.dumps(asdict(_time(sys.argv[1], BY_NAME[sys.argv[2]], sys.argv[3], json.loads(sys.argv[4])))))
