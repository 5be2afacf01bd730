"""The recipes section: planning a very large run, its cursor after many edits, and ten sources beside one dataset."""

import contextlib
import logging
import sys
import time
from pathlib import Path
from statistics import median

import fsspec
import numpy as np

import streamshard as ss
from benchmarks import fresh
from benchmarks.files import Files, warm_page_cache
from benchmarks.packing import PACKED, WORKLOAD
from benchmarks.report import markdown_table
from benchmarks.scale import SHARDS, Generated, generate, memory_in_mib

# Named here, so that torch is imported before the clock starts.
from streamshard import Dataset, Loader

SOURCES, RANKS, LATE_STEP, EDITS = 100, 1024, 900_000, 20
_ADDED, _DROPPED = 5, 5  # New sources over all edits, and the sources that each edit leaves out.
_WORLD_SIZES = [RANKS, 768, 1000, 512]
_TABLES = [30, 20, 14, 10, 8, 6, 5, 4, 2, 1]  # How many of the workload's 100 tables each of the ten sources has.


def _large_run(sources: dict, edit: int = 0) -> Dataset:
    random = np.random.default_rng(edit)
    weights = [dict(zip(sources, random.lognormal(0, 1, len(sources)).tolist(), strict=True)) for _ in range(3)]
    phases = [
        ss.Phase(steps=steps, weights=own, ramp=ramp)
        for steps, own, ramp in zip((600_000, 250_000, 150_000), weights, (0, 10_000, 10_000), strict=True)
    ]
    return Dataset(ss.Recipe(sources, phases), rank=500, world_size=_WORLD_SIZES[edit % len(_WORLD_SIZES)], **PACKED)


def _urls(folder: str, count: int) -> dict[str, str]:
    fsspec.register_implementation("generated", Generated)
    return {f"source-{number:03}": f"generated://{folder}/{number}" for number in range(count)}


def _plan(dataset: Dataset, step: int) -> None:
    if len(dataset) != 1_000_000 or min(dataset.ids(step), default=-1) < 0:
        sys.exit("The run lacks steps, or its first batch has no samples.")


def _measure_plan(folder: str, step: int, state: dict | None) -> dict:
    urls = _urls(folder, SOURCES)
    imports, began = memory_in_mib("VmRSS"), time.process_time()
    dataset = _large_run(urls)
    if state:
        dataset.load_state_dict(state)
    _plan(dataset, step)
    seconds, memory = time.process_time() - began, memory_in_mib("VmHWM") - imports
    return {"cell": f"{seconds:.1f} s, {memory:.0f} MiB", "state": dataset.state_dict(step=LATE_STEP)}


def _measure_edits(folder: str, spacings: dict[str, int]) -> dict[str, str]:
    """For each way to space the edits, the size of the last cursor."""
    logging.getLogger("streamshard").setLevel(logging.ERROR)
    opened = {name: ss.open(url) for name, url in _urls(folder, SOURCES + _ADDED).items()}
    names, dataset = list(opened), _large_run(dict(list(opened.items())[:SOURCES]))
    states = {title: dataset.state_dict(step=apart) for title, apart in spacings.items()}
    for edit in range(1, EDITS + 1):
        dropped = np.random.default_rng(edit).choice(names[:SOURCES], _DROPPED, replace=False)
        listed = [name for name in names[: SOURCES + edit * _ADDED // EDITS] if name not in dropped]
        dataset = _large_run({name: opened[name] for name in listed}, edit)
        for title, apart in spacings.items():
            dataset.load_state_dict(states[title])
            states[title] = dataset.state_dict(step=(edit + 1) * apart)
    return {title: f"{len(state['cursor']) / 1024:.1f} KiB" for title, state in states.items()}


def _write_sources(folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        whole, *parts = (stack.enter_context(ss.Writer(folder / str(name))) for name in ["whole", *range(len(_TABLES))])
        for table, part in zip(WORKLOAD.tables(), np.repeat(range(len(_TABLES)), _TABLES), strict=True):
            whole.write_table(table)
            parts[part].write_table(table)


def _read(folder: Path, tokens: int, as_recipe: bool, rank: int = 0, world_size: int = 1) -> tuple[float, float]:
    """Tokens for each second of CPU time, and bytes fetched for each token."""
    began = time.process_time()
    sources = {str(number): str(folder / str(number)) for number in range(len(_TABLES))}
    source = ss.Recipe(sources, [ss.Phase(tokens=tokens)]) if as_recipe else str(folder / "whole")
    dataset = Dataset(source, rank=rank, world_size=world_size, **PACKED)
    loader = Loader(dataset, num_workers=0)  # A reader's CPU time would not count.
    delivered = sum(batch["tokens"].numel() for batch in loader)
    seconds = time.process_time() - began
    if abs(delivered * world_size / tokens - 1) > 0.01:
        sys.exit("The run did not deliver the tokens that were asked for.")
    return delivered / seconds, loader.metrics()["bytes_fetched"] / delivered


def _compare(folder: str, rounds: int) -> list[list[str]]:
    path, ways = Path(folder), (False, True)
    tokens = int(ss.open(path / "whole").lengths.sum())
    warm_page_cache(path)
    split = np.mean([[_read(path, tokens, way, rank, 8) for way in ways] for rank in range(8)], axis=0)
    whole = np.array([[_read(path, tokens, way) for way in ways] for _ in range(rounds)])
    figures = {
        "millions of tokens a CPU second": [median(whole[:, way, 0]) / 1e6 for way in (0, 1)],
        "that rate as one of 8 ranks": split[:, 0] / 1e6,
        "bytes fetched for each token": whole[0, :, 1],
        "those bytes as one of 8 ranks": split[:, 1],
    }
    return [[title, f"{one:.2f}", f"{ten:.2f}", f"{ten / one:.2f}"] for title, (one, ten) in figures.items()]


def recipes_table(rounds: int, files: Files) -> str:
    folder, each = files.root / "hundred-sources", SHARDS // SOURCES
    for number in range(SOURCES + _ADDED):
        generate(folder / str(number), range(number * each, (number + 1) * each))
    start = fresh.call(_measure_plan, folder, 0, None)
    late = fresh.call(_measure_plan, folder, LATE_STEP, start["state"])
    apart = {f"{steps:,} steps apart": steps for steps in (45_001, 10)}
    rows = [["start", start["cell"]], [f"resume at step {LATE_STEP:,}", late["cell"]]]
    rows += [
        [f"cursor after {EDITS} edits, {title}", cell]
        for title, cell in fresh.call(_measure_edits, folder, apart).items()
    ]
    compared = fresh.call(_compare, files.written("ten-sources", "streamshard", _write_sources), rounds)
    return "\n\n".join(
        [
            markdown_table([f"{SOURCES} sources on {RANKS:,} ranks", "result"], rows),
            markdown_table([f"packed tokens, rounds: {rounds}", "one dataset", "ten sources", "ratio"], compared),
        ]
    )
