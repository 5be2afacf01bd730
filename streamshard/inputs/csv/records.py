"""The records of CSV text, as Python's strict reader finds them, each with its bytes and its line.

Arrow's parser is several times faster, but tells neither a record's line nor that a quote was never closed. So it gets
only the blocks whose records can be found by counting quotes, and Python's reader gets those that it refuses.
"""

from __future__ import annotations

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs import byte_ranges
from streamshard.inputs.csv.values import Mask

MAX_RECORD_BYTES = 64 << 20
MAX_RECORD_SIGNS = 1 << 23  # quotes, delimiters and line ends, each of which takes many times its size to handle

_ADVICE = "Close any open quote, pass --quote none, or split the row."
_CACHED_CELLS = 4096  # So many of Python's strings stay in the processor's cache until Arrow copies them.
_LF, _CR = b"\n\r"


@dataclass(frozen=True)
class Dialect:
    """The characters that separate and enclose a table's cells."""

    delimiter: str
    quote: str = '"'  # or "" where nothing encloses cells
    padded: bool = False  # whether spaces in front of a cell are no part of it


@dataclass(frozen=True)
class Records:
    """A block of consecutive whole records. One with a quote that is not closed is a single line, with no cells."""

    raw: pa.BinaryArray  # as they stand in the file, with their line ends
    lines: Ints  # on which each record begins, and then the next block
    cells: pa.StringArray  # of all the records
    first_cells: Ints  # where each record begins in `cells`, and then their count
    stop: int  # the bytes of the input up to the end of the block

    @property
    def widths(self) -> Ints:
        return np.diff(self.first_cells)

    def empty(self, dialect: Dialect, width: int) -> Mask:
        """Which records have no value. In a table of one column, two quotes are how an empty value is written."""
        cell = r"\s*"
        if width > 1 and dialect.quote:
            cell = rf"\s*(?:\x{ord(dialect.quote):02x}{{2}})?\s*"
        pattern = rf"^{cell}(?:\x{ord(dialect.delimiter):02x}{cell})*\x1a?\s*$"
        return np.asarray(pc.match_substring_regex(self.raw, pattern))


class _Parsed(NamedTuple):
    """The whole records in some text. `cells` and `first_cells` are as in `Records`."""

    first_lines: Ints  # the line at which each whole record begins, from 0, and then the next one
    cells: pa.StringArray
    first_cells: Ints


def blocks(
    pieces: Iterable[bytes],
    dialect: Dialect,
    file: str,
    *,
    line: int = 1,
    skip: int = 0,
    complete: bool = True,
    need_cells: bool = True,
    width: int | None = None,
) -> Iterator[Records]:
    """The records that end in each piece of some UTF-8 text.

    Args:
        pieces: The text, cut anywhere.
        dialect: How it is written.
        file: Its name, for errors.
        line: The number of its first line.
        skip: How many lines to pass over.
        complete: Whether the text ends where the file does, so that its last line is whole.
        need_cells: If false, the records come without their cells, which is faster.
        width: The number of cells in a usual row. Knowing it is faster, and changes no record.
    """
    data = b""
    bytes_read = 0
    in_quotes = 0  # the bytes of `data` that are known to end inside quotes
    # Looking one piece ahead keeps a last record without a line end from becoming a block by itself.
    for piece, following in itertools.pairwise(itertools.chain(filter(None, pieces), [b""])):
        final = complete and not following
        bytes_read += len(piece)
        data += piece
        if line == 1:
            data = data.removeprefix(codecs.BOM_UTF8)
        if data.endswith(b"\r") and following.startswith(b"\n"):
            starts = _line_starts(data[:-1], final)
        else:
            starts = _line_starts(data, final)
        if skip:
            skipped = min(skip, len(starts) - 1)
            data = data[starts[skipped] :]
            starts = starts[skipped:] - starts[skipped]
            line += skipped
            skip -= skipped
        # A record with an open quote cannot end before another quote comes, so until then nothing is parsed.
        if final or not in_quotes or data.find(dialect.quote.encode(), in_quotes) >= 0:
            parsed = _parse_with_arrow(data, starts, dialect, final, width if need_cells else 0)
            if parsed is None:
                parsed = _parse_with_python(data, starts, dialect, final, need_cells)
            first_lines, cells, first_cells = parsed
            bounds = starts[first_lines]
            size = int(bounds[-1])
            in_quotes = int(starts[-1]) - size
            if size:
                _check_size(data[: bounds[1]], dialect, file, line)
                raw = byte_ranges.between(data, bounds)
                stop = bytes_read - len(data) + size
                yield Records(raw, line + first_lines, cells, first_cells, stop)
                data = data[size:]
                line += int(first_lines[-1])
        _check_size(data, dialect, file, line)


