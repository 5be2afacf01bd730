"""The formats' flags, checked and put in the form that they take."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Mapping
from typing import Any

from streamshard.errors import SettingsError
from streamshard.inputs import declared
from streamshard.inputs.parts import Options
from streamshard.inputs.protobuf import schema as protobuf_schema
from streamshard.storage.store import Url


def read_options(
    storage_options: Mapping[str, Any] | None = None,
    *,
    type: Mapping[str, str] | Iterable[str] | str = (),
    encoding: str | None = None,
    text_by: str = "line",
    no_header: bool = False,
    delimiter: str | None = None,
    quote: str | None = None,
    decimal: str | None = None,
    skip_lines: int | None = None,
    proto: Url | None = None,
    message: str | None = None,
    records: str | None = None,
    **unknown: Any,
) -> Options:
    if unknown:
        raise SettingsError(f"convert has no option {next(iter(unknown))!r}. See streamshard convert --help.")
    if text_by not in ("line", "paragraph", "file"):
        raise SettingsError(f"--text-by takes line, paragraph or file, not {text_by!r}.")
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
        raise SettingsError(f"--delimiter takes one ASCII character, or tab, not {delimiter!r}.")
    quote = "" if quote == "none" else quote
    if quote and (len(quote) != 1 or not quote.isascii() or quote in ("\r", "\n", delimiter)):
        raise SettingsError(f"--quote takes none, or one ASCII character that is not the delimiter, not {quote!r}.")
    if decimal not in (None, ".", ","):
        raise SettingsError(f"--decimal takes a point or a comma, not {decimal!r}.")
    if skip_lines is not None and (not isinstance(skip_lines, int) or skip_lines < 0):
        raise SettingsError(f"--skip-lines takes a whole number, not {skip_lines!r}.")
    try:
        encoding = encoding and codecs.lookup(encoding).name
        "a".encode(encoding or "utf-8")  # Refuses codecs that are not for text, such as hex.
    except (LookupError, UnicodeError):
        raise SettingsError(f"There is no encoding {encoding!r}. Usual ones are utf-8 and windows-1252.") from None
    descriptors = protobuf_schema.load(proto, message, records, storage_options)
    return Options(
        types=declared.parse(type),
        encoding=encoding,
        header=not no_header,
        delimiter=delimiter,
        quote=quote,
        decimal=decimal,
        skip_lines=skip_lines,
        text_by=text_by,
        proto=descriptors,
        message=message,
        records=records,
    )
