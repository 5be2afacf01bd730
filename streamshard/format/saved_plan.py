"""The files in which `save_plan` keeps what a scan of the index has found, so that no rank has to make that scan.

Each is named for the dataset's fingerprint and for a digest of all else that its content depends on.

Numbers are little-endian, and a page is 1,024 consecutive samples. The checksum of piece N of a file is the CRC-32 of
the ASCII text `NAME@N`, with the file's name and N in decimal, followed by the piece's bytes.

The file of bits has 128 bytes for each page. A bit is 1 if the filter keeps that sample, the highest bit of a byte
comes first, and the bits past the last sample are 0. Every 16 pages, or fewer at the end, form a piece, which its
checksum follows.

The other files start with `SSHRDPLN`, and end with the checksum of all before it, as piece 0. In between are arrays of
unsigned integers, each after its width in 1 byte and its number of values in 8:

- The counts, written after the bits, are the kept samples in each page, and those in each block.
- The costs are, for each block with kept samples, the sum of their lengths or of their costs under a budget, and then
  the least and the greatest size under each limit. A dataset without a view has only this file. Under one `max_tokens`,
  a sample costs `ceil(2^24 / fit)`, where `fit` is `max_tokens // max(length, 1)`, at least 1 and at most the row
  limit.
- The digest, beside the view's first dataset, is the 12 bytes by which a cursor knows the view.
"""

from __future__ import annotations

import hashlib
import re
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import CorruptDataError, StorageError
from streamshard.format.checksums import passes_checksum, with_checksum
from streamshard.storage.store import Store

# The "costs" files of earlier releases are never read, but `clean` must know them as the dataset's own.
NAME = re.compile(r"(plan|costs)-(?P<fingerprint>[0-9a-f]{32})-([0-9a-f]{32}|\d+-\d+)\.bin")
_MAGIC = b"SSHRDPLN"
_ARRAY_HEAD = 9  # Bytes: one for the width, and eight for the number of values.


def name_of(fingerprint: str, about: str) -> str:
    """The name of the file whose content `about` describes."""
    return f"plan-{fingerprint}-{hashlib.sha256(about.encode()).hexdigest()[:32]}.bin"


def write_arrays(store: Store, name: str, arrays: Sequence[NDArray[Any]]) -> str:
    """Stores arrays of integers from 0 on, each in the narrowest type that holds it. Returns the file's URL."""
    chunks = [_MAGIC]
    for array in arrays:
        narrow = array.astype(np.min_scalar_type(array.max(initial=0)).newbyteorder("<"))
        chunks += [bytes([narrow.itemsize]), len(narrow).to_bytes(8, "little"), narrow.tobytes()]
    store.write(name, encode_piece(name, 0, b"".join(chunks)))
    return store.url_of(name)


def read_arrays(store: Store, name: str, sizes: Sequence[int]) -> list[NDArray[Any]] | None:
    """The stored arrays, which must have these sizes. None if the file is missing, or with a warning if damaged."""
    try:
        arrays = _decode_arrays(decode_piece(name, 0, memoryview(store.read(name))))
    except StorageError:  # Without the right to list, S3 says that access to a missing file is denied.
        return None
    except CorruptDataError:
        arrays = []
    if [len(array) for array in arrays] == list(sizes):
        return arrays
    warnings.warn(f"{store.url_of(name)} is damaged, and is not used. Save the plan again.", stacklevel=1)
    return None


def _decode_arrays(body: memoryview) -> list[NDArray[Any]]:
    if body[: len(_MAGIC)] != _MAGIC:
        raise CorruptDataError("it is no saved plan")
    body = body[len(_MAGIC) :]
    arrays = []
    while body:
        width = body[0]
        count = int.from_bytes(body[1:_ARRAY_HEAD], "little")
        end = _ARRAY_HEAD + count * width
        if width not in (1, 2, 4, 8) or end > len(body):
            raise CorruptDataError("the saved plan is cut short")
        arrays.append(np.frombuffer(body, f"<u{width}", count, _ARRAY_HEAD))
        body = body[end:]
    return arrays


def encode_piece(name: str, number: int, body: bytes) -> bytes:
    """Adds a checksum that also covers the file's name and the piece's number, so that bytes from elsewhere fail it."""
    return with_checksum(body, _checksum_of_place(name, number))


def decode_piece(name: str, number: int, data: memoryview) -> memoryview:
    """Checks what `encode_piece` made, and returns the body."""
    if not passes_checksum(data, _checksum_of_place(name, number)):
        raise CorruptDataError("the saved plan fails its checksum")
    return data[:-4]


def _checksum_of_place(name: str, number: int) -> int:
    """The CRC of a file's name and a piece's number, from which that piece's checksum starts."""
    return zlib.crc32(f"{name}@{number}".encode())
