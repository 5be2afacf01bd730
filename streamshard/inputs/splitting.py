"""The inputs of a conversion, cut into tasks. The cuts depend on the inputs alone, never on the workers."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamshard.errors import SettingsError
from streamshard.format.manifest import Tokenizing
from streamshard.inputs import class_labels, partitions, registry, splits, table_logs
from streamshard.inputs.files import find, for_each, relative
from streamshard.inputs.files.finding import Output, first_subfolders
from streamshard.inputs.in_place.finding import check_format, folder_of
from streamshard.inputs.interface import SLICE_BYTES, FolderFormat, Format, Listing, Read, Slice, spans_of
from streamshard.inputs.options import CHUNK_BYTES, Options
from streamshard.inputs.tokens import partners
from streamshard.storage.input_folders import Location

TASKS = 64  # About this many, so that the workers finish together, and a restart loses little.
FEWEST_LISTED = 64  # Files. Fewer say too little about a folder's format.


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
        return sum((slice.head or slice).size for _, slice in self.slices)


@dataclass(frozen=True)
class Inputs:
    """The tasks of a conversion. `size` counts bytes of files or samples of a Python dataset, and is 0 if unknown."""

    tasks: Iterable[Task]
    readers: Mapping[str, Reader]
    size: int
    files: int = 0
    segment_bytes: int = 2 * SLICE_BYTES  # A task's work is saved after each so many bytes of chunks.
    classes: tuple[str, ...] = ()
    index: tuple[str, ...] = ()
    tokenizer: Tokenizing | None = None  # What made the tokens that the samples already have.
    partial: bool = False  # Whether the inputs may have further files, which were not looked at.
    folder: Location | None = None  # The one that holds all the files, if they are to stay in place.

    @property
    def slices(self) -> Iterator[tuple[str, Slice]]:
        """Those of all the tasks, each with the name of its reader."""
        return (named for task in self.tasks for named in task.slices)


def of_files(
    names: Iterable[Any],
    format: str | None,
    options: Options,
    storage_options: Mapping[str, Any] | None,
    output: Output,
    most: int | None = None,
) -> Inputs:
    """Finds the files that the inputs name, settles their formats, and cuts them into tasks.

    With `most`, it may stop once it has so many files.
    """
    listings, partial = _listings(names, storage_options, output, most)
    if not options.proto:
        listings = partners.gathered(listings, format, most)
    table_logs.check([listing for _, listing in listings])
    folder = folder_of([listing for _, listing in listings]) if options.in_place else None
    partition_of = partitions.of_files([listing for _, listing in listings])
    options = replace(options, format_named=format is not None)
    total = sum(file.size for _, listing in listings for file in listing.values())
    # A power of two, so that mending one file leaves the cuts in the others, and their finished work, as they were.
    task_bytes = 1 << (total // TASKS).bit_length()
    slice_bytes = min(max(task_bytes, 2 * CHUNK_BYTES), SLICE_BYTES)

    slices: list[tuple[str, Slice]] = []
    readers: dict[str, Reader] = {}
    index: dict[str, None] = {}
    files = 0
    for name, listing in listings:
        if most and files >= most:
            partial = True
            break
        first = first_files(listing, most - files) if most else listing
        its_format = registry.named(format) if format else registry.format_of_input(name, listing, options, first)
        if options.in_place:
            check_format(its_format, first, readers)
        if isinstance(its_format, FolderFormat):
            if partial and options.wants("label") and any("/" in path for path in listing):
                listing = _with_settled_labels(name, listing, storage_options, output)
            contents = its_format.split(listing, slice_bytes, options)
        else:
            splits.check_files(name, listing)
            partial |= len(first) < len(listing)
            listing = first
            own = _slices_of(its_format, listing, slice_bytes, options)
            own = [replace(slice, partition=partition_of.get(slice.file.url, ())) for slice in own]
            contents = class_labels.numbered(own, options)
        files += len(listing)
        options = replace(options, classes=contents.classes or options.classes)
        index.update(dict.fromkeys(contents.index))
        slices += [(its_format.name, slice) for slice in contents.slices]
        readers[its_format.name] = Reader(functools.partial(partitions.read, its_format.read), its_format.parsed)
    slices = _agreed(slices, options)

    # Small files share a task, so that they share blocks and shards too.
    least = min(task_bytes, slice_bytes) // 2
    tasks = [Task(tuple(slices[span])) for span in spans_of((slice.size for _, slice in slices), least)]
    size = sum(task.size for task in tasks)
    return Inputs(
        tasks, readers, size, files, 2 * slice_bytes, options.classes, tuple(index), partial=partial, folder=folder
    )


def first_files(listing: Listing, count: int) -> Listing:
    return dict(itertools.islice(listing.items(), count))


def _listings(
    names: Iterable[Any], storage_options: Mapping[str, Any] | None, output: Output, most: int | None
) -> tuple[list[tuple[str, Listing]], bool]:
    """Each name with its files, and whether the search stopped since it had `most` of them."""
    most = most and max(most, FEWEST_LISTED)
    listings = []
    for name in names:
        listings.append(_listed(name, storage_options, output, most))
        if most and (most := most - len(listings[-1][1])) <= 0:
            return listings, True
    return listings, False


def _listed(
    name: Any, storage_options: Mapping[str, Any] | None, output: Output, most: int | None = None
) -> tuple[str, Listing]:
    """One input's name, and its files by their paths below it."""
    if not isinstance(name, str | os.PathLike):
        raise SettingsError(f"The inputs mix paths with {type(name).__name__}. Give either paths or samples.")
    name = os.fspath(name)
    listing = relative(name, find(name, storage_options, output, most))
    if most and len(listing) >= most and registry.may_have_index(listing):
        return _listed(name, storage_options, output)
    return name, listing


def _with_settled_labels(
    name: str, listing: Listing, storage_options: Mapping[str, Any] | None, output: Output
) -> Listing:
    """A folder's first files, and as many more as it takes to label them as a whole conversion would."""
    tops = first_subfolders(partitions.root_of(listing), next(iter(listing.values())))
    if splits.above_classes(listing) and splits.above_classes([*listing, *tops]):
        return listing  # Further files would not make classes of them.

    def lacks_earlier_class(last: str) -> bool:
        """Whether a class with a lower label comes later, as "apple/" does after "apple pie/"."""
        return any(top > last and top[:-1] < last.partition("/")[0] for top in tops)

    # The first class alone may look like a wrapper around classes.
    while splits.above_classes(listing) or lacks_earlier_class(max(listing)):
        most = 4 * len(listing)
        _, listing = _listed(name, storage_options, output, most)
        if len(listing) < most:
            break
    return listing


def _slices_of(format: Format, listing: Listing, slice_bytes: int, options: Options) -> list[Slice]:
    """The slices into which a format cuts each of these files, in order."""
    of_each = for_each(lambda file: format.split(file, slice_bytes, options), listing.values())
    return [slice for slices in of_each for slice in slices]


def _agreed(slices: list[tuple[str, Slice]], options: Options) -> list[tuple[str, Slice]]:
    """The slices, after each format with an `agree` has made those of all its files read alike."""
    for format in map(registry.named, {name for name, _ in slices}):
        if isinstance(format, Format) and format.agree:
            agreed = iter(format.agree([slice for name, slice in slices if name == format.name], options))
            slices = [(name, next(agreed) if name == format.name else slice) for name, slice in slices]
    return slices
