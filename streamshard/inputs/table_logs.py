"""Delta Lake, Iceberg, Hudi and Paimon, whose folders keep deleted rows, and whose logs say which rows count."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from streamshard.errors import InputError
from streamshard.inputs.files import File, opened, read_up_to
from streamshard.inputs.files.finding import find_beside, is_there, path_of
from streamshard.inputs.interface import Listing
from streamshard.inputs.partitions import root_of
from streamshard.storage.chained_urls import WEB
from streamshard.storage.redaction import shown

_INNER = re.compile(r"[^=]+=.*|data|(bucket-)?\d+")  # The folders between a table and its files.
_COMMIT = re.compile(r"/(\d{20})\.json$")
_MAX_COMMIT_BYTES = 64 << 20


def check(listings: Sequence[Listing]) -> None:
    """Refuses Parquet files of a Delta Lake, Hudi or Iceberg table, unless its log shows all their rows current."""
    below: dict[str, list[File]] = {}
    for listing in listings:
        root = root_of(listing)
        for file in listing.values():
            # A web server has no folders to ask about.
            if file.suffix == ".parquet" and not root.startswith(WEB):
                for folder in _possible_tables(path_of(file), root):
                    below.setdefault(folder, []).append(file)
    for folder, files in below.items():
        if kind := _kind_of(folder, files):
            reason = (
                f"it is {kind} table, and its files may hold rows that were deleted or changed. Read its current "
                "version with that library, write it as plain Parquet to a new folder, and convert that."
            )
            raise InputError(reason, file=shown(folder))


def _possible_tables(path: str, root: str) -> Iterator[str]:
    """The folders above a file that may be its table, up to the first one that holds the whole input."""
    folder = path.rpartition("/")[0]
    while folder.partition("://")[2] if "://" in path else folder:
        above, _, name = folder.rpartition("/")
        if "=" not in name:
            yield folder
        if len(folder) < len(root) and not _INNER.fullmatch(name):
            return
        folder = above


def _kind_of(folder: str, files: Sequence[File]) -> str | None:
    """The kind of table in this folder, such as "a Hudi", if these files of it may have stale rows. Otherwise None."""
    file = files[0]
    paths = [path_of(one).removeprefix(f"{folder}/") for one in files]
    if is_there(folder, "_delta_log", file):
        return None if _current_files(find_beside(folder, "_delta_log", file)).issuperset(paths) else "a Delta Lake"
    if is_there(folder, ".hoodie", file):
        return "a Hudi"
    if any(path.startswith("data/") for path in paths) and is_there(folder, "metadata", file):
        names = map(path_of, find_beside(folder, "metadata", file))
        if any(name.endswith((".metadata.json", ".metadata.json.gz", "/version-hint.text")) for name in names):
            return "an Iceberg"
    if any("bucket-" in path for path in paths) and is_there(folder, "snapshot", file):
        return "a Paimon"
    return None


def _current_files(log: Sequence[File]) -> set[str]:
    """The files of a Delta table that can be read as they are. It is empty unless the whole log is there and plain."""
    commits = {int(found[1]): file for file in log if (found := _COMMIT.search(path_of(file)))}
    current = set[str]()
    try:
        for version in range(len(commits)):
            actions = _actions(commits[version])
            settings = [action["metaData"].get("configuration") or {} for action in actions if "metaData" in action]
            if any(one.get("delta.columnMapping.mode", "none") != "none" for one in settings):
                return set()
            added = [action["add"] for action in actions if "add" in action]
            removed = [action["remove"] for action in actions if "remove" in action]
            current -= {unquote(entry["path"]) for entry in added + removed}
            current |= {unquote(entry["path"]) for entry in added if not entry.get("deletionVector")}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return set()
    return current


def _actions(commit: File) -> list[Any]:
    """The actions in one commit of a Delta table's log."""
    with opened(commit) as stream:
        text = read_up_to(stream, _MAX_COMMIT_BYTES)
        if stream.read(1):
            raise ValueError("the commit is too long to hold")
    return [json.loads(line) for line in text.splitlines() if line.strip()]
