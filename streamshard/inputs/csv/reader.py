"""CSV and TSV: each row that is not empty is a sample, and each column a field."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.summary import Summary
from streamshard.inputs import lines
from streamshard.inputs.csv import records
from streamshard.inputs.csv.header import has_usual_name
from streamshard.inputs.csv.layout import TableLayout, layout_of, recognises
from streamshard.inputs.csv.records import Records
from streamshard.inputs.csv.tables import to_table
from streamshard.inputs.files import File, for_each, opened
from streamshard.inputs.interface import BadRow, Chunk, Format, Item, LazyChunk, Slice, is_worth_searching
from streamshard.inputs.options import CHUNK_BYTES, Options

_CODE = r"^\s*(0\d+|\+\d+|\d{20,})\s*$"  # Such as 007. One of these makes a column text, whatever else it holds.
_COMPARED_FILES = 256
_COMPARED_BYTES = 8 << 20
_CUT_BYTES = 1 << 20  # A file is cut at the last row that ends in a piece of this size.


@dataclass(frozen=True)
class _Detail:
    """What a slice cannot find out by itself."""

    layout: TableLayout | None  # None if the file has no rows
    first_line: int = 1
    texts: tuple[str, ...] = ()  # the columns that are text in all files


def split(suggested: str, file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a large file between rows. That takes a scan from its start, since a line end may be inside quotes."""
    if not is_worth_searching(file, slice_bytes) or options.limit or not lines.is_splittable(file, options):
        return [Slice.whole(file)]
    layout = layout_of(file, options, suggested)
    if layout is None:
        return [Slice.whole(file)]
    starts = [0]
    first_lines = [1]
    # A fault is reported by the slice that holds it.
    with opened(file) as stream, contextlib.suppress(InputError):
        # Cuts count the stored bytes, so these are not decoded.
        pieces = iter(functools.partial(stream.read, min(slice_bytes, _CUT_BYTES)), b"")
        for block in records.blocks(pieces, layout.dialect, file.name, skip=layout.skip, need_cells=False):
            if starts[-1] + slice_bytes <= block.stop < file.size:
                starts.append(block.stop)
                first_lines.append(int(block.lines[-1]))
    ranges = itertools.pairwise([*starts, file.size])
    return [
        Slice(file, start, stop, stop - start, _Detail(layout, line))
        for (start, stop), line in zip(ranges, first_lines, strict=True)
    ]


def agree(suggested: str, slices: Sequence[Slice], options: Options) -> list[Slice]:
    """Gives each slice its layout, and the columns that are text in all files.

    This runs before any conversion, so a file whose layout is in doubt is refused at once.
    """
    uncut = [slice.file for slice in slices if not slice.detail]
    layouts = iter(for_each(lambda file: layout_of(file, options, suggested), uncut))
    details = [slice.detail or _Detail(next(layouts)) for slice in slices]
    files = [
        (slice.file, detail.layout)
        for slice, detail in zip(slices, details, strict=True)
        if slice.start == 0 and detail.layout
    ]
    if options.header and options.skip_lines is None:
        _refuse_lacking_headers(files)
    _warn_of_titles(files)
    texts = _text_columns(files, options) if len(files) > 1 else ()
    return [replace(slice, detail=replace(detail, texts=texts)) for slice, detail in zip(slices, details, strict=True)]


def _refuse_lacking_headers(files: Sequence[tuple[File, TableLayout]]) -> None:
    """Refuses a file of text whose names are unlike those of the first file, since its first row may be a sample."""
    for file, layout in files[1:]:
        first_file, first = files[0]
        shared = set(layout.names) & set(first.names)
        is_unlike = 2 * len(shared) < min(len(layout.names), len(first.names))
        if is_unlike and not layout.numeric and not has_usual_name(layout.names):
            reason = (
                f"the row would give the names of the fields, but {first_file.name} has others. If no file has a "
                f"header, pass --no-header, and if each has its own, --skip-lines {layout.skip - 1}."
            )
            raise InputError(reason, file=file.name, line=layout.skip)


