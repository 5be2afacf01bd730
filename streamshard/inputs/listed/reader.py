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
from streamshard.inputs.files import changed_meanwhile
from streamshard.inputs.files.named import Finder
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.interface import Chunk, Part, Read, Request, stop
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.fetching import FetchedRow, fetch
from streamshard.inputs.listed.linked import with_room_for_bytes
from streamshard.inputs.listed.row_values import unsigned
from streamshard.inputs.listed.survey import survey, with_nemo_clips
from streamshard.inputs.splitting import TASKS, Inputs, Task
from streamshard.storage.redaction import SIGNED_URL

_FEWEST_ROWS, _MOST_ROWS = 32, 4096  # in a task
# A task is one segment, since its chunks follow the sizes of files, which may be mended before a restart.
_ONE_SEGMENT = 1 << 60
_OWN = "table_"  # The start of the new name of a field whose own is taken, such as "data".
_Rejected = list[tuple[InputError, object]]


@dataclass(frozen=True)
class _RowsInTable:
    """Which `chunk` of the table's `part` holds some rows.

    A restart compares their `content` and not the table's time, so mending one row keeps the work done on the others.
    """

    part: Part = field(repr=False)
    chunk: int
    columns: PathColumns
    content: bytes


@dataclass(frozen=True)
class _Piece(Part):
    """Rows `start` to `stop` of a chunk. A restart ignores their share of the table's size, which any edit shifts."""

    size: int = field(repr=False)


