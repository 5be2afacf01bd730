"""What the start of a CSV file shows: its delimiter, its header, what stands above that, and its decimal mark."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import encoding, lines
from streamshard.inputs.csv import header, quotes, records
from streamshard.inputs.csv.header import Row, width_of
from streamshard.inputs.csv.records import Dialect
from streamshard.inputs.csv.values import DecimalMark, number_pattern
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import Slice
from streamshard.inputs.options import Options

MAX_COLUMNS = 50_000

_DELIMITERS = ",\t;|"
_FIRST_BYTES = 128 << 10
_FIRST_ROWS = 1000
_JUDGED_ROWS = 200  # for the header and the types of the columns
_MAX_NAME_CHARACTERS = 16 << 10  # No more of a cell than this is looked at.
_PIECE_BYTES = 4 << 20
_NUMBER = {mark: re.compile(number_pattern(mark)) for mark in ".,"}
_SEPARATOR_LINE = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([\t -!#-~])"?[,;]*[\r\n]', re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    """How one CSV file is written: everything that is needed to read any slice of it."""

    dialect: Dialect
    is_quoted: bool  # whether its writer is known to put cells in quotes
    names: tuple[str, ...]
    header: bytes  # as it is written, without its line end
    width: int  # the cells in a usual row, which a trailing delimiter makes more than the names
    titles: int  # the rows that were found above the header
    skip: int  # the lines before the first sample
    units: int | None  # the line of a second header row
    numeric: tuple[int, ...]  # the places of the columns that begin with numbers
    decimal: DecimalMark


def layout_of(file: File, options: Options, suggested: str) -> TableLayout | None:
    """The layout that a file's first rows show, if it has any. `suggested` is the delimiter of its format."""
    start = _FirstRows.of(file, options, suggested)
    dialect, rows = _best_reading(start, options, suggested)
    if not rows:
        return None
    if options.skip_lines is None and rows[0].raw.startswith(b"```"):
        reason = "the line is a Markdown code fence. Remove the fences above and below the table."
        raise InputError(reason, file=file.name, line=rows[0].line)
    titles = _count_titles(rows, options)
    is_quoted: bool | None = True
    if dialect.delimiter == "\t" and options.quote is None:
        numeric = header.numeric_columns(rows[titles + 1 : _JUDGED_ROWS])
        is_quoted = quotes.tsv_is_quoted(rows[titles:], len(rows[titles].cells) or width_of(rows), numeric)
        if is_quoted is False:
            dialect = replace(dialect, quote="")
            rows = start.rows(dialect)
    if _is_padded(rows[titles:], dialect, options):
        dialect = replace(dialect, padded=True)
        rows = start.rows(dialect)

    first = rows[titles]
    body_start = titles + 1 if options.header else titles
    body = rows[body_start:_JUDGED_ROWS]
    if objection := _objection(first, body, options):
        raise InputError(objection, file=file.name, line=first.line)
    heads = first.cells if options.header else [""] * width_of(body)
    names, width = _names_and_width(heads, body)
    numeric = header.numeric_columns(body)
    undeclared = [place for place, name in enumerate(names) if name not in options.types]
    return TableLayout(
        dialect=dialect,
        is_quoted=bool(is_quoted),
        names=names,
        header=first.raw.strip(b"\r\n") if options.header else b"",
        width=width,
        titles=titles,
        skip=first.next_line - 1 if options.header else start.skip,
        units=header.line_of_units(body, undeclared) if options.header else None,
        numeric=tuple(place for place in numeric if place < len(names)),
        decimal=_decimal_mark(numeric, names, dialect, options),
    )


def recognises(delimiters: str, start: bytes) -> bool:
    """Whether a file begins with a row of plain names and rows of the same width."""
    text = start.decode(encoding.of_start(start), "replace").lstrip("\ufeff")
    name = r'"?\w[\w .()/%-]{0,40}"?'
    for delimiter in delimiters:
        if re.match(f"{name}(?:[{delimiter}]{name})+[\r\n]", text):
            first_rows = _FirstRows(file="", text=text.encode(), complete=False, skip=0, delimiter=delimiter)
            rows = first_rows.rows(Dialect(delimiter))
            return len(rows) > 1 and len({len(row.cells) for row in rows if row.cells}) == 1
    return False


