"""Computing new fields in workers, a shard at a time, and going on from what an earlier attempt finished."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamshard import __version__
from streamshard.curating import names
from streamshard.curating.checkpoints import Timer, in_blocks
from streamshard.curating.given import as_table
from streamshard.curating.group_files import blocks_to_read, bounds_of, roots_of, store_file, stored_blocks
from streamshard.curating.measuring import Unmeasurable
from streamshard.decode.decoder import Decoder
from streamshard.errors import InputError, StorageError
from streamshard.format import field_groups, summary
from streamshard.format.indexing import Indexing
from streamshard.format.manifest import Manifest
from streamshard.format.nested import rows_of
from streamshard.format.schema import concat
from streamshard.order.hashing import key_of
from streamshard.seeding import seeded
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset
from streamshard.writing.attempt import Attempt
from streamshard.writing.engines import Engine
from streamshard.writing.journal import Journal, Segment, digest, read_checkpoint, save_checkpoint, task_name
from streamshard.writing.segments import Event, Failed, Finished
from streamshard.writing.shards import Written, check

Function = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Batching:
    """How a function that takes batches gets them, and how many ranks share those."""

    size: int
    decode: Mapping[str, Decoder] | None
    device: Any
    world_size: int | None


@dataclass(frozen=True)
class Computation:
    """What all workers share. `source` has the fields that `function` reads. With no function, they only index."""

    source: Source
    function: Function | None
    index: tuple[str, ...]
    replacing: bool
    batching: Batching | None

    @property
    def stored(self) -> StoredDataset:
        """The dataset that gets the new fields."""
        return self.source.view.parts[0]

    def owners(self) -> list[str]:
        """For each shard, the name of its work in the journal: a digest of all that decides it, but the function."""
        dataset = self.source.manifest
        reads = self.source.schema.names if self.function else []
        roots = roots_of(dataset, [*reads, *self.index])
        fields_by_file = field_groups.fields_of(dataset.summary.type, dataset.groups)
        used = [number for number, fields in enumerate(fields_by_file) if roots & set(fields)]
        delivered = [repr(field) for field in self.source.fields if field.name in reads]
        settings = digest(
            __version__, self.function is None, delivered, self.index, dataset.index_fields if self.replacing else ()
        )
        if self.batching:  # Its size may change, as it does after a model has run out of memory.
            settings = digest(settings, self.batching.decode)
        return [
            task_name((settings, bounds_of(dataset, number)[0], one.name, [one.files[group].name for group in used]))
            for number, one in enumerate(dataset.shards)
        ]


def compute(
    setup: Computation,
    owners: Mapping[int, str],
    engine: Engine,
    workers: int | None,
    report: Callable[[int, int], None],
) -> list[Written]:
    """The new file of each shard that `owners` numbers. `report` gets the samples so far, and how many were reused."""
    journal = Journal(setup.stored.store)
    attempt = Attempt(journal, engine, workers)
    shards = list(owners)
    done: dict[int, Written] = {}
    types = summary.Summary()

    def note(number: int, segment: Segment) -> None:
        """Keeps a shard's finished file, once its fields and types agree with those of the others."""
        nonlocal types
        (written,) = segment.written
        types = _merged_types(setup.source.manifest, types, next(iter(done), number), number, written.summary)
        done[number] = written

    def take(event: Event) -> None:
        if isinstance(event, Failed):
            raise event.error
        assert isinstance(event, Finished)
        note(shards[event.task], event.segment)
        report(types.samples, attempt.reused)

    jobs = []
    for task, (number, owner) in enumerate(owners.items()):
        if finished := attempt.add_task(owner):
            note(number, finished[0])
        else:
            saved = _consecutive_checkpoints(journal.checkpoints(owner), bounds_of(setup.source.manifest, number)[0])
            attempt.reused += sum(map(len, saved))
            jobs.append((owner, _ShardWork(task, number, owner, saved)))
    report(types.samples, attempt.reused)
    if jobs:
        attempt.run(_work, setup, iter(jobs), take)
    return [done[number] for number in shards]


class _ShardWork(NamedTuple):
    """One shard's work. `saved` has the ids of its checkpoints, which lie end to end from its first sample."""

    task: int
    shard: int
    owner: str
    saved: Sequence[range]


def _consecutive_checkpoints(checkpoints: Sequence[range], start: int) -> list[range]:
    """The checkpoints that lie end to end from the id `start` on."""
    chain = []
    for ids in checkpoints:
        if ids.start == start:
            chain.append(ids)
            start = ids.stop
    return chain


def _merged_types(
    dataset: Manifest, types: summary.Summary, model: int, number: int, new: summary.Summary
) -> summary.Summary:
    """`types` merged with the summary of shard `number`, whose fields must be those of the shard numbered `model`."""
    first, *_, end = bounds_of(dataset, number)
    if number != model and set(new.schema.names) != set(types.schema.names):
        raise _other_fields(new.schema.names, first, types.schema.names, bounds_of(dataset, model)[0])
    try:
        return summary.merge(types, new)
    except InputError as error:
        raise error.at(f"samples {first} to {end - 1}", None, advice="Return one type for all samples.") from None


def _work(setup: Computation, job: _ShardWork) -> Iterator[Event]:
    """Stores one shard's file, and yields it or the error."""
    try:
        rows = _new_rows(setup, setup.function, job) if setup.function else stored_blocks(setup.stored, job.shard, ())
        segment = store_shard(setup, job.shard, job.owner, rows)
    except Exception as error:
        yield Failed(job.task, 0, 1, error)
    else:
        yield Finished(job.task, 0, segment)


