"""A block: one checksummed zstd frame around one Arrow IPC stream.

Level 1 measured better on tokens than level 3. Even a block that zstd only wraps goes through zstd, which copies and
checks it at once. Mapping the file, or reading into place, was hardly faster, and a mapped file that shrinks kills its
reader.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError, InputError, StreamshardError
from streamshard.format.block_schema import BYTES, LIST, NUMBERS, read_schema
from streamshard.format.ipc import read_header
from streamshard.format.nested import Ints, batch_of

MAX_RAW_SIZE = 2**31 - 1
MAX_SAMPLES = 4096
MAX_SAMPLES_IN_PLACE = 1 << 20  # Such a block holds whole row groups, and Arrow writes none that is longer unasked.
_BEST_RATIO = 1 << 15  # zstd needs at least 4 bytes for each 128 KiB.
_WORTH_IT = 0.875
_FAILURES = (zstandard.ZstdError, pa.ArrowException, OSError, ValueError, EOFError)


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
    """The checksum that zstd has put in the frame's last four bytes."""
    return int.from_bytes(frame[-4:], "little")


def possible_sizes(size: Any, raw_size: Any) -> Any:
    """Whether a block of `raw_size` bytes can compress to `size` bytes. It takes integers or int64 arrays."""
    in_range = (raw_size > 0) & (raw_size <= MAX_RAW_SIZE)
    return in_range & (raw_size <= size * _BEST_RATIO) & (size <= raw_size + raw_size // 64 + 1024)


def encode(rows: pa.Array) -> Block:
    """A struct array of samples as a compressed block. One that a reader would refuse raises `InputError`."""
    batch = batch_of(rows)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    raw = sink.getvalue()
    try:
        read_header(memoryview(raw).cast("B"), len(rows))
    except ValueError as error:
        raise InputError(f"a block cannot be stored, since {error}. Drop that field, or lower block_size.") from None
    return Block(compress(raw), raw.size)


def compress(raw: bytes | pa.Buffer) -> bytes:
    """A zstd frame with a checksum. Bytes that would hardly shrink are only wrapped in it."""
    frame = _codecs.compressor.compress(raw)
    # Floats shrink by a few percent, and then take five times as long to read as a frame that only wraps them.
    return frame if len(frame) < _WORTH_IT * len(raw) else _codecs.wrapper.compress(raw)


def decompress(frame: bytes | memoryview, raw_size: int, checksum: int) -> memoryview:
    """The frame's content. Raises `CorruptDataError` unless it has the size and checksum from the index."""
    known = zstandard.get_frame_parameters(frame)
    if known.content_size != raw_size or not known.has_checksum or _checksum(frame) != checksum:
        raise CorruptDataError("the block does not match its entry in the index")
    return memoryview(_ZSTD.decompress(frame, raw_size)).cast("B")


def decode(frame: bytes | memoryview, raw_size: int, checksum: int, count: int) -> pa.Array:
    """The samples as a struct array in the block's own types."""
    return OpenBlock(frame, raw_size, checksum, count).rows()


class OpenBlock:
    """A block that is decompressed and has passed its checksum. Each of its fields is checked when it is read.

    The index repeats the frame's checksum, so decompressing shows both that the bytes are whole and that they are
    the block that was asked for.
    """

    def __init__(self, frame: bytes | memoryview, raw_size: int, checksum: int, count: int) -> None:
        try:
            self.raw = raw = decompress(frame, raw_size, checksum)
            self.header = header = read_header(raw, count)
            self.schema = schema = read_schema(raw[: header.start].tobytes())
            if len(header.values) != schema.nodes[-1] or len(header.sizes) != schema.buffers[-1]:
                raise ValueError("its batch does not fit its schema")
        except MemoryError:
            raise too_large(raw_size) from None
        except _FAILURES as error:
            raise _damaged(error) from None
        if header.rows != count:
            raise CorruptDataError(f"the block holds {header.rows} samples, but the index says {count}")
        self._batch: pa.RecordBatch | None = None

    def rows(self, names: Collection[str] | None = None) -> pa.Array:
        """The samples as a struct array, with those of the named top-level fields that the block has, or with all."""
        start = self.header.start
        positions = self.schema.positions
        try:
            if (batch := self._batch) is None:
                schema = _arrow_schema(self.raw[:start].tobytes())
                batch = self._batch = pa.ipc.read_record_batch(pa.py_buffer(self.raw[start:]), schema)
            if names is not None and len(chosen := [positions[n] for n in names if n in positions]) < len(positions):
                batch = batch.select(chosen)
            batch.validate(full=True)
            return batch.to_struct_array()
        except MemoryError:
            raise too_large(len(self.raw)) from None
        except _FAILURES as error:
            raise _damaged(error) from None

    def lists(self, position: int) -> tuple[Ints, Ints, NDArray[Any]] | None:
        """A field of bytes or of lists of numbers, with no copy: its offsets, its sizes and its values end to end.

        It is None for any other field, and for one with nulls or anything else unusual, which is left to `rows`.
        """
        schema = self.schema
        (_, rows, values, nulls, places, sizes) = self.header
        code = schema.codes.item(position)
        item = schema.item_codes.item(position)
        node = schema.nodes.item(position)
        ends = schema.buffers.item(position) + 1
        data = schema.buffers.item(position + 1) - 1
        if code == BYTES:
            dtype = NUMBERS[0]
            total = sizes.item(data)
        elif code == LIST and item < len(NUMBERS) - 1 and not nulls.item(node + 1):
            dtype = NUMBERS[item]
            total = values.item(node + 1)
        else:
            return None
        if nulls.item(node) or values.item(node) != rows or sizes.item(ends) < 4 * rows + 4:
            return None
        offsets = np.ndarray((rows + 1,), "<i4", self.raw, places.item(ends)).astype(np.int64)
        lengths = offsets[1:] - offsets[:-1]
        end = offsets.item(rows)
        if offsets.item(0) or not 0 < end <= total <= sizes.item(data) // dtype.itemsize or lengths.min() < 0:
            return None
        return offsets, lengths, np.ndarray((end,), dtype, self.raw, places.item(data))


@functools.lru_cache(64)
def _arrow_schema(message: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(message))


def _damaged(error: Exception) -> CorruptDataError:
    return CorruptDataError(f"the block is damaged ({error})")


def too_large(raw_size: int) -> StreamshardError:
    """The error for a block that does not fit in memory. It may be whole, so it must not pass for damage."""
    advice = "Lower buffer_size or the number of workers, or check the dataset with `streamshard verify`."
    return StreamshardError(f"There is not enough memory for the samples of a block of {raw_size:,} bytes. {advice}")
