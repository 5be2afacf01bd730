"""JSON whose records are not bound to lines: an array of objects, an object around one, or objects in a row."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs import byte_ranges, lines
from streamshard.inputs.files import opened
from streamshard.inputs.interface import BadRow, Item, Slice
from streamshard.inputs.json import parser as json_parser
from streamshard.inputs.json import tables as json_tables
from streamshard.inputs.json.cutter import BLANK, Cutter
from streamshard.inputs.json.wrapper import wrapper_advice
from streamshard.inputs.options import Options

WHOLE = "."  # As --records: each outermost object is a sample, whatever it looks like.
MAX_RECORD_BYTES = 256 << 20
_LOOKED_AT = 8 << 20  # of a record that does not end, to find out why


@dataclass(frozen=True)
class _CutRecords:
    """The records that end in one piece."""

    text: bytes
    starts: Ints
    stops: Ints
    first_line: int
    first_record: int
    done: int  # how many of the file's bytes have been read

    @functools.cached_property
    def _line_ends(self) -> Ints:
        return np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord("\n"))

    def line_at(self, place: int) -> int:
        """The number of the file's line that holds this byte of the piece."""
        return self.first_line + int(np.searchsorted(self._line_ends, place))

    def record(self, row: int) -> bytes:
        """The bytes of one record."""
        return self.text[self.starts[row] : self.stops[row]]

    def places(self) -> tuple[Callable[[int], int], str]:
        """A function from row to place, and its unit: the line, or the record's number if all are on one line."""
        if len(self.starts) > 1 and self.text.find(b"\n", self.stops[0], self.stops[-1]) < 0:
            line = self.first_line + self.text.count(b"\n", 0, self.stops[0])
            if b"\n" not in self.record(0).lstrip(BLANK):
                return lambda row: self.first_record + row, f"line {line}, record"
        return self._line_of, "line"

    def _line_of(self, row: int) -> int:
        """The line of a record's first byte that is not blank."""
        stripped = self.record(row).lstrip(BLANK)
        return self.line_at(self.stops[row] - len(stripped))


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a JSON file that is not read by lines: an array, a series of objects, or one object."""
    file = slice.file.name
    named = options.records
    cutter = Cutter(None if named == WHOLE else named)
    blocks = _cut_records(slice, options, cutter)
    # Only the blocks after the first show whether the file is a single object.
    first = list(itertools.islice(blocks, 1))
    if first and cutter.of_objects and not named and len(first[0].starts) == 1:
        first += itertools.islice(blocks, 1)
        if len(first) == 1 and (advice := wrapper_advice(first[0].record(0))):
            raise InputError(f"it is a single object. {advice} If it is one sample, pass --records {WHOLE}", file=file)
    for block in itertools.chain(first, blocks):
        yield json_tables.to_chunk(_texts(block, file), options)


def _cut_records(slice: Slice, options: Options, cutter: Cutter) -> Iterator[_CutRecords]:
    """Reads the file in pieces, and yields the records that end in each."""
    file = slice.file.name
    line = 1
    record = 1
    with opened(slice.file) as stream:
        for piece in lines.with_line_feeds(lines.pieces(stream, slice, options)):
            text, starts, stops = cutter.cut(piece)
            shift = len(text) - len(piece)  # the bytes that were left of earlier pieces
            first_line = line - text.count(b"\n", 0, shift)
            block = _CutRecords(text, starts, stops, first_line, record, slice.bytes_read(stream))
            line += piece.count(b"\n")
            record += len(starts)
            if len(starts):
                yield block
            if cutter.fault:
                place, reason = cutter.fault
                raise InputError(reason, file=file, line=block.line_at(shift + place))
            if sum(map(len, cutter.pending)) > MAX_RECORD_BYTES:
                raise _unfinished(cutter, file, line, f"is longer than {MAX_RECORD_BYTES >> 20} MiB", "Split it.")
    if not cutter.complete:
        raise _unfinished(cutter, file, line, "does not end", "The file may be cut short: fetch or write it again.")
    if (rest := b"".join(cutter.pending)).strip(BLANK):
        yield _CutRecords(rest, np.array([0]), np.array([len(rest)]), line - rest.count(b"\n"), record, slice.size)


def _unfinished(cutter: Cutter, file: str, last_line: int, problem: str, advice: str) -> InputError:
    """The error for a record without an end. A stray quote or bracket is the usual cause, so the parser seeks it."""
    text = b"".join(cutter.pending).lstrip(BLANK)
    line = last_line - text.count(b"\n")
    start = text[:_LOOKED_AT]
    if not text:
        return InputError(f"the JSON {problem}. {advice}", file=file, line=line)
    try:
        json_parser.parse(start.decode(errors="replace"), lambda _: "")
    except InputError as error:
        if error.line and error.line <= start.rstrip().count(b"\n"):
            return error.at(file, line + error.line - 1, advice="Fix it: no later record can be found.")
    if cutter.of_objects and len(text) > MAX_RECORD_BYTES:
        advice = wrapper_advice(text) or "If it holds an array of samples, name that with --records."
    return InputError(f"the record that begins here {problem}. {advice}", file=file, line=line)


def _texts(block: _CutRecords, file: str) -> json_tables.Texts:
    """The records of one piece as text for the parser, with the faults of those that are not valid text."""
    line_of, unit = block.places()
    raw = byte_ranges.picked(block.text, block.starts, block.stops)
    damaged = {}
    for row, (reason, below) in lines.faults(raw).items():
        record = block.record(row)
        line = block.line_at(block.starts[row]) + below if unit == "line" else line_of(row)
        damaged[row] = BadRow(InputError(reason, file=file, line=line, unit=unit), record.strip())
    texts = pc.utf8_trim(json_tables.as_text(raw, damaged), " \t\n\ufeff")
    return json_tables.Texts(texts, file, line_of, unit, block.done, _advice, damaged)


def _advice(text: str) -> str:
    """What to tell the user about a record of a JSON document that is not an object."""
    if not text:
        return "Remove the comma that no record follows."
    if text.startswith(("{", ",")):
        return "Fix the record, or pass --on-error skip."
    return 'Each sample must be an object that names its fields, such as {"text": ...}.'
