"""Computing new fields from a Loader's batches, on all ranks.

Each rank takes an equal span of the samples that have no values yet, and saves its values in the journal. Then the
ranks make the shards' files from those, and rank 0 publishes.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from streamshard.curating import given
from streamshard.curating.checkpoints import Timer
from streamshard.curating.computing import Computation, Returned, compute
from streamshard.curating.group_files import bounds_of
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import Ints
from streamshard.format.schema import concat
from streamshard.training import host_columns
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader
from streamshard.training.lockstep import Lockstep
from streamshard.writing import engines
from streamshard.writing.journal import Journal, digest, save_checkpoint
from streamshard.writing.shards import Written

_CHECKPOINT_BYTES = 32 << 20


def compute_in_batches(
    setup: Computation,
    resume: bool | None,
    report: Callable[[int, int], None],
    publish: Callable[[list[Written]], Any],
) -> Any:
    """Runs the function on this rank's share of the batches, stores the files, and publishes them on rank 0.

    Every rank returns what `publish` has returned there, which must be JSON.
    """
    assert setup.batching
    owners = setup.owners()
    ranks = Lockstep(setup.batching.world_size)
    ranks.join(digest(owners, setup.batching.size, resume))
    spans = ranks.on_first(lambda: _spans_left(setup, owners, resume))
    total = setup.stored.manifest.samples
    reused = total - sum(end - start for start, end in spans)
    report(reused, reused)

    def count(samples: int) -> None:
        report(reused + ranks.count(samples), reused)

    def store_files(shards: Sequence[int]) -> list[Written]:
        """Makes these shards' files from the saved values, or finds them in the journal."""
        own = {number: owners[number] for number in shards}
        return compute(setup, own, engines.named("local", 0), 0, lambda *_: None)

    every = range(len(owners))
    mask = _share(spans, total, setup.batching.size, ranks)
    ranks.gather(lambda: _run(setup, owners, mask, count))
    ranks.gather(lambda: len(store_files(every[ranks.rank :: ranks.world_size])))
    report(total, reused)
    return ranks.on_first(lambda: publish(store_files(every)))


def _spans_left(setup: Computation, owners: Sequence[str], resume: bool | None) -> list[tuple[int, int]]:
    """The spans of ids that have no values, once `resume` has decided about the earlier work."""
    journal = Journal(setup.stored.store)
    journal.settle(owners, resume, "the function")
    spans = []
    for number, owner in enumerate(owners):
        if journal.segments(owner):
            continue
        start, *_, end = bounds_of(setup.stored.manifest, number)
        for saved in (*journal.checkpoints(owner), range(end, end)):
            if start < saved.start:
                spans.append((start, saved.start))
            start = max(start, saved.stop)
    return spans


def _share(spans: Sequence[Sequence[int]], total: int, batch_size: int, ranks: Lockstep) -> np.ndarray[Any, Any]:
    """A mask of this rank's samples. They are whole batches, so that the world size changes no batch."""
    batches = -(-sum(end - start for start, end in spans) // batch_size)
    first, last = (batches * rank // ranks.world_size * batch_size for rank in (ranks.rank, ranks.rank + 1))
    mask = np.zeros(total, bool)
    passed = 0
    for start, end in spans:
        mask[start:end][max(0, first - passed) : max(0, last - passed)] = True
        passed += end - start
    return mask


def _run(setup: Computation, owners: Sequence[str], mask: np.ndarray[Any, Any], count: Callable[[int], None]) -> None:
    """Calls the function on the batches of these samples, and saves what it returns."""
    assert setup.batching and setup.function
    if not mask.any():
        return
    dataset = Dataset(
        setup.source if mask.all() else setup.source.subset(mask),
        batch_size=setup.batching.size,
        decode=setup.batching.decode,
        shuffle=False,
        tail="uneven",
        with_ids=True,
        world_size=1,
    )
    outputs = _Outputs(setup, owners, count)
    with contextlib.closing(iter(Loader(dataset, device=setup.batching.device))) as batches:  # type: ignore[type-var]
        for batch in batches:
            ids = np.asarray(host_columns.copied(batch["_id"]))
            try:
                made = setup.function(batch)
            except Exception as error:
                outputs.save()
                raise InputError(f"the function raised {error!r}.").at(_place(ids), None) from error
            outputs.add(ids, made)
    outputs.save()


class _Outputs:
    """The function's batches since the last checkpoint. They become Arrow together, which spares the loop that work."""

    def __init__(self, setup: Computation, owners: Sequence[str], count: Callable[[int], None]) -> None:
        dataset = setup.stored.manifest
        self._store = setup.stored.store
        self._owners = owners
        self._count = count
        self._shard_starts = dataset.first_samples[dataset.first_blocks]
        self._returned = Returned(setup)
        self._timer = Timer()
        self._ids: list[Ints] = []
        self._batches: list[dict[str, host_columns.Column]] = []
        self._bytes = 0

    def add(self, ids: Ints, made: object) -> None:
        """Checks and keeps what the function returned for these samples, and saves when a checkpoint is due."""
        if not isinstance(made, Mapping):
            reason = f'the function returned {type(made).__name__}. Return a dict, such as {{"score": scores}}.'
            raise InputError(reason).at(_place(ids), None)
        is_first = not self._returned.fields
        self._returned.check_fields(made, ids.item(0))
        for name, values in made.items():
            _check_column(name, values, ids)
        columns = {name: host_columns.copied(values) for name, values in made.items()}
        self._ids.append(ids)
        self._batches.append(columns)
        self._bytes += sum(map(host_columns.size_of, columns.values()))
        if is_first or self._timer.due or self._bytes >= _CHECKPOINT_BYTES:
            self.save()

    def save(self) -> None:
        """Stores the kept values, as one checkpoint for each range of consecutive ids in a shard."""
        if not self._ids:
            return
        ids = np.concatenate(self._ids)
        try:
            columns = {
                name: host_columns.joined([batch[name] for batch in self._batches]) for name in self._returned.fields
            }
            rows = concat(given.of_memory(columns).chunks)
        except (InputError, SettingsError) as error:
            raise InputError(str(error)).at(_place(ids), None) from None
        self._returned.check_rows(rows, ids.item(0))
        shards = np.searchsorted(self._shard_starts, ids, "right") - 1
        cuts = np.flatnonzero((np.diff(ids) != 1) | (np.diff(shards) != 0)) + 1
        for start, end in itertools.pairwise([0, *cuts.tolist(), len(ids)]):
            save_checkpoint(self._store, self._owners[shards[start]], ids.item(start), rows[start:end])
        self._ids = []
        self._batches = []
        self._bytes = 0
        self._timer.restart()
        self._count(len(ids))


def _check_column(name: str, values: Any, ids: Ints) -> None:
    """Refuses a returned column unless it has one value for each sample of the batch."""
    is_sequence = isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != len(ids):
        found = f"{len(values):,} values" if is_sequence else f"one {type(values).__name__}"
        reason = f'the function returned {found} as "{name}". Return a tensor, array or list of {len(ids):,} rows.'
        raise InputError(reason, field=name).at(_place(ids), None)


def _place(ids: Ints) -> str:
    """A batch's range of ids, in words for an error."""
    return f"samples {ids[0]} to {ids[-1]}"
