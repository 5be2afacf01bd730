"""The manifest: the one file that makes a set of shards a dataset."""

from __future__ import annotations

import hashlib
import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from streamshard._proto import format_pb2 as pb
from streamshard.errors import CorruptDataError, NotFoundError, StreamshardError
from streamshard.format import block, conformance, field_groups, shard, summary
from streamshard.format.checksums import passes_checksum, with_checksum
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import MAX_LENGTH, Indexing
from streamshard.format.nested import Ints, find, offsets_of, type_at
from streamshard.storage.failures import NoBucketError
from streamshard.storage.store import Store

NAME = "manifest.pb"
MAGIC = b"SSHRDMAN"
VERSION = 1
_FEATURES = {"order 2", "several lengths", "field groups", "in place", "replaced fields"}
_CHECKED_AT_ONCE = 256  # Shards.


class HasManifest:
    """The base of `Source`, by which lower layers know samples that have a `schema`, `classes` and a `tokenizer`."""


@dataclass(frozen=True)
class Tokenizing:
    """How a dataset's tokens were made, as format.proto describes it. Without a `digest`, the rest is unknown too."""

    name: str
    field: str
    eos: int | None
    vocabulary: int
    digest: str = ""
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    literal_specials: bool = False
    chat_template: str = ""
    processor: str = ""

    def same_tokenizer(self, other: Tokenizing) -> bool:
        """Whether the ids of both mean the same, as far as the records tell. The framing may differ."""
        if self.digest and other.digest:
            return self.digest == other.digest
        return self.vocabulary == other.vocabulary or self.name == other.name == "bytes"

    @property
    def token_fields(self) -> list[str]:
        """The names that the tokenizer's fields may have. `field` lists several tokenized fields with commas."""
        return ["tokens", *(f"{name}_tokens" for name in self.field.split(",") if "," in self.field)]


