"""Which row of the given values belongs to each sample, by a key that both have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamshard.curating.given import Given, no_such_key
from streamshard.curating.group_files import stored_blocks
from streamshard.curating.names import path_of
from streamshard.errors import InputError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Path, find, leaves, pick, type_at
from streamshard.format.schema import cast, describe, widen
from streamshard.inputs import declared
from streamshard.source.stored_dataset import StoredDataset
from streamshard.writing.arguments import field_names, several

_LARGE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}  # All keys together may pass 2 GiB.


def reading_key(dataset: Manifest, name: str, reading: Mapping[str, Any]) -> dict[str, Any]:
    """The options for reading files, such that the key is kept, and "007" stays text if the stored key is text."""
    options = dict(reading)
    types = reading.get("type") or ()
    if keep := field_names(reading.get("keep"), "keep"):
        options["keep"] = keep if "." in name else [*keep, name]
    if pa.types.is_string(_stored_key(dataset, name)[1]) and name not in declared.parse(types):
        options["type"] = (
            {**types, name: "string"} if isinstance(types, Mapping) else [*several(types), f"{name}=string"]
        )
    return options


def key_fields(rows: Given, name: str) -> Path:
    """The top-level field of the values that holds nothing but the key, and so is not added."""
    if not (path := find(rows.type, name)):
        raise no_such_key(name, [field.name for field in rows.type])
    return path[:1] if len(list(leaves(pa.nulls(0, rows.type[path[0]].type)))) == 1 else ()


def matching_rows(stored: StoredDataset, given: Given, name: str) -> NDArray[Any]:
    """The row for each sample. Every sample must have exactly one row, and every row exactly one sample."""
    path, stored_type = _stored_key(stored.manifest, name)
    given_path = find(given.type, name) or ()
    kind = _common_type(name, stored_type, type_at(given.type, given_path))
    large = _LARGE.get(kind, kind)

    def keys(arrays: Iterable[pa.Array]) -> pa.ChunkedArray:
        return pa.chunked_array([cast(array, kind, (name,)).cast(large) for array in arrays], large)

    if name in stored.manifest.index_fields:
        ours = keys(stored.column_in_chunks(name))
    else:
        # A copy, since a slice would keep the whole block in memory.
        blocks = (rows for shard in range(len(stored.manifest.shards)) for rows in stored_blocks(stored, shard, [name]))
        ours = keys(pa.concat_arrays([pick(rows, path)]) for rows in blocks)
    theirs = keys(pick(chunk, given_path) for chunk in given.chunks)
    _check_distinct(name, ours, "sample", "the dataset", "Join on a field that tells all samples apart.")
    _check_distinct(name, theirs, "row", "the values", "Give each key once.")
    rows = pc.index_in(ours, value_set=theirs)
    if rows.null_count:
        first = pc.index(rows.is_null(), True).as_py()
        raise InputError(
            f"The values have no row for {rows.null_count:,} of the {len(ours):,} samples. The first is sample "
            f"{first}, with {_shown(name, ours, first)}. Give every sample a row; its values may be null.",
            field=name,
        )
    if len(theirs) > len(ours):
        first = pc.index(pc.is_in(theirs, value_set=ours), False).as_py()
        raise InputError(
            f"No sample has the key of {len(theirs) - len(ours):,} of the {len(theirs):,} rows of values. The first is "
            f"row {first}, with {_shown(name, theirs, first)}. Leave those rows out.",
            field=name,
        )
    return np.asarray(rows)


def _stored_key(dataset: Manifest, name: str) -> tuple[Path, pa.DataType]:
    path = path_of(name, dataset.summary.type, "join on")
    return path, type_at(dataset.summary.type, path)


def _common_type(name: str, stored: pa.DataType, given: pa.DataType) -> pa.DataType:
    for kind in (stored, given):
        if pa.types.is_nested(kind):
            raise InputError(f'The key "{name}" holds {describe(kind)}. Join on numbers, text or bytes.', field=name)
    try:
        return widen(stored, given)
    except InputError:
        found = f"holds {describe(stored)} in the dataset, but {describe(given)} in the values"
        raise InputError(f'The key "{name}" {found}. Give it the dataset\'s type.', field=name) from None


def _check_distinct(name: str, keys: pa.ChunkedArray, unit: str, side: str, advice: str) -> None:
    if keys.null_count:
        first = pc.index(keys.is_null(), True).as_py()
        raise InputError(f'The key "{name}" is missing or null in {unit} {first} of {side}. {advice}', field=name)
    firsts = np.asarray(pc.index_in(keys, value_set=keys))
    if (repeats := firsts != np.arange(len(keys))).any():
        again = int(repeats.argmax())
        places = f"{unit}s {firsts[again]} and {again} of {side}"
        raise InputError(f"The key is repeated: {places} both have {_shown(name, keys, again)}. {advice}", field=name)


def _shown(name: str, keys: pa.ChunkedArray, row: int) -> str:
    return f"{name}={keys[row].as_py()!r:.100}"
