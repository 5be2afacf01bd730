"""The JSON formats. A name says little about the layout, so each file's start decides how it is read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streamshard.inputs import encoding, lines
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import Format, Item, Slice
from streamshard.inputs.json import document as json_document
from streamshard.inputs.json import tables as json_tables
from streamshard.inputs.json.cutter import BLANK
from streamshard.inputs.options import Options

_FLAGS = ("--encoding", "--records")
_DOCUMENT = "document"
_PIECE_BYTES = 64 << 10
_LOOKED_AT = 4 << 20
_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*(\[\s*)?\{")
_NEXT_OBJECT = re.compile(rb'}\s*{\s*"')


def split_lines(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Splits a .jsonl file by lines, unless it is really an indented document or one array on one line."""
    first, *others = _first_lines(file, options)
    is_document = _is_indented(first, others) or _is_one_array(first, others)
    return _split(file, slice_bytes, options, by_line=not is_document)


def split_document(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Keeps a .json file whole, unless each line is a sample: lines can be read in parallel, and skipped."""
    first, *others = _first_lines(file, options)
    has_chat_lines = bool(others) and _is_chat(first) and first.endswith(b"]")
    return _split(file, slice_bytes, options, by_line=has_chat_lines or _has_object_lines(first, others))


def _is_indented(first: bytes, others: list[bytes]) -> bool:
    """Whether the first line only opens an array or an object, and the next goes on with its first item or key."""
    if not others:
        return False
    if first == b"[":
        return others[0].startswith(b"{")
    return first in (b"{", b"[{") and others[0].startswith(b'"')


def _is_one_array(first: bytes, others: list[bytes]) -> bool:
    """Whether a file's only line is an array of objects other than a chat's turns."""
    return not others and _ARRAY_OF_OBJECTS.match(first) is not None and not _is_chat(first)


def _has_object_lines(first: bytes, others: list[bytes]) -> bool:
    """Whether a file begins with one object on each line."""
    if not others or not first.startswith(b"{"):
        return False
    if _is_one_object(first) and others[0].startswith(b"{"):
        return True
    # The first line may be damaged.
    return len(others) == 2 and all(map(_is_one_object, others))


def _is_one_object(line: bytes) -> bool:
    """Whether a line looks like one whole object."""
    return line.startswith(b"{") and line.endswith(b"}") and not _NEXT_OBJECT.search(line)


def _is_chat(line: bytes) -> bool:
    """Whether a line is a bare list of a chat's turns."""
    return re.match(json_tables.BARE_CHAT.encode(), line) is not None


def _split(file: File, slice_bytes: int, options: Options, by_line: bool) -> list[Slice]:
    """Cuts a file into ranges of lines if it is read `by_line`, and otherwise keeps it as one document."""
    if by_line and options.records in (None, json_document.WHOLE):
        return lines.split(file, slice_bytes, options)
    return [Slice.whole(file, _DOCUMENT)]


def _first_lines(file: File, options: Options) -> list[bytes]:
    """The first three lines that are not blank, or as many as there are, and at least one."""
    start = bytearray()
    with opened(file) as stream:
        for piece in lines.pieces(stream, Slice.whole(file), replace(options, chunk_bytes=_PIECE_BYTES)):
            start += piece
            if len(start) > _LOOKED_AT or (re.search(rb"[\r\n]", piece) and len(_filled_lines(start)) > 3):
                break
    return _filled_lines(start)[:3] or [b""]


def _filled_lines(text: bytearray) -> list[bytes]:
    """The lines that are not blank, stripped."""
    return [stripped for line in bytes(text).splitlines() if (stripped := line.strip(BLANK))]


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of JSON Lines, or of a whole JSON document."""
    if slice.detail == _DOCUMENT:
        yield from json_document.read(slice, options)
        return
    for block in lines.unchecked(slice, options):
        if (blank := lines.blank(block.texts)).any():
            block = block.take(np.flatnonzero(~blank).tolist())
        if not len(block.texts):
            continue
        damaged = lines.damaged(block, slice.file)
        texts = json_tables.as_text(block.texts, damaged)
        records = json_tables.Texts(texts, slice.file.name, block.line_of, "line", block.done, _advice, damaged)
        yield json_tables.to_chunk(records, options)


def _advice(text: str) -> str:
    """What to tell the user about a line that is not a JSON object."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]") and text.count("[") == text.count("]"):
        return 'Put the list in an object that names it, such as {"items": [...]}, or give each item a line of its own.'
    if text.lstrip().startswith("[") or text.strip() == "{":
        return "JSON Lines has one object on each line; if the file is an array or is indented, pass --format json."
    return "Fix the line, so that it holds one whole object."


def _recognises(start: bytes) -> bool:
    """Whether a file begins like a JSON object, or an array of objects."""
    return re.match(r'\ufeff?\s*(\[\s*)?\{\s*"', start.decode(encoding.of_start(start), "ignore")) is not None


FORMAT = Format("jsonl", (".jsonl", ".ndjson", ".jsonlines"), split_lines, read, parsed=True, flags=_FLAGS)
DOCUMENT_FORMAT = Format("json", (".json",), split_document, read, _recognises, parsed=True, flags=_FLAGS)
