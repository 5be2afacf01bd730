"""Protobuf messages as Arrow columns, with the types of their schema."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor as Field

from streamshard.errors import InputError
from streamshard.format.nested import Ints, Path, join_list, join_struct
from streamshard.format.schema import MAX_DEPTH, field_error, too_deep
from streamshard.inputs.protobuf import wire
from streamshard.inputs.protobuf.schema import fields_of, is_recursive, is_repeated
from streamshard.inputs.protobuf.wire import FIXED32, FIXED64, GROUP, NONE, SIZED, VARINT, Spans

MAX_COLUMNS = 10_000

_NUMBERS: dict[int, tuple[int, Any]] = {
    Field.TYPE_DOUBLE: (FIXED64, np.float64),
    Field.TYPE_FLOAT: (FIXED32, np.float32),
    Field.TYPE_FIXED64: (FIXED64, np.uint64),
    Field.TYPE_FIXED32: (FIXED32, np.uint32),
    Field.TYPE_SFIXED64: (FIXED64, np.int64),
    Field.TYPE_SFIXED32: (FIXED32, np.int32),
    Field.TYPE_INT64: (VARINT, np.int64),
    Field.TYPE_INT32: (VARINT, np.int32),
    Field.TYPE_UINT64: (VARINT, np.uint64),
    Field.TYPE_UINT32: (VARINT, np.uint32),
    Field.TYPE_SINT64: (VARINT, np.int64),
    Field.TYPE_SINT32: (VARINT, np.int32),
    Field.TYPE_ENUM: (VARINT, np.int32),
    Field.TYPE_BOOL: (VARINT, np.bool_),
}
_HELD = {
    VARINT: "an integer",
    FIXED64: "a 64-bit number",
    SIZED: "text, bytes, a list or a message",
    GROUP: "a group",
    FIXED32: "a 32-bit number",
}


class TooWide(Exception):
    """More columns than can be stored. No single record is at fault."""


@functools.cache
def wire_types(field: Any) -> tuple[int, ...]:
    """The two wire types that a field's values may have: the usual one, and that of a packed list."""
    if field.type in _NUMBERS:
        return _NUMBERS[field.type][0], SIZED if is_repeated(field) else _NUMBERS[field.type][0]
    return (GROUP, GROUP) if field.type == Field.TYPE_GROUP else (SIZED, SIZED)


def mismatch(field: Any, found: int, path: Path) -> InputError:
    """The error for a value whose wire type is not the one that the schema gives its field."""
    problem = (
        f"(field {field.number} of {field.containing_type.name}) holds {_HELD[found]}, but the schema has "
        f"{_HELD[wire_types(field)[0]]} there."
    )
    return field_error(path, problem)


def to_rows(messages: Sequence[bytes], kind: Any, wants: Callable[[str], bool]) -> pa.Array:
    """A struct for each message, with the wanted fields."""
    data, spans = wire.joined(messages)
    return join_struct(_MessageDecoder(data).columns(spans, len(messages), kind, (), 1, wants), len(messages))


class _MessageDecoder:
    def __init__(self, data: bytes) -> None:
        self.data, self.made = data, 0

    def columns(
        self, messages: Spans, rows: int, kind: Any, path: Path, depth: int, wants: Callable[[str], bool] = bool
    ) -> dict[str, pa.Array]:
        """Decodes messages of type `kind` into a column for each wanted field."""
        found = wire.scan(self.data, messages) if len(messages) else {}
        for oneof in kind.oneofs:
            found.update(wire.one_of({one.number: found[one.number] for one in oneof.fields if one.number in found}))
        in_map = kind.GetOptions().map_entry
        return {
            name: self._column(found.get(field.number, NONE), rows, field, (*path, name), depth, in_map)
            for name, field in fields_of(kind).items()
            if wants(name)
        }

    def _column(self, spans: Spans, rows: int, field: Any, path: Path, depth: int, in_map: bool) -> pa.Array:
        """Decodes one field's values, at these spans, into a column of `rows` rows."""
        self.made += 1
        if self.made > MAX_COLUMNS:
            raise TooWide(path[0])
        repeated = is_repeated(field)
        if depth + repeated > MAX_DEPTH:
            raise too_deep(path)
        usual, packed = wire_types(field)
        if (wrong := (spans.wire != usual) & (spans.wire != packed)).any():
            raise mismatch(field, int(spans.wire[wrong][0]), path)
        if field.message_type is None:
            if repeated:
                counts, values = self._values(spans, field, path)
                return join_list(wire.totals(spans, rows, counts), values)
            spans = spans[spans.is_last()]
            values = wire.spread(self._values(spans, field, path)[1], spans.row, rows)
            filled = values.null_count and (in_map or not field.has_presence)
            return values.fill_null(pa.scalar(field.default_value, values.type)) if filled else values
        if repeated:
            return self._list(spans, rows, field.message_type, path, depth + 1)
        if in_map:
            return self._structs(spans, rows, field.message_type, path, depth)
        places, row = np.unique(spans.row, return_inverse=True)
        return wire.spread(self._structs(spans.under(row), len(places), field.message_type, path, depth), places, rows)

    def _structs(self, spans: Spans, rows: int, kind: Any, path: Path, depth: int) -> pa.Array:
        """Decodes messages of type `kind` into a struct array."""
        # A type that contains itself ends where the data does. Null widens to whatever other chunks hold there.
        if not rows and is_recursive(kind):
            return pa.nulls(0)
        return join_struct(self.columns(spans, rows, kind, path, depth + 1), rows)

    def _list(self, spans: Spans, rows: int, kind: Any, path: Path, depth: int) -> pa.Array:
        """Decodes a repeated field of messages into a column of lists, or of maps if they are a map's entries."""
        if not kind.GetOptions().map_entry:
            return join_list(wire.totals(spans, rows), self._structs(spans.apart(), len(spans), kind, path, depth))
        entries = join_struct(self.columns(spans.apart(), len(spans), kind, path, depth + 1), len(spans))
        kept = wire.last_of_each_key(spans.row, entries.field(0))
        return join_list(wire.totals(spans[kept], rows), entries.take(kept), as_map=True)

    def _values(self, spans: Spans, field: Any, path: Path) -> tuple[Ints | None, pa.Array]:
        """Decodes scalar values. Returns how many each span holds, or None if that is always one, and the values."""
        if field.type == Field.TYPE_BYTES:
            return None, wire.binary(self.data, spans)
        if field.type == Field.TYPE_STRING:
            try:
                return None, wire.binary(self.data, spans).cast(pa.string())
            except pa.ArrowInvalid:
                raise field_error(path, "is a string in the schema, but does not hold UTF-8.") from None
        its_wire, dtype = _NUMBERS[field.type]
        counts, values = wire.numbers(self.data, spans, its_wire)
        if field.type in (Field.TYPE_SINT32, Field.TYPE_SINT64):
            values = ((values >> np.uint64(1)) ^ -(values & np.uint64(1))).view(np.int64)
        if its_wire != VARINT:
            return counts, pa.array(values.view(dtype))
        if np.dtype(dtype).itemsize == 4:
            # Some writers give a negative int32 five bytes instead of ten.
            signed = values.view(np.int64)
            if ((signed < -(2**31)) | (signed >= 2**32)).any():
                raise field_error(path, "holds a number beyond the 32 bits that the schema gives it.")
        return counts, pa.array(values.astype(dtype))
