"""One pass over a whole table, for what its start cannot show: whether quotes enclose cells, and where rows begin."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs import lines
from streamshard.inputs.csv import records as csv_records
from streamshard.inputs.csv.header import ANY_NUMBER
from streamshard.inputs.csv.layout import TableLayout, layout_of
from streamshard.inputs.csv.records import Dialect, Records
from streamshard.inputs.csv.values import MISSING, Mask
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import Slice
from streamshard.inputs.options import CHUNK_BYTES, Options

_PIECE_BYTES = CHUNK_BYTES // 8
_NEAR_NUMBER = rf"[0-9]|^\s*(?:{'|'.join(map(re.escape, MISSING))}|(?i:-?nan|-?inf))\s*$"
_JUDGED_RECORDS = 64  # of those in one block that may have swallowed rows
_JUDGED_LINES = 1000
_ENOUGH_CELLS = 5  # in quotes, to show that a writer has a rule for them
_ADVICE = "Pass --quote none if quotes are text, or --quote '\"' if they enclose cells."


@dataclass
class _Findings:
    """The kinds of record that a file has, such as those that `_kinds` names, and where it can be cut."""

    first: dict[str, int] = field(default_factory=dict)  # the line of each kind's first record
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    cuts: list[tuple[int, int]] = field(default_factory=list)

    def add(self, block: Records, kinds: dict[str, Mask]) -> None:
        for kind, records in kinds.items():
            if records.any():
                self.first.setdefault(kind, int(block.lines[records.argmax()]))
                self.counts[kind] += int(records.sum())


def surveyed(
    file: File, options: Options, usual: str, slice_bytes: int = 0, cancelled: Callable[[], bool] = bool
) -> tuple[TableLayout | None, list[tuple[int, int]]]:
    """The file's layout, and given `slice_bytes`, the byte and the line at which each slice after the first begins."""
    if (layout := layout_of(file, options, usual)) is None:
        return None, []
    guessing = options.quote is None
    enough = cancelled if guessing or slice_bytes else lambda: True
    found = _findings(file, options, layout, slice_bytes, enough)
    as_text, doubt = _verdict(found, layout) if guessing else (False, None)
    doubts = {"--quote": f"{doubt} {_ADVICE}"} if doubt else {}
    if as_text:
        options = replace(options, quote="", delimiter=layout.dialect.delimiter)
        layout = layout_of(file, options, usual) or layout
        found = _findings(file, options, layout, slice_bytes, enough)
    notes = dict(layout.notes)
    if "empty" in found.first:
        notes["empty"] = f"rows of empty cells are left out, the first at line {found.first['empty']}."
    return replace(layout, doubts=layout.doubts | doubts, notes=notes), found.cuts


def _findings(
    file: File, options: Options, layout: TableLayout, slice_bytes: int, enough: Callable[[], bool]
) -> _Findings:
    found, judging, cut = _Findings(), options.quote is None, 0
    with opened(file) as stream:
        # Cuts count the stored bytes, so these are then not decoded.
        stored = iter(functools.partial(stream.read, min(slice_bytes, _PIECE_BYTES)), b"")
        decoded = lines.pieces(stream, Slice.whole(file), replace(options, chunk_bytes=_PIECE_BYTES))
        try:
            for block in csv_records.blocks(stored if slice_bytes else decoded, layout.dialect, "", skip=layout.top):
                if slice_bytes and cut + slice_bytes <= block.stop < file.size and block.lines[-1] > layout.skip + 1:
                    found.cuts.append((cut := block.stop, int(block.lines[-1])))
                if judging and _may_tell_more(layout, found):
                    found.add(block, _kinds(block, layout))
                if judging and "swallowing" not in found.first:
                    found.add(block, {"swallowing": _swallowing(block, layout)})
                found.add(block, {"empty": _all_empty(block, layout), "row": np.ones(len(block.ends), bool)})
                if enough():
                    break
        except InputError as error:
            # The slice that holds a fault reports it. One with a line is an endless row, as a stray quote makes.
            if error.line:
                found.first.setdefault("stray", error.line)
    return found