@dataclass(frozen=True)
class _FirstRows:
    """The start of a file as UTF-8."""

    file: str
    text: bytes
    complete: bool  # whether that is all of the file
    skip: int  # the lines to pass over
    delimiter: str | None  # that of --delimiter, or of a first line such as "sep=;"

    @staticmethod
    def of(file: File, options: Options, suggested: str) -> _FirstRows:
        """Reads enough of the file to hold a few rows, however long they are."""
        size = _FIRST_BYTES
        while True:
            with opened(file) as stream:
                pieces = lines.pieces(stream, Slice.whole(file), replace(options, chunk_bytes=size))
                text = next(pieces, b"")
                complete = not any(pieces)
            stated = _SEPARATOR_LINE.match(text)
            skip = int(bool(stated)) if options.skip_lines is None else options.skip_lines
            delimiter = options.delimiter or (stated[1].decode() if stated else None)
            if (delimiter or suggested) == options.quote:
                advice = "Name another quote, or pass --delimiter."
                raise SettingsError(f"--quote names the delimiter of {file.name}. {advice}")
            start = _FirstRows(file.name, text, complete, skip, delimiter)
            if complete:
                return start
            rows = start.rows(_dialect(delimiter or suggested, options), most=4)
            if len(rows) == 4 or (rows and size > records.MAX_RECORD_BYTES):
                return start
            if size > records.MAX_RECORD_BYTES:
                advice = "Close any open quote, or check --quote and --format."
                raise InputError(f"no row ends in its first {size >> 20} MiB. {advice}", file=file.name)
            size = min(8 * size, records.MAX_RECORD_BYTES + _PIECE_BYTES)

    def rows(self, dialect: Dialect, most: int = _FIRST_ROWS) -> list[Row]:
        """The first rows that are not empty."""
        rows: list[Row] = []
        pieces = (self.text[place : place + _PIECE_BYTES] for place in range(0, len(self.text), _PIECE_BYTES))
        for block in records.blocks(pieces, dialect, self.file, skip=self.skip, complete=self.complete):
            for row in np.flatnonzero(~block.empty(dialect, width=2)).tolist():
                written = block.cells[block.first_cells[row] : block.first_cells[row + 1]]
                cells = [cell[: _MAX_NAME_CHARACTERS + 1].strip() for cell in written[: MAX_COLUMNS + 1].to_pylist()]
                if any(cells) or not cells:
                    rows.append(Row(block.raw[row].as_py(), cells, int(block.lines[row]), int(block.lines[row + 1])))
                if len(rows) == most:
                    return rows
        return rows


def _dialect(delimiter: str, options: Options) -> Dialect:
    """The dialect with this delimiter, and the quote of --quote if that is given."""
    return Dialect(delimiter) if options.quote is None else Dialect(delimiter, options.quote)


def _count_titles(rows: Sequence[Row], options: Options) -> int:
    """How many rows stand above the header. None are sought under --skip-lines or --no-header."""
    return header.count_titles(rows[:_JUDGED_ROWS]) if options.header and options.skip_lines is None else 0


def _best_reading(start: _FirstRows, options: Options, suggested: str) -> tuple[Dialect, list[Row]]:
    """The dialect that gives the most rows the width of the first, and its rows. A tie is refused."""
    if start.delimiter:
        dialect = _dialect(start.delimiter, options)
        return dialect, start.rows(dialect)
    others = [one for one in _DELIMITERS if one not in (suggested, options.quote) and one.encode() in start.text]
    readings = {one: start.rows(_dialect(one, options)) for one in [suggested, *others]}
    if not readings[suggested]:
        return _dialect(suggested, options), []
    shares = {one: _even_share(rows, one, options) for one, rows in readings.items()}
    best = max(shares, key=shares.__getitem__)
    rivals = [one for one in shares if one != best and shares[one] == shares[best] > 0]
    # Commas in prose and in numbers can be as regular as a delimiter, and tabs cannot.
    if "\t" in (best, *rivals):
        best = "\t"
        rivals = []
    if not shares[best]:
        best = suggested
        name = readings[suggested][0].raw.strip().rstrip(_DELIMITERS.encode())
        if len(readings[suggested][0].cells) == width_of(readings[suggested]) == 1:
            rivals = [one for one in others if re.fullmatch(rb'[^"]*[%b][^ "][^"]*' % one.encode(), name)]
    elif best not in (suggested, "\t"):
        # One column of prose has commas too, but then a space follows them, or no row of names stands above.
        signs_of_prose = _is_padded(readings[best], Dialect(best), options) + (not options.header)
        if signs_of_prose >= (1 if suggested == "\t" else 2):
            rivals.append(suggested)
    if rivals:
        reason = f"its delimiter may be {best!r} or {rivals[0]!r}. Pass --delimiter CHAR."
        raise InputError(reason, file=start.file)
    return _dialect(best, options), readings[best]


