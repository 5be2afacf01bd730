"""Reading for a `sample_transform`, which gets every field as Python values and decides what is stored."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.schema import canonical
from streamshard.format.values import JsonObject, to_values
from streamshard.inputs import bad_records, declared
from streamshard.inputs.declared import Types
from streamshard.inputs.interface import Chunk, Part, Read, Request
from streamshard.inputs.mds.index import MdsShard
from streamshard.inputs.unreadable import PartlyRead, Unreadable

_MOST_FAULTS = 16  # in one part. Each costs another reading.


def read(reader: Read, part: Part, request: Request, stored: Request) -> Iterator[Chunk]:
    """A part's chunks. After a fault, the part is read again without the field at fault, which becomes `unread`.

    A fault that names no field is blamed on those that `stored` leaves out.
    """
    columns = part.detail.columns if isinstance(part.detail, MdsShard) else ()
    types = request.options.types
    # MDS hands over a column of JSON as it was written if that is declared as text.
    texts = [one.name for one in columns if one.encoding == "json" and types.get(one.name) != pa.string()]
    request = replace(request, options=replace(request.options, types={**types, **dict.fromkeys(texts, pa.string())}))
    faults: list[InputError] = []
    given = place = 0
    outer = request

    def reject(error: InputError, record: object) -> None:
        if place >= given:
            outer.reject(error, record)

    request = replace(request, reject=reject, skipping=lambda: place < given or outer.skipping())
    while True:
        place = 0
        try:
            for chunk in reader(part, request):
                if place == given:
                    given += 1
                    own = {fault.field: fault for fault in faults}
                    unread = {name: own.get(name, faults[-1]) for name in chunk.fields if not request.wants(name)}
                    yield replace(chunk, unread=unread, json_columns=texts)
                place += 1
            return
        except InputError as error:
            faults.append(error)
            if error.field is not None and request.wants(error.field) and len(faults) <= _MOST_FAULTS:
                fewer = replace(request, drop=request.drop | {error.field})
            else:
                fewer = replace(request, keep=stored.keep, drop=request.drop | stored.drop)
            if fewer == request or not part.file.url:
                # An error about the whole file may come only of leaving fields out.
                error = error if error.line else faults[0]
                raise error from error.__cause__
            request = fewer


def of_chunk(chunk: Chunk, start: int, stop: int, types: Types) -> list[Any]:
    """Rows `start` to `stop` of a chunk as Python values. Those from a file have their declared types."""
    some = chunk.table[start : min(stop, len(chunk.table))]
    if isinstance(some, list):
        return [declared.for_transform(JsonObject(one), types) for one in some] if chunk.objects else some
    inside = {name: kind for name, kind in types.items() if name.split(".")[0] in chunk.json_columns}
    samples = _of_table(some, {name: kind for name, kind in types.items() if name not in inside})
    for name in set(chunk.json_columns) - set(chunk.unread):
        for sample in samples:
            sample[name] = _loaded(sample[name], name)
    samples = [declared.for_transform(sample, inside) for sample in samples]
    unread = {name: Unreadable(fault) for name, fault in chunk.unread.items()}
    return [PartlyRead(sample | unread) for sample in samples] if unread else samples


def _of_table(table: pa.Table, types: Types) -> list[Any]:
    samples: list[dict[str, Any]] = [{} for _ in range(len(table))]
    names = table.column_names
    for name in names:
        own = {field: kind for field, kind in types.items() if field == name or field not in names}
        for sample, value in zip(samples, _of_column(table.select([name]), own), strict=True):
            sample[name] = value
    return list(declared.settled(samples, types))


def _of_column(table: pa.Table, types: Types) -> list[Any]:
    (name,), values = table.column_names, list[Any]()

    def attempt(start: int, stop: int) -> None:
        column = declared.on_table(table[start:stop], types).column(0).combine_chunks()
        values.extend(to_values(canonical(column, (name,), 1)))

    bad_records.sift(len(table), attempt, lambda row, fault: values.append(Unreadable(fault)))
    return values


def _loaded(text: str | None, field: str) -> Any:
    try:
        return None if text is None else json.loads(text, object_pairs_hook=JsonObject)
    except (ValueError, RecursionError) as error:
        reason = f'"{field}" cannot be read as json ({error!s:.200}). Fix the sample, or pass --on-error skip.'
        return Unreadable(InputError(reason, field=field))
