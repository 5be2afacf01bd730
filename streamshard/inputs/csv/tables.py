"""A table with typed columns from a block of CSV records, and the records that are no samples."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs import lines
from streamshard.inputs.csv import quotes, values
from streamshard.inputs.csv.layout import TableLayout
from streamshard.inputs.csv.records import Records
from streamshard.inputs.interface import BadRow
from streamshard.inputs.options import Options

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_Faults = dict[int, InputError]  # by record of the block


def to_table(
    block: Records, layout: TableLayout, known: Mapping[str, pa.DataType], options: Options, file: str
) -> tuple[pa.Table, Ints, list[BadRow]]:
    """The block's samples, their lines, and its bad rows. `known` has the types of the samples before it."""
    if options.quote is None and layout.dialect.quote:
        quotes.check(block, layout.dialect, layout.width, layout.numeric, layout.is_quoted, file)
    rows, faults = _rows_and_faults(block, layout)
    columns = [block.cells.take(block.first_cells[rows] + place) for place in range(len(layout.names))]
    from_top = block.lines[0] == layout.skip + 1
    if fault := _fault_of_total(columns, layout, options, from_top):
        faults[rows[-1]] = fault
        rows = rows[:-1]
        columns = [column[:-1] for column in columns]

    typed_columns = {}
    kept = np.ones(len(rows), bool)
    for name, column in zip(layout.names, columns, strict=True):
        if not options.wants(name):
            continue
        try:
            typed = _typed(column, name, known, layout, options)
        except InputError as error:
            raise error.at(file, int(block.lines[rows[error.row or 0]])) from None
        typed_columns[name] = typed.values
        if typed.bad is not None:
            advice = f"Fix the cell, or pass --type {name}=string or --on-error skip."
            for row in np.flatnonzero(typed.bad & kept):
                reason = f'"{name}" holds {column[row].as_py()[:40]!r}, {typed.why}. {advice}'
                faults[rows[row]] = InputError(reason, field=name)
            kept &= ~typed.bad

    bad_rows = [
        BadRow(fault.at(file, fault.line or int(block.lines[row])), block.raw[row].as_py().rstrip(b"\r\n"))
        for row, fault in sorted(faults.items())
    ]
    # A table from which every column is taken away keeps its number of rows.
    table = pa.table(typed_columns) if typed_columns else pa.table([rows], ["row"]).select([])
    if not kept.all():
        table = table.filter(kept)
    return table, block.lines[rows[kept]], bad_rows


def _typed(
    column: pa.Array, name: str, known: Mapping[str, pa.DataType], layout: TableLayout, options: Options
) -> values.TypedCells:
    """A column in the type that the user declared, as text if an option needs that, or in the type that it shows."""
    if name in options.types:
        return values.declared(column, name, options.types[name], layout.decimal)
    if name in options.fields.texts:
        return values.TypedCells(column)
    return values.inferred(column, name, known.get(name, pa.null()), layout.decimal)


def _rows_and_faults(block: Records, layout: TableLayout) -> tuple[Ints, _Faults]:
    """The records that are rows of the table, and what is wrong with those others that are not empty."""
    count = len(layout.names)
    widths = block.widths
    kept = ~block.empty(layout.dialect, layout.width)
    faults: _Faults = {}

    def refuse(records: values.Mask, reason: str) -> None:
        faults.update(dict.fromkeys(np.flatnonzero(records & kept).tolist(), InputError(reason)))
        kept[records] = False

    for row, (reason, below) in lines.faults(block.raw).items():
        faults[row] = InputError(reason, line=int(block.lines[row]) + below)
        kept[row] = False
    refuse(
        widths == 0,
        "a quote opens a cell and is not closed where the cell ends. Close it, and write a quote inside it as "
        f"{2 * layout.dialect.quote}, or if quotes are text, pass --quote none.",
    )
    refuse(
        block.lines[:-1] == layout.units,
        "the row has words above columns of numbers, like units or a second header. Remove it, or pass "
        "--on-error skip, or --type FIELD=string for those columns.",
    )
    if layout.header and count > 1:
        bare = pc.ascii_rtrim(block.raw.view(pa.string()), "\r\n").view(pa.binary())
        again = pc.is_in(bare, pa.array([layout.header, "\ufeff".encode() + layout.header]))
        refuse(np.asarray(again), "the row repeats the header, as in joined files. Remove it, or pass --on-error skip.")
    for width in set(np.unique(widths[kept]).tolist()) - {count, layout.width}:
        cells = "1 cell" if width == 1 else f"{width} cells"
        refuse(
            widths == width,
            f"the row has {cells}, but the table has {count}. Put a cell that holds "
            f"{layout.dialect.delimiter!r} or a line break in quotes, or check --delimiter, --quote, --skip-lines "
            "and --format.",
        )
    for place in range(count, layout.width):
        filled = kept & (widths > place)
        filled[filled] = ~lines.blank(block.cells.take(block.first_cells[:-1][filled] + place))
        refuse(filled, f"the row has a value beyond the last of the {count} named columns. Name its column.")
    return np.flatnonzero(kept), faults


def _fault_of_total(
    columns: list[pa.Array], layout: TableLayout, options: Options, from_top: bool
) -> InputError | None:
    """The fault of a last row that is called a total and holds the sum of a column."""
    if len(columns[0]) < 3:
        return None
    filled = [place for place, column in enumerate(columns) if column[-1].as_py()]
    if not filled or not _TOTAL.fullmatch(columns[filled[0]][-1].as_py().strip()):
        return None
    label = layout.names[filled[0]]
    if label in options.types:
        return None
    for place in filled[1:]:
        with contextlib.suppress(InputError):
            typed = values.inferred(columns[place], "", pa.float64(), layout.decimal)
            numbers = typed.values.cast(pa.float64(), safe=False)
            above = pc.sum(numbers[:-1]).as_py()
            total = numbers[-1].as_py()
            # Further down, only some of the rows are at hand.
            if above and total and (math.isclose(above, total, rel_tol=1e-3) or (not from_top and total > above > 0)):
                advice = f"Pass --on-error skip, or to keep it, --type {label}=string."
                return InputError(f"the row is a total of those above. {advice}")
    return None
