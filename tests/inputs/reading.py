"""Reading a file through the contract of the input formats, with slices and chunks of any size."""

from dataclasses import replace

from streamshard.format.summary import Summary
from streamshard.inputs.files import find
from streamshard.inputs.interface import SLICE_BYTES, BadRow, decode
from streamshard.inputs.options import CHUNK_BYTES, Options
from streamshard.inputs.registry import format_of


def chunks_in(items, reject=None, known=None):
    """A reader's chunks, decoded after rows of the `known` types. A bad row goes to `reject`, or else is raised."""
    for item in items:
        for decoded in decode(item, known or Summary()):
            if not isinstance(decoded, BadRow):
                yield decoded
            elif reject:
                reject(decoded.error, decoded.record)
            else:
                raise decoded.error


def numbered(path, part_bytes=SLICE_BYTES, chunk_bytes=CHUNK_BYTES, options=None, reject=None, known=None, **fields):
    """Each sample of the file with its line."""
    (file,) = find(str(path))
    options = replace(options or Options(), chunk_bytes=chunk_bytes).with_fields(**fields)
    format = format_of(file)
    return [
        (chunk.line_of(row), sample)
        for one in format.split(file, part_bytes, options)
        for chunk in chunks_in(format.read(one, options), reject, known)
        for row, sample in enumerate(chunk.table.to_pylist())
    ]


def samples(path, **settings):
    return [sample for _, sample in numbered(path, **settings)]