def store_shard(setup: Computation, shard: int, owner: str, rows: Iterable[pa.Array]) -> Segment:
    """Stores a shard's file from its samples' new fields, in arrays of any size, and returns the journal's record."""
    stored = setup.stored
    blocks = in_blocks(rows, np.diff(bounds_of(stored.manifest, shard)).tolist())
    first = next(blocks)
    group = names.new_group(stored.manifest, [field.name for field in first.type], setup.index)
    written = store_file(stored, shard, owner, group, itertools.chain([first], blocks))
    return Segment((written,), summary.Summary(), (), 0, True)


class Returned:
    """The fields that a function has returned so far and their types, with which further values must agree."""

    def __init__(self, setup: Computation) -> None:
        self.fields: dict[str, None] = {}
        self._setup = setup
        self._first = 0
        self._types = summary.Summary()

    def check_fields(self, made: Collection[str], id: int) -> None:
        """Refuses the field names returned for sample `id` if they are taken, or differ from the first sample's."""
        if not self.fields:
            names.to_replace(self._setup.stored.manifest, list(map(str, made)), self._setup.replacing)
            self.fields = dict.fromkeys(made)
            self._first = id
        elif self.fields.keys() != set(made):
            raise _other_fields(made, id, self.fields, self._first)

    def check_rows(self, rows: pa.Array, start: int) -> None:
        """Refuses the values from sample `start` on if their types conflict with earlier ones, or cannot be indexed."""
        dataset = self._setup.stored.manifest
        try:
            self._types = check(rows, self._types, Indexing(), False)
        except InputError as error:
            raise error.at(None, start + (error.row or 0), "sample") from None
        # A field that has been null so far may yet have the nested one that is to be indexed.
        unknown = tuple(f"{field.name}." for field in self._types.type if "null" in str(field.type))
        index = names.new_group(dataset, self.fields, self._setup.index).index
        names.check_index(dataset, self._types.type, [name for name in index if not name.startswith(unknown)])


def _new_rows(setup: Computation, function: Function, job: _ShardWork) -> Iterator[pa.Array]:
    """The new fields of a shard's samples: those that were saved, and then what the function makes of the others."""
    store = setup.stored.store
    returned = Returned(setup)
    start, *_, end = bounds_of(setup.stored.manifest, job.shard)
    for ids in job.saved:
        rows = read_checkpoint(store, job.owner, ids)
        returned.check_fields([field.name for field in rows.type], ids.start)
        returned.check_rows(rows, ids.start)
        yield rows
        start = ids.stop
    if setup.batching:
        raise StorageError(
            f"The saved values of samples {start} to {end - 1} were removed, so nothing was added. Was "
            "`streamshard clean --unfinished` running? Run the add again with resume=True."
        )
    timer = Timer()
    unsaved: list[pa.Array] = []
    for ids, samples in _samples_by_block(setup.source, job.shard, start):
        chunks = []
        made = []
        with seeded(key_of(ids.start)):
            for id, sample in zip(ids, samples, strict=True):
                made.append(_call(function, sample, id))
                returned.check_fields(made[-1], id)
                is_due = timer.due
                if is_due or id == ids[-1]:
                    chunks.append(_as_rows(made, id + 1 - len(made), returned))
                    unsaved.append(chunks[-1])
                    made = []
                if is_due:
                    save_checkpoint(store, job.owner, start, concat(unsaved))
                    start = id + 1
                    unsaved = []
                    timer.restart()
        yield from chunks


def _samples_by_block(source: Source, shard: int, first: int) -> Iterator[tuple[range, list[dict[str, Any]]]]:
    """The ids and the samples of each of a shard's blocks, from the id `first` on."""
    for numbers in blocks_to_read(source.manifest, shard):
        bounds = np.unique(source.manifest.first_samples[numbers[0] : numbers[-1] + 2].clip(first)).tolist()
        if len(bounds) < 2:
            continue
        ids = np.arange(bounds[0], bounds[-1])
        samples = source.take(ids) if source.fields else [{} for _ in ids]
        for start, end in itertools.pairwise(bounds):
            yield range(start, end), samples[start - bounds[0] : end - bounds[0]]


def _as_rows(made: Sequence[Mapping[str, Any]], start: int, returned: Returned) -> pa.Array:
    """What the function returned for the samples from id `start` on, as a checked struct array."""
    try:
        rows = rows_of(as_table(made))
    except InputError as error:
        raise error.at(None, start + (error.row or 0), "sample") from None
    returned.check_rows(rows, start)
    return rows


def _call(function: Function, sample: dict[str, Any], id: int) -> dict[str, Any]:
    """The new fields that the user's function returns for a sample. Any failure is an error that names the sample."""
    try:
        made = function(sample)
    except Unmeasurable as error:
        raise InputError(str(error), line=id, unit="sample") from None
    except Exception as error:
        raise InputError(f"the function raised {error!r}.", line=id, unit="sample") from error
    if not isinstance(made, Mapping):
        reason = (
            f'the function returned {type(made).__name__}. Return a dict of the new fields, such as {{"score": 1}}.'
        )
        raise InputError(reason, line=id, unit="sample")
    return dict(made)


def _other_fields(found: Collection[object], id: int, usual: Collection[object], model: int) -> InputError:
    """The error for a function that returned other fields for sample `id` than for sample `model`."""
    listed = [", ".join(map(str, fields)) or "no field" for fields in (found, usual)]
    reason = f"the function returned {listed[0]}, but for sample {model} it returned {listed[1]}."
    return InputError(
        f"{reason} Return the same fields for every sample, with None for no value.", line=id, unit="sample"
    )
