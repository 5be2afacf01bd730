"""Noticing that a folder holds the splits of a dataset, such as train and test, which must not become one."""

from __future__ import annotations

import re
from collections.abc import Collection

from streamshard.errors import InputError
from streamshard.inputs.interface import Listing

_SPLIT = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation|set)?(?![a-z])")
# As in train.csv, valid/0.parquet, wiki.test.txt and data/train-00000-of-00002.parquet, but not test_tubes.csv.
_OF_FILE = re.compile(rf"(?<!=){_SPLIT.pattern}(?=[-_]?\d|[./]|$)")


def check_files(name: str, listing: Listing) -> None:
    """Refuses a folder whose files are all named for splits, of which one is for training. A pattern is a choice."""
    if re.search(r"[*?\[{]", name):
        return
    examples: dict[str, str] = {}
    for path in listing:
        found = _OF_FILE.search(path.lower())
        if not found:
            return
        examples.setdefault(found[1], path)
    if "train" in examples and len(examples) > 1:
        reason = (
            f"it holds several splits ({', '.join(examples.values())}), and a model would train on all. Convert one "
            "at a time, by its name or a glob. To join them, give the glob 'folder/**'."
        )
        raise InputError(reason, file=next(iter(listing.values())).name.removesuffix(next(iter(listing))))


def above_classes(paths: Collection[str]) -> str | None:
    """A top subfolder that is no class, if those are splits or one wrapper around the classes."""
    below: dict[str, set[str]] = {}
    for folder in {path.rpartition("/")[0] for path in paths} - {""}:
        top, *deeper = folder.split("/")
        below.setdefault(top, set()).update(deeper[:1])
    splits = {top: found[1] for top in below if (found := _SPLIT.search(top.lower()))}
    # One such word proves nothing: a train is also a class of vehicle.
    several = len(set(splits.values())) > 1
    are_splits = several and (2 * len(splits) > len(below) or bool(set.intersection(*map(below.__getitem__, splits))))
    is_wrapper = len(below) == 1 and len(next(iter(below.values()))) > (0 if splits else 1)
    if are_splits or is_wrapper:
        return min(splits or below, key=lambda top: (splits.get(top) != "train", top))
    return None
