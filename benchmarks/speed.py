"""The speed section: interleaved rounds of every loader on a workload, and their medians as a table."""

import sys
from collections import defaultdict
from dataclasses import dataclass
from statistics import median

from benchmarks import fresh
from benchmarks.epoch import Timing, time_in_fresh_process
from benchmarks.files import Files, size_on_disk, warm_page_cache
from benchmarks.limit import limit_rate
from benchmarks.loaders import CONTESTANTS, FIRST_FIVE
from benchmarks.report import markdown_table
from benchmarks.rounds import in_turn
from benchmarks.workloads import ARRAY_BYTES, LARGE, PACKED_TOKENS

LIMIT = "the limit, one core"
RATIOS = "over the fastest peer / of the first five"
# Each unit, and how much of it a row is.
_SAMPLES = ("Thousands of samples", 1e-3)
_UNITS = {"packed": ("Millions of tokens", PACKED_TOKENS.pack / 1e6), "arrays": ("Megabytes", ARRAY_BYTES / 1e6)}
Run = tuple[str, int]  # a contestant and its workers


@dataclass(frozen=True)
class Speeds:
    timings: dict[Run, list[Timing]]
    limit: float
    sizes: dict[str, float]  # bytes on disk for each sample

    def median(self, run: Run, measure: str = "rate") -> float:
        return median(getattr(timing, measure) for timing in self.timings[run])

    def runs(self, name: str) -> list[Run]:
        return [run for run in self.timings if run[0] == name]

    def best(self, name: str, measure: str = "rate") -> float:
        return max(self.median(run, measure) for run in self.runs(name))

    def bests(self, measure: str = "rate") -> dict[str, float]:
        return {name: self.best(name, measure) for name in self.sizes}


def _measure(workload: str, names: list[str], worker_counts: list[int], rounds: int, files: Files) -> Speeds:
    large, sized = LARGE[workload], {name: CONTESTANTS[name].sized(workload) for name in names}
    folders = {name: files.folder(CONTESTANTS[name], sized[name]) for name in names}
    sizes = {name: size_on_disk(folder) / sized[name].samples for name, folder in folders.items()}
    own = files.folder(CONTESTANTS["streamshard"], large)
    runs = [(name, workers) for workers in worker_counts for name in names]
    timings: dict[Run, list[Timing]] = defaultdict(list)
    warm_page_cache(own)
    limit = fresh.call(limit_rate, own) * large.rows / large.samples
    for number in range(rounds):
        for name, workers in in_turn(runs, number):
            warm_page_cache(folders[name])
            is_peer = CONTESTANTS[name].is_peer
            given = workers if workers or is_peer else None
            timing = time_in_fresh_process(name, sized[name].name, folders[name], given, cut=is_peer)
            timings[name, workers].append(timing)
            print(f"{workload}, round {number + 1}: {name}, {given} workers, {timing.rate:,.0f}/s", file=sys.stderr)
        speeds = Speeds(dict(timings), limit, sizes)
        runs = [run for run in runs if _is_contender(run, speeds)]
    return speeds


def _is_contender(run: Run, speeds: Speeds) -> bool:
    """Whether a run could decide a ratio, and so is worth another round."""
    contestant, (fastest, of_five) = CONTESTANTS[run[0]], _fastest_peers(speeds.bests())
    return not contestant.is_peer or 2 * speeds.median(run) >= (
        of_five if contestant.library in FIRST_FIVE else fastest
    )


def _fastest_peers(rates: dict[str, float]) -> tuple[float, float]:
    """The best rate among all peers, and among the first five. It is 0 if none of them ran."""
    peers = [rate for name, rate in rates.items() if CONTESTANTS[name].is_peer]
    five = [rate for name, rate in rates.items() if CONTESTANTS[name].library in FIRST_FIVE]
    return max(peers, default=0), max(five, default=0)


def ratio_cell(rate: float, rates: dict[str, float]) -> str:
    """A rate over that of the fastest peer, and over that of the fastest of the first five."""
    return " / ".join(f"{rate / fastest:.2f}" if fastest else "-" for fastest in _fastest_peers(rates))


def speed_table(workload: str, names: list[str], worker_counts: list[int], rounds: int, files: Files) -> str:
    speeds = _measure(workload, names, worker_counts, rounds, files)
    unit, scale = _UNITS.get(workload, _SAMPLES)

    def ratio(rate: float, measure: str) -> str:
        return ratio_cell(rate, speeds.bests(measure))

    def rate(run: Run, measure: str) -> str:
        timings = speeds.timings[run]
        marks = "†" * any(timing.was_cut for timing in timings) + "‡" * (len(timings) < rounds)
        return f"{speeds.median(run, measure) * scale:,.1f}{marks}"

    def row(name: str) -> list[str]:
        cells, runs = [CONTESTANTS[name].title], speeds.runs(name)
        for measure in ("rate", "whole_rate"):
            cells += [" / ".join(rate(run, measure) for run in runs), ratio(speeds.best(name, measure), measure)]
        firsts = " / ".join(f"{speeds.median(run, 'first_batch_seconds') * 1000:,.0f}" for run in runs)
        return [*cells, firsts, f"{speeds.sizes[name]:,.0f}"]

    header = ["loader", "steady", RATIOS, "whole epoch", "the same ratios", "first batch, ms", "stored bytes a sample"]
    rows = [row(name) for name in speeds.sizes if speeds.runs(name)]
    limit = f"{speeds.limit * scale:,.1f}"
    rows.append([LIMIT, limit, ratio(speeds.limit, "rate"), limit, ratio(speeds.limit, "whole_rate"), "-", "-"])
    counts = " / ".join(dict.fromkeys(str(workers) for _, workers in speeds.timings))
    caption = f"{unit} a second, with {counts} workers. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(header, rows)}"
