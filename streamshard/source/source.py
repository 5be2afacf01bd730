"""A dataset opened for reading."""

from __future__ import annotations

import hashlib
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from streamshard.batching.fields import describe_fields, joint_summary
from streamshard.errors import NotFoundError, SettingsError, StorageError
from streamshard.format.manifest import HasManifest, Manifest, Tokenizing, read_manifest
from streamshard.format.moments import Stats
from streamshard.format.nested import Ints
from streamshard.order.population import Population
from streamshard.source.catalog import Catalog, Supplied
from streamshard.source.fetch import Held, load
from streamshard.source.loss_fields import SuppliedField
from streamshard.source.statistics import Statistics
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.arguments import as_positions
from streamshard.source.views.balanced import Balanced
from streamshard.source.views.counted import Counted, Counts
from streamshard.source.views.sampled import Sampled
from streamshard.source.views.split import Split
from streamshard.source.views.subset import Subset
from streamshard.source.views.truncate import Truncate
from streamshard.source.views.view import Draw, Rule, View
from streamshard.source.views.weighted import Weighted
from streamshard.source.views.where import Where
from streamshard.source.views.windows import Windowed, stored_names, with_windows
from streamshard.storage import cache
from streamshard.storage.failures import NoBucketError
from streamshard.storage.store import Store, Url

_ITERATION_BYTES = 4 << 20


def open(
    url: Url,
    cache_dir: Url | None = None,
    cache_size: int | str | None = None,
    retry_deadline: float | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    read_threads: int | None = None,
    inputs: Url | None = None,
) -> Source:
    """Opens a stored dataset. This reads its manifest and nothing else.

    Args:
        url: The dataset's folder, as a path or a URL such as "s3://bucket/train".
        cache_dir: A local folder that keeps the blocks that were read. By default there is no cache.
        cache_size: The most that the cache holds, in bytes or as text such as "200GiB".
        retry_deadline: The seconds for which a failing request is retried; 120 by default.
        storage_options: Options for the file system, such as {"anon": True}.
        read_threads: How many ranges are read at once. A network mount gains from more.
        inputs: For a dataset that was converted in place, the folder of its input files. It is needed if they were
            moved, or if they are not beside the dataset and another user or machine converted them.

    Example:
        source = ss.open("data/train")
        print(len(source), source[0])
    """
    if not isinstance(url, str | os.PathLike):
        raise SettingsError(f"A dataset is named by one path or URL, not {url!r:.80}. ss.mix blends several.")
    if not isinstance(storage_options, Mapping | None):
        raise SettingsError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    caching = cache.check_settings(cache_dir, cache_size)
    store = Store(url, storage_options, retry_deadline, read_threads=read_threads)
    try:
        contents = read_manifest(store)
    except StorageError as error:
        # A local file is refused as a folder. Other faults would only be met again.
        if isinstance(error, NoBucketError) or not (isinstance(error, NotFoundError) or store.local):
            raise
        from streamshard.inputs import commands  # Only this error needs the input formats, which are slow to load.

        if advice := commands.advice_for(os.fspath(url), storage_options):
            raise NotFoundError(advice) from None
        raise
    store.find_inputs(contents.input_folders, inputs)
    if caching:
        store.cache = cache.Cache(*caching, contents.fingerprint)
    return Source(View(stored=StoredDataset(store, contents)))


class Identity(NamedTuple):
    """What a cursor records of a source: digests of its `data` and its `view`, and each dataset's shard count."""

    data: bytes
    shards: tuple[int, ...]
    view: bytes


