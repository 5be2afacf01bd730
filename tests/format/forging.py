"""Datasets that lie, with valid checksums. They are written as docs/format.md says."""

import hashlib
import struct
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import zstandard

from streamshard._proto import format_pb2
from tests.cli.running import run
from tests.specified import manifest_of

RECORD = np.dtype([("count", "<u4"), ("size", "<u4"), ("raw_size", "<u4"), ("checksum", "<u4"), ("length_sum", "<u8")])


class Block(NamedTuple):
    frame: bytes
    raw_size: int

    @property
    def checksum(self):
        return int.from_bytes(self.frame[-4:], "little")


def sealed(body, start=0):
    return bytes(body) + zlib.crc32(body, start).to_bytes(4, "little")


def edit_manifest(folder, edit):
    message = manifest_of(folder)
    edit(message)
    (folder / "manifest.pb").write_bytes(sealed(b"SSHRDMAN" + message.SerializeToString()))


def stream_of(columns, **options):
    batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_batch(batch)
    return sink.getvalue().to_pybytes()


def framed(raw):
    return Block(zstandard.ZstdCompressor(write_checksum=True).compress(raw), len(raw))


def write_shard(folder, block, lengths, columns, summary):
    """Writes a file of one block, whose samples have lengths below 256, and returns its entry for the manifest."""
    record = np.array([(len(lengths), len(block.frame), block.raw_size, block.checksum, sum(lengths))], RECORD)
    entry = format_pb2.Shard(blocks=record.tobytes(), lengths_offset=len(block.frame) + 8)
    rest = b""
    if set(lengths) != {1}:
        entry.length_width = 1
        rest += sealed(bytes(lengths), block.checksum)
    for values in columns:
        column = framed(stream_of({"value": values}))
        offset = entry.lengths_offset + len(rest)
        entry.columns.add(offset=offset, size=len(column.frame), raw_size=column.raw_size, checksum=column.checksum)
        rest += column.frame
    index = format_pb2.ShardIndex(shard=entry, summary=summary).SerializeToString()
    rest += index + struct.pack("<II8s", len(index), zlib.crc32(index), b"SSHRDIDX")
    data = block.frame + struct.pack("<II", 0x184D2A53, len(rest)) + rest
    entry.name = f"shard-{hashlib.sha256(data).hexdigest()[:32]}.zst"
    entry.size = len(data)
    (folder / entry.name).write_bytes(data)
    return entry


def put_block(folder, forged, lengths, columns=()):
    """Makes this the only block of a dataset of one shard."""

    def edit(message):
        message.shards[0].CopyFrom(write_shard(folder, forged, lengths, columns, message.summary))

    edit_manifest(folder, edit)


def edit_span(folder, **changes):
    """Changes where a dataset in place, of one block, says that its first values lie."""

    def edit(message):
        (file,) = message.shards[0].groups
        (record,) = np.frombuffer(file.blocks, RECORD)
        places = format_pb2.Places.FromString(zstandard.decompress((folder / file.name).read_bytes()[: record["size"]]))
        for name, value in changes.items():
            setattr(places.spans[0], name, value)
        block = Block(framed(places.SerializeToString()).frame, record["raw_size"])
        entry = write_shard(folder, block, [1] * int(record["count"]), [], None)
        entry.inputs = file.inputs
        file.CopyFrom(entry)

    edit_manifest(folder, edit)


def damage_in(folder):
    """The line that `streamshard verify` prints for each fault, or its error if it cannot open the dataset."""
    result = run("verify", folder)
    return (result.stdout or result.stderr).splitlines() if result.exit_code else []
