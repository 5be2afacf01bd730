"""The fields of a table that say which files and clips to store, and the fields that these become."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.inputs.clips import Cut
from streamshard.inputs.folder import is_audio
from streamshard.inputs.unreadable import Unreadable

Row = Mapping[str, Any]


@dataclass(frozen=True)
class PathColumns:
    """The values of `--file`, `--root`, `--offset` and `--duration`. `audio` has the `files` that name recordings."""

    files: tuple[str, ...]
    root: str | None = None
    offset: str | None = None
    duration: str | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    audio: frozenset[str] = frozenset()
    suffix: str = ""

    @property
    def flags(self) -> dict[str, str]:
        """The flag that names each of the table's fields."""
        times = {name: flag for name, flag in ((self.offset, "--offset"), (self.duration, "--duration")) if name}
        return dict.fromkeys(self.files, "--file") | times

    @property
    def added(self) -> dict[str, pa.DataType]:
        types = {}
        for name in self.files:
            types[self.stored_as(name, "data")] = pa.binary()
            if name in self.audio:
                types[self.stored_as(name, "duration_ms")] = pa.int64()
        return types

    def stored_as(self, name: str, what: str) -> str:
        return what if len(self.files) == 1 else f"{name}_{what}"

    def rows(self, table: pa.Table | list[Any]) -> list[Row]:
        """The values of these fields in each row."""
        names = list(self.flags)
        if isinstance(table, list):
            rows = [{name: _usable(row[name]) for name in names if name in row} for row in table]
        else:
            rows = table.select([name for name in names if name in table.column_names]).to_pylist()
        for row in rows:
            row.update({name: row[name] + self.suffix for name in self.files if isinstance(row.get(name), str)})
        return list(rows) or [{}] * len(table)

    def is_recording(self, path: str) -> bool:
        """Whether a path is audio by its name, or must be because clips are cut from it."""
        is_cut = len(self.files) == 1 and bool(self.offset or self.duration)
        return is_cut or is_audio(path.partition("?")[0] if "://" in path else path)

    def cut(self, row: Row) -> Cut | None:
        """The clip that a row asks for, or None for the whole file."""
        offset, duration = (_seconds(row, name) for name in (self.offset, self.duration))
        return None if offset is None and duration is None else Cut(offset or 0.0, duration)


def _usable(value: Any) -> Any:
    """The value, or its fault if it could not be read, which is then refused as no path and no number."""
    return object.__getattribute__(value, "fault") if type(value) is Unreadable else value


def _seconds(row: Row, name: str | None) -> float | None:
    if name is None or (value := row.get(name)) in (None, ""):
        return None
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f'cannot be cut: "{name}" is {value!r:.40}, not a number of seconds from 0 up. Fix the row')
    return seconds
