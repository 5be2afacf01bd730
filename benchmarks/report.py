"""Tables as Markdown, and their place in docs/benchmarks.md."""

import argparse
import os
import platform
import re
import shlex
import sys
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"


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
    PAGE.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}", encoding="utf-8")


def rows_in_page(name: str) -> list[list[str]]:
    """The cells of the page's table `name`, without its header."""
    text = PAGE.read_text(encoding="utf-8").partition(f"<!-- begin {name} -->")[2].partition("<!-- end")[0]
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|")][2:]
