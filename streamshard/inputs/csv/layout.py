"""What the start of a CSV file shows: its delimiter, its header, what stands above that, and its decimal mark."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from streamshard.errors import InputError
from streamshard.inputs import encoding, lines
from streamshard.inputs.csv import records as csv_records
from streamshard.inputs.csv.records import Dialect
from streamshard.inputs.csv.values import MISSING, Marks, number
from streamshard.inputs.files import File, opened
from streamshard.inputs.parts import Options, Request

MAX_COLUMNS = 50_000

_DELIMITERS = ",\t;|"
_SAMPLE_BYTES = 128 << 10
_SAMPLE_ROWS = 200
_NUMBER = {mark: re.compile(number(mark)) for mark in ".,"}
_ANY_NUMBER = re.compile(f"{number('.')}|{number(',')}")
_SEPARATOR_LINE = re.compile(rb'(?:\xef\xbb\xbf)?"?sep=([\t -!#-~])"?[,;]*[\r\n]', re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: tuple[str, ...]
    header: bytes  # as it is written, without its line end
    width: int  # the cells in a usual row, which a trailing delimiter makes more than the names
    skip: int  # the lines before the first sample
    padded: bool  # whether a space follows each delimiter
    marks: Marks
    units: int | None  # the line of a second header row


@dataclass(frozen=True)
class _Row:
    raw: bytes
    cells: list[str]
    line: int
    next_line: int
    broken: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def layout_of(file: File, options: Options, usual: str) -> Layout | None:
    """None if the file has no rows. `usual` is the delimiter that the file's name suggests."""
    size = _SAMPLE_BYTES
    while True:
        sample, complete = _sample(file, options, size)
        stated = _SEPARATOR_LINE.match(sample)
        skip = int(bool(stated)) if options.skip_lines is None else options.skip_lines
        given = options.delimiter or (stated[1].decode() if stated else None)
        readings = [
            _rows(sample, complete, Dialect(one), file, skip) for one in given or usual + _DELIMITERS.replace(usual, "")
        ]
        dialect, rows = max(readings, key=lambda reading: _score(reading[0], reading[1], usual))
        if complete or len(rows) > 3 or size > csv_records.MAX_RECORD_BYTES:
            break
        size *= 8
    if not rows and not complete:
        reason = f"no row ends in its first {size >> 20} MiB. Look for a quote that is never closed, or check --format."
        raise InputError(reason, file=file.name)
    if dialect.lenient and b'"' in sample:
        unquoted = _rows(sample, complete, Dialect("\t", quoting=False), file, skip)
        if _quotes_are_text(rows, unquoted[1]):
            dialect, rows = unquoted
    return _layout(rows, dialect, options, file) if rows else None


def recognises(delimiters: str, start: bytes) -> bool:
    """Whether a file begins with a row of plain names and rows of the same width."""
    text = start.decode(lines.encoding_of(start), "replace").lstrip("\ufeff")
    for delimiter in delimiters:
        name = r'"?\w[\w .()/%-]{0,40}"?'
        if re.match(f"{name}(?:[{delimiter}]{name})+[\r\n]", text):
            rows = _rows(text.encode(), False, Dialect(delimiter), File("", "", 0), 0)[1]
            return len(rows) > 1 and len({len(row.cells) for row in rows}) == 1
    return False


def _sample(file: File, options: Options, size: int) -> tuple[bytes, bool]:
    with opened(file) as stream:
        pieces = filter(None, lines.pieces(stream, lines.whole(file)[0], Request(chunk_bytes=size, options=options)))
        return next(pieces, b""), next(pieces, None) is None


def _rows(sample: bytes, complete: bool, dialect: Dialect, file: File, skip: int) -> tuple[Dialect, list[_Row]]:
    """The first rows that are not empty."""
    rows: list[_Row] = []
    # The space stands for the rest of the file, so that the sample's last row is not taken for a whole one.
    for block in csv_records.blocks([sample, b"" if complete else b" "], dialect, file.name, skip=skip):
        if not complete and block.stop > len(sample):
            break
        broken = block.holding(block.quotes.broken)
        for row, record in enumerate(block.records):
            raw, line = record.as_py(), int(block.lines[row])
            cells = [cell.decode(errors="replace").strip() for cell in csv_records.cells(raw, dialect)]
            if any(cells):
                rows.append(_Row(raw, cells, line, int(block.lines[row + 1]), bool(broken[row])))
            if len(rows) == _SAMPLE_ROWS:
                return dialect, rows
    return dialect, rows


