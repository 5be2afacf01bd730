"""What tools and people leave in a folder beside its data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence

# A folder's name ends in a slash.
_LEFTOVER = re.compile(
    r"""
      \..*                                                    # hidden: checksums, rsync's and Hive's work in progress
    | _temporary/ | __magic.*/ | _logs/ | _SUCCESS(\.\w+)?    # Hadoop
    | .*_\$folder\$ | .*\._COPYING_
    | _spark_metadata/ | _(common_)?metadata                  # Spark
    | _(started|committed)_(vacuum)?\d+
    | _(task_)?tmp\..* | _impala_insert_staging/              # Hive and Impala
    | _delta_log/ | _change_data/ | _symlink_format_manifest/ # Delta Lake
    | .*~ | \#.*\# | ~\$.* | __pycache__/                     # editors, Office and Python
    | __MACOSX/ | Icon\r                                      # macOS
    | (eh)?[Tt]humbs\.db | [Dd]esktop\.ini                    # Windows
    | .*:Zone\.Identifier | \$RECYCLE\.BIN/ | System\ Volume\ Information/
    | lost\+found/ | @eaDir/ | \#recycle/ | \#snapshot/       # disks and file servers
    | (README|LICEN[CS]E)(\.(md|txt|rst))?
    """,
    re.VERBOSE | re.DOTALL,
)
_COPY = re.compile(r"\.\w+\.(bak|orig|swp|tmp|part|partial|crdownload|download|aria2|incomplete|inprogress)$")
_TABLE = re.compile(
    r"\.(parquet|pq|parq|arrow|feather|ipc|csv|tsv|jsonl?|ndjson)(\.\w+)?$|(^|/)part-[^/]*\d[^/.]*(\.txt)?$"
)
# Less partitions such as _year=2024/, classes such as _silence_/, and text files that a person may have named.
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*((?<!_)/|\.(parquet|pq|parq|arrow|feather|ipc)$)|(^|/)_[^/=.]*$")


def is_leftover(name: str) -> bool:
    """Whether a name is known to be no data. That of a folder ends in a slash."""
    return bool(_LEFTOVER.fullmatch(name))


def doubtful(folder: str, paths: Collection[str]) -> set[str]:
    """The paths below a folder that are probably no data. A warning names them, since that is a guess."""
    found = set(filter(_COPY.search, paths))
    underscored = set(filter(_UNDERSCORED.search, paths))
    # Spark and pyarrow pass over such names among tables. Among other files they are classes.
    if underscored and all(_TABLE.search(path) for path in paths if path not in found and path not in underscored):
        found |= underscored
    if len(found) in (0, len(paths)):
        return set()
    warnings.warn(
        f"Left out of {folder}, as backups, unfinished files or a tool's own: {', '.join(sorted(found)[:3])}"
        f"{f' and {len(found) - 3:,} more' * (len(found) > 3)}. To convert them, name them or give a glob.",
        stacklevel=2,
    )
    return found


def warn_about_strays(strays: Sequence[str], files: int, what: str, advice: str = "") -> None:
    """Warns that a format passes over these of so many files, since they are not `what` it reads."""
    names = ", ".join(strays[:3]) + ", ..." * (len(strays) > 3)
    message = f"Left out {len(strays):,} of {files:,} files that are not {what}: {names}. {advice}"
    warnings.warn(message.rstrip(), stacklevel=3)


def check_delta_log(folder: str, log: Collection[str]) -> None:
    """Warns if a Delta table has changed since it was written, since only its log tells old files from current ones."""
    if any(re.fullmatch(r"0*[1-9]\d*\.json", name) for name in log):
        warnings.warn(
            f"{folder} holds a Delta table with several versions, and all its files are read. If rows were ever "
            "changed or deleted, the old ones come back: write the current version to a new folder, and convert that.",
            stacklevel=2,
        )
