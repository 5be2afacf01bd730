"""Manifests and cursors, read and written as docs/format.md specifies them."""

import base64
import struct
import zlib
from typing import NamedTuple

import fsspec

from streamshard._proto import cursor_pb2, format_pb2


class Record(NamedTuple):
    count: int
    size: int
    raw_size: int
    checksum: int
    length_sum: int


class Block(NamedTuple):
    shard: str
    offset: int
    size: int
    ids: range


def manifest_of(url, storage_options=None):
    files, folder = fsspec.core.url_to_fs(str(url), use_listings_cache=False, **storage_options or {})
    return format_pb2.Manifest.FromString(files.cat_file(f"{folder}/manifest.pb")[8:-4])


def shards_of(url, storage_options=None):
    return manifest_of(url, storage_options).shards


def files_of_shard(shard):
    """The file of each field group. The first is the shard itself."""
    return [shard, *shard.groups]


def records_of(file):
    """The blocks' records of a shard, or of a field group's file."""
    return [Record(*values) for values in struct.iter_unpack("<IIIIQ", file.blocks)]


def samples_in(shard):
    return sum(record.count for record in records_of(shard))


def input_folders_of(url, storage_options=None):
    """The folders in which fields have stayed."""
    return {file.inputs for shard in shards_of(url, storage_options) for file in files_of_shard(shard) if file.inputs}


def blocks_of(url, shard=None, storage_options=None):
    """The blocks of a dataset, or only those of the shard with this name."""
    blocks, first = [], 0
    for one in shards_of(url, storage_options):
        offset = 0
        for count, size, *_ in records_of(one):
            blocks.append(Block(one.name, offset, size, range(first, first + count)))
            offset += size
            first += count
    return [block for block in blocks if shard in (None, block.shard)]


def cursor_message(text):
    prefix, _, rest = text.partition(".")
    body = base64.urlsafe_b64decode(rest + "===")[:-4]
    if prefix == "ss1":
        return cursor_pb2.Cursor.FromString(body)
    return cursor_pb2.RecipeCursor.FromString(zlib.decompress(body))


def cursor_text(message):
    prefix, body = "ss1.", message.SerializeToString()
    if isinstance(message, cursor_pb2.RecipeCursor):
        prefix, body = "ssr2.", zlib.compress(body)
    return prefix + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "little")).decode().rstrip("=")
