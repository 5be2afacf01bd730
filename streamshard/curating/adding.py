"""`add_fields`: new fields for the samples of a stored dataset, in a field group of their own."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.arguments import whole_number
from streamshard.curating import given, joining, measuring, names
from streamshard.curating.computing import Computation, compute
from streamshard.curating.given import Given
from streamshard.curating.group_files import bounds_of, store_file
from streamshard.curating.publishing import publish
from streamshard.errors import InputError, SettingsError
from streamshard.format import field_groups, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import read_manifest
from streamshard.inputs.options import read_options
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.view import View
from streamshard.storage.store import Url
from streamshard.writing import claims, engines
from streamshard.writing.arguments import field_names, one_name, optional_switch, store_at
from streamshard.writing.journal import Journal
from streamshard.writing.shards import Written

_READING = {"format", "keep", "drop", *inspect.signature(read_options).parameters}


@dataclass(frozen=True)
class Addition:
    """How far an add has come: `samples` of the `total`, of which an earlier attempt had finished `reused`.

    At the end it has the new `fields`, and the `stored_bytes` of their files.
    """

    samples: int
    total: int
    reused: int = 0
    fields: tuple[str, ...] = ()
    stored_bytes: int = 0


def add_fields(
    url: Url,
    values: Any = None,
    *,
    on: str | None = None,
    reads: str | Sequence[str] | None = None,
    index: str | Sequence[str] = (),
    resume: bool | None = None,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[Addition], None] | None = None,
    **reading: Any,
) -> Addition:
    """Adds fields to every sample of a stored dataset, without rewriting it. Its cursors stay valid.

    Args:
        url: The dataset.
        values: A dict of columns, a table, the paths of files, or a function from a sample to a dict of new fields.
            Leave it out to only index stored fields.
        on: The key by which rows are matched to samples. By default they count by position.
        reads: The fields that the function gets. By default all.
        index: New or stored fields for views to use.
        resume: True keeps what an earlier attempt with a function finished, and False does it again. By default such
            work is refused, since the function may have changed.
        workers: How many processes run the function. By default one for each core; with 0 it runs in this one.
        engine: Where the workers run: "local" or "ray".
        storage_options: Options for the file system, such as {"endpoint_url": ...}.
        progress: A function that is called after each shard, with the `samples` so far and their `total`.
        reading: The options with which `ss.convert` reads files, such as `format`, `keep`, `drop` and `type`.

    Returns:
        The names of the new `fields`, their `stored_bytes`, the `samples`, and how many of those were `reused`.

    Example:
        ss.add_fields("data/train", "scores.jsonl", on="id", index=["score"])
        good = ss.open("data/train").where("score", ">", 0.5)
    """
    on, asked = one_name(on, "on"), field_names(index, "index")
    workers = None if workers is None else whole_number(workers, "workers", least=0)
    resume = optional_switch(resume, "resume")
    _check_arguments(values, on, reads, resume, asked, engine, progress, reading)
    run_jobs, store = engines.named(engine, workers), store_at(url, "url", storage_options)
    stored = StoredDataset(store, dataset := read_manifest(store))
    if not dataset.samples:
        raise SettingsError(f"The dataset at {store.url} has no samples to add fields to.")
    index = tuple(name for name in dict.fromkeys(asked) if name not in dataset.index_fields)
    state = Addition(0, dataset.samples)

    def report(samples: int, reused: int = 0) -> None:
        nonlocal state
        state = replace(state, samples=samples, reused=reused)
        if progress:
            progress(state)

    if values is None and (unstored := measuring.unstored_fields(dataset, index)):
        values = functools.partial(measuring.measure, unstored)
        reads, resume = measuring.fields_with_files(dataset), False
    if values is None:
        names.check_index(dataset, pa.struct([]), index)
        if not index:
            return replace(state, samples=dataset.samples)
    if values is None or callable(values):
        source = Source(View(stored=stored))
        if reads is not None:
            for name in (reads := field_names(reads, "reads")):
                names.path_of(name, dataset.summary.type, "read")
            source = source.select(*reads)
        setup, journal = Computation(source, values, index), Journal(store)
        owners = setup.owners()
        journal.settle(owners, resume if callable(values) else True, "the function")
        written = compute(setup, owners, journal, run_jobs, workers, report)
        group = publish(store, dataset, index, written)
        journal.clear(owners[0], owners, abandoned_too=False)
    else:
        if given.are_files(values):
            reading = reading if on is None else joining.reading_key(dataset, on, reading)
            rows = given.of_files(values, on, workers=workers, storage_options=storage_options, **reading)
        else:
            rows = given.of_memory(values)
        owner = claims.new_owner()
        try:
            written = _store_given(stored, rows, on, index, owner, report)
            group = publish(store, dataset, index, written)
        finally:
            claims.release(store, {owner})
    return replace(state, fields=group.fields, stored_bytes=sum(one.shard.size for one in written))


def _check_arguments(
    values: object,
    on: str | None,
    reads: object,
    resume: bool | None,
    index: Sequence[str],
    engine: str,
    progress: object,
    reading: Mapping[str, Any],
) -> None:
    at_hand = values is not None and not callable(values)
    for wrong, message in (
        (values is None and not index, "There is nothing to add. Give values, or a field to index (--index)."),
        (on is not None and not at_hand, "on applies only to values or files, whose rows it matches to the samples."),
        (reads is not None and not callable(values), "reads applies only to a function. Leave it out."),
        (resume is not None and not callable(values), "resume applies only to a function. Leave it out."),
        (engine != "local" and at_hand, "Values and files are stored by this process. Leave out engine (--engine)."),
        (progress is not None and not callable(progress), f"progress takes a function, not {progress!r:.80}."),
        *(
            (name not in _READING, f"add_fields has no option {name!r}. See streamshard add --help.")
            for name in reading
        ),
        *((not given.are_files(values), f"{name} applies only to files. Leave it out.") for name in reading),
    ):
        if wrong:
            raise SettingsError(message)


def _store_given(
    stored: StoredDataset,
    rows: Given,
    on: str | None,
    index: tuple[str, ...],
    owner: str,
    report: Callable[[int], None],
) -> list[Written]:
    """Stores each shard's file, after all checks have passed."""
    dataset = stored.manifest
    key = joining.key_fields(rows, on) if on is not None else ()
    kind = pa.struct([field for field in rows.type if field.name not in key])
    group = FieldGroup(tuple(field.name for field in kind), index, added=True)
    names.check_new(dataset, group.fields)
    names.check_index(dataset, kind, index)
    about = functools.reduce(summary.merge, map(summary.summarize, rows.chunks), summary.Summary())
    names.check_beside(dataset, field_groups.summary_of(about, group.fields))
    matched: NDArray[Any] | None = None
    if on is not None:
        matched = joining.matching_rows(stored, rows, on)
    elif len(rows) != dataset.samples:
        raise InputError(
            f"There are {len(rows):,} values for each field, but the dataset has {dataset.samples:,} samples. Give one "
            "for each sample in stored order, or match them by a key with on= (--on)."
        )
    written = []
    for shard in range(len(dataset.shards)):
        bounds = bounds_of(dataset, shard)
        wanted = (np.arange(*ends) if matched is None else matched[slice(*ends)] for ends in itertools.pairwise(bounds))
        blocks = (field_groups.rows_of(rows.take(some), group.fields) for some in wanted)
        written.append(store_file(stored, shard, owner, group, blocks, rows.exact))
        report(bounds[-1])
    return written
