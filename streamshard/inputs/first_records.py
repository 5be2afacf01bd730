"""The first records of some files, for `--limit`. A record counts whether it is good or bad."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from streamshard.errors import InputError
from streamshard.format.summary import Summary
from streamshard.inputs.interface import BadRow, Chunk, Head, Item, LazyChunk, Read, Slice, decode
from streamshard.inputs.options import FieldChoice, Options
from streamshard.inputs.splitting import Inputs, Task

_CHUNK_BYTES = 1 << 20  # The last chunk is read whole, however little of it is wanted.
_MOST_GROWTH = 16


def of(inputs_in: Callable[[int], Inputs], limit: int, options: Options) -> Inputs:
    """The inputs, cut off after `limit` records. `inputs_in` gives those in so many of the first files.

    `options` says which fields the user has chosen.
    """
    files = 1
    while True:
        found = inputs_in(files)
        tasks, records = _first_tasks(found, limit, options)
        if records == limit or not found.partial:
            break
        needed = -(-found.files * limit // max(records, 1))
        files = max(2 * files, min(needed, _MOST_GROWTH * max(files, found.files)))
    readers = {name: replace(one, read=functools.partial(_read, one.read)) for name, one in found.readers.items()}
    return replace(found, tasks=tasks, readers=readers, size=sum(task.size for task in tasks))


def _first_tasks(found: Inputs, limit: int, options: Options) -> tuple[list[Task], int]:
    """The tasks with up to `limit` records, and how many they have."""
    tasks: list[Task] = []
    records = 0
    for task in found.tasks:
        for number, (name, slice) in enumerate(task.slices):
            count = functools.partial(_counted, found.readers[name].read, slice, limit - records)
            try:
                head = count(replace(options, fields=FieldChoice(keep=frozenset())))
            except InputError:
                head = count(options)  # In an .npz, only the chosen arrays tell how many rows there are.
            records += head.records
            if records == limit:
                return [*tasks, Task((*task.slices[:number], (name, replace(slice, head=head))))], records
        tasks.append(task)
    return tasks, records


def _counted(read: Read, slice: Slice, most: int, options: Options) -> Head:
    """A slice's first records, of which there may be fewer than `most`."""
    records = done = 0
    for item in _read(read, replace(slice, head=Head(most, slice.size)), options):
        for one in decode(item, Summary()):
            if isinstance(one, Chunk):
                records += len(one.table)
                done = one.done
            else:
                records += 1
    return Head(records, done)


def _read(read: Read, slice: Slice, options: Options) -> Iterator[Item]:
    """Reads a slice as far as its `head` goes, if it has one."""
    if slice.head is None:
        yield from read(slice, options)
        return
    left = slice.head.records
    bad_rows: list[BadRow] = []  # They come before the chunk among whose rows they lie.
    decoded = False

    def kept(item: Item, types: Summary) -> Iterator[BadRow | Chunk]:
        nonlocal left, decoded
        decoded = True
        for one in decode(item, types):
            if isinstance(one, BadRow):
                bad_rows.append(one)
                continue
            bad, rows = _first(bad_rows, one, left)
            bad_rows.clear()
            left -= len(bad) + rows
            yield from bad
            yield replace(one, table=one.table[:rows])

    for item in read(slice, replace(options, chunk_bytes=_CHUNK_BYTES)):
        if isinstance(item, BadRow):
            bad_rows.append(item)
            continue
        decoded = False
        yield LazyChunk(functools.partial(kept, item))
        if not decoded:
            list(kept(item, Summary()))  # A chunk that is passed over counts too.
        if not left:
            return
    yield from bad_rows[:left]


def _first(bad_rows: list[BadRow], chunk: Chunk, most: int) -> tuple[list[BadRow], int]:
    """The bad rows among a chunk's first `most` records, and the number of its good ones there."""
    rows = min(len(chunk.table), most)
    bad: list[BadRow] = []
    for one in sorted(bad_rows, key=lambda one: one.error.line or 0):
        last = most - len(bad) - 1  # The row that would have to give way.
        if last < 0 or (last < rows and not _comes_before(one.error, chunk, last)):
            break
        bad.append(one)
    return bad, min(rows, most - len(bad))


def _comes_before(error: InputError, chunk: Chunk, row: int) -> bool:
    """Whether a bad record lies no later in the input than this row of the chunk."""
    if chunk.file_of:
        return (error.file or "") <= chunk.file_of(row)
    return (error.line or 0) <= chunk.line_of(row)
