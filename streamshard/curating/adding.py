"""`add_fields`: new fields for the samples of a stored dataset, in a field group of their own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.arguments import switch, whole_number
from streamshard.converting.arguments import ConvertArguments
from streamshard.curating import given, joining, measuring, names
from streamshard.curating.computing import Batching, Computation, compute
from streamshard.curating.dropping import removal_of
from streamshard.curating.given import Given
from streamshard.curating.group_files import bounds_of, check_unchanged, file_names, store_file
from streamshard.curating.joining import Join
from streamshard.decode.decoder import Decoder
from streamshard.errors import InputError, SettingsError, StorageError
from streamshard.format import field_groups, summary
from streamshard.format.manifest import Manifest, no_dataset, read_manifest
from streamshard.inputs.options import KEYWORDS
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.view import View
from streamshard.storage.store import Url
from streamshard.writing import claims, engines
from streamshard.writing.arguments import field_names, optional_switch, store_at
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
    on: str | Sequence[str] | None = None,
    missing: str = "error",
    replace: bool = False,
    reads: str | Sequence[str] | None = None,
    index: str | Sequence[str] = (),
    batch_size: int | None = None,
    decode: Mapping[str, Decoder] | None = None,
    device: Any = None,
    world_size: int | None = None,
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
        on: The key by which rows are matched to samples, or its name in the dataset and then in the values. "_id"
            is a sample's position, as `with_ids=True` gives it, and passes over filler. By default the rows must be
            in stored order.
        missing: With "null", a sample without a row gets nulls, and a row without a sample is passed over.
        replace: Whether the values may take the place of added fields. Those that were indexed stay so.
        reads: The fields that the function gets. By default all.
        index: New or stored fields for views to use.
        batch_size: With it, the function gets a Loader's batches with their `_id`, and returns a dict of columns.
            It runs in this process. Under torchrun the ranks share the batches, and all return once that is published.
        decode: For such batches, a decoder for each field of encoded files, as in a Dataset.
        device: Where such batches arrive, such as "cuda".
        world_size: With 1, this rank takes all such batches, and waits for no other.
        resume: True keeps what an earlier attempt with a function finished, and False does it again. By default such
            work is refused, since the function may have changed.
        workers: How many processes run the function. By default one for each core; with 0 it runs in this one.
        engine: Where the workers run: "local" or "ray".
        storage_options: Options for the file system, such as {"endpoint_url": ...}.
        inputs: For a dataset in place, the folder of its input files, as in `ss.open`.
        progress: A function that is called now and then, with the `samples` so far and their `total`.
        reading: The options with which `ss.convert` reads files, such as `format`, `keep`, `drop` and `type`.

    Returns:
        The names of the new `fields`, their `stored_bytes`, the `samples`, and how many of those were `reused`.

    Example:
        ss.add_fields("data/train", "scores.jsonl", on="id", index=["score"])
        good = ss.open("data/train").where("score", ">", 0.5)
        ss.add_fields("data/train", lambda batch: {"score": model(batch["tokens"])}, batch_size=64, replace=True)
    """
    join = joining.join_of(on, missing)
    replacing = switch(replace, "replace")
    asked = field_names(index, "index")
    workers = None if workers is None else whole_number(workers, "workers", least=0)
    resume = optional_switch(resume, "resume")
    _check_arguments(values, on, reads, resume, asked, engine, progress, reading)
    if replacing and values is None:
        raise SettingsError("replace needs new values. Give some, or leave it out.")
    batching = _batching(values, batch_size, decode, device, world_size, in_workers=bool(workers) or engine != "local")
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
        state = dataclasses.replace(state, samples=samples, reused=reused)
        if progress:
            progress(state)

    if values is None and (unstored := measuring.unstored_fields(dataset, index)):
        values = functools.partial(measuring.measure, unstored)
        reads = measuring.fields_with_files(dataset)
        resume = False
    if values is None:
        names.check_index(dataset, pa.struct([]), index)
        if not index:
            return dataclasses.replace(state, samples=dataset.samples)
    publish = functools.partial(_publish, stored, index, replacing)
    if values is None or callable(values):
        computation = Computation(_source_with(stored, reads), values, index, replacing, batching)
        owners = computation.owners()

        def finish(written: list[Written]) -> tuple[Sequence[str], int]:
            published = publish(written)
            Journal(store).clear(owners[0], owners, abandoned_too=False)
            return published

        if batching:
            from streamshard.curating.batches import compute_in_batches  # It loads torch.

            fields, size = compute_in_batches(computation, resume, report, finish)
        else:
            Journal(store).settle(owners, resume if callable(values) else True, "the function")
            fields, size = finish(compute(computation, dict(enumerate(owners)), run_jobs, workers, report))
    else:
        key = join.given if join else None
        if given.are_files(values):
            arguments = ConvertArguments.from_keywords(
                inputs=values, url=url, workers=workers, storage_options=storage_options, **reading
            )
            arguments = joining.with_key(arguments, dataset, join) if join else arguments
            marks = joining.marks_to_read(dataset, join)
            rows = given.of_files(arguments, key, marks)
        else:
            rows = given.of_memory(values, key)
        with claims.temporary_owner(store) as owner:
            fields, size = publish(_store_given(stored, rows, join, index, replacing, owner, report))
    return dataclasses.replace(state, fields=tuple(fields), stored_bytes=size)


