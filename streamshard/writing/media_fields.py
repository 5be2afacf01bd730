"""The fields that are measured on a sample's media files, where the index needs them and the sample lacks them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from streamshard.errors import InputError, SettingsError
from streamshard.format.indexing import Indexing
from streamshard.format.nested import (
    Ints,
    Path,
    array_of,
    children_of,
    has_items,
    is_record,
    is_tensor,
    join_struct,
    leaves,
    numbers_of,
    offsets_of,
    split_list,
    type_at,
)
from streamshard.format.numbers import innermost
from streamshard.inputs import audio, images, video
from streamshard.inputs.media import Kind, kind_by_content, kind_by_name

DURATION = "duration_ms"
_NONE = -1
_Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class _Measure:
    """Gives the `fields` of a file, by its kind. Of a sample's files the largest counts, unless a list's `add_up`."""

    fields: tuple[str, ...]
    readers: Mapping[Kind, Callable[[bytes], int | tuple[int, int]]]
    add_up: bool
    advice: str


def _of_recording(content: bytes) -> int:
    """An audio file's duration in milliseconds."""
    return audio.duration_ms(content, "The audio", "name another length with --length")


_AS_MP4 = "Write it again as MP4, or pass --on-error skip."
# A later measure of a field applies only to the samples that an earlier one left without it.
_MEASURES = (
    _Measure(
        (DURATION,),
        {"audio": _of_recording},
        True,
        "Write it again as WAV or FLAC, name another length with --length, or pass --on-error skip.",
    ),
    _Measure((DURATION,), {"video": video.duration_ms}, True, _AS_MP4),
    _Measure(("frames",), {"video": video.frame_count}, True, _AS_MP4),
    _Measure(
        ("width", "height"),
        {"image": images.shown_size, "video": video.shown_size},
        False,
        "Write it again as JPEG, PNG or MP4, or pass --on-error skip.",
    ),
)
MEDIA_FIELDS = frozenset(name for measure in _MEASURES for name in measure.fields)


def with_media_fields(rows: pa.Array, index: Indexing, length_required: bool) -> pa.Array:
    """The samples with those of `MEDIA_FIELDS` that the index needs. Their own values win."""
    names = {*index.fields, *index.further_lengths}
    # A length that nobody asked for may have gaps, which stay as they are.
    if index.length and (length_required or types.is_null(type_at(rows.type, (index.length,)))):
        names.add(index.length)
    return with_measured(rows, names)


def with_measured(rows: pa.Array, names: Collection[str], advice: str = "") -> pa.Array:
    """The samples with these fields, such as `width`, measured from their media wherever they have no value."""
    for measure in _MEASURES:
        if any(name in names for name in measure.fields):
            rows = _filled(rows, replace(measure, advice=advice or measure.advice), names)
    return rows


def is_waveform(kind: pa.DataType) -> bool:
    """Whether these records are decoded audio, as Hugging Face Datasets gives it."""
    values = type_at(kind, ("array",))
    return types.is_integer(type_at(kind, ("sampling_rate",))) and (is_tensor(values) or types.is_list(values))


def _filled(rows: pa.Array, measure: _Measure, names: Collection[str]) -> pa.Array:
    """The samples with the nulls in these fields of one measure replaced by measured values."""
    fields = children_of(rows)
    columns = {name: fields.get(name, pa.nulls(len(rows))) for name in measure.fields if name in names}
    gapped = {name: column for name, column in columns.items() if column.null_count and _takes_integers(column.type)}
    if not gapped:
        return rows
    is_lacking = np.any([numbers_of(column.is_null()) for column in gapped.values()], axis=0)
    values = _measured(rows, (), measure, is_lacking)
    is_unknown = values[:, 0] == _NONE
    if DURATION not in gapped:
        _refuse_unknown_files(rows, is_lacking & is_unknown, measure, next(iter(gapped)))
    if is_unknown.all():
        return rows
    for name, column in gapped.items():
        measured = array_of(values[:, measure.fields.index(name)], ~is_unknown)
        kind = pa.int64() if types.is_null(column.type) or types.is_integer(column.type) else column.type
        fields[name] = column.cast(kind).fill_null(measured.cast(kind))
    return join_struct(fields, len(rows))


def _takes_integers(kind: pa.DataType) -> bool:
    """Whether a column of this type can have its nulls filled with integers."""
    return bool(types.is_null(kind) or types.is_integer(kind) or types.is_float64(kind))


