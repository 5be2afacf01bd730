"""Fetching the files that some rows name, many at once and a bounded number of bytes at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import audio, clips
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, read_whole
from streamshard.inputs.files.named import Finder
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.row_values import Row, as_stored, is_link, outer_names
from streamshard.inputs.media import is_media
from streamshard.inputs.options import Options
from streamshard.storage.redaction import shown
from streamshard.storage.threads import concurrently

_FOUND_AT_ONCE = 256
_HELD_CHUNKS = 2  # So that files of a few MB are still fetched side by side.
_CLIP_RATE = 192_000  # Bytes in a second of a clip, as a guess: 16 bits in stereo at 48 kHz.


@dataclass(slots=True)
class _NamedFile:
    """A file, or a clip of it, that an `entry` of the field `name` asks for. Reading it gives the last two values."""

    name: str
    entry: Any
    path: str
    file: File
    cut: clips.Cut | None
    content: bytes | None = None
    duration_ms: int | None = None

    @property
    def size(self) -> float:
        """About how many bytes the file, or its clip, will take."""
        return self.cut.duration * _CLIP_RATE if self.cut and self.cut.duration else self.file.size


@dataclass(slots=True)
class FetchedRow:
    """The fields `added` to a row and those with its `paths` as they are stored, or the `fault` of a bad record."""

    row: Row
    added: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, Any] = field(default_factory=dict)
    fault: InputError | None = None
    files: list[_NamedFile] = field(default_factory=list)

    def fail(self, name: str, path: str | None, error: InputError) -> None:
        """Notes the first fault. Its reason is a predicate and advice, as in "is missing. Fetch it"."""
        subject = f'"{name}" ({shown(path)!r:.200})' if path else f'"{name}"'
        self.fault = self.fault or InputError(f"{subject} {error.reason}, or pass --on-error skip.")

    @property
    def shortest_seconds(self) -> float:
        """The length of the shortest recording or clip that was read for it, or 0 if there is none."""
        return min((one.duration_ms for one in self.files if one.duration_ms is not None), default=0) / 1000


def find_files(
    rows: Sequence[Row], columns: PathColumns, finder: Finder, options: Options
) -> Iterator[list[FetchedRow]]:
    """The rows in order with the files that they name, not yet read, in batches of about a chunk's size."""
    step = options.row_limit or _FOUND_AT_ONCE
    for start in range(0, len(rows), step):
        batch: list[FetchedRow] = []
        size = 0.0
        found = _found(rows[start : start + step], columns, finder)
        while found:
            batch.append(found.pop(0))  # So that the files of earlier batches can be freed.
            size += sum(one.size for one in batch[-1].files)
            if size >= _HELD_CHUNKS * options.chunk_bytes or not found:
                yield batch
                batch = []
                size = 0.0


def _found(rows: Sequence[Row], columns: PathColumns, finder: Finder) -> list[FetchedRow]:
    """Looks up the files that these rows name, and returns each row with its files or its fault."""

    def find(path: str) -> File | InputError:
        try:
            return finder.find(path)
        except InputError as error:
            return error

    found = [FetchedRow(row) for row in rows]
    asked = [
        (one, name, entry, columns.path_of(entry))
        for one in found
        for name in columns.files
        for entry in columns.entries(one.row, name)
    ]
    paths = list({path: None for *_, path in asked if path})
    files = dict(zip(paths, concurrently(find, paths), strict=True))
    for one, name, entry, path in asked:
        try:
            if path is None:
                _check_pathless(entry, one.row, columns)
            elif isinstance(file := files[path], InputError):
                raise InputError(file.reason)
            else:
                cut = columns.times.cut(one.row) if columns.is_recording(path) else None
                if cut is None and file.size > MAX_WHOLE_BYTES:
                    raise InputError(f"is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces")
                one.files.append(_NamedFile(name, entry, path, file, cut))
        except InputError as error:
            one.fail(name, path, error)
    return found