class Source(HasManifest):
    """A dataset, or a view of one, as a sequence of samples. `ss.open` and `ss.mix` make one.

    A sample is a dict, with its numeric arrays as numpy. Methods such as `where` and `split` return a view, which is
    another Source and is made from the index alone. A view that draws anew each epoch shows one fixed draw when it is
    indexed or iterated, in stored order.

    Example:
        source = ss.open("data/train")
        first = source[0]
        train, validation = source.where("_length", "<=", 2048).split(0.1)
        dataset = ss.Dataset(train, batch_size=32)
    """

    def __init__(
        self, view: View, names: Sequence[str] | None = None, is_mix: bool = False, supplied: Supplied = ()
    ) -> None:
        self.view = view
        self._names = names
        self.is_mix = is_mix
        self.catalog = Catalog(view.parts, supplied, view.windows)
        names = stored_names(self.catalog, names)
        self._manifests = [part.manifest for part in view.parts]
        self.summary = joint_summary([self.catalog.summary_of(part) for part in range(len(view.parts))], names)
        stored = describe_fields(self.summary, self.catalog.raw_bytes // max(1, self.catalog.samples), names)
        self.fields = with_windows(self.catalog, stored)
        self._last_block: Held = {}

    def __repr__(self) -> str:
        fields = ", ".join(field.name for field in self.fields)
        urls = ", ".join(dict.fromkeys(part.store.url for part in self.view.parts))
        return f"<Source of {len(self):,} samples ({fields}) at {urls}>"

    def __len__(self) -> int:
        return self.view.size

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self.take([operator.index(position)])[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return self.take(positions)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        window = max([1, *(len(field.offsets) for field in self.fields)])
        step = max(1, _ITERATION_BYTES // (window * self.population().sample_bytes + 200))
        for start in range(0, len(self), step):
            yield from self.take(np.arange(start, min(start + step, len(self))))

    @property
    def manifest(self) -> Manifest:
        """The manifest of the stored dataset, or in a mix that of the first."""
        return self._manifests[0]

    @property
    def schema(self) -> pa.Schema:
        """The names and types of the fields, as an Arrow schema.

        Example:
            print(source.schema.names)
        """
        return pa.schema([(field.name, field.type) for field in self.fields])

    @cached_property
    def stats(self) -> Mapping[str, Stats]:
        """The `count`, `mean`, `std`, `min` and `max` of each numeric field, by dotted name.

        A whole dataset has them stored. A view measures its own samples once, when a field is first looked up.

        Example:
            print(source.stats["label"].mean)
        """
        return Statistics(self.view, self.catalog, self.summary, self.fields)

    @property
    def classes(self) -> list[str]:
        """The name of each value of "label", where labels have names.

        Example:
            for label, name in enumerate(source.classes):
                print(label, name)
        """
        return max((list(one.classes) for one in self._manifests), key=len)

    @property
    def tokenizer(self) -> Tokenizing | None:
        """The record of the tokenizer that made its tokens, if a manifest has one."""
        return next((one.tokenizer for one in self._manifests if one.tokenizer), None)

    @cached_property
    def lengths(self) -> Ints:
        """Every sample's length, from the index.

        Example:
            longest = source.lengths.max()
        """
        return self.population().lengths(self.view.ids_at(np.arange(len(self))))

    def take(self, positions: ArrayLike) -> list[dict[str, Any]]:
        """Reads a list of samples, and fetches each block only once.

        Args:
            positions: Their positions, counted from 0, or a mask with a bool for each sample.

        Example:
            samples = source.take([4, 0, 17])
        """
        places = as_positions(positions, len(self), "take")
        if not len(places):
            return []
        if (outside := (places < -len(self)) | (places >= len(self))).any():
            raise IndexError(f"There is no sample {places[outside][0]}: the dataset has {len(self):,}.")
        ids = self.view.ids_at(places % len(self))
        held = dict(self._last_block)
        last_blocks = self.catalog.blocks_of(self.catalog.ids_with_neighbours(ids[-1:], self.fields))
        samples, loaded_at = load(self.catalog, self.fields, ids, held, keep=set(last_blocks.tolist()))
        self._last_block = held
        return samples.dicts(loaded_at)

    def select(self, *names: str) -> Source:
        """A view with only some of the fields.

        Args:
            names: The fields. A dotted name such as "meta.score" reaches into a nested field, and becomes its key.

        Example:
            view = source.select("tokens", "label")
        """
        have = [field.name for field in self.fields]
        for name in names:
            if not isinstance(name, str) or not any(f"{name}.".startswith(f"{known}.") for known in have):
                raise SettingsError(f"There is no field {name!r}. The fields are: {', '.join(have)}.")
        return Source(self.view, names, self.is_mix, self.catalog.supplied)

    def where(self, field: str, op: str, value: Any) -> Source:
        """A view of the samples that pass a comparison. A null passes none but `== None`.

        Args:
            field: An index field, or "_length".
            op: "==", "!=", "<", "<=", ">", ">=", "in" or "not in".
            value: What to compare with. For "in" and "not in", a list.

        Example:
            view = source.where("_length", "<=", 2048).where("label", "in", [0, 1])
        """
        return self._then(Where(field, op, value))

    def truncate(self, length: int, field: str | None = None, keep: str = "start") -> Source:
        """A view of every sample's start or end. Arrays that are as long, such as a loss mask, are cut with it.

        Args:
            length: The most that each stored length may be.
            field: An array, list, text or bytes to cut alone, in place of the stored lengths and their arrays.
            keep: Whether the "start" stays, or the "end", such as the latest events of a history.

        Example:
            view = source.truncate(2048)
        """
        return self._then(Truncate(length, field, keep, self.view.parts, self.fields))

    def windows(
        self, offsets: Mapping[str, Iterable[int]], by: str | None = "episode", stride: int = 1, whole: bool = False
    ) -> Source:
        """A view in which some fields of each sample also hold its neighbours in stored order, along a new first axis.

        Past an edge of the episode the nearest sample repeats, and `<name>_valid` is false. Filters choose the samples,
        and never remove their neighbours.

        Args:
            offsets: For each such field, the neighbours to take, counted from the sample itself, up to 65,536 away.
            by: The index field that names the episode, whose samples must adjoin. None makes one episode.
            stride: Keeps every nth sample of an episode, from its first. Offsets count all stored samples.
            whole: Whether to leave out the samples whose windows pass an edge.

        Example:
            view = source.windows({"image": [-1, 0], "action": range(16)}, by="episode")
        """
        return self._then(Windowed(offsets, by, stride, whole, self.fields))

    def split(self, fraction: float, seed: int = 0, by: str = "sample") -> tuple[Source, Source]:
        """Splits the samples into two views: the rest, and a held-out share. An append moves no sample's side.

        Args:
            fraction: About how much to hold out, between 0 and 1.
            seed: Chooses the split.
            by: What stays on one side: a "sample", a "block", or all samples with one value of this index field.

        Example:
            train, validation = source.split(0.1)
        """
        return self._then(Split(fraction, seed, by, False)), self._then(Split(fraction, seed, by, True))

    def subset(self, mask_or_ids: ArrayLike) -> Source:
        """A view of the chosen samples, in stored order.

        Args:
            mask_or_ids: Their positions in this Source, or a mask with a bool for each sample.

        Example:
            view = source.subset([1, 4, 9])
        """
        return self._then(Subset(self.view, mask_or_ids, exclude=False))

    def exclude(self, mask_or_ids: ArrayLike) -> Source:
        """A view of all samples but the chosen ones.

        Args:
            mask_or_ids: Their positions in this Source, or a mask with a bool for each sample.

        Example:
            view = source.exclude([0, 3])
        """
        return self._then(Subset(self.view, mask_or_ids, exclude=True))

    def balanced(self, field: str = "label") -> Source:
        """A view of the same size in which every class has equally many samples. It draws anew each epoch.

        Args:
            field: The index field whose values are the classes.

        Example:
            view = source.balanced("label")
        """
        return self._then(Balanced(field))

    def weighted(self, weights: ArrayLike, size: int | None = None) -> Source:
        """A view that has each sample in proportion to its weight. It draws anew each epoch.

        Args:
            weights: A number for each sample, which is not negative.
            size: The samples in an epoch. By default as many as now.

        Example:
            view = source.weighted(source.lengths, size=1000)
        """
        return self._then(Weighted(weights, size, len(self)))

    def sampled(self, sampler: Iterable[Any]) -> Source:
        """A view that has each sample as often as a sampler draws it, or a batch sampler's own batches.

        With single positions, the Dataset still decides the order. Batches come exactly as they were drawn, to the
        ranks in turn, and the Dataset then takes no batch size.

        Args:
            sampler: A torch Sampler of positions or of batches, or a list of lists of positions. It is seeded anew each
                epoch, and alike on all ranks.

        Example:
            view = source.sampled(torch.utils.data.RandomSampler(source, replacement=True))
            dataset = ss.Dataset(source.sampled([[4, 0, 17], [2, 9]]))
        """
        return self._then(Sampled(sampler))

    @property
    def length_field(self) -> str | None:
        """The name of the field whose length the index holds, if there is one."""
        return self.manifest.indexing.length

    def require_one_length(self, purpose: str) -> None:
        """Raises unless all its datasets measure length by the same field and scale. `purpose` begins the message."""
        units = dict.fromkeys(
            (one.indexing.length, one.indexing.scale_of(one.indexing.length)) for one in self._manifests
        )
        if len(units) > 1:
            found = " and ".join(f"{name!r}{f' times {scale:g}' if scale else ''}" for name, scale in units)
            raise SettingsError(f"{purpose} needs one length field, but these datasets have {found}. Set --length.")

    @cached_property
    def identity(self) -> Identity:
        """The digests and shard counts by which a cursor recognizes this source."""
        digest = hashlib.sha256("".join(one.fingerprint for one in self._manifests).encode()).digest()[:12]
        return Identity(digest, tuple(len(one.shards) for one in self._manifests), self.view.digest)

    def population(self, seed: int = 0, epoch: int = 0) -> Population:
        """Returns the samples from which an epoch is drawn, which only some views change from epoch to epoch."""
        return self.view.population(Draw(seed, epoch))

    def has_version(self, shards: tuple[int, ...]) -> bool:
        """Whether each of its datasets has, or had before an append, this number of shards."""
        known = [(*one.ancestors, len(one.shards)) for one in self._manifests]
        return len(shards) == len(known) and all(map(operator.contains, known, shards))

    def version(self, shards: tuple[int, ...], match_by_id: bool = False) -> Source:
        """Returns the source as it was before later appends, when each of its datasets had so many shards.

        A view's weights are matched to the earlier samples by position, or with `match_by_id` by their ids.
        """
        return self._with(self.view.with_stored(map(StoredDataset.version, self.view.stored, shards), match_by_id))

    def cutting_first_length(self, parts: Collection[int] | None = None) -> Source:
        """Returns the source with `truncate` cutting only the first stored length, as older cursors expect.

        `parts` are the numbers of the stored datasets to change, by default all. Where nothing changes, this is `self`.
        """
        view = self.view.cutting_first_length([parts is None or n in parts for n in range(len(self.view.parts))])
        return self if view is self.view else self._with(view)

    def skipping_damage(self) -> Source:
        """Returns the same view over datasets that skip a damaged block with a warning, and do not raise."""
        parts = (StoredDataset(part.store, part.manifest, lenient=True) for part in self.view.stored)
        return self._with(self.view.with_stored(parts))

    def counting(self, counts: Sequence[Counts]) -> Source:
        """Returns a view that is planned with the lengths that decoders deliver. `counts` has an item for each part."""
        return self._then(Counted(counts)) if any(counts) else self

    def supplying(self, field: SuppliedField) -> Source:
        """Returns the source with a mask or labels added, in place of any stored field of that name."""
        names = [*(one.name for one in self.fields), field.name]
        return Source(self.view, names, self.is_mix, [(*own, field) for own in self.catalog.supplied])

    def _then(self, rule: Rule) -> Source:
        """Returns the view that a rule makes of this source."""
        return self._with(View([self.view], rule))

    def _with(self, view: View) -> Source:
        """Returns a Source with the same choice of fields, over another view of the same datasets."""
        return Source(view, self._names, self.is_mix, self.catalog.supplied)
