"""Each library's copy of a workload, written once and kept between runs."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.loaders import Contestant
from benchmarks.workloads import Workload


@dataclass
class Files:
    """The cache in `root`. Libraries named in `rewrite` have their files written again, once in this run."""

    root: Path
    rewrite: list[str]
    _written: set[Path] = field(default_factory=set)

    def folder(self, contestant: Contestant, workload: Workload) -> Path:
        name, library = workload.stored_as or workload.name, contestant.stored_by or contestant.library
        return self.written(name, library, lambda path: contestant.module().write(workload, path))

    def written(self, name: str, library: str, write: Callable[[Path], None]) -> Path:
        """The folder of a library's dataset, which `write` fills if it is missing or to be written again."""
        folder = self.root / f"{name}-{library}"
        complete = folder.with_suffix(".complete")
        outdated = library in self.rewrite and folder not in self._written
        if outdated or not (complete.exists() and folder.exists()):
            print(f"Writing {folder}", file=sys.stderr)
            self.root.mkdir(parents=True, exist_ok=True)
            complete.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            write(folder)
            os.sync()  # so that the disk is idle again before anything is timed
            complete.touch()
            self._written.add(folder)
        return folder


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def warm_page_cache(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass
