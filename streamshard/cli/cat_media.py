"""Finding the media files in samples, and writing them to a folder for `cat --save`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from streamshard.curating.group_files import roots_of
from streamshard.curating.measuring import fields_with_files
from streamshard.errors import SettingsError
from streamshard.format.manifest import Manifest
from streamshard.inputs.media import is_media, kind_by_name, media_type

FieldPath = tuple[str, ...]
_LONGEST_NAME = 60


def check_fields(dataset: Manifest, names: Sequence[str]) -> None:
    """Refuses --save and --sheet unless one of these fields holds bytes."""
    if not roots_of(dataset, names).intersection(fields_with_files(dataset)):
        raise SettingsError(f"--save and --sheet need the bytes of files, and there are none in: {', '.join(names)}.")


def map_files(value: Any, change: Callable[[FieldPath, bytes], Any], path: FieldPath = ()) -> Any:
    """The value with each media file changed. A damaged one is known by its field's name, as `data` or `image`."""
    if isinstance(value, Mapping):
        return {name: map_files(inner, change, (*path, name)) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_files(item, change, path) for item in value]
    if isinstance(value, bytes) and (is_media(value) or kind_by_name(path) or path == ("data",)):
        return change(path, value)
    return value


def save(sample: dict[str, Any], id: int, folder: Path) -> dict[str, Any]:
    """Writes a sample's media files, and returns it with their paths in place of their bytes."""

    def write(path: FieldPath, content: bytes) -> str:
        field = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(path))[:_LONGEST_NAME]
        found = media_type(content)
        return str(_write_new(folder, f"{id:06}-{field}", found.suffix if found else "bin", content))

    return dict(map_files(sample, write))


def _write_new(folder: Path, stem: str, suffix: str, content: bytes) -> Path:
    """Writes a file without replacing one: a name that is taken gets a number."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{stem}.{suffix}"
    number = 1
    while True:
        try:
            with file.open("xb") as opened:  # This refuses a link too, wherever it leads.
                opened.write(content)
            return file
        except FileExistsError:
            number += 1
            file = folder / f"{stem}-{number}.{suffix}"
