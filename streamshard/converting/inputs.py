"""Telling what kind of inputs `convert` was given: files, stored datasets or samples from Python."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from streamshard.errors import SettingsError, StorageError
from streamshard.format import manifest
from streamshard.inputs import first_records, python, registry, splitting
from streamshard.inputs.files import File
from streamshard.inputs.files.finding import Output
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.in_place.interface import not_in_place
from streamshard.inputs.interface import Chunk, Item, Read, Slice, map_chunks
from streamshard.inputs.options import FieldChoice, Options
from streamshard.inputs.splitting import Inputs, Task
from streamshard.source import source
from streamshard.source.source import Source
from streamshard.storage.redaction import shown
from streamshard.storage.store import Store
from streamshard.writing.agreement import fuller_record, tokenizer_difference
from streamshard.writing.journal import digest

_PATIENCE = 2  # Seconds. If the storage is down, looking for files reports that, after its own retries.


def read_inputs(
    inputs: Any,
    format: str | None,
    options: Options,
    storage_options: Mapping[str, Any] | None,
    output: Output,
    chosen: FieldChoice | None = None,
) -> tuple[Inputs, list[Source]]:
    """Turns the `inputs` of `convert` into tasks. Returns those, and the stored datasets that they read, if any.

    The first item tells paths from samples. A limit counts the records of the `chosen` fields.
    """
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(inputs, pa.Table | pa.RecordBatch) or type(inputs).__name__ == "DataFrame":
        raise SettingsError("A table's items are its columns. Store its rows with ss.Writer(url).write_table(table).")
    if python.is_map_style(inputs) and not isinstance(inputs, list | tuple):
        return python.of_dataset(inputs, options.limit), [inputs] if isinstance(inputs, Source) else []
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise SettingsError(
            f"convert takes paths, or an iterable or a dataset of samples, not {type(inputs).__name__}."
        )

    items = iter(inputs)
    first = list(itertools.islice(items, 1))
    if not first:
        raise SettingsError("There are no inputs. Name at least one file, folder or glob, or give some samples.")
    if not isinstance(first[0], str | os.PathLike):
        if python.is_map_style(inputs):
            return python.of_dataset(inputs, options.limit), []
        return python.of_iterable(itertools.islice(itertools.chain(first, items), options.limit)), []

    names = [*first, *items]
    all_paths = all(isinstance(name, str | os.PathLike) for name in names)
    paths = list(map(os.fspath, names)) if all_paths and not format else []
    dataset = _first_dataset(paths, storage_options)
    if dataset and not options.in_place:
        datasets = _open_datasets(paths, dataset, storage_options)
        return _tasks_of_datasets(datasets, options.limit), datasets
    # Files that stay in place may share their folder with the dataset that is being written.
    if dataset and not (callable(output) and output(f"{dataset.rstrip('/')}/{manifest.NAME}")):
        raise not_in_place(shown(dataset), "it is a dataset", "Name raw files that share its folder with a glob.")
    of_files = functools.partial(splitting.of_files, names, format, options, storage_options, output)
    if options.limit:
        return first_records.of(of_files, options.limit, replace(options, fields=chosen or options.fields)), []
    return of_files(), []


def _first_dataset(names: Sequence[str], storage_options: Mapping[str, Any] | None) -> str | None:
    """The first of these paths that is a dataset's, or None if they are the paths of raw files."""
    # Each question about a URL is a request, so the first answers for all.
    asked = [*names[:1], *(name for name in names[1:] if not is_remote(name))]
    return next((name for name in asked if _is_dataset(name, storage_options)), None)


def _open_datasets(names: Sequence[str], dataset: str, storage_options: Mapping[str, Any] | None) -> list[Source]:
    """The datasets at these paths, of which `dataset` is known to be one. Refuses a path of anything else."""
    for name in names:
        if name != dataset and not _is_dataset(name, storage_options):
            raise SettingsError(
                f"{shown(dataset)} is a dataset, but {shown(name)} is not. Convert one kind of input, and add the "
                "other with --append."
            )
    return [source.open(name, storage_options=storage_options) for name in names]


def _is_dataset(name: str, storage_options: Mapping[str, Any] | None) -> bool:
    """Whether this path or URL is a folder with a manifest. A glob or a file's name is not looked into."""
    if "://" in name:
        suffix = File(name, name, 0).suffix
        named_as_file = any(suffix in getattr(format, "suffixes", ()) for format in registry.FORMATS.values())
        if named_as_file or re.search(r"[*{]", name):
            return False
    elif not os.path.isdir(os.path.expanduser(name)):
        return False
    try:
        return Store(name, storage_options, _PATIENCE).read(manifest.NAME).startswith(manifest.MAGIC)
    except StorageError:
        return False


def _tasks_of_datasets(datasets: Sequence[Source], limit: int | None) -> Inputs:
    """Tasks that read these stored datasets one after another, up to `limit` samples in all.

    They are cut as an opened dataset's are, but count as files, so that a restart keeps finished work.
    """
    tasks = []
    readers = {}
    for number, dataset in enumerate(datasets):
        samples = python.of_dataset(dataset, limit)
        limit = limit and limit - samples.size
        contents = dataset.manifest
        (reader,) = samples.readers.values()
        name = f"dataset {number + 1}"
        readers[name] = replace(reader, read=functools.partial(_read_in_bytes, reader.read))
        url = dataset.view.parts[0].store.url
        file = File(url, "", contents.stored_bytes, version=digest([one.name for one in contents.files]))
        for _, slice in samples.slices:
            size = file.size * slice.stop // len(dataset) - file.size * slice.start // len(dataset)
            tasks.append(Task(((name, replace(slice, file=file, size=size)),)))
    files = sum(1 + len(dataset.manifest.files) for dataset in datasets)
    return Inputs(tasks, readers, sum(task.size for task in tasks), files)


def _read_in_bytes(read: Read, slice: Slice, options: Options) -> Iterator[Item]:
    """Reads a slice whose size is in bytes, with a reader that counts samples."""
    count = slice.stop - slice.start

    def in_bytes(chunk: Chunk) -> Chunk:
        return replace(chunk, file=slice.file.name, done=slice.size * chunk.done // count)

    return map_chunks(read(replace(slice, size=count), options), in_bytes)


def with_records_of(datasets: Sequence[Source], found: Inputs, stored: Options) -> Inputs:
    """The inputs with these datasets' class names and tokenizer, where those fields are stored unchanged.

    Refuses datasets that disagree on either.
    """
    classes: tuple[str, ...] = ()
    tokenizer = None
    for dataset in datasets:
        kept = {name for name in dataset.schema.names if stored.wants(name) and name not in stored.types}
        url = dataset.view.parts[0].store.url
        own_classes = tuple(dataset.classes) if "label" in kept else ()
        shorter, classes = sorted([classes, own_classes], key=len)
        if classes[: len(shorter)] != shorter:
            raise SettingsError(
                f"{url} numbers its classes otherwise than the inputs before it. Convert its raw files again with "
                "--classes-from, or pass --drop label."
            )
        own = dataset.tokenizer if dataset.tokenizer and kept.intersection(dataset.tokenizer.token_fields) else None
        if dataset is not datasets[0] and (difference := tokenizer_difference(tokenizer, own)):
            raise SettingsError(f"Cannot join {url} to the inputs before it: {difference}")
        tokenizer = fuller_record(tokenizer, own) or own
    return replace(found, classes=classes, tokenizer=tokenizer)
