"""WebDataset: in a tar, neighbouring files that share a name up to its first dot are the fields of one sample."""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs import byte_ranges, tar, tar_names
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, OpenFile, for_each, opened
from streamshard.inputs.files.remote_file import read_ahead
from streamshard.inputs.in_place import contents
from streamshard.inputs.in_place.contents import FileValue
from streamshard.inputs.in_place.interface import Placed
from streamshard.inputs.interface import BadRow, Chunk, Format, Item, Slice, is_worth_searching
from streamshard.inputs.options import CHUNK_BYTES, Options
from streamshard.inputs.tar import BLOCK, Member, Tar

KEY = "__key__"
MAX_FIELDS = 1000
_SEARCH_BYTES = 16 << 20
_PROBED_MEMBERS = 8
_LEAST_CHUNKS_IN_PLACE = 8  # In a slice. Fewer are scanned in less time than it takes to start and store a task.
_SURVEYED_TARS, _SURVEYED_BYTES = 16, 32 << 20
_HEADER_COST = 4096  # Of a member whose content is passed over on a disk.
_GROWTH = 32  # A column grows in few steps, since each copies it.
_METADATA = re.compile(rb"__[^/]*__($|/)|(\./)?__MACOSX/")


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """Cuts a large tar between samples, at headers found by a search. Reading up to a cut proves it right."""
    cuts = [0]
    if options.in_place:
        slice_bytes = max(slice_bytes, _LEAST_CHUNKS_IN_PLACE * options.chunk_bytes)
    if not options.limit and is_worth_searching(file, slice_bytes):
        # Damage is reported when it is read, so that the first error in the input is the one that is shown.
        with opened(file) as stream, contextlib.suppress(InputError):
            if not stream.compression and not _holds_tars(Tar(file, stream)):
                while cut := _cut_after(file, stream, cuts[-1] + slice_bytes, slice_bytes):
                    cuts.append(cut)
    return [Slice(file, start, stop, stop - start) for start, stop in itertools.pairwise([*cuts, file.size])]


def _holds_tars(archive: Tar) -> bool:
    first = itertools.islice(archive.members(), _PROBED_MEMBERS)
    return any(member.size >= BLOCK and tar.is_header(archive.read(BLOCK)) for member in first)


def _cut_after(file: File, stream: OpenFile, offset: int, step: int) -> int | None:
    """Where a sample starts after `offset`. A place near an end marker may be in an inner tar, and is passed over."""
    for near in range(offset, file.size, step):
        archive = Tar(file, stream, near - near % BLOCK)
        members = archive.members_near(min(step, _SEARCH_BYTES))
        cut = None
        previous = None
        for count, member in enumerate(itertools.islice(members, 2 * MAX_FIELDS - 1)):
            if archive.end_markers:
                break
            if named := _key_and_field(member):
                if cut is None and previous not in (None, named[0]):
                    cut = member.start
                previous = named[0]
            if cut and count >= _PROBED_MEMBERS:
                return cut
    return None


