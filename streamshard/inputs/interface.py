"""What every format shares: an input is cut into parts, and a part is read as chunks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.summary import Summary
from streamshard.inputs.files import File, OpenFile

PART_BYTES = 128 << 20
CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Options:
    """The flags that say how to read. A format ignores those that do not concern it; None means "find out"."""

    types: Mapping[str, pa.DataType] = field(default_factory=dict)
    encoding: str | None = None
    header: bool = True
    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    text_by: str = "line"
    proto: bytes | None = None  # a serialized FileDescriptorSet
    message: str | None = None
    records: str | None = None
    classes: tuple[str, ...] = field(default=(), repr=False)  # those that already have their numbers
    more_classes: bool = True  # whether others may be numbered after them
    quote: str | None = None  # what encloses a cell of a table, or "" where nothing does
    dtype: str | None = None  # of the ids in a file of tokens
    split_on: int | None = None  # the id between its documents
    format_named: bool = False  # whether --format was given, which settles doubts about what the files are


@dataclass(frozen=True)
class PartitionValue:
    """What a folder such as `year=2024/` says about every sample below it."""

    name: str
    text: str | None
    is_integer: bool  # whether all folders of this name hold integers


@dataclass(frozen=True)
class Part:
    """A piece of an input that can be read by itself. The cuts depend on the input alone.

    `start` and `stop` count what the format cuts by, such as bytes or row groups. `size` is its share of the stored
    bytes. `detail` is whatever else the format needs; it must pickle, and is part of what a restart compares.
    """

    file: File
    start: int
    stop: int
    size: int
    detail: Any = None
    partition: tuple[PartitionValue, ...] = field(default=(), kw_only=True)

    @staticmethod
    def whole(file: File, detail: Any = None) -> Part:
        """All the bytes of a file as one part."""
        return Part(file, 0, file.size, file.size, detail)

    def bytes_read(self, stream: OpenFile) -> int:
        """How much of its `size` has been read, for a part that begins at byte `start`."""
        # Arrow's decompressor may close the file on reaching its end.
        return self.size if stream.raw.closed else int(min(stream.raw.tell() - self.start, self.size))


def even_parts(file: File, items: int, count: int, detail: Any = None) -> list[Part]:
    """Cuts a file of so many items, such as rows, into `count` parts of about equal size."""
    cuts = [(items * part // count, file.size * part // count) for part in range(count + 1)] if count else []
    return [Part(file, start, stop, end - begin, detail) for (start, begin), (stop, end) in itertools.pairwise(cuts)]


def slices_of(sizes: Iterable[int], least: int) -> Iterator[slice]:
    """Cuts a sequence of items with these sizes into slices, each but the last of at least this size."""
    start = stop = total = 0
    for stop, size in enumerate(sizes, 1):
        if (total := total + size) >= least:
            yield slice(start, stop)
            start, total = stop, 0
    if start < stop:
        yield slice(start, stop)


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples of one part."""

    table: pa.Table | list[Any]  # a list for samples from Python, and for JSON on its way to a transform
    file: str
    line_of: Callable[[int], int]  # from a row of the table to its place in the file, counted from 1
    unit: str  # what that place counts, such as "line", "row" or "record"
    fields: Sequence[str]  # those in the file, wanted or not
    done: int  # how much of the part's `size` has been read
    file_of: Callable[[int], str] | None = None  # where each row is a file of its own
    objects: bool = False  # whether the samples were JSON objects, each with its own keys
    unread: Mapping[str, InputError] = field(default_factory=dict)  # fields that the table lacks because of a fault
    json_columns: Sequence[str] = ()  # those that hold JSON text, which a transform gets as values

    def locate(self, error: InputError, advice: str = "") -> InputError:
        """An error about a row of the table, as one about a place in the file."""
        if error.row is not None and self.file_of:
            return error.at(self.file_of(error.row), None, advice=advice)
        return error.at(self.file, None if error.row is None else self.line_of(error.row), self.unit, advice)


def stop(error: InputError, record: object) -> None:
    """Raises the error about a bad record. This is the default for `Request.reject`."""
    raise error


@dataclass(frozen=True)
class Request:
    """How to read a part.

    Every bad record goes to `reject`, with its bytes or values. If that returns, reading goes on without the record.
    Damage that leaves no next record to go on with is raised instead.

    `known` gives the types of the samples so far. While `skipping` is true, the next chunk will be thrown away, so a
    format may leave its table empty. The number of chunks, and where each ends, must depend on neither.
    """

    keep: frozenset[str] | None = None
    drop: frozenset[str] = frozenset()
    reject: Callable[[InputError, object], None] = field(default=stop, repr=False)
    chunk_bytes: int = CHUNK_BYTES
    options: Options = field(default_factory=Options)
    known: Callable[[], Summary] = field(default=Summary, repr=False)
    skipping: Callable[[], bool] = field(default=bool, repr=False)
    texts: frozenset[str] = frozenset()  # the fields to be tokenized, which are text whatever they look like
    unstored: frozenset[str] = frozenset()  # dropped, and wanted only for a transform: null where they cannot be read
    for_transform: bool = False  # whether Python values will do in place of a table
    enough: int | None = None  # for a transform, a format may leave out the samples of a chunk past this many

    def wants(self, field: str) -> bool:
        return field not in self.drop and (self.keep is None or field in self.keep)


Read = Callable[[Part, Request], Iterator[Chunk]]


@dataclass(frozen=True)
class Format:
    """A format in which each file stands alone."""

    name: str
    suffixes: tuple[str, ...]
    split: Callable[[File, int, Options], list[Part]]  # into parts of about so many bytes
    read: Read
    recognises: Callable[[bytes], bool] | None = None  # from the first bytes, where the name says nothing
    parsed: bool = False  # whether its floats were parsed from text
    agree: Callable[[Sequence[Part], Options], list[Part]] | None = None  # settles what all its parts must read alike
    flags: tuple[str, ...] = ()  # those that it reads and some other formats do not, such as "--encoding"


@dataclass(frozen=True)
class Contents:
    """A folder's parts, the names of its values of "label", and the fields to index without being asked."""

    parts: Sequence[Part]
    classes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()


Listing = Mapping[str, File]  # The files of a folder or glob, sorted, by their paths inside it.


@dataclass(frozen=True)
class FolderFormat:
    """A format in which files belong together."""

    name: str
    claims: Callable[[Listing], bool]
    split: Callable[[Listing, int, Options], Contents]
    read: Read
    parsed: bool = False
    flags: tuple[str, ...] = ()
