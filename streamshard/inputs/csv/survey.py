"""One pass over a whole table, for what its start cannot show: whether quotes enclose cells, and where rows begin."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs import lines
from streamshard.inputs.csv import records as csv_records
from streamshard.inputs.csv.layout import Layout, layout_of
from streamshard.inputs.csv.records import Block, Dialect
from streamshard.inputs.csv.values import MISSING, Mask
from streamshard.inputs.files import File, opened
from streamshard.inputs.parts import CHUNK_BYTES, Options, Request

_PIECE_BYTES = CHUNK_BYTES // 8
_NEAR_NUMBER = rf"[0-9]|^\s*(?:{'|'.join(MISSING[:-1])}|..|(?i:-?nan|-?inf))\s*$"
_ADVICE = "Pass --quote none if quotes are text, or --quote '\"' if they enclose cells."


@dataclass
class _Findings:
    """The kinds of record that a file has, as `_kinds` names them."""

    first: dict[str, int] = field(default_factory=dict)  # the line of each kind's first record
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    starts: list[tuple[int, int]] = field(default_factory=list)  # the byte and the line of some records


def surveyed(
    file: File, options: Options, usual: str, part_bytes: int | None = None
) -> tuple[Layout | None, list[tuple[int, int]]]:
    """The file's layout, and given `part_bytes`, the byte and the line at which each part after the first begins."""
    if (layout := layout_of(file, options, usual)) is None:
        return None, []
    found, note = _findings(file, options, layout, part_bytes), None
    if options.quote is None:
        as_text, note = _verdict(found, layout)
        if as_text:
            options = replace(options, quote="", delimiter=layout.dialect.delimiter)
            layout = layout_of(file, options, usual) or layout
            found = _findings(file, options, layout, part_bytes, thorough=True)
    if note:
        layout.notes["--quote"] = f"{note} {_ADVICE}"
    if count := found.counts["empty"]:
        layout.notes["empty"] = f"rows of empty cells are left out: {count:,}, from line {found.first['empty']}."
    cuts = [(0, 1)]
    for start, line in found.starts if part_bytes else ():
        if cuts[-1][0] + (part_bytes or 0) <= start < file.size and line > layout.skip + 1:
            cuts.append((start, line))
    return layout, cuts[1:]


def _findings(
    file: File, options: Options, layout: Layout, part_bytes: int | None, thorough: bool = False
) -> _Findings:
    found, judging = _Findings(), options.quote is None
    # A fault is reported by the part that holds it, after the work before it is done.
    with contextlib.suppress(InputError), opened(file) as stream:
        if part_bytes:
            pieces = iter(functools.partial(stream.read, min(part_bytes, _PIECE_BYTES)), b"")
        else:
            pieces = lines.pieces(stream, lines.whole(file)[0], Request(chunk_bytes=_PIECE_BYTES, options=options))
        blocks = csv_records.blocks(pieces, layout.dialect, file.name, skip=layout.top)
        try:
            for block in itertools.islice(blocks, None if judging or thorough or part_bytes else 1):
                found.starts.append((block.stop, int(block.lines[-1])))
                # Once a cell has really held a line break, nothing later casts doubt on the quotes of a CSV file.
                judging &= layout.dialect.lenient or "wrapped" not in found.first
                for kind, records in _kinds(block, layout, judging).items():
                    if records.any():
                        found.first.setdefault(kind, int(block.lines[records.argmax()]))
                        found.counts[kind] += int(records.sum())
                found.counts["rows"] += len(block.ends)
        except InputError as error:
            if error.line and judging:  # A row too long to read, as after a quote that nothing closes.
                found.first.setdefault("stray", error.line)
    return found


