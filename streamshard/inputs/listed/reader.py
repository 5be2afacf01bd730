"""Reading a table of paths. It is small for the work that it stands for, so it is cut into tasks by rows."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError, SettingsError
from streamshard.format.summary import Summary
from streamshard.inputs.files import changed_meanwhile
from streamshard.inputs.files.named import Finder
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.in_place import contents
from streamshard.inputs.in_place.contents import FileValue
from streamshard.inputs.in_place.interface import Placed, not_in_place
from streamshard.inputs.interface import BadRow, Chunk, Item, LazyChunk, Read, Slice, after_chunks, decode, spans_of
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.fetching import FetchedRow, find_files, read_files
from streamshard.inputs.listed.row_values import unsigned, with_room_for_bytes
from streamshard.inputs.listed.survey import survey, with_nemo_clips
from streamshard.inputs.options import FieldChoice, Options
from streamshard.inputs.splitting import TASKS, Inputs, Task
from streamshard.storage.redaction import SIGNED_URL

_FEWEST_ROWS = 32  # in a task
_MOST_ROWS = 4096
# A task is one segment, since its chunks follow the sizes of files, which may be mended before a restart.
_ONE_SEGMENT = 1 << 60
_OWN = "table_"  # The start of the new name of a field whose own is taken, such as "data".


@dataclass(frozen=True)
class _RowsInTable:
    """Which `chunk` of the table's `slice` holds some rows.

    A restart compares their `content` and not the table's time, so mending one row keeps the work done on the others.
    """

    slice: Slice = field(repr=False)
    chunk: int
    columns: PathColumns
    content: bytes


def with_files(found: Inputs, columns: PathColumns, needed: Options, as_values: bool, skip: bool) -> Inputs:
    """The same inputs, with the files that their rows name. `needed` says which fields the conversion reads.

    With `as_values`, rows are read whole as Python values, and only the clips that flags ask for are cut.
    """
    if not found.files:
        raise SettingsError("--file needs a table in a file. For samples from Python, read it in a sample_transform.")
    slices = list(found.slices)

    def chunks(options: Options) -> Iterator[Chunk]:
        for name, slice in slices:
            for chunk, bad_rows in _chunks(found.readers[name].read, slice, options):
                if bad_rows and not skip:
                    raise bad_rows[0].error
                yield chunk

    first_file = slices[0][1].file.name if slices else ""
    surveyed = survey(chunks(_table_options(columns, needed, as_values)), columns, first_file)
    columns = surveyed.columns
    # Every later reading of the table uses these options, so that a row always has the same number in its chunk.
    table = _table_options(columns, needed, as_values)
    if not as_values:  # Whoever takes the values may cut the clips.
        columns = with_nemo_clips(surveyed, chunks(table))
    step = min(max(1 << (surveyed.rows // TASKS).bit_length(), _FEWEST_ROWS), _MOST_ROWS)
    pieces = [
        (name, piece)
        for name, slice in slices
        for piece in _pieces(found.readers[name].read, slice, columns, table, step)
    ]
    tasks = [Task(tuple(pieces[span])) for span in spans_of((piece.stop - piece.start for _, piece in pieces), step)]
    readers = {
        name: replace(one, read=functools.partial(_read, one.read, table)) for name, one in found.readers.items()
    }
    return replace(found, tasks=tasks, readers=readers, segment_bytes=_ONE_SEGMENT)


def _table_options(columns: PathColumns, needed: Options, as_values: bool) -> Options:
    """How to read the table: the fields that the conversion needs, and those that say what to store."""
    needed = replace(needed, in_place=False)  # It is the files that stay, and not the table.
    # With a suffix, a cell such as 007 is the start of a name.
    texts = needed.fields.texts.union(columns.files if columns.suffix else ())
    if as_values:
        return replace(needed, fields=FieldChoice(texts=texts), as_values=True)
    keep = needed.fields.keep
    if keep is not None:
        renamed = {name for name in columns.added if needed.wants(name) and needed.wants(_OWN + name)}
        keep |= columns.read_fields | renamed
    return replace(needed, fields=FieldChoice(keep, needed.fields.drop - columns.read_fields, texts))


def _chunks(read: Read, slice: Slice, options: Options, first: int = 0) -> Iterator[tuple[Chunk, list[BadRow]]]:
    """The table's chunks from number `first` on, each with the bad rows that were met on the way to it."""
    bad_rows: list[BadRow] = []
    for item in after_chunks(read(slice, options), first):
        for decoded in decode(item, Summary()):
            if isinstance(decoded, BadRow):
                bad_rows.append(decoded)
            else:
                yield decoded, bad_rows
                bad_rows = []
    if bad_rows:
        yield Chunk(pa.table({}), slice.file.name, int, "line", (), slice.size), bad_rows


