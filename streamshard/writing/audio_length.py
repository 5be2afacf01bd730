"""The length of samples that hold audio. It is their duration, so that a budget bounds the sound in a batch."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from streamshard.errors import InputError, SettingsError
from streamshard.format import indexing, summary
from streamshard.format.nested import (
    Ints,
    Path,
    children_of,
    has_items,
    is_record,
    is_tensor,
    join_struct,
    leaves,
    offsets_of,
    split_list,
    type_at,
)
from streamshard.format.numbers import innermost
from streamshard.inputs import audio
from streamshard.inputs.media import HEAD_BYTES, is_sound

DURATION = "duration_ms"
_RECORDING = re.compile(r"(.*[._])?(audio|speech|wav|waveform|flac|mp3|ogg|opus|m4a|mel|fbank|spectrogram)")
_SHORTEST_WAVEFORM = 8000  # half a second at 16 kHz
_SNIFFED = 32  # The values of each field that show whether it holds audio.
_NO_AUDIO = -1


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


def with_durations(rows: pa.Array, index: indexing.Indexing) -> pa.Array:
    """Adds `duration_ms` if the index needs it and the samples lack it. It is that of each one's longest field."""
    is_needed = DURATION in (index.length, *index.further_lengths, *index.fields)
    if not is_needed or not types.is_null(type_at(rows.type, (DURATION,))):
        return rows
    durations = _durations(rows, ())
    if (durations == _NO_AUDIO).all():
        return rows
    column = pa.array(durations, mask=durations == _NO_AUDIO)
    return join_struct(children_of(rows) | {DURATION: column}, len(rows))


def _has_recordings(array: pa.Array) -> bool:
    if has_items(array.type):
        return _has_recordings(split_list(array)[1])
    if is_record(array.type):
        return _is_waveform(array.type) or any(map(_has_recordings, children_of(array).values()))
    if not types.is_binary(array.type):
        return False
    heads = pc.binary_slice(array.drop_null()[:_SNIFFED], 0, HEAD_BYTES).to_pylist()
    # Other bytes look like the start of an MP3 now and then, so a single match among many proves nothing.
    return 4 * sum(map(is_sound, heads)) > len(heads)


def _is_waveform(kind: pa.DataType) -> bool:
    """Whether these records are decoded audio, as Hugging Face Datasets gives it."""
    values = type_at(kind, ("array",))
    return types.is_integer(type_at(kind, ("sampling_rate",))) and (is_tensor(values) or types.is_list(values))


def _durations(array: pa.Array, path: Path) -> Ints:
    """The milliseconds of audio in each value. The recordings in a list add up."""
    durations = np.full(len(array), _NO_AUDIO, np.int64)
    if has_items(array.type) and not types.is_primitive(innermost(array.type)):
        counts, items = split_list(array)
        return _sums(items, counts, path)
    if is_record(array.type) and _is_waveform(array.type):
        return _of_waveforms(array)
    if is_record(array.type):
        for name, child in children_of(array).items():
            durations = np.maximum(durations, _durations(child, (*path, name)))
    elif types.is_binary(array.type):
        is_named = _is_named_as_audio(path)
        for row, content in enumerate(array.to_pylist()):
            if content is not None and (is_named or is_sound(content)):
                durations[row] = _of_file(content, ".".join(path), row)
    return durations


def _sums(items: pa.Array, counts: Ints, path: Path) -> Ints:
    ends = offsets_of(counts)
    try:
        each = _durations(items, path)
    except InputError as error:
        error.row = int(np.searchsorted(ends, error.row or 0, "right")) - 1
        raise
    totals = np.diff(offsets_of(np.maximum(each, 0))[ends])
    recordings = np.diff(offsets_of(each != _NO_AUDIO)[ends])
    return np.where(recordings > 0, totals, _NO_AUDIO)


def _of_waveforms(array: pa.Array) -> Ints:
    fields = children_of(array)
    values = fields["array"]
    shapes = values.flatten()[0].to_pylist() if is_tensor(values.type) else _shapes_of_lists(values)
    # Channels come first or last, and are fewer than the frames.
    frames = np.array([max(shape or [0]) for shape in shapes], np.int64)
    rates = fields["sampling_rate"].fill_null(0).to_numpy().astype(np.int64)
    return np.where(rates > 0, -(-1000 * frames // np.maximum(rates, 1)), _NO_AUDIO)


def _shapes_of_lists(lists: pa.Array) -> list[list[int]]:
    counts, items = split_list(lists)
    if not types.is_list(items.type):
        return [[count] for count in counts.tolist()]
    inner = np.diff(offsets_of(split_list(items)[0])[offsets_of(counts)])
    return np.stack([counts, inner // np.maximum(counts, 1)], axis=1).tolist()  # type: ignore[no-any-return]


def _of_file(content: bytes, name: str, row: int) -> int:
    advice = "name another length with --length"
    try:
        return audio.duration_ms(content, f'The audio in "{name}"', advice)
    except audio.NoDuration as error:
        reason = f'"{name}" has no duration that can be read: {error.cause}.'
        raise InputError(
            f"{reason} Write it again as WAV or FLAC, {advice}, or pass --on-error skip.", field=name, row=row
        ) from None


def _is_named_as_audio(path: Path) -> bool:
    """Whether bytes at this path are meant as audio, such as `flac` or `audio.bytes`."""
    own = path[-2] if len(path) > 1 and path[-1] == "bytes" else path[-1]
    return bool(_RECORDING.fullmatch(own))


def _signal(rows: pa.Array, length: str | None) -> Path | None:
    """A field that seems to be audio in a form with no header: a waveform, a spectrogram or an unknown codec."""
    if length is None:
        return None
    for path, leaf in leaves(rows):
        if types.is_binary(leaf.type) and leaf.null_count < len(leaf) and _is_named_as_audio(path):
            return path
    if length != "tokens" and not any(map(_RECORDING.fullmatch, children_of(rows))):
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


def _may_be_sound(path: Path, largest: tuple[int, ...]) -> bool:
    """Whether floats may be a spectrogram or a waveform. A plain list must be named like one, or be as long."""
    if len(largest) == 1:
        return largest[0] >= _SHORTEST_WAVEFORM or any(map(_RECORDING.fullmatch, path))
    return len(largest) == 2
