"""Computing new fields in workers, a shard at a time, and going on from the shards that an earlier attempt finished."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard import __version__
from streamshard.curating import names
from streamshard.curating.given import as_table
from streamshard.curating.group_files import blocks_to_read, bounds_of, roots_of, store_file, stored_blocks
from streamshard.curating.measuring import Unmeasurable
from streamshard.errors import InputError
from streamshard.format import field_groups, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import Indexing
from streamshard.format.manifest import Manifest
from streamshard.format.nested import rows_of
from streamshard.order.hashing import key_of
from streamshard.seeding import seeded
from streamshard.source.source import Source
from streamshard.writing.attempt import Attempt
from streamshard.writing.journal import Segment, digest, task_name
from streamshard.writing.segments import Event, Failed, Finished
from streamshard.writing.shards import Written, check

Function = Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Computation:
    """What all workers share. `source` has the fields that `function` reads. With no function, they only index."""

    source: Source
    function: Function | None
    index: tuple[str, ...]

    def owners(self) -> list[str]:
        """For each shard, the name of its work in the journal: a digest of all that decides it, but the function."""
        dataset = self.source.manifest
        reads = self.source.schema.names if self.function else []
        roots = roots_of(dataset, [*reads, *self.index])
        fields_by_file = field_groups.fields_of(dataset.summary.type, dataset.groups)
        used = [number for number, fields in enumerate(fields_by_file) if roots & set(fields)]
        delivered = [repr(field) for field in self.source.fields if field.name in reads]
        settings = digest(__version__, self.function is None, delivered, self.index)
        return [
            task_name((settings, bounds_of(dataset, number)[0], one.name, [one.files[group].name for group in used]))
            for number, one in enumerate(dataset.shards)
        ]


def compute(
    setup: Computation, owners: list[str], attempt: Attempt, report: Callable[[int, int], None]
) -> list[Written]:
    """The new field group's file for each shard. `report` gets the samples so far, and how many of them were reused."""
    done: dict[int, Written] = {}
    types = summary.Summary()

    def note(number: int, segment: Segment) -> None:
        nonlocal types
        (written,) = segment.written
        types = _agreed(setup.source.manifest, types, next(iter(done), number), number, written.summary)
        done[number] = written

    def take(event: Event) -> None:
        if isinstance(event, Failed):
            raise event.error
        assert isinstance(event, Finished)
        note(event.task, event.segment)
        report(types.samples, attempt.reused)

    jobs = []
    for number, owner in enumerate(owners):
        if finished := attempt.add_task(owner):
            note(number, finished[0])
        else:
            jobs.append((owner, (number, owner)))
    report(types.samples, attempt.reused)
    if jobs:
        attempt.run(_work, setup, iter(jobs), take)
    return [done[number] for number in range(len(owners))]


def _agreed(
    dataset: Manifest, types: summary.Summary, model: int, number: int, new: summary.Summary
) -> summary.Summary:
    """Adds the summary of shard `number` to `types`. Its fields must be those of the shard numbered `model`."""
    first, *_, end = bounds_of(dataset, number)
    if number != model and set(new.schema.names) != set(types.schema.names):
        raise _other_fields(new.schema.names, first, types.schema.names, bounds_of(dataset, model)[0])
    try:
        return summary.merge(types, new)
    except InputError as error:
        raise error.at(f"samples {first} to {end - 1}", None, advice="Return one type for all samples.") from None


def _work(setup: Computation, job: tuple[int, str]) -> Iterator[Event]:
    """Stores one shard's file, and yields it or the error."""
    number, owner = job
    stored = setup.source.view.parts[0]
    try:
        blocks = _new_blocks(setup, setup.function, number) if setup.function else stored_blocks(stored, number, ())
        first = next(blocks)
        group = FieldGroup(tuple(field.name for field in first.type), setup.index, added=True)
        written = store_file(stored, number, owner, group, itertools.chain([first], blocks))
    except Exception as error:
        yield Failed(number, 0, 1, error)
    else:
        yield Finished(number, 0, Segment((written,), summary.Summary(), (), 0, True))


def _new_blocks(setup: Computation, function: Function, shard: int) -> Iterator[pa.Array]:
    """What the function makes of each of a shard's blocks."""
    dataset = setup.source.manifest
    first = bounds_of(dataset, shard)[0]
    types = summary.Summary()
    fields: dict[str, None] = {}
    for numbers in blocks_to_read(dataset, shard):
        bounds = dataset.first_samples[numbers[0] : numbers[-1] + 2].tolist()
        ids = np.arange(bounds[0], bounds[-1])
        samples = iter(setup.source.take(ids) if setup.source.fields else [{} for _ in ids])
        for start, end in itertools.pairwise(bounds):
            made = []
            with seeded(key_of(start)):
                for id in range(start, end):
                    made.append(_call(function, next(samples), id))
                    if id == first:
                        fields = dict.fromkeys(made[0])
                        names.check_new(dataset, list(map(str, fields)))
                    elif made[-1].keys() != fields.keys():
                        raise _other_fields(made[-1], id, fields, first)
            try:
                rows = rows_of(as_table(made))
                types = check(rows, types, Indexing(), False)
            except InputError as error:
                raise error.at(None, start + (error.row or 0), "sample") from None
            # A field that has been null so far may yet have the nested one that is to be indexed.
            unknown = tuple(f"{field.name}." for field in types.type if "null" in str(field.type))
            names.check_index(dataset, types.type, [name for name in setup.index if not name.startswith(unknown)])
            yield rows


def _call(function: Function, sample: dict[str, Any], id: int) -> dict[str, Any]:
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
    listed = [", ".join(map(str, fields)) or "no field" for fields in (found, usual)]
    reason = f"the function returned {listed[0]}, but for sample {model} it returned {listed[1]}."
    return InputError(
        f"{reason} Return the same fields for every sample, with None for no value.", line=id, unit="sample"
    )
