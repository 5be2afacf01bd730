"""Tables as Markdown, and their place in docs/benchmarks.md."""

import argparse
import os
import platform
import re
import shlex
import sys
from itertools import compress
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
_RATIOS = {"over the fastest peer / of the first five", "the same ratios"}
_SPEED_DETAILS = {*_RATIOS, "the limit, one core", "first batch, ms", "stored bytes a sample"}
# For each table, the titles of the columns and rows that are printed but do not help a reader of the page choose.
_ONLY_PRINTED = {
    "images": {*_RATIOS, "over plain files"},
    "tokens": {*_RATIOS, "the limit, one core"},
    "packed": _SPEED_DETAILS,
    "vectors": _SPEED_DETAILS,
    "blobs": _SPEED_DETAILS,
    "steps": {"MB read meanwhile: disk / S3", "first 10 steps, mean (longest): disk / S3"},
    "readers": {"rows a batch", "CPU seconds of the training process", "seconds of the epoch"},
    "memory": {"over the buffer", "processes"},
    "latency": {"round trips", "kept", "bytes fetched / stored"},
    "tokenizing": {"over the batch call"},
    "scale": {"`batch_size=32, order=1`"},
    "training": {
        "steps",
        "above a full shuffle",
        "the same for each seed",
        "order 1, 4 ranks, `max_tokens=242`",
        "order 1, accumulated, `batch_size=8, bucket=True`",
    },
}


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def provenance() -> str:
    """The command and the hardware, which every published figure carries."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)$", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    command = shlex.join(["tools/benchmark", *without_folders(sys.argv[1:])])
    processor = model[1] if model else platform.machine()
    return f"`{command}` on {cores} cores of {processor}, {platform.system()}, Python {platform.python_version()}."


def without_folders(arguments: list[str]) -> list[str]:
    """The arguments without those that name folders, which mean nothing on another machine."""
    parser = argparse.ArgumentParser(add_help=False)
    for flag in ("--data", "--corpora"):
        parser.add_argument(flag)
    return parser.parse_known_args(arguments)[1]


def write_into_page(name: str, text: str) -> None:
    """Replaces what lies between the page's two markers for the table `name`. A table that has none is left out."""
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        print(f"The table {name} was only printed, since {PAGE.name} has no place for it.", file=sys.stderr)
        return
    shown = _without(text, _ONLY_PRINTED.get(name, set()))
    PAGE.write_text(f"{before}{begin}\n\n{shown}\n\n{end}{after}", encoding="utf-8")


def _without(text: str, titles: set[str]) -> str:
    """The text, less the columns and rows of its tables that have one of these titles."""
    paragraphs = []
    for paragraph in text.split("\n\n"):
        if not paragraph.startswith("|"):
            paragraphs.append(paragraph)
            continue
        header, _, *rows = map(_cells, paragraph.splitlines())
        is_shown = [title not in titles for title in header]
        rows = [list(compress(row, is_shown)) for row in rows if row[0] not in titles]
        paragraphs.append(markdown_table(list(compress(header, is_shown)), rows))
    return "\n\n".join(paragraphs)


def _cells(line: str) -> list[str]:
    return line.strip("| ").split(" | ")


def rows_in_page(name: str) -> list[list[str]]:
    """The cells of the page's table `name`, without its header."""
    text = PAGE.read_text(encoding="utf-8").partition(f"<!-- begin {name} -->")[2].partition("<!-- end")[0]
    return [_cells(line) for line in text.splitlines() if line.startswith("|")][2:]