def _warn_of_titles(files: Sequence[tuple[File, TableLayout]]) -> None:
    """Warns, once for all files, that the rows above their headers are left out."""
    titled = [(file, layout) for file, layout in files if layout.titles]
    if not titled:
        return
    file, layout = titled[0]
    message = f"{file.name}: what stands above the header at line {layout.skip} is left out."
    if len(titled) > 1:
        message += f" The like holds for {len(titled) - 1:,} more of the files."
    warnings.warn(f"{message} Pass --skip-lines N, the number of lines above the header.", stacklevel=1)


def _text_columns(files: Sequence[tuple[File, TableLayout]], options: Options) -> tuple[str, ...]:
    """The columns to read as text in all files: those that are text where first filled, or have codes like 007."""
    compared = files[:: math.ceil(len(files) / _COMPARED_FILES)]
    is_text: dict[str, bool] = {}
    for file, layout in compared:
        size = _COMPARED_BYTES // len(compared) if is_text else CHUNK_BYTES
        # A fault is reported by the slice that holds it.
        with contextlib.suppress(InputError):
            table = _first_table(file, layout, replace(options, chunk_bytes=size))
            for name, column in zip(table.column_names, table.columns, strict=True):
                if column.type == pa.string():
                    is_text[name] = is_text.get(name, True) or _has_code(column)
                elif column.type != pa.null():
                    is_text.setdefault(name, False)
    return tuple(name for name, text in is_text.items() if text)


def _has_code(column: pa.ChunkedArray) -> bool:
    """Whether any cell has digits that a number would not keep."""
    return bool(pc.any(pc.match_substring_regex(column, _CODE)).as_py())


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice that `agree` has given its layout."""
    detail: _Detail = slice.detail
    layout = detail.layout
    if layout is None:
        return
    types_at_top = functools.cache(lambda: _first_table(slice.file, layout, options).schema)

    def decode(block: Records, done: int, earlier: Summary) -> Iterator[BadRow | Chunk]:
        known = {field.name: field.type for field in earlier.schema if field.type != pa.null()}
        known = dict.fromkeys(detail.texts, pa.string()) | known
        if not earlier.schema and block.lines[0] > layout.skip + 1:
            known = {field.name: field.type for field in types_at_top()} | known
        table, numbers, bad_rows = to_table(block, layout, known, options, slice.file.name)
        yield from bad_rows
        yield Chunk(table, slice.file.name, numbers.item, "line", layout.names, done)

    for block, done in _blocks(slice, layout, detail.first_line, options):
        yield LazyChunk(functools.partial(decode, block, done))


def _blocks(slice: Slice, layout: TableLayout, first_line: int, options: Options) -> Iterator[tuple[Records, int]]:
    """The slice's records, and how many of its bytes have been read with each block."""
    skip = 0 if slice.start else layout.skip
    with opened(slice.file) as stream:
        pieces = lines.pieces(stream, slice, options)
        blocks = records.blocks(pieces, layout.dialect, slice.file.name, line=first_line, skip=skip, width=layout.width)
        for block in blocks:
            yield block, slice.bytes_read(stream)


def _first_table(file: File, layout: TableLayout, options: Options) -> pa.Table:
    """The samples of a file's first chunk, less the bad ones."""
    for block, _ in _blocks(Slice.whole(file), layout, 1, options):
        return to_table(block, layout, {}, options, file.name)[0]
    return pa.table({})


def _format(name: str, suffixes: tuple[str, ...], delimiters: str) -> Format:
    """A format whose files are recognised by any of these delimiters. Its suffixes suggest the first."""
    suggested = delimiters[0]
    return Format(
        name,
        suffixes,
        split=functools.partial(split, suggested),
        read=read,
        recognises=functools.partial(recognises, delimiters),
        parsed=True,
        agree=functools.partial(agree, suggested),
        flags=("--encoding", "--no-header", "--delimiter", "--quote", "--decimal", "--skip-lines"),
    )


FORMATS = _format("csv", (".csv",), ",;"), _format("tsv", (".tsv", ".tab"), "\t")
