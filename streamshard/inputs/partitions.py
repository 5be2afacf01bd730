"""Hive's partitions: a folder such as `year=2024/` gives every sample below it a field, as it does in pyarrow."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs.files.finding import path_of
from streamshard.inputs.interface import Chunk, Item, Listing, PartitionValue, Read, Slice, map_chunks
from streamshard.inputs.options import Options

_NULL = "__HIVE_DEFAULT_PARTITION__"
_FOLDER = re.compile(r"(?<![^/])([^/=]+)=([^/]*)/")


def root_of(listing: Listing) -> str:
    """The folder that a listing's paths start from, with a slash at its end."""
    path, file = next(iter(listing.items()))
    return path_of(file).rsplit("/", path.partition("?")[0].count("/") + 1)[0] + "/"


def of_files(listings: Sequence[Listing]) -> dict[str, tuple[PartitionValue, ...]]:
    """Each file's values from folders such as `year=2024/`, by its URL. Only those below the inputs' root count."""
    shared = posixpath.commonprefix([root_of(listing) for listing in listings])
    start = shared.rfind("/") + 1
    texts: dict[str, dict[str, str | None]] = {}
    for file in (file for listing in listings for file in listing.values() if "=" in file.url):
        folders = _FOLDER.findall(path_of(file), start)
        texts[file.url] = {unquote(name): None if text == _NULL else unquote(text) for name, text in folders}
    pairs = {pair for own in texts.values() for pair in own.items()}
    of_text = {name for name, text in pairs if text is not None and not _is_int32(text)}
    return {
        url: tuple(PartitionValue(name, text, name not in of_text) for name, text in own.items())
        for url, own in texts.items()
    }


def _is_int32(text: str) -> bool:
    return bool(re.fullmatch("-?[0-9]{1,18}", text)) and -(2**31) <= int(text) < 2**31


def read(reader: Read, slice: Slice, options: Options) -> Iterator[Item]:
    """The slice's chunks with the fields of its folders, after the file's own."""

    def with_fields(chunk: Chunk) -> Chunk:
        for value in slice.partition:
            chunk = _with_field(chunk, value, options)
        return chunk

    return map_chunks(reader(slice, options), with_fields)


def _with_field(chunk: Chunk, partition: PartitionValue, options: Options) -> Chunk:
    """The chunk with one more field, whose value in every row is that of a partition's folder."""
    name, table = partition.name, chunk.table
    fields = list(dict.fromkeys([*chunk.fields, name]))
    if not options.wants(name) or not len(table):
        return replace(chunk, fields=fields)
    # A declared type starts from the text, so that 007 can stay as it is written.
    is_integer = partition.is_integer and name not in options.types and name not in options.fields.texts
    value = int(partition.text) if is_integer and partition.text else partition.text
    if isinstance(table, list):
        own = [sample.setdefault(name, value) for sample in table]
    elif name in table.column_names:
        kind = table.schema.field(name).type
        own = table[name].unique().to_pylist() if pa.types.is_string(kind) or pa.types.is_integer(kind) else []
    else:
        own = []
        table = table.append_column(
            name, pa.repeat(pa.scalar(value, pa.int32() if is_integer else pa.string()), len(table))
        )
    for other in own:
        if _contradicts(other, partition.text):
            reason = (
                f'"{name}" holds {other!r:.40}, but its folder says {partition.text!r}. Rename the folder or the '
                f"field, or pass --drop {name}."
            )
            raise InputError(reason, file=chunk.file, field=name)
    return replace(chunk, table=table, fields=fields)


def _contradicts(own: object, text: str | None) -> bool:
    """Whether a file's own value differs from its folder's. Writers spell other types than these in many ways."""
    if text is None:
        return False
    if type(own) is int:
        return _is_int32(text) and own != int(text)
    return type(own) is str and own != text
