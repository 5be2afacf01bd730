"""Whether quotes enclose cells or are text. Much TSV is written with no quoting, and a strict reader cannot tell."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs.csv.header import Row
from streamshard.inputs.csv.records import Dialect, Records
from streamshard.inputs.csv.values import ANY_NUMBER, MISSING

_ENCLOSED = re.compile(rb'(?<![^\t\r\n])"([^"]*(?:""[^"]*)*)"(?![^\t\r\n])')
_NEEDLESSLY_ENCLOSED = r'(^|\t)"[^"\t\r\n]+"([\t\r\n]|$)'
_ENOUGH_CELLS = 5  # in quotes, to show that a writer has a rule for them
_JUDGED_LINES = 1000
_ADVICE = "Pass --quote none if quotes are text, or --quote '\"' if they enclose cells."


def tsv_is_quoted(rows: Sequence[Row], width: int, numeric: Collection[int]) -> bool | None:
    """Whether the first rows of a file with tabs show a writer that quotes, or one that does not. None if neither."""
    text = b"".join(row.raw for row in rows)
    enclosed = _ENCLOSED.findall(text)
    outside = _ENCLOSED.sub(b"", text)
    if any(b'""' in cell for cell in enclosed):
        return True
    has_strays = b'"' in outside
    has_swallowed = width > 1 and any(_holds_rows(row.raw, Dialect("\t"), width, numeric) for row in rows)
    names = rows[0].raw.rstrip().split(b"\t")
    has_quoted_names = all(_ENCLOSED.fullmatch(name) for name in names if name)
    if has_strays or has_swallowed:
        lines_are_rows = all(line.count(b"\t") == width - 1 for line in text.splitlines() if line.strip())
        return False if lines_are_rows and not has_quoted_names else None
    # Spreadsheets enclose each cell that has a comma.
    has_quoted_commas = b"," not in outside and sum(b"," in cell for cell in enclosed) >= _ENOUGH_CELLS
    return has_quoted_names or has_quoted_commas or None


def check(block: Records, dialect: Dialect, width: int, numeric: Collection[int], is_quoted: bool, file: str) -> None:
    """Refuses a block that would give other rows or values if its quotes were text, and may be meant so."""
    # In a single column every line looks like a row, so only quotes that are rare there are suspect.
    if width == 1 and is_quoted and 10 * pc.sum(pc.starts_with(block.raw, '"')).as_py() >= len(block.raw):
        return
    for row in _may_hold_rows(block, dialect, width):
        if _holds_rows(block.raw[row].as_py(), dialect, width, numeric):
            reason = f"a cell in quotes takes in the next lines, though they look like rows. {_ADVICE}"
            raise InputError(reason, file=file, line=int(block.lines[row]))
    if not is_quoted:
        row = pc.index(pc.match_substring_regex(block.raw, _NEEDLESSLY_ENCLOSED), True).as_py()
        if row >= 0:
            reason = f"the quotes around a cell can be read in two ways. {_ADVICE}"
            raise InputError(reason, file=file, line=int(block.lines[row]))


def _may_hold_rows(block: Records, dialect: Dialect, width: int) -> Ints:
    """The records of several lines with enough delimiters for `_holds_rows`, which is too slow to try on all."""
    line_counts = np.diff(block.lines)
    if line_counts.max() < 2:
        return np.zeros(0, np.int64)
    bounds = np.frombuffer(block.raw.buffers()[1], np.int32)
    codes = np.frombuffer(block.raw.buffers()[2], np.uint8)
    places = np.flatnonzero(codes == ord(dialect.delimiter))
    if dialect.delimiter == "," and not dialect.padded:
        places = places[codes.take(places + 1, mode="clip") != ord(" ")]
    counts = np.diff(np.searchsorted(places, bounds))
    counts_if_rows = np.minimum(line_counts, _JUDGED_LINES) * (width - 1)
    return np.flatnonzero((line_counts > 1) & (4 * counts >= 3 * counts_if_rows))


def _holds_rows(record: bytes, dialect: Dialect, width: int, numeric: Collection[int]) -> bool:
    """Whether a record's first and last lines, and nearly all between, would be rows if its quotes were text."""
    if b'""' in record:  # Only a writer that quotes leaves these.
        return False
    lines = record.decode(errors="replace").rstrip("\r\n").split("\n", _JUDGED_LINES)[:_JUDGED_LINES]
    # Two lines of text fit by chance too often, unless numbers stand in their places.
    if len(lines) < (2 if numeric else 3):
        return False

    def is_row(line: str) -> bool:
        if not dialect.padded:
            line = line.replace(", ", " ")  # In prose a space follows a comma.
        cells = [cell.strip() for cell in line.split(dialect.delimiter)]
        return len(cells) == width and all(cells[at] in MISSING or ANY_NUMBER.fullmatch(cells[at]) for at in numeric)

    return is_row(lines[0]) and is_row(lines[-1]) and 4 * sum(map(is_row, lines)) >= 3 * len(lines)
