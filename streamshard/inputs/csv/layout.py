"""What the start of a CSV file shows: its delimiter, its header, what stands above that, and its decimal mark."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import encoding, lines
from streamshard.inputs.csv import records as csv_records
from streamshard.inputs.csv.header import (
    Row,
    has_usual_name,
    has_usual_names,
    header_row,
    looks_like_data,
    may_be_sparse_header,
    names_of,
    numeric_columns,
    objection,
    unnamed_column,
    width_of,
)
from streamshard.inputs.csv.records import Dialect
from streamshard.inputs.csv.values import MISSING, DecimalMark, number
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import Slice
from streamshard.inputs.options import Options

MAX_COLUMNS = 50_000

_DELIMITERS = ",\t;|"
_SAMPLE_BYTES = 128 << 10
_SAMPLE_ROWS = 200
_MAX_NAME_BYTES = 16 << 10  # No more of a cell than this is looked at.
_PIECE_BYTES = 4 << 20
_NUMBER = {mark: re.compile(number(mark)) for mark in ".,"}
_SEPARATOR_LINE = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([\t -!#-~])"?[,;]*[\r\n]', re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    """How one CSV file is written: everything that is needed to read any slice of it."""

    dialect: Dialect
    names: tuple[str, ...]
    header: bytes  # as it is written, without its line end
    width: int  # the cells in a usual row, which a trailing delimiter makes more than the names
    skip: int  # the lines before the first sample
    padded: bool  # whether a space follows each delimiter
    decimal: DecimalMark
    units: int | None  # the line of a second header row
    top: int  # the lines before the header, or where there is none, before the first sample
    numeric: tuple[int, ...]  # the places of the columns that begin with numbers
    # Why the file cannot be read until a flag says how, by that flag, and what is left out as being no sample.
    doubts: dict[str, str] = field(repr=False, compare=False)
    notes: dict[str, str] = field(repr=False, compare=False)


def layout_of(file: File, options: Options, usual: str) -> TableLayout | None:
    """The layout that a file's first rows show, if it has any. `usual` is the delimiter that its name suggests."""
    size = _SAMPLE_BYTES
    while True:
        sample, complete = _sample(file, options, size)
        stated = _SEPARATOR_LINE.match(sample)
        skip = int(bool(stated)) if options.skip_lines is None else options.skip_lines
        given = options.delimiter or (stated[1].decode() if stated else None)
        if (given or usual) == options.quote:
            raise SettingsError(f"--quote names the delimiter of {file.name}. Name another quote, or pass --delimiter.")
        others = [one for one in _DELIMITERS if one not in (usual, options.quote) and one.encode() in sample]
        tried = given or [usual, *others]
        readings = [_rows(sample, complete, _dialect(one, options.quote), file, skip) for one in tried]
        dialect, rows = max(readings, key=lambda reading: _score(reading[0], reading[1], usual))
        if complete or len(rows) > 3 or size > csv_records.MAX_RECORD_BYTES:
            break
        size = min(8 * size, csv_records.MAX_RECORD_BYTES + _PIECE_BYTES)
    if not rows and not complete:
        reason = f"no row ends in its first {size >> 20} MiB. Close any open quote, or check --quote and --format."
        raise InputError(reason, file=file.name)
    if not rows:
        return None
    layout = _layout(rows, dialect, options, file, skip)
    above = lines.LINE_END.split(sample[:_SAMPLE_BYTES])[: layout.top] if layout.top else []
    if options.skip_lines is None and (note := _passed_over(above)):
        layout.notes["--skip-lines"] = f"{note} Pass --skip-lines N, the number of lines above the table."
    if not given and _is_delimiter_in_doubt(layout, readings[0][1], usual):
        count = len(layout.names)
        layout.doubts["--delimiter"] = (
            f"it is read as {count} column{'s' * (count != 1)} with the delimiter {dialect.delimiter!r}, but another "
            "may be meant. Pass --delimiter CHAR."
        )
    return layout


def _dialect(delimiter: str, quote: str | None = None) -> Dialect:
    """The dialect for a delimiter. Much TSV has no quoting, so there a stray quote is text unless `quote` is given."""
    return Dialect(delimiter, '"', delimiter == "\t") if quote is None else Dialect(delimiter, quote)


def _passed_over(above: Sequence[bytes]) -> str | None:
    texts = [line.decode(errors="replace").strip("\ufeff ") for line in above]
    filled = [number for number, text in enumerate(texts, 1) if text.strip()]
    if not filled:
        return None
    which = f"line {filled[0]} is" if len(filled) == 1 else f"lines {filled[0]} to {filled[-1]} are"
    return f"{which} left out, as standing above the table ({texts[filled[0] - 1][:60]!r})."


