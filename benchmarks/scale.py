"""The scale section: planning on the generated index of a billion samples, and what views add to it."""

import re
import sys
import time
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

import streamshard as ss
from benchmarks import fresh
from benchmarks.files import Files
from benchmarks.report import markdown_table
from streamshard.format import block, manifest, shard, summary
from streamshard.format.indexing import Indexing
from streamshard.order import by_length as batches
from streamshard.order.settings import Budget
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.store import Store

SHARDS, BLOCKS, SAMPLES = 10_000, 391, 256  # A shard's blocks, and a block's samples of 1 KiB.
_BLOCK_BYTES, _LENGTH_BYTES = 128 << 10, 2 * SAMPLES + 4
_BUDGET = Budget(16_384, 0)
_SETTINGS = {
    "`batch_size=32`": {"batch_size": 32},
    "`batch_size=32, order=1`": {"batch_size": 32, "order": 1},
    "`batch_size=32, bucket=True`": {"batch_size": 32, "bucket": True},
    "`pack=2048, batch_size=8`": {"pack": 2048, "batch_size": 8},
    "`max_tokens=16384`, saved": {"max_tokens": _BUDGET.max_tokens},
}
# Block n has the lengths in row n of these, counted round and round.
_LENGTHS = np.random.default_rng(0).lognormal(5.85, 0.9, (1009, SAMPLES)).clip(8, 8192).astype(np.int64)
# Every shard has these 100 labels, scattered and of unequal shares.
_LABELS = (np.random.default_rng(0).random(BLOCKS * SAMPLES) ** 2 * 100).astype(np.uint8)
_LABEL_COLUMN = block.encode(pa.StructArray.from_arrays([pa.array(_LABELS)], ["value"]))
_LENGTHS_START = BLOCKS * _BLOCK_BYTES + 8
_LABELS_START = _LENGTHS_START + BLOCKS * _LENGTH_BYTES

_VIEW_SHARDS = 200
_VIEW_SAMPLES = _VIEW_SHARDS * BLOCKS * SAMPLES
_VIEWS = {
    "none": lambda opened, _: opened("whole"),
    "`select`": lambda opened, _: opened("whole").select("tokens"),
    "`where`, keeping 70%": lambda opened, _: opened("whole").where("label", "<", 50),
    "`split` by sample, the 90%": lambda opened, _: opened("whole").split(0.1)[0],
    "`split` by block, the 90%": lambda opened, _: opened("whole").split(0.1, by="block")[0],
    "`split` by a field, the 90%": lambda opened, _: opened("whole").split(0.1, by="label")[0],
    "`subset` by a mask, keeping 70%": lambda opened, given: opened("whole").subset(given["mask"]),
    "`balanced`, 100 classes": lambda opened, _: opened("whole").balanced("label"),
    "`weighted`": lambda opened, given: opened("whole").weighted(given["weights"]),
    "`mix` of two halves, 70/30": lambda opened, _: ss.mix([opened("a"), opened("b")], weights=[0.7, 0.3]),
}
_SAVED_VIEWS = ["`where`, keeping 70%", "`split` by sample, the 90%"]


class Generated(fsspec.AbstractFileSystem):
    """Keeps the manifest and saved plans in a folder, and makes up the lengths and labels that are asked for."""

    protocol = "generated"

    def cat_file(self, path, start=None, end=None, **kwargs):
        file = Path(self._strip_protocol(path))
        if not file.name.startswith("shard-"):
            with file.open("rb") as opened:
                opened.seek(start or 0)
                return opened.read(-1 if end is None else end - (start or 0))
        if start == _LABELS_START:
            return _LABEL_COLUMN.frame
        first, last = ((offset - _LENGTHS_START) // _LENGTH_BYTES for offset in (start, end))
        rows = _LENGTHS[(int(file.name[6:38], 16) * BLOCKS + np.arange(first, last)) % len(_LENGTHS)].astype("<u2")
        return b"".join(row.tobytes() + zlib.crc32(row).to_bytes(4, "little") for row in rows)

    def pipe_file(self, path, value, **kwargs):
        Path(self._strip_protocol(path)).write_bytes(value)


def generate(folder: Path, numbers: range) -> None:
    patterns = np.add.outer(np.multiply(numbers, BLOCKS), np.arange(BLOCKS)).ravel() % len(_LENGTHS)
    records = np.zeros(len(patterns), shard.RECORD)
    records["count"], records["size"], records["raw_size"] = SAMPLES, _BLOCK_BYTES, SAMPLES << 10
    records["length_sum"] = _LENGTHS.sum(1)[patterns]
    labels = shard.ColumnAddress(
        _LABELS_START, len(_LABEL_COLUMN.frame), _LABEL_COLUMN.raw_size, _LABEL_COLUMN.checksum
    )
    size = _LABELS_START + labels.size + BLOCKS * 24 + 1000
    shards = [
        shard.Shard(f"shard-{n:032x}.zst", size, own, _LENGTHS_START, 2, (labels,))
        for n, own in zip(numbers, np.split(records, len(numbers)), strict=True)
    ]
    samples = len(records) * SAMPLES
    tokens = summary.FieldSummary(samples, (int(_LENGTHS.min()),), (int(_LENGTHS.max()),))
    fields = pa.struct([("tokens", pa.list_(pa.int64())), ("label", pa.int64())])
    about = summary.Summary(samples, fields, {("tokens",): tokens, ("label",): summary.FieldSummary(samples, (), ())})
    contents = manifest.Manifest(about, Indexing("tokens", fields=("label",)), tuple(shards))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / manifest.NAME).write_bytes(manifest.encode(contents))
    sums = batches.costs(_LENGTHS, _BUDGET).sum(1)[patterns]
    costs = batches.Costs(sums, _LENGTHS.min(), _LENGTHS.max())
    StoredDataset(Store(folder), contents).save_costs(_BUDGET, costs)


