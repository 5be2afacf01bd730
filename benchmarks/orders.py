"""The quality section's second table: order 1 beside order 2, on the shapes of data that are hard to mix."""

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import streamshard as ss
from benchmarks import fresh
from benchmarks.files import Files
from benchmarks.quality import TOKEN_BUDGET
from benchmarks.report import markdown_table
from benchmarks.shapes import columns_of, folder_of
from streamshard import Dataset, Loader
from streamshard.order.rank_batches import RankBatches

_RANKS, _BUFFER_MIB = 8, 32
_SHORT, _LONG, _SKEWED, _SPEECH, _LARGE = 1_000_000, 1000, 1_000_000, 400_000, 30_000  # Samples.
_MANY_LONG = 4000  # So many that the ranks do not share their pools.
_PACKED = {"pack": 2048, "batch_size": 8}


def _planned(dataset: Dataset, rank: int) -> Iterator[RankBatches]:
    """A rank's batches a pool at a time, which is far quicker than `ids` for each step."""
    epoch = dataset.planner.epoch(dataset.position())
    steps = range(dataset.position().step, len(dataset))
    for lane in set(epoch.lanes(steps, rank)):
        yield from epoch.batches(steps, rank, lane)


def _batches(dataset: Dataset, rank: int = 0) -> list[np.ndarray]:
    by_step = {}
    for found in _planned(dataset, rank):
        by_step |= dict(zip(found.steps.tolist(), np.split(found.ids, found.sizes.cumsum()[:-1]), strict=True))
    return [by_step[step] for step in sorted(by_step)]


def _blocks(dataset: Dataset, ids: np.ndarray) -> np.ndarray:
    return np.unique(dataset.source.catalog.blocks_of(ids))


def _documents(long: str, short: str) -> ss.Source:
    return ss.mix([ss.open(long), ss.open(short)])


def _slowest_rank(files: Files, order: int) -> str:
    lengths, folder = columns_of("short", _SHORT)["tokens"], folder_of(files, "short", _SHORT)
    dataset = Dataset(folder, max_tokens=TOKEN_BUDGET, rank=0, world_size=_RANKS, order=order)
    work = np.array([[len(ids) * lengths[ids].max() for ids in _batches(dataset, rank)] for rank in range(_RANKS)])
    return f"{work.max(0).sum() / work.mean(0).sum():.3f}"


