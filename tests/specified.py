"""Manifests and cursors, read and written as docs/format.md specifies them."""

import base64
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from streamshard._proto import cursor_pb2, format_pb2


class Block(NamedTuple):
    shard: str
    offset: int
    size: int
    ids: range


def shards_of(folder):
    return format_pb2.Manifest.FromString((Path(folder) / "manifest.pb").read_bytes()[8:-4]).shards


def blocks_of(folder, shard=None):
    """The blocks of a dataset, or only those of the shard with this name."""
    blocks, first = [], 0
    for one in shards_of(folder):
        offset = 0
        for count, size in struct.iter_unpack("<II16x", one.blocks):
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
    """The text of a cursor that is not a recipe's."""
    body = message.SerializeToString()
    return "ss1." + base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(4, "little")).decode().rstrip("=")
