"""A block: one checksummed zstd frame around one Arrow IPC stream."""

from __future__ import annotations

import threading
from dataclasses import dataclass

import pyarrow as pa
import zstandard

from streamshard.errors import CorruptDataError

MAX_RAW_SIZE = 2**31 - 1
MAX_SAMPLES = 4096


@dataclass(frozen=True)
class Block:
    frame: bytes
    raw_size: int

    @property
    def checksum(self) -> int:
        return _checksum(self.frame)


class _Codecs(threading.local):
    """zstandard's objects are not safe to share between threads."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self.decompressor = zstandard.ZstdDecompressor()


_codecs = _Codecs()


def _checksum(frame: bytes | memoryview) -> int:
    return int.from_bytes(frame[-4:], "little")


def encode(rows: pa.Array) -> Block:
    batch = pa.RecordBatch.from_struct_array(rows)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    raw = sink.getvalue()
    return Block(_codecs.compressor.compress(raw), raw.size)


def decode(frame: bytes | memoryview, raw_size: int, checksum: int, count: int) -> pa.Array:
    """The samples as a struct array in the block's own types.

    The index repeats the frame's checksum, so zstd's one pass shows both that the bytes are whole and that they are
    the block that was asked for.
    """
    try:
        header = zstandard.get_frame_parameters(frame)
        if header.content_size != raw_size or not header.has_checksum or _checksum(frame) != checksum:
            raise CorruptDataError("the block does not match its entry in the index")
        raw = _codecs.decompressor.decompress(frame, allow_extra_data=False)
        batch = pa.ipc.open_stream(pa.py_buffer(raw)).read_next_batch()
        batch.validate(full=True)
    except (zstandard.ZstdError, pa.ArrowException, OSError, StopIteration) as error:
        raise CorruptDataError(f"the block is damaged ({error})") from None
    if batch.num_rows != count:
        raise CorruptDataError(f"the block holds {batch.num_rows} samples, but the index says {count}")
    return batch.to_struct_array()
