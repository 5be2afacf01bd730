"""A first reading of a table of paths. A fault of the table or of the flags shows here, before any file is fetched."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.interface import Chunk
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.row_values import as_list, is_link, value_at
from streamshard.inputs.listed.times import STARTS, Times, starts_late

_NEMO_FIELD = "audio_filepath"


@dataclass(frozen=True)
class TableSurvey:
    """The number of `rows`, the table's `fields`, and the `columns` with what their values showed."""

    rows: int
    fields: tuple[str, ...]
    columns: PathColumns


def survey(chunks: Iterable[Chunk], columns: PathColumns, file: str) -> TableSurvey:
    """Reads the whole table once, to count its rows and learn which fields of paths hold lists, audio or records."""
    count = 0
    fields: dict[str, None] = {}
    filled = set[str]()
    audio = set[str]()
    lists = set[str]()
    links = set[str]()
    for chunk in chunks:
        count += len(chunk.table)
        fields.update(dict.fromkeys(chunk.fields))
        if isinstance(chunk.table, list):
            fields.update((name, None) for row in chunk.table for name in row)
        rows = columns.rows(chunk.table)
        filled.update(name for name in columns.flags if any(value_at(row, name) is not None for row in rows))
        for name in columns.files:
            values = [value_at(row, name) for row in rows]
            entries = [entry for value in values for entry in as_list(value)]
            if any(isinstance(value, list) for value in values):
                lists.add(name)
            if any(map(is_link, entries)):
                links.add(name)
            if name not in audio and any(path and columns.is_recording(path) for path in map(columns.path_of, entries)):
                audio.add(name)
    columns = replace(columns, audio=frozenset(audio), lists=frozenset(lists), links=frozenset(links))
    if count:
        _check_flags(columns, list(fields), filled, file)
    return TableSurvey(count, tuple(fields), columns)


def with_nemo_clips(found: TableSurvey, chunks: Iterable[Chunk]) -> PathColumns:
    """The columns with the fields of a clip's times, if the table is a manifest of NeMo, which needs no flags."""
    columns = found.columns
    is_open = not columns.times.offset and not columns.times.has_no_offset
    is_nemo = columns.files == (_NEMO_FIELD,) and "offset" in found.fields
    if is_open and is_nemo and any(starts_late(row) for chunk in chunks for row in columns.rows(chunk.table)):
        return replace(columns, times=Times("offset", columns.times.duration or "duration"))
    return columns


def _check_flags(columns: PathColumns, fields: list[str], filled: set[str], file: str) -> None:
    """Refuses flags such as `--file` that name a field which no row has."""
    known = {*fields, *filled}
    if columns.times.offset == "offset" and known.isdisjoint(STARTS):
        known.add("offset")  # NeMo leaves it out where it is 0.
    for name, flag in columns.flags.items():
        if name not in known:
            reason = f'No row has the field "{name}". Give {flag} one of: {", ".join(fields)}.'
            raise InputError(reason, file=file, field=name)
    if columns.times.flags and not columns.audio:
        raise SettingsError("--offset and --duration cut audio, but no --file field has names such as a.wav.")
