"""The files in which `save_plan` keeps what a view has found out, so that no rank has to go through every sample.

Each is named for the dataset's fingerprint and for a digest of all else that its content depends on.
"""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError

NAME = re.compile(r"plan-(?P<fingerprint>[0-9a-f]{32})-[0-9a-f]{32}\.bin")
_MAGIC = b"SSHRDPLN"
_TYPES = tuple(map(np.dtype, ("u1", "<u2", "<u4", "<u8")))


def name_of(fingerprint: str, about: str) -> str:
    return f"plan-{fingerprint}-{hashlib.sha256(about.encode()).hexdigest()[:32]}.bin"


def encode(name: str, arrays: Sequence[NDArray[Any]]) -> bytes:
    """Arrays of integers from 0 on, each in the narrowest type that holds it."""
    parts = [_MAGIC]
    for array in arrays:
        narrow = array.astype(np.min_scalar_type(array.max(initial=0)).newbyteorder("<"))
        parts += [bytes([narrow.itemsize]), len(narrow).to_bytes(8, "little"), narrow.tobytes()]
    return with_checksum(name, 0, b"".join(parts))


def decode(name: str, data: bytes) -> list[NDArray[Any]]:
    body, arrays = checked(name, 0, memoryview(data)), []
    if body[: len(_MAGIC)] != _MAGIC:
        raise CorruptDataError("it is no saved plan")
    body = body[len(_MAGIC) :]
    while body:
        kind, count = (
            next((one for one in _TYPES if one.itemsize == body[0]), None),
            int.from_bytes(body[1:9], "little"),
        )
        if kind is None or 9 + count * kind.itemsize > len(body):
            raise CorruptDataError("the saved plan is cut short")
        arrays.append(np.frombuffer(body, kind, count, 9))
        body = body[9 + count * kind.itemsize :]
    return arrays


def with_checksum(name: str, offset: int, body: bytes) -> bytes:
    """The checksum also covers the file's name and the place in it, so that bytes from elsewhere fail it."""
    return body + zlib.crc32(body, zlib.crc32(f"{name}@{offset}".encode())).to_bytes(4, "little")


def checked(name: str, offset: int, data: memoryview) -> memoryview:
    if zlib.crc32(data[:-4], zlib.crc32(f"{name}@{offset}".encode())) != int.from_bytes(data[-4:], "little"):
        raise CorruptDataError("the saved plan fails its checksum")
    return data[:-4]
