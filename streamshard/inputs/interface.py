"""What an input format implements.

A format splits a file into slices that can be read independently, and reads a slice as chunks and bad rows:

    from streamshard.inputs import lines

    def read(slice: Slice, options: Options) -> Iterator[Item]:
        for raw in lines.unchecked(slice, options):
            block, bad_rows = lines.checked(raw, slice.file)
            yield from bad_rows
            table = pa.table({"words": pc.utf8_split_whitespace(block.texts)})
            wanted = table.select([name for name in table.column_names if options.wants(name)])
            yield Chunk(wanted, slice.file.name, block.line_of, "line", table.column_names, block.done)

    FORMAT = Format("words", (".words",), lines.split, read)

A line in `registry.py` then makes it known. A record that cannot be read is yielded as a `BadRow`, before its chunk.
The user's `--type` is applied to the chunks afterwards. Here `lines.py` does the splitting, the decoding and the line
numbers. A binary format reads its bytes with `files.opened`, and may leave a file in one piece with `Slice.whole`.

Where the slices and chunks end must depend on the input alone, since their ends decide a dataset's shards. Damage that
leaves no next row to go on with is raised as an `InputError`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.summary import Summary
from streamshard.inputs.files import File, OpenFile
from streamshard.inputs.in_place.interface import Placed
from streamshard.inputs.options import Options

SLICE_BYTES = 128 << 20


@dataclass(frozen=True)
class PartitionValue:
    """What a folder such as `year=2024/` says about every sample below it."""

    name: str
    text: str | None
    is_integer: bool  # whether all folders of this name hold integers


@dataclass(frozen=True)
class Head:
    """The first `records` of a slice, for which `size` of its bytes are read."""

    records: int
    size: int


@dataclass(frozen=True)
class Slice:
    """A piece of an input that can be read by itself.

    `start` and `stop` count what the format cuts by, such as bytes or row groups. `size` is its share of the stored
    bytes. `detail` is whatever else the format needs to read it, and must pickle.
    """

    file: File
    start: int
    stop: int
    size: int = field(repr=False)  # A restart ignores it: the rest says what is read, and any edit may shift it.
    detail: Any = None
    partition: tuple[PartitionValue, ...] = field(default=(), kw_only=True)
    head: Head | None = field(default=None, kw_only=True)  # All that --limit takes of it. A format ignores this.

    @staticmethod
    def whole(file: File, detail: Any = None) -> Slice:
        """All the bytes of a file as one slice."""
        return Slice(file, 0, file.size, file.size, detail)

    def bytes_read(self, stream: OpenFile) -> int:
        """How much of its `size` has been read, for a slice that begins at byte `start`."""
        # Arrow's decompressor may close the file on reaching its end.
        return self.size if stream.raw.closed else int(min(stream.raw.tell() - self.start, self.size))


@dataclass(frozen=True)
class Chunk:
    """A record batch: consecutive rows of one slice, and where in the file each came from."""

    table: pa.Table | list[Any]  # a list for samples from Python, and for JSON under `Options.as_values`
    file: str
    line_of: Callable[[int], int]  # from a row of the table to its place in the file, counted from 1
    unit: str  # what that place counts, such as "line", "row" or "record"
    fields: Sequence[str]  # those in the file, wanted or not
    done: int  # how much of the slice's `size` has been read
    file_of: Callable[[int], str] | None = None  # where each row is a file of its own
    objects: bool = False  # whether the rows were JSON objects, each with its own keys
    placed: Placed | None = None  # where the rows' values lie, under `Options.in_place`
    wide_types: Summary | None = None  # of fields whose integers are narrower in the table

    def locate(self, error: InputError, advice: str = "") -> InputError:
        """Turns an error about a row of the table into one about a place in the file."""
        if error.row is not None and self.file_of:
            return error.at(self.file_of(error.row), None, advice=advice)
        return error.at(self.file, None if error.row is None else self.line_of(error.row), self.unit, advice)


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be stored: an error that names its place, and its bytes or values."""

    error: InputError
    record: object


