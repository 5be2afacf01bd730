"""What becomes of a batch's other keys when a transform turns its tokens into a model's arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from streamshard.batching.jagged import is_jagged
from streamshard.batching.keys import ID_KEYS, OFFSETS, SUFFIXES
from streamshard.errors import SettingsError
from streamshard.inputs.media import is_media
from streamshard.transforms.arrays import is_array

# The fields of the source whose batch is being transformed, and for each whether it is stored as numbers.
STORED_FIELDS: ContextVar[Mapping[str, bool] | None] = ContextVar("stored fields", default=None)
# Hugging Face's models take their media under these names.
_MEDIA_ARGUMENTS = (
    "pixel_values",
    "pixel_values_videos",
    "pixel_attention_mask",
    "image_grid_thw",
    "image_sizes",
    "video_grid_thw",
    "input_features",
    "input_features_mask",
    "input_values",
    "feature_attention_mask",
)
_MEDIA_FIELDS = ("image", "images", "audio", "video", "videos", "wave", "waveform", "frames")


@contextlib.contextmanager
def stored_fields(fields: Mapping[str, bool]) -> Iterator[None]:
    """Tells the transforms that run meanwhile which keys were stored, however deep in a user's function they run."""
    token = STORED_FIELDS.set(fields)
    try:
        yield
    finally:
        STORED_FIELDS.reset(token)


def passed_on(batch: Mapping[str, Any], used: Collection[str], transform: str) -> dict[str, Any]:
    """The keys that go to the model as they are: ids, media arguments, and whatever an earlier transform made.

    Other stored fields are dropped, unless they are media that the model would never get.
    """
    stored = STORED_FIELDS.get()
    kept, dropped = {}, {}
    for name, value in batch.items():
        field = _field_of(name, batch)
        if field in used or name == "_filler" or (field != name and field in _MEDIA_ARGUMENTS):
            continue
        if name in ID_KEYS or name in _MEDIA_ARGUMENTS or _was_made(field, batch[field], stored):
            kept[name] = value
        elif field == name:
            dropped[name] = value
    unused = next((name for name in dropped if _is_media(name, _with_rows(batch, name))), None)
    if unused and not any(_could_be_decoded(name, _with_rows(batch, name)) for name in kept):
        raise SettingsError(
            f'{transform} would drop "{unused}", and the model would train without that media. Turn it into the '
            "model's argument, such as pixel_values, in an earlier transform, or leave it out with source.select()."
        )
    return kept


def _field_of(name: str, batch: Mapping[str, Any]) -> str:
    """The field whose sizes or nulls a key describes, or else the key itself."""
    field = str(name).rpartition("_")[0]
    describes = is_jagged(batch, field) if str(name).endswith(OFFSETS) else str(name).endswith(SUFFIXES)
    return field if describes and field in batch else name


def _with_rows(batch: Mapping[str, Any], name: str) -> Any:
    """A key's value. A jagged array becomes one row, so that it has as many axes as a padded one."""
    return batch[name][None] if is_jagged(batch, name) else batch[name]


def _was_made(name: str, value: Any, stored: Mapping[str, bool] | None) -> bool:
    """Whether an earlier transform made this field, or turned what was stored into an array."""
    if stored is None:  # The batch has left its Dataset, and whoever holds it still has all of its keys.
        return False
    return name not in stored or (is_array(value) and not stored[name])


def _could_be_decoded(name: str, value: Any) -> bool:
    """Whether a value has more than a number for each sample or a whole number for each token."""
    if not is_array(value):
        return isinstance(value, list) and any(map(is_array, value))
    return name not in ID_KEYS and (value.ndim > 2 or (value.ndim == 2 and "float" in str(value.dtype)))


def _is_media(name: str, value: Any) -> bool:
    """Whether a field looks like sound, images or video, by its axes, its name or its bytes."""
    if is_array(value):
        return value.ndim > 3 or (value.ndim > 1 and name in _MEDIA_FIELDS)
    return _holds_media_file(value)


def _holds_media_file(value: Any) -> bool:
    """Whether bytes, or those in a list or in one of Hugging Face's structs, are sound, an image or a video."""
    if isinstance(value, bytes):
        return is_media(value)
    if isinstance(value, Mapping):
        return _holds_media_file(value.get("bytes"))
    return isinstance(value, list) and any(map(_holds_media_file, value))
