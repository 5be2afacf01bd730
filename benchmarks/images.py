"""The images section: JPEGs decoded and cropped at random, and what that costs the training process."""

import io
import sys
import time
import warnings
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import fresh
from benchmarks.epoch import check_ids
from benchmarks.files import Files, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.photos import cropped
from benchmarks.pss import call_with_peak, measured
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.speed import RATIOS, ratio_cell
from benchmarks.workloads import BY_NAME, Workload

_STOCK, _WITHOUT_PILLOW = "files", "simplejpeg"  # The ratios are to the peers that use Pillow.
_SAMPLING_SECONDS = 1  # Reading a process's memory takes processor time, so a timed run is sampled seldom.
_HEADER = [
    *("loader", "steady", RATIOS, "whole epoch", "the same ratios"),
    *("for each CPU second of the training process", "over plain files", "memory, MiB"),
]


def images_table(workload: Workload, names: list[str], workers: int, rounds: int, files: Files) -> str:
    folders = {name: files.folder(CONTESTANTS[name], workload) for name in names}

    def measure(name: str) -> Figures:
        warm_page_cache(folders[name])
        command = fresh.command(time_images, name, workload.name, folders[name], workers)
        figures, peak = call_with_peak(command, _SAMPLING_SECONDS)
        return figures | {"mebibytes": peak / 2**20}

    results = medians(names, rounds, measure)
    rows = []
    for name, own in results.items():
        cells = [CONTESTANTS[name].title]
        for key in ("rate", "whole_rate"):
            cells += [
                f"{own[key]:,.0f}",
                ratio_cell(own[key], {one: results[one][key] for one in names if one != _WITHOUT_PILLOW}),
            ]
        over_stock = f"{own['cpu_rate'] / results[_STOCK]['cpu_rate']:.2f}" if _STOCK in results else "-"
        rows.append([*cells, f"{own['cpu_rate']:,.0f}", over_stock, f"{own['mebibytes']:,.0f}"])
    caption = f"Images a second, in batches of {workload.batch_size} with {workers} workers. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(_HEADER, rows)}"


def time_images(name: str, workload_name: str, folder: str, workers: int) -> Figures:
    contestant, workload = CONTESTANTS[name], BY_NAME[workload_name]
    library = contestant.module()
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    ids, arrivals, kept = [], [], []
    with measured():
        opened, cpu = time.perf_counter(), time.process_time()
        loader = library.batches(workload, folder, workers, **contestant.options)
        for batch in loader:
            ids += batch["id"].tolist()
            kept.append((ids[-1], batch.get("pixels", batch.get("data"))[-1].numpy().copy()))
            arrivals.append((time.perf_counter(), time.process_time(), len(ids)))
    is_decoded_by_us = "pixels" not in batch
    del batch  # It may lie in memory that the loader owns.

    check_ids(ids, workload)
    if is_decoded_by_us:
        _check_pixels(*kept[0], _crop_of_pillows_pixels(workload, folder, kept[0][0]))
    else:
        for sample_id, pixels in (kept[0], kept[-1]):
            _check_pixels(sample_id, pixels, cropped(workload.value(sample_id), sample_id))
    # Workers finish their first batches together, so the steady rate counts from the last of those.
    (started, _, early), (ended, spent, count) = arrivals[max(workers - 1, 0)], arrivals[-1]
    rates = {"rate": (count - early) / (ended - started), "whole_rate": count / (ended - opened)}
    return rates | {"cpu_rate": count / (spent - cpu)}


def _crop_of_pillows_pixels(workload: Workload, folder: str, sample_id: int) -> Any:
    """What streamshard makes of its first batch's last sample, if Pillow decodes the whole of it."""
    Image.open(io.BytesIO(workload.value(sample_id))).save(bitmap := io.BytesIO(), "BMP")
    library = CONTESTANTS["streamshard"].module()

    def as_bitmap(sample: dict[str, Any]) -> dict[str, Any]:
        return {"data": bitmap.getvalue() if sample["id"] == sample_id else sample["data"]}

    loader = library.batches(workload, folder, 0, sample_transform=as_bitmap, decode=library.DECODE)
    return next(iter(loader))["data"][-1].numpy()


def _check_pixels(sample_id: int, pixels: Any, expected: Any) -> None:
    if pixels.dtype != np.uint8 or np.abs(pixels.astype(int) - expected).mean() > 3:
        sys.exit(f"Sample {sample_id} was delivered with the wrong pixels.")