@dataclass(frozen=True, eq=False)
class Manifest:
    summary: summary.Summary
    indexing: Indexing
    shards: tuple[shard.Shard, ...]
    tokenizer: Tokenizing | None = None
    ancestors: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    appends: tuple[bytes, ...] = ()
    groups: tuple[FieldGroup, ...] = ()  # After the first. The `summary` has their fields too.
    replaced: tuple[str, ...] = ()  # An index field's name for each time that it got other values, or was dropped.
    limit: int = 0  # The --limit with which it was converted, if it is a first look.

    @property
    def processor(self) -> str:
        """The digest of the processor that gave the samples' images their tokens. It is empty if none did."""
        return self.tokenizer.processor if self.tokenizer else ""

    @property
    def samples(self) -> int:
        return int(self.first_samples[-1])

    @property
    def stored_bytes(self) -> int:
        """The size of all shards and field groups' files together."""
        return sum(file.size for file in self.files)

    @property
    def files(self) -> list[shard.Shard]:
        """The shards, each followed by its field groups' files."""
        return [file for one in self.shards for file in one.files]

    @cached_property
    def input_folders(self) -> list[str]:
        """The folders of the input files that hold fields in place, as the manifest names them."""
        return list(dict.fromkeys(file.inputs for file in self.files if file.inputs))

    @cached_property
    def in_place(self) -> NDArray[np.bool_]:
        """For each block, whether its field group that is stored apart has stayed in the input files."""
        by_shard = np.array([any(file.inputs for file in one.groups) for one in self.shards], bool)
        return np.repeat(by_shard, np.diff(self.first_blocks))

    @property
    def bytes_in_place(self) -> int:
        """The size of the values that have stayed in the input files."""
        return sum(int(file.blocks["raw_size"].sum(dtype=np.int64)) for file in self.files if file.inputs)

    @property
    def index_fields(self) -> tuple[str, ...]:
        """The names of the fields in the index, whether they were indexed when converting or afterwards."""
        return (*self.indexing.fields, *(name for group in self.groups for name in group.index))

    @property
    def added_fields(self) -> tuple[str, ...]:
        """The names of the fields that were added after converting."""
        return tuple(name for group in self.groups if group.added for name in group.fields)

    @cached_property
    def raw_sizes(self) -> NDArray[Any]:
        """Each block's bytes before compression, as the order counts them: without the added field groups."""
        return sum((one["raw_size"].astype(np.int64) for one in self._blocks_apart), self.blocks["raw_size"])

    @cached_property
    def all_raw_sizes(self) -> Ints:
        """Each block's bytes before compression, in all field groups together."""
        further = (self.blocks_of(number + 1)["raw_size"] for number in range(len(self.groups)))
        return sum(further, self.blocks["raw_size"].astype(np.int64))

    @cached_property
    def raw_bytes(self) -> int:
        return int(self.raw_sizes.sum(dtype=np.int64))

    @cached_property
    def blocks(self) -> NDArray[np.void]:
        """The records of all blocks, in stored order."""
        return np.frombuffer(b"".join(one.blocks.data for one in self.shards), shard.RECORD)

    def blocks_of(self, group: int) -> NDArray[np.void]:
        """The records of one field group's blocks. The first is 0."""
        if group not in self._known_blocks:
            data = b"".join(one.files[group].blocks.data for one in self.shards)
            self._known_blocks[group] = np.frombuffer(data, shard.RECORD)
        return self._known_blocks[group]

    @cached_property
    def _known_blocks(self) -> dict[int, NDArray[np.void]]:
        return {0: self.blocks}

    @property
    def _blocks_apart(self) -> list[NDArray[np.void]]:
        """The block records of each further field group that was written when converting."""
        return [self.blocks_of(number) for number, group in enumerate(self.groups, 1) if not group.added]

    @cached_property
    def first_samples(self) -> Ints:
        """The id of each block's first sample, and then the number of samples."""
        return offsets_of(self.blocks["count"])

    @cached_property
    def first_blocks(self) -> Ints:
        """The number of each shard's first block, and then the number of blocks."""
        return offsets_of(np.array([len(one.blocks) for one in self.shards], np.int64))

    def shards_of(self, blocks: Ints) -> Ints:
        """The number of the shard that holds each of these blocks."""
        return np.searchsorted(self.first_blocks, blocks, "right") - 1

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the samples, their blocks and their lengths, but not of compression or the split in shards."""
        digest = hashlib.sha256(f"{self.indexing.length}\0{float(self.indexing.length_scale or 0)}\0".encode())
        for name in sorted(self.indexing.further_lengths):
            digest.update(f"{name}\0{float(self.indexing.scale_of(name) or 0)}\0".encode())
        for name in ("count", "raw_size", "checksum", "length_sum"):
            digest.update(np.ascontiguousarray(self.blocks[name]).data)
        for blocks, name in itertools.product(self._blocks_apart, ("raw_size", "checksum")):
            digest.update(np.ascontiguousarray(blocks[name]).data)
        return digest.hexdigest()[:32]


def encode(manifest: Manifest) -> bytes:
    """The bytes of the manifest's file: the magic, the message and a checksum."""
    indexing = manifest.indexing
    message = pb.Manifest(
        version=VERSION,
        summary=summary.to_message(manifest.summary),
        # The second release takes its order from here. Without it, that release would shuffle otherwise than we do.
        order=2,
        features=["order 2"]
        + ["several lengths"] * bool(indexing.further_lengths)
        + ["field groups"] * bool(manifest.groups)
        + ["in place"] * bool(manifest.input_folders)
        + ["replaced fields"] * bool(manifest.replaced),
        indexing=pb.Indexing(
            length=indexing.length,
            length_scale=indexing.length_scale,
            fields=indexing.fields,
            further_lengths=indexing.further_lengths,
            unscaled=indexing.unscaled,
        ),
        tokenizer=pb.Tokenizing(**vars(manifest.tokenizer)) if manifest.tokenizer else None,
        shards=map(shard.to_message, manifest.shards),
        ancestors=manifest.ancestors,
        classes=manifest.classes,
        appends=manifest.appends,
        groups=[pb.Group(**vars(group)) for group in manifest.groups],
        replaced=manifest.replaced,
        limit=manifest.limit,
    )
    body: bytes = MAGIC + message.SerializeToString()
    return with_checksum(body)


