"""`add_fields`: new fields for the samples of a stored dataset, in a field group of their own."""

from __future__ import annotations

import functools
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
from streamshard.errors import InputError, SettingsError, StorageError
from streamshard.format import field_groups, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest, no_dataset, read_manifest
from streamshard.inputs.options import KEYWORDS
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.view import View
from streamshard.storage.store import Store, Url
from streamshard.writing import claims, engines
from streamshard.writing.arguments import field_names, one_name, optional_switch, store_at
from streamshard.writing.attempt import Attempt
from streamshard.writing.groups import with_group
from streamshard.writing.journal import Journal
from streamshard.writing.publish import commit
from streamshard.writing.shards import Written

_READING = {"format", "keep", "drop", *KEYWORDS}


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
    inputs: Url | None = None,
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
        inputs: For a dataset in place, the folder of its input files, as in `ss.open`.
        progress: A function that is called after each shard, with the `samples` so far and their `total`.
        reading: The options with which `ss.convert` reads files, such as `format`, `keep`, `drop` and `type`.

    Returns:
        The names of the new `fields`, their `stored_bytes`, the `samples`, and how many of those were `reused`.

    Example:
        ss.add_fields("data/train", "scores.jsonl", on="id", index=["score"])
        good = ss.open("data/train").where("score", ">", 0.5)
    """
    on = one_name(on, "on")
    asked = field_names(index, "index")
    workers = None if workers is None else whole_number(workers, "workers", least=0)
    resume = optional_switch(resume, "resume")
    _check_arguments(values, on, reads, resume, asked, engine, progress, reading)
    run_jobs = engines.named(engine, workers)
    store = store_at(url, "url", storage_options)
    dataset = read_manifest(store)
    store.find_inputs(dataset.input_folders, inputs)
    stored = StoredDataset(store, dataset)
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
        reads = measuring.fields_with_files(dataset)
        resume = False
    if values is None:
        names.check_index(dataset, pa.struct([]), index)
        if not index:
            return replace(state, samples=dataset.samples)
    if values is None or callable(values):
        computation = Computation(_source_with(stored, reads), values, index)
        owners = computation.owners()
        journal = Journal(store)
        journal.settle(owners, resume if callable(values) else True, "the function")
        written = compute(computation, owners, Attempt(journal, run_jobs, workers), report)
        group = _publish(store, dataset, index, written)
        journal.clear(owners[0], owners, abandoned_too=False)
    else:
        if given.are_files(values):
            reading = reading if on is None else joining.reading_key(dataset, on, reading)
            rows = given.of_files(values, on, workers=workers, storage_options=storage_options, **reading)
        else:
            rows = given.of_memory(values)
        with claims.temporary_owner(store) as owner:
            written = _store_given(stored, rows, on, index, owner, report)
            group = _publish(store, dataset, index, written)
    return replace(state, fields=group.fields, stored_bytes=sum(one.shard.size for one in written))


def _source_with(stored: StoredDataset, reads: str | Sequence[str] | None) -> Source:
    """A source with only the fields that the function reads."""
    source = Source(View(stored=stored))
    if reads is None:
        return source
    fields = field_names(reads, "reads")
    for name in fields:
        names.path_of(name, stored.manifest.summary.type, "read")
    return source.select(*fields)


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
    if values is None and not index:
        raise SettingsError("There is nothing to add. Give values, or a field to index (--index).")
    if on is not None and not at_hand:
        raise SettingsError("on applies only to values or files, whose rows it matches to the samples.")
    if reads is not None and not callable(values):
        raise SettingsError("reads applies only to a function. Leave it out.")
    if resume is not None and not callable(values):
        raise SettingsError("resume applies only to a function. Leave it out.")
    if engine != "local" and at_hand:
        raise SettingsError("Values and files are stored by this process. Leave out engine (--engine).")
    if progress is not None and not callable(progress):
        raise SettingsError(f"progress takes a function, not {progress!r:.80}.")
    for name in reading:
        if name not in _READING:
            raise SettingsError(f"add_fields has no option {name!r}. See streamshard add --help.")
        if not given.are_files(values):
            raise SettingsError(f"{name} applies only to files. Leave it out.")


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


def _publish(store: Store, base: Manifest, index: tuple[str, ...], written: Sequence[Written]) -> FieldGroup:
    """Publishes the field group whose files were made for the shards of `base`. Other adds may have come between."""
    about = functools.reduce(summary.merge, (one.summary for one in written))
    group = FieldGroup(tuple(about.schema.names), index, added=True)
    files = [one.shard for one in written]

    def change(current: Manifest | None, is_retry: bool) -> Manifest | None:
        if current is None:
            raise no_dataset(store)
        if group in current.groups:
            published = _file_names(current, current.groups.index(group) + 1)
            if published[: len(files)] == [file.name for file in files]:
                return None  # An earlier try went through.
        if any(_file_names(current, number) != _file_names(base, number) for number in range(len(base.groups) + 1)):
            raise StorageError(
                f"Another writer appended to the dataset at {store.url} or replaced it during this add, so nothing was "
                "added. Run the add again, for the samples that are there now."
            )
        if group.fields:
            names.check_new(current, group.fields)
        names.check_beside(current, about)
        names.check_index(current, about.type, index)
        if twice := set(index) & set(current.index_fields):
            raise StorageError(
                f'Another writer has just indexed "{min(twice)}", so nothing was added. Run the add again.'
            )
        return with_group(current, group, [(one.shard, one.summary) for one in written])

    commit(store, files, change)
    return group


def _file_names(dataset: Manifest, number: int) -> list[str]:
    """The name of each shard's file with this number: 0 for its own, and then one for each field group."""
    return [one.files[number].name for one in dataset.shards if number < len(one.files)]