def _may_tell_more(layout: TableLayout, found: _Findings) -> bool:
    """Whether a block's `_kinds` can change the verdict. Without tabs they cannot, once quotes are proven needed."""
    return layout.dialect.lenient or "needed" not in found.first


def _swallowing(block: Records, layout: TableLayout) -> Mask:
    """Which records of several lines are rows between a pair of stray quotes, even where other cells span lines."""
    spans = np.diff(block.lines)
    found = np.zeros(len(spans), bool)
    if len(layout.names) < 2 or spans.max() < 2:
        return found
    places = block.find(layout.dialect.delimiter)
    if not layout.padded:  # In prose a space follows a comma.
        places = places[np.frombuffer(block.data, np.uint8)[places + 1] != ord(" ")]
    counts = np.diff(np.searchsorted(places, block.ends), prepend=0)
    expected = spans * (layout.width - 1)
    # Two lines of text fit by chance too often, unless numbers stand in their places.
    suspects = np.flatnonzero((spans >= (2 if layout.numeric else 3)) & (4 * abs(counts - expected) <= expected))
    records = block.records
    for row in suspects[:_JUDGED_RECORDS]:
        found[row] = _holds_rows(records[row].as_py(), layout)
    return found


def _holds_rows(record: bytes, layout: TableLayout) -> bool:
    """Whether a record's first and last lines, and nearly all between, would be rows if its quotes were text."""
    dialect = layout.dialect
    if 2 * dialect.quote.encode() in record:  # Only a writer that quotes leaves these.
        return False
    fitting = []
    for line in record.decode(errors="replace").rstrip("\r\n").split("\n", _JUDGED_LINES)[:_JUDGED_LINES]:
        cells = line.split(dialect.delimiter)
        is_row = len(cells) in (layout.width, len(layout.names))
        numbers = [cells[place].strip() for place in layout.numeric if is_row and place < len(layout.names)]
        fitting.append(is_row and all(cell in MISSING or ANY_NUMBER.fullmatch(cell) for cell in numbers))
    return fitting[0] and fitting[-1] and 4 * sum(fitting) >= 3 * len(fitting)


def _all_empty(block: Records, layout: TableLayout) -> Mask:
    """Which records have cells, and no value in any."""
    empty = block.empty(layout.dialect, layout.width)
    return empty & block.holding(block.find(layout.dialect.delimiter)) if empty.any() else empty


def _kinds(block: Records, layout: TableLayout) -> dict[str, Mask]:
    """Which records are of each kind that says something about the quotes.

    - enclosed: it has a cell in quotes.
    - doubled: such a cell has two quotes in a row, as only a writer that quotes would leave.
    - needed: it is a row only if the quotes enclose cells.
    - merged: it has several lines, and they would be rows by themselves.
    - stray: it has a quote that encloses nothing, or it is a row only if the quotes are text.
    - in, or out, and a character: it has that character inside quotes, or outside them.
    """
    dialect, edges, kinds = layout.dialect, block.quotes.edges, {}
    for character in " ," if dialect.lenient else "":
        if not len(edges):
            kinds[f"out{character}"] = np.array([character.encode() in block.data])
            continue
        places = block.find(character)
        inside = np.searchsorted(edges, places) & 1 == 1
        kinds[f"in{character}"] = block.holding(places[inside])
        kinds[f"out{character}"] = block.holding(places[~inside])
    if dialect.quote.encode() not in block.data:
        return kinds
    quotes = block.find(dialect.quote)
    loose = (np.searchsorted(edges, quotes) | np.searchsorted(edges, quotes, "right")) & 1 == 0
    kinds["stray"], kinds["enclosed"] = block.holding(quotes[loose]), block.holding(edges)
    if not kinds["enclosed"].any():
        return kinds
    spans, fits = np.diff(block.lines), np.isin(block.widths(dialect), [layout.width, len(layout.names)])
    starts = block.lines[:-1] - block.lines[0]
    rows, misfits = (np.add.reduceat(some, starts, dtype=np.int64) for some in _without_quoting(block, layout))
    # One broken line among many must not hide that a pair of quotes has swallowed rows.
    rows_alone = rows >= 3 * misfits
    return kinds | {
        "doubled": block.holding(quotes[1:][np.diff(quotes) == 1]) & kinds["enclosed"] & ~kinds["stray"],
        "needed": fits & ~rows_alone & kinds["enclosed"],
        "merged": rows_alone & (spans > 1),
        "stray": kinds["stray"] | (rows_alone & ~fits & kinds["enclosed"]),
    }