def _is_delimiter_in_doubt(layout: TableLayout, by_name: Sequence[Row], usual: str) -> bool:
    """Whether another delimiter may be meant. `by_name` has the first rows as the `usual` one would cut them."""
    if len(layout.names) == 1:
        return bool(re.fullmatch(rb'[^"]*[,;|\t][^ "][^"]*', layout.header.rstrip(_DELIMITERS.encode())))
    rival = len({len(row.cells) for row in by_name}) == 1 and width_of(by_name) > 1
    # One column of prose has commas too, but then a space follows them, or no row of names stands above.
    like_prose = (layout.padded or not layout.header) if usual == "\t" else (layout.padded and not layout.header)
    return layout.dialect.delimiter != usual and (rival or like_prose)


def recognises(delimiters: str, start: bytes) -> bool:
    """Whether a file begins with a row of plain names and rows of the same width."""
    text = start.decode(encoding.of_start(start), "replace").lstrip("\ufeff")
    for delimiter in delimiters:
        name = r'"?\w[\w .()/%-]{0,40}"?'
        if re.match(f"{name}(?:[{delimiter}]{name})+[\r\n]", text):
            rows = _rows(text.encode(), False, _dialect(delimiter), File("", "", 0), 0)[1]
            return len(rows) > 1 and len({len(row.cells) for row in rows}) == 1
    return False


def _sample(file: File, options: Options, size: int) -> tuple[bytes, bool]:
    """The start of the file, and whether that is all of it."""
    with opened(file) as stream:
        pieces = filter(None, lines.pieces(stream, Slice.whole(file), replace(options, chunk_bytes=size)))
        return next(pieces, b""), next(pieces, None) is None


def _rows(sample: bytes, complete: bool, dialect: Dialect, file: File, skip: int) -> tuple[Dialect, list[Row]]:
    """The first rows that are not empty."""
    rows: list[Row] = []
    pieces = (sample[start : start + _PIECE_BYTES] for start in range(0, len(sample), _PIECE_BYTES))
    for block in csv_records.blocks(pieces, dialect, file.name, skip=skip, complete=complete):
        broken, records = block.holding(block.quotes.broken), block.records
        too_wide = block.widths(dialect) > MAX_COLUMNS
        for row in np.flatnonzero(~block.empty(dialect, 2)):
            raw, line = records[row].as_py(), int(block.lines[row])
            found = (
                raw.split(dialect.delimiter.encode(), MAX_COLUMNS) if too_wide[row] else csv_records.cells(raw, dialect)
            )
            cells = [cell[: _MAX_NAME_BYTES + 1].decode(errors="replace").strip() for cell in found]
            if any(cells):
                rows.append(Row(raw, cells, line, int(block.lines[row + 1]), bool(broken[row])))
            if len(rows) == _SAMPLE_ROWS or too_wide[row]:
                return dialect, rows
    return dialect, rows


def _score(dialect: Dialect, rows: Sequence[Row], usual: str) -> tuple[float, bool]:
    """How well a delimiter fits: the share of rows that it gives one width, and whether it wins a tie."""
    width = width_of(rows)
    if width < 2:
        return (0.5 if dialect.delimiter == usual and not any(row.broken for row in rows) else 0), False
    even = [row for row in rows if len(row.cells) == width and not row.broken]
    share = len(even) / len(rows)
    if even and len(rows[0].cells) == 1 and not header_row(rows):
        share /= 3
    elif len(even) > 1:
        # Rows above the table do not count against it.
        share = len(even) / (len(rows) - header_row(rows))
    # Commas in numbers and prose can be as regular as the delimiter between them. Those in a header are not.
    commas_divide = re.search(",[^ 0-9]", rows[0].cells[0])
    return share, dialect.delimiter == usual != "," or (dialect.delimiter in ";\t" and not commas_divide)


