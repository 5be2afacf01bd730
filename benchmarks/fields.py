"""The fields section: what it costs to add a field, and what storing a large field apart saves and costs."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import streamshard as ss
from benchmarks import fresh
from benchmarks.epoch import check_ids
from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.loaders import CONTESTANTS
from benchmarks.report import markdown_table
from benchmarks.rounds import Figures, medians
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, Workload

_SAMPLES, _SAMPLE_BYTES = 100_000, 1024
_LAYOUTS = ["one group", "apart"]
_SCORED = (20_000, 200_000)
_OUTPUTS: dict[str, int | slice] = {"a score": 0, "128 floats": slice(None)}


def fields_table(rounds: int, files: Files) -> str:
    written, stored = _adding()
    rows = [["bytes written to add a float32, for each sample of 1 KiB", f"{stored:,.1f}", f"{written:,.1f}"]]
    rows[-1].append(f"{written / stored:.4f}")
    for workload in (WORKLOADS["blobs"], WORKLOADS["tokens"]):
        rows += _reading(workload, rounds, files)
    header = ["measure", "all fields in one group", "a group of its own", "ratio"]
    return f"Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


def scores_table(rounds: int) -> str:
    """How fast a model's outputs are stored, beside a loop that only computes them."""
    rows = []
    for samples in _SCORED:
        seconds = fresh.call(time_model, samples, rounds)
        rates = [f"{seconds['loop'] / seconds[output]:.0%}" for output in _OUTPUTS]
        rows.append([f"{samples:,}", f"{samples / seconds['loop']:,.0f}", *rates])
    header = ["samples", "samples a second in a plain loop", *(f"`add_fields` of {output}" for output in _OUTPUTS)]
    return f"Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


def time_model(samples: int, rounds: int) -> Figures:
    """The seconds that a small network takes for so many samples on one core, in a plain loop and in `add_fields`."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    model = nn.Sequential(nn.Linear(256, 1536), nn.ReLU(), nn.Linear(1536, 1536), nn.Linear(1536, 128))
    features = np.random.default_rng(0).random(samples * 256, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        with ss.Writer(folder) as writer:
            writer.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(features, 256)}))

        def measure(name: str) -> Figures:
            def outputs(batch: dict[str, Any]) -> dict[str, Any]:
                return {"y": model(batch["x"])[:, _OUTPUTS[name]]}

            began = time.perf_counter()
            if name == "loop":
                for batch in ss.Loader(ss.Dataset(ss.open(folder).select("x"), batch_size=128, shuffle=False)):
                    model(batch["x"])
            else:
                ss.add_fields(folder, outputs, batch_size=128, reads="x", replace=True)
            return {"seconds": time.perf_counter() - began}

        return {name: figures["seconds"] for name, figures in medians(["loop", *_OUTPUTS], rounds, measure).items()}


def _adding() -> tuple[float, float]:
    """The bytes for each sample that an add writes, and those that converting again with the new field does."""
    random = np.random.default_rng(0)
    table = pa.table({"data": [random.bytes(_SAMPLE_BYTES) for _ in range(_SAMPLES)]})
    score = random.random(_SAMPLES, np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        added, again = Path(scratch, "added"), Path(scratch, "again")
        for folder, contents in ((added, table), (again, table.append_column("score", pa.array(score)))):
            with ss.Writer(folder) as writer:
                writer.write_table(contents)
        before = _versions(added)
        ss.add_fields(added, {"score": score})
        return sum(size for *_, size in _versions(added) - before) / _SAMPLES, size_on_disk(again) / _SAMPLES


def _versions(folder: Path) -> set[tuple[Path, int, int]]:
    return {(path, path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*") if path.is_file()}


def _reading(workload: Workload, rounds: int, files: Files) -> list[list[str]]:
    apart = files.written(f"{workload.name}-apart", "streamshard", partial(_write_apart, workload))
    folders = dict(zip(_LAYOUTS, (files.folder(CONTESTANTS["streamshard"], workload), apart), strict=True))

    def measure(layout: str) -> Figures:
        warm_page_cache(folders[layout])
        return fresh.call(read_fields, workload.name, folders[layout])

    one, own = medians(_LAYOUTS, rounds, measure).values()
    titles = {
        "fetched": "bytes fetched for each sample, selecting `id` and `label`",
        "rate": "thousands of samples a CPU second, with all fields",
    }
    return [
        [f"{workload.name}: {title}", f"{one[key]:,.1f}", f"{own[key]:,.1f}", f"{own[key] / one[key]:.2g}"]
        for key, title in titles.items()
    ]


def _write_apart(workload: Workload, folder: Path) -> None:
    with ss.Writer(folder, apart=[workload.field]) as writer:
        for table in workload.tables():
            writer.write_table(table)


def read_fields(name: str, folder: str) -> Figures:
    from streamshard import Dataset, Loader

    def epoch(source: ss.Source | str) -> tuple[float, int]:
        began = time.process_time()
        loader = Loader(Dataset(source, batch_size=BATCH_SIZE), num_workers=0)  # A reader's CPU time would not count.
        ids = [one for batch in loader for one in batch["id"].tolist()]
        seconds = time.process_time() - began
        check_ids(ids, WORKLOADS[name])
        return seconds, loader.metrics()["bytes_fetched"]

    samples, (seconds, _) = WORKLOADS[name].samples, epoch(folder)
    return {"rate": samples / seconds / 1000, "fetched": epoch(ss.open(folder).select("id", "label"))[1] / samples}