def _line_starts(data: bytes, final: bool) -> Ints:
    """Where each whole line begins, and then where the last one ends."""
    codes = np.frombuffer(data, np.uint8)
    is_end = codes == _LF
    if b"\r" in data:
        returns = np.flatnonzero(codes == _CR)
        is_end[returns] = ~is_end.take(returns + 1, mode="clip")
    if final and data:
        is_end[-1] = True
    return np.concatenate([[0], np.flatnonzero(is_end) + 1])


def _unquoted_lines(data: bytes, starts: Ints, dialect: Dialect, final: bool) -> Ints | None:
    """The lines that begin outside quotes, found by counting the quotes before each.

    It is None if counting would mislead, as it does when a quote is neither at a cell's edge nor doubled.
    """
    if not dialect.quote or dialect.quote.encode() not in data:
        return np.arange(len(starts))
    codes = np.frombuffer(data, np.uint8)[: starts[-1]]
    quotes = np.flatnonzero(codes == ord(dialect.quote))
    is_edge = np.zeros(256, bool)
    is_edge[[_LF, _CR, ord(dialect.delimiter), ord(dialect.quote)]] = True
    if final and len(quotes) % 2:
        return None
    if b"\0" in data:  # Python 3.10 refuses a line with a NUL.
        return None
    beside_quotes = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    if not is_edge[codes.take(beside_quotes, mode="clip")].all():
        return None
    return np.flatnonzero(np.searchsorted(quotes, starts) % 2 == 0)


def _parse_with_arrow(data: bytes, starts: Ints, dialect: Dialect, final: bool, width: int | None) -> _Parsed | None:
    """Parses well-formed records of `width` cells with Arrow, or gives None. A width of 0 asks for no cells."""
    if width is None or (width and dialect.padded):
        return None
    first_lines = _unquoted_lines(data, starts, dialect, final)
    if first_lines is None:
        return None
    count = len(first_lines) - 1
    first_cells = np.arange(count + 1) * width
    if not width or not count:
        return _Parsed(first_lines, pa.array([], pa.string()), first_cells)
    text = pa.py_buffer(data)[: starts[first_lines[-1]]]
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            read_options=pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            parse_options=pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    # Arrow leaves out empty lines, and takes a first cell's U+FEFF for a byte-order mark.
    if len(table) != count or data.startswith(codecs.BOM_UTF8):
        return None
    by_column = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
    by_row = np.arange(count * width).reshape(width, count).T.ravel()
    return _Parsed(first_lines, by_column.take(by_row), first_cells)


def _parse_with_python(data: bytes, starts: Ints, dialect: Dialect, final: bool, need_cells: bool) -> _Parsed:
    """Parses any whole records with Python's reader."""
    # The module's limit on a cell is only 128 KiB, and is one for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_BYTES))
    count = len(starts) - 1
    first_lines = [0]
    widths = [0]
    arrays = []
    cells: list[str] = []
    failed_at = 0
    while (first := first_lines[-1]) < count:
        # The lines that a stray quote took in are read again one by one, or many such quotes would take square time.
        available = 1 if first + 1 < failed_at else count - first
        reader = csv.reader(
            itertools.islice(_text_from(data, int(starts[first])), available),
            delimiter=dialect.delimiter,
            quotechar=dialect.quote or None,
            quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
            skipinitialspace=dialect.padded,
            strict=True,
        )
        try:
            for row in reader:
                if need_cells:
                    cells += row
                widths.append(len(row))
                first_lines.append(first + reader.line_num)
                if len(cells) > _CACHED_CELLS:
                    arrays.append(pa.array(cells, pa.string()))
                    cells = []
        except csv.Error as error:
            if "end of data" in str(error) and first + available == count and not final:
                break  # The next piece may close the quote.
            failed_at = max(failed_at, first + reader.line_num)
            widths.append(0)
            first_lines.append(first_lines[-1] + 1)
    arrays.append(pa.array(cells, pa.string()))
    return _Parsed(np.array(first_lines), pa.concat_arrays(arrays), np.cumsum(widths))


def _text_from(data: bytes, start: int) -> Iterable[str]:
    """The lines from `start` on. Invalid bytes may be replaced, since their record is refused by its `raw` bytes."""
    stream = io.BytesIO(data)
    stream.seek(start)
    return io.TextIOWrapper(stream, "utf-8", errors="replace", newline="")


def _check_size(record: bytes, dialect: Dialect, file: str, line: int) -> None:
    """Refuses a record, or the start of one, that is past a limit."""
    if len(record) > MAX_RECORD_BYTES:
        raise InputError(f"the row is longer than {MAX_RECORD_BYTES >> 20} MiB. {_ADVICE}", file=file, line=line)
    signs = f"{dialect.quote}{dialect.delimiter}\r\n".encode()
    if len(record) > MAX_RECORD_SIGNS and sum(map(record.count, signs)) > MAX_RECORD_SIGNS:
        reason = f"the row has more than {MAX_RECORD_SIGNS:,} quotes, delimiters and line ends. {_ADVICE}"
        raise InputError(reason, file=file, line=line)
