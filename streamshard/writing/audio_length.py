"""The length of samples that hold audio. It is their duration, so that a budget bounds the sound in a batch."""

from __future__ import annotations

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamshard.errors import SettingsError
from streamshard.format import indexing, summary
from streamshard.format.nested import (
    Path,
    children_of,
    has_items,
    is_record,
    join_struct,
    leaves,
    split_list,
    type_at,
)
from streamshard.format.numbers import innermost
from streamshard.inputs.media import HEAD_BYTES, is_sound, kind_by_name
from streamshard.writing.media_fields import DURATION, is_waveform

_SHORTEST_WAVEFORM = 8000  # half a second at 16 kHz
_SNIFFED = 32  # The values of each field that show whether it holds audio.


def default_length(rows: pa.Array, dropped: Collection[str] = ()) -> str | None:
    """The field that gives the length of samples like these: the duration if they hold audio.

    Raises `SettingsError` if they seem to hold audio whose duration is unknown, and another field would measure them.
    """
    usual = indexing.default_length(rows)
    fields = children_of(rows)
    recordings = [name for name, values in fields.items() if _has_recordings(values)]
    # Where a table names several files, each recording has a duration of its own.
    listed = [name for name in recordings if f"{name.removesuffix('_data')}_{DURATION}" in fields]
    if listed:
        return usual if usual in listed else f"{listed[0].removesuffix('_data')}_{DURATION}"
    if recordings and DURATION not in dropped:
        return DURATION
    if usual in recordings:
        return usual
    signal = (recordings[0],) if recordings and usual else _signal(rows, usual)
    if signal is None or signal[0] == usual:
        return usual
    if DURATION in fields:
        return DURATION
    raise SettingsError(
        f'The samples seem to hold audio in "{".".join(signal)}", whose duration cannot be told. By default their '
        f'length would be that of "{usual}", and max_tokens would not limit the audio in a batch. Pass --length '
        f"(length= in Python) with the field whose first axis is time, with a field that holds the duration, or with "
        f"{usual}."
    )


def _has_recordings(array: pa.Array) -> bool:
    """Whether the array holds audio files or decoded waveforms, at any depth."""
    if has_items(array.type):
        return _has_recordings(split_list(array)[1])
    if is_record(array.type):
        return is_waveform(array.type) or any(map(_has_recordings, children_of(array).values()))
    if not types.is_binary(array.type):
        return False
    heads = pc.binary_slice(array.drop_null()[:_SNIFFED], 0, HEAD_BYTES).to_pylist()
    # Other bytes look like the start of an MP3 now and then, so a single match among many proves nothing.
    return 4 * sum(map(is_sound, heads)) > len(heads)


def _signal(rows: pa.Array, length: str | None) -> Path | None:
    """A field that seems to be audio in a form with no header: a waveform, a spectrogram or an unknown codec."""
    if length is None:
        return None
    for path, leaf in leaves(rows):
        if types.is_binary(leaf.type) and leaf.null_count < len(leaf) and kind_by_name(path) == "audio":
            return path
    if length != "tokens" and not _any_named_as_audio(children_of(rows)):
        return None
    floats = {path[0] for path, leaf in leaves(rows) if types.is_floating(leaf.type)}
    if not floats:
        return None
    most = indexing.lengths(rows, indexing.Indexing(length), required=False).max(initial=0)
    some = join_struct({name: child for name, child in children_of(rows).items() if name in floats}, len(rows))
    for path, field in summary.summarize(some).fields.items():
        varies = any(low < high and high > 2 * most for low, high in zip(field.smallest, field.largest, strict=True))
        if varies and types.is_floating(innermost(type_at(rows.type, path))) and _may_be_sound(path, field.largest):
            return path
    return None


def _any_named_as_audio(names: Collection[str]) -> bool:
    return any(kind_by_name((name,)) == "audio" for name in names)


def _may_be_sound(path: Path, largest: tuple[int, ...]) -> bool:
    """Whether floats may be a spectrogram or a waveform. A plain list must be named like one, or be as long."""
    if len(largest) == 1:
        return largest[0] >= _SHORTEST_WAVEFORM or _any_named_as_audio(path)
    return len(largest) == 2
