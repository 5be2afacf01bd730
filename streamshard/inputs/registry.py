"""The formats, and which of them a file is in."""

from __future__ import annotations

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import jsonl, parquet, text
from streamshard.inputs.files import File, head
from streamshard.inputs.parts import Format

FORMATS = {
    format.name: format
    for format in (
        jsonl.FORMAT,
        parquet.FORMAT,
        text.FORMAT,
    )
}


def format_of(file: File, name: str | None = None) -> Format:
    """The format called `name`; without one, that which the file's extension or else its content shows."""
    if name is not None:
        if name not in FORMATS:
            raise SettingsError(f'There is no format "{name}". Pass --format {"|".join(FORMATS)}.')
        return FORMATS[name]
    for format in FORMATS.values():
        if file.suffix in format.suffixes:
            return format
    start = head(file)
    for format in FORMATS.values():
        if format.recognises and format.recognises(start):
            return format
    raise InputError(
        f"neither its name nor its content shows a format that can be converted. Pass --format {'|'.join(FORMATS)}, "
        "or leave the file out with a glob such as 'folder/*.jsonl'.",
        file=file.name,
    )