def read_manifest(store: Store) -> Manifest:
    """Fetches and decodes the manifest of the dataset in `store`."""
    try:
        return store.read_checked(NAME, lambda data: decode(data, store.url_of(NAME)))
    except NoBucketError:
        raise
    except NotFoundError:
        raise no_dataset(store) from None


def no_dataset(store: Store) -> NotFoundError:
    """The error for a URL that has no manifest."""
    advice = "Check the URL; a conversion that has not finished leaves no dataset."
    return NotFoundError(f"There is no dataset at {store.url}: it has no {NAME}. {advice}")


def decode(data: bytes, url: str) -> Manifest:
    """The checked manifest in a file's bytes. `url` names the file in errors."""
    body = memoryview(data)[:-4]
    if body[: len(MAGIC)] != MAGIC or not passes_checksum(data):
        raise CorruptDataError("the manifest fails its checksum. Restore it from a copy, or convert again.", shard=url)
    try:
        message = pb.Manifest.FromString(body[len(MAGIC) :])  # type: ignore[arg-type]
        if message.version > VERSION or not _FEATURES.issuperset(message.features):
            needs = ", ".join([f"format version {message.version}", *message.features])
            raise StreamshardError(f"{url} needs {needs:.300}. Upgrade streamshard to read it.")
        if message.groups and "field groups" not in message.features:
            raise ValueError("its field groups are not among its features")
        if not message.version:
            raise ValueError("it has no format version")
        manifest = _from_message(message)
        del message
        _check(manifest)
    except (DecodeError, ValueError, OverflowError, OSError, pa.ArrowException) as error:
        reason = f"the manifest is not valid: {error}. Restore it from a copy, or convert again."
        raise CorruptDataError(reason, shard=url) from None
    return manifest


