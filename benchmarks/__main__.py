"""Measures streamshard beside other loaders, and prints Markdown tables. Progress goes to stderr."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.convert import convert_table
from benchmarks.files import Files
from benchmarks.kernel import kernel_table
from benchmarks.latency import STREAMERS, latency_table
from benchmarks.loaders import COMPRESSED, CONTESTANTS
from benchmarks.orders import orders_table
from benchmarks.packing import packing_table
from benchmarks.quality import MEASURES, quality_table
from benchmarks.ranks import ranks_table
from benchmarks.recipes import recipes_table
from benchmarks.report import provenance, write_into_page
from benchmarks.scale import saved_views_table, scale_table, view_costs_table
from benchmarks.speed import Speeds, measure_speeds, speed_table
from benchmarks.targets import targets_table
from benchmarks.training import training_table
from benchmarks.views import LIBRARY, views_table
from benchmarks.workloads import WORKLOADS

SECTIONS = ["speed", "targets", "kernel", "scale", "quality", "ranks", "views", "packing", "convert", "latency"]
SECTIONS += ["training", "recipes"]
SPEED_WORKLOADS = ["tokens", "vectors", "blobs"]


def _parser() -> argparse.ArgumentParser:
    data = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamshard-benchmarks"
    libraries = sorted({contestant.library for contestant in [*CONTESTANTS.values(), *COMPRESSED, LIBRARY]})
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--loaders", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2], help="worker counts (default: 0 2)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each loader (default: 3)")
    parser.add_argument("--data", type=Path, default=data, help="where generated data is kept (default: %(default)s)")
    public = os.environ.get("STREAMSHARD_TEST_DATA")
    corpora = Path(public) / "corpora" if public else None
    parser.add_argument("--corpora", type=Path, default=corpora, help="the folder of texts for the training section")
    parser.add_argument("--rewrite", nargs="+", choices=libraries, default=[], help="write these libraries' data again")
    parser.add_argument("--update-docs", action="store_true", help="also put the tables into docs/benchmarks.md")
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    trains = "training" in arguments.sections and arguments.corpora and arguments.corpora.is_dir()
    if "training" in arguments.sections and not trains:
        advice = "The training section needs a folder with the four corpora in docs/benchmarks.md. Give --corpora."
        if arguments.sections is not SECTIONS:
            parser.error(advice)
        print(advice, file=sys.stderr)
    files = Files(arguments.data, arguments.rewrite)

    def loaders(workload: str) -> list[str]:
        names = [name for name in arguments.loaders if CONTESTANTS[name].only in (None, workload)]
        return [name for name in names if 0 in arguments.workers or not CONTESTANTS[name].one_core]

    @cache  # The targets use the speed tables' runs.
    def speeds(workload: str) -> Speeds:
        return measure_speeds(WORKLOADS[workload], loaders(workload), arguments.workers, arguments.rounds, files)

    timed = [name for name in SPEED_WORKLOADS if "speed" in arguments.sections and name in arguments.workloads]
    timed = list(filter(loaders, timed))
    tables: dict[str, Callable[[], str]] = {}
    for name in timed:
        tables[name] = partial(lambda name: speed_table(WORKLOADS[name], speeds(name)), name)
    if "targets" in arguments.sections:
        tables["targets"] = lambda: targets_table({name: speeds(name) for name in timed}, arguments.rounds, files)
    if "kernel" in arguments.sections:
        tables["kernel"] = partial(kernel_table, arguments.rounds, files)
    if "scale" in arguments.sections:
        tables |= {"scale": partial(scale_table, files), "view-costs": partial(view_costs_table, files)}
        tables["saved-views"] = partial(saved_views_table, files)
    if "quality" in arguments.sections and any(measure.workload in arguments.workloads for measure in MEASURES):
        tables["quality"] = partial(quality_table, arguments.workloads, files)
    if "quality" in arguments.sections:
        tables["orders"] = partial(orders_table, files)
    if trains:
        tables["training"] = partial(training_table, arguments.corpora, files)
    if "ranks" in arguments.sections and "tokens" in arguments.workloads:
        tables["ranks"] = partial(ranks_table, files)
    if "views" in arguments.sections and "tokens" in arguments.workloads:
        tables["views"] = partial(views_table, arguments.rounds, files)
    if "packing" in arguments.sections and "tokens" in arguments.workloads:
        tables["packing"] = partial(packing_table, arguments.rounds, files)
    if "recipes" in arguments.sections:
        tables["recipes"] = partial(recipes_table, arguments.rounds, files)
    if "convert" in arguments.sections:
        tables["convert"] = partial(convert_table, arguments.rounds, files)
    streamers = [name for name in arguments.loaders if name in STREAMERS]
    streamed = [WORKLOADS[name] for name in SPEED_WORKLOADS if name in arguments.workloads]
    if "latency" in arguments.sections and streamers and streamed:
        tables["latency"] = partial(latency_table, streamed, streamers, min(arguments.workers), arguments.rounds, files)
    if not tables:
        parser.error("these sections, workloads and loaders leave nothing to measure")

    for name, measure in tables.items():
        text = f"{measure()}\n\n{provenance()}"
        print(f"## {name}\n\n{text}\n", flush=True)
        if arguments.update_docs:
            write_into_page(name, text)
            if name in timed:
                draw_chart(SPEED_WORKLOADS)


if __name__ == "__main__":
    main()