def survey(slices: Sequence[Slice], options: Options) -> list[Slice]:
    """Refuses names that group badly, unless the user has asked for this format. It looks at some of them."""
    if options.format_named:
        return list(slices)
    files = list({slice.file.url: slice.file for slice in slices}.values())
    files = files[:: -(-len(files) // _SURVEYED_TARS)]
    budget = _SURVEYED_BYTES // (_SURVEYED_TARS if options.limit else len(files)) // 2
    names = for_each(lambda file: _some_names(file, budget), files)
    tar_names.check({file.name: own for file, own in zip(files, names, strict=True)})
    return list(slices)


def _some_names(file: File, budget: int) -> list[tuple[bytes, bytes]]:
    """Keys and fields from the start of a tar and, if it can be entered there, from the end. Damage waits for later."""
    names: list[tuple[bytes, bytes] | None] = []
    with contextlib.suppress(InputError), opened(file, range(budget)) as stream:
        on_disk = not stream.compression and "://" not in file.url
        buffer_bytes = _HEADER_COST if on_disk else tar.BUFFER_BYTES
        archive = Tar(file, stream, 0, buffer_bytes)
        for count, member in enumerate(archive.members()):
            names.append(_key_and_field(member))
            if (count * _HEADER_COST if on_disk else archive.position + member.size) > budget:
                break
        if not stream.compression and (near := max(archive.position, file.size - budget)) < file.size:
            near -= near % BLOCK
            read_ahead(stream.raw, near, file.size)
            archive = Tar(file, stream, near, buffer_bytes)
            names += map(_key_and_field, archive.members_near(min(budget, file.size - near)))
    return list(filter(None, names))


@dataclass
class _Sample:
    key: bytes
    start: int
    files: dict[str, Any] = field(default_factory=dict)  # None for those that are not wanted
    starts: dict[str, int] = field(default_factory=dict)  # of the content of those that are read as bytes
    size: int = 0
    fault: tuple[str, str | None] | None = None  # a reason and a field


class _FieldBytes:
    """One field's files in a chunk, end to end. They are read straight into the `data` of the field's Arrow array."""

    def __init__(self) -> None:
        self._view = memoryview(bytearray())
        self._used = 0

    @property
    def data(self) -> memoryview:
        return self._view[: self._used]

    def room(self, size: int) -> memoryview:
        """The place for the next file's content."""
        start = self._used
        self._used += size
        if self._used > len(self._view):
            capacity = self._used + min(_GROWTH * self._used, 2 * CHUNK_BYTES)
            larger = memoryview(pa.allocate_buffer(capacity)).cast("B")
            larger[:start] = self._view[:start]
            self._view = larger
        return self._view[start : self._used]


def read(slice: Slice, options: Options) -> Iterator[Item]:
    wants_all = options.fields.keep is None and not options.fields.drop
    reads_all = not options.limit and (wants_all or options.in_place)
    ahead = range(slice.start, slice.stop + tar.BUFFER_BYTES) if reads_all else range(0)
    with opened(slice.file, ahead) as stream:
        archive = Tar(slice.file, stream, slice.start)
        samples: list[_Sample] = []
        columns: dict[str, _FieldBytes] = collections.defaultdict(_FieldBytes)
        first = slice.start
        for member in archive.members():
            if slice.stop < slice.file.size and member.start >= slice.stop:
                if member.start == slice.stop:
                    break
                reason = "it holds other tars, whose headers cannot be told from its own. Convert a gzipped copy."
                raise InputError(reason, file=slice.file.name)
            if not (named := _key_and_field(member)):
                continue
            key, extension = named
            if not samples or key != samples[-1].key:
                if member.start - first >= options.chunk_bytes:
                    done = (stream.raw.tell() if stream.compression else member.start) - slice.start
                    yield from _chunk(slice, samples, columns, options, done)
                    samples = []
                    columns.clear()
                    first = member.start
                samples.append(_Sample(key, member.start))
            if not samples[-1].fault:
                _add(samples[-1], extension, member, archive, columns, options)
        yield from _chunk(slice, samples, columns, options, slice.size)


def _key_and_field(member: Member) -> tuple[bytes, bytes] | None:
    """A member's key and field. None for folders, hidden files, those with no extension, and `__meta__`."""
    folder, slash, base = member.name.rpartition(b"/")
    stem, _, extension = base.partition(b".")
    if not (member.kind and stem and extension) or _METADATA.match(member.name):
        return None
    return folder + slash + stem, extension


def _add(
    sample: _Sample,
    extension: bytes,
    member: Member,
    archive: Tar,
    columns: Mapping[str, _FieldBytes],
    options: Options,
) -> None:
    try:
        member.name.decode()
    except UnicodeDecodeError:
        sample.fault = "has a file whose name is not UTF-8. Rename it.", None
        return
    name = extension.decode().lower()
    if name in sample.files or name == KEY:
        sample.fault = f'has the field "{name}" twice. Give each sample a name of its own.', name
    elif len(sample.files) >= MAX_FIELDS:
        sample.fault = f"has more than {MAX_FIELDS:,} files. A key ends at the first dot, so rename them.", None
    elif not options.wants(name):
        sample.files[name] = None
    elif member.kind != "file":
        advice = "Write the tar with --dereference --hard-dereference and without --sparse."
        sample.fault = f'has a {member.kind} as its "{name}". {advice}', name
    elif sample.size + member.size > MAX_WHOLE_BYTES:
        sample.fault = f"is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces.", name
    else:
        sample.size += member.size
        if _as_text(name, options):
            sample.files[name] = archive.read(member.size)
            try:
                text = sample.files[name].decode("utf-8-sig")
                sample.files[name] = text if options.types[name] == pa.string() else text.strip()
            except UnicodeDecodeError:
                sample.fault = f'has a "{name}" that is not UTF-8 text. Fix it, or leave out --type {name}.', name
        else:
            sample.files[name] = columns[name].room(member.size)
            archive.read_into(sample.files[name])
            sample.starts[name] = member.data_start


def _as_text(name: str, options: Options) -> bool:
    """Whether a field's files are decoded as text, which they are only where the user names a type for them."""
    return name in options.types and options.types[name] != pa.binary()


def _chunk(
    slice: Slice, samples: list[_Sample], columns: Mapping[str, _FieldBytes], options: Options, done: int
) -> Iterator[BadRow | Chunk]:
    good = []
    for sample in samples:
        if sample.fault:
            key, (reason, name) = sample.key.decode(errors="backslashreplace"), sample.fault
            error = InputError(f'the sample "{key}" {reason}', field=name).at(slice.file.name, sample.start, "byte")
            copies = {name: bytes(sample.files[name]) for name in sample.starts}
            yield BadRow(error, {KEY: key, **sample.files, **copies})
        else:
            good.append(sample)
    names = dict.fromkeys(name for sample in good for name in sample.files)
    if len(names) > MAX_FIELDS:
        reason = f"its files have more than {MAX_FIELDS:,} extensions. A key ends at the first dot, so rename them."
        raise InputError(reason, file=slice.file.name)
    arrays = {KEY: byte_ranges.of_values([sample.key for sample in good]).cast(pa.string())}
    for name in filter(options.wants, names):
        values = [sample.files.get(name) for sample in good]
        if _as_text(name, options):
            arrays[name] = pa.array(values, pa.string())
        else:
            # A column also has the files of bad samples, so the others are then copied out of it.
            arrays[name] = byte_ranges.of_values(values, columns[name].data if len(good) == len(samples) else None)
    table = pa.table(arrays).select([name for name in arrays if options.wants(name)])
    placed = _placed(slice.file, good, table) if options.in_place else None
    starts = [sample.start for sample in good]
    yield Chunk(table, slice.file.name, starts.__getitem__, "byte", [KEY, *names], done, placed=placed)


def _placed(file: File, samples: list[_Sample], table: pa.Table) -> Placed:
    places = [
        [FileValue(name, file.url, file.size, start, sample.files[name]) for name, start in sample.starts.items()]
        for sample in samples
    ]
    return contents.placed(table.select([one.name for one in table.schema if one.type == pa.binary()]), places)


FORMAT = Format(
    "webdataset",
    (".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"),
    split,
    read,
    tar.is_header,
    agree=survey,
    in_place=True,
)
