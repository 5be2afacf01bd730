"""Which encoding a text file is in, and its content as UTF-8.

Bytes that cannot be decoded come out as invalid UTF-8, so that the format can report them with their record.
"""

from __future__ import annotations

import codecs
import contextlib
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping

from chardetng_py import EncodingDetector

from streamshard.errors import InputError
from streamshard.inputs.files import File, opened

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SAMPLE_BYTES = 512  # Few, since one damaged byte among them hides that a file is UTF-8.
_CONTEXT_BYTES = 16  # of the sample that come before the first byte beyond ASCII
_PIECE_BYTES = 1 << 20
_NAMED_FILES = 5  # in the warnings about one encoding
_guesses: dict[tuple[str, int, str], str] = {}


def of_start(start: bytes, given: str | None = None) -> str | None:
    """The encoding that a byte-order mark, the user or the zero bytes of UTF-16 name, in that order."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # chardetng has no UTF-16: it read none of 120 short texts without a mark. Each Latin character has a zero half.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    order = "le" if odd >= even else "be"
    if given in ("utf-16", "utf-32"):
        return f"{given}-{order}"
    if given:
        return given.removesuffix("-sig")
    if max(even, odd) > len(start) / 4 and min(even, odd) <= max(even, odd) / 16:
        return f"utf-16-{order}"
    return None


def can_be_entered(encoding: str | None) -> bool:
    """Whether ASCII bytes always stand for themselves, so that reading can begin at any line."""
    return encoding is None or encoding.startswith(("utf-8", "ascii", "cp125", "iso8859", "koi8"))


def as_utf8(
    pieces: Iterator[bytes], start: bytes, file: File, given: str | None, guessed: Callable[[str, str], None]
) -> Iterator[bytes]:
    """Turns pieces of a file that begins with `start` into UTF-8. `guessed` is told of any other encoding guessed.

    ASCII reads alike in every encoding that can be guessed, so the guess waits for the first byte beyond it.
    """
    encoding, decoder = of_start(start, given), None
    if encoding and not given and not any(start.startswith(mark) for mark, _ in _MARKS):
        guessed(file.name, encoding)
    try:
        for piece in pieces:
            if encoding is None and not piece.isascii():
                encoding = _guess(file, start)
                if encoding != "utf-8":
                    guessed(file.name, encoding)
            if encoding is None or encoding == "utf-8":
                yield piece
                continue
            errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
            decoder = decoder or codecs.getincrementaldecoder(encoding)(errors)
            yield decoder.decode(piece).encode(errors="surrogatepass")
        if decoder:
            yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError as error:
        why = getattr(error, "reason", error)
        reason = f"it is not {str(encoding).upper()} throughout ({why}). Save it again as UTF-8, or pass --encoding."
        raise InputError(reason, file=file.name) from error


def fault(record: bytes) -> str | None:
    """Why a record from `as_utf8` is not text, if it is not."""
    try:
        record.decode()
    except UnicodeDecodeError as error:
        context = record[max(error.start - 20, 0) : error.end + 20].decode(errors="replace")
        if re.match(rb"\xed[\xa0-\xbf]", record[error.start : error.start + 2]):
            return f"a character in {context!r} is not valid in the file's encoding. Fix it, or pass --encoding."
        return (
            f"byte 0x{record[error.start]:02x} in {context!r} is not valid UTF-8. Fix it, or if the file is in another "
            "encoding, name that with --encoding, such as windows-1252, windows-1251, shift-jis or gbk."
        )
    if b"\0" in record:
        return (
            "the line holds a zero byte, so the file is damaged or is not text. Remove the byte, or check --format "
            "and --encoding."
        )
    return None


def warn_about_guesses(guessed: Mapping[str, str], told: dict[str, set[str]]) -> None:
    """Names the encoding guessed for each file. `told` keeps the files named so far, by their encoding."""
    for file, encoding in guessed.items():
        named = told.setdefault(encoding, set())
        if file not in named and len(named) < _NAMED_FILES:
            named.add(file)
            message = f"{file} is read as {encoding}, which is a guess. If its text looks wrong, pass --encoding."
            more = " Further files in this encoding are not named." if len(named) == _NAMED_FILES else ""
            warnings.warn(message + more, stacklevel=1)


def _guess(file: File, start: bytes) -> str:
    """What chardetng makes of the file's first text beyond ASCII. Every part of a file gets the same answer."""
    if (key := (file.url, file.size, file.version)) in _guesses:
        return _guesses[key]
    sample, detector = _sample(file, start), EncodingDetector()
    detector.feed(sample[:_SAMPLE_BYTES], last=len(sample) <= _SAMPLE_BYTES)
    # A Western domain settles close calls for Windows-1252. Without one, "naïve" and "£5" are misread.
    encoding: str = detector.guess(tld=b"fr", allow_utf8=True).lower().replace("windows-874", "cp874")
    if file.size > _PIECE_BYTES:  # Finding the sample again could mean reading most of the file.
        _guesses[key] = encoding
    return encoding


def _sample(file: File, start: bytes) -> bytes:
    """The content from just before its first byte beyond ASCII: more than `_SAMPLE_BYTES`, or all that is left."""
    sample = b""
    with contextlib.closing(_content(file, start)) as pieces:
        for piece in pieces:
            sample += piece
            beyond = None if sample.isascii() else re.search(rb"[\x80-\xff]", sample)
            sample = sample[max((beyond.start() if beyond else len(sample)) - _CONTEXT_BYTES, 0) :]
            if len(sample) > _SAMPLE_BYTES:
                break
    return sample


def _content(file: File, start: bytes) -> Generator[bytes, None, None]:
    """The file in pieces. It is opened again only if more than its `start` is asked for."""
    yield start
    if len(start) != file.size:
        with opened(file) as stream:
            stream.read(len(start))
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