def _batching(
    values: object,
    size: int | None,
    decode: Mapping[str, Decoder] | None,
    device: object,
    world_size: int | None,
    in_workers: bool,
) -> Batching | None:
    """How the function gets its batches, or None if it takes single samples. Refuses arguments that do not fit."""
    if size is None:
        for name, value in {"decode": decode, "device": device, "world_size": world_size}.items():
            if value is not None:
                raise SettingsError(f"{name} applies only to a function that takes batches. Give batch_size too.")
        return None
    if not callable(values):
        raise SettingsError("batch_size applies only to a function. Leave it out.")
    if in_workers:
        raise SettingsError(
            "A function that takes batches runs in this process. Leave out workers and engine, and use torchrun to "
            "share the work."
        )
    return Batching(whole_number(size, "batch_size"), decode, device, world_size)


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
    on: object,
    reads: object,
    resume: bool | None,
    index: Sequence[str],
    engine: str,
    progress: object,
    reading_keywords: Iterable[str],
) -> None:
    """Refuses arguments of `add_fields` that do not apply to this kind of `values`."""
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
    for name in reading_keywords:
        if name not in _READING:
            raise SettingsError(f"add_fields has no option {name!r}. See streamshard add --help.")
        if not given.are_files(values):
            raise SettingsError(f"{name} applies only to files. Leave it out.")


def _store_given(
    stored: StoredDataset,
    rows: Given,
    join: Join | None,
    index: tuple[str, ...],
    replacing: bool,
    owner: str,
    report: Callable[[int], None],
) -> list[Written]:
    """Checks the given rows, matches them to the samples, and stores each shard's file of new fields."""
    dataset = stored.manifest
    key = joining.key_fields(dataset, rows, join)
    kind = pa.struct([field for field in rows.type if field.name not in key])
    group = names.new_group(dataset, [field.name for field in kind], index)
    names.to_replace(dataset, group.fields, replacing)
    names.check_index(dataset, kind, group.index)
    about = functools.reduce(summary.merge, map(summary.summarize, rows.chunks), summary.Summary())
    names.check_beside(dataset, field_groups.summary_of(about, group.fields))
    matched: NDArray[Any] | None = None
    if join:
        matched = joining.matching_rows(stored, rows, join)
        rows = rows.with_null_row()
    elif len(rows) != dataset.samples:
        raise InputError(
            f"There are {len(rows):,} values for each field, but the dataset has {dataset.samples:,} samples. Give one "
            "for each sample in stored order, or match them by a key with on= (--on)."
        )
    written = []
    for shard in range(len(dataset.shards)):
        bounds = bounds_of(dataset, shard)
        wanted = (np.arange(*ends) if matched is None else matched[slice(*ends)] for ends in itertools.pairwise(bounds))
        blocks = (field_groups.with_only(rows.take(some), group.fields) for some in wanted)
        written.append(store_file(stored, shard, owner, group, blocks, rows.exact))
        report(bounds[-1])
    return written


def _publish(
    stored: StoredDataset, index: tuple[str, ...], replacing: bool, written: Sequence[Written]
) -> tuple[Sequence[str], int]:
    """Publishes the field group with these files, and returns its fields and bytes. Other adds may come between."""
    store = stored.store
    base = stored.manifest
    about = functools.reduce(summary.merge, (one.summary for one in written))
    group = names.new_group(base, about.schema.names, index)
    replaced = names.to_replace(base, group.fields, replacing) if group.fields else []
    files = [one.shard for one in written]

    def change(current: Manifest | None, is_retry: bool) -> Manifest | None:
        """The current manifest with the new field group, or None if an earlier try has published it."""
        if current is None:
            raise no_dataset(store)
        if group in current.groups:
            published = file_names(current, current.groups.index(group) + 1)
            if published[: len(files)] == [file.name for file in files]:
                return None  # An earlier try went through.
        check_unchanged(store, base, current, "add", "added")
        rest = removal.applied_to(current)
        if group.fields:
            names.check_new(rest, group.fields)
        names.check_beside(rest, about)
        names.check_index(rest, about.type, group.index)
        if twice := set(group.index) & set(rest.index_fields):
            raise StorageError(
                f'Another writer has just indexed "{min(twice)}", so nothing was added. Run the add again.'
            )
        result = with_group(rest, group, [(one.shard, one.summary) for one in written])
        # A script that stores the same values again at each start must not spoil its own cursor.
        new = StoredDataset(store, result)
        changed = (
            name for name in names.index_on(base, replaced) if new.column_digest(name) != stored.column_digest(name)
        )
        return dataclasses.replace(result, replaced=(*result.replaced, *changed))

    with claims.temporary_owner(store) as owner:
        removal = removal_of(stored, replaced, owner)
        commit(store, [*files, *removal.files], change)
    return group.fields, sum(file.size for file in files)
