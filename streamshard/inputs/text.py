"""Plain text: each line that is not blank is a sample with the one field `text`."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from streamshard.inputs import lines
from streamshard.inputs.parts import Chunk, Format, Part, Request


def read(part: Part, request: Request) -> Iterator[Chunk]:
    for run in lines.read(part, request):
        table = pa.table({"text": run.texts}).select(["text"] if request.wants("text") else [])
        yield Chunk(table, part.file.name, run.line_of, "line", ["text"], run.done)


FORMAT = Format("text", (".txt", ".text"), lines.split, read)
