"""Values that lie in files byte for byte: the members of a tar, and whole files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard._proto import format_pb2 as pb
from streamshard.format.nested import (
    Ints,
    array_of,
    bounds_of,
    children_of,
    join_list,
    join_struct,
    numbers_of,
    offsets_of,
    split_list,
    take,
)
from streamshard.format.places import LARGEST_GAP, InputSpan, crc32c, joined
from streamshard.inputs import byte_ranges
from streamshard.inputs.in_place.interface import InPlaceKind, Placed

_NULL = -1


class FileValue(NamedTuple):
    """A value of a `field`, or an item of it, and where it starts in a file. A row's place is a list of these."""

    field: str
    file: str
    file_size: int
    start: int
    data: bytes | memoryview


def placed(values: pa.Table, places: Sequence[list[FileValue]]) -> Placed:
    """A chunk's fields that can stay, with each row's place."""
    return Placed(KIND, values, np.fromiter(places, object))


def _describe(places: NDArray[Any], rows: pa.Array) -> tuple[list[InputSpan], bytes]:
    """The spans of the files that hold these rows' values, and the serialized layout that says how to read them."""
    columns = {name: column for name, column in children_of(rows).items() if column.null_count < len(column)}
    numbers = {name: number for number, name in enumerate(columns)}
    contents = [one for place in places for one in place if one.field in numbers]
    fields = [_described(name, column) for name, column in columns.items()]
    layout = pb.Contents(fields=fields, owners=[numbers[one.field] for one in contents])
    return list(map(_span, _neighbours(contents))), layout.SerializeToString()


def _described(name: str, column: pa.Array) -> pb.ContentField:
    """A field's entry in the layout: whether it is a list, and how many values each sample has."""
    is_list = pa.types.is_list(column.type)
    counts = split_list(column)[0] if is_list else np.ones(len(column), np.int64)
    if column.null_count:
        counts = np.where(numbers_of(column.is_null()), _NULL, counts)
    return pb.ContentField(name=name, is_list=is_list, counts=counts.tolist())


def _neighbours(contents: Sequence[FileValue]) -> Iterator[Sequence[FileValue]]:
    """The contents in order, cut wherever the next does not follow closely in the same file."""
    first = 0
    for after, one in enumerate(contents, 1):
        follower = contents[after] if after < len(contents) else None
        if not (follower and follower.file == one.file and 0 < _gap(one, follower) <= LARGEST_GAP):
            yield contents[first:after]
            first = after


def _gap(one: FileValue, follower: FileValue) -> int:
    """How many bytes lie between the end of one value and the start of the next."""
    return follower.start - one.start - len(one.data)


def _span(contents: Sequence[FileValue]) -> InputSpan:
    """One span over values that follow each other in a file, with the gaps between them."""
    first = contents[0]
    sizes = [len(first.data)]
    checksum = crc32c(first.data)
    for before, one in itertools.pairwise(contents):
        sizes += [_gap(before, one), len(one.data)]
        checksum = crc32c(one.data, checksum)
    return InputSpan(first.file, first.file_size, first.start, tuple(sizes), checksum)


def _values(layout: bytes, spans: Sequence[InputSpan], data: Sequence[memoryview], count: int) -> pa.Array:
    """A block's samples, from the bytes of its spans."""
    message = pb.Contents.FromString(layout)
    offsets = offsets_of(np.array([size for span in spans for size in span.sizes[::2]], np.int64))
    every = byte_ranges.between(data[0] if len(data) == 1 else joined(data), offsets)
    owners = np.array(message.owners, np.int64)
    columns = {}
    for number, field in enumerate(message.fields):
        items = every if len(message.fields) == 1 else take(every, np.flatnonzero(owners == number))
        columns[field.name] = _column(items, np.array(field.counts, np.int64), field.is_list)
    return join_struct(columns, count)


def _column(items: pa.Array, counts: Ints, is_list: bool) -> pa.Array:
    """One field's column, in which each sample takes as many items as its count says."""
    is_null = counts == _NULL
    lengths = np.where(is_null, 0, counts)
    if lengths.min() < 0 or lengths.sum() != len(items) or not (is_list or (counts[~is_null] == 1).all()):
        raise ValueError("its values do not add up")
    if is_list:
        return join_list(lengths, items, array_of(is_null))
    if not is_null.any():
        return items
    return byte_ranges.between(items.buffers()[2], bounds_of(items)[offsets_of(lengths)], is_null)


KIND = InPlaceKind("contents", _describe, _values)
