"""Input files: finding them from names, folders and patterns, and opening them."""

from streamshard.inputs.files.finding import find, relative
from streamshard.inputs.files.opening import (
    MAX_WHOLE_BYTES,
    File,
    OpenFile,
    for_each,
    head,
    opened,
    read_up_to,
    read_whole,
    seekable,
    spooled,
)
from streamshard.inputs.files.remote_file import changed_meanwhile

__all__ = [
    "MAX_WHOLE_BYTES",
    "File",
    "OpenFile",
    "changed_meanwhile",
    "find",
    "for_each",
    "head",
    "opened",
    "read_up_to",
    "read_whole",
    "relative",
    "seekable",
    "spooled",
]
