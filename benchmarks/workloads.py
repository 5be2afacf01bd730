"""The generated datasets. Every sample has its position as `id`, a `label`, and one large field; labels are sorted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.photos import photo

BATCH_SIZE = 32
LABELS = 100
ARRAY_BYTES = 222 << 10
AUDIO_BYTES_PER_MS = 32  # 16 kHz, 16 bits


@dataclass(frozen=True)
class Workload:
    name: str
    samples: int
    field: str
    draw: Callable[[np.random.Generator, int], dict[str, Any]]
    table_rows: int
    batch_size: int = BATCH_SIZE
    pack: int | None = None  # The length of a row, if the tokens are packed.
    stored_as: str | None = None  # The workload whose files it reads, if it has none of its own.

    @property
    def is_photos(self) -> bool:
        return self.draw in (_jpegs, _large_jpegs)

    @property
    def rows(self) -> int:
        """The rows of an epoch's batches. Packed workloads repeat one table."""
        if not self.pack:
            return self.samples
        return len(self.flat_values()) * (self.samples // self.table_rows) // self.pack

    def flat_values(self) -> np.ndarray:
        """The numbers in the first table's large field, end to end."""
        return self.table(0)[self.field].combine_chunks().flatten().to_numpy()

    def table(self, number: int) -> pa.Table:
        """One table of the dataset. Each has its own seed, so that a check can make any of them again."""
        ids = np.arange(number * self.table_rows, min((number + 1) * self.table_rows, self.samples))
        columns = self.draw(np.random.default_rng(number), len(ids))
        return pa.table({"id": ids, "label": ids * LABELS // self.samples, **columns})

    def tables(self) -> Iterator[pa.Table]:
        return map(self.table, range(-(-self.samples // self.table_rows)))

    def value(self, sample_id: int) -> Any:
        """The large field of one sample, as a list or bytes."""
        number, row = divmod(sample_id, self.table_rows)
        return self.table(number)[self.field][row].as_py()


def _tokens(random: np.random.Generator, count: int) -> dict[str, Any]:
    lengths = random.lognormal(5.3, 0.9, count).clip(8, 4096).astype(np.int32)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    values = (random.zipf(1.2, offsets[-1]) % 50_257).astype(np.uint16)
    return {"tokens": pa.ListArray.from_arrays(offsets, values)}


@cache
def _same_tokens(count: int) -> dict[str, Any]:
    return _tokens(np.random.default_rng(0), count)


def _vectors(random: np.random.Generator, count: int) -> dict[str, Any]:
    return {"x": pa.FixedSizeListArray.from_arrays(random.standard_normal(count * 153, np.float32), 153)}


def _blobs(random: np.random.Generator, count: int) -> dict[str, Any]:
    return {"data": pa.array([random.bytes(size) for size in random.integers(60_000, 140_000, count)])}


def _arrays(random: np.random.Generator, count: int) -> dict[str, Any]:
    values = np.frombuffer(random.bytes(count * ARRAY_BYTES), np.uint8)
    return {"x": pa.FixedSizeListArray.from_arrays(values, ARRAY_BYTES)}


def click_columns(width: int, random: np.random.Generator, count: int) -> dict[str, Any]:
    """Like a click log, a third of the columns are measures. The rest are categories, of which a few are common."""
    columns = {}
    for number in range(1, width + 1):
        if number <= (width + 1) // 3:
            columns[f"measure_{number}"] = random.lognormal(0, 1, count).astype(np.float32)
        else:
            categories = 10.0 ** (1 + number % 6)
            columns[f"category_{number}"] = (categories ** random.random(count)).astype(np.int32)
    return columns


def _jpegs(random: np.random.Generator, count: int) -> dict[str, Any]:
    """Photos recur, since making one takes far longer than storing it. No loader can gain from that."""
    return {"data": pa.array([photo(seed) for seed in random.integers(0, 512, count).tolist()])}


def _large_jpegs(random: np.random.Generator, count: int) -> dict[str, Any]:
    return {"data": pa.array([photo(seed, enlarged=4) for seed in random.integers(0, 8, count).tolist()])}


# Order depends on the samples' sizes and never on their content, so images and clips are zeros: gigabytes to the
# planner, and almost nothing on disk.
def _images(random: np.random.Generator, count: int) -> dict[str, Any]:
    return {"data": pa.array([bytes(size) for size in random.integers(60_000, 140_000, count).tolist()])}


def _clips(random: np.random.Generator, count: int) -> dict[str, Any]:
    durations = random.integers(2_000, 30_000, count)
    return {"duration_ms": durations, "data": pa.array([bytes(ms * AUDIO_BYTES_PER_MS) for ms in durations.tolist()])}


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("tokens", 200_000, "tokens", _tokens, table_rows=2_000),
        Workload("vectors", 250_000, "x", _vectors, table_rows=5_000),
        Workload("blobs", 8_000, "data", _blobs, table_rows=100),
        Workload("images", 30_000, "data", _images, table_rows=500),
        Workload("clips", 12_000, "data", _clips, table_rows=100),
    ]
}
JPEGS = Workload("jpegs", 4_096, "data", _jpegs, table_rows=8, batch_size=128)
MANY_JPEGS = replace(JPEGS, name="many-jpegs", samples=32_768)  # Enough to keep 16 workers busy.
LARGE_JPEGS = Workload("large-jpegs", 512, "data", _large_jpegs, table_rows=8, batch_size=16)
# This repeats one table, as drawing takes longer than writing.
TENFOLD_TOKENS = Workload("tenfold-tokens", 2_000_000, "tokens", lambda _, rows: _same_tokens(rows), table_rows=2_000)
PACKED_TOKENS = replace(TENFOLD_TOKENS, name="packed", batch_size=64, pack=4096, stored_as=TENFOLD_TOKENS.name)
ARRAYS = Workload("arrays", 8_000, "x", _arrays, table_rows=16, batch_size=16)
# With `id` and `label`, it has 39 columns.
CLICKS = Workload("clicks", 2**22, "measure_1", partial(click_columns, 37), table_rows=2**16, batch_size=8_192)
# The speed section's workloads, at sizes that keep the fastest loaders busy for seconds.
LARGE = {
    "tokens": TENFOLD_TOKENS,
    "packed": PACKED_TOKENS,
    "vectors": replace(WORKLOADS["vectors"], name="many-vectors", samples=2_000_000),
    "blobs": replace(WORKLOADS["blobs"], name="many-blobs", samples=20_000),
    "arrays": ARRAYS,
}
BY_NAME = {
    workload.name: workload
    for workload in [*WORKLOADS.values(), *LARGE.values(), JPEGS, MANY_JPEGS, LARGE_JPEGS, CLICKS]
}
