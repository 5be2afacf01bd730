"""CSV and TSV: each row that is not empty is a sample, and each column a field."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import math
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamshard.errors import InputError
from streamshard.format.summary import Summary
from streamshard.inputs import lines
from streamshard.inputs.csv import records as csv_records
from streamshard.inputs.csv import values as csv_values
from streamshard.inputs.csv.header import has_usual_name
from streamshard.inputs.csv.layout import TableLayout, recognises
from streamshard.inputs.csv.records import Positions, Records
from streamshard.inputs.csv.survey import surveyed
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import BadRow, Chunk, Format, Item, LazyChunk, Slice
from streamshard.inputs.options import CHUNK_BYTES, Options

_Faults = dict[int, InputError]  # By record of the block.
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_CODE = r"^\s*(0\d+|\+\d+|\d{20,})\s*$"  # Digits that show a column to be no numbers, whatever its other cells are.
_COMPARED_FILES = 256
_COMPARED_BYTES = 8 << 20
_SURVEYS_AT_ONCE = 8
_NAMED_FILES = 5  # in warnings of one kind


@dataclass(frozen=True)
class _Detail:
    layout: TableLayout | None = None  # once it is known
    first_line: int = 1
    texts: tuple[str, ...] = ()  # the columns that are text in all files


def split(usual: str, file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a large file between rows. That takes a pass from its start, since a line end may be inside quotes."""
    if file.size <= slice_bytes or not lines.can_be_entered(file, options):
        return [Slice.whole(file)]
    layout, cuts = _survey(usual, options, file, slice_bytes)
    pairs = itertools.pairwise([(0, 1), *cuts, (file.size, 0)])
    return [Slice(file, start, stop, stop - start, _Detail(layout, line)) for (start, line), (stop, _) in pairs]


def _survey(
    usual: str, options: Options, file: File, slice_bytes: int = 0, cancelled: Callable[[], bool] = bool
) -> tuple[TableLayout | None, list[tuple[int, int]]]:
    # A fault is reported by the slice that holds it, after the work before it is done.
    with contextlib.suppress(InputError):
        return surveyed(file, options, usual, slice_bytes, cancelled)
    return None, []


def agree(usual: str, slices: Sequence[Slice], options: Options) -> list[Slice]:
    """Gives each slice its layout and the columns that are text in all files. Refuses a file that leaves a doubt."""
    ended = threading.Event()

    def settled(slice: Slice) -> Slice:
        detail = slice.detail or _Detail(_survey(usual, options, slice.file, 0, ended.is_set)[0])
        return replace(slice, detail=detail)

    with ThreadPoolExecutor(_SURVEYS_AT_ONCE) as pool:
        try:
            slices = list(pool.map(settled, slices))
        finally:
            ended.set()  # Or Ctrl-C would wait for the end of each large file.
    tables = [(slice.file, slice.detail.layout) for slice in slices if slice.start == 0]
    known = [(file, layout) for file, layout in tables if layout]
    _refuse_doubts(known, options)
    _warn_of_omissions(known)
    texts = _text_columns(tables, options)
    return [replace(slice, detail=replace(slice.detail, texts=texts)) for slice in slices]


def _refuse_doubts(tables: Sequence[tuple[File, TableLayout]], options: Options) -> None:
    headers = collections.Counter(layout.names for _, layout in tables)
    for file, layout in tables:
        doubts = dict(layout.doubts)
        first_file, first = tables[0]
        is_other = 2 * len({*layout.names} & {*first.names}) < min(len(layout.names), len(first.names))
        # Files that have no header seldom all begin with the same row.
        if headers[layout.names] == len(tables) > 1:
            doubts.pop("--no-header", None)
        elif is_other and options.skip_lines is None and not layout.numeric and not has_usual_name(layout.names):
            doubts["--no-header"] = (
                f"line {layout.top + 1} would give the names of the fields ({', '.join(layout.names)[:60]!r}), but "
                f"{first_file.name} has others. If no file has a header, pass --no-header, and if each has its own, "
                f"--skip-lines {layout.top}."
            )
        for flag in ("--delimiter", "--quote", "--no-header"):  # Each may be the cause of those after it.
            if flag in doubts:
                raise InputError(doubts[flag], file=file.name)


def _warn_of_omissions(tables: Sequence[tuple[File, TableLayout]]) -> None:
    """Names the titles and the empty rows that are left out."""
    told = dict[str, list[str]]()
    for file, layout in tables:
        for kind, note in layout.notes.items():
            told.setdefault(kind, []).append(f"{file.name}: {note}")
    for found in told.values():
        messages = found[:_NAMED_FILES]
        if len(found) > _NAMED_FILES:
            messages[-1] += f" The like holds for {len(found) - _NAMED_FILES:,} more of the files."
        for message in messages:
            warnings.warn(message, stacklevel=1)


