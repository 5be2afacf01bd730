"""A folder from Hugging Face's `save_to_disk`: Arrow streams, in the order that its state.json gives."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.inputs import arrow
from streamshard.inputs.files import File, opened, read_up_to
from streamshard.inputs.parts import Chunk, Contents, FolderFormat, Listing, Options, Part, Request

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_LABEL = "label"
_MAX_NOTE_BYTES = 64 << 20
_COMPRESSED = ("", ".gz", ".zst", ".bz2", ".xz")


def claims(listing: Listing) -> bool:
    return bool(_find(listing, _SPLITS) or (_find(listing, _STATE) and _find(listing, _INFO)))


def split(listing: Listing, part_bytes: int, options: Options) -> Contents:
    state = _find(listing, _STATE)
    if not state:
        raise _no_dataset(listing)
    if _note(state, "_indices_data_files"):
        reason = "the dataset is a selection of its files' rows. Call flatten_indices() and save it again."
        raise InputError(reason, file=state.name)
    entries = _note(state, "_data_files")
    if not isinstance(entries, list) or not all(isinstance(_get(entry, "filename"), str) for entry in entries):
        raise InputError("it does not list the data files. Save the dataset again.", file=state.name)
    parts = []
    for entry in entries:
        if not (file := _find(listing, entry["filename"])):
            raise InputError(f"it lists {entry['filename']}, which is not there. Fetch that file.", file=state.name)
        parts += arrow.split(file, part_bytes, options)
    info = _find(listing, _INFO)
    if not info or not (names := _class_names(info)):
        return Contents(parts)
    if not options.classes or names == options.classes:
        return Contents(parts, names)
    numbers = {name: number for number, name in enumerate(options.classes)}
    new = [name for name in dict.fromkeys(names) if name not in numbers]
    if new and not options.more_classes:
        reason = f'its class "{new[0]}" is not among those of --classes-from. Leave that option out, or the class.'
        raise InputError(reason, file=info.name, field=_LABEL)
    numbers.update({name: number for number, name in enumerate(new, len(options.classes))})
    renumbered = tuple(numbers[name] for name in names)
    return Contents([replace(part, detail=renumbered) for part in parts], (*options.classes, *new))


def read(part: Part, request: Request) -> Iterator[Chunk]:
    """A part's detail, if it has one, gives each of the folder's classes its number in the dataset."""
    for chunk in arrow.read(part, request):
        table: pa.Table = chunk.table
        position = table.schema.get_field_index(_LABEL)
        if part.detail and position >= 0 and pa.types.is_integer(table.schema[position].type):
            labels = table.column(position).cast(pa.int64())
            places = pc.index_in(labels, pa.array(range(len(part.detail))))
            # -1, for a sample without a label, stays.
            labels = pc.coalesce(pa.array(part.detail).take(places), labels)
            chunk = replace(chunk, table=table.set_column(position, _LABEL, labels))
        yield chunk


def _no_dataset(listing: Listing) -> InputError:
    file = _find(listing, _SPLITS)
    splits = file and _note(file, "splits")
    if not file or not splits or not isinstance(splits, list):
        reason = f"there is no {_STATE} beside it. Give a folder that save_to_disk wrote, or check --format."
        return InputError(reason, file=next(iter(listing.values())).name)
    example = f"{file.name[: file.name.rfind(_SPLITS)]}{splits[0]}"
    reason = f"the folder holds the splits {', '.join(map(str, splits))}. Convert one at a time, such as {example}."
    return InputError(reason, file=file.name)


def _class_names(info: File) -> tuple[str, ...]:
    label = _get(_note(info, "features"), _LABEL)
    names = _get(label, "names")
    return tuple(map(str, names)) if _get(label, "_type") == "ClassLabel" and isinstance(names, list) else ()


def _find(listing: Listing, name: str) -> File | None:
    return next((listing[name + suffix] for suffix in _COMPRESSED if name + suffix in listing), None)


def _note(file: File, key: str) -> Any:
    with opened(file) as stream:
        data = read_up_to(stream, _MAX_NOTE_BYTES)
    try:
        return _get(json.loads(data), key)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Fetch the file again.", file=file.name) from None


def _get(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


FORMAT = FolderFormat("huggingface", claims, split, read)