def _pieces(read: Read, slice: Slice, columns: PathColumns, options: Options, step: int) -> Iterator[Slice]:
    """Cuts a slice of the table into pieces of `step` rows, whose `start` and `stop` count within a chunk."""
    finder = Finder(slice.file.url, columns.root, columns.storage_options)
    before = 0
    file = replace(slice.file, size=0, version="")
    for number, (chunk, bad_rows) in enumerate(_chunks(read, slice, options)):
        count = len(chunk.table)
        starts = range(0, max(count, bool(bad_rows)), step)
        for start in starts:
            end = min(start + step, count)
            content = _content(_taken(chunk.table, range(start, end)), columns, finder, [] if start else bad_rows)
            size = (chunk.done - before) // len(starts)
            yield Slice(file, start, end, size, _RowsInTable(slice, number, columns, content))
        before = chunk.done


def _content(table: pa.Table | list[Any], columns: PathColumns, finder: Finder, bad_rows: list[BadRow]) -> bytes:
    """A hash of some rows, and of the sizes and times of the local files that they name."""
    hashed = hashlib.sha256(ascii(bad_rows).encode())
    if isinstance(table, list):
        hashed.update(ascii([row.data for row in table]).encode())
    else:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        hashed.update(sink.getvalue())
    for path in (path for row in columns.rows(table) for path in columns.paths(row)):
        with contextlib.suppress(InputError, OSError):
            if not is_remote(url := finder.locate(path)[0]):
                found = os.stat(url)
                hashed.update(ascii((url, found.st_size, found.st_mtime_ns)).encode())
    return hashed.digest()


def _read(read: Read, table: Options, piece: Slice, options: Options) -> Iterator[Item]:
    """Reads some rows of the table, and adds the files that they name."""
    where: _RowsInTable = piece.detail
    chunk, bad_rows = next(_chunks(read, where.slice, table, where.chunk), (None, []))
    if chunk is None:
        raise changed_meanwhile(piece.file.name)
    if piece.start == 0:
        yield from bad_rows
    columns = where.columns
    finder = Finder(piece.file.url, columns.root, columns.storage_options)
    renamed = [_OWN + name for name in columns.added if name in chunk.fields]
    fields = list(dict.fromkeys([*chunk.fields, *renamed, *columns.added]))

    def with_content(batch: list[FetchedRow], start: int, earlier: Summary) -> Iterator[BadRow | Chunk]:
        good: dict[int, FetchedRow] = {}
        for row, one in enumerate(read_files(batch, columns, finder, options), start):
            if one.fault:
                one.fault.row = row
                yield BadRow(chunk.locate(one.fault), one.row)
            elif unheeded := columns.times.unheeded(one.row, one.shortest_seconds):
                raise _unflagged_clip(chunk, row, unheeded)
            else:
                good[row] = one
        places = list(good)
        yield replace(
            chunk,
            table=_joined(_taken(chunk.table, places), list(good.values()), columns, options),
            line_of=functools.partial(_at, chunk.line_of, places),
            file_of=chunk.file_of and functools.partial(_at, chunk.file_of, places),
            fields=fields,
            placed=_placed(list(good.values()), columns, options) if options.in_place else None,
            done=piece.size * (start + len(batch) - piece.start) // (piece.stop - piece.start),
        )

    start = piece.start
    rows = columns.rows(_taken(chunk.table, range(piece.start, piece.stop)))
    for batch in find_files(rows, columns, finder, options):
        yield LazyChunk(functools.partial(with_content, batch, start))
        start += len(batch)


