"""A block: one checksummed zstd frame around one Arrow IPC stream."""

from __future__ import annotations

import functools
import threading
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import zstandard

from streamshard.errors import CorruptDataError, InputError, StreamshardError
from streamshard.format.ipc import check_stream
from streamshard.format.nested import batch_of

MAX_RAW_SIZE = 2**31 - 1
MAX_SAMPLES = 4096
_BEST_RATIO = 1 << 15  # zstd needs at least 4 bytes for each 128 KiB.
_WORTH_IT = 0.875


@dataclass(frozen=True)
class Block:
    frame: bytes
    raw_size: int

    @property
    def checksum(self) -> int:
        return _checksum(self.frame)


class _Codecs(threading.local):
    """Each thread's own zstandard objects, which are not safe to share."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
        self.wrapper = zstandard.ZstdCompressor(level=-1000, write_checksum=True)


_codecs = _Codecs()
_ZSTD = pa.Codec("zstd")  # It decompresses into Arrow's memory pool, which keeps its pages and takes huge ones.


def _checksum(frame: bytes | memoryview) -> int:
    return int.from_bytes(frame[-4:], "little")


def possible_sizes(size: Any, raw_size: Any) -> Any:
    """Whether zstd can turn the one into the other; for integers, or arrays of int64."""
    in_range = (raw_size > 0) & (raw_size <= MAX_RAW_SIZE)
    return in_range & (raw_size <= size * _BEST_RATIO) & (size <= raw_size + raw_size // 64 + 1024)


def encode(rows: pa.Array) -> Block:
    batch = batch_of(rows)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    raw = sink.getvalue()
    try:
        check_stream(memoryview(raw).cast("B"), len(rows))
    except ValueError as error:
        raise InputError(f"a block cannot be stored, since {error}. Drop that field, or lower block_size.") from None
    frame = _codecs.compressor.compress(raw)
    # Floats shrink by a few percent, and then take five times as long to read as a frame that only wraps them.
    return Block(frame if len(frame) < _WORTH_IT * raw.size else _codecs.wrapper.compress(raw), raw.size)


def decode(frame: bytes | memoryview, raw_size: int, checksum: int, count: int) -> pa.Array:
    """The samples as a struct array in the block's own types.

    The index repeats the frame's checksum, so zstd's one pass shows both that the bytes are whole and that they are
    the block that was asked for.
    """
    try:
        header = zstandard.get_frame_parameters(frame)
        if header.content_size != raw_size or not header.has_checksum or _checksum(frame) != checksum:
            raise CorruptDataError("the block does not match its entry in the index")
        raw = _ZSTD.decompress(frame, raw_size)
        batch = _read_batch(raw, check_stream(memoryview(raw).cast("B"), count))
        batch.validate(full=True)
        rows = batch.to_struct_array()
    except MemoryError:
        raise too_large(raw_size) from None
    except (zstandard.ZstdError, pa.ArrowException, OSError, ValueError, EOFError) as error:
        raise CorruptDataError(f"the block is damaged ({error})") from None
    if batch.num_rows != count:
        raise CorruptDataError(f"the block holds {batch.num_rows} samples, but the index says {count}")
    return rows


def _read_batch(raw: pa.Buffer, start: int) -> pa.RecordBatch:
    return pa.ipc.read_record_batch(raw[start:], _schema(raw[:start].to_pybytes()))


@functools.lru_cache(64)
def _schema(message: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(message))


def too_large(raw_size: int) -> StreamshardError:
    """Not `CorruptDataError`, which could be skipped: the block may be whole."""
    advice = "Lower buffer_size or the number of workers, or check the dataset with `streamshard verify`."
    return StreamshardError(f"There is not enough memory for the samples of a block of {raw_size:,} bytes. {advice}")
