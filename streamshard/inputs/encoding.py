"""The content of a text file as UTF-8.

Bytes that cannot be decoded come out as invalid UTF-8, so that the format can report them with their record.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

import webencodings

from streamshard.errors import InputError

_ENCODED_SURROGATE = re.compile(rb"\xed[\xa0-\xbf]")


def of_start(start: bytes, given: str | None = None) -> str:
    """Python's name for the encoding of a file that begins so: that of its byte-order mark, or `given`, or UTF-8."""
    name = (given or "utf-8").removesuffix("-sig")
    _, found = webencodings.decode(start[:4], webencodings.Encoding(name, codecs.lookup(name)))
    return str(found.codec_info.name)


def is_splittable(encoding: str) -> bool:
    """Whether ASCII bytes always stand for themselves, so that reading can begin at any line."""
    return encoding.startswith(("utf-8", "ascii", "cp125", "iso8859", "koi8"))


def as_utf8(pieces: Iterator[bytes], encoding: str, file: str) -> Iterator[bytes]:
    """Turns pieces of a file in this encoding into UTF-8."""
    if encoding == "utf-8":
        yield from pieces
        return
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    try:
        for text in codecs.iterdecode(pieces, encoding, errors):
            yield text.encode(errors="surrogatepass")
    except UnicodeError as error:
        why = getattr(error, "reason", error)
        reason = f"it is not {encoding.upper()} throughout ({why}). Save it again as UTF-8, or check --encoding."
        raise InputError(reason, file=file) from error


def fault(record: bytes) -> str | None:
    """Why a record from `as_utf8` is not text, if it is not."""
    if b"\0" in record:
        return (
            "the line holds a zero byte. If the file is UTF-16 without a byte-order mark, pass --encoding utf-16-le, "
            "and if it is UTF-32, save it as UTF-8. Otherwise remove the byte, or check --format."
        )
    try:
        record.decode()
    except UnicodeDecodeError as error:
        context = record[max(error.start - 20, 0) : error.end + 20].decode(errors="replace")
        if _ENCODED_SURROGATE.match(record, error.start):
            return f"a character in {context!r} is not valid in the file's encoding. Fix it, or pass --encoding."
        return (
            f"byte 0x{record[error.start]:02x} in {context!r} is not valid UTF-8. Fix it, or if the file is in another "
            "encoding, name that with --encoding, such as windows-1252, windows-1251, shift-jis or gbk."
        )
    return None
