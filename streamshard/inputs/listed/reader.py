"""Reading a table of paths. It is small for the work that it stands for, so it is cut into tasks by rows."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.files import changed_meanwhile
from streamshard.inputs.files.named import Finder
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.interface import Chunk, Part, Read, Request, stop
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.fetching import FetchedRow, fetch
from streamshard.inputs.splitting import TASKS, Inputs, Task

_FEWEST_ROWS, _MOST_ROWS = 32, 4096  # in a task
# A task is one segment, since its chunks follow the sizes of files, which may be mended before a restart.
_ONE_SEGMENT = 1 << 60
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
    named = set(columns.flags)
    keep, drop = None if needed.keep is None else needed.keep | named, needed.drop - named
    # Every reading of the table uses this request, so that a row always has the same number in its chunk.
    table = Request(None, frozenset(), options=needed.options, texts=needed.texts, for_transform=True)
    table = table if transformed else replace(table, keep=keep, drop=drop, for_transform=False)
    parts = [part for task in found.tasks for part in task.parts]
    count, columns = _survey([(found.readers[name].read, part) for name, part in parts], columns, table, skip)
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


def _chunks(read: Read, part: Part, request: Request) -> Iterator[tuple[Chunk, _Rejected]]:
    """Each chunk of the table, with the bad records that were met on the way to it."""
    rejected: _Rejected = []
    for chunk in read(part, replace(request, reject=lambda error, record: rejected.append((error, record)))):
        yield chunk, rejected.copy()
        rejected.clear()
    if rejected:
        yield Chunk(pa.table({}), part.file.name, int, "line", (), part.size), rejected


def _survey(
    parts: Sequence[tuple[Read, Part]], columns: PathColumns, request: Request, skip: bool
) -> tuple[int, PathColumns]:
    """Counts the rows and finds the fields with audio. A fault of the table shows here, before any file is fetched."""
    count, fields, audio = 0, dict[str, None](), set[str]()
    for read, part in parts:
        for chunk, rejected in _chunks(read, part, request):
            if rejected and not skip:
                stop(*rejected[0])
            count += len(chunk.table)
            fields.update(dict.fromkeys(chunk.fields))
            if isinstance(chunk.table, list):
                fields.update((name, None) for row in chunk.table for name in row)
            for name in set(columns.files) - audio:
                paths = (row.get(name) for row in columns.rows(chunk.table))
                audio.update([name] * any(isinstance(path, str) and columns.is_recording(path) for path in paths))
    for name, flag in columns.flags.items():
        if count and name not in fields:
            reason = f'No row has the field "{name}". Give {flag} one of: {", ".join(fields)}.'
            raise InputError(reason, file=parts[0][1].file.name, field=name)
    if count and (columns.offset or columns.duration) and not audio:
        raise SettingsError("--offset and --duration cut audio, but no --file field has names such as a.wav.")
    columns = replace(columns, audio=frozenset(audio))
    for name in columns.added:
        if name in fields and request.wants(name):
            warnings.warn(f'--file replaces the table\'s own "{name}". To keep both, rename that field.', stacklevel=4)
    return count, columns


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
    for path in (row.get(name) for row in columns.rows(table) for name in columns.files):
        with contextlib.suppress(InputError, OSError):
            if isinstance(path, str) and not is_remote(url := finder.locate(path)[0]):
                found = os.stat(url)
                hashed.update(ascii((url, found.st_size, found.st_mtime_ns)).encode())
    return hashed.digest()


def _read(read: Read, table: Request, piece: Part, request: Request) -> Iterator[Chunk]:
    rows, number = piece.detail, 0
    table = replace(table, guessed=request.guessed, skipping=lambda: number < rows.chunk)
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
    finder, fields = Finder(piece.file.url, columns.root, columns.storage_options), [*chunk.fields, *columns.added]
    for run in fetch(columns.rows(_taken(chunk.table, range(start, piece.stop))), columns, finder, request):
        good: dict[int, FetchedRow] = {}
        for row, one in enumerate([] if request.skipping() else run, start):
            if one.fault:
                one.fault.row = row
                request.reject(chunk.locate(one.fault), one.row)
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
            row.update({name: one.values.get(name) for name in added})
        return rows
    own = {name: table[name] for name in table.column_names if request.wants(name)}
    return pa.table(own | {name: pa.array([one.values.get(name) for one in fetched], added[name]) for name in added})
