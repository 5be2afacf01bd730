"""Noticing objects with unlike keys. They are stored as one struct, so each reads back with the keys of all."""

from __future__ import annotations

import json
import shlex
import warnings
from collections import Counter
from collections.abc import Iterable

import pyarrow as pa

from streamshard.format.nested import Path, children_of, is_record, split_list, type_at
from streamshard.format.numbers import innermost

Fill = Counter[tuple[Path, str]]  # For each path, the count of its "objects" and of the "values" in them.

_WIDE = 8  # keys
_SPARSE = 1 / 3  # of a struct's keys have a value in the average object


def count(array: pa.Array, path: Path = (), with_top: bool = True) -> Fill:
    """How full the objects in an array are, at every depth."""
    fill = Fill()
    if not is_record(innermost(array.type)):
        return fill
    while pa.types.is_list(array.type):
        array = split_list(array)[1]
    children = children_of(array)
    if with_top:
        fill[path, "objects"] = len(array) - array.null_count
        fill[path, "values"] = sum(len(child) - child.null_count for child in children.values())
    for name, child in children.items():
        fill.update(count(child, (*path, name)))
    return fill


def warn(kind: pa.DataType, fills: Iterable[Fill]) -> None:
    """Gives one warning, about the widest struct of a dataset's type that its objects leave mostly empty."""
    total = Fill()
    for fill in fills:
        total.update(fill)
    sparse = {}
    for path in (path for path, what in total if what == "objects" and total[path, "values"]):
        keys = innermost(type_at(kind, path)).num_fields
        usual = total[path, "values"] / total[path, "objects"]
        if keys >= _WIDE and usual <= keys * _SPARSE:
            sparse[path] = keys, usual
    if not sparse:
        return
    path = max(sparse, key=sparse.__getitem__)
    keys, usual = sparse[path]
    name = ".".join(path)
    if path:
        what = f"The objects in {json.dumps(name, ensure_ascii=False)}"
        advice = f"To store each as it is, as JSON text, pass --type {shlex.quote(f'{name}=json')}."
    else:
        what = "The samples"
        advice = "Choose fields with --keep, or gather them in one with a sample_transform and pass --type FIELD=json."
    warnings.warn(
        f"{what} have unlike keys: {keys:,} in all, and about {max(round(usual), 1):,} in each. They are stored as one "
        f"wide struct, so each reads back with every key, and None for those that it lacked. {advice}",
        stacklevel=1,
    )
