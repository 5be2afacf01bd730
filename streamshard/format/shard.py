"""A shard: blocks, then their index in a zstd skippable frame."""

from __future__ import annotations

import hashlib
import re
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from streamshard._proto import format_pb2 as pb
from streamshard.errors import CorruptDataError
from streamshard.format import block, summary
from streamshard.format.checksums import passes_checksum, with_checksum
from streamshard.format.indexing import MAX_LENGTH
from streamshard.format.nested import Ints, join_struct
from streamshard.format.schema import narrow

RECORD = np.dtype([("count", "<u4"), ("size", "<u4"), ("raw_size", "<u4"), ("checksum", "<u4"), ("length_sum", "<u8")])
SKIPPABLE_FRAME = 0x184D2A53
TAIL = struct.Struct("<II8s")
MAGIC = b"SSHRDIDX"
NAME = re.compile(r"shard-[0-9a-f]{32}\.zst")


@dataclass(frozen=True)
class ColumnAddress:
    offset: int
    size: int
    raw_size: int
    checksum: int


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    size: int
    blocks: NDArray[np.void]
    lengths_offset: int
    length_width: int
    columns: tuple[ColumnAddress, ...]
    groups: tuple[Shard, ...] = ()  # The file of each further field group, for the same samples.
    inputs: str = ""  # The folder in which the values have stayed, if the blocks hold only their places.

    @property
    def files(self) -> tuple[Shard, ...]:
        """The file of every field group, from the first."""
        return (self, *self.groups)

    @property
    def samples(self) -> int:
        return int(self.blocks["count"].sum(dtype=np.int64))

    @property
    def lengths_end(self) -> int:
        """The offset at which the samples' lengths end, and the index's columns start."""
        return self.lengths_offset + (self.length_width and self.length_width * self.samples + 4 * len(self.blocks))

    @property
    def index_offset(self) -> int:
        """Where the `ShardIndex` message starts."""
        return self.lengths_end + sum(column.size for column in self.columns)


def check_layout(shard: Shard) -> None:
    """Raises `ValueError` unless the sections lie end to end inside a file of the dataset's own folder."""
    if not NAME.fullmatch(shard.name):
        raise ValueError(f"{shard.name!r:.100} is not a shard's name")
    width = shard.length_width
    offset = shard.lengths_end
    fits = len(shard.blocks) > 0 and width in (0, 1, 2, 4, 8)
    fits &= shard.lengths_offset == int(shard.blocks["size"].sum(dtype=np.int64)) + 8
    for column in sorted(shard.columns, key=lambda column: column.offset):
        fits &= column.offset == offset and block.possible_sizes(column.size, column.raw_size)
        offset += column.size
    if not fits or not offset + TAIL.size < shard.size < shard.lengths_offset + 2**32:
        raise ValueError(f"the sections of {shard.name} do not add up")


def name_of(data: bytes) -> str:
    """The file name of a shard with these bytes. It is their hash, so a name never comes to mean other bytes."""
    return name_from(hashlib.sha256(data).hexdigest())


def name_from(sha256: str) -> str:
    """The file name of a shard whose bytes have this hexadecimal SHA-256."""
    return f"shard-{sha256[:32]}.zst"


def encode(
    blocks: Sequence[block.Block], lengths: Sequence[Ints], columns: Sequence[pa.Array], about: summary.Summary
) -> tuple[Shard, bytes]:
    """A shard's entry for the manifest, and its file. `lengths` go by block and `columns` by index field."""
    records = np.array(
        [(len(n), len(b.frame), b.raw_size, b.checksum, n.sum()) for b, n in zip(blocks, lengths, strict=True)], RECORD
    )
    every = np.concatenate(lengths)
    width = 0 if (every == 1).all() else np.min_scalar_type(int(every.max())).itemsize
    sections = [_encode_lengths(n, width, b.checksum) for b, n in zip(blocks, lengths, strict=True) if width]
    lengths_offset = sum(len(b.frame) for b in blocks) + 8
    offset = lengths_offset + sum(map(len, sections))
    addresses = []
    for values in columns:
        column = block.encode(narrow(join_struct({"value": values}, len(values))))
        addresses.append(ColumnAddress(offset, len(column.frame), column.raw_size, column.checksum))
        sections.append(column.frame)
        offset += len(column.frame)
    shard = Shard("", 0, records, lengths_offset, width, tuple(addresses))
    index = pb.ShardIndex(shard=to_message(shard), summary=summary.to_message(about)).SerializeToString()
    sections += [index, tail_of(index)]
    data = b"".join(
        [*(b.frame for b in blocks), struct.pack("<II", SKIPPABLE_FRAME, sum(map(len, sections))), *sections]
    )
    return replace(shard, name=name_of(data), size=len(data)), data


def _encode_lengths(lengths: Ints, width: int, checksum: int) -> bytes:
    """One block's lengths in `width` bytes each, and a CRC that starts from the block's `checksum`."""
    return with_checksum(lengths.astype(f"<u{width}").tobytes(), checksum)


def decode_lengths(data: bytes | memoryview, width: int, checksum: int, total: int) -> NDArray[np.uint64]:
    """One block's lengths. Their CRC starts from the block's checksum, which ties them to it."""
    if not passes_checksum(data, checksum):
        raise CorruptDataError("the lengths in the index fail their checksum")
    lengths = np.frombuffer(data[:-4], f"<u{width}")
    if (width == 8 and lengths.max() > MAX_LENGTH) or lengths.sum(dtype=np.int64) != total:
        raise CorruptDataError("the lengths in the index do not add up to those in the manifest")
    return lengths


def tail_of(index: bytes | memoryview) -> bytes:
    """The last bytes of a shard with this index: its size, its CRC-32 and the magic."""
    return TAIL.pack(len(index), zlib.crc32(index), MAGIC)


def is_index_of(data: memoryview, shard: Shard) -> bool:
    """Whether a `ShardIndex` message says what the manifest does. A merge may list the columns in another order."""
    try:
        own = from_message(pb.ShardIndex.FromString(bytes(data)).shard)
    except (DecodeError, ValueError):
        return False
    facts = [(one.blocks.tobytes(), one.lengths_offset, one.length_width, set(one.columns)) for one in (own, shard)]
    return facts[0] == facts[1]


def to_message(shard: Shard) -> pb.Shard:
    return pb.Shard(
        name=shard.name,
        size=shard.size,
        blocks=shard.blocks.tobytes(),
        lengths_offset=shard.lengths_offset,
        length_width=shard.length_width,
        columns=[pb.Column(**vars(column)) for column in shard.columns],
        groups=map(to_message, shard.groups),
        inputs=shard.inputs,
    )


def from_message(message: pb.Shard) -> Shard:
    columns = tuple(ColumnAddress(one.offset, one.size, one.raw_size, one.checksum) for one in message.columns)
    blocks = np.frombuffer(message.blocks, RECORD)
    if any(one.groups for one in message.groups):
        raise ValueError("a field group's file has field groups of its own")
    groups = tuple(map(from_message, message.groups))
    return Shard(
        message.name,
        message.size,
        blocks,
        message.lengths_offset,
        message.length_width,
        columns,
        groups,
        message.inputs,
    )
