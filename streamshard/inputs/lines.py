"""Lines of text from a part of a file, whatever its encoding, line ends and compression."""

from __future__ import annotations

import codecs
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
from streamshard.inputs.files import File, Stream, head, opened
from streamshard.inputs.parts import Options, Part, Request

MAX_LINE_BYTES = 256 << 20

_LINE_END = re.compile(rb"\r\n|\n|\r")
_SEARCH_BYTES = 64 << 10

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass(frozen=True)
class Lines:
    """Consecutive lines that are valid text and not blank, without their line ends."""

    texts: pa.StringArray
    numbers: npt.NDArray[np.int64]  # within the part, from 1
    before: Callable[[], int]  # the count of lines before the part
    done: int

    def line_of(self, row: int) -> int:
        return self.before() + int(self.numbers[row])

    def take(self, rows: list[int]) -> Lines:
        return Lines(self.texts.take(pa.array(rows, pa.int64())), self.numbers[rows], self.before, self.done)


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes show."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each Latin character.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) <= max(even, odd) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def split(file: File, part_bytes: int, options: Options) -> list[Part]:
    """Byte ranges, each owning the lines that begin in it. Only plain UTF-8 can be entered in the middle."""
    whole = [Part(file, 0, file.size, file.size)]
    if file.size <= part_bytes:
        return whole
    with opened(file) as stream:
        if stream.compression or encoding_of(head(file)) != "utf-8":
            return whole
    cuts = [*range(0, file.size, part_bytes), file.size]
    return [Part(file, start, stop, stop - start) for start, stop in itertools.pairwise(cuts)]


def read(part: Part, request: Request) -> Iterator[Lines]:
    # Counting means reading all that comes before the part, so it waits until a message needs a line number.
    before = functools.cache(functools.partial(_lines_before, part))
    count = 0
    with opened(part.file) as stream:
        for block in _blocks(pieces(stream, part, request)):
            if block is None:
                reason = f"the line is longer than {MAX_LINE_BYTES >> 20} MiB. Put each sample on a line of its own."
                raise InputError(reason, file=part.file.name, line=before() + count + 1)
            raw = pc.split_pattern(pa.array([block], pa.binary()), b"\n").values
            raw = raw.slice(0, len(raw) - block.endswith(b"\n"))
            numbers = np.arange(count + 1, count + 1 + len(raw), dtype=np.int64)
            count += len(raw)
            texts = None if b"\0" in block else _as_text(raw)
            if texts is None:
                good = []
                for line, number in zip(raw.to_pylist(), numbers, strict=True):
                    fault = _fault(line)
                    if fault:
                        request.reject(InputError(fault, file=part.file.name, line=before() + int(number)), line)
                    good.append(b"" if fault else line)
                texts = pa.array(good, pa.binary()).cast(pa.string())
            # Files joined with `cat` keep their byte-order marks, so one can begin any line.
            if pc.any(pc.starts_with(texts, "\ufeff")).as_py():
                texts = pc.utf8_ltrim(texts, "\ufeff")
            filled = pc.invert(pc.or_(pc.equal(texts, ""), pc.ascii_is_space(texts)))
            if filled.false_count:
                texts, numbers = texts.filter(filled), numbers[filled.to_numpy(zero_copy_only=False)]
            if len(texts):
                # Arrow's decompressor may close the file on reaching its end.
                position = part.stop if stream.raw.closed else stream.raw.tell()
                yield Lines(texts, numbers, before, min(position - part.start, part.size))


def _as_text(lines: pa.BinaryArray) -> pa.StringArray | None:
    try:
        return lines.cast(pa.string())
    except pa.ArrowInvalid:
        return None


def _fault(line: bytes) -> str | None:
    try:
        line.decode()
    except UnicodeDecodeError as error:
        context = line[max(error.start - 20, 0) : error.end + 20].decode(errors="replace")
        return (
            f"byte 0x{line[error.start]:02x} in {context!r} is not valid UTF-8. If the file is in another encoding, "
            "save it as UTF-8: iconv -f WINDOWS-1252 -t UTF-8."
        )
    if b"\0" in line:
        return "the line holds a zero byte, so the file is damaged or is not text. Remove the byte, or check --format."
    return None


def pieces(stream: Stream, part: Part, request: Request) -> Iterator[bytes]:
    """The part's content as UTF-8, cut anywhere."""
    size = request.chunk_bytes
    if part.size < part.file.size:
        start, stop = _line_start(stream, part.start), _line_start(stream, part.stop)
        stream.raw.seek(start)
        while start < stop:
            piece = stream.read(min(size, stop - start))
            if not piece:
                break
            start += len(piece)
            yield piece
        if start < max(stop, part.stop):
            raise InputError("it got shorter while it was read. Convert it once it is complete.", file=part.file.name)
        return
    piece = stream.read(max(size, 4096))
    encoding = encoding_of(piece[:4096])
    # Half a surrogate pair is let through, to be reported with its line as invalid UTF-8.
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        while piece:
            yield piece if encoding == "utf-8" else decoder.decode(piece).encode(errors="surrogatepass")
            piece = stream.read(size)
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        reason = f"it begins as {encoding.upper()} but does not go on so ({error.reason}). Save it again as UTF-8."
        raise InputError(reason, file=part.file.name) from error


def _line_start(stream: Stream, position: int) -> int:
    """Where the first line that begins at or after `position` does, or else the file's end."""
    if position == 0:
        return 0
    position -= 1
    while True:
        stream.raw.seek(position)
        # One byte more than is searched, so that a CRLF is never seen as a CR.
        window = stream.read(_SEARCH_BYTES + 1)
        found = _LINE_END.search(window)
        if found and found.start() < _SEARCH_BYTES:
            return position + found.end()
        if len(window) <= _SEARCH_BYTES:
            return position + len(window)
        position += _SEARCH_BYTES


def _blocks(pieces: Iterator[bytes]) -> Iterator[bytes | None]:
    """Runs of whole lines with every line end made LF; None on meeting a line that is too long."""
    # Whole lines wait for the next piece, so that a last line without a line end does not become a run by itself.
    whole: list[bytes | memoryview] = []
    begun: list[bytes] = []
    after_return = False
    for piece in pieces:
        if not piece:
            continue
        if whole:
            yield b"".join(whole)
            whole = []
        skip, after_return = after_return and piece.startswith(b"\n"), piece.endswith(b"\r")
        piece = piece[skip:]
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        cut = piece.rfind(b"\n") + 1
        if sum(map(len, begun)) + (piece.find(b"\n") if cut else len(piece)) > MAX_LINE_BYTES:
            yield None
            return
        if cut:
            whole, begun = [*begun, memoryview(piece)[:cut]], []
        begun.append(piece[cut:])
    if last := b"".join([*whole, *begun]):
        yield last


def _lines_before(part: Part) -> int:
    if part.start == 0:
        return 0
    with opened(part.file) as stream:
        blocks = _blocks(pieces(stream, Part(part.file, 0, part.start, part.start), Request()))
        return sum(block.count(b"\n") for block in blocks if block)