def _refuse_unknown_files(rows: pa.Array, is_unmeasured: _Mask, measure: _Measure, name: str) -> None:
    """Refuses a sample whose bytes are in no known media format, which says more than that a field is missing."""
    if not is_unmeasured.any():
        return
    row = int(is_unmeasured.argmax())
    for path, leaf in leaves(rows[row : row + 1]):
        if types.is_binary(leaf.type) and leaf.null_count < len(leaf):
            raise InputError(
                f'"{name}" is missing, and cannot be measured, because "{".".join(path)}" is no '
                f"{' or '.join(measure.readers)} in a known format. {measure.advice}",
                field=name,
                row=row,
            )


def _measured(array: pa.Array, path: Path, measure: _Measure, is_wanted: _Mask) -> Ints:
    """For each wanted value, a row of the measure's fields. They are `_NONE` where it holds nothing to measure."""
    values = np.full((len(array), len(measure.fields)), _NONE, np.int64)
    if has_items(array.type) and not types.is_primitive(innermost(array.type)):
        return _of_lists(array, path, measure, is_wanted)
    if is_record(array.type) and is_waveform(array.type) and "audio" in measure.readers:
        return _of_waveforms(array)[:, None]
    if is_record(array.type):
        for name, child in children_of(array).items():
            other = _measured(child, (*path, name), measure, is_wanted)
            values = np.where((_extent(other) > _extent(values))[:, None], other, values)
    elif types.is_binary(array.type):
        named = kind_by_name(path)
        for row in np.flatnonzero(is_wanted).tolist():
            if (content := array[row].as_py()) is not None:
                values[row] = _of_file(content, named, ".".join(path), row, measure)
    return values


def _extent(values: Ints) -> Ints:
    """What makes one file larger than another: its length, or its area."""
    return np.where(values[:, 0] == _NONE, _NONE, values.prod(axis=1))


def _of_lists(lists: pa.Array, path: Path, measure: _Measure, is_wanted: _Mask) -> Ints:
    """Measures the files in each list, and gives one row of the measure's fields for each list."""
    counts, items = split_list(lists)
    owners = np.repeat(np.arange(len(lists)), counts)
    try:
        each = _measured(items, path, measure, is_wanted[owners])
    except InputError as error:
        error.row = int(owners[error.row or 0])
        raise
    values = np.full((len(lists), len(measure.fields)), _NONE, np.int64)
    is_known = each[:, 0] != _NONE
    owners = owners[is_known]
    each = each[is_known]
    if measure.add_up:
        values[owners] = 0
        np.add.at(values, owners, each)
    else:
        largest_first = np.argsort(-_extent(each), kind="stable")
        rows, firsts = np.unique(owners[largest_first], return_index=True)
        values[rows] = each[largest_first[firsts]]
    return values


def _of_file(content: bytes, named: Kind | None, name: str, row: int, measure: _Measure) -> int | tuple[int, int]:
    """The measure of one media file, such as its width and height, or `_NONE` if its kind has none."""
    # A recording may be in a container for video, and a damaged file is known only by its field's name.
    kind = named if named == "audio" else kind_by_content(content) or named
    if kind is None or kind not in measure.readers:
        return _NONE
    try:
        return measure.readers[kind](content)
    except (MemoryError, SettingsError):
        raise
    except Exception as error:  # Libraries raise all kinds of errors on a damaged file.
        cause = error.cause if isinstance(error, audio.NoDuration) else str(error).rstrip(".")
        what = " and ".join(measure.fields).removesuffix("_ms")
        reason = f'"{name}" has no {what} that can be read: {cause}. {measure.advice}'
        raise InputError(reason, field=name, row=row) from None


def _of_waveforms(array: pa.Array) -> Ints:
    """The duration of each decoded recording, from its frames and its sampling rate."""
    fields = children_of(array)
    values = fields["array"]
    shapes = values.flatten()[0].to_pylist() if is_tensor(values.type) else _shapes_of_lists(values)
    # Channels come first or last, and are fewer than the frames.
    frames = np.array([max(shape or [0]) for shape in shapes], np.int64)
    rates = fields["sampling_rate"].fill_null(0).to_numpy().astype(np.int64)
    return np.where(rates > 0, -(-1000 * frames // np.maximum(rates, 1)), _NONE)


def _shapes_of_lists(lists: pa.Array) -> list[list[int]]:
    """The shape of each waveform that is given as a list, or as a list of lists, whose mean length counts."""
    counts, items = split_list(lists)
    if not types.is_list(items.type):
        return [[count] for count in counts.tolist()]
    inner = np.diff(offsets_of(split_list(items)[0])[offsets_of(counts)])
    return np.stack([counts, inner // np.maximum(counts, 1)], axis=1).tolist()  # type: ignore[no-any-return]