@dataclass(frozen=True)
class LazyChunk:
    """A chunk that is costly to decode, or whose decoding depends on the types of the rows before it.

    `decode` takes those types, and yields any bad rows and then the one chunk. It is called before the reader is asked
    for its next item, or not at all.
    """

    decode: Callable[[Summary], Iterator[BadRow | Chunk]]


Item = Chunk | BadRow | LazyChunk
Read = Callable[[Slice, Options], Iterator[Item]]
Listing = Mapping[str, File]  # The files of a folder or glob, sorted, by their paths inside it.


@dataclass(frozen=True)
class Format:
    """A format in which each file stands alone."""

    name: str
    suffixes: tuple[str, ...]
    split: Callable[[File, int, Options], list[Slice]]  # into slices of about so many bytes
    read: Read
    recognises: Callable[[bytes], bool] | None = None  # from the first bytes, where the name says nothing
    parsed: bool = False  # whether its floats were parsed from text
    agree: Callable[[Sequence[Slice], Options], list[Slice]] | None = None  # settles what all slices must read alike
    flags: tuple[str, ...] = ()  # those that it reads and some other formats do not, such as "--encoding"
    in_place: bool = False  # whether it can say where its values lie


@dataclass(frozen=True)
class Contents:
    """A folder's slices, the names of its values of "label", and the fields to index without being asked."""

    slices: Sequence[Slice]
    classes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()


@dataclass(frozen=True)
class FolderFormat:
    """A format in which files belong together."""

    name: str
    claims: Callable[[Listing], bool]
    split: Callable[[Listing, int, Options], Contents]
    read: Read
    parsed: bool = False
    flags: tuple[str, ...] = ()
    in_place: bool = False


def decode(item: Item, types: Summary) -> Iterable[BadRow | Chunk]:
    """What an item stands for, given the types of the rows before it."""
    return item.decode(types) if isinstance(item, LazyChunk) else [item]


def after_chunks(items: Iterable[Item], count: int) -> Iterator[Item]:
    """A reader's items after its first `count` chunks."""
    for item in items:
        if not count:
            yield item
        elif not isinstance(item, BadRow):
            count -= 1


def map_chunks(items: Iterable[Item], change: Callable[[Chunk], Chunk]) -> Iterator[Item]:
    """Applies `change` to each of a reader's chunks. A lazy chunk stays lazy."""

    def changed(item: Item, types: Summary) -> Iterator[BadRow | Chunk]:
        for decoded in decode(item, types):
            yield change(decoded) if isinstance(decoded, Chunk) else decoded

    for item in items:
        if isinstance(item, LazyChunk):
            yield LazyChunk(functools.partial(changed, item))
        else:
            yield change(item) if isinstance(item, Chunk) else item


def is_worth_searching(file: File, slice_bytes: int) -> bool:
    """Whether to cut a file whose cuts take a search, during which every worker waits.

    The largest slices mean a large input, whose files of ordinary size are work enough to share out as they are.
    """
    return file.size > (8 if slice_bytes >= SLICE_BYTES else 1) * slice_bytes


def even_slices(file: File, items: int, count: int, detail: Any = None) -> list[Slice]:
    """Cuts a file of so many items, such as rows, into `count` slices of about equal size."""
    slices = []
    for before, after in itertools.pairwise(range(count + 1)):
        size = file.size * after // count - file.size * before // count
        slices.append(Slice(file, items * before // count, items * after // count, size, detail))
    return slices


def spans_of(sizes: Iterable[int], least: int) -> Iterator[slice]:
    """Cuts a sequence of items with these sizes into spans, each but the last of at least this size."""
    start = stop = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= least:
            yield slice(start, stop)
            start = stop
            total = 0
    if start < stop:
        yield slice(start, stop)