def _kinds(block: Block, layout: Layout, judging: bool) -> dict[str, Mask]:
    """Which records are of each kind. All kinds but the first say something about the quotes.

    - empty: it has cells, and no value in any.
    - enclosed: it has a cell in quotes.
    - doubled: such a cell has two quotes in a row, as only a writer that quotes would leave.
    - needed: it is a row only if the quotes enclose cells. It is also wrapped if it has several lines.
    - merged: it has several lines, and they would be rows by themselves.
    - stray: it has a quote that encloses nothing, or it is a row only if the quotes are text.
    - in, or out, and a character: it has that character inside quotes, or outside them.
    """
    dialect, edges = layout.dialect, block.quotes.edges
    empty = block.empty(dialect, layout.width)
    if empty.any():
        empty = empty & block.holding(block.find(dialect.delimiter)) & (layout.width > 1)
    kinds = {"empty": empty}
    if not judging:
        return kinds
    for character in " ," if dialect.lenient else "":
        places = block.find(character)
        inside = np.searchsorted(edges, places) & 1 == 1
        kinds[f"in{character}"], kinds[f"out{character}"] = (
            block.holding(places[inside]),
            block.holding(places[~inside]),
        )
    quotes = block.find(dialect.quote)
    loose = block.quotes.outside(quotes)
    loose = loose[~np.isin(loose, edges[::2])]
    kinds["stray"], kinds["enclosed"] = block.holding(loose), block.holding(edges)
    if not kinds["enclosed"].any():
        return kinds
    spans, fits = np.diff(block.lines), np.isin(block.widths(dialect), [layout.width, len(layout.names)])
    misfits = np.add.reduceat(~_are_rows(block, layout), block.lines[:-1] - block.lines[0], dtype=np.int64)
    # One broken line among many must not hide that a pair of quotes has swallowed rows.
    rows_alone = misfits * 4 <= spans
    return kinds | {
        "doubled": block.holding(quotes[1:][np.diff(quotes) == 1]) & kinds["enclosed"] & ~kinds["stray"],
        "needed": fits & ~rows_alone & kinds["enclosed"],
        "wrapped": fits & ~rows_alone & (spans > 1),
        "merged": rows_alone & (spans > 1),
        "stray": kinds["stray"] | (rows_alone & ~fits & kinds["enclosed"]),
    }


def _are_rows(block: Block, layout: Layout) -> Mask:
    """Which lines would be blank, or rows of the table, if quotes were text."""
    dialect = Dialect(layout.dialect.delimiter, "")
    (plain,) = csv_records.blocks([block.data[: block.ends[-1]]], dialect, "", line=2)
    fitting = np.isin(plain.widths(dialect), [layout.width, len(layout.names)])
    spans = np.diff(block.lines)
    judged = fitting & np.repeat(spans > 1, spans)
    if judged.any():
        cells = pc.split_pattern(plain.records.filter(judged), dialect.delimiter)
        for place in [place for place in layout.numeric if place < len(layout.names)][:8]:
            fitting[judged] &= np.asarray(pc.match_substring_regex(pc.list_element(cells, place), _NEAR_NUMBER))
    return fitting | lines.blank(plain.records)


def _verdict(found: _Findings, layout: Layout) -> tuple[bool, str | None]:
    """Whether the file's quotes are text, and what to tell the user if the file leaves room for doubt."""
    seen, tabs, several = found.first, layout.dialect.lenient, layout.width > 1
    if "enclosed" not in seen:
        return tabs and "stray" in seen, None
    # A writer that encloses the names, or the text of every row, does so whether or not it needs to.
    names = [enclosed for cell, enclosed in csv_records.written(layout.header, layout.dialect) if cell]
    habitual = all(names) if names else found.counts["enclosed"] == found.counts["rows"] > 2
    proven = habitual or "needed" in seen or "doubled" in seen
    if "stray" in seen:
        as_text, sure = tabs and ("merged" in seen or "needed" not in seen), proven != tabs
    elif proven or not tabs:
        as_text, sure = False, True
    else:
        # Some writers enclose a whole column, or each cell that has a comma or a space.
        by_rule = any(f"in{character}" in seen and f"out{character}" not in seen for character in " ,")
        by_rule |= 2 * found.counts["enclosed"] >= found.counts["rows"] - bool(layout.header)
        as_text, sure = several if "merged" in seen else not by_rule, False
    if not as_text and "merged" in seen and "wrapped" not in seen and (several or not (sure or proven)):
        return False, f"a cell in quotes at line {seen['merged']} takes in the next lines, though they look like rows."
    if sure:
        return as_text, None
    reading = "kept as text, though they may enclose cells" if as_text else "left out, though they may be text"
    return as_text, f"quotes such as those at line {seen.get('merged', seen['enclosed'])} are {reading}."
