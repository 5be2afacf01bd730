"""Counting a dataset's lengths and classes, in bounded time and memory: a large one is judged by an even sample."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.format.nested import Ints, find, pick, spans, type_at
from streamshard.format.schema import cast
from streamshard.format.values import to_values
from streamshard.inspection import sample_reading
from streamshard.inspection.as_json import as_json
from streamshard.source.stored_dataset import StoredDataset

MOST_SAMPLES = 1 << 22
_MOST_REQUESTS = 512
_MOST_BLOCK_BYTES = 64 << 20
_AT_ONCE = 1 << 18  # Samples.
_FEW_VALUES = 20
_MOST_VALUES = 1_000
_PERCENTILES = {"p1": 1, "p25": 25, "median": 50, "p75": 75, "p90": 90, "p99": 99}


def count_lengths(stored: StoredDataset) -> dict[str, Any]:
    """The percentiles and the histogram of the `measured` samples' lengths, and the exact total and mean of all."""
    contents = stored.manifest
    counts = contents.blocks["count"].astype(np.int64)
    numbers = np.arange(len(counts))
    if contents.samples > MOST_SAMPLES or len(contents.shards) > _MOST_REQUESTS:
        numbers = _spread(len(counts), min(_MOST_REQUESTS, MOST_SAMPLES * len(counts) // contents.samples))
    chosen = sample_reading.few_at_a_time(numbers, counts[numbers], _AT_ONCE)
    lengths = np.concatenate([stored.lengths(spans(contents.first_samples[some], counts[some])) for some in chosen])
    lengths.sort()
    low, high = int(lengths[0]), int(lengths[-1])
    total = int(contents.blocks["length_sum"].sum())
    starts = _bin_starts(low, high)
    # Rounding the running count keeps the sum of the estimates right.
    below = [int(place) * contents.samples // len(lengths) for place in np.searchsorted(lengths, [*starts, high + 1])]
    return {
        "exact": len(lengths) == contents.samples,
        "measured": len(lengths),
        "total": total,
        "mean": total / contents.samples,
        "min": low,
        **{name: int(lengths[math.ceil(share * len(lengths) / 100) - 1]) for name, share in _PERCENTILES.items()},
        "max": high,
        "histogram": [
            {"min": start, "max": end - 1, "samples": count}
            for start, end, count in zip(starts, [*starts[1:], high + 1], np.diff(below).tolist(), strict=True)
        ],
    }


def _bin_starts(low: int, high: int) -> list[int]:
    """Where the histogram's bins start: at powers of two, or evenly if that would make fewer than four."""
    starts = [low, *(1 << power for power in range(low.bit_length(), high.bit_length()))]
    return starts if len(starts) >= 4 else list(range(low, high + 1, (high - low) // 8 + 1))


def count_classes(stored: StoredDataset) -> dict[str, dict[str, Any]]:
    """Counts the values of a label with names, and of each index field with few values. The commonest come first."""
    contents = stored.manifest
    fields = list(contents.index_fields)
    if contents.classes and find(contents.summary.type, "label") is not None:
        fields.insert(0, "label")
    found = {}
    for name in dict.fromkeys(fields):
        names = dict(enumerate(contents.classes)) if name == "label" else {}
        kind = type_at(contents.summary.type, find(contents.summary.type, name) or ())
        if pa.types.is_nested(kind):
            continue
        counts = _tally(_columns(stored, name), kind, len(names) + _MOST_VALUES)
        if counts is None:
            continue
        measured = counts.total()
        if not names and len(counts) > max(_FEW_VALUES, measured // 2):
            continue
        counts.update(dict.fromkeys(map(str, names), 0))  # A class without samples is listed too.
        values = []
        for spelt, count in counts.most_common():
            value = json.loads(spelt, parse_constant=str)
            estimate = round(count * contents.samples / measured)
            values.append({"value": value, "name": names.get(value), "samples": estimate})
        found[name] = {"exact": measured == contents.samples, "measured": measured, "values": values}
    return found


def _tally(columns: Iterator[pa.Array], kind: pa.DataType, most: int) -> Counter[str] | None:
    """Counts values by their JSON, in which NaN equals NaN. Gives None if more than `most` differ."""
    counts: Counter[str] = Counter()
    for column in columns:
        column = cast(column, kind)
        if kind == pa.float16():
            column = column.cast(pa.float32())
        values, times = column.value_counts().flatten()
        if len(values) > most:
            return None
        counts.update(dict(zip(map(as_json, to_values(values)), times.to_pylist(), strict=True)))
        if len(counts) > most:
            return None
    return counts


def _columns(stored: StoredDataset, name: str) -> Iterator[pa.Array]:
    """A field's values, from the index if it is there. A large dataset gives an even sample of them."""
    contents = stored.manifest
    if name not in contents.index_fields:
        blocks = len(contents.blocks)
        numbers = _spread(blocks, min(_MOST_REQUESTS, _MOST_BLOCK_BYTES * blocks // max(1, contents.raw_bytes)))
        yield from (pick(rows, (name,)) for rows in sample_reading.read_blocks(stored, numbers, [name]))
        return
    # An index column is read a shard at a time, and fast, so more samples are affordable than for the lengths.
    sizes = np.array([one.samples for one in contents.shards])
    numbers = _spread(len(sizes), min(_MOST_REQUESTS, 8 * MOST_SAMPLES * len(sizes) // contents.samples))
    for some in sample_reading.few_at_a_time(numbers, sizes[numbers], _AT_ONCE):
        shards = tuple(contents.shards[number] for number in some)
        yield StoredDataset(stored.store, replace(contents, shards=shards)).column(name)


def _spread(total: int, count: int) -> Ints:
    """One number from each of `count` equal stretches, at random, lest it fall in step with a pattern in the data."""
    count = min(total, max(1, count))
    edges = np.arange(count + 1) * total // count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])
