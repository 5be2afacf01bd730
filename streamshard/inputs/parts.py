"""What every format shares: a file is cut into parts, and a part is read as chunks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs.files import File

PART_BYTES = 128 << 20
CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Part:
    """A piece of a file that can be read by itself. The cuts depend on the file alone.

    `start` and `stop` count what the format cuts by: bytes, or row groups. `size` is its share of the stored bytes.
    """

    file: File
    start: int
    stop: int
    size: int


@dataclass(frozen=True)
class Chunk:
    """Consecutive samples of one part."""

    table: pa.Table
    file: str
    line_of: Callable[[int], int]  # from a row of the table to its place in the file, counted from 1
    unit: str  # what that place counts: "line" or "row"
    fields: Sequence[str]  # those in the file, wanted or not
    done: int  # how much of the part's `size` has been read

    def locate(self, error: InputError, advice: str = "") -> InputError:
        """An error about a row of the table, as one about a place in the file."""
        return error.at(self.file, None if error.row is None else self.line_of(error.row), self.unit, advice)


def stop(error: InputError, record: bytes) -> None:
    """The default answer to a bad record."""
    raise error


@dataclass(frozen=True)
class Request:
    """How to read a part.

    Every bad record goes to `reject`, with its bytes. If that returns, the record is left out and reading goes on.
    Damage that leaves no next record to go on with is raised instead.
    """

    keep: frozenset[str] | None = None
    drop: frozenset[str] = frozenset()
    reject: Callable[[InputError, bytes], None] = stop
    chunk_bytes: int = CHUNK_BYTES

    def wants(self, field: str) -> bool:
        return field not in self.drop and (self.keep is None or field in self.keep)


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    split: Callable[[File, int], list[Part]]  # into parts of about so many bytes
    read: Callable[[Part, Request], Iterator[Chunk]]
    recognises: Callable[[bytes], bool] | None = None  # from the first bytes, where the name says nothing
    parsed: bool = False  # whether its floats were parsed from text