def _shares(files: Files, order: int) -> str:
    source = _documents(folder_of(files, "long", _MANY_LONG), folder_of(files, "short", 10 * _LONG))
    dataset = Dataset(source, **_PACKED, rank=0, world_size=_RANKS, order=order)
    tokens = np.zeros((_RANKS, 10, 2))
    for rank in range(_RANKS):
        for found in _planned(dataset, rank):
            assert found.pieces
            tenths = np.repeat(found.steps * 10 // len(dataset), found.sizes)
            np.add.at(tokens[rank], (tenths, 1 * (found.ids >= _MANY_LONG)), found.pieces.lengths * ~found.filler)
    parts = np.vstack([tokens.sum(0), tokens.sum(1)])
    ratios = parts / parts.sum(1, keepdims=True) / (tokens.sum((0, 1)) / tokens.sum())
    return f"{ratios.min():.2f} to {ratios.max():.2f}"


def _peak_mib(folders: list[str], order: int) -> float:
    """Reads a whole epoch: of long and short documents if there are two folders, and otherwise of large samples."""

    def mib(name: str) -> float:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    imports, settings = mib("VmRSS"), {"buffer_size": _BUFFER_MIB << 20, "order": order}
    if len(folders) == 2:
        dataset = Dataset(_documents(*folders), **_PACKED, **settings)
    else:
        dataset = Dataset(ss.open(folders[0]).where("_length", ">", 1000), batch_size=8, **settings)
    if sum(1 for _ in Loader(dataset, num_workers=0)) != len(dataset):  # A reader's memory would not count.
        sys.exit("The epoch ended early.")
    return mib("VmHWM") - imports


def _memory(counts: dict[str, int], files: Files, order: int) -> str:
    sizes = ([folder_of(files, shape, count // part) for shape, count in counts.items()] for part in (10, 1))
    return " / ".join(f"{fresh.call(_peak_mib, folders, order):,.0f}" for folders in sizes)


def _labels(files: Files, order: int) -> str:
    batches = _batches(Dataset(folder_of(files, "large", _LARGE), batch_size=256, order=order))
    return f"{np.mean([len(np.unique(ids * 1000 // _LARGE)) for ids in batches if len(ids) == 256]):.0f}"


def _late_resume(files: Files, order: int) -> str:
    make = partial(Dataset, folder_of(files, "short", _SHORT), batch_size=32, rank=0, order=order)
    before = make(world_size=4)

    def needed(progress: float) -> int:
        after, step = make(world_size=3), int(len(before) * progress)
        after.load_state_dict(before.state_dict(step=step))
        epoch, steps = after.planner.epoch(after.position()), range(step, len(after))
        first = next(epoch.batches(steps, 0, epoch.lanes(steps, 0)[0]))
        return int(after.source.manifest.blocks["raw_size"][_blocks(after, first.ids)].sum())

    return f"{max(map(needed, (0.5, 0.9, 0.95, 0.99))) / needed(0.01):.1f}"


def _stored_by_length(files: Files, order: int) -> str:
    lengths = columns_of("sorted", _SHORT)["tokens"]
    dataset = Dataset(folder_of(files, "sorted", _SHORT), batch_size=32, bucket=True, order=order)
    batches = _batches(dataset)
    padding = 1 - lengths.sum() / sum(len(ids) * lengths[ids].max() for ids in batches)
    return f"{np.mean([len(_blocks(dataset, ids)) for ids in batches]):.1f}, {padding:.1%}"


def _upsampled(files: Files, order: int) -> str:
    folder, began = folder_of(files, "short", 1000), time.process_time()
    Dataset(ss.mix([folder], size=1000 * 100_000), batch_size=32, order=order).ids(0)
    return f"{time.process_time() - began:.2f}"


def _mix_by_tokens(files: Files, order: int) -> str:
    folders = [folder_of(files, "long", _LONG // 10), folder_of(files, "short", _SHORT // 10)]
    size, steps, excess = 20_000_000, set(), []
    dataset = Dataset(ss.mix(folders, weights=[0.3, 0.7], by="tokens", size=size), **_PACKED, order=order)
    for epoch in range(5):
        dataset.set_epoch(epoch)
        steps.add(len(dataset))
        excess.append(sum(int(found.pieces.lengths.sum()) for found in _planned(dataset, 0) if found.pieces) - size)
    return f"{len(steps)}, {max(map(abs, excess)):,}"


def _speech_batches(files: Files, **settings: Any) -> list[np.ndarray]:
    return _batches(Dataset(folder_of(files, "speech", _SPEECH), **settings))


def _groups(files: Files, order: int) -> str:
    groups = columns_of("speech", _SPEECH)["group"]
    batches = _speech_batches(files, batch_size=32, group_by="group", order=order)
    if any(np.ptp(groups[ids]) for ids in batches):
        sys.exit("A batch holds two groups.")
    rows = np.array([len(ids) for ids in batches])
    return f"{rows.mean() / 32:.1%}, {np.mean(rows == 32):.1%}"


def _two_budgets(files: Files, order: int) -> str:
    columns, budgets = columns_of("speech", _SPEECH), {"tokens": TOKEN_BUDGET, "ms": 600_000}
    batches = _speech_batches(files, max_tokens=budgets, order=order)
    return f"{np.mean([max(columns[name][ids].sum() / most for name, most in budgets.items()) for ids in batches]):.1%}"


_IN_BOTH: dict[str, Callable[[Files, int], str]] = {
    "slowest rank, over the mean": _slowest_rank,
    "long documents: a source's share, over its due": _shares,
    "memory for long documents, MiB": partial(_memory, {"long": _LONG, "short": 10 * _LONG}),
    "memory for a view of large samples, MiB": partial(_memory, {"skewed": _SKEWED}),
    "labels in a batch of 256": _labels,
    "bytes for the first batch, resuming late over early": _late_resume,
    "stored by length: blocks in a batch, and padding": _stored_by_length,
    "planning an upsampled source, CPU seconds": _upsampled,
    "mix by tokens: different values of `len()`, and tokens off its `size`": _mix_by_tokens,
}
_IN_ORDER_2 = {
    "groups: rows filled, and batches that are full": _groups,
    "two budgets: use of the tighter": _two_budgets,
}


def orders_table(files: Files) -> str:
    rows = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Order 1")
        for title, measure in (_IN_BOTH | _IN_ORDER_2).items():
            rows.append([title, measure(files, 1) if title in _IN_BOTH else "-", measure(files, 2)])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    return markdown_table(["measure", "order 1", "order 2"], rows)