def memory_in_mib(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _measure(folder: str, options: dict, state: dict | None, view: str = "none") -> dict:
    from streamshard import Dataset

    fsspec.register_implementation("generated", Generated)
    imports, began = memory_in_mib("VmRSS"), time.process_time()
    source = _VIEWS[view](lambda _: ss.open(f"generated://{folder}"), None)
    dataset = Dataset(source, rank=500, world_size=768 if state else 1024, **options)
    if state:
        dataset.load_state_dict(state)
    steps = len(dataset)
    batch = dataset.ids(dataset.position().step)
    seconds, memory = time.process_time() - began, memory_in_mib("VmHWM") - imports
    if not batch or min(batch) < 0:
        sys.exit("The first batch has no samples.")
    requests = source.view.parts[0].store.counters["requests"]
    return {
        "seconds": seconds,
        "memory": memory,
        "requests": requests,
        "state": dataset.state_dict(step=steps * 3 // 7),
    }


def _save(folder: str, view: str) -> dict:
    from streamshard import Dataset

    fsspec.register_implementation("generated", Generated)
    imports, began = memory_in_mib("VmRSS"), time.process_time()
    urls = Dataset(_VIEWS[view](lambda _: ss.open(f"generated://{folder}"), None), batch_size=32).save_plan()
    stored = sum(Path(folder, url.rpartition("/")[2]).stat().st_size for url in urls)
    return {"seconds": time.process_time() - began, "memory": memory_in_mib("VmHWM") - imports, "stored": stored}


def _start_and_resume(folder: Path, options: dict, view: str = "none") -> list[str]:
    start = fresh.call(_measure, folder, options, None, view)
    resume = fresh.call(_measure, folder, options, start["state"], view)
    return [f"{one['seconds']:.1f} s, {one['memory']:.0f} MiB, {one['requests']:,}" for one in (start, resume)]


def _measure_view(folder: str, title: str) -> tuple[float, float]:
    from streamshard import Dataset

    fsspec.register_implementation("generated", Generated)
    weights = np.random.default_rng(0).random(_VIEW_SAMPLES, np.float32)
    given = {"weights": weights, "mask": weights < 0.7}
    imports, began = memory_in_mib("VmRSS"), time.process_time()
    view = _VIEWS[title](lambda name: ss.open(f"generated://{folder}/{name}"), given)
    dataset = Dataset(view, batch_size=32, rank=500, world_size=1024)
    if not len(dataset) or min(dataset.ids(0)) < 0:
        sys.exit("The first batch has no samples.")
    return time.process_time() - began, memory_in_mib("VmHWM") - imports


def scale_table(files: Files) -> str:
    folder = files.root / "billion"
    generate(folder, range(SHARDS))
    rows = [[title, *_start_and_resume(folder, options)] for title, options in _SETTINGS.items()]
    caption = f"{SHARDS * BLOCKS * SAMPLES:,} samples in {SHARDS:,} shards. "
    caption += "CPU time, peak memory beyond imports, and requests."
    header = ["settings", "start on 1,024 ranks", "resume on 768 ranks"]
    return f"{caption}\n\n{markdown_table(header, rows)}"


def saved_views_table(files: Files) -> str:
    folder, rows = files.root / "billion", []
    generate(folder, range(SHARDS))
    for title in _SAVED_VIEWS:
        for file in folder.glob("plan-*"):
            file.unlink()
        saving = fresh.call(_save, folder, title)
        saved = f"{saving['seconds']:.0f} s, {saving['memory']:.0f} MiB", f"{saving['stored'] / 1e6:.0f}"
        rows.append([title, *saved, *_start_and_resume(folder, {"batch_size": 32}, title)])
    header = ["view", "saving, once", "plan, MB", "start on 1,024 ranks", "resume on 768 ranks"]
    return f"{SHARDS * BLOCKS * SAMPLES:,} samples, with `batch_size=32`.\n\n{markdown_table(header, rows)}"


def view_costs_table(files: Files) -> str:
    folder, numbers = files.root / "view-costs", range(_VIEW_SHARDS)
    for name, shards in (("whole", numbers), ("a", numbers[::2]), ("b", numbers[1::2])):
        generate(folder / name, shards)
    results = {title: fresh.call(_measure_view, folder, title) for title in _VIEWS}
    rows = []
    for title, (seconds, memory) in results.items():
        more_seconds, more_memory = np.subtract((seconds, memory), results["none"]).clip(0) / _VIEW_SAMPLES
        rows.append(
            [title, f"{seconds:.2f}", f"{memory:,.0f}", f"{more_seconds * 1e9:.0f}", f"{more_memory * 2**20:.1f}"]
        )
    header = ["view", "CPU seconds", "peak, MiB", "added ns a sample", "added bytes a sample"]
    return f"{_VIEW_SAMPLES:,} samples in {_VIEW_SHARDS} shards.\n\n{markdown_table(header, rows)}"
