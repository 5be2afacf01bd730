"""A dataset opened for reading."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from streamshard.errors import SettingsError
from streamshard.format.manifest import Manifest
from streamshard.format.moments import Stats
from streamshard.format.nested import Ints
from streamshard.order.population import Population
from streamshard.order.settings import Budget, Settings
from streamshard.reading.catalog import Catalog
from streamshard.reading.fields import describe_fields
from streamshard.reading.samples import Held, load
from streamshard.reading.stored import Stored
from streamshard.storage.store import Url

_ITERATION_BYTES = 4 << 20


def open(url: Url, *, storage_options: Mapping[str, Any] | None = None) -> Source:
    """Opens the dataset at a path or URL. This reads its manifest and nothing else."""
    return Source(Catalog([Stored.open(url, storage_options)]))


class Identity(NamedTuple):
    """What a cursor records about a source."""

    data: bytes
    shards: tuple[int, ...]
    view: bytes


class Source:
    """A sequence of samples, each a dict with its numeric arrays as numpy."""

    def __init__(self, catalog: Catalog, names: Sequence[str] | None = None) -> None:
        self.catalog, self._names = catalog, names
        self.is_mix = False
        self.fields = describe_fields(catalog.summary, catalog.raw_bytes // max(1, catalog.samples), names)
        self._last_block: Held = {}

    def __repr__(self) -> str:
        fields = ", ".join(field.name for field in self.fields)
        return f"<Source of {len(self):,} samples ({fields}) at {self.catalog.parts[0].store.url}>"

    def __len__(self) -> int:
        return self.manifest.samples

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.take([operator.index(position)])[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = max(1, _ITERATION_BYTES * len(self) // max(1, self.manifest.raw_bytes + 200 * len(self)))
        for start in range(0, len(self), step):
            yield from self.take(np.arange(start, min(start + step, len(self))))

    @property
    def manifest(self) -> Manifest:
        return self.catalog.parts[0].manifest

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([(field.name, field.type) for field in self.fields])

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics of each numeric field of the stored dataset, by dotted name."""
        fields = self.manifest.summary.fields.items()
        return {".".join(path): field.stats for path, field in fields if field.stats is not None}

    @cached_property
    def lengths(self) -> Ints:
        """Every sample's length, from the index."""
        return self.catalog.lengths(np.arange(len(self)))

    @property
    def length_field(self) -> str | None:
        return self.manifest.indexing.length

    @cached_property
    def identity(self) -> Identity:
        digest = hashlib.sha256(self.manifest.fingerprint.encode()).digest()[:12]
        return Identity(digest, (len(self.manifest.shards),), b"")

    @cached_property
    def _population(self) -> Population:
        return Population(self.catalog.index)

    def population(self, settings: Settings, epoch: int) -> Population:
        return self._population

    def longest(self, budget: Budget) -> int:
        return self._population.costs(budget).longest

    def locate(self, ids: Ints) -> tuple[Ints, Ints]:
        return self.catalog.locate(ids)

    def has_version(self, shards: tuple[int, ...]) -> bool:
        return len(shards) == 1 and shards[0] in self.manifest.ancestors

    def version(self, shards: tuple[int, ...]) -> Source:
        return Source(Catalog([self.catalog.parts[0].version(shards[0])]), self._names)

    def take(self, positions: ArrayLike) -> list[dict[str, Any]]:
        """The samples at these positions, with each block fetched once."""
        ids = np.asarray(positions, np.int64).ravel()
        if not len(ids):
            return []
        if (outside := (ids < -len(self)) | (ids >= len(self))).any():
            raise IndexError(f"There is no sample {ids[outside][0]}: the dataset has {len(self):,}.")
        ids = ids % len(self)
        held, last = dict(self._last_block), int(np.searchsorted(self.manifest.first_samples, ids[-1], "right")) - 1
        samples, rows = load(self.catalog, self.fields, ids, held, keep={last})
        self._last_block = held
        return samples.dicts(rows)

    def select(self, *names: str) -> Source:
        """Only these fields. A dotted name reaches into a nested field, and is the key that the value gets."""
        have = [field.name for field in self.fields]
        for name in names:
            if not isinstance(name, str) or not any(f"{name}.".startswith(f"{known}.") for known in have):
                raise SettingsError(f"There is no field {name!r}. The fields are: {', '.join(have)}.")
        return Source(self.catalog, names)
