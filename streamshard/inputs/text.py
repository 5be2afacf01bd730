"""Plain text: each line, paragraph or file that is not blank is a sample with the one field `text`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs import lines
from streamshard.inputs.files import File, opened
from streamshard.inputs.interface import Chunk, Format, Item, Slice
from streamshard.inputs.options import Options


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a file into ranges of lines. One that is read by paragraph or whole stays one slice."""
    return lines.split(file, slice_bytes, options) if options.text_by == "line" else [Slice.whole(file)]


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of text, with a sample for each line, paragraph or file."""
    cut = {"line": lines.unchecked, "paragraph": _paragraphs, "file": _file}[options.text_by]
    for raw in cut(slice, options):
        block, bad_rows = lines.checked(raw, slice.file)
        yield from bad_rows
        if len(block.texts):
            wanted = ["text"] if options.wants("text") else []
            table = pa.table({"text": block.texts}).select(wanted)
            yield Chunk(table, slice.file.name, block.line_of, "line", ["text"], block.done)


def _paragraphs(slice: Slice, options: Options) -> Iterator[lines.Lines]:
    """Joins the lines between blank ones. A chunk's last paragraph is held back, since the next may continue it."""
    held = pa.array([], pa.binary())
    held_start = np.zeros(0, np.int64)  # the line on which it begins
    last_filled = -1  # the last line that was not blank
    for block in lines.unchecked(slice, options):
        filled = ~lines.blank(block.texts)
        if not filled.any():
            continue
        numbers = block.numbers[filled]
        follows_blank = np.diff(numbers, prepend=last_filled) > 1
        begins = np.concatenate([np.ones(len(held), bool), follows_blank])
        offsets = pa.array([*np.flatnonzero(begins).tolist(), len(begins)], pa.int32())
        filled_lines = pa.concat_arrays([held, block.texts.filter(filled)])
        paragraphs = pc.binary_join(pa.ListArray.from_arrays(offsets, filled_lines), b"\n")
        starts = np.concatenate([held_start, numbers])[begins]
        if pc.binary_length(paragraphs[0]).as_py() > lines.MAX_LINE_BYTES:
            raise _too_long("paragraph", slice.file, int(starts[0]))
        held = paragraphs[-1:]
        held_start = starts[-1:]
        last_filled = numbers[-1]
        yield lines.Lines(paragraphs[:-1], starts[:-1], before=lambda: 0, done=block.done)
    yield lines.Lines(held, held_start, before=lambda: 0, done=slice.size)


def _file(slice: Slice, options: Options) -> Iterator[lines.Lines]:
    """Yields the whole file as one record, with every line end made LF."""
    content = bytearray()
    with opened(slice.file) as stream:
        for piece in lines.with_line_feeds(lines.pieces(stream, slice, options)):
            content += piece
            if len(content) > lines.MAX_LINE_BYTES:
                raise _too_long("file", slice.file, None)
    content = content.removeprefix("\ufeff".encode())
    yield lines.Lines(pa.array([content], pa.binary()), np.ones(1, np.int64), before=lambda: 0, done=slice.size)


def _too_long(what: str, file: File, line: int | None) -> InputError:
    """The error for a paragraph or a file that is too long to be one sample."""
    reason = f"the {what} is longer than {lines.MAX_LINE_BYTES >> 20} MiB. Cut it up, or pass --text-by line."
    return InputError(reason, file=file.name, line=line)


FORMAT = Format("text", (".txt", ".text"), split, read, flags=("--encoding", "--text-by"))
