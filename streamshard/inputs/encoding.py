"""Which encoding a text file is in, and its content as UTF-8.

Bytes that cannot be decoded come out as invalid UTF-8, so that the format can report them with their record.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

import numpy as np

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
_SURVEY_BYTES = 1 << 20
_JUDGED = 2000  # High bytes in each surveyed piece.
_surveyed: dict[tuple[str, int, str], bool] = {}

# What Western European text hardly has, and other encodings show when they are read as Windows-1252.
_LETTER, _HIGH = "[A-Za-zÀ-ÖØ-öø-ÿ]", "[À-ÿŠŒŽšœžŸ¡-¿]"
_FOREIGN = re.compile(
    "|".join(
        (
            "[\ufffdƒ‡ˆ˜¤¦¨¬¯¸ÿþðýÞÐÝ]",  # noqa: RUF001
            f"{_HIGH}{{4}}|(?<![A-Za-z])(?![¡¿«]){_HIGH}{{2,}}(?<![»²³])(?![A-Za-z])",  # Words of another script.
            f"(?<={_LETTER})[‚„†‰‹›¡-¬±-³µ¶¹-¿÷](?={_LETTER})|[³¹¾](?=[a-z])|(?<![0-9])[¼½](?=[a-z])",  # noqa: RUF001
            "(?<=[a-z])[À-ÖØ-ÞŠŒŽŸ‚¹]|[ÂÃ](?![A-Za-z])|(?<=[a-z])[ÕÐ]",  # noqa: RUF001
            "ø[áí]|[ìù][a-z]|è[aáíoku]|õ(?!e)",  # Central European letters.
        )
    )
)


def shown(start: bytes, given: str | None = None) -> str | None:
    """The encoding that a byte-order mark, the user or the first bytes name, in that order."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each Latin character.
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


def as_utf8(pieces: Iterator[bytes], encoding: str | None, file: File) -> Iterator[bytes]:
    """Without an `encoding`, the choice between UTF-8 and Windows-1252 waits for the first byte beyond ASCII."""
    decoder = None
    try:
        for piece in pieces:
            if encoding is None and not piece.isascii():
                is_utf8 = not piece.decode(errors="ignore").isascii() or not _is_windows_1252(file)
                encoding = "utf-8" if is_utf8 else "cp1252"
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


def _is_windows_1252(file: File) -> bool:
    """The whole file decides, so that all its parts agree. A process surveys a large file once."""
    if file.size < _SURVEY_BYTES:
        return _survey(file)
    key = file.url, file.size, file.version
    if key not in _surveyed:
        _surveyed[key] = _survey(file)
    return _surveyed[key]


def _survey(file: File) -> bool:
    """Whether no character is multi-byte UTF-8, and the high bytes read as Western European text."""
    utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
    judged = foreign = 0
    with opened(file) as stream:
        while piece := stream.read(_SURVEY_BYTES):
            if not utf8.decode(piece).isascii():
                return False
            if not piece.isascii():
                codes = np.frombuffer(piece, np.uint8)
                high = np.flatnonzero(codes > 127)[:_JUDGED]
                near = np.unique(np.clip(high[:, None] + np.arange(-1, 2), 0, len(codes) - 1))
                judged += len(high)
                foreign += len(_FOREIGN.findall(codes[near].tobytes().decode("cp1252", "replace")))
    return foreign * 25 < judged
