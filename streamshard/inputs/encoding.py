"""Which encoding a text file is in, and its content as UTF-8.

Bytes that cannot be decoded come out as invalid UTF-8, so that the format can report them with their record.
"""

from __future__ import annotations

import codecs
import contextlib
import itertools
import re
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping

import numpy as np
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
_VALID_BYTES = 512  # from the first one beyond ASCII. If they are UTF-8, so is the file.
_SAMPLE_BYTES = 64 << 10
_SEARCHED_BYTES = 64 << 20
_LEAST_EVIDENCE = 8  # bytes beyond ASCII, to tell apart the encodings that are not Western
_CONTEXT_BYTES = 8  # on each side of a byte beyond ASCII
_WESTERN_UTF8 = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
# Windows-1252 shows the letters of Turkish, Polish and other languages as these.
_UNUSUAL = re.compile("[\\xd0\\xdd\\xde\\xf0\\xfd\\xfe\\xb9\\u0160\\u0161\\u017d\\u017e\\u0178]")
# Read as Windows-1252, these are more often damage than text: rare signs, and other signs in the middle of a word.
_UNLIKELY = re.compile(
    "[\ufffd\xff\xfe\xc2\xc3\xa4\xa6\xa8\xac\xaf\xb8\u0192\u02c6\u02dc\u2020\u2021\u2030\u017d\u0178]"
    "|(?<=[a-z])[^\\w\0-\x7f\xa0\xad\xb4\xb7\u2013\u2014\u2019\u2026](?=[a-z])"
)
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
    """The encoding of a file that is not all ASCII. Every part of a file gets the same answer."""
    key = file.url, file.size, file.version
    if key in _guesses:
        return _guesses[key]
    with contextlib.closing(_content(file, start)) as content:
        sample = _sample(itertools.dropwhile(bytes.isascii, content))
    encoding = "utf-8" if sample is None else _encoding_of(sample)
    if file.size > _PIECE_BYTES:  # Finding the sample again could mean reading most of the file.
        _guesses[key] = encoding
    return encoding


def _sample(pieces: Iterator[bytes]) -> bytes | None:
    """The words beyond ASCII with a little text around each, or None if the first of them are sound UTF-8."""
    text = next(pieces, b"")
    first = re.search(rb"[\x80-\xff]", text)
    begin = first.start() if first else 0
    if len(text) < begin + _VALID_BYTES:
        text += next(pieces, b"")
    with contextlib.suppress(UnicodeDecodeError):
        codecs.utf_8_decode(text[begin : begin + _VALID_BYTES], "strict", len(text) < begin + _VALID_BYTES)
        return None
    sample = b""
    for piece in itertools.islice(itertools.chain([text], pieces), _SEARCHED_BYTES // _PIECE_BYTES):
        codes = np.frombuffer(piece, np.uint8)
        beyond = np.flatnonzero(codes > 127)[:_SAMPLE_BYTES]
        near = np.unique(beyond[:, None] + np.arange(-_CONTEXT_BYTES, _CONTEXT_BYTES + 1))
        sample += codes[near[(near >= 0) & (near < len(codes))]].tobytes()
        if len(sample) > _SAMPLE_BYTES:
            break
    return sample[:_SAMPLE_BYTES]


def _encoding_of(sample: bytes) -> str:
    """The encoding that the sample shows. Where it shows none it is UTF-8, so that each bad byte is reported."""
    decoded = sample.decode(errors="surrogateescape")
    invalid = len(re.findall("[\udc80-\udcff]", decoded))
    valid = len(re.findall("[^\0-\x7f]", decoded)) - invalid
    if valid >= invalid:
        return "utf-8"
    detector = EncodingDetector()
    detector.feed(sample, last=len(sample) < _SAMPLE_BYTES)
    # A Western domain settles close calls for Windows-1252. Without one, "naïve" and "£5" are misread.
    encoding: str = detector.guess(tld=b"fr", allow_utf8=False).lower().replace("windows-874", "cp874")
    evidence = len(re.findall(rb"[\x80-\xff]", sample))
    if encoding == "windows-1252":
        text = sample.decode(encoding, "replace")
        is_unrivalled = evidence >= _LEAST_EVIDENCE and detector.guess(tld=None, allow_utf8=False).lower() == encoding
        is_western = is_unrivalled or not _UNUSUAL.search(text)
        is_likely = is_western and 2 * len(_UNLIKELY.findall(text)) < evidence and not _WESTERN_UTF8.search(sample)
    else:
        is_likely = evidence >= _LEAST_EVIDENCE
    return encoding if is_likely else "utf-8"


def _content(file: File, start: bytes) -> Generator[bytes, None, None]:
    """The file in pieces. It is opened again only if more than its `start` is asked for."""
    yield start
    if len(start) != file.size:
        with opened(file) as stream:
            stream.read(len(start))
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
