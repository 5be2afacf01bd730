"""Protobuf of the user's own schema: one message to a file, or a stream of messages that each follow their length."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import BadRow, Format, Item, Slice
from streamshard.inputs.options import Options
from streamshard.inputs.protobuf import framing
from streamshard.inputs.protobuf.chunking import CHECK, chunks, matching, no_match
from streamshard.inputs.protobuf.columns import to_rows
from streamshard.inputs.protobuf.framing import DELIMITED, SINGLE
from streamshard.inputs.protobuf.schema import fields_of, route, width

_FLAGS = ("--proto", "--records")
_CHOOSE = f"Pass --format {SINGLE} for one message to a file, or --format {DELIMITED} for a stream."


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """The whole file as one slice, since nothing marks where a message starts."""
    route(options.descriptors, options.message, options.records)
    return [Slice.whole(file)]


def read(slice: Slice, options: Options, delimited: bool) -> Iterator[Item]:
    """Yields the chunks of a protobuf file, which is one message or, if `delimited`, a stream of them."""
    file = slice.file
    root, path = route(options.descriptors, options.message, options.records)
    kind = path[-1].message_type if path else root
    with opened(file) as stream:
        reader = framing.reader_of(file, stream)
        messages = matching(_located(framing.samples(reader, root, path, delimited), reader, file), kind, file.name)
        yield from chunks(messages, lambda batch, _: decode(batch, kind, options), slice, stream, options, width(kind))
    if path and reader.position and not reader.matched:
        yield BadRow(no_match(file.name, root), b"")


def decode(messages: Sequence[bytes], kind: Any, options: Options) -> tuple[pa.Array, Iterable[str]]:
    """Decodes messages of type `kind`, and returns their rows and the type's field names."""
    try:
        return to_rows(messages, kind, options.wants), fields_of(kind)
    except InputError as error:
        raise error.at(None, None, advice=CHECK) from None


def _located(samples: Iterator[bytes], reader: framing.WireReader, file: File) -> Iterator[bytes]:
    """Passes the samples on, and adds the file's name and the byte reached to any error."""
    try:
        yield from samples
    except InputError as error:
        raise error if error.file else error.at(file.name, reader.position, "byte", CHECK) from None


def format_of(files: Sequence[File], options: Options) -> Format:
    """Whether the files hold one message each or streams. Damaged files are ignored, unless no other settles it."""
    root, path = route(options.descriptors, options.message, options.records)
    shown: dict[str, File] = {}
    unclear = unfit = None
    for file in files:
        possible, failed = framing.framings(file, root)
        if len(possible) == 1:
            shown.setdefault(possible.pop(), file)
        elif possible and (file.size or not path):
            unclear = unclear or file
        elif not possible and not unfit:
            reason = (
                f"it is neither one {root.full_name} ({failed[SINGLE].reason.rstrip('.')}) nor a length-delimited "
                f"stream of them ({failed[DELIMITED].reason.rstrip('.')}). {CHECK}"
            )
            unfit = InputError(reason, file=file.name, field=failed[SINGLE].field or failed[DELIMITED].field)
    if len(shown) > 1:
        reason = f"it looks like a stream of messages, but {shown[SINGLE].name} like one message. {_CHOOSE}"
        raise InputError(reason, file=shown[DELIMITED].name)
    if not shown and unfit:
        raise unfit
    if not shown and unclear:
        raise InputError(f"it reads both as one message and as a stream of them. {_CHOOSE}", file=unclear.name)
    return STREAM_FORMAT if DELIMITED in shown else FORMAT


FORMAT = Format(SINGLE, (".pb", ".binpb", ".protobuf"), split, functools.partial(read, delimited=False), flags=_FLAGS)
STREAM_FORMAT = Format(DELIMITED, (), split, functools.partial(read, delimited=True), flags=_FLAGS)
