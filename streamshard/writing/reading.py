"""Driving a format's reader, and turning its chunks into the Python values that a `sample_transform` is given."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.schema import canonical
from streamshard.format.summary import Summary
from streamshard.format.values import JsonObject, to_values
from streamshard.inputs import bad_records, declared
from streamshard.inputs.declared import Types
from streamshard.inputs.interface import BadRow, Chunk, Item, Read, Slice, after_chunks, decode
from streamshard.inputs.mds.index import MdsShard
from streamshard.inputs.options import FieldChoice, Options
from streamshard.inputs.unreadable import PartlyRead, Unreadable

_MOST_FAULTS = 16  # in one slice. Each costs another reading.


class Sink(Protocol):
    """Where the samples and the bad rows of an input go."""

    @property
    def wants_rows(self) -> bool:
        """False while the rows that come next are stored already, or are another worker's to store."""

    @property
    def types(self) -> Summary:
        """The types of the samples so far."""

    def store(self, chunk: Chunk, table: pa.Table, spelling: int) -> None:
        """Takes samples made from a chunk, of which `spelling` spell a special token, or raises `InputError`."""

    def reject(self, bad_row: BadRow) -> None:
        """Raises the row's error, or else the row is left out."""


@dataclass(frozen=True)
class ReadChunk(Chunk):
    """A chunk, with what a transform needs to know about its reading."""

    unread: Mapping[str, InputError] = field(default_factory=dict)  # fields that the table lacks because of a fault
    json_columns: Sequence[str] = ()  # those that hold JSON text, which a transform gets as values


def read_tables(read: Read, slice: Slice, options: Options, sink: Sink) -> Iterator[ReadChunk | None]:
    """A slice's chunks, with None for each that the sink does not want. Bad rows go to the sink."""
    for item in read(slice, options):
        if isinstance(item, BadRow):
            sink.reject(item)
        else:
            yield _decoded(item, sink.types, sink) if sink.wants_rows else None


def read_values(
    read: Read, slice: Slice, needed: Options, optional: frozenset[str], sink: Sink
) -> Iterator[ReadChunk | None]:
    """As `read_tables`, but with every field, since a transform may look at any.

    After a fault the slice is read again without the field at fault, which becomes `unread`. A fault that names no
    field is blamed on those that are not `needed`.
    """
    json_columns = _json_columns(slice, needed.types)
    options = replace(
        needed,
        types={**needed.types, **dict.fromkeys(json_columns, pa.string())},
        fields=FieldChoice(texts=needed.fields.texts, optional=optional),
        as_values=True,
    )
    faults: list[InputError] = []
    given = 0
    while True:
        try:
            for item in after_chunks(read(slice, options), given):
                if isinstance(item, BadRow):
                    sink.reject(item)
                    continue
                chunk = None
                if sink.wants_rows:
                    # The stored types say nothing about those of a transform's input.
                    chunk = _decoded(item, Summary(), sink)
                    chunk = replace(chunk, unread=_unread(chunk, options, faults), json_columns=json_columns)
                given += 1
                yield chunk
            return
        except InputError as error:
            faults.append(error)
            if error.field is not None and options.wants(error.field) and len(faults) <= _MOST_FAULTS:
                fewer = options.with_fields(drop=options.fields.drop | {error.field})
            else:
                fewer = options.with_fields(keep=needed.fields.keep, drop=options.fields.drop | needed.fields.drop)
            if fewer == options or not slice.file.url:
                # An error about the whole file may come only of leaving fields out.
                error = error if error.line else faults[0]
                raise error from error.__cause__
            options = fewer


def _decoded(item: Item, types: Summary, sink: Sink) -> ReadChunk:
    """The chunk that a reader's item holds, parsed now if it is lazy. Its bad rows go to the sink."""
    for decoded in decode(item, types):
        if isinstance(decoded, Chunk):
            return ReadChunk(**vars(decoded))
        sink.reject(decoded)
    raise AssertionError("A lazy chunk must end by yielding its chunk.")


def _json_columns(slice: Slice, types: Types) -> list[str]:
    """The JSON columns of an MDS shard. Read as text, they reach a transform as they were written."""
    columns = slice.detail.columns if isinstance(slice.detail, MdsShard) else ()
    return [one.name for one in columns if one.encoding == "json" and types.get(one.name) != pa.string()]


def _unread(chunk: Chunk, options: Options, faults: Sequence[InputError]) -> dict[str, InputError]:
    """The fault to blame for each field that could not be read, and so is left out."""
    by_field = {fault.field: fault for fault in faults}
    return {name: by_field.get(name, faults[-1]) for name in chunk.fields if not options.wants(name)}


def values_of(chunk: ReadChunk, start: int, stop: int, types: Types) -> list[Any]:
    """Rows `start` to `stop` of a chunk as Python values. Those from a file have their declared types."""
    some = chunk.table[start : min(stop, len(chunk.table))]
    if isinstance(some, list):
        return [declared.on_json_sample(JsonObject(one), types) for one in some] if chunk.objects else some
    inside = {name: kind for name, kind in types.items() if name.split(".")[0] in chunk.json_columns}
    samples = _of_table(some, {name: kind for name, kind in types.items() if name not in inside})
    for name in set(chunk.json_columns) - set(chunk.unread):
        for sample in samples:
            sample[name] = _loaded(sample[name], name)
    samples = [declared.on_json_sample(sample, inside) for sample in samples]
    unread = {name: Unreadable(fault) for name, fault in chunk.unread.items()}
    return [PartlyRead(sample | unread) for sample in samples] if unread else samples


def _of_table(table: pa.Table, types: Types) -> list[Any]:
    """A table's rows as dicts of Python values, with the declared types."""
    samples: list[dict[str, Any]] = [{} for _ in range(len(table))]
    names = table.column_names
    for name in names:
        own = {field: kind for field, kind in types.items() if field == name or field not in names}
        for sample, value in zip(samples, _of_column(table.select([name]), own), strict=True):
            sample[name] = value
    return list(declared.settled(samples, types))


def _of_column(table: pa.Table, types: Types) -> list[Any]:
    """A one-column table's values in Python, with an `Unreadable` for each that does not fit its type."""
    (name,) = table.column_names
    values: list[Any] = []

    def attempt(start: int, stop: int) -> None:
        column = declared.on_table(table[start:stop], types).column(0).combine_chunks()
        values.extend(to_values(canonical(column, (name,), 1)))

    for _, fault in bad_records.sift(len(table), attempt):
        values.append(Unreadable(fault))
    return values


def _loaded(text: str | None, field: str) -> Any:
    """A JSON field's parsed value, or an `Unreadable` if its text is not JSON."""
    try:
        return None if text is None else json.loads(text, object_pairs_hook=JsonObject)
    except (ValueError, RecursionError) as error:
        reason = f'"{field}" cannot be read as json ({error!s:.200}). Fix the sample, or pass --on-error skip.'
        return Unreadable(InputError(reason, field=field))
