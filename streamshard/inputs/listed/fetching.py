"""Fetching the files that some rows name, many at once and a bounded number of bytes at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from streamshard.errors import InputError, SettingsError
from streamshard.inputs import audio, clips
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, read_whole
from streamshard.inputs.files.named import Finder
from streamshard.inputs.interface import Request
from streamshard.inputs.listed.columns import PathColumns, Row
from streamshard.storage.redaction import shown
from streamshard.storage.threads import concurrently

_FOUND_AT_ONCE = 256
_HELD_CHUNKS = 2  # So that files of a few MB are still fetched side by side.
_CLIP_RATE = 192_000  # Bytes in a second of a clip, as a guess: 16 bits in stereo at 48 kHz.


@dataclass
class FetchedRow:
    """The `values` to add to a row, or the `fault` that makes it a bad record."""

    row: Row
    values: dict[str, Any] = field(default_factory=dict)
    fault: InputError | None = None
    files: dict[str, tuple[File, clips.Cut | None]] = field(default_factory=dict)  # by the field that names each

    def fail(self, name: str, error: InputError) -> None:
        """Notes the first fault. Its reason is a predicate and advice, as in "is missing. Fetch it"."""
        path = self.row.get(name)
        subject = f'"{name}"' + (f" ({shown(path)!r:.200})" if isinstance(path, str) and path else "")
        self.fault = self.fault or InputError(f"{subject} {error.reason}, or pass --on-error skip.")

    @property
    def size(self) -> float:
        return sum(cut.duration * _CLIP_RATE if cut and cut.duration else one.size for one, cut in self.files.values())


def fetch(rows: Sequence[Row], columns: PathColumns, finder: Finder, request: Request) -> Iterator[list[FetchedRow]]:
    """The rows in order with what they gain, in runs of about a chunk's size."""
    step = request.enough or _FOUND_AT_ONCE
    for start in range(0, len(rows), step):
        run, size = list[FetchedRow](), 0.0
        found = _found(rows[start : start + step], columns, finder)
        while found:
            run.append(found.pop(0))
            size += run[-1].size
            if size >= _HELD_CHUNKS * request.chunk_bytes or not found:
                yield run if request.skipping() else _filled(run, columns, request)
                run, size = [], 0.0


def _found(rows: Sequence[Row], columns: PathColumns, finder: Finder) -> list[FetchedRow]:
    def find(path: str) -> File | InputError:
        try:
            return finder.find(path)
        except InputError as error:
            return error

    paths = list({path: None for row in rows for name in columns.files if isinstance(path := row.get(name), str)})
    files, found = dict(zip(paths, concurrently(find, paths), strict=True)), [FetchedRow(row) for row in rows]
    for one in found:
        for name in columns.files:
            try:
                if not isinstance(path := one.row.get(name), str) or not path:
                    held = "is empty" if path in (None, "") else f"holds {path!r:.40}"
                    raise InputError(f"{held}, where --file needs a path as text. Fix the row")
                if isinstance(file := files[path], InputError):
                    raise InputError(file.reason)
                cut = columns.cut(one.row) if columns.is_recording(path) else None
                if cut is None and file.size > MAX_WHOLE_BYTES:
                    raise InputError(f"is larger than {MAX_WHOLE_BYTES >> 30} GiB. Cut it into pieces")
                one.files[name] = file, cut
            except InputError as error:
                one.fail(name, error)
    return found


def _filled(run: list[FetchedRow], columns: PathColumns, request: Request) -> list[FetchedRow]:
    """Reads the files of some rows. A recording is opened once for all its clips among them."""
    uses: dict[tuple[str, bool], list[tuple[FetchedRow, str]]] = {}
    for one in run:
        for name, (file, cut) in () if one.fault else one.files.items():
            if any(request.wants(columns.stored_as(name, what)) for what in ("data", "duration_ms")):
                uses.setdefault((file.url, cut is None), []).append((one, name))

    def read(users: list[tuple[FetchedRow, str]]) -> Sequence[bytes | InputError]:
        files, cuts = zip(*(one.files[name] for one, name in users), strict=True)
        try:
            return clips.cut_out(files[0], cuts) if cuts[0] else read_whole(files[:1]) * len(users)
        except InputError as error:
            if error.file:  # It changed or went since it was found, which is no fault of the row.
                raise
            return [error] * len(users)

    # Files inside one archive share its position.
    in_archive = any("::" in url for url, _ in uses)
    contents = map(read, uses.values()) if in_archive else concurrently(read, list(uses.values()))
    for users, results in zip(uses.values(), contents, strict=True):
        for (one, name), content in zip(users, results, strict=True):
            if isinstance(content, InputError):
                one.fail(name, content)
            else:
                _add(one, name, content, columns, request)
    return run


def _add(one: FetchedRow, name: str, content: bytes, columns: PathColumns, request: Request) -> None:
    one.values[columns.stored_as(name, "data")] = content
    duration = columns.stored_as(name, "duration_ms")
    if columns.is_recording(one.row[name]) and request.wants(duration):
        try:
            with contextlib.suppress(*[InputError, SettingsError] * (duration in request.unstored)):
                one.values[duration] = audio.duration_ms(content, one.files[name][0].name)
        except audio.NoDuration as error:
            advice = f"Write it again as WAV or FLAC, pass --drop {duration}"
            one.fail(name, InputError(f"has no duration that can be read: {error.cause}. {advice}"))
