"""The keywords of `convert` that make its input a table of paths."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from streamshard.errors import SettingsError
from streamshard.inputs.files.named import checked_root
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.listed.times import Times
from streamshard.storage.store import Url
from streamshard.writing.arguments import field_names, location, one_name


def path_columns(
    file: str | Sequence[str],
    root: Url | None,
    offset: str | None,
    duration: str | None,
    storage_options: Mapping[str, Any] | None,
    suffix: str | None = None,
) -> PathColumns | None:
    files = tuple(dict.fromkeys(field_names(file, "file")))
    offset, duration = one_name(offset, "offset"), one_name(duration, "duration")
    if suffix is not None and not isinstance(suffix, str):
        raise SettingsError(f"suffix takes the end of a file's name, such as .wav, not {suffix!r:.80}.")
    if files:
        root = None if root is None else checked_root(location(root, "root"))
        times = Times(None, duration, has_no_offset=True) if offset == "none" else Times(offset, duration)
        return PathColumns(files, root, suffix or "", times, storage_options)
    if (root, offset, duration, suffix) != (None, None, None, None):
        raise SettingsError(
            "--root, --suffix, --offset and --duration need the field that holds the paths. Add --file FIELD."
        )
    return None