def _width(rows: Sequence[_Row]) -> int:
    """The commonest number of cells; of equals, the earliest that is more than one."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width > 1), default=0)


def _score(dialect: Dialect, rows: Sequence[_Row], usual: str) -> tuple[float, bool]:
    """The right delimiter gives the header and the rows one width. A single column may hold any other in its text."""
    width = _width(rows)
    if width < 2:
        return (0.5 if dialect.delimiter == usual and not any(row.broken for row in rows) else 0), False
    even = [row for row in rows if len(row.cells) == width and not row.broken]
    share = len(even) / len(rows)
    if even and len(rows[0].cells) == 1 and not _header_row(rows):
        share /= 3
    elif even and len(even) > 1:
        # Rows above the table do not count against it.
        share = len(even) / (len(rows) - _header_row(rows))
    # Commas in numbers and prose can be as regular as the delimiter between them. Those in a header are not.
    commas_divide = re.search(",[^ 0-9]", rows[0].cells[0])
    return share, dialect.delimiter == usual != "," or (dialect.delimiter in ";\t" and not commas_divide)


def _quotes_are_text(quoted: Sequence[_Row], unquoted: Sequence[_Row]) -> bool:
    """A writer that quotes leaves no stray quote, and its rows are seldom even when a cell's tabs are counted."""
    if len({len(row.cells) for row in unquoted}) > 1 or _width(unquoted) < 2:
        return False
    stray = any('"' in cell and not re.fullmatch('"(?:[^"]|"")*"', cell) for row in unquoted for cell in row.cells)
    return stray or len(quoted) != len(unquoted)


def _numeric_columns(rows: Sequence[_Row]) -> dict[int, list[str]]:
    width = _width(rows)
    columns = zip(*(row.cells for row in rows if len(row.cells) == width), strict=True)
    present = ([cell for cell in column if cell not in MISSING] for column in columns)
    return {place: cells for place, cells in enumerate(present) if cells and all(map(_ANY_NUMBER.fullmatch, cells))}


def _header_row(rows: Sequence[_Row]) -> int:
    """Rows are passed over as a title only if they are narrower than the table and something else sets them apart."""
    width = _width(rows)
    most = max(row.filled for row in rows if len(row.cells) == width)
    for least in (most, most - 1):
        place = next(place for place, row in enumerate(rows) if row.filled >= least)
        if not 0 < place <= 50 or least < 2:
            continue
        above, header, below = rows[:place], rows[place], rows[place + 1 :]
        titled = all(row.filled == 1 and row.cells[0] for row in above)
        apart = header.line > above[-1].next_line and not (below and below[0].line > header.next_line)
        if any(map(_ANY_NUMBER.fullmatch, header.cells)):
            if titled and apart and not _ANY_NUMBER.fullmatch(header.cells[0]):
                return place
            continue
        worded = titled and re.search("[ #:]", above[0].cells[0]) and b", " not in header.raw
        over_numbers = any(
            header.cells[column : column + 1] not in ([one] for one in MISSING) for column in _numeric_columns(below)
        )
        if apart or over_numbers or (worded and all(len(row.cells) == width for row in below)):
            return place
    return 0


