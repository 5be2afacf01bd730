"""Generated datasets of awkward shapes. Their content is zeros, since only sizes decide an order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamshard as ss
from benchmarks.files import Files

GROUPS = 12
_TABLE_BYTES = 32 << 20

Columns = dict[str, np.ndarray]


def _short(random: np.random.Generator, count: int) -> Columns:
    return {"tokens": random.lognormal(5.3, 0.9, count).clip(8, 4096).astype(np.int64)}


def _speech(random: np.random.Generator, count: int) -> Columns:
    shares = 0.6 ** np.arange(GROUPS)
    groups = random.choice(GROUPS, count, p=shares / shares.sum())
    return {**_short(random, count), "group": groups, "ms": random.integers(1000, 30_000, count)}


def _skewed(random: np.random.Generator, count: int) -> Columns:
    return {"tokens": np.where(random.random(count) < 0.01, 50_000, 25)}


# Each gives the number of tokens in every sample, and any index fields.
_SHAPES: dict[str, Callable[[np.random.Generator, int], Columns]] = {
    "short": _short,
    "sorted": lambda random, count: {"tokens": np.sort(_short(random, count)["tokens"])},
    "long": lambda random, count: {"tokens": random.integers(30_000, 200_000, count)},
    "large": lambda _, count: {"tokens": np.full(count, 55_000)},
    "skewed": _skewed,
    "speech": _speech,
}


def columns_of(shape: str, count: int) -> Columns:
    return _SHAPES[shape](np.random.default_rng(0), count)


def folder_of(files: Files, shape: str, count: int) -> str:
    return str(files.written(f"{shape}-{count}", "streamshard", partial(_write, columns_of(shape, count))))


def _write(columns: Columns, folder: Path) -> None:
    lengths = columns.pop("tokens")
    tables = np.cumsum(2 * lengths) // _TABLE_BYTES
    with ss.Writer(folder, index=list(columns)) as writer:
        for ids in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(tables)) + 1):
            offsets = np.append(0, lengths[ids].cumsum()).astype(np.int32)
            tokens = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.uint16))
            writer.write_table(pa.table({"tokens": tokens, **{name: values[ids] for name, values in columns.items()}}))
