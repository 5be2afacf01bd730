"""Where CSV records begin and end, and how many cells each has.

Arrow's parser tells neither a record's line nor that a quote was never closed, so it gets only records checked here.
"""

from __future__ import annotations

import codecs
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs import byte_ranges
from streamshard.inputs.lines import LINE_END

MAX_RECORD_BYTES = 64 << 20
MAX_RECORD_MARKS = 1 << 23  # quotes, delimiters and line ends, each of which takes many times its size to handle

Positions = npt.NDArray[np.int64]
_ADVICE = "Close any open quote, pass --quote none, or split the row."
_LF, _CR = b"\n\r"


@dataclass(frozen=True)
class Dialect:
    """The characters that part and enclose a table's cells."""

    delimiter: str
    quote: str = '"'  # or "" where nothing encloses cells
    lenient: bool = False  # whether a quote that opens a cell and does not close it is just a character


@dataclass(frozen=True)
class Quotes:
    """Where the quotes of some CSV text are, as sorted byte positions."""

    edges: Positions  # where quoted stretches begin and end, in turn
    broken: Positions  # quotes that open a cell and do not close it
    unusual: Positions  # quotes that Arrow would read in another way

    def outside(self, positions: Positions) -> Positions:
        return positions[np.searchsorted(self.edges, positions) & 1 == 0] if len(self.edges) else positions


@dataclass(frozen=True)
class Records:
    """A block of consecutive whole records as they stand in the file, each with its line end."""

    data: bytes
    ends: Positions
    lines: Positions  # on which each record begins, and then the next block
    quotes: Quotes
    stop: int  # the bytes of the input up to here

    @property
    def records(self) -> pa.BinaryArray:
        return byte_ranges.between(self.data, np.concatenate([[0], self.ends]))

    def find(self, character: str) -> Positions:
        return np.flatnonzero(np.frombuffer(self.data, np.uint8, self.ends[-1]) == ord(character))

    def widths(self, dialect: Dialect) -> Positions:
        delimiters = self.quotes.outside(self.find(dialect.delimiter))
        return np.diff(np.searchsorted(delimiters, self.ends), prepend=0) + 1

    def empty(self, dialect: Dialect, width: int) -> npt.NDArray[np.bool_]:
        """Which records have no value. In a table of one column, two quotes are how an empty value is written."""
        cell = rf"\s*(?:\x{ord(dialect.quote):02x}{{2}})?\s*" if width > 1 and dialect.quote else r"\s*"
        pattern = rf"^{cell}(?:\x{ord(dialect.delimiter):02x}{cell})*\x1a?\s*$"
        return np.asarray(pc.match_substring_regex(self.records, pattern))

    def holding(self, positions: Positions) -> npt.NDArray[np.bool_]:
        """Which records hold any of these byte positions."""
        return np.diff(np.searchsorted(positions, self.ends), prepend=0) > 0


def blocks(
    pieces: Iterable[bytes], dialect: Dialect, file: str, line: int = 1, skip: int = 0, complete: bool = True
) -> Iterator[Records]:
    """The records of content that begins on `line`, after `skip` lines. Only `complete` content ends a record."""
    data, stop = b"", 0
    searched = 0  # of `data`, through the last line end at which no record was found to end
    # Looking one piece ahead keeps a last record without a line end from becoming a block by itself.
    for piece, following in itertools.pairwise(itertools.chain(filter(None, pieces), [b""])):
        data, stop, final = data + piece, stop + len(piece), complete and not following
        limit = len(data) - (data.endswith(b"\r") and following.startswith(b"\n"))
        start = len(codecs.BOM_UTF8) * (line == 1 and data.startswith(codecs.BOM_UTF8))
        for found in itertools.islice(LINE_END.finditer(data, 0, limit), min(skip, limit)):
            start, line, skip = found.end(), line + 1, skip - 1
        data, limit = data[start:], limit - start
        if final and not data.endswith((b"\n", b"\r")):
            data, limit = data + b"\n", limit + 1
        block = None
        if not skip and (final or _may_end(data, searched, dialect)):
            _check_marks(data, len(data) - len(piece), dialect, file, line)  # before their places fill memory
            block = _block(data[:limit], dialect, line, stop - len(data), final)
        if (block.ends[0] if block else len(data)) > MAX_RECORD_BYTES:
            raise InputError(f"the row is longer than {MAX_RECORD_BYTES >> 20} MiB. {_ADVICE}", file=file, line=line)
        if block:
            _check_marks(data, int(block.ends[0]), dialect, file, line)
            yield block
            data, line, searched = data[block.ends[-1] :], int(block.lines[-1]), 0
        elif not skip:
            searched = max(data.rfind(b"\n", 0, limit), data.rfind(b"\r", 0, limit)) + 1


def _may_end(data: bytes, searched: int, dialect: Dialect) -> bool:
    """Whether a record can end past what was `searched`. That takes a line end, and a quote if one is open."""
    has_line_end = data.find(b"\n", searched) >= 0 or data.find(b"\r", searched) >= 0
    return has_line_end and (not searched or data.find(dialect.quote.encode(), searched) >= 0)