def _without_quoting(block: Records, layout: TableLayout) -> tuple[Mask, Mask]:
    """Which lines would be rows of the table if quotes were text, and which would not. Blank ones are neither."""
    dialect = Dialect(layout.dialect.delimiter, "")
    (plain,) = csv_records.blocks([block.data[: block.ends[-1]]], dialect, "", line=2)
    fitting = np.isin(plain.widths(dialect), [layout.width, len(layout.names)])
    spans = np.diff(block.lines)
    judged = fitting & np.repeat(spans > 1, spans)
    if judged.any():
        cells = pc.split_pattern(plain.records.filter(judged), dialect.delimiter)
        for place in [place for place in layout.numeric if place < len(layout.names)][:8]:
            fitting[judged] &= np.asarray(pc.match_substring_regex(pc.list_element(cells, place), _NEAR_NUMBER))
    filled = ~lines.blank(plain.records)
    return fitting & filled, ~fitting & filled


def _verdict(found: _Findings, layout: TableLayout) -> tuple[bool, str | None]:
    """Whether the file's quotes are text, and the reason to refuse it if it leaves a doubt."""
    seen, tabs, several = found.first, layout.dialect.lenient, layout.width > 1
    if "enclosed" not in seen:
        return tabs and "stray" in seen, None
    # A writer that encloses the names, or the text of every row, does so whether or not it needs to.
    names = [enclosed for cell, enclosed in csv_records.written(layout.header, layout.dialect) if cell]
    rows = found.counts["row"] - bool(names)
    habitual = all(names) if names else found.counts["enclosed"] == rows > 2
    proven = habitual or "needed" in seen or "doubled" in seen
    if not tabs:
        as_text, sure = False, proven or "stray" not in seen
    elif "stray" in seen:
        as_text, sure = "merged" in seen or "needed" not in seen, not proven
    elif proven:
        as_text, sure = False, True
    else:
        as_text, sure = _without_proof(found, rows, several)
    if not as_text and "swallowing" in seen:
        return False, _swallowed(seen["swallowing"])
    # In a single column every line looks like a row, so only quotes that are rare there are suspect.
    if not several and "merged" in seen and (not sure or (not proven and 10 * found.counts["enclosed"] < rows)):
        return False, _swallowed(seen["merged"])
    if sure:
        return as_text, None
    return as_text, f"quotes such as those at line {seen.get('merged', seen['enclosed'])} can be read in two ways."


def _without_proof(found: _Findings, rows: int, several_columns: bool) -> tuple[bool, bool]:
    """Whether quotes are text, and whether that is sure, in a file with tabs that needs none and has no stray one."""
    seen, enclosed = found.first, found.counts["enclosed"]
    if "merged" in seen:
        return several_columns, several_columns
    # Some writers enclose a whole column, or each cell that has a comma or a space.
    if enclosed == rows or any(f"in{character}" in seen and f"out{character}" not in seen for character in " ,"):
        return False, enclosed >= _ENOUGH_CELLS
    return True, 2 * enclosed < rows


def _swallowed(line: int) -> str:
    return f"a cell in quotes at line {line} takes in the next lines, though they look like rows."
