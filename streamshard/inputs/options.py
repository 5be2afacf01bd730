"""The one value that tells a format how to read.

A flag is declared here alone, as a field of `Options` made by `_flag`. The commands `convert` and `add`, and the
keywords of `ss.convert` and `ss.add_fields`, follow from it. The command line imports this file, so it loads no Arrow.
"""

from __future__ import annotations

import codecs
import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from streamshard.arguments import one_of, switch, whole_number
from streamshard.errors import SettingsError

if TYPE_CHECKING:
    import pyarrow as pa

CHUNK_BYTES = 8 << 20
_TEXT_UNITS = ("line", "paragraph", "file")


@dataclass(frozen=True)
class Flag:
    """How users give one field of `Options`."""

    name: str  # on the command line, such as "--skip-lines"
    metavar: str | None  # None for a switch
    help: str
    parse: Callable[[Any, str], Any]  # from the user's value and the keyword, to the field's value
    takes: type | tuple[str, ...] = str  # on the command line: `str`, `int`, a `list` of repeats, or some choices

    @property
    def keyword(self) -> str:
        """Its name in Python, such as `skip_lines`."""
        return self.name.removeprefix("--").replace("-", "_")


def _flag(*declaration: Any, default: Any = None) -> Any:
    """A field of `Options` that a flag sets. `declaration` has the arguments of that `Flag`."""
    return field(default=default, metadata={"flag": Flag(*declaration)})


def _parse_text(value: Any, keyword: str) -> str:
    """A flag's value, checked to be a string."""
    if not isinstance(value, str):
        raise SettingsError(f"{keyword} takes one string, not {value!r:.80}.")
    return value


def _parse_count(value: Any, keyword: str) -> int:
    """A flag's value, checked to be a whole number from 0 up."""
    return whole_number(value, keyword, least=0)


def _parse_types(value: Any, keyword: str) -> Mapping[str, pa.DataType]:
    """The Arrow type of each field that `--type` names."""
    from streamshard.inputs import declared

    return declared.parse(value)


def _parse_encoding(value: Any, keyword: str) -> str | None:
    """Python's own name for the encoding that `--encoding` names, or None for ""."""
    if not _parse_text(value, keyword):
        return None
    try:
        "a".encode(value)  # Refuses codecs that are not for text, such as hex.
    except (LookupError, UnicodeError):
        raise SettingsError(f"There is no encoding {value!r}. Usual ones are utf-8 and windows-1252.") from None
    return codecs.lookup(value).name


def _parse_text_unit(value: Any, keyword: str) -> str:
    """The value of `--text-by`, checked to be one of its choices."""
    return one_of(value, keyword, _TEXT_UNITS)


def _negated(value: Any, keyword: str) -> bool:
    """The opposite of a switch, for a flag such as `--no-header`."""
    return not switch(value, keyword)


def _parse_delimiter(value: Any, keyword: str) -> str:
    """The one character that `--delimiter` stands for."""
    delimiter = _parse_text(value, keyword)
    if delimiter in ("\\t", "tab"):
        return "\t"
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise SettingsError(f"--delimiter takes one ASCII character, or tab, not {delimiter!r}.")
    return delimiter


def _parse_quote(value: Any, keyword: str) -> str:
    """The character that encloses a cell, or "" where none does."""
    quote = _parse_text(value, keyword)
    if quote in ("", "none"):
        return ""
    if len(quote) != 1 or not quote.isascii() or quote in "\r\n":
        raise _wrong_quote(quote)
    return quote


def _wrong_quote(quote: str) -> SettingsError:
    """The error for a `--quote` that cannot be used."""
    return SettingsError(f"--quote takes none, or one ASCII character that is not the delimiter, not {quote!r}.")


def _parse_decimal(value: Any, keyword: str) -> str:
    """The value of `--decimal`, checked to be a point or a comma."""
    if value not in (".", ","):
        raise SettingsError(f"--decimal takes a point or a comma, not {value!r}.")
    return str(value)


def _parse_proto(value: Any, keyword: str) -> str:
    """The value of `--proto`, a path or URL, as a string."""
    if not isinstance(value, str | os.PathLike):
        raise SettingsError(f"proto takes the path or URL of one .proto file or descriptor set, not {value!r:.80}.")
    return os.fspath(value)


def _integer_type(value: Any, keyword: str) -> str:
    """The name of an integer type, which may be given as NumPy's own."""
    name = str(getattr(value, "__name__", value))
    if not re.fullmatch("u?int(8|16|32|64)", name):
        raise SettingsError(f"--dtype takes a type of integer, such as uint16 or uint32, not {value!r:.80}.")
    return name


