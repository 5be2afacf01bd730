"""The scale section: planning on the generated index of a billion samples, as one of 1,024 ranks."""

import json
import re
import subprocess
import sys
import time
import zlib
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa

from benchmarks.files import Files
from benchmarks.report import markdown_table
from streamshard.format import costs, manifest, shard, summary
from streamshard.format.indexing import Indexing
from streamshard.order import batches
from streamshard.order.settings import Budget

SHARDS, BLOCKS, SAMPLES = 10_000, 391, 256  # A shard's blocks, and a block's samples of 1 KiB.
_BLOCK_BYTES, _LENGTH_BYTES = 128 << 10, 2 * SAMPLES + 4
_BUDGET = Budget(16_384, 0)
_SETTINGS = {
    "`batch_size=32`": {"batch_size": 32},
    "`batch_size=32, bucket=True`": {"batch_size": 32, "bucket": True},
    "`pack=2048, batch_size=8`": {"pack": 2048, "batch_size": 8},
    "`max_tokens=16384`, saved": {"max_tokens": _BUDGET.max_tokens},
}
# Block n has the lengths in row n of these, counted round and round.
_LENGTHS = np.random.default_rng(0).lognormal(5.85, 0.9, (1009, SAMPLES)).clip(8, 8192).astype(np.int64)


class Generated(fsspec.AbstractFileSystem):
    """Serves the manifest and the costs from a folder, and makes up the lengths that are asked for."""

    protocol = "generated"

    def cat_file(self, path, start=None, end=None, **kwargs):
        file = Path(self._strip_protocol(path))
        if not file.name.startswith("shard-"):
            return file.read_bytes()
        first, last = ((offset - BLOCKS * _BLOCK_BYTES - 8) // _LENGTH_BYTES for offset in (start, end))
        rows = _LENGTHS[(int(file.name[6:38], 16) * BLOCKS + np.arange(first, last)) % len(_LENGTHS)].astype("<u2")
        return b"".join(row.tobytes() + zlib.crc32(row).to_bytes(4, "little") for row in rows)


def _generate(folder: Path) -> None:
    patterns = np.arange(SHARDS * BLOCKS) % len(_LENGTHS)
    records = np.zeros(len(patterns), shard.RECORD)
    records["count"], records["size"], records["raw_size"] = SAMPLES, _BLOCK_BYTES, SAMPLES << 10
    records["length_sum"] = _LENGTHS.sum(1)[patterns]
    end = BLOCKS * _BLOCK_BYTES + 8
    size = end + BLOCKS * (_LENGTH_BYTES + 24) + 1000
    shards = [
        shard.Shard(f"shard-{n:032x}.zst", size, own, end, 2, ()) for n, own in enumerate(np.split(records, SHARDS))
    ]
    samples = len(records) * SAMPLES
    tokens = summary.FieldSummary(samples, (int(_LENGTHS.min()),), (int(_LENGTHS.max()),))
    about = summary.Summary(samples, pa.struct([("tokens", pa.list_(pa.int64()))]), {("tokens",): tokens})
    contents = manifest.Manifest(about, Indexing("tokens"), tuple(shards))
    name, sums = costs.name_of(contents, _BUDGET.max_tokens, 0), batches.costs(_LENGTHS, _BUDGET).sum(1)[patterns]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(costs.encode(name, sums, int(_LENGTHS.min()), int(_LENGTHS.max())))
    (folder / manifest.NAME).write_bytes(manifest.encode(contents))


def _memory(name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _measure(folder: str, options: dict, state: dict | None) -> dict:
    from streamshard import Dataset, open

    fsspec.register_implementation("generated", Generated)
    imports, began = _memory("VmRSS"), time.perf_counter()
    source = open(f"generated://{folder}")
    dataset = Dataset(source, rank=500, world_size=768 if state else 1024, **options)
    if state:
        dataset.load_state_dict(state)
    steps = len(dataset)
    batch = dataset.ids(dataset.shown.position.step)
    seconds, memory = time.perf_counter() - began, _memory("VmHWM") - imports
    if not batch or min(batch) < 0:
        sys.exit("The first batch has no samples.")
    requests = source.view.parts[0].store.counters["requests"]
    return {
        "seconds": seconds,
        "memory": memory,
        "requests": requests,
        "state": dataset.state_dict(step=steps * 3 // 7),
    }


def _in_fresh_process(folder: Path, options: dict, state: dict | None) -> dict:
    command = [sys.executable, "-m", "benchmarks.scale", json.dumps([str(folder), options, state])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)


def scale_table(files: Files) -> str:
    folder = files.root / "billion"
    _generate(folder)
    rows = []
    for title, options in _SETTINGS.items():
        start = _in_fresh_process(folder, options, None)
        runs = (start, _in_fresh_process(folder, options, start["state"]))
        rows.append(
            [title, *(f"{r['seconds']:.1f} s, {r['memory']:.0f} MiB, {r['requests']:,} requests" for r in runs)]
        )
    caption = f"{SHARDS * BLOCKS * SAMPLES:,} samples in {SHARDS:,} shards. Memory is the peak beyond imports."
    return f"{caption}\n\n{markdown_table(['settings', 'start on 1,024 ranks', 'resume on 768 ranks'], rows)}"


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
