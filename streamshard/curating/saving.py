"""Storing what a function returns for its batches, on a thread, so that the loop over the batches does not wait."""

from __future__ import annotations

import collections
import itertools
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.curating import given
from streamshard.curating.checkpoints import Timer
from streamshard.curating.computing import Computation, Returned, store_shard
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import Ints
from streamshard.format.schema import concat
from streamshard.storage.threads import Executor
from streamshard.training import host_columns
from streamshard.writing.journal import Journal, save_checkpoint

_CHUNK_BYTES = 2 << 20
_WAITING_CHUNKS = 32  # The loop goes on for so long while a shard's file is being written.
_CHECKPOINT_BYTES = 32 << 20


class _OutputChunk(NamedTuple):
    """Some returned batches with their ids. If it `is_due`, a checkpoint follows it."""

    ids: Ints
    batches: Sequence[Mapping[str, host_columns.Column]]
    is_due: bool


class _ShardValues(NamedTuple):
    """A chunk's checked values for consecutive samples of one shard, from the id `start` on."""

    shard: int
    start: int
    values: pa.Array
    is_due: bool


class Outputs:
    """Takes the function's batches for the samples of a `mask`, in rising order. All are stored once it is left.

    A shard that lies wholly in the mask gets its file at once. The values of any other stay in checkpoints.
    """

    def __init__(
        self, setup: Computation, owners: Sequence[str], mask: NDArray[np.bool_], count: Callable[[int], None]
    ) -> None:
        dataset = setup.stored.manifest
        self._setup = setup
        self._owners = owners
        self._mask = mask
        self._count = count
        self._shard_bounds = dataset.first_samples[dataset.first_blocks]
        self._returned = Returned(setup)
        self._timer = Timer()
        self._ids: list[Ints] = []
        self._batches: list[dict[str, host_columns.Column]] = []
        self._chunk_bytes = 0
        self._unsaved_bytes = 0
        self._waiting: queue.Queue[_OutputChunk | None] = queue.Queue(_WAITING_CHUNKS)
        self._executor = Executor(1, "outputs")

    def __enter__(self) -> Outputs:
        chunks = iter(self._waiting.get, None)
        self._storing = self._executor.submit(lambda: self._store(chunks))
        self._executor.submit(lambda: _exhaust(chunks))  # After a failure, the loop must not wait for room.
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Waits until all values are stored. That includes a loop that has failed, whose own error is raised."""
        try:
            if self._ids:
                self._waiting.put(self._chunk(is_due=False))
            self._waiting.put(None)
            failure = self._storing.exception()
        finally:
            self._executor.cancel()
        if failure and not error:
            raise failure

    def add(self, ids: Ints, made: object) -> None:
        """Checks and copies what the function returned for these samples. Raises if earlier values were not stored."""
        if self._storing.done():
            self._storing.result()
        if not isinstance(made, Mapping):
            reason = f'the function returned {type(made).__name__}. Return a dict, such as {{"score": scores}}.'
            raise InputError(reason).at(place_of(ids), None)
        is_first = not self._returned.fields
        self._returned.check_fields(made, ids.item(0))
        for name, values in made.items():
            _check_column(name, values, ids)
        columns = {name: host_columns.copied(values) for name, values in made.items()}
        self._ids.append(ids)
        self._batches.append(columns)
        size = sum(map(host_columns.size_of, columns.values()))
        self._chunk_bytes += size
        self._unsaved_bytes += size
        is_due = self._timer.due or self._unsaved_bytes >= _CHECKPOINT_BYTES
        if is_due:
            self._timer.restart()
            self._unsaved_bytes = 0
        if is_first or is_due or self._chunk_bytes >= _CHUNK_BYTES:
            chunk = self._chunk(is_due)
            self._waiting.put(chunk)
            self._count(len(chunk.ids))

    def _chunk(self, is_due: bool) -> _OutputChunk:
        """Takes the batches that were added since the last chunk."""
        chunk = _OutputChunk(np.concatenate(self._ids), self._batches, is_due)
        self._ids = []
        self._batches = []
        self._chunk_bytes = 0
        return chunk

    def _store(self, chunks: Iterable[_OutputChunk]) -> None:
        """The thread's work: stores the chunks' values, and notes each finished file in the journal."""
        journal = Journal(self._setup.stored.store)
        every = itertools.chain.from_iterable(map(self._as_rows, chunks))
        for shard, rows in itertools.groupby(every, lambda rows: rows.shard):
            owner = self._owners[shard]
            if self._mask[self._shard_bounds[shard] : self._shard_bounds[shard + 1]].all():
                journal.record(owner, 0, store_shard(self._setup, shard, owner, self._whole_shard(owner, rows)))
            else:
                _exhaust(self._with_checkpoints(owner, rows))

    def _as_rows(self, chunk: _OutputChunk) -> Iterator[_ShardValues]:
        """A chunk as checked Arrow arrays, cut where a shard ends or the ids have a gap."""
        ids = chunk.ids
        fields = self._returned.fields
        try:
            columns = {name: host_columns.joined([batch[name] for batch in chunk.batches]) for name in fields}
            values = concat(given.of_memory(columns).chunks)
        except (InputError, SettingsError) as error:
            raise InputError(str(error)).at(place_of(ids), None) from None
        self._returned.check_rows(values, ids.item(0))
        shards = np.searchsorted(self._shard_bounds, ids, "right") - 1
        cuts = np.flatnonzero((np.diff(ids) != 1) | (np.diff(shards) != 0)) + 1
        for start, end in itertools.pairwise([0, *cuts.tolist(), len(ids)]):
            yield _ShardValues(shards.item(start), ids.item(start), values[start:end], chunk.is_due)

    def _whole_shard(self, owner: str, arriving: Iterable[_ShardValues]) -> Iterator[pa.Array]:
        """The values for a shard's file. If it asks for more than have come, the loop has failed."""
        yield from self._with_checkpoints(owner, arriving)
        raise CancelledError

    def _with_checkpoints(self, owner: str, arriving: Iterable[_ShardValues]) -> Iterator[pa.Array]:
        """Passes on a shard's values, and saves them when that is due, before a gap, and when no more come."""
        unsaved: list[_ShardValues] = []

        def save() -> None:
            if unsaved:
                values = concat([rows.values for rows in unsaved])
                save_checkpoint(self._setup.stored.store, owner, unsaved[0].start, values)
                unsaved.clear()

        for rows in arriving:
            if unsaved and unsaved[-1].start + len(unsaved[-1].values) != rows.start:
                save()
            unsaved.append(rows)
            if rows.is_due:
                save()
            yield rows.values
        save()


def _exhaust(items: Iterable[object]) -> None:
    """Goes through the items, and keeps none."""
    collections.deque(items, maxlen=0)


def _check_column(name: str, values: Any, ids: Ints) -> None:
    """Refuses a returned column unless it has one value for each sample of the batch."""
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != len(ids):
        found = f"{len(values):,} values" if is_sequence else f"one {type(values).__name__}"
        reason = f'the function returned {found} as "{name}". Return a tensor, array or list of {len(ids):,} rows.'
        raise InputError(reason, field=name).at(place_of(ids), None)


def place_of(ids: Ints) -> str:
    """A batch's range of ids, in words for an error."""
    return f"samples {ids[0]} to {ids[-1]}"