def _text_columns(files: Sequence[tuple[File, TableLayout | None]], options: Options) -> tuple[str, ...]:
    """The columns to read as text in all files: those that are text where first filled, or have codes like 007."""
    compared, is_text = files[:: -(-len(files) // _COMPARED_FILES)], dict[str, bool]()
    for file, layout in compared if len(files) > 1 else ():
        size = _COMPARED_BYTES // len(compared) if is_text else CHUNK_BYTES
        # A fault is reported by the slice that holds it.
        with contextlib.suppress(InputError):
            table = (
                _first_table(file, layout, replace(options, chunk_bytes=size), Summary()) if layout else pa.table({})
            )
            for name, column in zip(table.column_names, table.columns, strict=True):
                if column.type == pa.string():
                    is_text[name] = is_text.get(name, True) or pc.any(pc.match_substring_regex(column, _CODE)).as_py()
                elif column.type != pa.null():
                    is_text.setdefault(name, False)
    return tuple(name for name, text in is_text.items() if text)


def read(usual: str, slice: Slice, options: Options) -> Iterator[Item]:
    detail, file = slice.detail or _Detail(), slice.file.name
    layout = detail.layout or surveyed(slice.file, options, usual)[0]
    if layout is None:
        return
    top_types: list[pa.Schema] = []

    def decode(block: Records, done: int, earlier: Summary) -> Iterator[BadRow | Chunk]:
        types = earlier.schema
        # Where no earlier rows give the types, the top of the file does.
        if not types and block.lines[0] != layout.skip + 1:
            if not top_types:
                top_types.append(_first_table(slice.file, layout, options, earlier).schema)
            types = top_types[0]
        table, numbers, bad_rows = _table(block, layout, types, earlier, options, file, detail.texts)
        yield from bad_rows
        yield Chunk(table, file, numbers.item, "line", layout.names, done)

    for block, done in _blocks(slice, layout, options):
        yield LazyChunk(functools.partial(decode, block, done))


def _blocks(slice: Slice, layout: TableLayout, options: Options) -> Iterator[tuple[Records, int]]:
    with opened(slice.file) as stream:
        pieces, skip = lines.pieces(stream, slice, options), 0 if slice.start else layout.skip
        first_line = (slice.detail or _Detail()).first_line
        for block in csv_records.blocks(pieces, layout.dialect, slice.file.name, first_line, skip):
            yield block, slice.bytes_read(stream)


def _first_table(file: File, layout: TableLayout, options: Options, earlier: Summary) -> pa.Table:
    """The samples of a file's first chunk, less the bad ones."""
    for block, _ in _blocks(Slice.whole(file), layout, options):
        return _table(block, layout, pa.schema([]), earlier, options, file.name)[0]
    return pa.table({})


def _table(
    block: Records,
    layout: TableLayout,
    types: pa.Schema,
    earlier: Summary,
    options: Options,
    file: str,
    texts: Sequence[str] = (),
) -> tuple[pa.Table, Positions, list[BadRow]]:
    """The block's samples, their lines, and its bad rows."""
    faults: _Faults = {}
    rows, cells = _cells(block, layout, faults)
    if (total := _total(cells, layout, options, block.lines[0] == layout.skip + 1)) is not None:
        faults[rows[-1]] = total
        rows, cells = rows[:-1], [column[:-1] for column in cells]
    known, columns, kept = {field.name: field.type for field in types}, {}, np.ones(len(rows), bool)
    # What is stored already keeps its type.
    stored = {field.name for field in earlier.schema if field.type != pa.null()}
    known.update({name: pa.string() for name in texts if name not in stored})
    for name, column in zip(layout.names, cells, strict=True):
        if not options.wants(name):
            continue
        kind = options.types.get(name, pa.string() if name in options.fields.texts else None)
        try:
            if kind is None:
                typed = csv_values.inferred(column, name, known.get(name, pa.null()), layout.decimal)
            else:
                typed = csv_values.declared(column, name, kind, layout.decimal)
        except InputError as error:
            raise error.at(file, int(block.lines[rows[error.row or 0]])) from None
        columns[name] = typed.values
        for row in np.flatnonzero(typed.bad & kept) if typed.bad is not None else ():
            advice = f"Fix the cell, or pass --type {name}=string or --on-error skip."
            reason = f'"{name}" holds {column[row].as_py()[:40]!r}, {typed.why}. {advice}'
            faults[rows[row]], kept[row] = InputError(reason, field=name), False
    records = block.records
    bad_rows = [
        BadRow(fault.at(file, fault.line or int(block.lines[place])), records[place].as_py().rstrip(b"\r\n"))
        for place, fault in sorted(faults.items())
    ]
    table = pa.table(columns) if columns else pa.table([rows], ["row"]).select([])
    return table if kept.all() else table.filter(kept), block.lines[rows[kept]], bad_rows


def _cells(block: Records, layout: TableLayout, faults: _Faults) -> tuple[Positions, list[pa.Array]]:
    """The records that are sound and not empty, and their named columns as text."""
    records, dialect, count = block.records, layout.dialect, len(layout.names)
    kept = ~block.empty(dialect, layout.width)

    def refuse(rows: csv_values.Mask, reason: str) -> None:
        faults.update(dict.fromkeys(np.flatnonzero(rows & kept).tolist(), InputError(reason)))
        kept[rows] = False

    for row, (reason, below) in lines.faults(records).items():
        faults[row], kept[row] = InputError(reason, line=int(block.lines[row]) + below), False
    unclosed = (
        "a quote opens a cell and is not closed where the cell ends. Close it, and write a quote inside it as "
        f"{2 * dialect.quote}, or if quotes are text, pass --quote none."
    )
    refuse(block.holding(block.quotes.broken), unclosed)
    if layout.units:
        units = "the row has words above columns of numbers, like units or a second header. Remove it, or pass"
        refuse(block.lines[:-1] == layout.units, f"{units} --on-error skip, or --type FIELD=string for those columns.")
    if layout.header and count > 1:
        bare = pc.ascii_rtrim(records.view(pa.string()), "\r\n").view(pa.binary())
        again = pc.is_in(bare, pa.array([layout.header, "\ufeff".encode() + layout.header]))
        refuse(np.asarray(again), "the row repeats the header, as in joined files. Remove it, or pass --on-error skip.")
    widths = block.widths(dialect)
    for width in set(np.unique(widths[kept]).tolist()) - {count, layout.width}:
        refuse(widths == width, _miscount(width, layout))
    odd = kept & ((widths != layout.width) | block.holding(block.quotes.unusual))
    if layout.padded:  # Spaces inside quotes are no padding, and Arrow would not show which they are.
        odd |= kept & block.holding(block.quotes.edges)
    if odd.any():
        written = records.filter(odd).to_pylist()
        plain = [csv_records.rewritten(record, dialect, layout.width, layout.padded) for record in written]
        records = pc.replace_with_mask(records, pa.array(odd), pa.array(plain, pa.binary()))
    rows, columns = np.flatnonzero(kept), _parse(records.filter(kept), layout)
    if layout.padded:
        columns = [pc.if_else(odd[kept], column, pc.ascii_ltrim(column, " ")) for column in columns]
    beyond = np.zeros(len(rows), bool)
    for column in columns[count:]:
        beyond |= ~lines.blank(column)
    if beyond.any():
        reason = f"the row has a value beyond the last of the {count} named columns. Name its column, or remove it."
        faults.update(dict.fromkeys(rows[beyond].tolist(), InputError(reason)))
        rows, columns = rows[~beyond], [column.filter(~beyond) for column in columns]
    return rows, columns[:count]


def _miscount(width: int, layout: TableLayout) -> str:
    return (
        f"the row has {width} cell{'s' * (width != 1)}, but the table has {len(layout.names)}. Put a cell that holds "
        f"{layout.dialect.delimiter!r} or a line break in quotes, or check --delimiter, --quote, --skip-lines "
        "and --format."
    )


def _parse(records: pa.BinaryArray, layout: TableLayout) -> list[pa.Array]:
    if not len(records):
        return [pa.array([], pa.string())] * layout.width
    # The empty line in front keeps Arrow from taking a first cell's U+FEFF for a byte-order mark.
    data = b"\n" + pc.binary_join(pa.ListArray.from_arrays([0, len(records)], records), b"")[0].as_py()
    names, dialect = [str(place) for place in range(layout.width)], layout.dialect
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        read_options=pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
        ),
        convert_options=pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    return [column.combine_chunks() for column in table.columns]


def _total(cells: list[pa.Array], layout: TableLayout, options: Options, from_top: bool) -> InputError | None:
    """The fault of a last row that is called a total and holds the sum of a column."""
    last = {place: text for place, column in enumerate(cells) if len(column) > 2 and (text := column[-1].as_py())}
    label = min(last, default=None)
    if label is None or not _TOTAL.fullmatch(last.pop(label).strip()) or layout.names[label] in options.types:
        return None
    for place in last:
        with contextlib.suppress(InputError):
            typed = csv_values.inferred(cells[place], "", pa.float64(), layout.decimal)
            values = typed.values.cast(pa.float64(), safe=False)
            above, total = pc.sum(values[:-1]).as_py(), values[-1].as_py()
            # Further down, only some of the rows are at hand.
            if above and total and (math.isclose(above, total, rel_tol=1e-3) or (not from_top and total > above > 0)):
                keep = f"--type {layout.names[label]}=string"
                return InputError(f"the row is a total of those above. Pass --on-error skip, or to keep it, {keep}.")
    return None


def _format(name: str, suffixes: tuple[str, ...], delimiters: str) -> Format:
    cut, reader = functools.partial(split, delimiters[0]), functools.partial(read, delimiters[0])
    agreed = functools.partial(agree, delimiters[0])
    recognised = functools.partial(recognises, delimiters)
    flags = ("--encoding", "--no-header", "--delimiter", "--quote", "--decimal", "--skip-lines")
    return Format(name, suffixes, cut, reader, recognised, parsed=True, agree=agreed, flags=flags)


FORMATS = _format("csv", (".csv",), ",;"), _format("tsv", (".tsv", ".tab"), "\t")
