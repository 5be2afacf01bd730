"""Datasets that lie, with valid checksums."""

import zlib
from dataclasses import replace

import numpy as np
import pyarrow as pa
import zstandard

import streamshard as ss
from streamshard._proto import format_pb2
from streamshard.format import block, manifest, shard
from streamshard.inspection.verify import find_damage


def sealed(body):
    return bytes(body) + zlib.crc32(body).to_bytes(4, "little")


def edit_manifest(folder, edit):
    message = format_pb2.Manifest.FromString((folder / "manifest.pb").read_bytes()[8:-4])
    edit(message)
    (folder / "manifest.pb").write_bytes(sealed(manifest.MAGIC + message.SerializeToString()))


def stream_of(columns, **options):
    batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(**options)) as stream:
        stream.write_batch(batch)
    return sink.getvalue().to_pybytes()


def framed(raw):
    return block.Block(zstandard.ZstdCompressor(write_checksum=True).compress(raw), len(raw))


def put_block(folder, contents, forged, lengths, columns=()):
    """Publishes `contents` with this as its only block."""
    entry, data = shard.encode([forged], [np.array(lengths)], list(map(pa.array, columns)), contents.summary)
    (folder / entry.name).write_bytes(data)
    (folder / "manifest.pb").write_bytes(manifest.encode(replace(contents, shards=(entry,))))


def damage_in(folder):
    (stored,) = ss.open(folder).view.parts
    return list(find_damage(stored.store, stored.manifest))
