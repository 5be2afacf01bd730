"""The CRC-32 that ends a manifest, a block's lengths, a saved plan, a journal's entry and a cursor."""

from __future__ import annotations

import zlib


def with_checksum(body: bytes, start: int = 0) -> bytes:
    """Appends the CRC in four bytes. Starting it from another checksum ties the body to what that one covers."""
    return body + zlib.crc32(body, start).to_bytes(4, "little")


def passes_checksum(data: bytes | memoryview, start: int = 0) -> bool:
    """Whether the data ends in the CRC that `with_checksum` gives the bytes before it."""
    return zlib.crc32(memoryview(data)[:-4], start).to_bytes(4, "little") == data[-4:]
