"""Which row of the given values belongs to each sample, by a key that both have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamshard.arguments import one_of
from streamshard.converting.arguments import ConvertArguments
from streamshard.curating.given import Given, no_such_key
from streamshard.curating.group_files import stored_blocks
from streamshard.curating.names import path_of
from streamshard.errors import InputError, SettingsError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Ints, Path, find, leaves, pick, type_at
from streamshard.format.schema import cast, describe, widen
from streamshard.source.stored_dataset import StoredDataset
from streamshard.writing.arguments import field_names

_ID = "_id"
_FILLER = "_filler"
_SOURCE = "_source"
_PARTIAL = 'pass missing="null" (--missing null)'
_LARGE = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}  # All keys together may pass 2 GiB.


@dataclass(frozen=True)
class Join:
    """The key's name in the dataset and in the values. If `partial`, samples may lack a row and rows a sample."""

    stored: str
    given: str
    partial: bool

    def by_position(self, dataset: Manifest) -> bool:
        """Whether the key is a sample's `_id`, and not a stored field."""
        return self.stored == _ID and not find(dataset.summary.type, _ID)


def join_of(on: object, missing: object) -> Join | None:
    """The join that the arguments `on` and `missing` ask for, or None if the rows are in stored order."""
    partial = one_of(missing, "missing", ("error", "null")) == "null"
    if on is None:
        if partial:
            raise SettingsError('missing="null" needs on= (--on), to tell which samples the rows belong to.')
        return None
    keys = field_names(on, "on")
    if len(keys) not in (1, 2):
        raise SettingsError(
            f"on takes one name, or the key's name in the dataset and then in the values, not {on!r:.80}."
        )
    return Join(keys[0], keys[-1], partial)


def marks_to_read(dataset: Manifest, join: Join | None) -> Sequence[str]:
    """The columns, such as `_filler`, that a Loader's batches may have left in the files and that affect matching."""
    if join is None:
        return [_ID]
    return [_FILLER, _SOURCE] if join.by_position(dataset) else []


def with_key(arguments: ConvertArguments, dataset: Manifest, join: Join) -> ConvertArguments:
    """The arguments for reading files, such that the key is kept, and "007" stays text if the stored key is text."""
    name = join.given
    keep = field_names(arguments.keep, "keep")
    if keep and "." not in name:
        keep.append(name)
    reading = arguments.reading
    if not join.by_position(dataset) and pa.types.is_string(_stored_key(dataset, join.stored)[1]):
        reading = replace(reading, types={name: pa.string(), **reading.types})
    return replace(arguments, keep=keep, reading=reading)


def key_fields(dataset: Manifest, rows: Given, join: Join | None) -> Path:
    """The top-level fields of the values that only say where a row belongs, and so are not added."""
    columns = [field.name for field in rows.type]
    if join is None:
        if _ID in columns:
            raise InputError(
                'The values have "_id", so their rows may not be in stored order. Batches need the key "_id", which '
                'cannot be added. Pass on="_id" (--on _id) to match the rows by it.',
                field=_ID,
            )
        return ()
    if not (path := find(rows.type, join.given)):
        raise no_such_key(join.given, columns)
    if join.by_position(dataset) and _SOURCE in columns:
        raise InputError(
            'The values have "_source", so their ids count in several datasets. Give each dataset only its own rows, '
            "without that column.",
            field=_SOURCE,
        )
    key = path[:1] if len(list(leaves(pa.nulls(0, rows.type[path[0]].type)))) == 1 else ()
    return (*key, _FILLER) if join.by_position(dataset) else key


def matching_rows(stored: StoredDataset, given: Given, join: Join) -> Ints:
    """The row for each sample, or `len(given)` for one that has none. No key may be there twice."""
    name = join.stored
    by_position = join.by_position(stored.manifest)
    ours, theirs = _positions(stored, given, join) if by_position else _keys(stored, given, join)
    # Filler has no key, and so matches no sample.
    filler = _filler(given, theirs) if by_position else np.zeros(len(theirs), bool)
    if filler.any():
        theirs = pc.if_else(filler, None, theirs)
    if not by_position:
        _check_distinct(
            name, ours, join.partial, "sample", "the dataset", "Join on a field that tells all samples apart."
        )
    _check_distinct(join.given, theirs, join.partial | filler, "row", "the values", "Give each key once.")
    rows = pc.index_in(ours, value_set=theirs, skip_nulls=True)
    matched = len(rows) - rows.null_count
    if join.partial and not matched:
        raise InputError(f'No row of the values has the "{name}" of any sample. Check the key.', field=name)
    if rows.null_count and not join.partial:
        first = pc.index(rows.is_null(), True).as_py()
        raise InputError(
            f"The values have no row for {rows.null_count:,} of the {len(ours):,} samples. The first is sample "
            f"{first}, with {_shown(name, ours, first)}. Give every sample a row, or {_PARTIAL}.",
            field=name,
        )
    if (unmatched := len(theirs) - int(filler.sum()) - matched) and not join.partial:
        first = int(np.argmin(np.asarray(pc.is_in(theirs, value_set=ours)) | filler))
        raise InputError(
            f"No sample has the key of {unmatched:,} of the {len(theirs):,} rows of values. The first is "
            f"row {first}, with {_shown(join.given, theirs, first)}. Leave those rows out, or {_PARTIAL}.",
            field=name,
        )
    return np.asarray(rows.cast(pa.int64()).fill_null(len(given)))