def _layout(rows: Sequence[Row], dialect: Dialect, options: Options, file: File, skip: int) -> TableLayout:
    guessing = options.skip_lines is None
    if guessing and rows[0].raw.startswith(b"```"):
        reason = "the line is a Markdown code fence. Remove the fences above and below the table."
        raise InputError(reason, file=file.name, line=rows[0].line)
    place = header_row(rows) if guessing and options.header else 0
    first, body = rows[place], rows[place + options.header :]

    def refuse(reason: str) -> InputError:
        return InputError(reason, file=file.name, line=first.line)

    if len(first.cells) > MAX_COLUMNS:
        raise refuse(f"the row has more than {MAX_COLUMNS:,} cells, and each is a field. Check --delimiter.")
    numeric = numeric_columns(body)
    heads = first.cells if options.header else [""] * width_of(rows)
    if options.header:
        if fault := encoding.fault(first.raw):
            raise refuse(fault)
        if max(map(len, csv_records.cells(first.raw, dialect))) > _MAX_NAME_BYTES:
            raise refuse(f"a name is longer than {_MAX_NAME_BYTES >> 10} KiB. If the row is data, pass --no-header.")
        if first.broken:
            raise refuse(
                "a quote in the header is not closed where its cell ends. Fix it, or check --quote and --skip-lines."
            )
        if guessing and (doubt := objection(first, body, numeric)):
            raise refuse(f"{doubt} If it is the header, pass --skip-lines {first.line - 1}.")
    count, width = len(heads), width_of(body) or len(heads)
    while count > 1 and not heads[count - 1] and not any(any(row.cells[count - 1 : count]) for row in body):
        count -= 1
    if width < count or any(any(row.cells[count:]) for row in body if len(row.cells) == width):
        width = len(heads)
    names = names_of(heads[:count])
    # Without a header, one row could begin each cell with a space by chance.
    padded = all(_is_padded(row, count, dialect) for row in ([first] if options.header else rows) if len(row.cells) > 1)
    padded &= count > 1
    doubts = {}
    if options.quote is None and sum(bool(re.match("'.*'$", cell)) for cell in first.cells) * 2 >= first.filled:
        doubts["--quote"] = (
            f"line {first.line} has cells in single quotes. Pass --quote \"'\" if they enclose cells, or --quote '\"' "
            "if they are text."
        )
    if options.header and guessing and (doubt := _header_doubt(first, body, names)):
        doubts["--no-header"] = f"{doubt} If line {first.line} is the header, pass --skip-lines {first.line - 1}."
    if place and may_be_sparse_header(rows[place - 1], first, body):
        line = rows[place - 1].line
        doubts["--no-header"] = (
            f"line {line} has empty names, or is a title. If it is the header, pass --skip-lines {line - 1}, if it is "
            f"a title, --skip-lines {first.line - 1}, and if it is data, --no-header."
        )
    header, top, units = b"", skip, None
    if options.header:
        header, top, skip = first.raw.strip(b"\r\n"), first.line - 1, first.next_line - 1
        units = _units(body, names, options)
    decimal = _decimal_mark(numeric, names, dialect, options)
    return TableLayout(dialect, names, header, width, skip, padded, decimal, units, top, tuple(numeric), doubts, {})


def _is_padded(row: Row, count: int, dialect: Dialect) -> bool:
    return all(cell.startswith(b" ") for cell, _ in csv_records.written(row.raw, dialect)[1:count])


def _header_doubt(first: Row, body: Sequence[Row], names: Sequence[str]) -> str | None:
    """Why the row that would give the names may be something else, if it may."""
    giving = f"line {first.line} would give the names of the fields ({', '.join(names)[:60]!r})"
    if (place := unnamed_column(first, body)) is not None:
        return f"{giving}, but has none for column {place + 1}. Name that, or if the row is data, pass --no-header."
    if looks_like_data(first, body):
        return f"{giving}, but looks like the rows below it. If it is data, pass --no-header."
    if body and has_usual_names(body[0]) and not has_usual_name(first.cells):
        line = body[0].line
        return f"{giving}, but line {line} looks more like the header. To begin there, pass --skip-lines {line - 1}."
    return None


def _units(body: Sequence[Row], names: Sequence[str], options: Options) -> int | None:
    """The line of a first row with words, such as units, over every column of numbers. It would make them text."""
    if len(body) < 3 or len(body[0].cells) < len(names):
        return None
    columns = [one for one in numeric_columns(body[1:]) if one < len(names) and names[one] not in options.types]
    cells = [body[0].cells[column] for column in columns if body[0].cells[column] not in MISSING]
    if any(re.search("^[-+.,]*[0-9]|(?i:^-?(nan|inf))", cell) for cell in cells):
        return None
    alone = len(cells) == body[0].filled < len(names) - 1
    return body[0].line if len(cells) > 1 or alone or any(cell[0] in "([" for cell in cells) else None


def _decimal_mark(
    numeric: dict[int, list[str]], names: Sequence[str], dialect: Dialect, options: Options
) -> DecimalMark:
    if options.decimal:
        return DecimalMark(options.decimal, True, options.decimal == ",")
    shown = {
        mark
        for column, cells in numeric.items()
        if column < len(names) and str(options.types.get(names[column])) != "string"
        for mark, other in (".,", ",.")
        if all(map(_NUMBER[mark].fullmatch, cells))
        and any(mark in cell and not _NUMBER[other].fullmatch(cell) for cell in cells)
    }
    semicolons = dialect.delimiter == ";"
    return DecimalMark(shown.pop() if shown == {"."} or (shown == {","} and semicolons) else None, False, semicolons)
