"""Lines of text from a slice of a file, whatever its encoding, line ends and compression."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.nested import numbers_of, take
from streamshard.inputs import byte_ranges, encoding
from streamshard.inputs.files import File, OpenFile, opened
from streamshard.inputs.interface import BadRow, Slice
from streamshard.inputs.options import CHUNK_BYTES, Options

MAX_LINE_BYTES = 256 << 20
LINE_END = re.compile(rb"\r\n|\n|\r")

_SEARCH_BYTES = 64 << 10
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class Lines:
    """Consecutive lines or paragraphs, without their last line ends. They are bytes until they are `checked`."""

    texts: pa.StringArray
    numbers: npt.NDArray[np.int64]  # within the slice, from 1
    before: Callable[[], int]  # the count of lines before the slice
    done: int  # how much of the slice's `size` has been read

    def line_of(self, row: int) -> int:
        """A row's line number in the file."""
        return self.before() + int(self.numbers[row])

    def take(self, rows: list[int]) -> Lines:
        """Only these rows, with their line numbers."""
        return Lines(take(self.texts, np.array(rows, np.int64)), self.numbers[rows], self.before, self.done)


def is_splittable(file: File, options: Options) -> bool:
    """Whether reading can begin at any line of the file, so that it can be cut into slices."""
    with opened(file) as stream:
        start = stream.read(_HEAD_BYTES)
        return not stream.compression and encoding.is_splittable(encoding.of_start(start, options.encoding))


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a file into byte ranges. Each slice reads the lines that begin in its range."""
    if file.size <= slice_bytes or options.limit or not is_splittable(file, options):
        return [Slice.whole(file)]
    cuts = [*range(0, file.size, slice_bytes), file.size]
    return [Slice(file, start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]


def unchecked(slice: Slice, options: Options) -> Iterator[Lines]:
    """Every line of the slice as bytes, which may be blank or invalid."""
    # Counting means reading all that comes before the slice, so it waits until a message needs a line number.
    before = functools.cache(functools.partial(_lines_before, slice))
    count = 0
    with opened(slice.file) as stream:
        for block in _blocks(pieces(stream, slice, options)):
            if block is None:
                reason = f"the line is longer than {MAX_LINE_BYTES >> 20} MiB. Put each sample on a line of its own."
                raise InputError(reason, file=slice.file.name, line=before() + count + 1)
            raw = pc.split_pattern(byte_ranges.whole(block), b"\n").values
            if block.endswith(b"\n"):
                raw = raw.slice(0, len(raw) - 1)
            # Files joined with `cat` keep their byte-order marks, so one can begin any line.
            if pc.any(pc.starts_with(raw, "\ufeff")).as_py():
                raw = pc.replace_substring_regex(raw, b"^(?:\xef\xbb\xbf)+", b"")
            numbers = np.arange(count + 1, count + 1 + len(raw), dtype=np.int64)
            yield Lines(raw, numbers, before, slice.bytes_read(stream))
            count += len(raw)


def checked(block: Lines, file: File) -> tuple[Lines, list[BadRow]]:
    """The lines that are text and not blank, and those that are not text."""
    bad_rows = damaged(block, file)
    if bad_rows:
        block = block.take([row for row in range(len(block.texts)) if row not in bad_rows])
    texts = block.texts.view(pa.string())
    numbers = block.numbers
    filled = ~blank(texts)
    if not filled.all():
        texts = texts.filter(filled)
        numbers = numbers[filled]
    return Lines(texts, numbers, block.before, block.done), list(bad_rows.values())


def damaged(block: Lines, file: File) -> dict[int, BadRow]:
    """The lines that are not text, by their rows in the block."""
    bad_rows = {}
    for row, (reason, below) in faults(block.texts).items():
        error = InputError(reason, file=file.name, line=block.line_of(row) + below)
        bad_rows[row] = BadRow(error, block.texts[row].as_py())
    return bad_rows


def blank(raw: pa.Array) -> npt.NDArray[np.bool_]:
    """For each line, whether it is empty or only white space."""
    texts = raw.view(pa.string())
    return np.asarray((numbers_of(pc.binary_length(texts)) == 0) | numbers_of(pc.ascii_is_space(texts)))


def faults(raw: pa.BinaryArray) -> dict[int, tuple[str, int]]:
    """For each record that is not text: why, and how many of its lines come before the fault."""
    with contextlib.suppress(pa.ArrowInvalid):
        raw.cast(pa.string())  # Raises unless all is UTF-8.
        lowest_byte = np.frombuffer(raw.buffers()[2] or b"", np.uint8).min(initial=1)
        if lowest_byte > 0:
            return {}
    found = {}
    for row, record in enumerate(raw.to_pylist()):
        if encoding.fault(record):
            reasons = enumerate(map(encoding.fault, record.splitlines()))
            found[row] = next((reason, below) for below, reason in reasons if reason)
    return found


def pieces(stream: OpenFile, slice: Slice, options: Options) -> Iterator[bytes]:
    """The slice's content as UTF-8, cut anywhere. `encoding.fault` explains what is left invalid."""
    start = stream.read(_HEAD_BYTES)
    if slice.size < slice.file.size:
        stored = _range(stream, slice, options.chunk_bytes)
    else:
        first = start + stream.read(max(options.chunk_bytes - len(start), 0))
        stored = itertools.chain([first], iter(functools.partial(stream.read, options.chunk_bytes), b""))
    yield from encoding.as_utf8(stored, encoding.of_start(start, options.encoding), slice.file.name)


