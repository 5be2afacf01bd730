"""The manifest: the one file that makes a set of shards a dataset."""

from __future__ import annotations

import hashlib
import re
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from streamshard._proto import format_pb2 as pb
from streamshard.errors import CorruptDataError, StreamshardError
from streamshard.format import block, shard, summary
from streamshard.format.indexing import Indexing
from streamshard.format.nested import Ints, offsets_of

NAME = "manifest.pb"
MAGIC = b"SSHRDMAN"
VERSION = 1
_SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}\.zst")


@dataclass(frozen=True)
class Tokenizing:
    name: str
    field: str
    eos: int | None
    vocabulary: int


@dataclass(frozen=True, eq=False)
class Manifest:
    summary: summary.Summary
    indexing: Indexing
    shards: tuple[shard.Shard, ...]
    tokenizer: Tokenizing | None = None
    ancestors: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])

    @property
    def stored_bytes(self) -> int:
        return sum(one.size for one in self.shards)

    @property
    def raw_bytes(self) -> int:
        return int(self.blocks["raw_size"].sum(dtype=np.int64))

    @cached_property
    def blocks(self) -> NDArray[np.void]:
        """The records of all blocks, in stored order."""
        return np.frombuffer(b"".join(one.blocks.data for one in self.shards), shard.RECORD)

    @cached_property
    def first_samples(self) -> Ints:
        """The id of each block's first sample, and then the number of samples."""
        return offsets_of(self.blocks["count"])

    @cached_property
    def first_blocks(self) -> Ints:
        """The number of each shard's first block, and then the number of blocks."""
        return offsets_of(np.array([len(one.blocks) for one in self.shards], np.int64))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the samples, their blocks and their lengths, but not on compression or on the split in shards."""
        digest = hashlib.sha256(f"{self.indexing.length}\0{float(self.indexing.length_scale or 0)}\0".encode())
        for name in ("count", "raw_size", "checksum", "length_sum"):
            digest.update(np.ascontiguousarray(self.blocks[name]).data)
        return digest.hexdigest()[:32]


def encode(manifest: Manifest) -> bytes:
    indexing = manifest.indexing
    message = pb.Manifest(
        version=VERSION,
        summary=summary.to_message(manifest.summary),
        indexing=pb.Indexing(length=indexing.length, length_scale=indexing.length_scale, fields=indexing.fields),
        tokenizer=pb.Tokenizing(**vars(manifest.tokenizer)) if manifest.tokenizer else None,
        shards=map(shard.to_message, manifest.shards),
        ancestors=manifest.ancestors,
        classes=manifest.classes,
    )
    body: bytes = MAGIC + message.SerializeToString()
    return body + zlib.crc32(body).to_bytes(4, "little")


def decode(data: bytes, url: str) -> Manifest:
    body = memoryview(data)[:-4]
    if body[: len(MAGIC)] != MAGIC or zlib.crc32(body) != int.from_bytes(data[-4:], "little"):
        raise CorruptDataError("the manifest fails its checksum. Restore it from a copy, or convert again.", shard=url)
    try:
        message = pb.Manifest.FromString(body[len(MAGIC) :])  # type: ignore[arg-type]
        if message.version > VERSION or message.features:
            needs = ", ".join([f"format version {message.version}", *message.features])
            raise StreamshardError(f"{url} needs {needs}. Upgrade streamshard to read it.")
        manifest = _from_message(message)
        _check(manifest)
    except (DecodeError, ValueError, OSError, pa.ArrowException) as error:
        raise CorruptDataError(f"the manifest is not valid: {error}", shard=url) from None
    return manifest


def _from_message(message: pb.Manifest) -> Manifest:
    indexing, made = message.indexing, message.tokenizer
    tokenizer = Tokenizing(made.name, made.field, made.eos if made.HasField("eos") else None, made.vocabulary)
    return Manifest(
        summary.from_message(message.summary),
        Indexing(indexing.length or None, indexing.length_scale or None, tuple(indexing.fields)),
        tuple(map(shard.from_message, message.shards)),
        tokenizer if message.HasField("tokenizer") else None,
        tuple(message.ancestors),
        tuple(message.classes),
    )


def _check(manifest: Manifest) -> None:
    for one in manifest.shards:
        if not _SHARD_NAME.fullmatch(one.name):
            raise ValueError(f"{one.name!r} is not a shard's name")
        if one.length_width not in (0, 1, 2, 4, 8) or len(one.columns) != len(manifest.indexing.fields):
            raise ValueError(f"the index of {one.name} is not laid out as the dataset's")
    blocks = manifest.blocks
    if (
        (blocks["count"] < 1) | (blocks["count"] > block.MAX_SAMPLES) | (blocks["raw_size"] > block.MAX_RAW_SIZE)
    ).any():
        raise ValueError("a block's size is out of range")
    if manifest.samples != manifest.summary.samples:
        raise ValueError("its blocks do not add up to its samples")
