"""A folder from Hugging Face's `save_to_disk`: Arrow streams, in the order that its state.json gives."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from streamshard.errors import InputError
from streamshard.inputs import arrow, class_labels
from streamshard.inputs.files import File, opened, read_up_to
from streamshard.inputs.interface import Contents, FolderFormat, Listing
from streamshard.inputs.options import Options

_STATE = "state.json"
_INFO = "dataset_info.json"
_SPLITS = "dataset_dict.json"
_MAX_NOTE_BYTES = 64 << 20
_COMPRESSED = ("", ".gz", ".zst", ".bz2", ".xz")


def claims(listing: Listing) -> bool:
    """Whether the folder was written by Hugging Face's `save_to_disk`."""
    return bool(_find(listing, _SPLITS) or (_find(listing, _STATE) and _find(listing, _INFO)))


def split(listing: Listing, slice_bytes: int, options: Options) -> Contents:
    """Cuts the Arrow files of a folder that `save_to_disk` wrote into slices, in the order of its state.json."""
    state = _find(listing, _STATE)
    if not state:
        raise _no_dataset(listing)
    if _json_value(state, "_indices_data_files"):
        reason = "the dataset is a selection of its files' rows. Call flatten_indices() and save it again."
        raise InputError(reason, file=state.name)
    entries = _json_value(state, "_data_files")
    if not isinstance(entries, list) or not all(isinstance(_get(entry, "filename"), str) for entry in entries):
        raise InputError("it does not list the data files. Save the dataset again.", file=state.name)
    slices = []
    for entry in entries:
        if not (file := _find(listing, entry["filename"])):
            raise InputError(f"it lists {entry['filename']}, which is not there. Fetch that file.", file=state.name)
        slices += arrow.split(file, slice_bytes, options)
    info = _find(listing, _INFO)
    if info and (labels := class_labels.of_features(_json_value(info, "features"))):
        slices = [replace(slice, detail=labels) for slice in slices]
    return class_labels.numbered(slices, options)


def _no_dataset(listing: Listing) -> InputError:
    """The error for a folder without a state.json, which names a split to convert if it has splits."""
    file = _find(listing, _SPLITS)
    splits = file and _json_value(file, "splits")
    if not file or not splits or not isinstance(splits, list):
        reason = f"there is no {_STATE} beside it. Give a folder that save_to_disk wrote, or check --format."
        return InputError(reason, file=next(iter(listing.values())).name)
    example = f"{file.name[: file.name.rfind(_SPLITS)]}{splits[0]}"
    reason = f"the folder holds the splits {', '.join(map(str, splits))}. Convert one at a time, such as {example}."
    return InputError(reason, file=file.name)


def _find(listing: Listing, name: str) -> File | None:
    """The file of this name, compressed or not, or None."""
    return next((listing[name + suffix] for suffix in _COMPRESSED if name + suffix in listing), None)


def _json_value(file: File, key: str) -> Any:
    """The value of one key in a small JSON file."""
    with opened(file) as stream:
        data = read_up_to(stream, _MAX_NOTE_BYTES)
    try:
        return _get(json.loads(data), key)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Fetch the file again.", file=file.name) from None


def _get(value: Any, key: str) -> Any:
    """The value of a key in parsed JSON, or None if that is no object or lacks it."""
    return value.get(key) if isinstance(value, dict) else None


FORMAT = FolderFormat("huggingface", claims, split, arrow.read, in_place=True)
