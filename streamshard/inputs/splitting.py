"""The inputs of a conversion, cut into tasks. The cuts depend on the inputs alone, never on the workers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamshard.errors import InputError, SettingsError
from streamshard.format.manifest import Tokenizing
from streamshard.inputs import class_labels, partitions, registry, splits, table_logs
from streamshard.inputs.files import find, relative
from streamshard.inputs.interface import SLICE_BYTES, FolderFormat, Format, Listing, Read, Slice, spans_of
from streamshard.inputs.options import CHUNK_BYTES, Options
from streamshard.inputs.tokens import partners

TASKS = 64  # About this many, so that the workers finish together, and a restart loses little.


@dataclass(frozen=True)
class Reader:
    read: Read
    parsed: bool


@dataclass(frozen=True)
class Task:
    """Consecutive slices, each with the name of its reader."""

    slices: tuple[tuple[str, Slice], ...]

    @property
    def size(self) -> int:
        return sum(slice.size for _, slice in self.slices)


@dataclass(frozen=True)
class Inputs:
    """The tasks of a conversion. `size` counts bytes of files or samples of a Python dataset, and is 0 if unknown."""

    tasks: Iterable[Task]
    readers: Mapping[str, Reader]
    size: int
    files: int = 0
    slice_bytes: int = SLICE_BYTES
    classes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()
    tokenizer: Tokenizing | None = None  # What made the tokens that the samples already have.


def of_files(
    names: Iterable[Any], format: str | None, options: Options, storage_options: Mapping[str, Any] | None, output: str
) -> Inputs:
    """Finds the files that the inputs name, settles their formats, and cuts them into tasks."""
    listings = [_listed(name, storage_options, output) for name in names]
    if not options.proto:
        listings = partners.gathered(listings, format)
    table_logs.check([listing for _, listing in listings])
    partition_of = partitions.of_files([listing for _, listing in listings])
    options = replace(options, format_named=format is not None)
    total = sum(file.size for _, listing in listings for file in listing.values())
    # A power of two, so that mending one file leaves the cuts in the others, and their finished work, as they were.
    task_bytes = 1 << (total // TASKS).bit_length()
    slice_bytes = min(max(task_bytes, 2 * CHUNK_BYTES), SLICE_BYTES)

    slices: list[tuple[str, Slice]] = []
    readers = {}
    index: dict[str, None] = {}
    for name, listing in listings:
        its_format = registry.named(format) if format else _format_of(name, listing, options)
        if isinstance(its_format, FolderFormat):
            contents = its_format.split(listing, slice_bytes, options)
        else:
            splits.check_files(name, listing)
            own = [slice for file in listing.values() for slice in its_format.split(file, slice_bytes, options)]
            own = [replace(slice, partition=partition_of.get(slice.file.url, ())) for slice in own]
            contents = class_labels.numbered(own, options)
        options = replace(options, classes=contents.classes or options.classes)
        index.update(dict.fromkeys(contents.index))
        slices += [(its_format.name, slice) for slice in contents.slices]
        readers[its_format.name] = Reader(functools.partial(partitions.read, its_format.read), its_format.parsed)
    slices = _agreed(slices, options)

    # Small files share a task, so that they share blocks and shards too.
    least = min(task_bytes, slice_bytes) // 2
    tasks = [Task(tuple(slices[span])) for span in spans_of((slice.size for _, slice in slices), least)]
    files = sum(len(listing) for _, listing in listings)
    return Inputs(tasks, readers, sum(task.size for task in tasks), files, slice_bytes, options.classes, tuple(index))


def _listed(name: Any, storage_options: Mapping[str, Any] | None, output: str) -> tuple[str, Listing]:
    if not isinstance(name, str | os.PathLike):
        raise SettingsError(f"The inputs mix paths with {type(name).__name__}. Give either paths or samples.")
    name = os.fspath(name)
    return name, relative(name, find(name, storage_options, output))


def _format_of(name: str, listing: Listing, options: Options) -> Format | FolderFormat:
    """The format that all the files share. A mix is refused, so that notes beside the data do not become samples."""
    files = list(listing.values())
    if options.proto:
        return registry.format_with_schema(files, options)
    if of_folder := registry.folder_format_of(listing):
        return of_folder
    formats = [registry.format_of(file) for file in files]
    examples = {format.name: file.name for file, format in zip(files, formats, strict=True)}
    if len(examples) > 1:
        kinds = ", ".join(f"{example} is {kind}" for kind, example in examples.items())
        reason = f"it has files of several formats ({kinds}). Give each kind to convert a glob of its own."
        raise InputError(reason, file=name)
    return formats[0]


def _agreed(slices: list[tuple[str, Slice]], options: Options) -> list[tuple[str, Slice]]:
    for format in map(registry.named, {name for name, _ in slices}):
        if isinstance(format, Format) and format.agree:
            agreed = iter(format.agree([slice for name, slice in slices if name == format.name], options))
            slices = [(name, next(agreed) if name == format.name else slice) for name, slice in slices]
    return slices
