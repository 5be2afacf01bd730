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
from streamshard.inputs.csv.layout import TableLayout, layout_of
from streamshard.inputs.csv.records import Dialect, Records
from streamshard.inputs.csv.values import MISSING, Mask
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import CHUNK_BYTES, Options, Part, Request

_PIECE_BYTES = CHUNK_BYTES // 8
_NEAR_NUMBER = rf"[0-9]|^\s*(?:{'|'.join(map(re.escape, MISSING))}|(?i:-?nan|-?inf))\s*$"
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
    file: File, options: Options, usual: str, part_bytes: int = 0, cancelled: Callable[[], bool] = bool
) -> tuple[TableLayout | None, list[tuple[int, int]]]:
    """The file's layout, and given `part_bytes`, the byte and the line at which each part after the first begins."""
    if (layout := layout_of(file, options, usual)) is None:
        return None, []
    guessing = options.quote is None
    enough = cancelled if guessing or part_bytes else lambda: True
    found = _findings(file, options, layout, part_bytes, enough)
    as_text, note = _verdict(found, layout) if guessing else (False, None)
    notes = layout.notes | ({"--quote": f"{note} {_ADVICE}"} if note else {})
    if as_text:
        options = replace(options, quote="", delimiter=layout.dialect.delimiter)
        layout = layout_of(file, options, usual) or layout
        found = _findings(file, options, layout, part_bytes, enough)
    if "empty" in found.first:
        notes["empty"] = f"rows of empty cells are left out, the first at line {found.first['empty']}."
    return replace(layout, notes=notes | layout.notes), found.cuts


def _findings(
    file: File, options: Options, layout: TableLayout, part_bytes: int, enough: Callable[[], bool]
) -> _Findings:
    found, judging, cut = _Findings(), options.quote is None, 0
    with opened(file) as stream:
        # Cuts count the stored bytes, so these are then not decoded.
        stored = iter(functools.partial(stream.read, min(part_bytes, _PIECE_BYTES)), b"")
        decoded = lines.pieces(stream, Part.whole(file), Request(chunk_bytes=_PIECE_BYTES, options=options))
        try:
            for block in csv_records.blocks(stored if part_bytes else decoded, layout.dialect, "", skip=layout.top):
                if part_bytes and cut + part_bytes <= block.stop < file.size and block.lines[-1] > layout.skip + 1:
                    found.cuts.append((cut := block.stop, int(block.lines[-1])))
                if judging and _may_tell_more(block, layout, found):
                    found.add(block, _kinds(block, layout))
                found.add(block, {"empty": _all_empty(block, layout), "row": np.ones(len(block.ends), bool)})
                if enough():
                    break
        except InputError as error:
            # The part that holds a fault reports it. One with a line is an endless row, as a stray quote makes.
            if error.line:
                found.first.setdefault("stray", error.line)
    return found


def _may_tell_more(block: Records, layout: TableLayout, found: _Findings) -> bool:
    """Whether a block can change the verdict. Once quotes are proven needed, only cells of several lines can."""
    several_lines = block.lines[-1] - block.lines[0] > len(block.ends)
    return layout.dialect.lenient or "needed" not in found.first or (several_lines and "wrapped" not in found.first)


def _all_empty(block: Records, layout: TableLayout) -> Mask:
    """Which records have cells, and no value in any."""
    empty = block.empty(layout.dialect, layout.width)
    return empty & block.holding(block.find(layout.dialect.delimiter)) if empty.any() else empty


def _kinds(block: Records, layout: TableLayout) -> dict[str, Mask]:
    """Which records are of each kind that says something about the quotes.

    - enclosed: it has a cell in quotes.
    - doubled: such a cell has two quotes in a row, as only a writer that quotes would leave.
    - needed: it is a row only if the quotes enclose cells. It is also wrapped if it has several lines.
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
        "wrapped": fits & ~rows_alone & (spans > 1),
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
    """Whether the file's quotes are text, and what to tell the user if the file leaves room for doubt."""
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
        # Some writers enclose a whole column, or each cell that has a comma or a space.
        by_rule = any(f"in{character}" in seen and f"out{character}" not in seen for character in " ,")
        by_rule |= 2 * found.counts["enclosed"] >= rows
        as_text, sure = several if "merged" in seen else not by_rule, False
    # In a single column every line looks like a row, so only quotes that are rare there are suspect.
    suspect = several or not sure or (not proven and 10 * found.counts["enclosed"] < rows)
    if not as_text and suspect and "merged" in seen and "wrapped" not in seen:
        return False, f"a cell in quotes at line {seen['merged']} takes in the next lines, though they look like rows."
    if sure:
        return as_text, None
    reading = "kept as text, though they may enclose cells" if as_text else "left out, though they may be text"
    return as_text, f"quotes such as those at line {seen.get('merged', seen['enclosed'])} are {reading}."
