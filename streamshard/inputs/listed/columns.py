"""The fields of a table that say which files and clips to store, and the fields that these become."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamshard.inputs.folder import is_audio
from streamshard.inputs.listed.row_values import Row, as_list, is_link, outer_names, value_at
from streamshard.inputs.listed.times import USUAL_FIELDS, Times
from streamshard.inputs.unreadable import Unreadable


@dataclass(frozen=True)
class PathColumns:
    """The values of `--file`, `--root`, `--suffix`, `--offset` and `--duration`, and what the table showed.

    Of the `files`, those in `audio` name recordings, those in `lists` name several files a row, and those in `links`
    are Hugging Face's records, which get their files' bytes themselves.
    """

    files: tuple[str, ...]
    root: str | None = None
    suffix: str = ""
    times: Times = field(default_factory=Times)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)
    audio: frozenset[str] = frozenset()
    lists: frozenset[str] = frozenset()
    links: frozenset[str] = frozenset()

    @property
    def flags(self) -> dict[str, str]:
        """The flag that names each of the table's fields."""
        return dict.fromkeys(self.files, "--file") | self.times.flags

    @functools.cached_property
    def path_fields(self) -> frozenset[str]:
        """The top-level fields in which the paths may lie."""
        return frozenset(outer for name in self.files for outer in outer_names(name))

    @functools.cached_property
    def read_fields(self) -> frozenset[str]:
        """The top-level fields that say what to store. With audio, they include the usual names of a clip's times."""
        return self.path_fields.union(*map(outer_names, self.times.flags), USUAL_FIELDS if self.audio else ())

    @functools.cached_property
    def added(self) -> dict[str, pa.DataType]:
        """The type of each field that is added to a row: its files' bytes, and the duration of recordings."""
        types = {}
        for name in self.files:
            if name not in self.links:
                types[self.stored_as(name, "data")] = pa.list_(pa.binary()) if name in self.lists else pa.binary()
            if name in self.audio - self.links:
                types[self.stored_as(name, "duration_ms")] = pa.int64()
        return types

    def stored_as(self, name: str, what: str) -> str:
        """The field that stores `what` of the files in field `name`, such as "data", or "audio_data" among several."""
        return what if len(self.files) == 1 else f"{name}_{what}"

    def rows(self, table: pa.Table | list[Any]) -> list[Row]:
        """Each row's values of the fields that say what to store."""
        wanted = self.read_fields
        if isinstance(table, list):
            return [{name: _usable(row[name]) for name in row if name in wanted} for row in table]
        rows: list[Row] = table.select([name for name in table.column_names if name in wanted]).to_pylist()
        return rows or [{}] * len(table)

    def entries(self, row: Row, name: str) -> list[Any]:
        """What a row gives for each file of a field. It is a path or a Hugging Face record, unless the row is bad."""
        value = value_at(row, name)
        if name in self.links:
            return [one for one in as_list(value) if one is not None]
        return [] if value is None and name in self.lists else as_list(value)

    def path_of(self, entry: Any) -> str | None:
        """The path to fetch for an entry, if it has one. With a suffix, a whole number is a name too."""
        if is_link(entry):
            entry = entry["path"] if entry["bytes"] is None else None
        if self.suffix and type(entry) is int:
            entry = str(entry)
        if not isinstance(entry, str) or not entry:
            return None
        place, mark, query = entry.partition("?") if "://" in entry else (entry, "", "")
        return place + self.suffix + mark + query

    def paths(self, row: Row) -> list[str]:
        """The paths of all the files that a row names."""
        return [path for name in self.files for entry in self.entries(row, name) if (path := self.path_of(entry))]

    def is_recording(self, path: str) -> bool:
        """Whether a path is audio by its name, or must be because clips are cut from it."""
        is_cut = len(self.files) == 1 and bool(self.times.offset or self.times.duration)
        return is_cut or is_audio(path.partition("?")[0] if "://" in path else path)


def _usable(value: Any) -> Any:
    """The value, or the error of an `Unreadable`, which is safe to inspect and passes for neither path nor number."""
    return object.__getattribute__(value, "fault") if type(value) is Unreadable else value
