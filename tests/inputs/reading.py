"""Reading a file through the input interface, with parts and chunks of any size."""

from streamshard.inputs.files import find
from streamshard.inputs.interface import PART_BYTES, Options, Request
from streamshard.inputs.registry import format_of


def numbered(path, part_bytes=PART_BYTES, **request):
    """Each sample of the file with its line."""
    (file,) = find(str(path))
    options = request.get("options", Options())
    format = format_of(file)
    return [
        (chunk.line_of(row), sample)
        for part in format.split(file, part_bytes, options)
        for chunk in format.read(part, Request(**request))
        for row, sample in enumerate(chunk.table.to_pylist())
    ]


def samples(path, **settings):
    return [sample for _, sample in numbered(path, **settings)]
