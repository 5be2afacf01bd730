"""Measures streamshard beside other loaders, and prints Markdown tables. Progress goes to stderr."""

import argparse
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.columns import columns_table
from benchmarks.convert import convert_table
from benchmarks.decoding_media import media_table
from benchmarks.fields import fields_table, scores_table
from benchmarks.files import Files
from benchmarks.images import images_table
from benchmarks.in_place import in_place_table
from benchmarks.jagged import jagged_table
from benchmarks.latency import STREAMERS, latency_table
from benchmarks.loaders import CONTESTANTS
from benchmarks.memory import memory_table
from benchmarks.orders import orders_table
from benchmarks.packing import packing_table
from benchmarks.quality import quality_table
from benchmarks.readers import readers_table
from benchmarks.recipes import recipes_table
from benchmarks.report import provenance, write_into_page
from benchmarks.s3 import s3_table
from benchmarks.samplers import samplers_table
from benchmarks.scale import saved_views_table, scale_table, view_costs_table
from benchmarks.speed import speed_table
from benchmarks.steps import steps_table
from benchmarks.tokenizing import tokenizing_table
from benchmarks.training import training_table
from benchmarks.views import LIBRARY, views_table
from benchmarks.vision_language import vision_language_table
from benchmarks.windows import windows_table
from benchmarks.workloads import JPEGS, LARGE, LARGE_JPEGS, MANY_JPEGS, WORKLOADS, Workload

Tables = dict[str, Callable[[], str]]  # by the name that marks each table's place in the page
SPEED_WORKLOADS = list(LARGE)
CHARTED = ["images", "tokens", "vectors", "blobs"]
ON_REQUEST = ["many-images", "gpu-steps"]  # Sections for a machine with many cores and a GPU.


def _images(table: str, workload: Workload, given: argparse.Namespace, files: Files) -> Tables:
    names = _loaders(given, JPEGS.name)
    return {table: partial(images_table, workload, names, max(given.workers), given.rounds, files)} if names else {}


def _speed(given: argparse.Namespace, files: Files) -> Tables:
    return {
        workload: partial(speed_table, workload, names, given.workers, given.rounds, files)
        for workload in given.workloads
        if (names := _loaders(given, workload))
    }


def _latency(given: argparse.Namespace, files: Files) -> Tables:
    names = [name for name in given.loaders if name in STREAMERS]
    workloads = [WORKLOADS[name] for name in given.workloads if name in WORKLOADS]
    measure = partial(latency_table, workloads, names, min(given.workers), given.rounds, files)
    return {"latency": measure} if names and workloads else {}


def _scale(_: argparse.Namespace, files: Files) -> Tables:
    tables = {"scale": scale_table, "view-costs": view_costs_table, "saved-views": saved_views_table}
    return {name: partial(table, files) for name, table in tables.items()}


def _training(given: argparse.Namespace, files: Files) -> Tables:
    if given.corpora and given.corpora.is_dir():
        return {"training": partial(training_table, given.corpora, files)}
    print("The training section needs --corpora, with the files that benchmarks/training.py names.", file=sys.stderr)
    return {}


def _loaders(given: argparse.Namespace, workload: str) -> list[str]:
    return [name for name in given.loaders if workload in CONTESTANTS[name].workloads]


SECTIONS: dict[str, Callable[[argparse.Namespace, Files], Tables]] = {
    "images": partial(_images, "images", JPEGS),
    "large-images": partial(_images, "large-images", LARGE_JPEGS),
    "many-images": partial(_images, "many-images", MANY_JPEGS),
    "steps": lambda given, files: {"steps": partial(steps_table, "cpu", given.rounds, files)},
    "gpu-steps": lambda given, files: {"gpu-steps": partial(steps_table, "cuda", given.rounds, files)},
    "readers": lambda given, files: {"readers": partial(readers_table, given.rounds, files)},
    "media": lambda given, files: {"media": partial(media_table, max(given.workers), given.rounds, files)},
    "columns": lambda given, files: {"columns": partial(columns_table, given.rounds, files)},
    "speed": _speed,
    "packing": lambda given, files: {"packing": partial(packing_table, given.rounds, files)},
    "vision-language": lambda given, files: {"vision-language": partial(vision_language_table, given.rounds, files)},
    "jagged": lambda given, _: {"jagged": partial(jagged_table, given.rounds)},
    "memory": lambda _, files: {"memory": partial(memory_table, files)},
    "fields": lambda given, files: {"fields": partial(fields_table, given.rounds, files)},
    "scores": lambda given, _: {"scores": partial(scores_table, given.rounds)},
    "s3": lambda given, files: {"s3": partial(s3_table, given.rounds, files)},
    "latency": _latency,
    "convert": lambda given, files: {"convert": partial(convert_table, given.rounds, files)},
    "in-place": lambda given, files: {"in-place": partial(in_place_table, given.rounds, files)},
    "tokenizing": lambda given, files: {"tokenizing": partial(tokenizing_table, given.rounds, files)},
    "views": lambda given, files: {"views": partial(views_table, given.rounds, files)},
    "windows": lambda given, _: {"windows": partial(windows_table, given.rounds)},
    "recipes": lambda given, files: {"recipes": partial(recipes_table, given.rounds, files)},
    "samplers": lambda given, files: {"samplers": partial(samplers_table, given.rounds, files)},
    "scale": _scale,
    "quality": lambda _, files: {"quality": partial(quality_table, files), "orders": partial(orders_table, files)},
    "training": _training,
}


def _parser() -> argparse.ArgumentParser:
    data = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamshard-benchmarks"
    libraries = sorted({contestant.library for contestant in [*CONTESTANTS.values(), LIBRARY]})
    parser = argparse.ArgumentParser(prog="tools/benchmark", description=__doc__)
    usual, others = [name for name in SECTIONS if name not in ON_REQUEST], " and ".join(ON_REQUEST)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=usual, help=f"default: all but {others}")
    parser.add_argument("--workloads", nargs="+", choices=SPEED_WORKLOADS, default=SPEED_WORKLOADS)
    parser.add_argument("--loaders", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    workers = "default: 0 2. Images take the highest. In the speed section, 0 gives streamshard its default reader"
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2], help=workers)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each loader (default: 3)")
    parser.add_argument("--data", type=Path, default=data, help="where generated data is kept (default: %(default)s)")
    public = os.environ.get("STREAMSHARD_TEST_DATA")
    corpora = Path(public) / "corpora" if public else None
    parser.add_argument("--corpora", type=Path, default=corpora, help="the folder of texts for the training section")
    parser.add_argument("--rewrite", nargs="+", choices=libraries, default=[], help="write these libraries' data again")
    parser.add_argument("--update-docs", action="store_true", help="also renew the tables of docs/benchmarks.md")
    return parser


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    files = Files(given.data, given.rewrite)
    tables = {name: table for section in given.sections for name, table in SECTIONS[section](given, files).items()}
    if not tables:
        parser.error("these sections, workloads and loaders leave nothing to measure")

    for name, measure in tables.items():
        began = time.monotonic()
        text = f"{measure()}\n\n{provenance()}"
        print(f"## {name}\n\n{text}\n", flush=True)
        print(f"The table {name} took {time.monotonic() - began:.0f} s.", file=sys.stderr)
        if given.update_docs:
            write_into_page(name, text)
            if name in CHARTED:
                draw_chart(CHARTED)


if __name__ == "__main__":
    main()