def _layout(rows: Sequence[_Row], dialect: Dialect, options: Options, file: File) -> Layout:
    guessing = options.skip_lines is None
    if guessing and rows[0].raw.startswith(b"```"):
        reason = "the line is a Markdown code fence. Remove the fences above and below the table."
        raise InputError(reason, file=file.name, line=rows[0].line)
    place = _header_row(rows) if guessing and options.header else 0
    first, body = rows[place], rows[place + options.header :]

    def refuse(reason: str) -> InputError:
        return InputError(reason, file=file.name, line=first.line)

    if len(first.cells) > MAX_COLUMNS:
        raise refuse(f"the row has more than {MAX_COLUMNS:,} cells, and each is a field. Check --delimiter.")
    numeric = _numeric_columns(body)
    heads = first.cells if options.header else [""] * _width(rows)
    if options.header:
        if fault := encoding.fault(first.raw):
            raise refuse(fault)
        if first.broken:
            raise refuse("a quote in the header is not closed where its cell ends. Fix it, or pass --skip-lines N.")
        if guessing and (doubt := _doubt(first, body, numeric)):
            raise refuse(f"{doubt} If it is the header, pass --skip-lines {first.line - 1}.")
    count, width = len(heads), _width(body) or len(heads)
    while count > 1 and not heads[count - 1] and not any(any(row.cells[count - 1 : count]) for row in body):
        count -= 1
    if width < count or any(any(row.cells[count:]) for row in body if len(row.cells) == width):
        width = len(heads)
    names = _names(heads[:count])
    written = csv_records.cells(first.raw, Dialect(dialect.delimiter, quoting=False))[1:count]
    padded = bool(written) and all(cell.startswith(b" ") for cell in written)
    header, skip = (first.raw.strip(b"\r\n"), first.next_line - 1) if options.header else (b"", first.line - 1)
    units = _units(body, names, options) if options.header else None
    return Layout(dialect, names, header, width, skip, padded, _marks(numeric, names, dialect, options), units)


def _doubt(first: _Row, body: Sequence[_Row], numeric: dict[int, list[str]]) -> str | None:
    sparse = first.cells[0] and 2 * first.filled <= len(first.cells)
    apart = len(body) > 1 and body[0].line > first.next_line and body[1].line == body[0].next_line
    like_title = (sparse and body and body[0].filled >= 2 * first.filled) or (apart and len(first.cells) == 1)
    if like_title and not any(map(_ANY_NUMBER.fullmatch, body[0].cells)):
        return "the row looks like a title. Pass --skip-lines N, the number of lines above the header."
    heads = [first.cells[column] for column in numeric if column < len(first.cells)]
    if not heads or not all(map(_ANY_NUMBER.fullmatch, heads)):
        return None
    counted = len(heads) > 1 and heads == [str(place) for place in range(len(heads))]
    years = all(re.fullmatch("(19|20)[0-9][0-9]", cell) for cell in heads) and not any(
        re.fullmatch("(19|20)[0-9][0-9]", cells[0]) for cells in numeric.values()
    )
    return None if counted or years else "the row holds numbers, like those below it. If it is data, pass --no-header."


def _names(heads: Sequence[str]) -> tuple[str, ...]:
    names, written = dict[str, None](), set(heads)
    repeats = collections.Counter[str]()
    for place, head in enumerate(heads, 1):
        name = stem = head or f"column_{place}"
        while name in names or (name != head and name in written):
            repeats[stem] += 1
            name = f"{stem}_{repeats[stem] + 1}"
        names[name] = None
    return tuple(names)


def _units(body: Sequence[_Row], names: Sequence[str], options: Options) -> int | None:
    """A first row with words over every column of numbers would turn them all into text."""
    if len(body) < 3 or len(body[0].cells) < len(names):
        return None
    columns = [one for one in _numeric_columns(body[1:]) if one < len(names) and names[one] not in options.types]
    cells = [body[0].cells[column] for column in columns if body[0].cells[column] not in MISSING]
    if any(re.search("^[-+.,]*[0-9]|(?i:^-?(nan|inf))", cell) for cell in cells):
        return None
    return body[0].line if len(cells) > 1 or any(cell[0] in "([" for cell in cells) else None


def _marks(numeric: dict[int, list[str]], names: Sequence[str], dialect: Dialect, options: Options) -> Marks:
    if options.decimal:
        return Marks(options.decimal, True, options.decimal == ",")
    shown = {
        mark
        for column, cells in numeric.items()
        if column < len(names) and str(options.types.get(names[column])) != "string"
        for mark, other in (".,", ",.")
        if all(map(_NUMBER[mark].fullmatch, cells))
        and any(mark in cell and not _NUMBER[other].fullmatch(cell) for cell in cells)
    }
    semicolons = dialect.delimiter == ";"
    return Marks(shown.pop() if shown == {"."} or (shown == {","} and semicolons) else None, False, semicolons)
