"""Measuring the media of a stored dataset, when a field such as `width` is to be indexed and is not there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, StreamshardError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import children_of, has_items, is_record, item_type
from streamshard.format.values import from_samples
from streamshard.writing.media_fields import MEDIA_FIELDS, with_measured
from streamshard.writing.shards import as_rows

_ADVICE = "Convert the dataset again with --index and --on-error skip."


class Unmeasurable(StreamshardError):
    """A sample has no file that gives the field."""


def fields_with_files(dataset: Manifest) -> list[str]:
    """The top-level fields that hold bytes."""
    return [field.name for field in dataset.summary.type if _has_bytes(field.type)]


def unstored_fields(dataset: Manifest, names: Sequence[str]) -> list[str]:
    """Those of these fields that the dataset lacks, and that its files may give."""
    if not fields_with_files(dataset):
        return []
    return [name for name in names if name in MEDIA_FIELDS and name not in dataset.summary.schema.names]


def measure(names: Sequence[str], sample: dict[str, Any]) -> dict[str, Any]:
    """These fields, such as `width`, read from the headers of a sample's media files."""
    (rows,) = as_rows(from_samples([sample]))
    try:
        fields = children_of(with_measured(rows, names, _ADVICE))
    except InputError as error:
        raise Unmeasurable(error.reason) from None
    if missing := [name for name in names if name not in fields]:
        raise Unmeasurable(f'it has no file on which "{missing[0]}" can be measured.')
    return {name: fields[name][0].as_py() for name in names}


def _has_bytes(kind: pa.DataType) -> bool:
    """Whether this type is bytes, or has bytes at any depth."""
    if has_items(kind):
        return _has_bytes(item_type(kind))
    if is_record(kind):
        return any(_has_bytes(field.type) for field in kind)
    return bool(pa.types.is_binary(kind))
