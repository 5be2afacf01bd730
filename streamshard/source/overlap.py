"""Which sources have samples in common. Stored samples are known by their blocks' content, wherever these lie."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from streamshard.format.manifest import Manifest
from streamshard.format.shard import Shard
from streamshard.order.id_set import AT_ONCE, Bools
from streamshard.order.portions import Portion
from streamshard.source.source import Source

Name = TypeVar("Name")


class _Holder(NamedTuple):
    """A source that has a shard, whose first sample has this id there."""

    number: int
    portion: Portion
    first_id: int

    def marks(self, start: int, end: int) -> Bools:
        """Whether the source has each of the shard's samples from `start` up to `end`."""
        return self.portion.marks_between(self.first_id + start, self.first_id + end)


def overlaps(sources: Mapping[Name, Source]) -> set[frozenset[Name]]:
    """Finds the sources that have samples in common, and returns the set of names for each such combination."""
    manifests: dict[str, Manifest] = {}  # A copy may be cut into other shards.
    holders = defaultdict[tuple[bytes, int], list[_Holder]](list)
    for number, source in enumerate(sources.values()):
        own = source.view.stored[0].manifest
        manifest = manifests.setdefault(own.fingerprint, own)
        bounds = manifest.first_samples[manifest.first_blocks].tolist()
        for shard, first, end in zip(manifest.shards, bounds, bounds[1:], strict=False):
            holders[_digest_of(manifest, shard), end - first].append(_Holder(number, source.view.portions[0], first))
    shared = ((some, samples) for (_, samples), some in holders.items() if len(some) > 1)
    found = {numbers for some, samples in shared for numbers in _together(some, samples) if len(numbers) > 1}
    names = list(sources)
    return {frozenset(names[number] for number in numbers) for numbers in found}


def first_blocks(source: Source) -> Iterator[bytes]:
    """Yields a digest of each shard's first block, which identifies a dataset across views, copies and appends."""
    manifest = source.view.stored[0].manifest
    return (_digest_of(manifest, shard, slice(1))[:6] for shard in manifest.shards)


def _together(holders: Sequence[_Holder], samples: int) -> Iterator[frozenset[int]]:
    """Yields each different set of sources that have one and the same sample of a shard."""
    at_once = max(1024, 16 * AT_ONCE // len(holders))
    for start in range(0, samples, at_once):
        marks = np.stack([one.marks(start, min(start + at_once, samples)) for one in holders])
        marks = marks[:, marks.sum(0, dtype=np.uint16) > 1]
        marks = marks[:, np.lexsort(np.packbits(marks, axis=0))]
        is_new = np.append(True, (marks[:, 1:] != marks[:, :-1]).any(0))[: marks.shape[1]]
        for column in marks[:, is_new].T:
            yield frozenset(holders[n].number for n in np.flatnonzero(column).tolist())


def _digest_of(manifest: Manifest, shard: Shard, blocks: slice = slice(None)) -> bytes:
    """Hashes the content of a shard's blocks, whatever their compression and any fields that were added later."""
    apart = (shard.files[number] for number, field_group in enumerate(manifest.groups, 1) if not field_group.added)
    names = ("count", "raw_size", "checksum", "length_sum")
    columns = (file.blocks[blocks][name].tobytes() for file in (shard, *apart) for name in names)
    return hashlib.sha256(b"".join(columns)).digest()
