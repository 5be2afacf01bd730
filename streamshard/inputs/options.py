"""The formats' flags, checked and put in the form that they take."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from streamshard.arguments import one_of, switch, whole_number
from streamshard.errors import SettingsError
from streamshard.inputs import declared, registry
from streamshard.inputs.interface import Options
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
    dtype: Any = None,
    split_on: int | None = None,
    **unknown: Any,
) -> Options:
    if unknown:
        raise SettingsError(f"convert has no option {next(iter(unknown))!r}. See streamshard convert --help.")
    texts = {"encoding": encoding, "delimiter": delimiter, "quote": quote, "message": message, "records": records}
    for name, value in texts.items():
        if not isinstance(value, str | None):
            raise SettingsError(f"{name} takes one string, not {value!r:.80}.")
    if not isinstance(proto, str | os.PathLike | None):
        raise SettingsError(f"proto takes the path or URL of one .proto file or descriptor set, not {proto!r:.80}.")
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise SettingsError(f"--delimiter takes one ASCII character, or tab, not {delimiter!r}.")
    quote = "" if quote == "none" else quote
    if quote and (len(quote) != 1 or not quote.isascii() or quote in ("\r", "\n", delimiter)):
        raise SettingsError(f"--quote takes none, or one ASCII character that is not the delimiter, not {quote!r}.")
    if decimal not in (None, ".", ","):
        raise SettingsError(f"--decimal takes a point or a comma, not {decimal!r}.")
    try:
        encoding = codecs.lookup(encoding).name if encoding else None
        "a".encode(encoding or "utf-8")  # Refuses codecs that are not for text, such as hex.
    except (LookupError, UnicodeError):
        raise SettingsError(f"There is no encoding {encoding!r}. Usual ones are utf-8 and windows-1252.") from None
    descriptors = protobuf_schema.load(proto, message, records, storage_options)
    return Options(
        types=declared.parse(type),
        encoding=encoding,
        header=not switch(no_header, "no_header"),
        delimiter=delimiter,
        quote=quote,
        decimal=decimal,
        skip_lines=None if skip_lines is None else whole_number(skip_lines, "skip_lines", least=0),
        text_by=one_of(text_by, "text_by", ("line", "paragraph", "file")),
        proto=descriptors,
        message=message,
        records=records,
        dtype=None if dtype is None else _token_type(dtype),
        split_on=None if split_on is None else whole_number(split_on, "split_on", least=0),
    )


def _token_type(dtype: Any) -> str:
    """The name of an integer type, which may be given as NumPy's own."""
    name = str(getattr(dtype, "__name__", dtype))
    if not re.fullmatch("u?int(8|16|32|64)", name):
        raise SettingsError(f"--dtype takes a type of integer, such as uint16 or uint32, not {dtype!r:.80}.")
    return name


def check_formats(options: Options, formats: Collection[str]) -> None:
    """Refuses a flag that none of the inputs' formats reads, unless it only says what holds anyway."""
    for flag in sorted({flag for format in registry.FORMATS.values() for flag in format.flags}):
        readers = sorted(format.name for format in registry.FORMATS.values() if flag in format.flags)
        name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
        value = getattr(options, name)
        needless = value == getattr(Options(), name) or (name, value) in (("encoding", "utf-8"), ("skip_lines", 0))
        if not needless and not set(readers) & set(formats):
            applies = f"{flag} applies only to files in these formats: {', '.join(readers)}."
            if "python" in formats:
                raise SettingsError(f"{applies} The inputs are samples from Python, so leave it out.")
            raise SettingsError(f"{applies} The inputs are {' and '.join(formats)}. Leave it out, or pass --format.")