def _placed(fetched: Sequence[FetchedRow], columns: PathColumns, options: Options) -> Placed:
    """Where the fetched rows' files lie, for a conversion in place. Clips cannot stay there, and are refused."""
    stored = {name: columns.stored_as(name, "data") for name in columns.files if name not in columns.links}
    stored = {name: field for name, field in stored.items() if options.wants(field)}
    places = []
    for one in fetched:
        own = [named for named in one.files if named.name in stored]
        if clips := [named for named in own if named.cut]:
            raise not_in_place(clips[0].file.name, "clips are cut from it", "Pass --offset none to read whole files.")
        places.append([FileValue(stored[it.name], it.file.url, it.file.size, 0, it.content or b"") for it in own])
    values = {name: pa.array([one.added[name] for one in fetched], columns.added[name]) for name in stored.values()}
    return contents.placed(pa.table(values), places)


def _unflagged_clip(chunk: Chunk, row: int, fields: Sequence[str]) -> SettingsError:
    """The error for a row that has a clip's times which no flag names. It stops the conversion even under skip."""
    reason = (
        f"by its {' and '.join(map(json.dumps, fields))}, the row is about only a part of its recording. Give "
        "--offset and --duration the fields with the clip's start and length in seconds, or pass --offset none to "
        "store the whole file."
    )
    return SettingsError(str(chunk.locate(InputError(reason, row=row))))


def _at(of_row: Any, places: Sequence[int], row: int) -> Any:
    """The line or file of a row that was taken from a chunk, where it stood at `places[row]`."""
    return of_row(places[row])


def _taken(table: pa.Table | list[Any], rows: Sequence[int]) -> pa.Table | list[Any]:
    """These rows of a table, or of a list of samples."""
    return [table[row] for row in rows] if isinstance(table, list) else table.take(np.array(rows, np.int64))


def _joined(
    table: pa.Table | list[Any], fetched: Sequence[FetchedRow], columns: PathColumns, options: Options
) -> pa.Table | list[Any]:
    """The table's rows with the fields of their fetched files added."""
    added = {name: kind for name, kind in columns.added.items() if options.wants(name)}
    if isinstance(table, list):
        rows = [copy.copy(row) for row in table]  # The table outlives these rows, and must not hold their files.
        for row, one in zip(rows, fetched, strict=True):
            row.update({name: unsigned(value) for name, value in row.items()} | one.paths)
            row.update({_OWN + name: row.pop(name) for name in added if name in row})
            row.update({name: one.added.get(name) for name in added})
        return rows
    stored = {}
    for name in table.column_names:
        column = table[name]
        if name in columns.path_fields and any(one.paths[name] != one.row[name] for one in fetched):
            column = pa.array([one.paths[name] for one in fetched], with_room_for_bytes(column.type))
        elif _has_signed_url(column):
            column = pa.array(map(unsigned, column.to_pylist()), column.type)
        stored[_stored_name(name, columns, options)] = column
    stored.update({name: pa.array([one.added.get(name) for one in fetched], kind) for name, kind in added.items()})
    return pa.table({name: column for name, column in stored.items() if options.wants(name)})


def _has_signed_url(column: pa.ChunkedArray) -> bool:
    """Whether a column of text holds any URL with a signature."""
    is_text = column.type in (pa.string(), pa.large_string())
    return is_text and bool(pc.any(pc.match_substring_regex(column, SIGNED_URL)).as_py())


def _stored_name(name: str, columns: PathColumns, options: Options) -> str:
    """The name under which a field of the table is stored, which differs if an added field takes its own."""
    return _OWN + name if name in columns.added and options.wants(name) else name