def _range(stream: OpenFile, slice: Slice, size: int) -> Iterator[bytes]:
    """Yields the bytes of the lines that begin in the slice, in pieces of up to `size`."""
    start = _line_start(stream, slice.start)
    stop = _line_start(stream, slice.stop)
    stream.raw.seek(start)
    while start < stop and (piece := stream.read(min(size, stop - start))):
        start += len(piece)
        yield piece
    if start < max(stop, slice.stop):
        raise InputError("it got shorter while it was read. Convert it once it is complete.", file=slice.file.name)


def _line_start(stream: OpenFile, position: int) -> int:
    """Where the first line that begins at or after `position` does, or else the file's end."""
    if position == 0:
        return 0
    position -= 1
    while True:
        stream.raw.seek(position)
        # One byte more than is searched, so that a CRLF is never seen as a CR.
        ahead = stream.read(_SEARCH_BYTES + 1)
        found = LINE_END.search(ahead)
        if found and found.start() < _SEARCH_BYTES:
            return position + found.end()
        if len(ahead) <= _SEARCH_BYTES:
            return position + len(ahead)
        position += _SEARCH_BYTES


def with_line_feeds(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The pieces with every line end made LF, even a CRLF that is cut in two."""
    after_return = False
    for piece in filter(None, pieces):
        is_cut_in_two = after_return and piece.startswith(b"\n")
        after_return = piece.endswith(b"\r")
        if is_cut_in_two:
            piece = piece[1:]
        yield piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in piece else piece


def _blocks(pieces: Iterator[bytes]) -> Iterator[bytes | None]:
    """Blocks of whole lines with every line end made LF; None on meeting a line that is too long."""
    # Whole lines wait for the next piece, so that a last line without a line end does not become a block by itself.
    ended: list[bytes | memoryview] = []
    begun: list[bytes] = []
    for piece in with_line_feeds(pieces):
        if ended:
            yield b"".join(ended)
            ended = []
        cut = piece.rfind(b"\n") + 1
        first_line_end = piece.find(b"\n") if cut else len(piece)
        if sum(map(len, begun)) + first_line_end > MAX_LINE_BYTES:
            yield None
            return
        if cut:
            ended = [*begun, memoryview(piece)[:cut]]
            begun = []
        begun.append(piece[cut:])
    if last := b"".join([*ended, *begun]):
        yield last


def _lines_before(slice: Slice) -> int:
    """How many lines come before the slice, found by reading the file up to it."""
    if slice.start == 0:
        return 0
    with opened(slice.file) as stream:
        blocks = _blocks(_range(stream, Slice(slice.file, 0, slice.start, slice.start), CHUNK_BYTES))
        return sum(block.count(b"\n") for block in blocks if block)
