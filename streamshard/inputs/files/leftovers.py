"""What tools and people leave in a folder beside its data."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence

from streamshard.errors import InputError

_NAMES_SHOWN = 3  # In a warning.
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
_COPY = re.compile(r"\.\w+\.(bak|orig|swp|tmp)$")
_UNFINISHED = re.compile(r"(.*\.\w+)\.(part|partial|crdownload|download|aria2|incomplete|inprogress)", re.DOTALL)
# What lies beside arrays, tokens or media without being one: notes, code, tables, archives and Megatron's caches.
_ASIDE = re.compile(
    r"""
      \.(txt|md|rst|pdf|html?|log|lock|cff|bib|cfg|ini|toml|ya?ml|xml|jsonl?|csv|tsv|parquet|xlsx?|lst|list|names)
        (\.(gz|bz2|xz|zst))?$
    | \.(py|ipynb|sh|m|pkl|cache|model|vocab|md5|sha\d*|zip|tar|tgz|tar\.\w+|dsc)$
    | _(doc|document|sample|shuffle)_(idx|index)\.npy$
    | (^|/)(readme|licen[cs]e|copying|notice|citation|authors|changelog|makefile|(md5|sha\d*)sums)[^/]*$
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TABLE = re.compile(
    r"\.(parquet|pq|parq|arrow|feather|ipc|csv|tsv|jsonl?|ndjson)(\.\w+)?$|(^|/)part-[^/]*\d[^/.]*(\.txt)?$"
)
# Less partitions such as _year=2024/, classes such as _silence_/, and text files that a person may have named.
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*((?<!_)/|\.(parquet|pq|parq|arrow|feather|ipc)$)|(^|/)_[^/=.]*$")


def is_leftover(name: str) -> bool:
    """Whether a name is known to be no data. That of a folder ends in a slash."""
    return bool(_LEFTOVER.fullmatch(name))


def doubtful(folder: str, paths: Collection[str]) -> set[str]:
    """The paths below a folder that are copies or a tool's own. A warning names them, and a gap is refused."""
    found = set(filter(_COPY.search, paths))
    for download in filter(None, map(_UNFINISHED.fullmatch, paths)):
        # aria2 writes into the final name, and removes its own file at the end.
        if download[1] not in paths or download[2] == "aria2":
            reason = f"{download[0]} shows an unfinished download. Finish or remove it, or give the others as a glob."
            raise InputError(reason, file=folder)
        found.add(download[0])
    underscored = set(filter(_UNDERSCORED.search, paths))
    # Spark and pyarrow pass over such names among tables. Among other files they are classes.
    if underscored and all(_TABLE.search(path) for path in paths if path not in found and path not in underscored):
        found |= underscored
    if len(found) in (0, len(paths)):
        return set()
    names = ", ".join(sorted(found)[:_NAMES_SHOWN])
    if len(found) > _NAMES_SHOWN:
        names += f" and {len(found) - _NAMES_SHOWN:,} more"
    warnings.warn(
        f"Left out of {folder}, as backups, unfinished files or a tool's own: {names}. "
        "To convert them, name them or give a glob.",
        stacklevel=2,
    )
    return found


def leave_out(strays: Sequence[str], what: str, advice: str, meant: bool = False) -> None:
    """Names the files that a format passes over since they are not `what` it reads.

    One that may hold samples is refused with the `advice`, unless the user has `meant` to leave out all such files.
    """
    unknown = [] if meant else [name for name in strays if not _ASIDE.search(name.partition("?")[0])]
    if unknown:
        raise InputError(
            f"it may hold samples, but lies among {what} and is not named as one. {advice}", file=unknown[0]
        )
    names = ", ".join(strays[:_NAMES_SHOWN])
    if len(strays) > _NAMES_SHOWN:
        names += ", ..."
    warnings.warn(f"Left out {len(strays):,} of the files, which are not {what}: {names}.", stacklevel=3)