def _check_pathless(entry: Any, row: Row, columns: PathColumns) -> None:
    """Checks an entry without a path. Only a Hugging Face record may lack one, if it holds its file or is empty."""
    if entry in (None, ""):
        raise InputError("is empty, where --file needs a path as text. Fix the row")
    if not is_link(entry):
        raise InputError(f"holds {as_stored(entry, {})!r:.40}, where --file needs a path as text. Fix the row")
    if len(columns.files) == 1 and columns.times.cut(row):
        raise InputError("holds its recording, and clips are cut only from files. Cut it in a sample_transform")


def read_files(batch: list[FetchedRow], columns: PathColumns, finder: Finder, options: Options) -> list[FetchedRow]:
    """Reads the files of some rows. A recording is opened once for all its clips among them."""
    needed = {name for name in columns.files if any(map(options.wants, _outputs(name, columns)))}
    uses: dict[tuple[str, bool], list[tuple[FetchedRow, _NamedFile]]] = {}
    for one in batch:
        if one.fault:
            continue
        for named in one.files:
            if named.name in needed:
                uses.setdefault((named.file.url, named.cut is None), []).append((one, named))

    def read(users: list[tuple[FetchedRow, _NamedFile]]) -> Sequence[bytes | InputError]:
        file = users[0][1].file
        cuts = [named.cut for _, named in users if named.cut]
        try:
            return clips.cut_out(file, cuts) if cuts else [_whole(file, finder)] * len(users)
        except InputError as error:
            if error.file:  # It changed or went since it was found, which is no fault of the row.
                raise
            return [error] * len(users)

    # Files inside one archive share its position.
    in_archive = any("::" in url for url, _ in uses)
    contents = map(read, uses.values()) if in_archive else concurrently(read, list(uses.values()))
    for users, results in zip(uses.values(), contents, strict=True):
        for (one, named), content in zip(users, results, strict=True):
            if isinstance(content, InputError):
                one.fail(named.name, named.path, content)
            else:
                named.content = content
                _measure(one, named, content, columns, options)
    for one in batch:
        if not one.fault:
            one.added = _added(one, columns)
            one.paths = _paths(one, columns)
    return batch


def _outputs(name: str, columns: PathColumns) -> list[str]:
    """The fields that get something from the files of this one."""
    if name in columns.links:
        return outer_names(name)
    return [columns.stored_as(name, "data"), columns.stored_as(name, "duration_ms")]


def _whole(file: File, finder: Finder) -> bytes:
    """All the bytes of a file. One that is not media must lie in the table's folder."""
    (content,) = read_whole([file])
    if not is_media(content):
        finder.check_inside(file)
    return content


def _measure(one: FetchedRow, named: _NamedFile, content: bytes, columns: PathColumns, options: Options) -> None:
    """Notes a recording's duration. One that cannot be read is a fault only if it is to be stored."""
    if not columns.is_recording(named.path):
        return
    name = columns.stored_as(named.name, "duration_ms")
    is_stored = name in columns.added and options.wants(name) and name not in options.fields.optional
    try:
        named.duration_ms = audio.duration_ms(content, named.file.name)
    except audio.NoDuration as error:
        if is_stored:
            advice = f"Write it again as WAV or FLAC, pass --drop {name}"
            one.fail(named.name, named.path, InputError(f"has no duration that can be read: {error.cause}. {advice}"))
    except SettingsError:
        if is_stored:
            raise


def _added(one: FetchedRow, columns: PathColumns) -> dict[str, Any]:
    """The values to add to a row, by field: its files' bytes, and the duration of recordings."""
    added: dict[str, Any] = {}
    for name in columns.files:
        if name not in columns.links:
            own = [named for named in one.files if named.name == name]
            contents = [named.content for named in own]
            durations = [named.duration_ms for named in own if named.duration_ms is not None]
            added[columns.stored_as(name, "data")] = contents if name in columns.lists else contents[0]
            added[columns.stored_as(name, "duration_ms")] = sum(durations) if durations else None
    return added


def _paths(one: FetchedRow, columns: PathColumns) -> dict[str, Any]:
    """A row's fields of paths as they are stored: without secrets, and with the bytes that records link to."""
    contents = {named.entry["path"]: named.content for named in one.files if is_link(named.entry)}
    return {name: as_stored(one.row[name], contents) for name in columns.path_fields if name in one.row}