def _from_message(message: pb.Manifest) -> Manifest:
    indexing = message.indexing
    made = message.tokenizer
    tokenizer = Tokenizing(
        made.name,
        made.field,
        made.eos if made.HasField("eos") else None,
        made.vocabulary,
        made.digest,
        tuple(made.before),
        tuple(made.after),
        made.literal_specials,
        made.chat_template,
        made.processor,
    )
    # The records of a billion samples take 94 MB, so the shards share one copy.
    sizes = [len(one.blocks) // shard.RECORD.itemsize for one in message.shards]
    blocks = np.empty(sum(sizes), shard.RECORD)
    shards = []
    for one, own in zip(
        map(shard.from_message, message.shards), np.split(blocks, np.cumsum(sizes, dtype=int)), strict=False
    ):
        own.view(np.uint8)[:] = one.blocks.view(np.uint8)
        shards.append(replace(one, blocks=own))
    manifest = Manifest(
        summary.from_message(message.summary),
        Indexing(
            indexing.length or None,
            indexing.length_scale or None,
            tuple(indexing.fields),
            tuple(indexing.further_lengths),
            tuple(indexing.unscaled),
        ),
        tuple(shards),
        tokenizer if message.HasField("tokenizer") else None,
        tuple(message.ancestors),
        tuple(message.classes),
        tuple(message.appends),
        tuple(FieldGroup(tuple(one.fields), tuple(one.index), one.added) for one in message.groups),
        replaced=tuple(message.replaced),
        limit=message.limit,
    )
    vars(manifest)["blocks"] = blocks
    return manifest


def _check(manifest: Manifest) -> None:
    """Raises `ValueError` if the manifest contradicts itself, or a size that readers rely on is out of range."""
    for one in manifest.shards:
        shard.check_layout(one)
        if len(one.columns) != len(manifest.indexing.columns):
            raise ValueError(f"the index of {one.name} is not laid out as the dataset's")
    _check_blocks(manifest)
    if any(a >= b for a, b in itertools.pairwise([0, *manifest.ancestors, len(manifest.shards) or 1])):
        raise ValueError("its ancestors are not earlier versions of it")
    kind = manifest.summary.type
    indexing = manifest.indexing
    if not conformance.is_storable(kind):
        raise ValueError("its schema has a type that cannot be stored")
    field_groups.check(manifest.groups, kind, manifest.shards)
    if len(set(manifest.index_fields)) - len(set(indexing.fields)) < sum(len(one.index) for one in manifest.groups):
        raise ValueError("a field is indexed twice")
    if indexing.length_scale is not None and not 0 < indexing.length_scale < math.inf:
        raise ValueError("its length scale is not a positive number")
    if manifest.shards:
        for name in manifest.index_fields:
            if not (path := find(kind, name)) or pa.types.is_nested(type_at(kind, path)):
                raise ValueError(f"{name!r:.100} cannot be an index field")
    _check_shapes(manifest)


def _check_blocks(manifest: Manifest) -> None:
    """Raises `ValueError` if a block's count, sizes or lengths are impossible, or the counts do not add up."""
    for first in range(0, len(manifest.shards), _CHECKED_AT_ONCE):
        shards = manifest.shards[first : first + _CHECKED_AT_ONCE]
        bounds = manifest.first_blocks[first:]
        blocks = manifest.blocks[bounds[0] : bounds[len(shards)]]
        counts, sizes, raw_sizes = (blocks[name].astype(np.int64) for name in ("count", "size", "raw_size"))
        in_place = manifest.in_place[bounds[0] : bounds[len(shards)]]
        limits = np.where(in_place, block.MAX_SAMPLES_IN_PLACE, block.MAX_SAMPLES)
        if not ((counts >= 1) & (counts <= limits) & block.possible_sizes(sizes, raw_sizes)).all():
            raise ValueError("a block's size is out of range")
        longest = np.array([min(256**one.length_width - 1, MAX_LENGTH) for one in shards], np.int64)
        most = np.repeat(longest, np.diff(bounds[: len(shards) + 1])) * counts
        sums = blocks["length_sum"]
        if np.where(most, sums > most, sums != counts).any():
            raise ValueError("a block's lengths are out of range")
    if manifest.blocks["length_sum"].sum(dtype=np.float64) > 2**62:
        raise ValueError("its lengths are out of range")
    if manifest.samples != manifest.summary.samples:
        raise ValueError("its blocks do not add up to its samples")


def _check_shapes(manifest: Manifest) -> None:
    """Raises `ValueError` if a field's shapes or statistics are impossible for blocks of these sizes."""
    # A value takes at least one bit.
    sizes = manifest.all_raw_sizes if manifest.groups else manifest.raw_sizes
    in_block = 8 * int(sizes.max(initial=0))
    in_all = 8 * int(sizes.sum(dtype=np.int64))
    for path, field in manifest.summary.fields.items():
        smallest, largest = field.smallest, field.largest
        if not (
            len(smallest) == len(largest) <= conformance.MAX_AXES
            and all(low <= high <= MAX_LENGTH for low, high in zip(smallest, largest, strict=True))
            and math.prod(filter(None, smallest)) <= MAX_LENGTH
            and bool(largest) <= field.present <= manifest.samples
            and math.prod(smallest) * bool(largest) <= min(in_block, in_all // max(1, field.present))
            and (field.stats is None or field.stats.mean.shape == largest[len(largest) - field.stats.mean.ndim :])
        ):
            raise ValueError(f"the shape of {'.'.join(path)!r:.100} is out of range")
