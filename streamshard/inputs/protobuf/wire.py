"""Protobuf's wire format, read for many messages at once.

All the messages of a chunk are walked in step with numpy, and their values go straight to Arrow. The tests hold the
result to that of the protobuf library, which is not used here because it makes a Python object of each value. On 3 to
5 MB it took 1.9 to 2.6 times the CPU time for flat messages, and 2.5 to 3 times for TensorFlow's Examples. It also
gives a field its default, with no error, where the file holds another type than the schema says.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import Ints, offsets_of
from streamshard.inputs import byte_ranges

VARINT, FIXED64, SIZED, GROUP, GROUP_END, FIXED32 = range(6)
MAX_GROUPS = 100  # Inside one another, as in the library.
_FEW = 32  # Below this many messages, a step in numpy costs more than a step for each in Python.
_WIDTHS = np.array([0, 8, 0, -1, -1, 4, -1, -1])


@dataclass(frozen=True)
class Spans:
    """Ranges of a buffer in rising order, each with the row that it belongs to and its wire type."""

    row: Ints
    start: Ints
    stop: Ints
    wire: Ints

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, which: Any) -> Spans:
        return Spans(self.row[which], self.start[which], self.stop[which], self.wire[which])

    def under(self, row: Ints) -> Spans:
        """The same ranges, as belonging to other rows."""
        return Spans(row, self.start, self.stop, self.wire)

    def apart(self) -> Spans:
        """The same ranges, each as a row of its own."""
        return self.under(np.arange(len(self)))

    def is_last(self) -> NDArray[np.bool_]:
        """Whether each range is the last of its row."""
        return np.asarray(np.diff(self.row, append=-1) != 0)


NONE = Spans(*np.zeros((4, 0), np.int64))


def damaged(what: str) -> InputError:
    """The error for bytes that are not valid protobuf."""
    return InputError(f"it is not valid protobuf: {what}.")


def joined(messages: Sequence[bytes]) -> tuple[bytes, Spans]:
    """The messages in one buffer, and their ranges. Padding lets a tag and a length be read without a bounds check."""
    offsets = offsets_of(np.fromiter(map(len, messages), np.int64, len(messages)))
    spans = Spans(np.arange(len(messages)), offsets[:-1], offsets[1:], np.full(len(messages), SIZED))
    return b"".join([*messages, bytes(24)]), spans


def varint(data: bytes, at: int, stop: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    value = shift = 0
    while at < stop and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    raise damaged("a number is cut short" if shift < 70 else "a number has more than 10 bytes")


def check_tag(tag: int) -> None:
    """Raises unless a tag has a valid field number and wire type."""
    if not 8 <= tag < 1 << 32 or tag & 7 in (GROUP_END, 6, 7):
        raise damaged(f"no field can have the tag {tag}")


def field_at(data: bytes, at: int, stop: int, depth: int = 0) -> tuple[int, int, int, int]:
    """A field's tag, the range of its value, and the position after it."""
    tag, start = varint(data, at, stop)
    check_tag(tag)
    wire = tag & 7
    if wire == VARINT:
        end = varint(data, start, stop)[1]
    elif wire == SIZED:
        size, start = varint(data, start, stop)
        end = start + size
    elif wire == GROUP:
        if depth >= MAX_GROUPS:
            raise damaged(f"groups are nested more than {MAX_GROUPS} deep")
        end = start
        while (closing := varint(data, end, stop))[0] != tag + 1:
            end = field_at(data, end, stop, depth + 1)[3]
        return tag, start, end, closing[1]
    else:
        end = start + (4 if wire == FIXED32 else 8)
    if end > stop:
        raise damaged(f"field {tag >> 3} runs past the end of its message")
    return tag, start, end, end


