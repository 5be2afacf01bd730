"""The targets section: each goal for speed, waiting, memory and size, with its result and whether it is met."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import fresh, loops
from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.loaders import COMPRESSED, CONTESTANTS
from benchmarks.memory import peak_beyond_imports
from benchmarks.report import markdown_table
from benchmarks.speed import Speeds
from benchmarks.workloads import FEW_TOKENS, TENFOLD_TOKENS, WORKLOADS, Workload

_OURS = "streamshard"
_OVER_FASTEST = {"tokens": 5, "vectors": 7, "blobs": 1}
_MIB = 1 << 20
_STEPS = {64: 5_000, 256: 14_000}  # For a buffer of so many MiB, enough steps to replace every pool in it.


@dataclass(frozen=True)
class Result:
    measure: str
    value: float
    least: float | None = None
    most: float | None = None
    note: str = ""
    style: str = ".2f"

    def cells(self) -> list[str]:
        if self.least is not None:
            target, met = f"{self.least:{self.style}} or more", self.value >= self.least
        else:
            assert self.most is not None
            target, met = f"{self.most:{self.style}} or less", self.value <= self.most
        result = f"{self.value:{self.style}}" + (f" ({self.note})" if self.note else "")
        return [self.measure, result, target, "met" if met else "**missed**"]


def targets_table(speeds: Mapping[str, Speeds], rounds: int, files: Files) -> str:
    def folder(workload: Workload) -> Path:
        path = files.folder(CONTESTANTS[_OURS], workload)
        warm_page_cache(path)
        return path

    once, few, tenfold = map(folder, (WORKLOADS["tokens"], FEW_TOKENS, TENFOLD_TOKENS))
    parts = [_speed(speeds), _heavy(once, rounds), _waiting(few), _resuming(tenfold, rounds), _memory(once, tenfold)]
    rows = []
    for part in [*parts, _size(once, files)]:
        for result in part:
            rows.append(result.cells())
            print("targets:", *rows[-1], sep="  ", file=sys.stderr)
    return f"Rounds: {rounds}.\n\n{markdown_table(['measure', 'result', 'target', 'verdict'], rows)}"


def _speed(speeds: Mapping[str, Speeds]) -> Iterator[Result]:
    """The rows for which the speed section ran the loaders."""

    def over(measure: str, own: Speeds, peer: str, whole_peer: str, least: float) -> Result:
        whole = own.best(_OURS, "whole_rate") / own.best(whole_peer, "whole_rate")
        return Result(measure, own.best(_OURS) / own.best(peer), least, note=f"whole epoch {whole:.2f}")

    for name, own in speeds.items():
        peer, whole_peer = own.fastest_peer(), own.fastest_peer("whole_rate")
        if own.runs(_OURS) and peer and whole_peer:
            yield over(f"{name}, over the fastest peer", own, peer, whole_peer, _OVER_FASTEST[name])
        if name == "blobs" and own.runs(_OURS) and own.runs("grain"):
            yield over("blobs, over Grain", own, "grain", "grain", 3)
    if not (tokens := speeds.get("tokens")):
        return
    if tokens.runs(pinned := "streamshard-one-core"):
        for measure, title in (("rate", "after the first batch"), ("whole_rate", "whole epoch")):
            share = tokens.best(pinned, measure) / tokens.limit
            yield Result(f"bucketed tokens on one core, of the limit, {title}", share, least=0.4, style=".0%")
    if {(_OURS, 0), (_OURS, 2)} <= tokens.timings.keys():
        yield Result("2 workers over 0, no transform", tokens.median((_OURS, 2)) / tokens.median((_OURS, 0)), 0.7)


def _heavy(folder: Path, rounds: int) -> Iterator[Result]:
    rates = [[fresh.call(loops.heavy_rate, folder, workers) for workers in (0, 2)] for _ in range(rounds)]
    alone, helped = map(median, zip(*rates, strict=True))
    yield Result("2 workers over 0, heavy transform", helped / alone, 1.7, note=f"{alone:,.0f} samples/s with 0")


def _waiting(folder: Path) -> Iterator[Result]:
    for title, *options in (("0 workers", 0, False), ("2 workers", 2, False), ("2 persistent workers", 2, True)):
        share = fresh.call(loops.waiting_share, folder, 4 * _MIB, 3, *options)
        yield Result(f"waiting with steps of 5 ms, {title}", share, most=0.02, style=".1%")


def _resuming(folder: Path, rounds: int) -> Iterator[Result]:
    seconds = []
    for _ in range(rounds):
        start, late = fresh.call(loops.first_batch, folder, None)
        seconds.append((start, fresh.call(loops.first_batch, folder, late)[0]))
    start, resume = map(median, zip(*seconds, strict=True))
    note = f"{resume * 1000:,.0f} / {start * 1000:,.0f} ms"
    yield Result("first batch, resuming at 99% over starting", resume / start, most=1.2, note=note)


def _memory(once: Path, tenfold: Path) -> Iterator[Result]:
    def peak(folder: Path, mebibytes: int, workers: int) -> float:
        command = fresh.command(loops.read_when_told, folder, mebibytes * _MIB, workers, _STEPS[mebibytes])
        return peak_beyond_imports(command) / _MIB

    cases = [(folder, 64, workers) for workers in (0, 8) for folder in (once, tenfold)] + [(tenfold, 256, 8)]
    for folder, mebibytes, workers in cases:
        used, data = peak(folder, mebibytes, workers), ", ten times the data" * (folder == tenfold)
        measure = f"memory over a `buffer_size` of {mebibytes} MiB, {workers} workers{data}"
        yield Result(measure, used / mebibytes, most=2.5, note=f"{used:,.0f} MiB")


def _size(folder: Path, files: Files) -> Iterator[Result]:
    peers = [one for one in [*CONTESTANTS.values(), *COMPRESSED] if one.is_peer]
    size, title = min((size_on_disk(files.folder(one, WORKLOADS["tokens"])), one.title) for one in peers)
    note = f"{title}, {size / 1e6:.0f} MB"
    yield Result("tokens on disk, over the smallest peer's", size_on_disk(folder) / size, most=1.05, note=note)