def _positions(stored: StoredDataset, given: Given, join: Join) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """The id of each sample, and of each row."""
    path = find(given.type, join.given) or ()
    if not pa.types.is_integer(kind := type_at(given.type, path)):
        raise InputError(
            f'The key "{join.given}" holds {describe(kind)}, but ids are integers. Give one row for each sample: '
            "join batches end to end, and flatten the ids of packed rows.",
            field=join.given,
        )
    theirs = pa.chunked_array([pick(chunk, path) for chunk in given.chunks], kind)
    try:
        return pa.chunked_array([np.arange(stored.manifest.samples)], pa.int64()), theirs.cast(pa.int64())
    except pa.ArrowInvalid:
        raise InputError(
            f'The key "{join.given}" has a number beyond any id. Check the key.', field=join.given
        ) from None


def _filler(given: Given, ids: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Which rows are a Loader's filler, by their id of -1 or by their mark."""
    filler = np.array(pc.equal(ids, -1).fill_null(False), bool)
    if path := find(given.type, _FILLER):
        kind = type_at(given.type, path)
        if not (pa.types.is_boolean(kind) or pa.types.is_integer(kind)):
            raise InputError(f'"{_FILLER}" holds {describe(kind)}. Give it as bools, or leave it out.', field=_FILLER)
        marks = pa.chunked_array([pick(chunk, path) for chunk in given.chunks], kind)
        filler |= np.asarray(marks.cast(pa.bool_()).fill_null(False), bool)
    return filler


def _keys(stored: StoredDataset, given: Given, join: Join) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """The key of each sample, and of each row, in one type."""
    name = join.stored
    path, stored_type = _stored_key(stored.manifest, name)
    given_path = find(given.type, join.given) or ()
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
    return ours, keys(pick(chunk, given_path) for chunk in given.chunks)


def _stored_key(dataset: Manifest, name: str) -> tuple[Path, pa.DataType]:
    """The path and the type of the dataset's field to join on."""
    path = path_of(name, dataset.summary.type, "join on")
    return path, type_at(dataset.summary.type, path)


def _common_type(name: str, stored: pa.DataType, given: pa.DataType) -> pa.DataType:
    """The type in which the dataset's keys and the given keys are compared. Refuses keys that have none."""
    for kind in (stored, given):
        if pa.types.is_nested(kind):
            raise InputError(f'The key "{name}" holds {describe(kind)}. Join on numbers, text or bytes.', field=name)
    try:
        return widen(stored, given)
    except InputError:
        found = f"holds {describe(stored)} in the dataset, but {describe(given)} in the values"
        raise InputError(f'The key "{name}" {found}. Give it the dataset\'s type.', field=name) from None


def _check_distinct(
    name: str, keys: pa.ChunkedArray, may_be_null: bool | NDArray[np.bool_], unit: str, side: str, advice: str
) -> None:
    """Refuses keys that repeat, or are null where they may not be. `unit`, `side` and `advice` word the error."""
    nulls = np.asarray(keys.is_null(), bool)
    if (lacking := nulls & np.logical_not(may_be_null)).any():
        place = f"{unit} {lacking.argmax()} of {side}"
        raise InputError(f'The key "{name}" is missing or null in {place}. {advice}', field=name)
    firsts = np.asarray(pc.index_in(keys, value_set=keys))
    if (repeats := (firsts != np.arange(len(keys))) & ~nulls).any():
        again = int(repeats.argmax())
        places = f"{unit}s {firsts[again]} and {again} of {side}"
        raise InputError(f"The key is repeated: {places} both have {_shown(name, keys, again)}. {advice}", field=name)


def _shown(name: str, keys: pa.ChunkedArray, row: int) -> str:
    """One row's key for a message, such as id='a7'."""
    return f"{name}={keys[row].as_py()!r:.100}"
