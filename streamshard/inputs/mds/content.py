"""The content of an MDS shard, decompressed as it is read and checked against the index."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.files import File
from streamshard.inputs.mds.index import INDEX, Hashes, MdsShard

_READ_BYTES = 16 << 20
_SNAPPY_RATIO = 32  # More than it can reach.


class _Hashed(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes], hashes: Hashes, file: File) -> None:
        self._read = read
        self._hashes = [(name, want, hasher) for name, want in hashes if (hasher := _hasher(name))]
        if hashes and not self._hashes:
            names = ", ".join(repr(name) for name, _ in hashes)
            if any(name.startswith("xxh") for name, _ in hashes) and not _hasher("xxh64"):
                raise SettingsError(f"{file.name} has the hashes {names}. pip install 'streamshard[mds]'.")
            raise InputError(f"its hashes ({names}) are of no known kind. Remove them from {INDEX}.", file=file.name)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        """Reads bytes, and adds them to each hash."""
        data = self._read(size)
        for _, _, hasher in self._hashes:
            hasher.update(data)
        return data

    def mismatch(self) -> str | None:
        """The name of the first hash that differs from the index's, or None."""
        return next((name for name, want, hasher in self._hashes if hasher.hexdigest() != want.lower()), None)


def _hasher(name: str) -> Any:
    """A new hash object for an algorithm that the index names, or None if it is not available."""
    if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
        return hashlib.new(name, usedforsecurity=False)
    try:
        import xxhash
    except ImportError:
        return None
    return getattr(xxhash, name)() if name in xxhash.algorithms_available else None


class Content:
    """Reads one shard from start to end.

    The compression is taken from the index, because a plain shard of 35,615 samples starts as a gzip file does.
    """

    def __init__(self, file: File, shard: MdsShard, raw: Any) -> None:
        self._file, self._shard = file, shard
        self._stored = _Hashed(raw.read, shard.stored_hashes, file)
        self._unpacked: Any = None
        self._content = _Hashed(self._unpack if shard.codec else raw.read, shard.hashes, file)

    def read(self, size: int) -> bytes:
        """The next `size` bytes of the unpacked shard. Raises if it has fewer."""
        pieces = []
        while size:
            pieces.append(self._content.read(min(size, _READ_BYTES)))
            if not pieces[-1]:
                raise self.damaged("it is cut short")
            size -= len(pieces[-1])
        return b"".join(pieces)

    def skip(self, size: int) -> None:
        for done in range(0, size, _READ_BYTES):
            self.read(min(size - done, _READ_BYTES))

    def finish(self) -> None:
        """Checks that the shard ends here, and that its hashes are those in the index."""
        if self._content.read(1):
            raise self.damaged(f"it is longer than {INDEX} says")
        if name := self._stored.mismatch() or self._content.mismatch():
            raise self.damaged(f"its {name} hash is not the one in {INDEX}")

    def damaged(self, cause: str) -> InputError:
        """The error for this shard, damaged by this cause."""
        return InputError(f"the MDS shard is damaged: {cause}. Fetch or write it again.", file=self._file.name)

    def _unpack(self, size: int) -> bytes:
        """Decompresses up to `size` more bytes of the shard."""
        try:
            if self._unpacked is None:
                codec = self._shard.codec
                self._unpacked = self._snappy() if codec == "snappy" else pa.CompressedInputStream(self._stored, codec)
            return bytes(self._unpacked.read(size))
        except (OSError, pa.ArrowInvalid) as error:
            # Arrow reports damage as OSError too, but only the storage's has an error number.
            if getattr(error, "errno", None):
                raise
            raise self.damaged(f"its {self._shard.codec} data cannot be read ({str(error).strip()})") from error

    def _snappy(self) -> Any:
        """Unpacks the whole shard, since Snappy cannot be streamed. Its first bytes give the unpacked size."""
        packed, size = self._stored.read(self._file.size), 0
        for place, byte in enumerate(packed[:5]):
            size |= (byte & 127) << 7 * place
            if byte < 128:
                break
        if size != self._shard.size or size > _SNAPPY_RATIO * len(packed):
            raise self.damaged(f"its size is not the one in {INDEX}")
        return pa.BufferReader(pa.decompress(packed, size, "snappy"))