def with_files(found: Inputs, columns: PathColumns, needed: Request, transformed: bool, skip: bool) -> Inputs:
    """The same inputs, with the files that their rows name. `needed` says which fields the conversion reads."""
    if not found.files:
        raise SettingsError("--file needs a table in a file. For samples from Python, read it in a sample_transform.")
    parts = [part for task in found.tasks for part in task.parts]

    def chunks(request: Request) -> Iterator[Chunk]:
        for name, part in parts:
            for chunk, rejected in _chunks(found.readers[name].read, part, request):
                if rejected and not skip:
                    stop(*rejected[0])
                yield chunk

    first_file = parts[0][1].file.name if parts else ""
    surveyed = survey(chunks(_table_request(columns, needed, transformed)), columns, first_file)
    count, columns = surveyed.rows, surveyed.columns
    # Every later reading of the table uses this request, so that a row always has the same number in its chunk.
    table = _table_request(columns, needed, transformed)
    if not transformed:  # A transform may cut the clips itself.
        columns = with_nemo_clips(surveyed, chunks(table))
    step = min(max(1 << (count // TASKS).bit_length(), _FEWEST_ROWS), _MOST_ROWS)
    tasks, task, rows = [], [], 0
    for name, part in parts:
        for piece in _pieces(found.readers[name].read, part, columns, table, step):
            task.append((name, piece))
            if (rows := rows + piece.stop - piece.start) >= step:
                tasks.append(Task(tuple(task)))
                task, rows = [], 0
    tasks += [Task(tuple(task))] * bool(task)
    readers = {
        name: replace(one, read=functools.partial(_read, one.read, table)) for name, one in found.readers.items()
    }
    return replace(found, tasks=tasks, readers=readers, part_bytes=_ONE_SEGMENT)


def _table_request(columns: PathColumns, needed: Request, transformed: bool) -> Request:
    """How to read the table: the fields that the conversion needs, and those that say what to store."""
    # With a suffix, a cell such as 007 is the start of a name.
    texts = needed.texts.union(columns.files if columns.suffix else ())
    request = Request(options=needed.options, texts=texts, for_transform=transformed)
    if transformed:
        return request
    renamed = {name for name in columns.added if needed.wants(name) and needed.wants(_OWN + name)}
    keep = None if needed.keep is None else needed.keep | columns.read_fields | renamed
    return replace(request, keep=keep, drop=needed.drop - columns.read_fields)


def _chunks(read: Read, part: Part, request: Request) -> Iterator[tuple[Chunk, _Rejected]]:
    """Each chunk of the table, with the bad records that were met on the way to it."""
    rejected: _Rejected = []
    for chunk in read(part, replace(request, reject=lambda error, record: rejected.append((error, record)))):
        yield chunk, rejected.copy()
        rejected.clear()
    if rejected:
        yield Chunk(pa.table({}), part.file.name, int, "line", (), part.size), rejected


def _pieces(read: Read, part: Part, columns: PathColumns, request: Request, step: int) -> Iterator[Part]:
    finder, before = Finder(part.file.url, columns.root, columns.storage_options), 0
    file = replace(part.file, size=0, version="")
    for number, (chunk, rejected) in enumerate(_chunks(read, part, request)):
        count = len(chunk.table)
        starts = range(0, max(count, bool(rejected)), step)
        for start in starts:
            end = min(start + step, count)
            content = _content(_taken(chunk.table, range(start, end)), columns, finder, [] if start else rejected)
            size = (chunk.done - before) // len(starts)
            yield _Piece(file, start, end, size, _RowsInTable(part, number, columns, content))
        before = chunk.done


def _content(table: pa.Table | list[Any], columns: PathColumns, finder: Finder, rejected: _Rejected) -> bytes:
    """A hash of some rows, and of the sizes and times of the local files that they name."""
    hashed = hashlib.sha256(ascii(rejected).encode())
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


def _read(read: Read, table: Request, piece: Part, request: Request) -> Iterator[Chunk]:
    rows, number = piece.detail, 0
    table = replace(table, skipping=lambda: number < rows.chunk)
    for chunk, rejected in _chunks(read, rows.part, table):
        if number == rows.chunk:
            for error, record in [] if piece.start else rejected:
                request.reject(error, record)
            yield from _with_content(chunk, piece, request)
            return
        number += 1
    raise changed_meanwhile(piece.file.name)


def _with_content(chunk: Chunk, piece: Part, request: Request) -> Iterator[Chunk]:
    columns, start = piece.detail.columns, piece.start
    finder = Finder(piece.file.url, columns.root, columns.storage_options)
    renamed = [_OWN + name for name in columns.added if name in chunk.fields]
    fields = [*chunk.fields, *renamed, *columns.added]
    for run in fetch(columns.rows(_taken(chunk.table, range(start, piece.stop))), columns, finder, request):
        good: dict[int, FetchedRow] = {}
        for row, one in enumerate([] if request.skipping() else run, start):
            if one.fault:
                one.fault.row = row
                request.reject(chunk.locate(one.fault), one.row)
            elif unheeded := columns.times.unheeded(one.row, one.shortest_seconds):
                raise _unflagged_clip(chunk, row, unheeded)
            else:
                good[row] = one
        start, places = start + len(run), list(good)
        yield replace(
            chunk,
            table=_joined(_taken(chunk.table, places), list(good.values()), columns, request),
            line_of=functools.partial(_at, chunk.line_of, places),
            file_of=chunk.file_of and functools.partial(_at, chunk.file_of, places),
            fields=list(dict.fromkeys(fields)),
            done=piece.size * (start - piece.start) // (piece.stop - piece.start),
        )


def _unflagged_clip(chunk: Chunk, row: int, fields: Sequence[str]) -> SettingsError:
    """It is no bad record to skip, since the flags are at fault."""
    reason = (
        f"by its {' and '.join(map(json.dumps, fields))}, the row is about only a part of its recording. Give "
        "--offset and --duration the fields with the clip's start and length in seconds, or pass --offset none to "
        "store the whole file."
    )
    return SettingsError(str(chunk.locate(InputError(reason, row=row))))


def _at(of_row: Any, places: Sequence[int], row: int) -> Any:
    return of_row(places[row])


def _taken(table: pa.Table | list[Any], rows: Sequence[int]) -> pa.Table | list[Any]:
    return [table[row] for row in rows] if isinstance(table, list) else table.take(np.array(rows, np.int64))


def _joined(
    table: pa.Table | list[Any], fetched: Sequence[FetchedRow], columns: PathColumns, request: Request
) -> pa.Table | list[Any]:
    added = {name: kind for name, kind in columns.added.items() if request.wants(name)}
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
        stored[_stored_name(name, columns, request)] = column
    stored.update({name: pa.array([one.added.get(name) for one in fetched], kind) for name, kind in added.items()})
    return pa.table({name: column for name, column in stored.items() if request.wants(name)})


def _has_signed_url(column: pa.ChunkedArray) -> bool:
    is_text = column.type in (pa.string(), pa.large_string())
    return is_text and bool(pc.any(pc.match_substring_regex(column, SIGNED_URL)).as_py())


def _stored_name(name: str, columns: PathColumns, request: Request) -> str:
    """A field of the table gets another name if an added field takes its own."""
    return _OWN + name if name in columns.added and request.wants(name) else name
