"""The fields section: what it costs to add a field, and what storing a large field apart saves and costs."""

import tempfile
import time
from functools import partial
from pathlib import Path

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


def fields_table(rounds: int, files: Files) -> str:
    written, stored = _adding()
    rows = [["bytes written to add a float32, for each sample of 1 KiB", f"{stored:,.1f}", f"{written:,.1f}"]]
    rows[-1].append(f"{written / stored:.4f}")
    for workload in (WORKLOADS["blobs"], WORKLOADS["tokens"]):
        rows += _reading(workload, rounds, files)
    header = ["measure", "all fields in one group", "a group of its own", "ratio"]
    return f"Rounds: {rounds}.\n\n{markdown_table(header, rows)}"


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
