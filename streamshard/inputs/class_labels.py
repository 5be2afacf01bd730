"""Hugging Face's `ClassLabel`: the names of a file's values of "label", and one numbering for all files."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs.interface import Contents, Slice
from streamshard.inputs.options import Options

_LABEL = "label"


@dataclass(frozen=True)
class Labels:
    """A slice's detail: its classes in the file's own order, and the number of each in the dataset if that differs."""

    names: tuple[str, ...]
    numbers: tuple[int, ...] | None = None


def of_features(features: Any) -> Labels | None:
    """The class names of "label" in a Hugging Face dataset's features, or None if it is no ClassLabel."""
    try:
        label = features[_LABEL]
        named = label["_type"] == "ClassLabel" and isinstance(label["names"], list) and label["names"]
    except (TypeError, KeyError):
        return None
    return Labels(tuple(map(str, named))) if named else None


def of_schema(schema: pa.Schema) -> Labels | None:
    """The class names in a schema's metadata. They are stale, and ignored, unless "label" still holds integers."""
    position = schema.get_field_index(_LABEL)
    if position < 0 or not pa.types.is_integer(schema[position].type):
        return None
    return _of_metadata((schema.metadata or {}).get(b"huggingface", b""))


@functools.lru_cache(maxsize=1)  # A thousand files then share one list of names.
def _of_metadata(note: bytes) -> Labels | None:
    """The class names in the JSON that Hugging Face puts in a schema's metadata, or None."""
    try:
        return of_features(json.loads(note)["info"]["features"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def numbered(slices: Sequence[Slice], options: Options) -> Contents:
    """Numbers the classes of all slices alike. Known ones keep their numbers, and new ones follow as they are met."""
    classes, settled = options.classes, dict[Labels, Labels]()
    for slice in slices:
        if not isinstance(own := slice.detail, Labels) or own in settled:
            continue
        classes = classes or own.names
        known = set(classes)
        new = [name for name in dict.fromkeys(own.names) if name not in known]
        if new and not options.more_classes:
            reason = f'its class "{new[0]}" is not among those of --classes-from. Leave that option out, or the class.'
            raise InputError(reason, file=slice.file.name, field=_LABEL)
        classes = (*classes, *new)
        numbers = {name: number for number, name in enumerate(classes)}
        same = classes[: len(own.names)] == own.names
        settled[own] = own if same else Labels(own.names, tuple(numbers[name] for name in own.names))
    slices = [
        replace(slice, detail=settled[slice.detail]) if isinstance(slice.detail, Labels) else slice for slice in slices
    ]
    return Contents(slices, classes if settled else ())


def renumbered(table: pa.Table, labels: Labels | None) -> pa.Table:
    """The table with "label" changed from its file's numbering of the classes to the dataset's."""
    position = table.schema.get_field_index(_LABEL)
    if not labels or not labels.numbers or position < 0 or not pa.types.is_integer(table.schema[position].type):
        return table
    own = table.column(position).cast(pa.int64())
    places = pc.index_in(own, pa.array(range(len(labels.numbers))))
    # -1, for a sample without a label, stays.
    return table.set_column(position, _LABEL, pc.coalesce(pa.array(labels.numbers).take(places), own))
