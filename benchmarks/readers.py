"""The readers section: the training process's CPU time for an epoch, with a reader and with threads of its own."""

import time

from benchmarks import fresh
from benchmarks.epoch import check_rows
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import ARRAYS, BY_NAME, CLICKS, PACKED_TOKENS, TENFOLD_TOKENS

_OURS = CONTESTANTS["streamshard"]
_DATA = {"tokens": TENFOLD_TOKENS, "packed tokens": PACKED_TOKENS, "click log": CLICKS, "arrays": ARRAYS}
_WORKERS = {"reader": None, "threads": 0}


def readers_table(rounds: int, files: Files) -> str:
    folders = {title: files.folder(_OURS, workload) for title, workload in _DATA.items()}

    def measure(title: str) -> Figures:
        warm_page_cache(folders[title])
        return fresh.call(time_epochs, _DATA[title].name, folders[title])

    rows = []
    for title, own in medians(_DATA, rounds, measure).items():
        rows.append([title, f"{_DATA[title].batch_size:,}"])
        for clock in ("cpu", "wall"):
            reader, threads = own[f"reader {clock}"], own[f"threads {clock}"]
            rows[-1] += [f"{reader:.2f} / {threads:.2f}", f"{reader / threads:.2f}"]
    header = ["data", "rows a batch", "CPU seconds of the training process", "ratio of the training process's CPU time"]
    header += ["seconds of the epoch", "ratio of the epoch's time"]
    caption = f"The default reader, compared with `num_workers=0`. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"


def time_epochs(name: str, folder: str) -> Figures:
    """Each epoch counts from opening the dataset, so it includes the reader's start."""
    library, workload, figures = _OURS.module(), BY_NAME[name], {}
    for way, workers in _WORKERS.items():
        began, cpu = time.perf_counter(), time.process_time()
        loader = library.batches(workload, folder, workers)
        rows = sum(batch[workload.field].shape[0] for batch in loader)
        figures |= {f"{way} cpu": time.process_time() - cpu, f"{way} wall": time.perf_counter() - began}
        del loader  # Ends its reader.
        check_rows(rows, workload)
    return figures
