"""Each block's cost under one token budget, saved beside a dataset so that no rank has to read every length."""

from __future__ import annotations

import re
import struct
import zlib

import numpy as np

from streamshard.format.manifest import Manifest
from streamshard.format.nested import Ints

NAME = re.compile(r"costs-(?P<fingerprint>[0-9a-f]{32})-\d+-\d+\.bin")
_HEAD = struct.Struct("<8s64sQQ")  # The magic, the file's name, and the shortest and longest length.
_MAGIC = b"SSHRDCST"


def name_of(manifest: Manifest, max_tokens: int, max_rows: int) -> str:
    return f"costs-{manifest.fingerprint}-{max_tokens}-{max_rows}.bin"


def encode(name: str, sums: Ints, shortest: int, longest: int) -> bytes:
    body = _HEAD.pack(_MAGIC, name.encode(), shortest, longest) + sums.astype("<i8").tobytes()
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(data: bytes, name: str, blocks: int) -> tuple[Ints, int, int] | None:
    """The blocks' costs and the shortest and longest length, or None if the file is damaged or misnamed."""
    checksum = int.from_bytes(data[-4:], "little")
    if len(data) != _HEAD.size + 8 * blocks + 4 or zlib.crc32(memoryview(data)[:-4]) != checksum:
        return None
    magic, named, shortest, longest = _HEAD.unpack_from(data)
    if (magic, named.rstrip(b"\0")) != (_MAGIC, name.encode()):
        return None
    return np.frombuffer(data, "<i8", blocks, _HEAD.size), shortest, longest