def _even_share(rows: Sequence[Row], delimiter: str, options: Options) -> float:
    """The share of the table's rows that are as wide as its first. It is 0 for one column, or for half or less."""
    table = rows[_count_titles(rows, options) : _JUDGED_ROWS]
    # A quote may be text, which is settled later.
    widths = [len(row.cells) or row.raw.count(delimiter.encode()) + 1 for row in table]
    if not widths or widths[0] < 2:
        return 0
    # Only the header, or only the rows, may have a trailing delimiter.
    share = sum(width > 1 and abs(width - widths[0]) <= 1 for width in widths) / len(widths)
    return share if share > 0.5 else 0


def _is_padded(table: Sequence[Row], dialect: Dialect, options: Options) -> bool:
    """Whether a space follows each delimiter of the header, or where there is none, of every row."""
    delimiter = dialect.delimiter.encode()
    text = table[0].raw if options.header else b"".join(row.raw for row in table)
    if quote := re.escape(dialect.quote.encode()):
        text = re.sub(rb"%b[^%b]*%b" % (quote, quote, quote), b"x", text)
    followers = set(re.findall(rb"%b([^\r\n])" % re.escape(delimiter), text))
    return delimiter != b" " and followers == {b" "}


def _objection(first: Row, body: Sequence[Row], options: Options) -> str | None:
    """Why a table cannot be read with this first row, if it cannot."""
    if len(first.cells) > MAX_COLUMNS:
        return f"the row has more than {MAX_COLUMNS:,} cells, and each is a field. Check --delimiter."
    if options.header and (fault := encoding.fault(first.raw)):
        return fault
    if not first.cells and (options.header or not width_of(body)):
        return "a quote in the row is not closed where its cell ends. Fix it, or check --quote and --skip-lines."
    in_single_quotes = [cell for cell in first.cells if re.match("'.*'$", cell)]
    if options.quote is None and 2 * len(in_single_quotes) >= first.filled > 0:
        return "the row has cells in single quotes. Pass --quote \"'\" if they enclose cells, or else --quote '\"'."
    if not options.header:
        return None
    if max(map(len, first.cells)) > _MAX_NAME_CHARACTERS:
        return f"a name is longer than {_MAX_NAME_CHARACTERS:,} characters. If the row is data, pass --no-header."
    if options.skip_lines is None and (doubt := header.doubt(first, body)):
        giving = f"the row would give the names of the fields ({', '.join(first.cells)[:60]!r})"
        return f"{giving}, but {doubt} If it is the header, pass --skip-lines {first.line - 1}."
    return None


def _names_and_width(heads: list[str], body: Sequence[Row]) -> tuple[tuple[str, ...], int]:
    """The names of the columns, less empty ones at the end, and the number of cells in a usual row."""
    count = len(heads)
    while count > 1 and not heads[count - 1] and not any(any(row.cells[count - 1 : count]) for row in body):
        count -= 1
    width = width_of(body)
    if width < count or any(any(row.cells[count:]) for row in body if len(row.cells) == width):
        width = len(heads)
    return header.names_of(heads[:count]), width


def _decimal_mark(
    numeric: dict[int, list[str]], names: Sequence[str], dialect: Dialect, options: Options
) -> DecimalMark:
    """The mark that --decimal names, or that the columns of numbers agree on."""
    if options.decimal:
        return DecimalMark(options.decimal, certain=True, comma_is_usual=options.decimal == ",")
    shown = set()
    for place, cells in numeric.items():
        if place < len(names) and str(options.types.get(names[place])) != "string":
            fitting = [mark for mark, pattern in _NUMBER.items() if all(map(pattern.fullmatch, cells))]
            if len(fitting) == 1:
                shown.add(fitting[0])
    has_semicolons = dialect.delimiter == ";"
    is_shown = shown == {"."} or (shown == {","} and has_semicolons)
    return DecimalMark(shown.pop() if is_shown else None, comma_is_usual=has_semicolons)