@dataclass(frozen=True)
class FieldChoice:
    """Which of an input's fields to read."""

    keep: frozenset[str] | None = None  # None keeps them all
    drop: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()  # These are text, whatever they look like.
    optional: frozenset[str] = frozenset()  # These are null where they cannot be read.


_TYPE = Flag("--type", "FIELD=TYPE", "Read a field as this type, such as string. Repeatable.", _parse_types, list)


@dataclass(frozen=True)
class Options:
    """How to read an input. A format ignores what does not concern it, and finds out for itself what is None."""

    types: Mapping[str, pa.DataType] = field(default_factory=dict, metadata={"flag": _TYPE})
    encoding: str | None = _flag(
        "--encoding", "NAME", "The encoding of text files, such as windows-1252.", _parse_encoding
    )
    text_by: str = _flag(
        "--text-by", "[line|paragraph|file]", "A text's samples.", _parse_text_unit, _TEXT_UNITS, default="line"
    )
    header: bool = _flag(
        "--no-header", None, "A CSV file's first row is a sample, not the names of the fields.", _negated, default=True
    )
    delimiter: str | None = _flag("--delimiter", "CHAR", "What separates a CSV file's fields.", _parse_delimiter)
    quote: str | None = _flag(
        "--quote", "CHAR|none", "What encloses a CSV file's fields. With none, quotes are text.", _parse_quote
    )
    decimal: str | None = _flag(
        "--decimal", "CHAR", "The decimal mark in a CSV file: a point or a comma.", _parse_decimal
    )
    skip_lines: int | None = _flag("--skip-lines", "N", "Lines above a CSV file's header.", _parse_count, int)
    proto: str | None = _flag("--proto", "FILE", "The .proto file or descriptor set of protobuf inputs.", _parse_proto)
    message: str | None = _flag("--message", "NAME", "The type of their messages.", _parse_text)
    records: str | None = _flag("--records", "FIELD", "The repeated field whose items are the samples.", _parse_text)
    dtype: str | None = _flag("--dtype", "TYPE", "The type of a token file's ids, such as uint16.", _integer_type)
    split_on: int | None = _flag("--split-on", "ID", "The id that ends a token file's documents.", _parse_count, int)

    # The rest is set by `convert`.
    descriptors: bytes | None = None  # the schema at `proto`, as a serialized FileDescriptorSet
    classes: tuple[str, ...] = field(default=(), repr=False)  # those that already have their numbers
    more_classes: bool = True  # whether others may be numbered after them
    format_named: bool = False  # whether --format was given, which settles doubts about what the files are
    in_place: bool = False  # whether chunks say where their values lie
    fields: FieldChoice = FieldChoice()
    chunk_bytes: int = CHUNK_BYTES
    as_values: bool = False  # whether a chunk may be a list of Python values in place of a table
    limit: int | None = None  # How many records are converted. A format then reads nothing just to cut a file.
    row_limit: int | None = None  # A format may leave out the rows of a chunk past this many.

    def wants(self, name: str) -> bool:
        """Whether a field is to be read."""
        return name not in self.fields.drop and (self.fields.keep is None or name in self.fields.keep)

    def with_fields(self, **changes: frozenset[str] | None) -> Options:
        """These options with another choice of fields."""
        return dataclasses.replace(self, fields=dataclasses.replace(self.fields, **changes))  # type: ignore[arg-type]


# By the name of the field of `Options` that each sets.
FLAGS: dict[str, Flag] = {one.name: one.metadata["flag"] for one in dataclasses.fields(Options) if one.metadata}
KEYWORDS = frozenset(flag.keyword for flag in FLAGS.values())


def read_options(storage_options: Mapping[str, Any] | None = None, **given: Any) -> Options:
    """Checks the formats' keywords that a user has given. None stands for a keyword's default."""
    from streamshard.inputs.protobuf import schema

    for keyword in given:
        if keyword not in KEYWORDS:
            raise SettingsError(f"convert has no option {keyword!r}. See streamshard convert --help.")
    values = {}
    for name, flag in FLAGS.items():
        if given.get(flag.keyword) is not None:
            values[name] = flag.parse(given[flag.keyword], flag.keyword)
    options = Options(**values)
    if options.quote and options.quote == options.delimiter:
        raise _wrong_quote(options.quote)
    descriptors = schema.load(options.proto, options.message, options.records, storage_options)
    return dataclasses.replace(options, descriptors=descriptors)
