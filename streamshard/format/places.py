"""A block whose values stay in the input files. It holds their places, as a `Places` message in a zstd frame.

The places lie in the shards, so that the manifest stays small.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa
import zstandard
from google.protobuf.message import DecodeError

from streamshard._proto import format_pb2 as pb
from streamshard.errors import CorruptDataError, InputError
from streamshard.format import block
from streamshard.storage.input_folders import is_plain_name

MAX_SIZE = 32 << 20  # Of the message.
LARGEST_GAP = 16 << 10  # Values that lie this close are fetched together, with the headers between them.


class InputSpan(NamedTuple):
    """Bytes of a file from `start` on. Its `sizes` are those of a value, a gap, a value and so on.

    The stored message calls those `runs`. The `checksum` is of the values, end to end.
    """

    file: str
    file_size: int
    start: int
    sizes: tuple[int, ...]
    checksum: int

    @property
    def end(self) -> int:
        return self.start + sum(self.sizes)


class Places(NamedTuple):
    """The `layout` tells the `kind` how to make samples of the spans' values."""

    kind: str
    spans: Sequence[InputSpan]
    layout: bytes


def crc32c(data: bytes | memoryview, earlier: int = 0) -> int:
    """The CRC-32C of the data, after other data whose CRC was `earlier`. Processors compute it faster than CRC-32."""
    return int(google_crc32c.extend(earlier, np.frombuffer(data, np.uint8)))  # It takes no memoryview.


def encode(places: Places, raw_size: int) -> block.Block:
    """A block that holds these places. Its `raw_size` is that of the values, since they are what a reader holds."""
    spans = [
        pb.Span(file=span.file, file_size=span.file_size, start=span.start, runs=span.sizes, checksum=span.checksum)
        for span in places.spans
    ]
    message = pb.Places(kind=places.kind, spans=spans, layout=places.layout).SerializeToString()
    if len(message) > MAX_SIZE:
        raise InputError("a block names too many files to leave in place. Convert without --in-place.")
    return block.Block(block.compress(message), raw_size)


def decode(frame: bytes | memoryview, checksum: int) -> Places:
    """A block's places, checked so that no span leaves its file or the inputs' folder."""
    try:
        size = zstandard.get_frame_parameters(frame).content_size
        if size > MAX_SIZE:
            raise ValueError("it is too large")
        message = pb.Places.FromString(bytes(block.decompress(frame, size, checksum)))
    except (zstandard.ZstdError, DecodeError, OSError, ValueError) as error:
        raise CorruptDataError(f"the block is damaged ({error})") from None
    spans = [InputSpan(one.file, one.file_size, one.start, tuple(one.runs), one.checksum) for one in message.spans]
    for span in spans:
        if not is_plain_name(span.file):
            raise CorruptDataError(f"the block names {span.file!r:.100}, which is no file of the inputs' folder")
        if not len(span.sizes) % 2 or span.end > span.file_size:
            raise CorruptDataError(f"the block names bytes that are outside {span.file!r:.100}")
    if sum(sum(span.sizes) for span in spans) > block.MAX_RAW_SIZE:
        raise CorruptDataError("the block names more bytes than a block can have")
    return Places(message.kind, spans, message.layout)


def joined(pieces: Sequence[Any]) -> memoryview:
    """Buffers end to end, in Arrow's memory pool, whose pages are not fresh and so are quicker to fill."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    whole = np.frombuffer(pa.allocate_buffer(sum(map(len, arrays))), np.uint8)
    return np.concatenate(arrays, out=whole).data if arrays else whole.data


def checked_values(span: InputSpan, data: memoryview) -> memoryview:
    """A span's bytes without its gaps, once they have passed their checksum."""
    if len(span.sizes) > 1:
        edges = [0, *itertools.accumulate(span.sizes)]
        data = joined([data[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)])
    if crc32c(data) != span.checksum:
        raise CorruptDataError("its bytes are not those that were scanned")
    return data