def scan(data: bytes, messages: Spans) -> dict[int, Spans]:
    """The values in these messages, by field number. Messages that share a row thereby merge, as protobuf has it."""
    octets = np.frombuffer(data, np.uint8)
    found, one_by_one = [], []
    state = np.stack([messages.row, messages.start, messages.stop])[:, messages.start < messages.stop]
    while state.shape[1] >= _FEW:
        row, at, stop = state
        tag, start = _varints_at(octets, at)
        wire = tag & 7
        size, after = _varints_at(octets, start)
        sized, width = wire == SIZED, _WIDTHS[wire]
        end = np.where(sized, after + size, np.where(wire == VARINT, after, start + width))
        step = np.stack([row, np.where(sized, after, start), end, tag])
        # Groups and damage are rare, so only the plain walk knows them.
        odd = (width < 0) | (tag < 8) | (tag >> 32 != 0) | (end > stop) | (sized & (size >> 31 != 0))
        odd |= (start - at > 5) | ((width == 0) & (octets[after - 1] > 127)) | (sized & (after - start > 5))
        if odd.any():
            one_by_one += state[:, odd].T.tolist()
            step = step[:, ~odd]
        found.append(step)
        state[1] = end
        if not (going := (end < stop) & ~odd).all():
            state = state[:, going]
    rest: list[int] = []
    for owner, position, limit in one_by_one + state.T.tolist():
        while position < limit:
            its_tag, first, last, position = field_at(data, position, limit)
            rest += owner, first, last, its_tag
    row, start, end, tag = np.concatenate([*found, np.array(rest, np.int64).reshape(-1, 4).T], axis=1)
    number = tag >> 3
    order = np.argsort(number << 32 | start, kind="stable")
    fields, number = Spans(row, start, end, tag & 7)[order], number[order]
    cuts = [*np.flatnonzero(np.diff(number, prepend=0)).tolist(), len(number)]
    return {int(number[cuts[i]]): fields[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)}


def _varints_at(octets: NDArray[np.uint8], at: Ints) -> tuple[Ints, Ints]:
    """The numbers at these positions, and the positions after them. Each ends after 10 bytes at the latest."""
    first = octets[at]
    value, after = (first & 127).astype(np.int64), at + 1
    going = np.flatnonzero(first > 127)
    for shift in range(7, 70, 7):
        if not len(going):
            break
        byte = octets[after[going]]
        value[going] |= (byte & 127).astype(np.int64) << shift
        after[going] += 1
        going = going[byte > 127]
    return value, after


def binary(data: bytes, spans: Spans) -> pa.Array:
    """The bytes in each span, as an Arrow array."""
    return byte_ranges.picked(data, spans.start, spans.stop)


def numbers(data: bytes, spans: Spans, wire: int) -> tuple[Ints, NDArray[Any]]:
    """How many numbers each span holds, packed or not, and all of them as unsigned integers."""
    sizes = spans.stop - spans.start
    offsets = offsets_of(sizes)
    octets = np.frombuffer(binary(data, spans).buffers()[2] or b"", np.uint8, int(offsets[-1]))
    if wire != VARINT:
        width = 4 if wire == FIXED32 else 8
        if (sizes % width).any():
            raise damaged(f"a list of {width}-byte numbers has bytes left over")
        return sizes // width, octets.view(f"<u{width}")
    if (octets[offsets[1:][sizes > 0] - 1] > 127).any():
        raise damaged("a number is cut short")
    ends = np.flatnonzero(octets < 128) + 1
    values, after = _varints_at(octets, ends - np.diff(ends, prepend=0))
    if (after != ends).any():
        raise damaged("a number has more than 10 bytes")
    return np.diff(np.searchsorted(ends, offsets, "right")), values.view(np.uint64)


def totals(spans: Spans, rows: int, counts: Ints | None = None) -> Ints:
    """For each row, the sum of its spans' counts, or else how many spans it has."""
    return np.bincount(spans.row, counts, rows).astype(np.int64)


def spread(values: pa.Array, places: Ints, rows: int) -> pa.Array:
    """A column of `rows` rows that has the values at the rising `places`, and null elsewhere."""
    if len(places) == rows:
        return values
    source = np.full(rows, -1)
    source[places] = np.arange(len(places))
    return values.take(pa.array(source, mask=source < 0))


def last_of_each_key(row: Ints, keys: pa.Array) -> Ints:
    """The positions of the map entries to keep: within a row, a key's later entry replaces its earlier one."""
    encoded = keys.dictionary_encode()
    pairs = row * len(encoded.dictionary) + encoded.indices.to_numpy()
    return np.sort(len(pairs) - 1 - np.unique(pairs[::-1], return_index=True)[1])


def one_of(members: dict[int, Spans]) -> dict[int, Spans]:
    """The values to keep of a oneof's members: within a row, setting one member clears the others."""
    if len(members) < 2:
        return members
    number = np.repeat(list(members), [len(spans) for spans in members.values()])
    row = np.concatenate([spans.row for spans in members.values()])
    order = np.argsort(np.concatenate([spans.start for spans in members.values()]))
    streak = np.cumsum((np.diff(row[order], prepend=-1) != 0) | (np.diff(number[order], prepend=-1) != 0))
    stands = np.empty(len(order), bool)
    stands[order] = streak == streak[np.searchsorted(row[order], row[order], "right") - 1]
    return {one: spans[stands[number == one]] for one, spans in members.items()}
