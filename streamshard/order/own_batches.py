"""The batches that a sampler has drawn. They are planned as if each were one sample, so resuming needs nothing new."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streamshard.format.nested import Ints, spans


@dataclass(frozen=True, eq=False)
class OwnBatches:
    """The `ids` of an epoch's batches end to end, and the `offsets` at which each begins and the last ends."""

    ids: Ints
    offsets: Ints
    may_change: bool  # Whether they come from an object of the user's, which may learn between epochs.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def digest(self) -> bytes:
        """A hash of the batches, by which a cursor tells whether the sampler has drawn the same ones again."""
        digest = hashlib.sha256(str(len(self)).encode())
        for array in (self.offsets, self.ids):
            digest.update(np.ascontiguousarray(array, "<i8").data)
        return digest.digest()[:12]

    def samples(self, batches: Ints) -> tuple[Ints, Ints]:
        """The size of each of these batches, and their ids end to end."""
        sizes = self.offsets[batches + 1] - self.offsets[batches]
        return sizes, self.ids[spans(self.offsets[batches], sizes)]

    def holding(self, sample: int) -> Ints:
        """The numbers of the batches that have a sample."""
        return np.unique(np.searchsorted(self.offsets, np.flatnonzero(self.ids == sample), "right") - 1)