def _check_marks(data: bytes, size: int, dialect: Dialect, file: str, line: int) -> None:
    """Refuses the record that takes up the first `size` bytes, if those have too many marks."""
    marks = f"{dialect.quote}{dialect.delimiter}\r\n".encode()
    if size > MAX_RECORD_MARKS and sum(data.count(mark, 0, size) for mark in marks) > MAX_RECORD_MARKS:
        reason = f"the row has more than {MAX_RECORD_MARKS:,} quotes, delimiters and line ends. {_ADVICE}"
        raise InputError(reason, file=file, line=line)


def _block(data: bytes, dialect: Dialect, line: int, offset: int, final: bool) -> Records | None:
    codes = np.frombuffer(data, np.uint8)
    breaks = np.flatnonzero(codes == _LF)
    if b"\r" in data:
        returns = np.flatnonzero(codes == _CR)
        if len(lone := returns[codes[np.minimum(returns + 1, len(codes) - 1)] != _LF]):
            breaks = np.union1d(breaks, lone)
    if not len(breaks):
        return None
    quotes = _quotes(data[: breaks[-1] + 1], dialect, final)
    ends = quotes.outside(breaks) + 1
    if not len(ends):
        return None
    lines = line + np.concatenate([[0], np.searchsorted(breaks, ends)])
    return Records(data, ends, lines, quotes, offset + int(ends[-1]))


def _quotes(data: bytes, dialect: Dialect, final: bool) -> Quotes:
    none = np.zeros(0, np.int64)
    if not dialect.quote or dialect.quote.encode() not in data:
        return Quotes(none, none, none)
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == ord(dialect.quote))
    # In a well-formed file, quotes open and close in turn. The byte before the first is the line end at the back.
    beside = np.concatenate([codes[quotes[0::2] - 1], codes[quotes[1::2] + 1]])
    if np.isin(beside, [ord(dialect.delimiter), ord(dialect.quote), _LF, _CR]).all() and not (
        final and len(quotes) % 2
    ):
        return Quotes(quotes, none, none)
    edges, broken, unusual, done = list[int](), list[int](), list[int](), 0
    # Trying the pattern only where a cell begins with a quote or a space is many times faster than a search.
    places = quotes if dialect.delimiter in " \t" else np.flatnonzero((codes == ord(dialect.quote)) | (codes == 32))
    for place in places[np.isin(codes[places - 1], [ord(dialect.delimiter), _LF, _CR])].tolist():
        if place < done or not (found := _opening(dialect).match(data, place)):
            continue
        done = found.end()
        if found["cell"]:
            edges += found.start("cell"), found.end("cell") - 1
            unusual += [found.start()] * (found.span() != found.span("cell"))
        elif found["open"] and not final:
            edges.append(found.start())
            break
        else:
            (unusual if dialect.lenient else broken).append(found.start())
    return Quotes(*(np.array(positions, np.int64) for positions in (edges, broken, unusual)))


@functools.cache
def _opening(dialect: Dialect) -> re.Pattern[bytes]:
    """The pattern of a cell that begins with a quote. If that is not closed, the next line begins a record."""
    ends = re.escape(dialect.delimiter.encode()) + rb"\r\n"
    quote = re.escape(dialect.quote.encode())
    pad = b"" if dialect.delimiter in " \t" else b" *"
    rest = rb"[^%b]*" % ends if dialect.lenient else rb"[^\r\n]*"
    begun = rb'"[^"]*(?:""[^"]*)*'.replace(b'"', quote)
    closed = rb"%b(?P<cell>%b%b)%b(?=[%b])" % (pad, begun, quote, pad, ends)
    return re.compile(rb"(?<![^%b])(?:%b|(?=(?P<open>%b\Z)?)%b%b)" % (ends, closed, begun, quote, rest))


def written(record: bytes, dialect: Dialect) -> list[tuple[bytes, bool]]:
    """The record's cells as they stand in the file, each with whether quotes enclose it."""
    record, delimiter = record.removesuffix(b"\n").removesuffix(b"\r") + b"\n", dialect.delimiter.encode()
    found, start = list[tuple[bytes, bool]](), 0
    for quoted in _opening(dialect).finditer(record) if dialect.quote and dialect.quote.encode() in record else ():
        if quoted["cell"]:
            found += [(cell, False) for cell in record[start : quoted.start()].split(delimiter)[:-1]]
            found.append((quoted[0], True))
            start = quoted.end() + 1
    return found + [(cell, False) for cell in record[start:-1].split(delimiter) if start < len(record)]


def cells(record: bytes, dialect: Dialect, padded: bool = False) -> list[bytes]:
    """The record's values. If it is `padded`, spaces in front of a cell are not part of it."""
    quote = dialect.quote.encode()
    return [
        cell.strip(b" ")[1:-1].replace(2 * quote, quote) if enclosed else cell.lstrip(b" " * padded)
        for cell, enclosed in written(record, dialect)
    ]


def rewritten(record: bytes, dialect: Dialect, width: int, padded: bool) -> bytes:
    """The record in the plain form that Arrow reads, with empty cells added or removed at its end."""
    values = (cells(record, dialect, padded) + [b""] * width)[:width]
    if quote := dialect.quote.encode():
        values = [quote + value.replace(quote, 2 * quote) + quote for value in values]
    return dialect.delimiter.encode().join(values) + b"\n"
